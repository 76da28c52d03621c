"""Compares two checkpoints, a stretch of one tensor at a time, so that neither need fit in memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ckptd_common import names, text

from .._checkpointer import Checkpointer, session_of
from .._exceptions import NotFound
from .._loading.reader import Reader
from .._loading.run_client import described
from .._models import Checkpoint
from .._pieces import Box
from .._state.restore.merged import MergedTreeBuilder
from .._state.tree import containers, values
from .._state.tree.flat import INTEGERS
from .._state.tree.paths import show
from .._state.tree.saved import Cursor, Read, Stored, StoredTree, TreeNode
from .source import OnProgress

# Read at once from each side, and then compared in parts that stay small as float64.
_BATCH_BYTES, _PART_ELEMENTS = 32 << 20, 1 << 19


@dataclass
class TensorChange:
    """The sizes of the change are taken over the elements that are finite in both."""

    path: str
    # Each is a dtype and a shape.
    before: str
    after: str
    elements: int
    changed: int = 0
    # The largest change of one element.
    largest: float = 0.0
    # The norm of the change over that of the first tensor. It is `None` if that is zero.
    relative: float | None = None
    non_finite_before: int = 0
    non_finite_after: int = 0


@dataclass
class ValueChange:
    """Each side is described in words, or is `None` if it lacks the key."""

    path: str
    before: str | None
    after: str | None


@dataclass
class Difference:
    first: dict[str, Any]
    second: dict[str, Any]
    metrics: list[ValueChange]
    metadata: list[ValueChange]
    tensors: list[TensorChange] = field(default_factory=list)
    values: list[ValueChange] = field(default_factory=list)
    unchanged: int = 0


class _Side:
    def __init__(self, reader: Reader, rank: int, key: str, *, allow_pickle: bool) -> None:
        self.reader = reader
        self._builder = MergedTreeBuilder(StoredTree(reader, rank, allow_pickle=allow_pickle))
        leaves = self._leaves(self._builder.saved.root())
        self.nodes = {path: node for path, node in leaves if names.is_at_or_below(path, key)}

    def _leaves(self, cursor: Cursor) -> Iterator[tuple[str, TreeNode]]:
        """A sequence of plain values counts as one. A tensor subclass is compared by its inner tensors."""
        node = cursor.sample
        if node.is_made_of_parts:
            yield from self._leaves(cursor.inside())
        elif node.children and not (containers.is_sequence(node.kind) and not any(n.stored for n in node.walk())):
            for key in self._builder.keys(cursor):
                yield from self._leaves(cursor.child(key))
        elif cursor.path:
            yield show(cursor.path), node

    def describe(self, node: TreeNode) -> str:
        """Nothing is unpickled for it."""
        if node.shape is not None or node.kind == "ndarray":
            return str(node)
        return f"{text.size(node.stored.nbytes)} of {node.kind}" if node.stored else repr(self._plain(node))

    def _plain(self, node: TreeNode) -> Any:
        if node.is_container:
            items = {key: self._plain(child) for key, child in node.children.items()}
            return list(items.values()) if containers.is_sequence(node.kind) else items
        return values.decode(node.json, allow_pickle=self._builder.saved.allow_pickle)


class _Pair:
    """One tensor of both checkpoints. It adds up the change."""

    def __init__(self, path: str, first: Stored, second: Stored) -> None:
        self.first, self.second = first, second
        self.change = TensorChange(path, str(first), str(second), math.prod(first.shape))
        self._moved = self._was = 0.0

    def add(self, first: torch.Tensor, second: torch.Tensor) -> None:
        change = self.change
        for old, new in zip(first.view(-1).split(_PART_ELEMENTS), second.view(-1).split(_PART_ELEMENTS), strict=True):
            # Large integers that differ may be equal as floats.
            exact = (old != new) if old.dtype == new.dtype == torch.int64 else None
            old, new = _widened(old), _widened(new)
            was_finite, is_finite = old.isfinite(), new.isfinite()
            change.changed += int(((old != new) & ~(old.isnan() & new.isnan()) if exact is None else exact).sum())
            if not (both := was_finite & is_finite).all():
                change.non_finite_before += int((~was_finite).sum())
                change.non_finite_after += int((~is_finite).sum())
                old, new = old[both], new[both]
            if len(old):
                moved = (new - old).abs().clamp(max=torch.finfo(torch.float64).max)
                moved = moved if exact is None else moved.maximum(exact)
                change.largest = max(change.largest, float(moved.max()))
                self._moved = math.hypot(self._moved, float(torch.linalg.vector_norm(moved)))
                self._was = math.hypot(self._was, float(torch.linalg.vector_norm(old)))
        relative = self._moved / self._was if self._was else math.inf
        change.relative = relative if math.isfinite(relative) else None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    except (RuntimeError, NotImplementedError):
        # torch can't compute with a packed dtype, so its bytes stand in.
        return tensor.view(INTEGERS[tensor.element_size()]).double()


def _batches(pairs: list[_Pair]) -> Iterator[list[tuple[_Pair, Box]]]:
    batch: list[tuple[_Pair, Box]] = []
    room = _BATCH_BYTES
    for pair in pairs:
        whole, width = Box.whole(pair.first.shape), max(pair.first.dtype.itemsize, pair.second.dtype.itemsize)
        for start in range(0, whole.volume, _BATCH_BYTES // width):
            for box in whole.cover(range(start, min(whole.volume, start + _BATCH_BYTES // width))):
                if box.volume * width > room:
                    yield batch
                    batch, room = [], _BATCH_BYTES
                batch.append((pair, box))
                room -= box.volume * width
    yield batch


def _measure(pairs: list[_Pair], sides: tuple[_Side, _Side], on_progress: OnProgress) -> None:
    total, done = sum(pair.first.nbytes + pair.second.nbytes for pair in pairs), 0
    for batch in _batches(pairs):
        old = [Read(pair.first, box, torch.empty(box.size, dtype=pair.first.dtype)) for pair, box in batch]
        new = [Read(pair.second, box, torch.empty(box.size, dtype=pair.second.dtype)) for pair, box in batch]
        sides[0].reader.read(old)
        sides[1].reader.read(new)
        for (pair, _), was, now in zip(batch, old, new, strict=True):
            pair.add(was.tensor, now.tensor)
            done += was.tensor.nbytes + now.tensor.nbytes
        on_progress(done, total)


def _compare_states(first: _Side, second: _Side, found: Difference, on_progress: OnProgress) -> None:
    pairs: list[_Pair] = []
    for path in {**first.nodes, **second.nodes}:
        old, new = first.nodes.get(path), second.nodes.get(path)
        before, after = first.describe(old) if old else None, second.describe(new) if new else None
        if not (old and new and old.stored and new.stored and old.stored.shape == new.stored.shape):
            is_same = before == after and not (old and old.stored)
        elif before == after and first.reader.fingerprint(old.stored) == second.reader.fingerprint(new.stored):
            is_same = True
        elif old.shape is not None and new.shape is not None and old.stored.nbytes:
            pairs.append(_Pair(path, old.stored, new.stored))
            continue
        else:
            is_same = before == after and first.reader.read_bytes(old.stored) == second.reader.read_bytes(new.stored)
        found.unchanged += is_same
        if not is_same:
            found.values.append(ValueChange(path, before, f"{after}, with other values" if before == after else after))
    _measure(pairs, (first, second), on_progress)
    # Equal values that were cut differently, or are -0.0 and 0.0, have been read for nothing.
    found.tensors = [one for pair in pairs if (one := pair.change).changed or one.before != one.after]
    found.unchanged += len(pairs) - len(found.tensors)


def _changes(first: Mapping[str, object], second: Mapping[str, object]) -> list[ValueChange]:
    old, new = ({path: text.as_json(value) for path, value in side.items()} for side in (first, second))
    changes = (ValueChange(path, old.get(path), new.get(path)) for path in old | new)
    return [change for change in changes if change.before != change.after]


def _about(run: str, checkpoint: Checkpoint) -> dict[str, Any]:
    return {"run": run} | {name: getattr(checkpoint, name) for name in ("id", "step", "health", "findings")}


def compare(
    ckpt: Checkpointer, first: str, second: str, *, other_run: str, key: str, rank: int, on_progress: OnProgress
) -> Difference:
    """`second` is a checkpoint of `other_run`."""
    other = (run := session_of(ckpt).run).other(other_run)
    old, new = ckpt.get(first), described(other.require(second).checkpoint)
    metadata = _changes(text.flat(old.metadata), text.flat(new.metadata))
    found = Difference(_about(run.name, old), _about(other.name, new), _changes(old.metrics, new.metrics), metadata)
    with run.open(old.id) as old_reader, other.open(new.id) as new_reader:
        sides = [_Side(reader, rank, key, allow_pickle=run.allow_pickle) for reader in (old_reader, new_reader)]
        if key and not (sides[0].nodes or sides[1].nodes):
            raise NotFound(f"neither checkpoint has the key {key!r}. `ckptd show --keys` lists them.")
        _compare_states(sides[0], sides[1], found, on_progress)
    return found
