"""Lightning gives a plug-in only rank 0's save, and its sharded strategies give it none. So it steps in earlier."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ..._adapting.overrides import stand_in_for
from . import loaders, packages
from .callback import overrides
from .sharded import ShardSaver
from .split import SplitSaver


@functools.cache
def _step_in(cls: type, name: str) -> None:
    """In Lightning's own class, so that a subclass's overrides still run above it."""

    def method(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        saving = vars(self).get("ckptd_saving")
        if saving is None or saving.base is not cls or saving.files.is_in_stock:
            return stock(self, *args, **kwargs)
        return getattr(saving, name)(*args, **kwargs)

    stand_in_for(cls, name, method)


def _choose(trainer: Any) -> Any:
    strategy, stock = trainer.strategy, packages.package_of(trainer).strategies
    connector = strategy.checkpoint_io.files.connector
    for base in (stock.DeepSpeedStrategy, stock.FSDPStrategy, stock.ModelParallelStrategy):
        if isinstance(strategy, base):
            connector.act_together()
            if base is stock.DeepSpeedStrategy:
                # DeepSpeed is optional, and slow to import.
                from .partitioned import PartitionSaver

                return PartitionSaver(strategy, base)
            return ShardSaver(strategy, base)
    connector.act_alone()
    # Such an override may run on rank 0 alone.
    if "save_checkpoint" in overrides(strategy) | overrides(strategy.checkpoint_io):
        return None
    base = stock.DDPStrategy if isinstance(strategy, stock.DDPStrategy) else stock.SingleDeviceStrategy
    return SplitSaver(strategy, base) if isinstance(strategy, base) else None


def _run(loop: Any, name: str, block: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    """Run a loop's method after `block`, or inside it if it returns a context."""
    with block() or contextlib.nullcontext():
        return getattr(type(loop), name)(loop, *args, **kwargs)


def take_over(trainer: Any) -> None:
    """Have the strategy of a Trainer with ckptd's plug-in save and load on all ranks."""
    strategy, fit, plugin = trainer.strategy, trainer.fit_loop, trainer.strategy.checkpoint_io
    (files := plugin.files).serve(trainer)
    strategy.ckptd_saving = way = vars(strategy).get("ckptd_saving") or _choose(trainer)
    for name in way.replaces if way else ():
        _step_in(way.base, name)
    loaders.take_over(files, fit)
    fit.run = functools.partial(_run, fit, "run", functools.partial(files.begin_training, plugin, way))
    fit.on_run_end = functools.partial(_run, fit, "on_run_end", functools.partial(files.end_training, way))
    for loop in (fit.epoch_loop, fit.epoch_loop.val_loop):
        loop.run = functools.partial(_run, loop, "run", functools.partial(files.in_batches, loop is fit.epoch_loop))
