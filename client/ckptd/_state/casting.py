"""Weights in another floating type, for an export and for `Checkpointer.tensors`."""

import torch

from .._exceptions import UnsupportedValue
from .values import dtype_name


def target(saved: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """Integers stay, as do 8-bit floats, which mean nothing without their scales."""
    return wanted if wanted and saved.is_floating_point and saved.itemsize > 1 else saved


def cast(values: torch.Tensor, wanted: torch.dtype | None, name: str) -> torch.Tensor:
    if (dtype := target(values.dtype, wanted)) == values.dtype:
        return values
    made = values.to(dtype)
    # A mask's least value is meant to be as low as can be.
    if torch.finfo(dtype).max < torch.finfo(values.dtype).max and (lost := made.isinf() & values.isfinite()).any():
        if (values[lost] != torch.finfo(values.dtype).min).any():
            raise UnsupportedValue(
                f"{name} has values that are too large for {dtype_name(dtype)}. Ask for "
                f"{'bfloat16' if dtype == torch.float16 else dtype_name(values.dtype)}."
            )
        made[lost] = torch.finfo(dtype).min
    return made
