"""Lightning gives a plug-in only rank 0's save, and its sharded strategies give it none. So it steps in earlier."""

import functools
from typing import Any

from . import packages
from .callback import overrides
from .sharded import OnAllRanks, Shards
from .split import Split


@functools.cache
def _step_in(cls: type, name: str) -> None:
    """In Lightning's own class, so that a subclass's overrides still run above it."""
    stock = getattr(cls, name)

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        saving = vars(self).get("ckptd_saving")
        if saving is None or saving.base is not cls or saving.files.is_in_stock:
            return stock(self, *args, **kwargs)
        return getattr(saving, name)(*args, **kwargs)

    setattr(cls, name, method)


def _choose(trainer: Any) -> OnAllRanks | None:
    strategy, stock = trainer.strategy, packages.package_of(trainer).strategies
    connector = strategy.checkpoint_io.files.connector
    for base in (stock.DeepSpeedStrategy, stock.FSDPStrategy, stock.ModelParallelStrategy):
        if isinstance(strategy, base):
            connector.act_together()
            if base is stock.DeepSpeedStrategy:
                # DeepSpeed is optional, and slow to import.
                from .partitioned import Partitioned

                return Partitioned(strategy, base)
            return Shards(strategy, base)
    connector.act_alone()
    # Such an override may run on rank 0 alone.
    if "save_checkpoint" in overrides(strategy) | overrides(strategy.checkpoint_io):
        return None
    base = stock.DDPStrategy if isinstance(strategy, stock.DDPStrategy) else stock.SingleDeviceStrategy
    return Split(strategy, base) if isinstance(strategy, base) else None


def _run(files: Any, loop: Any, trains: bool, *args: Any, **kwargs: Any) -> Any:
    with files.in_batches(trains):
        return type(loop).run(loop, *args, **kwargs)


def take_over(trainer: Any) -> None:
    """Have the strategy of a Trainer with ckptd's plug-in save and load on all ranks."""
    strategy, epochs = trainer.strategy, trainer.fit_loop.epoch_loop
    strategy.checkpoint_io.files.serve(trainer)
    if "ckptd_saving" not in vars(strategy):
        strategy.ckptd_saving = _choose(trainer)
    for name in strategy.ckptd_saving.replaces if strategy.ckptd_saving else ():
        _step_in(strategy.ckptd_saving.base, name)
    for loop in (epochs, epochs.val_loop):
        loop.run = functools.partial(_run, strategy.checkpoint_io.files, loop, loop is epochs)
