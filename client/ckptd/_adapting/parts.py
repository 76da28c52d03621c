"""Reads the parts of a checkpoint that a framework's own planner has chosen."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ckptd_common import names

from .._exceptions import NotFound, StateMismatch
from .._interrupts import deferring
from .._loading.reader import Reader
from .._loading.restore import log_restore
from .._pieces import Box
from .._ranks.group import Group
from .._session import Session
from .._state.objects.subclasses import copy_exactly, is_subclass
from .._state.restore import ownership
from .._state.restore.merged import MergedTreeBuilder
from .._state.tree import containers
from .._state.tree.paths import show
from .._state.tree.saved import Cursor, StoredTree
from .._state.tree.sharded import Sharded
from .._state.tree.values import torch_dtype

# Each key of a dict as a string, and each position in a list as a number.
KeyPath = tuple[str | int, ...]


class _KeyTree:
    def __init__(self, builder: MergedTreeBuilder) -> None:
        self.builder = builder
        self.has_subclasses = False
        self._cursors: dict[KeyPath, Cursor] = {}
        self.tree: dict[str, Any] = self._walk(builder.saved.root(), ())

    def _walk(self, cursor: Cursor, path: KeyPath) -> Any:
        self._cursors[path] = cursor
        node = cursor.sample
        if node.tensor:
            return torch.empty(node.tensor.shape, dtype=node.tensor.dtype, device="meta")
        if node.is_made_of_parts:
            self.has_subclasses = True
            return torch.empty(node.shape or (), dtype=torch_dtype(node.json["dtype"]), device="meta")
        if node.kind == "list":
            return [self._walk(cursor.child(key), (*path, at)) for at, key in enumerate(self.builder.keys(cursor))]
        if containers.is_dict(node.kind):
            return {str(key): self._walk(cursor.child(key), (*path, str(key))) for key in self.builder.keys(cursor)}
        return None

    def cursor(self, path: KeyPath) -> Cursor:
        if path not in self._cursors:
            raise NotFound(f"the checkpoint has no key {show(path)!r}.")
        return self._cursors[path]


class PartReader:
    """Made by `Connector.open`. It does not fall back from a damaged checkpoint.

    `checkpoint_id` is what the ref was resolved to. Ranks that each resolve alone may set it to one that they agree on.
    """

    def __init__(self, session: Session, ref: str) -> None:
        self._session, self._writer, self._ref = session, session.writer(), ref
        self._group = group = Group.of(session.settings.group)
        self._writer.job.expect(group)
        reply = session.run.require(ref, to_read=True, job=self._writer.job.id if group.rank == 0 else None)
        self._reply = reply
        self.checkpoint_id: str = reply.checkpoint.id
        # Each rank has been given an attempt of its own, so only rank 0's can name the job.
        if group.rank == 0:
            session.run.once.say(*reply.warnings)
            self._writer.job.note_choice(group, reply.attempt, self.checkpoint_id)
        # Known after `outline`.
        self.has_subclasses = False
        self._has_read_tensors = False

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Reader, _KeyTree]]:
        run = self._session.run
        with run.open(self.checkpoint_id) as reader:
            rank = self._group.rank if self._group.size == reader.world_size else None
            yield reader, _KeyTree(MergedTreeBuilder(StoredTree(reader, rank, allow_pickle=run.allow_pickle)))

    @deferring
    def outline(self) -> dict[str, Any]:
        """The checkpoint's dicts and lists, with a meta tensor for each tensor and `None` for any other value."""
        with self._open() as (_, outline):
            self.has_subclasses = outline.has_subclasses
            return outline.tree

    @deferring
    def read_subclasses(self, pieces: Iterable[tuple[KeyPath, Sequence[int], torch.Tensor]]) -> list[bool]:
        """Fill each tensor, which lies at that offset, if a tensor subclass was saved for it. Returns which were."""
        done = []
        with self._open() as (reader, outline):
            for path, offset, target in pieces:
                done.append((cursor := outline.cursor(path)).sample.is_made_of_parts)
                if done[-1]:
                    with outline.builder.reading_apart([]):
                        box = Box(tuple(offset), tuple(target.shape))
                        made = outline.builder.shard(cursor, target, may_be_plain=not is_subclass(target), box=box)
                        reader.read(outline.builder.reads)
                    if not copy_exactly(target, made):
                        target.copy_(made)
        self._has_read_tensors |= any(done)
        return done

    @deferring
    def read(self, tensors: Iterable[tuple[KeyPath, Sharded]], values: Iterable[KeyPath] = ()) -> list[Any]:
        """Fill the pieces of `tensors`, and return `values`.

        A first save continues from here, unless this was only a look at some values and no tensor.
        """
        began, tensors, values = time.monotonic(), list(tensors), list(values)
        self._has_read_tensors |= bool(tensors)
        with self._open() as (reader, outline):
            builder = outline.builder
            for path, sharded in tensors:
                builder.read_pieces(outline.cursor(path), sharded)
            for parent in dict.fromkeys(path[:-1] for path in values):
                if problem := ownership.misplaced_loader(outline.cursor(parent)):
                    raise StateMismatch(f"{problem}. Leave it out of the state dict that you load.")
            found = [builder.value(outline.cursor(path)) for path in values]
            reader.read(builder.reads)
            level = logging.INFO if self._group.rank == 0 else logging.DEBUG
            nbytes = sum(read.tensor.nbytes for read in builder.reads)
            run, step = self._session.run.name, names.step_of(self.checkpoint_id)
            log_restore(level, "restored", run, step, reader.source, nbytes, began)
        if not (self._has_read_tensors or {path[0] for path in values} >= outline.tree.keys()):
            return found
        self._writer.note_load(self.checkpoint_id, self._ref, self._reply)
        if self._group.rank == 0 and not self._writer.job.id:
            self._writer.job.note_resume(self._group, self._reply.attempt, self.checkpoint_id)
        return found
