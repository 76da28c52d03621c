"""Where live tensors lie in memory. A state dict's tensors are other objects, and are known only by that."""

import torch

from .._state.tree import layout
from .._state.tree.flat import PLAIN_TENSORS


def local_tensors(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if PLAIN_TENSORS.issuperset(map(type, tensors)):
        return tensors
    return [tensor._local_tensor if layout.is_dtensor(tensor) else tensor for tensor in tensors]


def address_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided else 0


def addresses_of(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:
        return list(map(address_of, tensors))
