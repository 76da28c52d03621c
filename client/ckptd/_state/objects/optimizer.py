"""Optimizer state keyed by parameter name, which holds under any layout, instead of by position."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from ..tree.layout import ReplicaRanks, loaded_class
from ..tree.paths import show
from .fsdp1 import Original
from .modules import ModuleNames


class ParameterNames:
    """The names that the modules and tensors of one state give to parameters."""

    def __init__(self, modules: Iterable[tuple[ModuleNames, ReplicaRanks | None]]) -> None:
        """Each module comes with the ranks that the state says have copies of it."""
        # By id: each name, alone and with its module's path. A tied parameter has several.
        self._names: dict[int, list[tuple[str, str]]] = defaultdict(list)
        self._replicas: dict[int, ReplicaRanks] = {}
        # By the id of a parameter of FSDP1's: those that it stands for.
        self._originals: dict[int, list[Original]] = {}
        self._positions: dict[int, int] = {}
        self._described: dict[tuple[int, ...], dict[Hashable, ReplicaRanks | None]] = {}
        for names, outer in modules:
            for original in names.units.originals if names.units else ():
                # The state may have one module twice.
                known = self._originals.setdefault(id(original.optimized), [])
                known += [original] * all(original.key != other.key for other in known)
            for parameter, member in names.parameters():
                self._names[id(parameter)].append((member.name, show((*names.path, member.name))))
                self._positions.setdefault(id(parameter), len(self._positions))
                if replicas := member.replicas or outer:
                    self._replicas.setdefault(id(parameter), replicas)

    def replicas(self, parameter: torch.Tensor) -> ReplicaRanks | None:
        return self._replicas.get(id(parameter))

    def originals(self, parameter: torch.Tensor) -> list[Original]:
        return self._originals.get(id(parameter), [])

    def has_originals(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether it steps the parameters of an FSDP1 module that is in the state."""
        return bool(self._originals) and any(map(self.originals, parameters_of(optimizer)))

    def position(self, parameter: object) -> int:
        """In the order of the modules. Those that no module has come last."""
        return self._positions.get(id(parameter), len(self._positions))

    def describe(self, parameters: list[torch.Tensor]) -> dict[Hashable, ReplicaRanks | None]:
        """Each parameter's key, in order, and who has copies of it."""
        if (ids := tuple(map(id, parameters))) not in self._described:
            keys = (keys[0] for keys in self.keys(parameters))
            self._described[ids] = dict(zip(keys, map(self.replicas, parameters), strict=True))
        return self._described[ids]

    def keys(self, parameters: list[torch.Tensor]) -> list[list[Hashable]]:
        """For each parameter, the key to save it under, then others that it may have been saved under."""
        named = [self._names.get(id(parameter), []) for parameter in parameters]
        short = [names[0][0] for names in named if names]
        # Two modules of one optimizer may use the same names.
        clash = len(set(short)) < len(short)
        return [[name for pair in names for name in pair[clash:]] or [position] for position, names in enumerate(named)]

    def groups(self, optimizer: torch.optim.Optimizer) -> list[list[Hashable]]:
        """The keys of each group's parameters."""
        keys = iter(self.keys(parameters_of(optimizer)))
        return [[next(keys)[0] for _ in group["params"]] for group in optimizer.param_groups]


def local_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """ZeroRedundancyOptimizer has this rank's part in an inner optimizer. Its own state dict takes a collective."""
    zero = loaded_class("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
    return getattr(optimizer, "optim", optimizer) if isinstance(optimizer, zero) else optimizer


def innermost(optimizer: Any) -> Any:
    """The optimizer that the wrappers of Accelerate and Lightning pass all their calls on to."""
    wrappers = "AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"
    is_wrapper = any(cls.__name__ in wrappers for cls in type(optimizer).__mro__)
    has_inner = is_wrapper and isinstance(optimizer.optimizer, torch.optim.Optimizer)
    return innermost(optimizer.optimizer) if has_inner else optimizer


def quantizes_shards(optimizer: torch.optim.Optimizer) -> bool:
    """torchao's choose by a shard's size whether to quantize it, so one rank's may be plain and another's not."""
    return any(cls.__module__.startswith("torchao.") for cls in type(innermost(local_optimizer(optimizer))).__mro__)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def named_state(
    optimizer: torch.optim.Optimizer, names: ParameterNames
) -> tuple[Any, dict[Hashable, ReplicaRanks | None] | None]:
    """The state dict by name, and who has copies of each entry. That is `None` if the dict has another form."""
    local = local_optimizer(optimizer)
    saved = local.state_dict()
    if not (isinstance(saved, Mapping) and isinstance(saved.get("state"), Mapping) and "param_groups" in saved):
        return saved, None
    parameters = parameters_of(local)
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    replicas = names.describe(parameters)
    # There are fewer names if a parameter is listed twice, which torch only warns of.
    if not len(numbers) == len(parameters) == len(replicas) or not saved["state"].keys() <= set(numbers):
        return saved, None
    if len(saved) > 2 and numbers != list(range(len(numbers))):
        # Its other entries may go by these numbers, so they must come back as they are.
        return saved, None
    key_of = dict(zip(numbers, replicas, strict=True))
    groups = [group | {"params": [key_of[number] for number in group["params"]]} for group in saved["param_groups"]]
    if local is not optimizer:
        # Schedulers write to the outer groups, which reach the inner ones only at the next step.
        pairs = zip(optimizer.param_groups, groups, strict=True)
        groups = [outer | {"params": group["params"]} for outer, group in pairs]
    named = {**saved, "state": {key_of[n]: entry for n, entry in saved["state"].items()}, "param_groups": groups}
    return named, replicas if local is optimizer else dict.fromkeys(replicas)
