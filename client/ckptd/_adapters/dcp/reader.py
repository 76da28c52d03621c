"""Shows a checkpoint to DCP's load planner, and carries out its plan."""

import dataclasses
import io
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

from ckptd import Checkpoint, Checkpointer, NotFound, Sharded, StateMismatch
from ckptd.adapter import Connector

from .writer import WithoutCheckpointId


class StorageReader(WithoutCheckpointId, storage.StorageReader):
    """Reads one checkpoint through `ckpt`, for `dcp.load`. All ranks get the same one.

    The run's next save continues from it, unless the load is only a look at some values and no tensor.
    Unlike `restore`, it does not fall back from a damaged checkpoint.
    """

    def __init__(self, ckpt: Checkpointer, ref: str | int | Checkpoint = "latest") -> None:
        # Here NotFound is itself, and not an entry of DCP's CheckpointException.
        self._parts = Connector(ckpt).open(ref)
        # By the flat name that DCP would have given it: each value's outline, and its key path.
        self._saved: dict[str, Any] = {}
        self._paths: dict[str, Any] = {}

    def read_metadata(self) -> Metadata:
        self._saved, self._paths = flatten_state_dict(self._parts.outline())
        described: dict[str, Any] = {}
        for name, value in self._saved.items():
            described[name] = BytesStorageMetadata()
            if isinstance(value, torch.Tensor):
                # One chunk, so that DCP asks for whole shards and leaves the pieces to ckptd.
                chunk = ChunkStorageMetadata(torch.Size([0] * value.dim()), value.shape)
                described[name] = TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [chunk])
        return Metadata(described, planner_data=self._paths)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """There is nothing to set up."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._parts.checkpoint_id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        # A save may have completed between one rank's look at `latest` and another's.
        oldest = min(plan.storage_data for plan in plans)
        return [dataclasses.replace(plan, storage_data=oldest) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if plan.storage_data != self._parts.checkpoint_id or not self._saved:
            self._parts.checkpoint_id = plan.storage_data
            self.read_metadata()
        objects = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [(i, planner.resolve_tensor(i).detach()) for i in plan.items if i.type != LoadItemType.BYTE_IO]
        plain = tensors
        if self._parts.has_subclasses:
            were_read = self._parts.read_subclasses((self._path(i), i.storage_offsets, t) for i, t in tensors)
            plain = [one for one, was_read in zip(tensors, were_read, strict=True) if not was_read]
        wanted = [(self._path(item), self._piece(item, target)) for item, target in plain]
        values = self._parts.read(wanted, map(self._path, objects))
        for (_, target), (_, sharded) in zip(plain, wanted, strict=True):
            if (filled := sharded.pieces[0][1]) is not target:
                target.copy_(filled)
        for item, target in tensors:
            planner.commit_tensor(item, target)
        for item, value in zip(objects, values, strict=True):
            data = io.BytesIO()
            torch.save(value, data)
            data.seek(0)
            planner.load_bytes(item, data)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _path(self, item: ReadItem) -> tuple[str | int, ...]:
        if (name := item.storage_index.fqn) not in self._paths:
            raise NotFound(f"the checkpoint has no key {name!r}.")
        return tuple(self._paths[name])

    def _piece(self, item: ReadItem, target: torch.Tensor) -> Sharded:
        name = item.storage_index.fqn
        if not isinstance(saved := self._saved[name], torch.Tensor):
            raise StateMismatch(f"{name} is a tensor in the state, but not in the checkpoint.")
        # DCP's own readers convert the dtype, so code written for it may rely on that.
        is_fit = target.dtype == saved.dtype and type(target) is torch.Tensor
        into = target if is_fit else torch.empty(target.shape, dtype=saved.dtype, device=target.device)
        try:
            return Sharded(saved.shape, [(item.storage_offsets, into)])
        except ValueError:
            raise StateMismatch(
                f"{name} is {list(saved.shape)} in the checkpoint, which does not fit the state."
            ) from None
