"""Gives memory to the state that an optimizer is about to load."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeGuard

import torch

from ..objects.fsdp1 import Original
from ..tree import layout
from ..tree.flat import identity, is_dense
from ..tree.saved import Cursor, Stored
from .build import Builder
from .in_place import is_fillable

# In torch.optim these are plain scalars, even beside a parameter that is a scalar DTensor.
_COUNTERS = ("step", "eta", "mu", "mu_product")


class StateMemory:
    """Gives memory to one parameter's state. `live` is what it has now, to be filled in place where it fits."""

    def __init__(
        self, builder: Builder, entry: Cursor, parameter: torch.Tensor, live: Mapping[Any, Any], regular: bool
    ) -> None:
        self.parameter = parameter
        self._builder = builder
        self._depth = len(entry.path) + 1
        self._live = live
        self._regular = regular
        self._made: dict[Stored, torch.Tensor] = {}
        self._reused: set[Hashable] = set()

    def __call__(self, cursor: Cursor, stored: Stored) -> torch.Tensor:
        # What was one tensor is one again, so naming it often takes no more memory.
        if stored not in self._made:
            current = self._live.get(cursor.path[-1]) if len(cursor.path) == self._depth else None
            self._made[stored] = current if self._reuse(current, stored) else self._new(cursor.path[-1], stored)
        return self._made[stored]

    def _reuse(self, current: Any, stored: Stored) -> TypeGuard[torch.Tensor]:
        if not is_fillable(current) or (current.dtype, current.shape) != (stored.dtype, stored.shape):
            return False
        if layout.is_dtensor(current) and any(placement.is_partial() for placement in current.placements):
            return False
        if not current.is_contiguous() or stored.order:
            return False
        # Some optimizers begin with one tensor under two names, or with the parameter itself.
        key = identity(current)
        if key in self._reused or (not self._regular and is_among(self.parameter, {key})):
            return False
        self._reused.add(key)
        return True

    def _new(self, name: Hashable, stored: Stored) -> torch.Tensor:
        parameter, builder = self.parameter, self._builder
        is_sharded = layout.is_dtensor(parameter)
        if stored.shape == parameter.shape and (stored.shape or stored.distributed or name not in _COUNTERS):
            if not is_sharded and not self._regular and stored.order:
                return builder.empty(stored, parameter.device)
            if not is_sharded:
                builder.saved.vouch_for(stored)
            return layout.empty_like(parameter, stored.dtype)
        if is_sharded and (stored.distributed or (self._regular and stored.shape)):
            return _replicated_like(parameter, builder.empty(stored, parameter.device))
        return builder.empty(stored, parameter.device if stored.shape else "cpu")


def is_among(parameter: torch.Tensor | Original, identities: set[Hashable]) -> bool:
    if isinstance(parameter, Original):
        return parameter.key in identities
    return (is_dense(parameter) or layout.is_dtensor(parameter)) and identity(parameter) in identities


def _replicated_like(parameter: Any, local: torch.Tensor) -> torch.Tensor:
    """As `new_zeros` makes a state of another shape, such as Adafactor's factors."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = parameter.device_mesh
    return DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim, run_check=False)
