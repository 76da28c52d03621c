"""DeepSpeed's `save_checkpoint` and `load_checkpoint`, through ckptd."""

from .adapter import needing

with needing("deepspeed", "ckptd[deepspeed]"):
    from ._adapters.deepspeed.engine import attach

__all__ = ["attach"]
