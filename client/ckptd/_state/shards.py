"""Restores a tensor whose shards were saved as values of their own, as those of a sharded subclass are."""

from collections.abc import Callable
from typing import Any

import torch

from .._exceptions import StateMismatch
from .._log import log
from .._pieces import Box
from . import layout, recut, subclasses
from .paths import show
from .saved import Cursor, Node

Boxes = tuple[tuple[Box, Box], ...]


def _boxes(node: Node) -> Boxes:
    """Each box of the whole tensor that a node has, and its place in the node's own tensor."""
    if node.kind != "shard":
        return ((Box.whole(node.shape or ()),) * 2,)
    return tuple((Box(tuple(at), tuple(size)), Box(tuple(to), tuple(size))) for at, size, to in node.json["boxes"])


def _local(node: Node) -> Node:
    return node.inner if node.kind == "shard" else node


class ShardPlan:
    """Makes this rank's shard of `like` if that is a DTensor, and otherwise `box` or the whole."""

    def __init__(self, cursor: Cursor, like: Any, box: Box | None = None) -> None:
        self._cursor = cursor
        self._where = show(cursor.path)
        self.like = like if layout.is_dtensor(like) else None
        whole = cursor.sample.shape or ()
        if self.like is not None and tuple(like.shape) != whole:
            raise StateMismatch(
                f"{self._where} has the shape {list(like.shape)}, but is {cursor.sample} in the checkpoint."
            )
        box = box or Box.whole(whole)
        self.shape = box.size if self.like is None else tuple(like._local_tensor.shape)
        self._wanted: Boxes = (
            ((box, Box.whole(box.size)),) if self.like is None else layout.spread_at(like, cursor.path).boxes
        )

    def _nodes(self) -> list[Node]:
        """One node for each distinct shard."""
        cursor = self._cursor
        if cursor.sample.kind != "shard":
            return [cursor.agreed()]
        first, *others = nodes = cursor.everyone
        for other in others:
            if (other.kind, other.shape, other.json.get("label")) != ("shard", first.shape, first.json.get("label")):
                raise cursor.differs(first, other)
        return list({_boxes(node): node for node in reversed(nodes)}.values())

    def saved_as_wanted(self) -> Node | None:
        """A saved shard that is cut just as this rank needs it."""
        own = self._cursor.own
        if own and own.kind == "shard" and _boxes(own) == self._wanted:
            return own.inner
        return next((_local(node) for node in self._nodes() if _boxes(node) == self._wanted), None)

    def cut_anew(self, read: Callable[[Node], torch.Tensor], dtype: torch.dtype, *, may_be_plain: bool) -> torch.Tensor:
        """`read` returns a node's tensor, filled, on the CPU."""
        parts = []
        for node in self._nodes():
            overlaps = [
                (common.moved(box, place), common.moved(wanted, target))
                for box, place in _boxes(node)
                for wanted, target in self._wanted
                if (common := box.intersect(wanted))
            ]
            tensor = read(_local(node)) if overlaps else None
            parts += [recut.Part(tensor, *overlap) for overlap in overlaps if tensor is not None]
        if sum(part.place.volume for part in parts) != Box.whole(self.shape).volume:
            raise StateMismatch(f"the ranks that saved {self._where} did not each have a part of one tensor.")
        if not parts:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        if (made := recut.join(parts, self.shape)) is not None:
            return made
        name = next(type(part.tensor).__name__ for part in parts if subclasses.is_subclass(part.tensor))
        problem = f"{self._where} is a sharded {name}, which can't be cut for this layout"
        try:
            plain = recut.join_values(parts, self.shape, dtype) if may_be_plain else None
        except Exception:
            plain = None
        if plain is None:
            raise StateMismatch(
                f"{problem}. Restore it under the layout that saved it, or pass skip=[{self._where!r}] to do without."
            )
        log.warning("%s. It comes back as a plain tensor with the same values.", problem)
        return plain
