"""Lightning's strategy for FSDP2 and tensor parallelism, saving through ckptd."""

import functools
from typing import Any

from ckptd import Checkpointer

from . import packages
from .plugin import CheckpointIO

# What follows it in a subclass is one package's ModelParallelStrategy.
_Base: Any = object
_Stock: Any = packages.pl.strategies.ModelParallelStrategy


class _WithPlugin(_Base):
    def __init__(
        self, ckpt: Checkpointer, *, restart_loaders: bool = False, write_files: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.checkpoint_io = CheckpointIO(ckpt, restart_loaders=restart_loaders, write_files=write_files)
        self.checkpoint_io.files.connector.act_together()

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_ours = type(self) is _for_package(packages.likeliest())
        return packages.blank, (ModelParallelStrategy if is_ours else type(self),), self.__getstate__()


class ModelParallelStrategy(_WithPlugin, _Stock):
    """Lightning's strategy for FSDP2 and tensor parallelism. Each rank saves its own shards, and any mesh restores."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        chosen = _for_package(packages.likeliest()) if cls is ModelParallelStrategy else cls
        made = object.__new__(chosen)
        if chosen is not cls and (args or kwargs):
            # Python calls it only for an instance of `cls`.
            chosen.__init__(made, *args, **kwargs)
        return made


@functools.cache
def _for_package(package: Any) -> Any:
    if package is packages.pl:
        return ModelParallelStrategy
    return type("ModelParallelStrategy", (_WithPlugin, package.strategies.ModelParallelStrategy), {})
