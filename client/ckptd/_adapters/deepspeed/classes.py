"""DeepSpeed's own classes that its checkpoints hold. They are plain data, so loading them runs no code."""

import contextlib
import importlib

import torch

_SCALERS = "LossScaler", "DynamicLossScaler", "LossScaleConfig", "LossScaleProfile", "LossScaleProfileDefaults"
_CLASSES = {
    "deepspeed.runtime.fp16.loss_scaler": _SCALERS,
    "deepspeed.runtime.zero.config": ("ZeroStageEnum",),
    "deepspeed.utils.tensor_fragment": ("fragment_address",),
    "deepspeed.checkpoint.universal_checkpoint": ("SubparamShape",),
}


def admit() -> None:
    for module, names in _CLASSES.items():
        for name in names:
            # Each version has only some of them.
            with contextlib.suppress(ImportError, AttributeError):
                torch.serialization.add_safe_globals([getattr(importlib.import_module(module), name)])
