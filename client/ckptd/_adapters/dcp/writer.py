"""Turns a DCP save plan into an ordinary save."""

import functools
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, TensorWriteData
from torch.distributed.tensor import DTensor
from torch.futures import Future

from ckptd import Checkpointer, Save, Sharded, UnsupportedValue
from ckptd.adapter import Agreed, Connector, SaveArguments, SubprocessSaver, Verbatim, has_subclass, plain_weight

from ..._state.restore.dcp_keys import from_dcp


class WithoutCheckpointId:
    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            raise ValueError("ckptd names checkpoints by run and step. Leave checkpoint_id out.")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _outline(value: Any) -> Any:
    """A tensor with none of its pieces yet, or a value that DCP takes to be equal on all ranks."""
    if has_subclass(plain_weight(value)):
        # It can't be cut into pieces from outside, so each rank that has it saves it.
        return value if isinstance(value, DTensor) else Agreed(value)
    if isinstance(value, DTensor | ShardedTensor):
        return Sharded(value.size(), [], dtype=value.dtype)
    return Agreed(Sharded(value.shape, [], dtype=value.dtype) if isinstance(value, torch.Tensor) else Verbatim(value))


def _own_part(state: dict[str, Any], plan: SavePlan, planner: SavePlanner) -> dict[str, Any]:
    """This rank's pieces of each tensor. Keys that other ranks write stay too, so that lists have no holes."""
    flat = {name: _outline(value) for name, value in state.items()}
    tensors: dict[str, list[tuple[TensorWriteData, Any]]] = defaultdict(list)
    for item in plan.items:
        if item.tensor_data is not None:
            if not has_subclass(plain_weight(state.get(item.index.fqn))):
                tensors[item.index.fqn].append((item.tensor_data, plain_weight(planner.resolve_data(item))))
        elif item.index.fqn not in flat:
            data: Any = planner.resolve_data(item)
            # These are bytes that this process has just made, not a checkpoint's.
            flat[item.index.fqn] = Agreed(Verbatim(torch.load(io.BytesIO(data.getvalue()), weights_only=False)))
    for name, parts in tensors.items():
        # A planner may have changed the dtype, so that is taken from the pieces.
        pieces = [(written.chunk.offsets, tensor) for written, tensor in parts if tensor.numel()]
        sharded = Sharded(parts[0][0].size, pieces, dtype=parts[0][1].dtype)
        flat[name] = sharded if isinstance(flat.get(name), Sharded) else Agreed(sharded)
    return flat


def _check_planner(state: dict[str, Any], plan: SavePlan, planner: Any, collectives: bool) -> None:
    """Values are saved as they are, and so are tensors without collectives. A planner may not change those."""
    methods = "resolve_data", "lookup_object", "transform_object"
    if all(getattr(type(planner), name, None) is getattr(DefaultSavePlanner, name) for name in methods):
        return
    for item in (item for item in plan.items if item.index.fqn in state):
        if item.tensor_data is None:
            stock: Any = DefaultSavePlanner().transform_object(item, state[item.index.fqn])
            is_kept = stock.getvalue() == planner.resolve_data(item).getvalue()
        else:
            is_kept = collectives
        if not is_kept:
            raise UnsupportedValue(
                f"{type(planner).__name__} may change {item.index.fqn}, but ckptd lets a planner change only tensors, "
                "and only with use_collectives=True. Change it in the state dict instead."
            )


class StorageWriter(WithoutCheckpointId, storage.StorageWriter):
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
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._saver: Checkpointer | SubprocessSaver = ckpt
        # Read now, as async_save writes them later.
        self._arguments = SaveArguments(step, metrics, tags, metadata)
        self._persist = persist
        self._collectives = True
        self._save: Save | None = None
        # Here RunExists is itself, and not an entry of DCP's CheckpointException.
        Connector(ckpt).check_can_save("Load it with ckptd.dcp.StorageReader, or call restore(state),")

    def __getstate__(self) -> dict[str, Any]:
        # async_save's process mode sends the writer to another process, which then acts for this rank.
        if isinstance(self._saver, SubprocessSaver):
            return vars(self)
        return vars(self) | {"_saver": Connector(self._saver).in_subprocess(self._arguments.step), "_save": None}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[storage.WriteResult]]:
        flat: dict[str, Any] = dict(getattr(planner, "state_dict", {}))
        _check_planner(flat, plan, planner, self._collectives)
        # Without collectives nobody has shared out the replicas, so the values speak for themselves.
        if self._collectives or not flat:
            flat = _own_part(flat, plan, planner)
        else:
            flat = {k: plain_weight(v) if isinstance(v, torch.Tensor) else Verbatim(v) for k, v in flat.items()}
        state = from_dcp(flat, getattr(planner, "mappings", {}))
        saver, given = self._saver, self._arguments
        save = saver.save if isinstance(saver, SubprocessSaver) else functools.partial(saver.save, given.step)
        self._save = save(
            state, metrics=given.metrics, tags=given.tags, persist=self._persist, metadata=given.metadata or None
        )
        written: Future[list[storage.WriteResult]] = Future()
        written.set_result([storage.WriteResult(one.index, one.tensor_storage_size() or 0, None) for one in plan.items])
        return written

    def finish(self, metadata: Metadata, results: list[list[storage.WriteResult]]) -> None:
        if self._save:
            self._save.wait("buffered")
