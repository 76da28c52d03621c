"""Walks a live state, and sets down everything but the tensors' bytes."""

import collections
import copy
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ckptd_common.limits import MAX_DEPTH

from ..._exceptions import UnsupportedValue
from ..._models import Replicated
from ..objects import fsdp1_optimizer, loaders, rng, subclasses
from ..objects.fsdp1 import Flattened
from ..objects.memo import Memo
from ..objects.modules import ModuleEntry, ModuleNames
from ..objects.optimizer import ParameterNames, local_optimizer, named_state, parameters_of, quantizes_shards
from ..pretrained.recording import record_model
from ..tree import containers, layout, pickles, values
from ..tree.flat import PLAIN_TENSORS, Flat, is_dense
from ..tree.layout import Ranks, ReplicaRanks
from ..tree.paths import Path, blaming, show
from ..tree.sharded import Agreed, Sharded, Stepped, Verbatim, as_sharded
from ..tree.values import Json
from . import stock_modules
from .budget import Budget
from .forms import note_forms
from .table import Table, check_has_values

# Fewer items are walked as quickly as they are compared.
_WORTH_A_MEMO = 16
# A value with this many items or bytes is walked only once, however often the state has it.
_WORTH_REUSING = 1000
# Either takes some tens of milliseconds at each save.
_BULKY_ITEMS, _BULKY_BYTES = 100_000, 8 << 20
_SAFE_KEYS = {str, int}
_VERSION_1 = {"t": "dict", "v": [1], "k": ["version"]}


def check_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict, such as {{'model': model}}, not a {type(state).__name__}.")


def flatten(state: Mapping[Any, Any], ranks: Ranks, memo: Memo, *, allow_pickle: bool, is_trial: bool) -> Flat:
    """`memo` goes from one save to the next, with the same `ranks`. A trial only finds out what a save will need."""
    check_state(state)
    try:
        return _Flattener(ranks, memo, allow_pickle, is_trial).run(state)
    finally:
        memo.end_walk()


class _WalkScope(NamedTuple):
    """What holds for everything below some place in the state."""

    # The ranks that have equal copies of it.
    replicas: ReplicaRanks | None = None
    # Whether it is in a state dict, whose owner expects back just what it put there.
    verbatim: bool = False
    # Whether it is in a module, which has a tensor of the same class to restore each into.
    in_module: bool = False
    # Whether each rank saves its shard of a DTensor as a value of its own.
    by_shard: bool = False

    def on(self, replicas: ReplicaRanks | None) -> "_WalkScope":
        return self if replicas is self.replicas else self._replace(replicas=replicas)


class _Walked(NamedTuple):
    # Holding it keeps its id from passing to another.
    value: Any
    node: Json
    items: int
    text: int


class _Flattener:
    """One walk through one state. Only the thread that saves uses it."""

    def __init__(self, ranks: Ranks, memo: Memo, allow_pickle: bool, is_trial: bool) -> None:
        self._memo = memo
        self._is_trial = is_trial
        self._ranks = ranks
        self._allow_pickle = allow_pickle
        self._flat = Flat(job=ranks.job)
        self._table = Table(self._flat, ranks)
        self._budget = Budget()
        self._seen: dict[Hashable, _Walked] = {}
        # Bytes that the walk itself has copied or pickled.
        self._copied = 0
        self._everyone = ReplicaRanks(ranks.members)
        self._modules: list[tuple[ModuleNames, ReplicaRanks | None]] = []
        self._module_nodes: list[Json] = []
        self._optimizers: list[tuple[dict[str, Json], torch.optim.Optimizer, Path, _WalkScope]] = []

    def run(self, state: Mapping[Any, Any]) -> Flat:
        self._flat.tree = self._node(state if type(state) in containers.MAPPINGS else dict(state), (), _WalkScope())
        # A module's node is the same object for as long as the module has not changed.
        parameters = [list(map(id, parameters_of(optimizer))) for _, optimizer, _, _ in self._optimizers]
        unchanged = list(map(id, self._module_nodes)), self._module_nodes, parameters
        names = self._memo.value("names", unchanged, lambda: ParameterNames(self._modules if parameters else ()))
        # Optimizers come last, as they take their names from the modules, wherever those are.
        for node, optimizer, path, scope in self._optimizers:
            first = len(self._flat.numbers)
            node.update(self._optimizer(optimizer, names, path, scope))
            note_forms(self._flat, first, self._memo, path)
        return self._flat

    def _node(self, value: Any, path: Path, scope: _WalkScope) -> Json:
        if is_dense(value):
            node = self._table.tensor(value, path, scope.replicas)
            return node | {"attributes": found} if scope.verbatim and (found := _attributes(value)) else node
        if (plain := values.encode(value)) is not values.NOT_PLAIN:
            if type(plain) is str or type(plain) is dict:
                self._budget.charge_strings(path, [str(plain)])
            return plain
        if len(path) > MAX_DEPTH:
            raise UnsupportedValue(f"{show(path[:6])}/... contains itself, or is nested more than {MAX_DEPTH} deep.")
        return self._once(value, path, scope)

    def _once(self, value: Any, path: Path, scope: _WalkScope) -> Json:
        """Walk a value, unless that has been done. A list that is doubled by reference soon has a trillion items."""
        budget, flat, key = self._budget, self._flat, (id(value), len(path), id(scope.replicas), scope[1:])
        if seen := self._seen.get(key):
            budget.charge(path, seen.items, seen.text)
            return seen.node
        before = budget.items, budget.text, self._copied, len(flat.table), len(flat.bulky)
        node = self._compound(value, path, scope)
        items, text, copied = budget.items - before[0], budget.text - before[1], self._copied - before[2]
        if items + text + copied >= _WORTH_REUSING:
            self._seen[key] = _Walked((value, scope), node, items, text)
            is_bulky = items - 4 * (len(flat.table) - before[3]) >= _BULKY_ITEMS or text + copied >= _BULKY_BYTES
            if is_bulky and len(flat.bulky) == before[4]:
                flat.bulky.append(path)
        return node

    def _compound(self, value: Any, path: Path, scope: _WalkScope) -> Json:
        if type(value) in containers.KINDS and (traits := containers.traits(value)) is not None:
            self._budget.charge(path, len(value) if isinstance(value, Sized) else len(vars(value)))
            return self._plain_list(value, path) or self._container(value, traits, path, scope)
        if isinstance(value, torch.Tensor):
            return self._special_tensor(subclasses.arrived(value), path, scope)
        if isinstance(value, Replicated):
            return {"t": "replicated", "v": self._node(value.value, path, scope.on(self._everyone))}
        if isinstance(value, Sharded):
            replicas = value.original.replicas if isinstance(value, Flattened) else scope.replicas
            return self._table.sharded(value, path, replicas, distributed=True)
        if type(value) is Stepped:
            self._flat.modules += value.modules
            self._flat.module_paths.add(path)
            self._flat.optimizers += map(local_optimizer, value.optimizers)
            return self._node(value.value, path, scope)
        if type(value) is Agreed and isinstance(value.value, Sharded):
            return self._table.sharded(value.value, path, None, distributed=False)
        if type(value) is Agreed:
            return {"t": "replicated", "v": self._node(value.value, path, scope.on(None))}
        if type(value) is Verbatim and scope.verbatim:
            return self._node(value.value, path, scope)
        if type(value) is not Verbatim and rng.stateful(value) is None:
            return self._other(value, path, scope)
        if scope.verbatim:
            # It is in another object's state dict, whose owner expects the object back.
            if kind := rng.generator_kind(value):
                return {**self._state_dict(value, path, scope), "class": kind}
            return (self._state_dict if isinstance(value, rng.RNG) else self._other)(value, path, scope)
        first = len(self._flat.numbers)
        node = self._state_dict(value, path, scope._replace(verbatim=True))
        note_forms(self._flat, first, self._memo, path)
        return node

    def _state_dict(self, owner: Any, path: Path, scope: _WalkScope) -> Json:
        if isinstance(owner, torch.nn.Module):
            return self._module(owner, path, scope._replace(in_module=True))
        if isinstance(owner, torch.optim.Optimizer):
            self._optimizers.append(({}, owner, path, scope._replace(by_shard=quantizes_shards(owner))))
            return self._optimizers[-1][0]
        if self._is_trial and loaders.is_loader(owner):
            # Asking for its state would begin a pass, before the script has set the epoch.
            return None
        if access := rng.stateful(owner):
            node = {"t": "object", "v": self._node(state := access.state_dict(), path, scope)}
            return node | {"place": list(place)} if (place := loaders.place_of(owner, state)) else node
        return self._node(owner.value, path, scope)

    def _plain_list(self, value: Any, path: Path) -> Json:
        """A list whose items are their own JSON, such as an optimizer's names of parameters, or `None`."""
        kinds = set(map(type, value)) if type(value) is list else None
        if kinds == {str}:
            self._budget.charge_strings(path, value)
        elif not (
            (kinds == {float} and all(map(math.isfinite, value)))
            or (kinds == {int} and max(map(abs, value)) <= values.LARGEST_PLAIN_INT)
        ):
            return None
        return {"t": "list", "v": list(value)}

    def _bytes(self, data: Any, path: Path, replicas: ReplicaRanks | None) -> int:
        self._copied += len(data)
        return self._table.entry(torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)), path, replicas)

    def _other(self, value: Any, path: Path, scope: _WalkScope) -> Json:
        replicas = scope.replicas
        if type(value) in (set, frozenset):
            return self._inline(value, path, show(path))
        if type(value) in (bytes, bytearray):
            return {"t": type(value).__name__, "i": self._bytes(value, path, replicas)}
        if type(value) in (np.ndarray, np.memmap) and (descr := values.numpy_descr(value.dtype)):
            flat = np.require(value, requirements=["C", "W", "E"]).reshape(-1)
            self._copied += 0 if np.may_share_memory(flat, value) else flat.nbytes
            data = torch.from_numpy(flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8))
            return {"t": "ndarray", "i": self._table.entry(data, path, replicas), "dtype": descr, "shape": value.shape}
        with blaming(show(path)):
            pickled = pickles.dump(value, allow_pickle=self._allow_pickle, in_state_dict=scope.verbatim)
        # Pickles of equal objects can differ, so they are never split among ranks.
        return {"t": "pickle", "i": self._bytes(pickled, path, replicas and replicas._replace(first_only=True))}

    def _inline(self, value: Any, path: Path, subject: str) -> Json:
        """A key or a set, which is spelt out in the tree."""
        with blaming(subject):
            size = values.measure_key(value, {})
        self._budget.charge(path, *size)
        with blaming(subject):
            return values.encode_key(value, allow_pickle=self._allow_pickle)

    def _keys(self, keys: Any, path: Path) -> list[Json]:
        self._budget.charge(path, size=sum(len(key) for key in keys if type(key) is str))
        return [k if type(k) is str else self._inline(k, path, f"a key of {show(path) or 'the state'}") for k in keys]

    def _special_tensor(self, tensor: torch.Tensor, path: Path, scope: _WalkScope) -> Json:
        """A tensor that is not plain and dense, unless it was only waiting for a collective."""
        if layout.is_dtensor(tensor) and (scope.by_shard or subclasses.is_sharded_subclass(tensor)):
            return self._shard(tensor, path, scope)
        if is_dense(tensor) or layout.is_dtensor(tensor):
            return self._table.tensor(tensor, path, scope.replicas)
        if sharded := as_sharded(tensor):
            among = tuple(dist.get_process_group_ranks(tensor._process_group))  # type: ignore[attr-defined]
            return self._table.sharded(sharded, path, None, distributed=True, among=among)
        if subclasses.is_subclass(tensor):
            return self._subclass(tensor, path, scope)
        if torch.nn.parameter.is_lazy(tensor):
            raise UnsupportedValue(
                f"{show(path)} belongs to a lazy module that has not run yet. Run a forward pass first."
            )
        return self._other(tensor, path, scope)

    def _subclass(self, tensor: torch.Tensor, path: Path, scope: _WalkScope) -> Json:
        check_has_values(tensor, path)
        if not (self._allow_pickle or scope.in_module or subclasses.is_registered(type(tensor))):
            raise UnsupportedValue(
                f"{show(path)} is a tensor of the class {type(tensor).__qualname__}, which can't be loaded without "
                "running code. Register it with torch.serialization.add_safe_globals, or pass allow_pickle=True."
            )
        inner, context = subclasses.take_apart(tensor)
        parts = self._node({"tensors": inner, "context": context}, path, scope._replace(verbatim=True))
        about = {"class": subclasses.name_of(type(tensor)), "stride": tensor.stride()}
        return _outline("subclass", tensor, parts) | about

    def _shard(self, tensor: Any, path: Path, scope: _WalkScope) -> Json:
        spread = self._table.spread(tensor, path)
        replicas = spread.replicas if len(spread.replicas.ranks) > 1 else None
        local = self._node(layout.local_of(tensor), path, scope.on(replicas))
        boxes = [[box.start, box.size, place.start] for box, place in spread.boxes]
        return _outline("shard", tensor, local) | {"boxes": boxes, "label": self._ranks.label(spread.mesh_ranks)}

    def _container(self, value: Any, traits: dict[str, Any], path: Path, scope: _WalkScope) -> Json:
        items = containers.items(value)
        if hasattr(value, "_metadata"):
            self._flat.module_paths.add(path)
        walk = functools.partial(self._items, value, items, path, scope, **traits)
        is_worth_it = len(items) >= _WORTH_A_MEMO and isinstance(next(iter(items.values())), torch.Tensor)
        # A memo compares keys. 1, 1.0 and True are equal, and yet come back differently.
        if not (is_worth_it and _SAFE_KEYS.issuperset(map(type, items))):
            return walk()
        metadata = {key: copy.copy(entry) for key, entry in getattr(value, "_metadata", {}).items()}
        return self._stretch(path, scope, (type(value), list(items), traits, metadata), list(items.values()), walk)

    def _stretch(
        self, path: Path, scope: _WalkScope, given: object, leaves: list[Any], walk: Callable[[], Json]
    ) -> Json:
        return walk() if scope.by_shard else self._memo.stretch(self._flat, path, (given, scope), leaves, walk)

    def _items(self, value: Any, items: Mapping[Any, Any], path: Path, scope: _WalkScope, **traits: Json) -> Json:
        node = {"t": containers.KINDS[type(value)], "v": [self._node(v, (*path, k), scope) for k, v in items.items()]}
        if type(value) in containers.MAPPINGS:
            node["k"] = self._keys(items, path)
        if type(value) is collections.OrderedDict and hasattr(value, "_metadata"):
            node["metadata"] = self._metadata(value._metadata, path)
        return node | traits

    def _metadata(self, metadata: Mapping[str, Any], path: Path) -> Json:
        """A state dict's versions, which load_state_dict consults. Nearly all are the same, so that is ready-made."""
        path, scope = (*path, "_metadata"), _WalkScope(verbatim=True)
        entries = [_VERSION_1 if v == {"version": 1} else self._node(v, (*path, k), scope) for k, v in metadata.items()]
        return {"t": "dict", "v": entries, "k": self._keys(metadata, path)}

    def _module(self, module: torch.nn.Module, path: Path, scope: _WalkScope) -> Json:
        stock = stock_modules.survey(module)
        names = ModuleNames(module, path, stock.classes if stock else None)
        if stock:
            keys, leaves, metadata = stock.state_dict(path, self._memo)
        else:
            saved = names.local.state_dict()
            keys, leaves, metadata = list(saved), list(saved.values()), getattr(saved, "_metadata", None)
        self._modules.append((names, scope.replicas))
        self._flat.modules.append(module)
        self._flat.module_paths.add(path)
        if not PLAIN_TENSORS.issuperset(map(type, leaves)):
            leaves = list(map(subclasses.plain_weight, leaves))

        def entry(member: ModuleEntry, value: Any) -> Json:
            value = Agreed(value) if member.is_attribute and not scope.replicas else value
            return self._node(value, (*path, member.name), scope.on(member.replicas or scope.replicas))

        def walk() -> Json:
            members = [names.member(key) for key in keys]
            spelt = self._keys([member.name for member in members], path)
            node = {"t": "ordered_dict", "k": spelt, "v": list(map(entry, members, leaves))}
            if metadata is not None:
                node["metadata"] = self._metadata({names.member(k).name: v for k, v in metadata.items()}, path)
            return node

        given = weakref.ref(module), keys, names.wrappers, names.kept_equal, metadata
        node = self._stretch(path, scope, given, leaves, walk)
        self._module_nodes.append(node)
        role: dict[str, Json] = {"t": "module", "v": node}
        if config := names.hugging_face_config(self._memo):
            role["config"] = config
        if self._ranks.rank == 0 and (recording := record_model(module)):
            role["files"] = self._table.entry(recording.archive, path, None)
        return role

    def _optimizer(
        self, optimizer: torch.optim.Optimizer, names: ParameterNames, path: Path, scope: _WalkScope
    ) -> Json:
        self._flat.optimizers.append(local := local_optimizer(optimizer))
        if not names.has_originals(optimizer):
            saved, replicas = named_state(optimizer, names)
            # The parts of a ZeroRedundancyOptimizer don't tell in which order the whole has its parameters.
            order = None if local is optimizer else names.groups(optimizer)
        elif not scope.by_shard and (split := fsdp1_optimizer.named_state(optimizer, names)):
            saved, replicas, order = split
        else:
            saved, replicas, order = optimizer.state_dict(), None, None
        if replicas is None:
            return {"t": "object", "v": self._node(saved, path, scope)}
        entries = saved["state"]

        def walk() -> Json:
            nodes = [
                self._node(entry, (*path, "state", key), scope.on(replicas[key] or scope.replicas))
                for key, entry in entries.items()
            ]
            return {"t": "dict", "k": list(entries), "v": nodes}

        node = self._items({}, saved | {"state": None}, path, scope)
        if all(type(entry) is dict for entry in entries.values()):
            given = list(entries), list(map(list, entries.values())), replicas
            leaves = list(itertools.chain.from_iterable(map(dict.values, entries.values())))
            node["v"][list(saved).index("state")] = self._stretch((*path, "state"), scope, given, leaves, walk)
        else:
            node["v"][list(saved).index("state")] = walk()
        if not entries:
            self._flat.growth += self._expected_state(local, names, scope.replicas)
        role = {"t": "optimizer", "class": type(local).__name__, "v": node}
        return role if order is None else role | {"order": order}

    def _expected_state(
        self, optimizer: torch.optim.Optimizer, names: ParameterNames, outer: ReplicaRanks | None
    ) -> int:
        moments = 2 if "betas" in optimizer.defaults else 1 if optimizer.defaults.get("momentum") else 0
        total = 0
        for parameter in parameters_of(optimizer):
            replicas = names.replicas(parameter) or outer
            size = parameter.numel() * parameter.element_size()
            if layout.is_dtensor(parameter):
                size, replicas = layout.local_of(parameter).nbytes, layout.spread(parameter, ("a parameter",)).replicas
            if parameter.requires_grad:
                total += size // max(1, len(self._ranks.within(replicas.ranks)) if replicas else 1)
        return moments * total


def _outline(kind: str, tensor: torch.Tensor, inner: Json) -> dict[str, Json]:
    """The node of a tensor that is made of other values."""
    node = {"t": kind, "dtype": values.dtype_name(tensor.dtype), "shape": tuple(tensor.shape), "v": inner}
    return node | {"parameter": isinstance(tensor, torch.nn.Parameter), "grad": tensor.requires_grad}


def _attributes(tensor: torch.Tensor) -> dict[str, Json]:
    """The plain values that were set on it. Libraries leave private ones and whole objects there."""
    encoded = {name: values.encode(value) for name, value in vars(tensor).items() if not name.startswith("_")}
    return {name: node for name, node in encoded.items() if node is not values.NOT_PLAIN}
