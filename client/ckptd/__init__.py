"""Asynchronous checkpoints for PyTorch: host memory first, then object storage."""

import importlib

from ._rpc.fork import disable_handlers as _disable_fork_handlers
from ._versions import check_version as _check_version

_disable_fork_handlers()

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("ckptd's client needs PyTorch. Install it: pip install torch", name="torch") from None

_check_version(torch, "2.6", "ckptd[torch]")

from ._checkpointer import Checkpointer
from ._exceptions import (
    BufferFull,
    CkptdError,
    Corrupt,
    Fenced,
    NotFound,
    RunExists,
    StateMismatch,
    Timeout,
    Unavailable,
    Unhealthy,
    UnsupportedValue,
)
from ._models import Checkpoint, Replicated, Run
from ._runs import runs
from ._saving.handle import Save
from ._settings import Best
from ._state.objects.rng import RNG
from ._state.tree.sharded import Sharded

__all__ = [
    "RNG",
    "Best",
    "BufferFull",
    "Checkpoint",
    "Checkpointer",
    "CkptdError",
    "Corrupt",
    "Fenced",
    "NotFound",
    "Replicated",
    "Run",
    "RunExists",
    "Save",
    "Sharded",
    "StateMismatch",
    "Timeout",
    "Unavailable",
    "Unhealthy",
    "UnsupportedValue",
    "runs",
]
_ADAPTERS = "accelerate", "adapter", "dcp", "deepspeed", "huggingface", "lightning", "megatron", "ray", "torchtitan"


def __getattr__(name: str) -> object:
    # Adapters load on first use, as what they adapt is slow to import.
    if name in _ADAPTERS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'ckptd' has no attribute {name!r}")


# Tracebacks and pickles show the public names.
for _name in __all__:
    globals()[_name].__module__ = "ckptd"
