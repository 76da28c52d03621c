"""Weights in another floating type, for an export and for `Checkpointer.tensors`."""

from collections.abc import Mapping

import torch

from ..._exceptions import UnsupportedValue
from .saved import Cursor
from .values import dtype_name

# What bitsandbytes, GPTQ, AWQ and compressed-tensors call a layer's quantized weight.
_WEIGHTS = "weight", "qweight", "weight_packed"


def target(saved: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """Integers stay, as do 8-bit floats, which mean nothing without their scales."""
    return wanted if wanted and saved.is_floating_point and saved.itemsize > 1 else saved


def quantization_state(dtypes: Mapping[str, torch.dtype]) -> set[str]:
    """The names in a state dict that must keep their dtype: the scales and tables that quantized weights are read by.

    bitsandbytes may also keep the packed weight itself in a floating tensor.
    """
    quantized = {name for name, dtype in dtypes.items() if not dtype.is_floating_point or dtype.itemsize == 1}
    layers = {name.rpartition(".")[0] for name in quantized if name.rpartition(".")[2] in _WEIGHTS}
    layers |= {f".{name}".partition(".weight.quant_state.")[0][1:] for name in dtypes if "weight.quant_state." in name}

    def belongs(name: str) -> bool:
        layer, _, last = name.rpartition(".")
        is_in_layer = (layer in layers and last != "bias") or (
            layer.rpartition(".")[2] == "weight" and layer.rpartition(".")[0] in layers
        )
        return is_in_layer or name.rpartition("_scale")[0] in quantized

    return set(filter(belongs, dtypes))


def of_quantization(leaves: Mapping[str, Cursor]) -> set[str]:
    """`quantization_state`, for a state dict in a checkpoint."""
    return quantization_state({name: leaf.sample.stored.dtype for name, leaf in leaves.items() if leaf.sample.stored})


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
