"""FSDP1 keeps each unit's parameters end to end in a flat one, and each rank has a stretch of that.

Its own state dicts gather every unit. Here each parameter is instead a `Sharded` of views into the rank's stretch,
so nothing is communicated or copied, and the checkpoint is the one that the unwrapped model would give.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..._exceptions import UnsupportedValue
from ..tree.layout import ReplicaRanks
from ..tree.paths import Path, show
from ..tree.sharded import Sharded, flat_pieces
from . import members

MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"
_HOOKS = "_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"


class Original:
    """One of the parameters that FSDP1 has flattened."""

    def __init__(self, unit: Any, number: int, replicas: ReplicaRanks | None) -> None:
        self.flat = flat = unit._handle.flat_param
        self.shape: torch.Size = flat._shapes[number]
        self.replicas = replicas
        self._is_sharded: bool = unit._handle.uses_sharded_strategy
        self.key: Hashable = id(flat), number
        # What an optimizer has in its place: with use_orig_params, the rank's part of it.
        self.optimized: torch.Tensor = flat if flat._params is None else flat._params[number]
        shard = flat._shard_param_infos[number]
        self.count: int = shard.numel_in_shard or 0
        self._offset, self._start = shard.offset_in_shard or 0, shard.intra_param_start_idx or 0
        # Each module that has it, and the attribute.
        self.holders = [(flat._param_infos[number].module, flat._param_infos[number].param_name)]
        self.holders += [
            (tied.module, tied.param_name)
            for tied in flat._shared_param_infos
            if (tied.prim_module, tied.prim_param_name) == self.holders[0]
        ]

    @property
    def stretch(self) -> torch.Tensor:
        """This rank's. The flat parameter itself may be gathered, or of lower precision, after a forward pass."""
        local: torch.Tensor = getattr(self.flat, "_local_shard", self.flat)
        return local.detach()

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Of each tensor that an optimizer keeps for `optimized`."""
        if self.optimized is self.flat:
            return tuple(self.stretch.shape)
        return (self.count,) if self._is_sharded else tuple(self.shape)

    @property
    def is_stepped_here(self) -> bool:
        return self.state_shape != (0,)

    def _within(self, tensor: torch.Tensor, offset: int) -> "Flattened":
        pieces = flat_pieces(self.shape, self._start, tensor.reshape(-1)[offset : offset + self.count])
        return Flattened(self, pieces, tensor.dtype)

    def weight(self) -> "Flattened":
        return self._within(self.stretch, self._offset)

    def part_of(self, state: torch.Tensor) -> "Flattened":
        """Its part of a tensor that an optimizer keeps."""
        return self._within(state, self._offset if self.optimized is self.flat else 0)


class Flattened(Sharded):
    def __init__(self, original: Original, pieces: Any, dtype: torch.dtype) -> None:
        super().__init__(original.shape, pieces, dtype=dtype)
        self.original = original


def _replicas(unit: Any) -> ReplicaRanks | None:
    """The ranks that have the same stretch."""
    group = getattr(unit, "_inter_node_pg", None) if unit._handle.uses_sharded_strategy else unit.process_group
    return ReplicaRanks(tuple(dist.get_process_group_ranks(group))) if group else None


def _is_fsdps(hook: Any) -> bool:
    return (getattr(getattr(hook, "hook", hook), "__module__", None) or "").startswith("torch.distributed.fsdp")


class Units:
    """The FSDP1 units in one module. `kind` is their class."""

    def __init__(self, module: torch.nn.Module, path: Path, kind: tuple[type, ...]) -> None:
        self._module = module
        self._wrappers: list[Any] = [part for part in members.modules(module) if isinstance(part, kind)]
        self._units = [unit for unit in self._wrappers if unit._handle]
        self.originals: list[Original] = []
        for unit in self._units:
            if any(extension is not None for extension in unit._handle.flat_param._param_extensions):
                raise UnsupportedValue(
                    f"{show(path)} has FSDP1 on top of tensor parallelism. Use fully_shard (FSDP2) for that."
                )
            replicas = _replicas(unit)
            self.originals += [Original(unit, n, replicas) for n in range(unit._handle.flat_param._num_params)]

    @contextlib.contextmanager
    def _unwrapped(self) -> Iterator[dict[Hashable, torch.Tensor]]:
        """Have the module look as it did before FSDP1, with a meta tensor for each parameter. Yields those by key."""
        changes: dict[tuple[torch.nn.Module, str], dict[Any, Any]] = {}
        for unit in self._wrappers:
            for name in _HOOKS:
                changes[unit, name] = {key: hook for key, hook in vars(unit)[name].items() if not _is_fsdps(hook)}
            kept = {name: p for name, p in unit.module._parameters.items() if name != "_flat_param"}
            changes[unit.module, "_parameters"] = kept
        stand_ins: dict[Hashable, torch.Tensor] = {}
        for original in self.originals:
            stand_ins[original.key] = torch.empty(original.shape, dtype=original.stretch.dtype, device="meta")
            for holder, name in original.holders:
                changes.setdefault((holder, "_parameters"), dict(holder._parameters))[name] = stand_ins[original.key]
        before = {(owner, name): vars(owner)[name] for owner, name in changes}
        try:
            for (owner, name), changed in changes.items():
                vars(owner)[name] = changed
            yield stand_ins
        finally:
            for (owner, name), usual in before.items():
                vars(owner)[name] = usual

    def named_parameters(self) -> list[tuple[str, Any]]:
        with self._unwrapped() as stand_ins:
            originals = {id(stand_ins[original.key]): original for original in self.originals}
            named = members.named_tensors(self._module, "_parameters")
            return [(key, originals.get(id(parameter), parameter)) for key, parameter in named]

    def state_dict(self) -> Any:
        with self._unwrapped() as stand_ins:
            saved = self._module.state_dict()
        weights = {stand_ins[one.key].untyped_storage()._cdata: one.weight() for one in self.originals}
        for key, value in saved.items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                saved[key] = weights.get(value.untyped_storage()._cdata, value)
        return saved

    def load_state_dict(self, given: Any) -> None:
        """The parameters among `given` have been filled where they are."""
        with self._unwrapped() as stand_ins:
            for key, value in given.items():
                if isinstance(value, Flattened):
                    given[key] = stand_ins[value.original.key]
            self._module.load_state_dict(given)
        for unit in self._units:
            handle = unit._handle
            # A forward pass with no backward one leaves it gathered, and the next would use that copy.
            if hasattr(handle.flat_param, "_local_shard") and not handle.needs_unshard():
                handle.reshard(handle.uses_sharded_strategy)
                handle._prefetched = False


def split_entry(entry: Mapping[Any, Any], original: Original) -> dict[Any, Any] | None:
    """One parameter's share of an optimizer's state. `None` unless each tensor is a scalar or goes by element."""
    share = dict(entry)
    for name, value in entry.items():
        if isinstance(value, torch.Tensor) and (value.dim() or (name != "step" and not original.state_shape)):
            if type(value) is not torch.Tensor or value.shape != original.state_shape:
                return None
            share[name] = original.part_of(value)
    return share
