"""Ray Train and Tune get the metrics and a small pointer, and the bytes go through ckptd."""

from .adapter import needing

with needing("ray", "ckptd[ray]", "2.61"):
    from ._adapters.ray.pointers import Pointer, pointer
    from ._adapters.ray.reporting import report, restore

__all__ = ["Pointer", "pointer", "report", "restore"]
