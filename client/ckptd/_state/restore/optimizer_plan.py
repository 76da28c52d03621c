"""Plans an optimizer's restore, under any layout, whether or not it has ever stepped."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from ckptd_common import text

from ..._exceptions import Corrupt, StateMismatch
from ..._log import log
from ..._patching import replacing
from ..objects.optimizer import ParameterNames, innermost, local_optimizer, parameters_of
from ..tree import layout
from ..tree.paths import show
from ..tree.saved import Cursor, TreeNode
from .build import Builder
from .group_order import Restored, check_schedulers
from .optimizer_memory import StateMemory, is_among
from .own_loading import is_stock

# A group's entries that list its parameters, and so depend on the layout.
_MEMBERS = ("params", "param_names")


def is_optimizer_state(cursor: Cursor) -> bool:
    return (
        "object" not in cursor.sample.roles
        and "param_groups" in cursor.sample.children
        and all("params" in group.children for group in _groups(cursor.sample))
    )


def _members(group: TreeNode) -> list[Hashable]:
    nodes = group.children["params"].children.values()
    if any(node.kind != "plain" for node in nodes):
        raise Corrupt(f"{group.tree.name} is malformed: an optimizer's parameters are not names or numbers.")
    return [node.json for node in nodes]


def _groups(optimizer: TreeNode) -> list[TreeNode]:
    return list(optimizer.children["param_groups"].children.values())


def has_names(cursor: Cursor) -> bool:
    """Whether the saved optimizer goes by its parameters' names."""
    keys = (key for group in _groups(cursor.sample) for key in _members(group))
    return any(isinstance(key, str) for key in keys) or "order" in cursor.sample.roles.get("optimizer", {})


def state_by_position(optimizer: torch.optim.Optimizer, cursor: Cursor, like: Any) -> Any:
    """For an optimizer whose state dict has a form of its own: `like`, with each parameter standing in for its state.

    That is how the state of one that has not stepped yet is known to lie across the ranks.
    """
    states = cursor.child("state")
    if not (isinstance(like, dict) and isinstance(like.get("state"), dict) and states.exists):
        return like
    entries = {}
    for number, parameter in enumerate(parameters_of(optimizer)):
        if layout.is_dtensor(parameter) and (entry := states.child(number)).exists:
            entries[number] = {k: parameter for k, one in entry.sample.children.items() if one.shape == parameter.shape}
    return like | {"state": like["state"] | {n: some | like["state"].get(n, {}) for n, some in entries.items()}}


class OptimizerPlan:
    """Plans one optimizer. If it has loading code of its own, it gets new tensors unchecked, as it may convert them."""

    def __init__(self, builder: Builder, optimizer: torch.optim.Optimizer, cursor: Cursor, others: Restored) -> None:
        self._builder = builder
        self._others = others
        self._outer = optimizer
        self._optimizer = local_optimizer(optimizer)
        self._parameters: list[Any] = parameters_of(self._optimizer)
        self._sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        self._cursor = cursor
        self._where = show(cursor.path)
        self._defaults = getattr(self._optimizer, "defaults", {})
        self._innermost = innermost(self._optimizer)
        self._stock = is_stock(self._innermost)
        self._is_torchs = type(self._innermost).__module__.startswith("torch.optim")
        # Other optimizers may keep state of any shape. torch's own follows the parameter's.
        self._regular = self._stock and self._is_torchs and not isinstance(self._innermost, torch.optim.LBFGS)
        self._unsettled: set[int] = set()
        # Settings that were not saved, by group, for those that the optimizer does not supply as it loads.
        self._fallbacks: list[dict[str, Any]] = []
        self._loaded: dict[Any, Any] = {}
        self.claimed: set[str] = set()
        self.unclaimed: set[str] = set()

    def _mismatch(self, problem: str) -> StateMismatch:
        return StateMismatch(f"{self._where} {problem} Pass skip=[{self._where!r}] to start it afresh.")

    def plan(self, names: ParameterNames, skipped_tensors: set[Hashable], unsettled: set[int]) -> None:
        """`unsettled` has the ids of the parameters whose modules convert, which may rename and resize them."""
        self._unsettled = unsettled
        cursor, skip = self._cursor, self._builder.skip
        states = cursor.child("state")
        aliases = names.keys(self._parameters)
        no_state = skip.cover(states.path)
        # A parameter that keeps its values keeps its moments too.
        skipped = [
            (bool(skipped_tensors) and is_among(parameter, skipped_tensors))
            or skip.cover((*states.path, keys[0]), dotted=True)
            for parameter, keys in zip(self._parameters, aliases, strict=True)
        ]
        trees = [cursor.own] if cursor.own else cursor.everyone
        keys = self._match(aliases, trees)
        if cursor.own and any(key is None and not left for key, left in zip(keys, skipped, strict=True)):
            trees = cursor.everyone
            keys = self._match(aliases, trees)
        if lacking := [a[0] for a, key, left in zip(aliases, keys, skipped, strict=True) if key is None and not left]:
            raise self._mismatch(f"has parameters that the saved optimizer did not: {text.listing(lacking)}.")

        state: dict[Hashable, Any] = {}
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
        listed = {key for tree in ([cursor.own] if cursor.own else trees) for g in _groups(tree) for key in _members(g)}
        if "optimizer" not in cursor.sample.roles and not no_state:
            # A state dict that was saved as it is may have entries that are no parameter's, such as a count of steps.
            names_in_use = set(map(str, listed))
            loose = [key for key in states.child_keys() if isinstance(key, str) and key not in names_in_use]
            state |= {key: self._builder.value(states.child(key)) for key in loose}
        others = (key for key in cursor.child_keys() if key not in ("state", "param_groups"))
        extras = {key: self._builder.value(cursor.child(key)) for key in others}
        self._loaded = {**extras, "state": state, "param_groups": self._param_groups(keys, trees)}

        self.claimed = {show((*states.path, key)) for key in keys if key is not None}
        extra = [(*states.path, key) for key in listed.difference(keys)]
        self.unclaimed = {show(path) for path in extra if not (no_state or skip.cover(path, dotted=True))}

    def _match(self, aliases: list[list[Hashable]], trees: list[TreeNode]) -> list[Hashable | None]:
        """The key under which each live parameter was saved."""
        lists = [[_members(group) for group in _groups(tree)] for tree in trees]
        known = {key for groups in lists for members in groups for key in members}
        if any(isinstance(key, str) for key in known) and any(isinstance(keys[0], str) for keys in aliases):
            found = [next((key for key in keys if key in known), None) for keys in aliases]
            return self._with_renamed(found, [key for groups in lists for members in groups for key in members])
        if not aliases:
            return []
        # One side has no names, so position is all there is to go by.
        sizes = self._sizes
        if any(groups != lists[0] for groups in lists):
            raise self._mismatch("has other parameters on each rank, and no module in the state to name them by.")
        if sizes != list(map(len, lists[0])):
            raise self._mismatch(f"has groups of {sizes} parameters, but was saved with {list(map(len, lists[0]))}.")
        return [key for members in lists[0] for key in members]

    def _with_renamed(self, found: list[Hashable | None], saved: list[Hashable]) -> list[Hashable | None]:
        """Parameters that their module renames as it loads go by their order, as in PyTorch."""
        lacking = [number for number, key in enumerate(found) if key is None]
        taken = set(found)
        spare = [key for key in dict.fromkeys(saved) if key not in taken]
        if len(spare) != len(lacking) or any(id(self._parameters[n]) not in self._unsettled for n in lacking):
            return found
        renamed = dict(zip(lacking, spare, strict=True))
        return [renamed.get(number, key) for number, key in enumerate(found)]

    def _param_groups(self, keys: list[Hashable | None], trees: list[TreeNode]) -> list[dict[str, Any]]:
        saved = [(set(_members(group)), group, at) for tree in trees for at, group in enumerate(_groups(tree))]
        groups, start, positions = [], 0, []
        for position, live in enumerate(self._optimizer.param_groups):
            numbers = range(start, start + self._sizes[position])
            start = numbers.stop
            mine = {keys[number] for number in numbers}
            found = [(group, at) for members, group, at in saved if members & mine]
            if not found and not numbers:
                found = [(group, position) for group in _groups(trees[0])[position : position + 1]]
            positions.append(found[0][1] if found else position)
            settings = dict(live)
            if found and not self._builder.skip.cover((*self._cursor.path, "param_groups")):
                settings = self._settings(position, live, [group for group, _ in found])
            self._fallbacks.append({name: live[name] for name in self._defaults if name in live})
            groups.append(settings | {key: live[key] for key in _MEMBERS if key in live} | {"params": list(numbers)})
        count = len(_groups(trees[0]))
        if positions != list(range(count)) and all(at < count for at in positions):
            check_schedulers(self._outer, self._where, count, positions, self._others)
            if "initial_lr" in groups[0] and len({repr(group.get("initial_lr")) for group in groups}) > 1:
                log.warning(
                    "%s has its groups in another order than it was saved with. Each keeps its own rate, but a "
                    "scheduler whose state is loaded apart from this restore would swap them.",
                    self._where,
                )
        return groups

    def _settings(self, position: int, live: dict[str, Any], sources: list[TreeNode]) -> dict[str, Any]:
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
        unknown = [name for name in self._defaults if name not in first.children]
        # A state dict from elsewhere names no class. A later torch may add a setting or two, but not replace them.
        foreign = saved_class is None and any(n not in live and n != "initial_lr" for n in names) and len(unknown) > 1
        if self._stock and unknown and (foreign or saved_class not in (None, live_class)):
            raise self._mismatch(f"is a {live_class}, but was saved from {saved_class or 'another kind of optimizer'}.")
        group = Cursor(self._builder.saved, (*self._cursor.path, "param_groups", position), first, None)
        kept = {name: live[name] for name in live if self._builder.skip.cover((*group.path, name))}
        return {str(name): self._builder.value(group.child(name)) for name in names} | kept

    def _entry(self, entry: Cursor, parameter: torch.Tensor) -> Any:
        if torch.nn.parameter.is_lazy(parameter):
            return self._builder.value(entry)
        live = self._optimizer.state.get(parameter, {}) if self._stock else {}
        memory = StateMemory(self._builder, entry, parameter, live if isinstance(live, Mapping) else {}, self._regular)
        if self._regular and id(parameter) not in self._unsettled:
            for name, node in entry.sample.children.items():
                if node.shape and not _broadcasts(node.shape, parameter.shape):
                    raise self._mismatch(
                        f"has a parameter of shape {list(parameter.shape)} where the checkpoint has "
                        f"{show((*entry.path, name))}, {node}. Are the parameters in the same order?"
                    )
        return self._builder.value(entry, allocate=memory)

    def apply(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer
        with self._uncast() if self._stock else contextlib.nullcontext():
            optimizer.load_state_dict(self._loaded)
        for group, fallbacks in zip(optimizer.param_groups, self._fallbacks, strict=False):
            for name, value in fallbacks.items():
                group.setdefault(name, value)
        if optimizer is not self._outer:
            for outer, group in zip(self._outer.param_groups, optimizer.param_groups, strict=True):
                outer.update({key: value for key, value in group.items() if key not in _MEMBERS})
        return self._outer

    def _uncast(self) -> contextlib.AbstractContextManager[None]:
        """The stock load casts every tensor to its parameter's dtype, and garbles strings. Have it leave them be.

        That is done just before `__setstate__`, so whatever that method makes of them stays.
        """
        set_state = self._innermost.__setstate__

        def put_back(loaded: dict[str, Any]) -> None:
            for number, entry in self._loaded["state"].items():
                if isinstance(number, int):
                    parameter = self._parameters[number]
                    loaded["state"][parameter] = self._as_saved(entry, loaded["state"][parameter])
            set_state(loaded)

        return replacing(self._innermost, "__setstate__", put_back)

    def _as_saved(self, saved: Any, cast: Any) -> Any:
        if isinstance(saved, dict) and isinstance(cast, dict):
            # In place, as the stock load also makes a plain dict of any other.
            for name, value in saved.items():
                saved[name] = self._as_saved(value, cast[name])
            return saved
        if not (isinstance(saved, torch.Tensor) and isinstance(cast, torch.Tensor)):
            return saved
        # torch's own steps need at least their parameter's precision. Someone must have shrunk these to store them.
        is_shrunk = saved.is_floating_point() and saved.dim() and saved.element_size() < cast.element_size()
        if cast.dtype == saved.dtype or (self._is_torchs and (is_shrunk or self._builder.casts)):
            return cast
        return saved.to(cast.device) if saved.dim() else saved


def _broadcasts(shape: tuple[int, ...], to: torch.Size) -> bool:
    return len(shape) == len(to) and all(n in (1, m) for n, m in zip(shape, to, strict=True))
