"""Lightning gives a plug-in only rank 0's save, and its sharded strategies give it none. So it steps in earlier."""

from typing import Any

from . import packages
from .paths import WEIGHTS
from .sharded import OnAllRanks, Shards
from .split import Split


def _choose(trainer: Any, plugin: Any) -> Split | OnAllRanks | None:
    strategy, by_path, stock = trainer.strategy, plugin.by_path, packages.package_of(trainer).strategies
    if isinstance(strategy, stock.DeepSpeedStrategy | stock.FSDPStrategy | stock.ModelParallelStrategy):
        by_path.connector.act_together()
        if isinstance(strategy, stock.DeepSpeedStrategy):
            # DeepSpeed is optional, and slow to import.
            from .partitioned import Partitioned

            return Partitioned(strategy, by_path)
        return Shards(strategy, by_path, files_key="model" if isinstance(strategy, stock.FSDPStrategy) else WEIGHTS)
    # A subclass that has its own say in saving or loading keeps it.
    is_stock = all(getattr(type(strategy), name) is getattr(stock.Strategy, name) for name in plugin.METHODS)
    if not (is_stock and plugin.is_unchanged and isinstance(strategy, stock.DDPStrategy | stock.SingleDeviceStrategy)):
        return None
    return Split(strategy, by_path, is_ddp=isinstance(strategy, stock.DDPStrategy))


def take_over(trainer: Any) -> None:
    """Have the strategy of a Trainer with ckptd's plug-in save and load on all ranks."""
    strategy = trainer.strategy
    if hasattr(strategy, "by_path") or "ckptd_saving" in vars(strategy):
        return
    strategy.ckptd_saving = saving = _choose(trainer, strategy._checkpoint_io)
    for name in saving.replaces if saving else ():
        setattr(strategy, name, getattr(saving, name))
