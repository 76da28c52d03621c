"""Shows a checkpoint to DCP's load planner, and carries out its plan."""

import dataclasses
import io
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from ckptd_proto.names import step_of

from .._checkpointer import Checkpointer
from .._exceptions import NotFound, StateMismatch
from .._group import Group
from .._pieces import Box
from .._reader import Reader
from .._restore import log_restore
from .._source import Ref, ref_text
from .._state import containers
from .._state.build import Read
from .._state.paths import show
from .._state.saved import Cursor, Saved
from .._state.whole import WholeBuilder
from .writer import refuse_checkpoint_id


class _Flattened:
    """A checkpoint under the flat names that DCP would have given its values."""

    def __init__(self, builder: WholeBuilder) -> None:
        self.builder = builder
        self._by_path: dict[tuple[Any, ...], Cursor] = {}
        self.values, self.paths = flatten_state_dict(self._skeleton(builder.saved.root(), ()))

    def _skeleton(self, cursor: Cursor, path: tuple[Any, ...]) -> Any:
        self._by_path[path] = cursor
        node = cursor.sample
        if node.kind in ("tensor", "parameter") and node.stored:
            return torch.empty(node.stored.shape, dtype=node.stored.dtype, device="meta")
        if node.kind == "list":
            return [self._skeleton(cursor.child(key), (*path, key)) for key in self.builder.keys(cursor)]
        if containers.is_dict(node.kind):
            return {key: self._skeleton(cursor.child(key), (*path, str(key))) for key in self.builder.keys(cursor)}
        return None

    def cursor(self, name: str) -> Cursor:
        if name not in self.paths:
            raise NotFound(f"the checkpoint has no key {name!r}.")
        return self._by_path[tuple(self.paths[name])]


class StorageReader(storage.StorageReader):
    """Reads one checkpoint through `ckpt`, for `dcp.load`. All ranks get the same one.

    The run's next save continues from it. Unlike `restore`, it does not fall back from a damaged checkpoint.
    """

    def __init__(self, ckpt: Checkpointer, ref: Ref = "latest") -> None:
        self._ckpt = ckpt
        self._source = ckpt._session().source
        # Here NotFound is itself, and not an entry of DCP's CheckpointException.
        found, self._attempt = self._source.require(ref_text(ref), to_read=True)
        self._id, self._is_latest = found.id, ref_text(ref) == "latest"

    @contextmanager
    def _open(self) -> Iterator[tuple[Reader, _Flattened]]:
        group = Group.of(self._ckpt._process_group)
        with self._source.open(self._id) as reader:
            rank = group.rank if group.size == reader.world_size else None
            yield reader, _Flattened(WholeBuilder(Saved(reader, rank, allow_pickle=self._source.allow_pickle)))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        refuse_checkpoint_id(checkpoint_id)

    def read_metadata(self) -> Metadata:
        with self._open() as (_, flattened):
            described: dict[str, Any] = {}
            for name, value in flattened.values.items():
                described[name] = BytesStorageMetadata()
                if isinstance(value, torch.Tensor):
                    # One chunk, so that DCP asks for whole shards and leaves the pieces to the reader.
                    chunk = ChunkStorageMetadata(torch.Size([0] * value.dim()), value.shape)
                    described[name] = TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [chunk])
            return Metadata(described, planner_data=flattened.paths)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._is_coordinator = is_coordinator

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        # A save may have completed between one rank's look at `latest` and another's.
        oldest = min(plan.storage_data for plan in plans)
        return [dataclasses.replace(plan, storage_data=oldest) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        began, self._id = time.monotonic(), plan.storage_data
        objects, tensors = [], []
        with self._open() as (reader, flattened):
            builder = flattened.builder
            for item in plan.items:
                cursor = flattened.cursor(item.storage_index.fqn)
                if item.type == LoadItemType.BYTE_IO:
                    objects.append((item, builder.value(cursor)))
                else:
                    target = planner.resolve_tensor(item).detach()
                    builder.reads.append(read := _read_for(item, cursor, target))
                    tensors.append((item, target, read.tensor))
            reader.read(builder.reads)
            level = logging.INFO if self._is_coordinator else logging.DEBUG
            nbytes = sum(read.tensor.nbytes for read in builder.reads)
            log_restore(level, self._source.run, step_of(self._id), reader.source, nbytes, began)
        for item, target, filled in tensors:
            if filled is not target:
                target.copy_(filled)
            planner.commit_tensor(item, target)
        for item, value in objects:
            data = io.BytesIO()
            torch.save(value, data)
            data.seek(0)
            planner.load_bytes(item, data)
        self._ckpt._session().note_loaded(self._id, self._attempt, ref="latest" if self._is_latest else self._id)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _read_for(item: ReadItem, cursor: Cursor, target: torch.Tensor) -> Read:
    box = Box(tuple(item.storage_offsets), tuple(item.lengths))
    # A rank's own tensor is only its to take if it takes all of it.
    whole = cursor.own and cursor.own.stored and (cursor.own.stored.distributed or cursor.own.stored.shape == box.size)
    stored = cursor.agreed(trust_own=bool(whole)).stored
    if stored is None or (box.volume and box.intersect(Box.whole(stored.shape)) != box):
        raise StateMismatch(f"{show(cursor.path)} is {cursor.sample} in the checkpoint, which does not fit the state.")
    # DCP's own readers convert the dtype, so code written for it may rely on that.
    return Read(stored, box, target if target.dtype == stored.dtype else torch.empty_like(target, dtype=stored.dtype))
