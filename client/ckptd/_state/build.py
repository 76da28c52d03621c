"""Makes new values from a checkpoint's tree, and notes which tensors must be read into them."""

from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .._exceptions import StateMismatch, UnsupportedValue
from .._pieces import Box
from . import containers, layout, pickles, values
from .layout import Ranks
from .paths import Prefixes, show
from .rng import accelerator
from .saved import Cursor, Node, Stored, StoredTree
from .sharded import Sharded, boxes_of

ABSENT: Any = object()
# Given a saved tensor, returns an empty one of the right kind for it, or `None` for an ordinary one.
Allocate = Callable[[Cursor, Stored], torch.Tensor | None]


class Read(NamedTuple):
    """Fill `tensor` with one box of `stored`."""

    stored: Stored
    box: Box
    tensor: torch.Tensor


def mismatch(cursor: Cursor, live: str) -> StateMismatch:
    where = show(cursor.path)
    return StateMismatch(
        f"{where} is {live} in the state, but {cursor.sample} in the checkpoint. "
        f"Make them agree, or pass skip=[{where!r}] to keep the current value."
    )


class Builder:
    """What it returns is whole once `reads` have been carried out, except for bytes, which it reads at once.

    Without `ranks` every tensor is made on the CPU.
    """

    def __init__(self, saved: StoredTree, skip: Prefixes, ranks: Ranks | None = None) -> None:
        self.saved = saved
        self.skip = skip
        self.reads: list[Read] = []
        self._ranks = ranks
        self._on_host = False
        self._tensors: dict[Stored, torch.Tensor] = {}
        self._tied: dict[tuple[Stored, str, bool], torch.Tensor] = {}
        # Each entry is made once, however often the tree names it.
        self._leaves: dict[tuple[Stored, str], Any] = {}

    def source_for(self, cursor: Cursor, tensor: torch.Tensor) -> Node:
        """The saved value to fill `tensor` from."""
        own = cursor.own.stored if cursor.own else None
        if own and self._ranks and layout.is_dtensor(tensor):
            # Parts that the ranks take from different tensors would not make one.
            return cursor.agreed(trust_own=own.label == self._ranks.label(self._spread(cursor, tensor).mesh_ranks))
        return cursor.agreed()

    @staticmethod
    def _spread(cursor: Cursor, tensor: Any) -> layout.Spread:
        try:
            return layout.spread(tensor)
        except UnsupportedValue as error:
            raise UnsupportedValue(f"{show(cursor.path)} {error}") from None

    def read_into(self, cursor: Cursor, stored: Stored, tensor: torch.Tensor) -> None:
        if not layout.is_dtensor(tensor):
            self.reads.append(Read(stored, Box.whole(stored.shape), tensor.detach()))
            return
        local = layout.local_tensor(tensor)
        for box, place in self._spread(cursor, tensor).boxes:
            self.reads.append(Read(stored, box, local[place.slices_in(Box.whole(local.shape))]))

    def read_pieces(self, cursor: Cursor, sharded: Sharded) -> None:
        """Note that the pieces of `sharded` must be read, having checked that they are of the saved tensor."""
        where, boxes, own = show(cursor.path), boxes_of(sharded), cursor.own.stored if cursor.own else None
        if any(tensor.is_meta for _, tensor in boxes):
            raise StateMismatch(f"{where} is on the meta device. Give it memory first.")
        # Parts that the ranks each take from a tensor of their own would not make one.
        is_sound = own is not None and (own.label is not None or all(box.size == own.shape for box, _ in boxes))
        node = cursor.agreed(trust_own=is_sound)
        stored = node.stored if node.kind in ("tensor", "parameter") else None
        if stored is None or (stored.dtype, stored.shape) != (sharded.dtype, sharded.global_shape):
            raise mismatch(cursor, f"a sharded {values.dtype_name(sharded.dtype)} {list(sharded.global_shape)} tensor")
        self.reads += [Read(stored, box, tensor.detach()) for box, tensor in boxes]

    def value(self, cursor: Cursor, like: Any = ABSENT, allocate: Allocate | None = None) -> Any:
        """`like` is the live value, if known. It shows how DTensors lie, and stands in for what is skipped."""
        sample = cursor.sample
        if sample.is_container:
            return self._container(cursor, like, allocate)
        if isinstance(like, Sharded):
            pieces = [(offset, torch.empty_like(tensor)) for offset, tensor in like.pieces]
            self.read_pieces(cursor, made := Sharded(like.global_shape, pieces, dtype=like.dtype, replica=like.replica))
            return made
        if sample.stored and sample.kind in ("tensor", "parameter"):
            return self._tensor(cursor, sample.stored, like, allocate)
        return self.leaf(cursor, cursor.agreed())

    def _container(self, cursor: Cursor, like: Any, allocate: Allocate | None) -> Any:
        cursor.check_shape_agreed()
        live = containers.items(like) if type(like) in containers.KINDS else like if isinstance(like, Mapping) else {}
        contents = {}
        for key in self.keys(cursor):
            child = cursor.child(key)
            if not self.skip.cover(child.path):
                contents[key] = self.value(child, live.get(key, ABSENT), allocate)
            elif key in live:
                contents[key] = live[key]
        contents |= {k: v for k, v in live.items() if k not in contents and self.skip.cover((*cursor.path, k))}
        return self.assemble(cursor.sample, contents)

    def rest(self, taken: Container[Hashable]) -> dict[Hashable, Any]:
        """The top-level values other than `taken`, on the CPU. Rank 0's count for a rank that saved none."""
        root, self._on_host = self.saved.root(), True
        keys = dict.fromkeys([*root.child_keys(), *self.saved.tree(0).root.children])
        return {key: self.value(root.child(key)) for key in keys if key not in taken and not self.skip.cover((key,))}

    def keys(self, cursor: Cursor) -> list[Hashable]:
        return cursor.child_keys()

    def assemble(self, node: Node, contents: dict[Hashable, Any]) -> Any:
        with values.parsing(node.tree.name):
            made = containers.build(node.kind, contents, node.json)
        if versions := node.metadata:
            # A plain builder, as this lies outside the trees and has no counterpart on other ranks.
            builder = Builder(self.saved, self.skip)
            builder.reads, builder._tensors, builder._leaves = self.reads, self._tensors, self._leaves
            made._metadata = builder.value(Cursor(self.saved, ("_metadata",), versions, None))
        return made

    def empty(self, stored: Stored, device: torch.device | str) -> torch.Tensor:
        """Memory whose size only the checkpoint states is taken only here, in `_array` and in `read_bytes`."""
        self.saved.vouch_for(stored, on_host=str(device) == "cpu")
        return torch.empty(stored.shape, dtype=stored.dtype, device=device)

    def _tensor(self, cursor: Cursor, sample: Stored, like: Any, allocate: Allocate | None) -> torch.Tensor:
        target = allocate(cursor, sample) if allocate else None
        if target is None and layout.is_dtensor(like):
            if tuple(like.shape) != sample.shape:
                raise StateMismatch(
                    f"{show(cursor.path)} has the shape {list(like.shape)}, but is {cursor.sample} in the checkpoint."
                )
            target = torch.empty_like(like, dtype=sample.dtype, requires_grad=False)
        node = cursor.agreed() if target is None else self.source_for(cursor, target)
        stored = node.stored or sample
        if target is not None:
            self.read_into(cursor, stored, target)
            return target
        if stored not in self._tensors:
            device = accelerator() if self._ranks and not self._on_host and stored.device != "cpu" else None
            self._tensors[stored] = self.empty(stored, device or "cpu")
            self.read_into(cursor, stored, self._tensors[stored])
        key = stored, node.kind, bool(node.json.get("grad"))
        if key not in self._tied:
            data = self._tensors[stored].detach()
            self._tied[key] = (
                torch.nn.Parameter(data, key[2]) if node.kind == "parameter" else data.requires_grad_(key[2])
            )
        return self._tied[key]

    def leaf(self, cursor: Cursor, node: Node) -> Any:
        """Anything but a container or a tensor."""
        try:
            if node.stored is None:
                return values.decode(node.json, allow_pickle=self.saved.allow_pickle)
            if node.kind == "ndarray":
                return self._array(cursor, node, node.stored)
            key = node.stored, node.kind
            if key not in self._leaves:
                self._leaves[key] = self._from_bytes(node.kind, self.saved.read_bytes(node.stored))
            return self._leaves[key]
        except UnsupportedValue as error:
            raise UnsupportedValue(f"{show(cursor.path)} {error}") from error.__cause__

    def _from_bytes(self, kind: str, data: memoryview) -> Any:
        if kind == "pickle":
            device = None if self._ranks and accelerator() else "cpu"
            return pickles.undump(bytes(data), allow_pickle=self.saved.allow_pickle, device=device)
        if kind not in ("bytes", "bytearray"):
            raise values.unknown(kind)
        return bytearray(data) if kind == "bytearray" else bytes(data)

    def _array(self, cursor: Cursor, node: Node, stored: Stored) -> np.ndarray[Any, Any]:
        first = self._leaves.get((stored, node.kind))
        self.saved.vouch_for(stored, on_host=first is None)
        with values.parsing(node.tree.name):
            array: np.ndarray[Any, Any] = np.ndarray(node.json["shape"], values.numpy_dtype(node.json["dtype"]), first)
        if first is None and array.nbytes:
            self._leaves[stored, node.kind] = array.reshape(-1).view(np.uint8)
            self.read_into_array(cursor, stored, array)
        return array

    def read_into_array(self, cursor: Cursor, stored: Stored, array: np.ndarray[Any, Any]) -> None:
        if array.nbytes:
            self.read_into(cursor, stored, torch.from_numpy(array.reshape(-1).view(np.uint8)))
