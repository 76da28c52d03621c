"""Refuses a restore into the result of a `state_dict()` call, if what is restored would not reach its owner."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ckptd_common.limits import MAX_DEPTH

from ..._exceptions import UnsupportedValue
from ..._models import Replicated
from ..objects import loaders
from ..tree import containers, layout
from ..tree.paths import Path, Prefixes, show
from .in_place import is_fillable

# What torchdata's loaders, with workers or without, and its distributed sampler put in their state dicts.
_LOADER_KEY, _SAMPLER_KEYS = loaders.FINISHED, {"yielded"}
_RNG_KEYS = {"torch", "numpy", "python"}


def is_loaders(keys: Collection[Any]) -> bool:
    return _LOADER_KEY in keys or (len(keys) == 1 and set(keys) == _SAMPLER_KEYS)


def is_rngs(keys: Collection[Any]) -> bool:
    return all(key in keys for key in _RNG_KEYS)


def _users(tensor: torch.Tensor) -> int:
    count: int = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return count


def is_alias(tensor: torch.Tensor, known: int = 1) -> bool:
    """Whether more than `known` tensors have this one's memory, as when it is a parameter's `detach()`."""
    return _users(tensor) - _users(torch.empty(1, device="cpu")) >= known


def _copy_in(state_dict: Mapping[Any, Any]) -> Any:
    """The key of an entry that is not the module's own memory, in a state dict whose other entries are.

    If none is, it is a deep copy, such as the best weights so far, and is itself what the script keeps.
    """
    local = {key: layout.local_of(value) for key, value in state_dict.items() if is_fillable(value)}
    entries = Counter(tensor.untyped_storage()._cdata for tensor in {id(t): t for t in local.values()}.values())
    aliases = {key for key, tensor in local.items() if is_alias(tensor, entries[tensor.untyped_storage()._cdata])}
    copies = (key for key in state_dict if key not in aliases and (key not in local or local[key].numel()))
    return next(copies, None) if aliases else None


def _owner_of(value: Mapping[Any, Any]) -> str | None:
    """What kind of object a dict has come from, by the keys that torch and torchdata give theirs."""
    groups = value.get("param_groups")
    if isinstance(value.get("state"), Mapping) and type(groups) is list:
        members = [key for group in groups if isinstance(group, Mapping) for key in group.get("params", ())]
        # With names it is from DCP's get_state_dict, which has a set_state_dict to follow it.
        return None if any(isinstance(key, str) for key in members) else "optimizer"
    if type(value.get("_last_lr")) is list:
        return "scheduler"
    if type(value.get("_growth_tracker")) is int:
        return "GradScaler"
    if is_rngs(value) and isinstance(value["torch"], torch.Tensor) and type(value["python"]) is dict:
        return "ckptd.RNG"
    return "loader" if type(value.get(_LOADER_KEY)) is bool else None


def _refuse(path: Path, problem: str, owner: str) -> UnsupportedValue:
    where = show(path) or "the state"
    return UnsupportedValue(
        f"{where} is the result of state_dict(), and {problem}. Put the {owner} itself in the state. Or put None "
        "in its place, and give what restore assigns there to load_state_dict()."
    )


def check_reaches_owners(state: Mapping[Any, Any], skip: Prefixes) -> None:
    """Call it before the run is looked up, so that a script learns of this at its first launch and not its second."""
    left: list[tuple[Path, Any]] = [((), state)]
    seen: set[int] = set()
    while left:
        path, value = left.pop()
        if id(value) in seen or len(path) > MAX_DEPTH or (path and skip.cover(path)):
            continue
        seen.add(id(value))
        if isinstance(value, Replicated):
            left.append((path, value.value))
        elif type(value) in containers.KINDS:
            items = containers.items(value)
            if owner := _owner_of(items):
                raise _refuse(path, f"restoring into that would not reach the {owner}", owner)
            if type(value) is OrderedDict and hasattr(value, "_metadata"):
                kept = {key: entry for key, entry in items.items() if not skip.cover((*path, key), dotted=True)}
                if (key := _copy_in(kept)) is not None:
                    raise _refuse(path, f"its entry {key!r} is a copy, which would not reach the module", "module")
            inner = (pair for pair in items.items() if type(pair[1]) in containers.KINDS or type(pair[1]) is Replicated)
            left += reversed([((*path, key), item) for key, item in inner])
