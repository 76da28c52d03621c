"""Spares a save the call of `state_dict()` on a module whose result torch's own code alone decides."""

import contextlib
import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ..objects.memo import Memo
from ..tree.paths import Path

_CHILDREN, _PARAMETERS, _BUFFERS = map(operator.itemgetter, ("_modules", "_parameters", "_buffers"))
_UNSAVED = operator.itemgetter("_non_persistent_buffers_set")
_HOOKS = operator.itemgetter("_state_dict_hooks"), operator.itemgetter("_state_dict_pre_hooks")
_METHODS = "state_dict", "_save_to_state_dict", "get_extra_state"
_METHODS_OF = operator.attrgetter(*_METHODS)
_DETACH = operator.methodcaller("detach")
_DEEPEST = 100
_chain = itertools.chain.from_iterable


class StockModule(NamedTuple):
    """Such a module as it is at one save."""

    root: Module
    # Of the module and all below it.
    classes: set[type]
    # While it stays equal, the state dict has the same keys, for the same places in `tensors`.
    outline: list[Any]
    # All parameters and then all buffers, level by level. Those that are `None` or not saved count too.
    tensors: list[Any]

    def state_dict(self, path: Path, memo: Memo) -> tuple[list[str], list[Any], Any]:
        """The keys, the values and the metadata of its state dict."""
        keys, places, metadata = memo.value((path, "keys"), self.outline, lambda: _learn(self.root))
        return keys, list(map(_DETACH, map(self.tensors.__getitem__, places))), metadata


def _are_stock(classes: set[type]) -> bool:
    stock = _METHODS_OF(Module)
    is_unpatched = all(method.__globals__ is vars(torch.nn.modules.module) for method in stock)
    return is_unpatched and all(_METHODS_OF(cls) == stock for cls in classes)


def _values(dicts: Iterable[dict[str, Any]]) -> list[Any]:
    # Most are empty, and to skip those halves the time.
    return list(_chain(map(dict.values, filter(None, dicts))))


def survey(root: Module) -> StockModule | None:
    """`None` if any code but torch's has a say."""
    # TorchScript's modules, and some others, keep their parts in ways of their own.
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        return _survey(root)
    return None


def _survey(root: Module) -> StockModule | None:
    """The loops run in C, which is the point."""
    kinds: list[type] = []
    own: list[dict[str, Any]] = []
    level: list[Any] = [root]
    for _ in range(_DEEPEST):
        kinds += map(type, level)
        own += (dicts := [module.__dict__ for module in level if module is not None])
        if not (level := _values(map(_CHILDREN, dicts))):
            break
    classes: set[Any] = set(kinds) - {type(None)}
    if level or any(any(map(hooks, own)) for hooks in _HOOKS) or not _are_stock(classes):
        return None
    if any(any(map(operator.contains, own, itertools.repeat(name))) for name in (*_METHODS, "_version")):
        return None
    holders = [*map(_PARAMETERS, own), *map(_BUFFERS, own)]
    if not {dict, OrderedDict}.issuperset(map(type, holders)):
        return None
    tensors, named = _values(holders), [*holders, *map(_CHILDREN, own), *map(_UNSAVED, own)]
    versions = {cls: cls._version for cls in classes}
    outline = [kinds, versions, list(map(len, named)), list(_chain(filter(None, named))), list(map(type, tensors))]
    return StockModule(root, classes, outline, tensors)


def _by_level(root: Module) -> Iterator[tuple[str, Module]]:
    level = [("", root)]
    while level:
        yield from level
        level = [(f"{at}{name}.", child) for at, m in level for name, child in m._modules.items() if child is not None]


def _learn(module: Module) -> tuple[list[str], list[int], Any]:
    """The state dict's keys, the place of each among a survey's tensors, and its metadata."""
    saved, modules = module.state_dict(), list(_by_level(module))
    keys = [at + name for kind in ("_parameters", "_buffers") for at, m in modules for name in vars(m)[kind]]
    places = {key: place for place, key in enumerate(keys)}
    return list(saved), [places[key] for key in saved], getattr(saved, "_metadata", None)
