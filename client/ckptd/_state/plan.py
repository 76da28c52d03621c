"""Plans a restore into a live state. Planning checks everything and changes nothing."""

from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from ckptd_proto import text
from ckptd_proto.limits import MAX_DEPTH

from .._exceptions import StateMismatch, UnsupportedValue
from .._log import log
from .._models import Replicated
from . import containers, layout, values
from .build import ABSENT, Builder, mismatch
from .flat import identity, is_dense
from .modules import ModuleNames
from .optimizer import ParameterNames
from .optimizer_plan import OptimizerPlan, is_optimizer_state
from .paths import Path, show
from .rng import stateful
from .saved import Cursor, Stored
from .sharded import Sharded

# Run after the reads. It changes the live value where it can, and returns what belongs in its place.
Finish = Callable[[], Any]


def _is_tensor(value: object) -> bool:
    return is_dense(value) or layout.is_dtensor(value)


def _holds_live_objects(value: Any, depth: int = 0) -> bool:
    """Whether there is something in `value` to fill in place. Otherwise it is simply replaced."""
    if type(value) in containers.KINDS:
        if depth > MAX_DEPTH:
            raise UnsupportedValue(f"the state contains itself, or is nested more than {MAX_DEPTH} deep.")
        return any(_holds_live_objects(item, depth + 1) for item in containers.items(value).values())
    if values.encode(value) is not values.NOT_PLAIN:
        return False
    return (
        isinstance(value, Replicated | Sharded) or _is_tensor(value) or _is_array(value) or stateful(value) is not None
    )


def _is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and values.numpy_descr(value.dtype) is not None


class RestorePlan:
    def __init__(self, builder: Builder, state: MutableMapping[Any, Any], resized: bool) -> None:
        self._builder = builder
        self._skip = builder.skip
        self._resized = resized
        self._names = ParameterNames()
        self._optimizers: list[OptimizerPlan] = []
        self._filled: dict[Hashable, tuple[Stored, Path, object]] = {}
        self._skipped: set[Hashable] = set()
        self._missing: list[Path] = []
        # Saved keys that this rank has no place for, and those it has. Another stage may take the former.
        self.unclaimed: set[str] = set()
        self.claimed: set[str] = set()
        self._state = state
        self._finishes = self._children(state, builder.saved.root())
        for prefix in sorted(self._skip.unused):
            top, dot, rest = prefix.partition(".")
            if dot and top in state:
                raise ValueError(f"skip={prefix!r} matches nothing. Write it with a slash: '{top}/{rest}'.")
        if self._missing:
            missing = [show(path) for path in self._missing]
            raise StateMismatch(
                f"the checkpoint lacks {text.listing(missing)}, which the state has. "
                f"Pass skip=[{missing[0]!r}{', ...' if missing[1:] else ''}] to keep the current value."
            )
        for optimizer in self._optimizers:
            optimizer.plan(self._names, self._skipped)
            self.claimed |= optimizer.claimed
            self.unclaimed |= optimizer.unclaimed

    def apply(self) -> None:
        for key, finish in self._finishes.items():
            if (value := finish()) is not self._state[key]:
                self._state[key] = value

    def _children(self, live: Mapping[Any, Any], cursor: Cursor) -> dict[Hashable, Finish]:
        finishes = {}
        for key, value in live.items():
            child = cursor.child(key)
            if self._skip.cover(child.path):
                if isinstance(value, torch.nn.Module):
                    # Its optimizer still goes by its names.
                    value.state_dict()
                    self._names.add_module(ModuleNames(value, child.path))
            elif child.exists:
                finishes[key] = self._fill(value, child)
            else:
                self._missing.append(child.path)
        return finishes

    def _account(self, cursor: Cursor, taken: Iterable[Hashable], *, dotted: bool = False) -> None:
        taken = set(taken)
        self.claimed.update(show((*cursor.path, key)) for key in taken)
        extra = [(*cursor.path, key) for key in cursor.child_keys() if key not in taken]
        self.unclaimed.update(show(path) for path in extra if not self._skip.cover(path, dotted))

    def _fill(self, live: Any, cursor: Cursor) -> Finish:
        if _is_tensor(live):
            return self._tensor(live, cursor)
        if _is_array(live):
            return self._array(live, cursor)
        if isinstance(live, Sharded):
            self._builder.read_pieces(cursor, live)
            return _constant(live)
        if isinstance(live, Replicated):
            return self._replicated(live, cursor)
        if isinstance(live, torch.nn.Module):
            return self._module(live, cursor)
        if isinstance(live, torch.optim.Optimizer) and is_optimizer_state(cursor):
            self._optimizers.append(OptimizerPlan(self._builder, live, cursor))
            return self._optimizers[-1].apply
        if type(live) in containers.KINDS:
            if _holds_live_objects(live):
                return self._container(live, cursor)
        elif stateful(live):
            return self._object(live, cursor)
        if type(live) is dict and live.get("state") == {} and "param_groups" in live:
            log.warning(
                "%s is an optimizer's state_dict(), and restoring that does not reach the optimizer. Put the "
                "optimizer itself in the state, or call its load_state_dict() afterwards.",
                show(cursor.path),
            )
        new = self._builder.value(cursor, live)
        return lambda: _replace(live, new)

    def _tensor(self, live: torch.Tensor, cursor: Cursor) -> Finish:
        if live.is_meta:
            raise StateMismatch(f"{show(cursor.path)} is on the meta device. Give it memory first, with to_empty().")
        node = self._builder.source_for(cursor, live)
        stored = node.stored if node.kind in ("tensor", "parameter") else None
        if stored is None or (stored.dtype, stored.shape) != (live.dtype, tuple(live.shape)):
            raise mismatch(cursor, f"a {values.dtype_name(live.dtype)} {list(live.shape)} tensor")
        if is_dense(live) and any(n > 1 and step == 0 for n, step in zip(live.shape, live.stride(), strict=True)):
            # An expanded tensor has too little memory to hold other values.
            new = torch.empty(live.shape, dtype=live.dtype, device=live.device)
            self._builder.read_into(cursor, stored, new)
            return lambda: new
        key = identity(live)
        if key not in self._filled:
            self._filled[key] = stored, cursor.path, live
            self._builder.read_into(cursor, stored, live)
        elif not self._builder.saved.same_bytes(stored, self._filled[key][0]):
            raise StateMismatch(
                f"{show(self._filled[key][1])} and {show(cursor.path)} are one tensor in the state, but differ in the "
                "checkpoint. Untie them, or skip one."
            )
        return lambda: live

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
        self._account(cursor, items)

        def finish() -> Any:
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
        names = ModuleNames(module, cursor.path)
        if not cursor.sample.is_container or containers.is_sequence(cursor.sample.kind):
            raise mismatch(cursor, "a module")
        live = module.state_dict()
        self._names.add_module(names)
        finishes: dict[str, Finish] = {}
        taken, absent = [], []
        for key, value in live.items():
            child = cursor.child(names.member(key).name)
            if self._skip.cover(child.path, dotted=True):
                self._skipped.update([identity(value)] if _is_tensor(value) else [])
                continue
            if not child.exists and cursor.child(key).exists:
                # Someone saved the wrapper's own state_dict(), prefixes and all.
                child = cursor.child(key)
            if not child.exists:
                absent.append((child.path, value))
                continue
            taken.append(child.path[-1])
            if _is_tensor(value) and not key.endswith("_extra_state"):
                finishes[key] = self._tensor(value, child)
            else:
                finishes[key] = _constant(self._builder.value(child, value))
        # Files such as safetensors keep only one name of a tied tensor.
        self._missing += [path for path, value in absent if not (_is_tensor(value) and identity(value) in self._filled)]
        self._account(cursor, taken, dotted=True)

        def finish() -> Any:
            live.update({key: finish() for key, finish in finishes.items()})
            # The tensors are already in place, so this costs little. Hooks and extra state need it.
            module.load_state_dict(live)
            return module

        return finish

    def _object(self, live: Any, cursor: Cursor) -> Finish:
        access = stateful(live)
        if access is None:
            raise mismatch(cursor, "an object")
        tensors = [node.stored for node in cursor.sample.walk() if node.kind in ("tensor", "parameter") and node.stored]
        # Asked only when needed: a data loader's state_dict() starts its workers.
        needed = any(t.distributed or (self._resized and t.dtype.is_floating_point) for t in tensors)
        new = self._builder.value(
            cursor, access.state_dict() if needed or self._skip.lie_below(cursor.path) else ABSENT
        )

        def finish() -> Any:
            access.load_state_dict(new)
            return live

        return finish


def _constant(value: Any) -> Finish:
    return lambda: value


def _replace(live: Any, new: Any) -> Any:
    """Refill `live` and the containers in it, as far as they are of the saved types."""
    if type(live) is type(new) and isinstance(new, dict) and live is not new:
        for key in new.keys() & live.keys():
            new[key] = _replace(live[key], new[key])
    return containers.refill(live, new)
