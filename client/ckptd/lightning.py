"""Lightning's checkpoints through ckptd, in `Trainer` and `Fabric`."""

from ._adapters import common

with common.needing("lightning", "lightning"):
    from ._adapters import lightning_trainer
    from ._adapters.lightning_io import CheckpointIO
    from ._adapters.lightning_trainer import ModelCheckpoint, ModelParallelStrategy

__all__ = ["CheckpointIO", "ModelCheckpoint", "ModelParallelStrategy"]

lightning_trainer.install()
