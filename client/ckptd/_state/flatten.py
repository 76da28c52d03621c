"""Walks a live state, and sets down everything but the tensors' bytes."""

import collections
import copy
import itertools
import weakref
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch

from ckptd_proto.limits import MAX_DEPTH, MAX_KEYS

from .._exceptions import UnsupportedValue
from .._models import Replicated
from .._pieces import Box
from . import containers, layout, pickles, values
from .flat import Flat, Own, Part, Shared, identity, is_dense
from .layout import Ranks, Replicas
from .memo import Memo
from .modules import ModuleNames, loaded_class
from .optimizer import ParameterNames, local_optimizer, named_groups, named_state, parameters_of
from .paths import Path, show, unique
from .rng import stateful
from .sharded import Agreed, Sharded, boxes_of
from .values import Json

# Fewer items are walked as quickly as they are compared.
_WORTH_A_MEMO = 16
_JUST_TEXT = {str}
_SAFE_KEYS = {str, int}
_VERSION_1 = {"t": "dict", "v": [1], "k": ["version"]}


def check_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict, such as {{'model': model}}, not a {type(state).__name__}.")


def flatten(state: Mapping[Any, Any], ranks: Ranks, memo: Memo, *, allow_pickle: bool) -> Flat:
    """`memo` goes from one save to the next, with the same `ranks`."""
    check_state(state)
    try:
        return _Walk(ranks, memo, allow_pickle).run(state)
    finally:
        memo.end_walk()


def _bytes_tensor(data: Any) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


class _Walk:
    def __init__(self, ranks: Ranks, memo: Memo, allow_pickle: bool) -> None:
        self._memo = memo
        self._ranks = ranks
        self._allow_pickle = allow_pickle
        self._flat = Flat()
        self._keys_left = MAX_KEYS
        self._everyone = Replicas(ranks.members)
        self._names = ParameterNames()
        self._module_nodes: list[Json] = []
        self._optimizers: list[tuple[dict[str, Json], torch.optim.Optimizer, Path, Replicas | None]] = []

    def run(self, state: Mapping[Any, Any]) -> Flat:
        self._flat.tree = self._node(state if type(state) in containers.MAPPINGS else dict(state), (), None)
        # Last, as they take their names from the modules, wherever those are.
        for node, optimizer, path, replicas in self._optimizers:
            node.update(self._optimizer(optimizer, path, replicas))
        return self._flat

    def _node(self, value: Any, path: Path, replicas: Replicas | None) -> Json:
        if is_dense(value):
            return self._tensor(value, path, replicas)
        if type(value) in containers.KINDS or type(value) in (set, frozenset):
            self._count(len(value) if isinstance(value, Sized) else len(vars(value)), path)
        if type(value) is list and value and _JUST_TEXT.issuperset(map(type, value)):
            # Such as an optimizer's names of parameters.
            return {"t": "list", "v": list(value)}
        if (plain := values.encode(value)) is not values.NOT_PLAIN:
            return plain
        if len(path) > MAX_DEPTH:
            raise UnsupportedValue(f"{show(path[:6])}/... contains itself, or is nested more than {MAX_DEPTH} deep.")
        if type(value) in containers.KINDS and (traits := containers.traits(value)) is not None:
            return self._container(value, traits, path, replicas)
        if layout.is_dtensor(value):
            return self._tensor(value, path, replicas)
        if isinstance(value, Replicated):
            return {"t": "replicated", "v": self._node(value.value, path, self._everyone)}
        if isinstance(value, Sharded):
            return self._sharded(value, path, replicas, distributed=True)
        if type(value) is Agreed and isinstance(value.value, Sharded):
            return self._sharded(value.value, path, None, distributed=False)
        if type(value) is Agreed:
            return {"t": "replicated", "v": self._node(value.value, path, None)}
        if isinstance(value, torch.nn.Module):
            return self._module(value, path, replicas)
        if isinstance(value, torch.optim.Optimizer):
            self._optimizers.append(({}, value, path, replicas))
            return self._optimizers[-1][0]
        if access := stateful(value):
            return {"t": "object", "v": self._node(access.state_dict(), path, replicas)}
        try:
            return self._other(value, path, replicas)
        except UnsupportedValue as error:
            raise UnsupportedValue(f"{show(path)} {error}") from error.__cause__

    def _count(self, keys: int, path: Path) -> None:
        self._keys_left -= keys
        if self._keys_left < 0:
            raise UnsupportedValue(
                f"{show(path) or 'the state'} takes the state past the limit of {MAX_KEYS:,} keys and items. "
                "Put long lists of numbers in a tensor or an array."
            )

    def _other(self, value: Any, path: Path, replicas: Replicas | None) -> Json:
        if type(value) in (set, frozenset):
            return values.encode_key(value, allow_pickle=self._allow_pickle)
        if type(value) in (bytes, bytearray):
            return {"t": type(value).__name__, "i": self._entry(_bytes_tensor(value), path, replicas)}
        if type(value) in (np.ndarray, np.memmap) and (descr := values.numpy_descr(value.dtype)):
            flat = np.require(value, requirements=["C", "W", "E"]).reshape(-1)
            data = torch.from_numpy(flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8))
            return {"t": "ndarray", "i": self._entry(data, path, replicas), "dtype": descr, "shape": value.shape}
        if isinstance(value, loaded_class("torch.distributed._shard.sharded_tensor", "ShardedTensor")):
            raise UnsupportedValue("is a ShardedTensor. Use a DTensor, as FSDP2 and tensor parallelism do.")
        if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
            raise UnsupportedValue("belongs to a lazy module that has not run yet. Run a forward pass first.")
        # Pickles of equal objects can differ, so they are never split among ranks.
        data = _bytes_tensor(pickles.dump(value, allow_pickle=self._allow_pickle))
        return {"t": "pickle", "i": self._entry(data, path, replicas and replicas._replace(first_only=True))}

    def _keys(self, keys: Any, path: Path) -> list[Json]:
        try:
            return [k if type(k) is str else values.encode_key(k, allow_pickle=self._allow_pickle) for k in keys]
        except UnsupportedValue as error:
            raise UnsupportedValue(f"a key of {show(path) or 'the state'} {error}") from None

    def _container(self, value: Any, traits: dict[str, Any], path: Path, replicas: Replicas | None) -> Json:
        items = containers.items(value)
        if len(items) < _WORTH_A_MEMO or not isinstance(next(iter(items.values())), torch.Tensor):
            return self._items(value, items, path, replicas) | traits
        keys = list(items)
        # 1, 1.0 and True are equal, and yet come back differently.
        if not _SAFE_KEYS.issuperset(map(type, keys)):
            return self._items(value, items, path, replicas) | traits
        metadata = {key: copy.copy(entry) for key, entry in getattr(value, "_metadata", {}).items()}
        given = type(value), keys, traits, replicas, metadata
        return self._memo.stretch(
            self._flat, path, given, list(items.values()), lambda: self._items(value, items, path, replicas) | traits
        )

    def _items(self, value: Any, items: Mapping[Any, Any], path: Path, replicas: Replicas | None) -> dict[str, Json]:
        node = {
            "t": containers.KINDS[type(value)],
            "v": [self._node(v, (*path, k), replicas) for k, v in items.items()],
        }
        if type(value) in containers.MAPPINGS:
            node["k"] = self._keys(items, path)
        if type(value) is collections.OrderedDict and hasattr(value, "_metadata"):
            node["metadata"] = self._metadata(value._metadata, path)
        return node

    def _metadata(self, metadata: Mapping[str, Any], path: Path) -> Json:
        """A state dict's versions, which load_state_dict consults. Nearly all are the same, so that is ready-made."""
        path = (*path, "_metadata")
        entries = [_VERSION_1 if v == {"version": 1} else self._node(v, (*path, k), None) for k, v in metadata.items()]
        return {"t": "dict", "v": entries, "k": self._keys(metadata, path)}

    def _module(self, module: torch.nn.Module, path: Path, replicas: Replicas | None) -> Json:
        names = ModuleNames(module, path)
        saved = module.state_dict()
        self._names.add_module(names, replicas)
        self._flat.modules.append(module)

        def walk() -> Json:
            members = [names.member(key) for key in saved]
            node = {
                "t": "ordered_dict",
                "k": [member.name for member in members],
                "v": [
                    self._node(value, (*path, member.name), member.replicas or replicas)
                    for member, value in zip(members, saved.values(), strict=True)
                ],
            }
            if hasattr(saved, "_metadata"):
                node["metadata"] = self._metadata({names.member(k).name: v for k, v in saved._metadata.items()}, path)
            return node

        given = weakref.ref(module), list(saved), names.wrappers, replicas, getattr(saved, "_metadata", None)
        node = self._memo.stretch(self._flat, path, given, list(saved.values()), walk)
        self._module_nodes.append(node)
        config = names.hugging_face_config(self._memo)
        return {"t": "module", "v": node} | ({"config": config} if config else {})

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: Path, outer: Replicas | None) -> dict[str, Json]:
        self._flat.optimizers.append(local_optimizer(optimizer))
        # A module's node is the same object for as long as the module has not changed.
        unchanged = list(map(id, self._module_nodes)), self._module_nodes, list(map(id, parameters_of(optimizer)))
        self._names = self._memo.value((path, "names"), unchanged, self._names.learnt)
        saved, replicas = named_state(optimizer, self._names)
        if replicas is None:
            return {"t": "object", "v": self._node(saved, path, outer)}
        entries = saved["state"]

        def walk() -> Json:
            nodes = [self._node(entry, (*path, "state", key), replicas[key] or outer) for key, entry in entries.items()]
            return {"t": "dict", "k": list(entries), "v": nodes}

        node = self._items({}, saved | {"state": None}, path, outer)
        if all(type(entry) is dict for entry in entries.values()):
            given = list(entries), list(map(list, entries.values())), replicas, outer
            leaves = list(itertools.chain.from_iterable(map(dict.values, entries.values())))
            node["v"][list(saved).index("state")] = self._memo.stretch(
                self._flat, (*path, "state"), given, leaves, walk
            )
        else:
            node["v"][list(saved).index("state")] = walk()
        if not entries:
            self._flat.growth += self._expected_state(local_optimizer(optimizer), outer)
        local = local_optimizer(optimizer)
        role = {"t": "optimizer", "class": type(local).__name__, "v": node}
        # The parts of a ZeroRedundancyOptimizer don't tell in which order the whole has its parameters.
        return role if local is optimizer else role | {"order": named_groups(optimizer, self._names)}

    def _expected_state(self, optimizer: torch.optim.Optimizer, outer: Replicas | None) -> int:
        moments = 2 if "betas" in optimizer.defaults else 1 if optimizer.defaults.get("momentum") else 0
        total = 0
        for parameter in parameters_of(optimizer):
            replicas = self._names.replicas(parameter) or outer
            size = parameter.numel() * parameter.element_size()
            if layout.is_dtensor(parameter):
                size, replicas = layout.local_tensor(parameter).nbytes, layout.spread(parameter).replicas
            if parameter.requires_grad:
                total += size // max(1, len(self._ranks.within(replicas.ranks)) if replicas else 1)
        return moments * total

    def _tensor(self, tensor: torch.Tensor, path: Path, replicas: Replicas | None) -> Json:
        if tensor.is_meta:
            raise UnsupportedValue(f"{show(path)} is on the meta device, so it has no values. Materialize it first.")
        kind = "parameter" if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter) else "tensor"
        node = {"t": kind, "i": self._entry(tensor, path, replicas)}
        return node | {"grad": True} if tensor.requires_grad else node

    def _keep(self, tensor: torch.Tensor) -> int:
        self._flat.tensors.append(tensor)
        return len(self._flat.tensors) - 1

    def _sharded(self, sharded: Sharded, path: Path, replicas: Replicas | None, *, distributed: bool) -> Json:
        if any(tensor.is_meta for _, tensor in sharded.pieces):
            raise UnsupportedValue(f"{show(path)} is on the meta device, so it has no values. Materialize it first.")
        table, key, parts = self._flat.table, unique(path), []
        table.append([values.dtype_name(sharded.dtype), sharded.global_shape, key, "cpu", distributed])
        for box, tensor in () if sharded.replica else boxes_of(sharded):
            source = self._keep(tensor)
            for part in self._ranks.my_parts(key, box, tensor.element_size(), replicas) if replicas else [box]:
                parts.append(Part(part, source, None if part == box else part.slices_in(box)))
        self._flat.shared.append(Shared(key, sharded.dtype, sharded.global_shape, parts, path))
        return {"t": "tensor", "i": len(table) - 1}

    def _entry(self, tensor: torch.Tensor, path: Path, replicas: Replicas | None) -> int:
        """Add a tensor to the table, unless it is tied to one that is there."""
        table = self._flat.table
        distributed = type(tensor) is not torch.Tensor and layout.is_dtensor(tensor)
        number = self._flat.numbers.setdefault(identity(tensor), len(table))
        if number < len(table):
            return number
        device, shape = "cpu" if tensor.is_cpu else tensor.device.type, tuple(tensor.shape)
        table.append([values.dtype_name(tensor.dtype), shape, None, device, distributed])
        if distributed and layout.is_dtensor(tensor):
            try:
                spread = layout.spread(tensor)
            except UnsupportedValue as error:
                raise UnsupportedValue(f"{show(path)} {error}") from None
            if (
                len(self._ranks.within(spread.mesh_ranks)) * len(spread.replicas.ranks) < len(spread.mesh_ranks)
                and spread.boxes
            ):
                raise UnsupportedValue(
                    f"{show(path)} is sharded over ranks that are not all saving. Give the Checkpointer a "
                    "process_group that has its whole mesh."
                )
            self._share(tensor._local_tensor, path, spread)
        elif replicas and tensor.numel():
            self._share(tensor, path, layout.Spread(((Box.whole(shape), Box.whole(shape)),), replicas.ranks, replicas))
        else:
            self._flat.own.append(Own(self._keep(tensor), number, tensor.dtype, shape, path))
        return number

    def _share(self, local: torch.Tensor, path: Path, spread: layout.Spread) -> None:
        entry, source, whole = self._flat.table[-1], self._keep(local), Box.whole(local.shape)
        key = entry[2] = unique(path) + self._ranks.label(spread.mesh_ranks)
        parts = []
        for box, place in spread.boxes:
            for part in self._ranks.my_parts(key, box, local.element_size(), spread.replicas):
                start = tuple(
                    at - origin + to for at, origin, to in zip(part.start, box.start, place.start, strict=True)
                )
                inside = Box(start, part.size)
                parts.append(Part(part, source, None if inside == whole else inside.slices_in(whole)))
        self._flat.shared.append(Shared(key, local.dtype, entry[1], parts, path))
