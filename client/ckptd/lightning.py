"""Lightning's checkpoints through ckptd, in `Trainer` and `Fabric`."""

from ._adapters.lightning.callback import ModelCheckpoint
from ._adapters.lightning.plugin import CheckpointIO
from ._adapters.lightning.resuming import install
from ._adapters.lightning.strategy import ModelParallelStrategy

__all__ = ["CheckpointIO", "ModelCheckpoint", "ModelParallelStrategy"]

install()
