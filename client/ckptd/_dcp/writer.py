"""Turns a DCP save plan into an ordinary save."""

import io
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.futures import Future

from .._checkpointer import Checkpointer
from .._delegate import Delegate
from .._handle import Save
from .._pieces import Box
from .._save import check_metrics, check_step, check_tags
from .._state import layout
from .._state.flatten import Agreed, Pieces
from .._state.modules import loaded_class


def refuse_checkpoint_id(checkpoint_id: object) -> None:
    if checkpoint_id:
        raise ValueError("ckptd names checkpoints by run and step. Leave checkpoint_id out.")


def _outline(value: Any) -> Any:
    """A tensor with none of its pieces yet, or a value that DCP takes to be equal on all ranks."""
    sharded = loaded_class("torch.distributed._shard.sharded_tensor", "ShardedTensor")
    if isinstance(value, (torch.Tensor, *sharded)):
        tensor: Any = value
        return Pieces(tensor.dtype, tuple(tensor.size()), [], layout.is_dtensor(value) or isinstance(value, sharded))
    return Agreed(value)


def _add(flat: dict[str, Any], item: WriteItem, planner: SavePlanner) -> None:
    name = item.index.fqn
    if item.tensor_data is None:
        if name not in flat:
            data = planner.resolve_data(item)
            # These are bytes that this process has just made, not a checkpoint's.
            flat[name] = Agreed(torch.load(io.BytesIO(data.getvalue()), weights_only=False))  # type: ignore[union-attr]
        return
    tensor: Any = planner.resolve_data(item)
    pieces = flat.get(name)
    if not isinstance(pieces, Pieces) or not pieces.parts:
        # A planner may have changed the dtype.
        distributed = isinstance(pieces, Pieces) and pieces.distributed
        pieces = flat[name] = Pieces(tensor.dtype, tuple(item.tensor_data.size), [], distributed)
    if tensor.numel():
        chunk = item.tensor_data.chunk
        pieces.parts.append((Box(tuple(chunk.offsets), tuple(chunk.sizes)), tensor))


class StorageWriter(storage.StorageWriter):
    """Saves one step through `ckpt`. Every rank makes one for each call of `dcp.save` or `dcp.async_save`.

    That call ends once the checkpoint is buffered. `ckpt.flush()` and `ckpt.close()` wait until it is durable.
    """

    def __init__(
        self,
        ckpt: Checkpointer,
        step: int,
        *,
        metrics: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        persist: bool = False,
    ) -> None:
        self._ckpt: Checkpointer | Delegate = ckpt
        # Read now, as async_save writes them later.
        self._step, self._metrics, self._tags = check_step(step), check_metrics(metrics), check_tags(tags)
        self._persist = persist
        self._collectives = True
        self._save: Save | None = None
        # Here RunExists is itself, and not an entry of DCP's CheckpointException.
        ckpt._writing().ready_to_save()

    def __getstate__(self) -> dict[str, Any]:
        # async_save's process mode sends the writer to another process, which then acts for this rank.
        if isinstance(self._ckpt, Delegate):
            return vars(self)
        return vars(self) | {"_ckpt": self._ckpt._delegate(self._step), "_save": None}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        refuse_checkpoint_id(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[storage.WriteResult]]:
        flat: dict[str, Any] = dict(getattr(planner, "state_dict", {}))
        # Without collectives nobody has shared out the replicas, so the values speak for themselves.
        if self._collectives or not flat:
            # Keys that other ranks write stay in this rank's tree too, so that lists have no holes.
            flat = {name: _outline(value) for name, value in flat.items()}
            for item in plan.items:
                _add(flat, item, planner)
        paths = getattr(planner, "mappings", {})
        state = unflatten_state_dict(flat, {name: paths.get(name, (name,)) for name in flat})
        self._save = self._ckpt.save(self._step, state, metrics=self._metrics, tags=self._tags, persist=self._persist)
        written: Future[list[storage.WriteResult]] = Future()
        written.set_result(
            [storage.WriteResult(item.index, item.tensor_storage_size() or 0, None) for item in plan.items]
        )
        return written

    def finish(self, metadata: Metadata, results: list[list[storage.WriteResult]]) -> None:
        if self._save:
            self._save.wait("buffered")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False
