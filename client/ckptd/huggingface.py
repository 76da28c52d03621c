"""The Hugging Face `Trainer`'s checkpoints, through ckptd."""

from .adapter import needing

with needing("transformers", "ckptd[huggingface]", "5.3"), needing("accelerate", "ckptd[huggingface]", "1.6"):
    from ._adapters.huggingface.trainer import Trainer, TrainerMixin
    from ._adapting.serving import serving_files

__all__ = ["Trainer", "TrainerMixin", "serving_files"]
