"""A state taken apart: its tree, its table of tensors, and the tensors that this rank is to copy."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..._pieces import Box
from . import layout
from .paths import Path
from .values import Json

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
# By their width in bytes.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Own(NamedTuple):
    """A tensor of this rank alone. Its entry in the table still lacks its offset."""

    # Its places in `Flat.tensors` and in `Flat.table`.
    source: int
    number: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path


class BoxToSave(NamedTuple):
    box: Box
    source: int
    # Selects the box from the source, unless it is all of it.
    cut: tuple[slice, ...] | None


class ReplicaCopy(NamedTuple):
    """One of this rank's tensors, of which another rank should have an equal copy."""

    source: int
    # Where it starts in the whole.
    start: tuple[int, ...]
    # Whether other ranks than the first would save any of it.
    is_split: bool


class Shared(NamedTuple):
    """A tensor that spans ranks, and the parts of it that this rank saves."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: list[BoxToSave]
    path: Path
    copies: tuple[ReplicaCopy, ...] = ()
    # Whether this rank saves all of its copy, in place of whatever parts the others save.
    prevails: bool = False


@dataclass
class Flat:
    job: layout.PlaceInJob
    tree: Json = None
    # Each entry: dtype, shape, offset or key, device type, and whether it was a DTensor.
    table: list[list[Any]] = field(default_factory=list)
    # Of a DTensor, the local shard. Holding them also keeps their addresses from passing to others.
    tensors: list[torch.Tensor] = field(default_factory=list)
    own: list[Own] = field(default_factory=list)
    shared: list[Shared] = field(default_factory=list)
    # Each tensor's place in the table, by its `identity`.
    numbers: dict[Hashable, int] = field(default_factory=dict)
    modules: list[torch.nn.Module] = field(default_factory=list)
    # Where in the state modules and their state dicts are.
    module_paths: set[Path] = field(default_factory=set)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    # What optimizers that have not stepped yet are likely to add.
    growth: int = 0
    # Plain values and pickles that are large enough to slow a save down.
    bulky: list[Path] = field(default_factory=list)


class Strided(NamedTuple):
    """Where a plain tensor's values are."""

    address: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    conj: bool
    neg: bool


def is_dense(value: Any) -> bool:
    """Whether `value` is a tensor that its shape, dtype and bytes describe in full."""
    if type(value) not in PLAIN_TENSORS:
        return False
    return value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors: those that are the same view of the same memory."""
    if type(tensor) is not torch.Tensor and layout.is_dtensor(tensor):
        # By storage and not by address, which an empty shard lacks. All ranks must see the same ties.
        local = tensor._local_tensor
        place = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
        return place, tensor.shape, tensor.dtype, tensor.placements
    address = tensor.data_ptr()
    if not address:
        return id(tensor)
    return Strided(
        address, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()
    )
