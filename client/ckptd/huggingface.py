"""The Hugging Face `Trainer`'s checkpoints, through ckptd."""

from .adapter import needing

with needing("transformers", "ckptd[huggingface]"):
    from ._adapters.huggingface.serving import serving_files
    from ._adapters.huggingface.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "serving_files"]
