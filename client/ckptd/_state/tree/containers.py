"""The containers that a state may be built from: taking them apart, and making or refilling them."""

import argparse
import collections
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any


class DcpDict(dict[Any, Any]):
    """A dict that has been through DCP, which turns its keys into strings and leaves out the empty dicts in it.

    It is saved as a dict with a mark, by which a restore knows to take those from the live value, as `dcp.load` does.
    """


MAPPINGS: dict[type, str] = {
    DcpDict: "dict",
    dict: "dict",
    collections.OrderedDict: "ordered_dict",
    collections.defaultdict: "default_dict",
    collections.Counter: "counter",
    collections.UserDict: "user_dict",
    argparse.Namespace: "namespace",
    types.SimpleNamespace: "simple_namespace",
}
SEQUENCES: dict[type, str] = {
    list: "list",
    tuple: "tuple",
    collections.deque: "deque",
    collections.ChainMap: "chain_map",
}
KINDS = MAPPINGS | SEQUENCES
_TYPES = {kind: cls for cls, kind in KINDS.items()}
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
# The default factories that can be saved by their names.
_EMPTY = list, dict, set, tuple, int, float, bool, str, collections.OrderedDict, collections.Counter, collections.deque
_FACTORIES: dict[str | None, Callable[[], Any] | None] = {None: None} | {cls.__name__: cls for cls in _EMPTY}


def is_sequence(kind: str) -> bool:
    return kind in SEQUENCES.values()


def is_dict(kind: str) -> bool:
    return kind in _TYPES and issubclass(_TYPES[kind], Mapping) and not is_sequence(kind)


def items(value: Any) -> Mapping[Hashable, Any]:
    """A sequence's keys are its positions."""
    if isinstance(value, _NAMESPACES):
        return dict(vars(value).items())
    if isinstance(value, collections.ChainMap):
        return dict(enumerate(value.maps))
    return dict(enumerate(value)) if type(value) in SEQUENCES else value


def leaves(value: Any) -> Iterator[Any]:
    """All that is in these containers, in no order. Each container is opened once."""
    left, seen = [value], set()
    while left:
        if type(value := left.pop()) not in KINDS:
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            left += items(value).values()


def traits(value: Any) -> dict[str, Any] | None:
    """What a container has besides its items, or `None` if that takes code to restore."""
    if type(value) is DcpDict:
        return {"dcp": True}
    if isinstance(value, collections.defaultdict):
        name = getattr(value.default_factory, "__name__", None)
        return {"factory": name} if _FACTORIES.get(name) is value.default_factory else None
    return {"maxlen": value.maxlen} if isinstance(value, collections.deque) else {}


def build(kind: str, contents: dict[Any, Any], node: Mapping[str, Any]) -> Any:
    cls = _TYPES[kind]
    if cls is collections.defaultdict:
        return collections.defaultdict(_FACTORIES[node["factory"]], contents)
    if cls is collections.deque:
        return collections.deque(contents.values(), node["maxlen"])
    if cls is collections.ChainMap:
        return collections.ChainMap(*contents.values())
    if cls in _NAMESPACES:
        return cls(**contents)
    return cls(contents.values() if cls in SEQUENCES else contents)


def refill(live: Any, new: Any) -> Any:
    """Give `live` the contents of `new` if it can take them, so that other names for it stay right."""
    if type(live) is not type(new) or live is new:
        return new
    if isinstance(live, collections.deque) and live.maxlen != new.maxlen:
        return new
    if isinstance(live, _NAMESPACES):
        refill(vars(live), vars(new))
    elif isinstance(live, collections.ChainMap):
        live.maps[:] = new.maps
    elif type(live) in MAPPINGS or type(live) is set:
        live.clear()
        live.update(new)
        if isinstance(live, collections.defaultdict):
            live.default_factory = new.default_factory
    elif type(live) in (list, collections.deque, bytearray):
        live.clear()
        live.extend(new)
    else:
        return new
    return live
