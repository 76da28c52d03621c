"""Plans a restore into a live state. Planning checks everything and changes nothing."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from ckptd_common import text
from ckptd_common.limits import MAX_DEPTH

from ..._exceptions import StateMismatch, UnsupportedValue
from ..._models import Replicated
from ..objects import devices, members, subclasses
from ..objects.modules import ModuleNames
from ..objects.optimizer import ParameterNames
from ..objects.rng import Stateful, stateful
from ..tree import containers, values
from ..tree.paths import Path, show
from ..tree.saved import Cursor, Read
from ..tree.sharded import IfSaved, Sharded, as_sharded, is_sharded_tensor
from . import dcp_keys, ownership, sequences
from .build import Builder, mismatch, tensor_mismatch
from .fsdp1_plan import FlatOptimizerPlan
from .in_place import InPlace, is_fillable
from .module_plan import ModulePlan
from .object_plan import ObjectPlan
from .optimizer_plan import OptimizerPlan, has_names, is_optimizer_state
from .resizing import Resizing

# Run after the reads. It changes the live value where it can, and returns what belongs in its place.
Finish = Callable[[], Any]


def _holds_live_objects(value: Any, seen: set[tuple[int, int]], depth: int = 0) -> bool:
    """Whether there is something in `value` to fill in place. Otherwise it is simply replaced."""
    if type(value) in containers.KINDS:
        if depth > MAX_DEPTH:
            raise UnsupportedValue(f"the state contains itself, or is nested more than {MAX_DEPTH} deep.")
        if (id(value), depth) in seen:
            return False
        seen.add((id(value), depth))
        return any(_holds_live_objects(item, seen, depth + 1) for item in containers.items(value).values())
    if values.encode(value) is not values.NOT_PLAIN:
        return False
    is_tensor = is_fillable(value) or is_sharded_tensor(value) or subclasses.has_subclass(value)
    return is_tensor or isinstance(value, Replicated | Sharded) or _is_array(value) or stateful(value) is not None


def _is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and values.numpy_descr(value.dtype) is not None


class RestorePlan:
    """Matches a live state with a saved tree. The builder collects the reads, and `apply` comes after them."""

    def __init__(self, builder: Builder, state: MutableMapping[Any, Any], checkpoint_id: str) -> None:
        self._builder = builder
        self._skip = builder.skip
        self.resizing = Resizing(builder, checkpoint_id)
        # The modules that give parameters their names. Those that are skipped do so too.
        self._named: list[ModuleNames] = []
        # They are planned once all modules are known.
        self._optimizers: list[tuple[torch.optim.Optimizer, Cursor]] = []
        self._optimizer_plans: list[OptimizerPlan] = []
        self._modules: list[ModulePlan] = []
        self._in_place = InPlace(builder)
        # The objects and plain values that get their saved tree whole.
        self._whole: list[tuple[Any, Cursor]] = []
        self._missing: list[Path] = []
        # Saved keys that this rank has no place for, and those it has. Another stage may take the former.
        self.unclaimed: set[str] = set()
        self.claimed: set[str] = set()
        # Saved keys that a module's own code will be given, unless another stage takes them.
        self.offered: set[str] = set()
        self._state = state
        # Objects with large tensors on a device. They are planned once all are known.
        self._heavy: list[ObjectPlan] = []
        builder.homes = devices.homes_of(state)
        with builder.saved.refusing_together():
            self._finishes = self._children(state, builder.saved.root())
            self._plan_heavy_objects()
            self._check_keys()
            self._converting = [plan for plan in self._modules if plan.converts]
            self._plan_optimizers()

    def _check_keys(self) -> None:
        for prefix in sorted(self._skip.unused):
            top, dot, rest = prefix.partition(".")
            if dot and top in self._state:
                raise ValueError(f"skip={prefix!r} matches nothing. Write it with a slash: '{top}/{rest}'.")
        if self._missing:
            missing = [show(path) for path in self._missing]
            raise StateMismatch(
                f"the checkpoint lacks {text.listing(missing)}, which the state has. "
                f"Pass skip=[{missing[0]!r}{', ...' if missing[1:] else ''}] to keep the current value."
            )

    def _plan_optimizers(self) -> None:
        skipped = {key for plan in self._modules for key in plan.skipped}
        unsettled = {id(parameter) for plan in self._converting for parameter in members.parameters(plan.module)}
        names = ParameterNames((module, None) for module in self._named if self._optimizers)
        for live, cursor in self._optimizers:
            kind = FlatOptimizerPlan if names.has_originals(live) and has_names(cursor) else OptimizerPlan
            self._optimizer_plans.append(optimizer := kind(self._builder, live, cursor, self._whole))
            optimizer.plan(names, skipped, unsettled)
            self.claimed |= optimizer.claimed
            self.unclaimed |= optimizer.unclaimed

    def convert(self, read: Callable[[Sequence[Read]], None], elsewhere: Collection[str]) -> None:
        """Load the modules that convert. If one refuses, nothing has changed.

        `elsewhere` has the offered keys that another rank has a place for.
        """
        for plan in self._converting:
            plan.take_offered(elsewhere)
            read(plan.reads)
        with contextlib.ExitStack() as stack:
            for plan in self._converting:
                stack.enter_context(plan.undone_on_failure())
                plan.load()

    def apply(self) -> None:
        for key, finish in self._finishes.items():
            if (value := finish()) is not self._state[key]:
                self._state[key] = value

    def _plan_heavy_objects(self) -> None:
        refillable = devices.safe_to_fill(self._state, [plan.like for plan in self._heavy]) if self._heavy else {}
        while self._heavy:
            self._heavy.pop(0).plan(refillable)

    def _children(self, live: Mapping[Any, Any], cursor: Cursor) -> dict[Hashable, Finish]:
        finishes = {}
        for key, value in live.items():
            child = cursor.child(key)
            if self._skip.cover(child.path):
                if isinstance(value, torch.nn.Module):
                    (names := ModuleNames(value, child.path)).local.state_dict()
                    self._named.append(names)
            elif child.exists:
                try:
                    finishes[key] = self._fill(value, child)
                except StateMismatch as error:
                    if not error.to_skip:
                        raise
                    cursor.saved.refuse(error)
            elif not (isinstance(value, IfSaved) or (cursor.sample.is_dcps and dcp_keys.is_left_out(value))):
                self._missing.append(child.path)
        return finishes

    def _fill(self, live: Any, cursor: Cursor) -> Finish:
        if is_fillable(live) and not cursor.sample.is_made_of_parts:
            filled = self._in_place.fill(live, cursor, self._in_place.check(live, cursor))
            return lambda: filled
        if sharded := as_sharded(live):
            self._builder.read_pieces(cursor, sharded)
            return lambda: live
        if is_fillable(live) or subclasses.has_subclass(live):
            return self._subclass(live, cursor)
        if _is_array(live):
            return self._array(live, cursor)
        if isinstance(live, Replicated):
            return self._replicated(live, cursor)
        if isinstance(live, torch.nn.Module):
            return self._module(live, cursor)
        if isinstance(live, torch.optim.Optimizer) and is_optimizer_state(cursor):
            self._optimizers.append((live, cursor))
            number = len(self._optimizers) - 1
            return lambda: self._optimizer_plans[number].apply()  # noqa: PLW0108 (that plan is made later)
        if type(live) in containers.KINDS:
            if _holds_live_objects(live, set()) and not sequences.is_replaced(live, cursor):
                return self._container(live, cursor)
        elif access := stateful(live):
            return self._object(live, access, cursor)
        ownership.check(live, cursor, self._skip)
        self._whole.append((live, cursor))
        new = self._builder.value(cursor, live)
        return lambda: _replace(live, new)

    def _subclass(self, live: torch.Tensor, cursor: Cursor) -> Finish:
        """For a tensor that is of a subclass in the state, in the checkpoint, or in both."""
        if cursor.sample.kind != "pickle" and cursor.sample.shape != tuple(live.shape):
            raise tensor_mismatch(cursor, live)
        new = self._builder.value(cursor, live)
        return lambda: live if subclasses.copy_exactly(live, new) else new

    def _array(self, live: np.ndarray[Any, Any], cursor: Cursor) -> Finish:
        node = cursor.agreed()
        saved = (values.numpy_dtype(node.json["dtype"]), tuple(node.json["shape"])) if node.kind == "ndarray" else None
        if node.stored is None or saved != (live.dtype, live.shape):
            raise mismatch(cursor, f"a {live.dtype} array of shape {list(live.shape)}")
        if live.flags.writeable and live.flags.c_contiguous:
            self._builder.read_into_array(cursor, node.stored, live)
            return lambda: live
        new = self._builder.leaf(cursor, node)

        def finish() -> Any:
            if not live.flags.writeable:
                return new
            live[...] = new
            return live

        return finish

    def _replicated(self, live: Replicated[Any], cursor: Cursor) -> Finish:
        cursor.take_first = True
        inner = self._fill(live.value, cursor)

        def finish() -> Any:
            live.value = inner()
            return live

        return finish

    def _container(self, live: Any, cursor: Cursor) -> Finish:
        kind, sample = containers.KINDS[type(live)], cursor.sample
        items = containers.items(live)
        if not sample.is_container or containers.is_sequence(kind) != containers.is_sequence(sample.kind):
            raise mismatch(cursor, f"a {kind}")
        finishes = self._children(items, cursor)
        self.claimed.update(show((*cursor.path, key)) for key in items)
        extra = [(*cursor.path, key) for key in cursor.child_keys() if key not in items]
        self.unclaimed.update(show(path) for path in extra if not self._skip.cover(path))
        # For a module's state dict, which is about to be given to its load_state_dict().
        versions = self._builder.versions(cursor) if kind == "ordered_dict" and hasattr(live, "_metadata") else None

        def finish() -> Any:
            if versions is not None:
                live._metadata = versions
            contents = {key: finishes[key]() if key in finishes else value for key, value in items.items()}
            if all(contents[key] is value for key, value in items.items()):
                return live
            if isinstance(live, MutableMapping) and type(live) in containers.MAPPINGS:
                for key, value in contents.items():
                    live[key] = value
                return live
            return containers.refill(live, containers.build(kind, contents, containers.traits(live) or {}))

        return finish

    def _module(self, module: torch.nn.Module, cursor: Cursor) -> Finish:
        plan = ModulePlan(self._builder, self._in_place, module, cursor)
        self._modules.append(plan)
        self._named.append(plan.names)
        self._missing += plan.missing
        for keys, paths in (plan.taken, self.claimed), (plan.unknown, self.unclaimed), (plan.offered, self.offered):
            paths.update(show((*cursor.path, key)) for key in keys)

        def finish() -> Any:
            if not plan.converts:
                # What was filled in place costs little here, and hooks need the call.
                plan.load()
            return module

        return finish

    def _object(self, live: Any, access: Stateful, cursor: Cursor) -> Finish:
        self._whole.append((live, cursor))
        if finish := self.resizing.plan(live, access, cursor):
            return finish
        ownership.check(live, cursor, self._skip)
        plan = ObjectPlan(self._builder, live, access, cursor, self._fill)
        if plan.is_heavy:
            self._heavy.append(plan)
        else:
            plan.plan()
        return plan.apply


def _replace(live: Any, new: Any) -> Any:
    """Refill `live` and the containers in it, as far as they are of the saved types."""
    if type(live) is type(new) and isinstance(new, dict) and live is not new:
        for key in new.keys() & live.keys():
            new[key] = _replace(live[key], new[key])
    return containers.refill(live, new)
