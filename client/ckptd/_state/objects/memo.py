"""Caches the flattened form of unchanged modules, optimizers and dicts of tensors from one save to the next.

It keeps no tensor alive. A stretch of the walk is repeated only if it has the same keys, and tensors of the
same kind at the same addresses.
"""

import itertools
import json
import operator
import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..._patching import replacing
from ..tree import layout
from ..tree.flat import PLAIN_TENSORS, Flat, Own, Shared, identity, is_dense
from ..tree.values import Json

T = TypeVar("T")
_TRAITS = operator.attrgetter("shape", "dtype", "requires_grad")
# Stands in for a part that is already JSON. No string of a user's can be expected to equal it.
_MARK = secrets.token_hex(16)


@dataclass(frozen=True)
class _Encoded:
    text: str


def to_json(tree: Json) -> str:
    parts: list[str] = []

    def stand_in(part: _Encoded) -> str:
        parts.append(part.text)
        return _MARK

    around = json.dumps(tree, separators=(",", ":"), check_circular=False, default=stand_in).split(f'"{_MARK}"')
    return "".join(itertools.chain.from_iterable(zip(around, [*parts, ""], strict=True)))


def _look(leaves: list[Any]) -> tuple[list[torch.Tensor], list[Any]] | None:
    """The leaves' local tensors, and all that a walk reads of them. The loops run in C, which is the point."""
    kinds, specs = list(map(type, leaves)), []
    if not PLAIN_TENSORS.issuperset(kinds):
        if not all(type(leaf) in PLAIN_TENSORS or layout.is_dtensor(leaf) for leaf in leaves):
            return None
        specs = [(leaf._spec, leaf.requires_grad) for leaf in leaves if type(leaf) not in PLAIN_TENSORS]
        leaves = [leaf if type(leaf) in PLAIN_TENSORS else leaf._local_tensor for leaf in leaves]
    if any(name[:1] != "_" for found in filter(None, map(vars, leaves)) for name in found):
        # Attributes that were set on a tensor are saved with it.
        return None
    readers = torch.Tensor.data_ptr, torch.Tensor.stride, _TRAITS, torch.Tensor.is_conj, torch.Tensor.is_neg
    try:
        return leaves, [kinds, specs, *(list(map(read, leaves)) for read in readers)]
    except RuntimeError:
        # Sparse and nested tensors have no address or no strides.
        return None


@dataclass(frozen=True)
class _Stretch:
    signature: list[Any]
    node: _Encoded
    table: list[list[Any]]
    own: list[Own]
    shared: list[Shared]
    # Which leaves became `Flat.tensors`.
    taken: list[int]
    numbers: dict[Hashable, int]
    # Its ties to tensors that were walked before it.
    ties: dict[Hashable, int]

    def fits(self, flat: Flat, signature: list[Any]) -> bool:
        tied = all(flat.numbers.get(key) == number for key, number in self.ties.items())
        return tied and self.signature == signature and flat.numbers.keys().isdisjoint(self.numbers.keys())


class Memo:
    """What the last walk has worked out, by its place in the state. Only the thread that saves uses it."""

    def __init__(self) -> None:
        self._last: dict[Hashable, _Stretch] = {}
        self._next: dict[Hashable, _Stretch] = {}
        self._values: dict[Hashable, tuple[object, Any]] = {}
        self._next_values: dict[Hashable, tuple[object, Any]] = {}
        self._busy = False

    def end_walk(self) -> None:
        """Forget whatever this walk did not come across."""
        self._last, self._next = self._next, {}
        self._values, self._next_values = self._next_values, {}

    def value(self, place: Hashable, given: object, compute: Callable[[], T]) -> T:
        """What `compute` returned in the last walk, if `given` is the same as then."""
        known: tuple[object, T] | None = self._values.get(place)
        self._next_values[place] = known = known if known and known[0] == given else (given, compute())
        return known[1]

    def stretch(self, flat: Flat, place: Hashable, given: object, leaves: list[Any], walk: Callable[[], Json]) -> Json:
        """`walk` must depend on nothing but `given` and `leaves`. An unchanged stretch gives the very same node."""
        if self._busy or (looked := _look(leaves)) is None:
            return walk()
        tensors, signature = looked[0], [len(flat.table), len(flat.tensors), given, looked[1]]
        if (known := self._last.get(place)) and known.fits(flat, signature):
            flat.table += known.table
            flat.own += known.own
            flat.shared += known.shared
            flat.tensors += map(tensors.__getitem__, known.taken)
            flat.numbers |= known.numbers
            self._next[place] = known
            return known.node
        first, held, own, shared = len(flat.table), len(flat.tensors), len(flat.own), len(flat.shared)
        with replacing(self, "_busy", True):
            node = walk()
        places = {id(tensor): at for at, tensor in enumerate(tensors)}
        taken = [places.get(id(tensor), -1) for tensor in flat.tensors[held:]]
        if -1 in taken or not all(map(is_dense, tensors)):
            return node
        # An empty tensor is known by its object's id, which means nothing in a later walk.
        keys = [key for key in map(identity, leaves) if not isinstance(key, int)]
        numbers = {key: flat.numbers[key] for key in keys if flat.numbers[key] >= first}
        ties = {key: flat.numbers[key] for key in keys if key not in numbers}
        encoded = _Encoded(to_json(node))
        self._next[place] = _Stretch(
            signature, encoded, flat.table[first:], flat.own[own:], flat.shared[shared:], taken, numbers, ties
        )
        return encoded
