"""Restores a tensor whose shards were saved as values of their own, as those of a sharded subclass are."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ..._exceptions import StateMismatch
from ..._log import log
from ..._pieces import Box
from ..objects import subclasses
from ..tree import layout, values
from ..tree.paths import show
from ..tree.saved import Cursor, TreeNode
from . import recut

Boxes = tuple[tuple[Box, Box], ...]


def _boxes(node: TreeNode) -> Boxes:
    """Each box of the whole tensor that a node has, and its place in the node's own tensor."""
    if node.kind != "shard":
        return ((Box.whole(node.shape or ()),) * 2,)
    return tuple((Box(tuple(at), tuple(size)), Box(tuple(to), tuple(size))) for at, size, to in node.json["boxes"])


def _local(node: TreeNode) -> TreeNode:
    return node.inner if node.kind == "shard" else node


def check_shape(cursor: Cursor, like: torch.Tensor) -> None:
    if tuple(like.shape) != (cursor.sample.shape or ()):
        raise StateMismatch(
            f"{show(cursor.path)} has the shape {list(like.shape)}, but is {cursor.sample} in the checkpoint."
        )


class ShardPlan:
    """Makes this rank's shard of `like` if that is a DTensor, and otherwise `box` or the whole."""

    def __init__(self, cursor: Cursor, like: Any, box: Box | None) -> None:
        self._cursor = cursor
        self._where = show(cursor.path)
        if layout.is_dtensor(like):
            check_shape(cursor, like)
            self.shape, self._wanted = tuple(layout.local_of(like).shape), layout.spread(like, cursor.path).boxes
        else:
            box = box or Box.whole(cursor.sample.shape or ())
            self.shape, self._wanted = box.size, ((box, Box.whole(box.size)),)

    def _nodes(self) -> list[TreeNode]:
        """One node for each distinct shard."""
        cursor = self._cursor
        if cursor.sample.kind != "shard":
            return [cursor.agreed()]
        first, *others = nodes = cursor.everyone
        for other in others:
            if (other.kind, other.shape, other.json.get("label")) != ("shard", first.shape, first.json.get("label")):
                raise cursor.differs(first, other)
        return list({_boxes(node): node for node in reversed(nodes)}.values())

    def saved_as_wanted(self) -> TreeNode | None:
        """A saved shard that is cut just as this rank needs it."""
        own = self._cursor.own
        if own and own.kind == "shard" and _boxes(own) == self._wanted:
            return own.inner
        return next((_local(node) for node in self._nodes() if _boxes(node) == self._wanted), None)

    def cut_anew(self, read: Callable[[TreeNode], torch.Tensor], *, may_be_plain: bool) -> torch.Tensor:
        """`read` returns a node's tensor, filled, on the CPU."""
        parts, dtype = [], values.torch_dtype(self._cursor.sample.json["dtype"])
        for node in self._nodes():
            overlaps = [
                (common.moved(box, place), common.moved(wanted, target))
                for box, place in _boxes(node)
                for wanted, target in self._wanted
                if (common := box.intersect(wanted))
            ]
            tensor = read(_local(node)) if overlaps else None
            parts += [recut.ShardPart(tensor, *overlap) for overlap in overlaps if tensor is not None]
        if sum(part.place.volume for part in parts) != Box.whole(self.shape).volume:
            raise StateMismatch(f"the ranks that saved {self._where} did not each have a part of one tensor.")
        if not parts:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        if (made := recut.join(parts, self.shape)) is not None:
            return made
        name = next(type(part.tensor).__name__ for part in parts if subclasses.is_subclass(part.tensor))
        problem = f"{self._where} is a sharded {name}, which can't be cut for this layout"
        # A subclass may refuse with any kind of error.
        with contextlib.suppress(Exception):
            if may_be_plain:
                plain = recut.join_values(parts, self.shape, dtype)
                log.warning("%s. It comes back as a plain tensor with the same values.", problem)
                return plain
        raise StateMismatch(
            f"{problem}. Restore it under the layout that saved it, or pass skip=[{self._where!r}] to do without."
        )
