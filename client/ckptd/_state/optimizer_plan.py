"""Plans an optimizer's restore, under any layout, whether or not it has ever stepped."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from ckptd_proto import text

from .._exceptions import Corrupt, StateMismatch
from . import layout
from .build import Builder
from .flat import identity
from .optimizer import ParameterNames, local_optimizer, parameters_of
from .paths import show
from .saved import Cursor, Node, Stored

# In torch.optim these are plain scalars, even beside a parameter that is a scalar DTensor.
_COUNTERS = ("step", "eta", "mu", "mu_product")
# A group's entries that list its parameters, and so depend on the layout.
_MEMBERS = ("params", "param_names")


def is_optimizer_state(cursor: Cursor) -> bool:
    return (
        "object" not in cursor.sample.roles
        and "param_groups" in cursor.sample.children
        and all("params" in group.children for group in _groups(cursor.sample))
    )


def _members(group: Node) -> list[Hashable]:
    nodes = group.children["params"].children.values()
    if any(node.kind != "plain" for node in nodes):
        raise Corrupt(f"{group.tree.name} is malformed: an optimizer's parameters are not names or numbers.")
    return [node.json for node in nodes]


def _groups(optimizer: Node) -> list[Node]:
    return list(optimizer.children["param_groups"].children.values())


class OptimizerPlan:
    def __init__(self, builder: Builder, optimizer: torch.optim.Optimizer, cursor: Cursor) -> None:
        self._builder = builder
        self._outer = optimizer
        self._optimizer = local_optimizer(optimizer)
        self._parameters = parameters_of(self._optimizer)
        self._cursor = cursor
        self._where = show(cursor.path)
        # Other optimizers may keep state of any shape. torch's own follows the parameter's.
        self._regular = type(self._optimizer).__module__.startswith("torch.optim") and not isinstance(
            self._optimizer, torch.optim.LBFGS
        )
        self._loaded: dict[Any, Any] = {}
        self.claimed: set[str] = set()
        self.unclaimed: set[str] = set()

    def _mismatch(self, problem: str) -> StateMismatch:
        return StateMismatch(f"{self._where} {problem} Pass skip=[{self._where!r}] to start it afresh.")

    def plan(self, names: ParameterNames, skipped_tensors: set[Hashable]) -> None:
        cursor, skip = self._cursor, self._builder.skip
        states = cursor.child("state")
        aliases = names.keys(self._parameters)
        no_state = skip.cover(states.path)
        # A parameter that keeps its values keeps its moments too.
        skipped = [
            identity(parameter) in skipped_tensors or skip.cover((*states.path, keys[0]), dotted=True)
            for parameter, keys in zip(self._parameters, aliases, strict=True)
        ]
        trees = [cursor.own] if cursor.own else cursor.everyone
        keys = self._match(aliases, trees)
        if cursor.own and any(key is None and not left for key, left in zip(keys, skipped, strict=True)):
            trees = cursor.everyone
            keys = self._match(aliases, trees)
        if lacking := [a[0] for a, key, left in zip(aliases, keys, skipped, strict=True) if key is None and not left]:
            raise self._mismatch(f"has parameters that the saved optimizer did not: {text.listing(lacking)}.")

        state = {}
        for number, (parameter, key, left) in enumerate(zip(self._parameters, keys, skipped, strict=True)):
            entry = states.child(key)
            if isinstance(key, int) and not entry.exists:
                # DCP turns every key into a string.
                entry = states.child(str(key))
            # A parameter that this rank saved with no state has none, whatever other ranks have.
            saved_here = cursor.own and trees == [cursor.own]
            if left or no_state:
                if parameter in self._optimizer.state:
                    state[number] = self._optimizer.state[parameter]
            elif entry.own if saved_here else entry.exists:
                state[number] = self._entry(entry, parameter)
        extras = {
            k: self._builder.value(cursor.child(k)) for k in cursor.child_keys() if k not in ("state", "param_groups")
        }
        self._loaded = {**extras, "state": state, "param_groups": self._param_groups(keys, trees)}

        listed = {key for tree in ([cursor.own] if cursor.own else trees) for g in _groups(tree) for key in _members(g)}
        self.claimed = {show((*states.path, key)) for key in keys if key is not None}
        extra = [(*states.path, key) for key in listed.difference(keys)]
        self.unclaimed = {show(path) for path in extra if not (no_state or skip.cover(path, dotted=True))}

    def _match(self, aliases: list[list[Hashable]], trees: list[Node]) -> list[Hashable | None]:
        """The key under which each live parameter was saved."""
        lists = [[_members(group) for group in _groups(tree)] for tree in trees]
        known = {key for groups in lists for members in groups for key in members}
        if any(isinstance(key, str) for key in known) and any(isinstance(keys[0], str) for keys in aliases):
            return [next((key for key in keys if key in known), None) for keys in aliases]
        if not aliases:
            return []
        # One side has no names, so position is all there is to go by.
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        if any(groups != lists[0] for groups in lists):
            raise self._mismatch("has other parameters on each rank, and no module in the state to name them by.")
        if sizes != list(map(len, lists[0])):
            raise self._mismatch(f"has groups of {sizes} parameters, but was saved with {list(map(len, lists[0]))}.")
        return [key for members in lists[0] for key in members]

    def _param_groups(self, keys: list[Hashable | None], trees: list[Node]) -> list[dict[str, Any]]:
        saved = [(set(_members(group)), group) for tree in trees for group in _groups(tree)]
        groups, start = [], 0
        for position, live in enumerate(self._optimizer.param_groups):
            numbers = range(start, start + len(live["params"]))
            start = numbers.stop
            mine = {keys[number] for number in numbers}
            sources = [group for members, group in saved if members & mine]
            if not sources and not numbers:
                sources = _groups(trees[0])[position : position + 1]
            settings = dict(live)
            if sources and not self._builder.skip.cover((*self._cursor.path, "param_groups")):
                settings = self._settings(position, live, sources)
            groups.append(settings | {key: live[key] for key in _MEMBERS if key in live} | {"params": list(numbers)})
        return groups

    def _settings(self, position: int, live: dict[str, Any], sources: list[Node]) -> dict[str, Any]:
        first = sources[0]
        names = [key for key in first.children if key not in _MEMBERS]
        for other in sources[1:]:
            for name in names:
                if name not in other.children or not first.children[name].same_as(other.children[name]):
                    raise self._mismatch(
                        f"has one group, number {position}, for parameters saved with different {name!r}."
                    )
        saved_class = self._cursor.sample.roles.get("optimizer", {}).get("class")
        live_class = type(self._optimizer).__name__
        unknown = [name for name in self._optimizer.defaults if name not in first.children]
        # A state dict from elsewhere names no class. A later torch may add a setting or two, but not replace them.
        foreign = saved_class is None and any(n not in live and n != "initial_lr" for n in names) and len(unknown) > 1
        if unknown and (foreign or saved_class not in (None, live_class)):
            raise self._mismatch(f"is a {live_class}, but was saved from {saved_class or 'another kind of optimizer'}.")
        group = Cursor(self._builder.saved, (*self._cursor.path, "param_groups", position), first, None)
        kept = {name: live[name] for name in live if name in unknown or self._builder.skip.cover((*group.path, name))}
        return {str(name): self._builder.value(group.child(name)) for name in names} | kept

    def _entry(self, entry: Cursor, parameter: torch.Tensor) -> Any:
        live = self._optimizer.state.get(parameter, {})

        made: dict[Stored, torch.Tensor] = {}

        def allocate(cursor: Cursor, stored: Stored) -> torch.Tensor:
            # What was one tensor is one again, so naming it often takes no more memory.
            if stored not in made:
                made[stored] = place_for(cursor, stored)
            return made[stored]

        def place_for(cursor: Cursor, stored: Stored) -> torch.Tensor:
            name = cursor.path[-1]
            if self._regular and stored.shape and not _broadcasts(stored.shape, parameter.shape):
                raise self._mismatch(
                    f"has a parameter of shape {list(parameter.shape)} where the checkpoint has {show(cursor.path)}, "
                    f"{cursor.sample}. Are the parameters in the same order?"
                )
            current = live.get(name) if len(cursor.path) == len(entry.path) + 1 else None
            if isinstance(current, torch.Tensor) and (current.dtype, current.shape) == (stored.dtype, stored.shape):
                settled = not layout.is_dtensor(current) or not any(p.is_partial() for p in current.placements)
                if settled and current.layout is torch.strided and current.is_contiguous():
                    return current
            if stored.shape == parameter.shape and (stored.shape or stored.distributed or name not in _COUNTERS):
                if not layout.is_dtensor(parameter):
                    self._builder.saved.vouch_for(stored)
                return torch.empty_like(parameter, dtype=stored.dtype, requires_grad=False)
            if layout.is_dtensor(parameter) and (stored.distributed or (self._regular and stored.shape)):
                return _replicated_like(parameter, self._builder.empty(stored, parameter.device))
            return self._builder.empty(stored, parameter.device if stored.shape else "cpu")

        return self._builder.value(entry, allocate=allocate)

    def apply(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer
        optimizer.load_state_dict(self._loaded)
        for number, entry in self._loaded["state"].items():
            loaded = optimizer.state[self._parameters[number]]
            for name, value in entry.items() if isinstance(entry, Mapping) else ():
                # load_state_dict casts every tensor to its parameter's dtype, and garbles strings.
                cast = loaded.get(name)
                if isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor):
                    if cast.dtype != value.dtype:
                        loaded[name] = value.to(cast.device) if value.dim() else value
                elif name in loaded and not isinstance(cast, torch.Tensor):
                    loaded[name] = value
        if optimizer is not self._outer:
            for outer, group in zip(self._outer.param_groups, optimizer.param_groups, strict=True):
                outer.update({key: value for key, value in group.items() if key not in _MEMBERS})
        return self._outer


def _broadcasts(shape: tuple[int, ...], to: torch.Size) -> bool:
    return len(shape) == len(to) and all(n in (1, m) for n, m in zip(shape, to, strict=True))


def _replicated_like(parameter: Any, local: torch.Tensor) -> torch.Tensor:
    """As `new_zeros` makes a state of another shape, such as Adafactor's factors."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = parameter.device_mesh
    return DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim, run_check=False)
