"""Plans to fill live tensors where they are."""

from collections.abc import Hashable

import torch

from ..._exceptions import StateMismatch
from ..tree import layout
from ..tree.flat import PLAIN_TENSORS, identity, is_dense
from ..tree.paths import Path, show
from ..tree.saved import Cursor, Stored
from .build import CAN_CAST, Builder, is_castable, tensor_mismatch

_BY_HAND = " To cast it, give what load() returns to load_state_dict()."


def is_fillable(value: object) -> bool:
    return is_dense(value) or (layout.is_dtensor(value) and type(layout.local_of(value)) in PLAIN_TENSORS)


def check_has_memory(live: torch.Tensor, cursor: Cursor) -> None:
    if live.is_meta:
        raise StateMismatch(f"{show(cursor.path)} is on the meta device. Give it memory first, with to_empty().")


class InPlace:
    """Checks live tensors against the saved ones, and has each filled once, however many names it has."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        # By `identity`. Holding the tensor keeps its address from passing to another.
        self._checked: dict[Hashable, tuple[Stored, Path, torch.Tensor]] = {}
        self._filled: set[Hashable] = set()

    def check(self, live: torch.Tensor, cursor: Cursor) -> Stored:
        """Return the saved tensor for `live`, or raise if it does not fit."""
        check_has_memory(live, cursor)
        stored = self._builder.source_for(cursor, live).tensor
        # load_state_dict takes that for a scalar too, as old versions of torch had none.
        shapes = [tuple(live.shape), *[(1,)] * (live.dim() == 0 and is_dense(live))]
        if stored is None or stored.shape not in shapes:
            raise tensor_mismatch(cursor, live)
        if not self._builder.can_fill(live.dtype, stored.dtype):
            remedy = CAN_CAST if is_castable(live.dtype, stored.dtype) else _BY_HAND
            raise StateMismatch(f"{tensor_mismatch(cursor, live)}{remedy}")
        first, path, _ = self._checked.setdefault(identity(live), (stored, cursor.path, live))
        if not (stored is first or _is_expanded(live) or self._builder.saved.same_bytes(stored, first)):
            raise StateMismatch(
                f"{show(path)} and {show(cursor.path)} are one tensor in the state, but differ in the "
                "checkpoint. Untie them, or skip one."
            )
        return stored

    def fill(self, live: torch.Tensor, cursor: Cursor, stored: Stored) -> torch.Tensor:
        """Return the tensor that will have the values: `live`, unless it has too little memory for them."""
        if _is_expanded(live):
            live = torch.empty(live.shape, dtype=live.dtype, device=live.device)
        elif (key := identity(live)) in self._filled:
            return live
        else:
            self._filled.add(key)
        self._builder.read_into(cursor, stored, live if stored.shape == live.shape else live.detach().view(1))
        return live


def _is_expanded(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
