"""Lightning's checkpoints through ckptd, in `Trainer` and `Fabric`."""

from .adapter import needing

with needing("lightning", "ckptd[lightning]"):
    from ._adapters.lightning.plugin import CheckpointIO
    from ._adapters.lightning.trainer import ModelCheckpoint, ModelParallelStrategy, install

__all__ = ["CheckpointIO", "ModelCheckpoint", "ModelParallelStrategy"]

install()
