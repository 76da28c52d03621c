"""Reads the outline of a shard's tree: key paths, dtypes and shapes. docs/format.md describes the JSON."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptd_common import names, text

from ..errors import Corrupt, NotFound
from .models import Key

# Parsed, a tree takes many times its size, and a sidecar's memory is its buffer's.
LARGEST_FOR_A_SIDECAR = 16 << 20
_ROLES = ("replicated", "module", "optimizer", "object")
_MADE_OF_PARTS = ("subclass", "shard")
_BITS = re.compile(r"[0-9]+")

Json = Any


class TensorBytes(NamedTuple):
    """A tensor's bytes in a shard, or those of one piece of it."""

    offset: int
    size: int
    path: str


@contextlib.contextmanager
def _parsing(rank: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise Corrupt(f"rank {rank}'s tree is malformed: {error!r:.200}.") from None


def _nbytes(dtype: str, shape: list[int]) -> int:
    """A dtype's name has its bits. One with fewer than 8 takes a byte."""
    bits = _BITS.search(dtype)
    return math.prod(map(int, shape)) * max(1, int(bits[0]) // 8 if bits else 1)


def _key(node: Json) -> object:
    """As near to the key itself as it takes to spell it."""
    if not isinstance(node, dict):
        return node
    return tuple(map(_key, node["v"])) if node["t"] == "tuple" else node.get("v", node["t"])


def _is_container(node: Json) -> bool:
    return "k" in node or node["t"] in ("list", "tuple", "deque", "chain_map")


def _leaves(node: Json, path: str | None = None) -> Iterator[tuple[str, Json]]:
    """A sequence of plain values counts as one."""
    while isinstance(node, dict) and node["t"] in _ROLES:
        node = node["v"]
    has_items = isinstance(node, dict) and _is_container(node) and node["v"]
    if has_items and ("k" in node or any(isinstance(item, dict) and item["t"] != "float" for item in node["v"])):
        for key, child in zip(node.get("k", range(len(node["v"]))), node["v"], strict=True):
            yield from _leaves(child, str(_key(key)) if path is None else f"{path}/{_key(key)}")
    elif path is not None:
        yield path, node


def _entries(node: Json) -> Iterator[int]:
    """The numbers of the table's entries that make up a leaf."""
    if isinstance(node, dict) and "i" in node:
        yield node["i"]
    elif isinstance(node, dict) and node["t"] in _MADE_OF_PARTS:
        for _, part in _leaves(node["v"], "parts"):
            yield from _entries(part)


def placed(tree: bytes, piece_list: bytes, rank: int) -> list[TensorBytes]:
    """In the state's order. A tied tensor goes by its first path."""
    with _parsing(rank):
        document, paths = json.loads(tree), dict[int, str]()
        for path, node in _leaves(document["state"]):
            for number in _entries(node):
                paths.setdefault(number, path)
        pieces, found = {key: boxes for key, _, _, boxes, *_ in json.loads(piece_list or b"[]")}, []
        for number, path in paths.items():
            dtype, shape, place = document["tensors"][number][:3]
            boxes: Json = pieces[place] if isinstance(place, str) else [[place, None, shape]]
            found += [TensorBytes(int(offset), _nbytes(dtype, size), path) for offset, _, size in boxes]
        return found


class KeyList:
    """Joins the keys of the ranks' trees. A tensor that spans ranks is listed once, and whole."""

    def __init__(self) -> None:
        # By path, type, dtype and shape, in which ranks may differ.
        self._keys: dict[tuple[object, ...], Key] = {}
        # The path of each tensor that spans ranks, by its key in the layout.
        self._shared: dict[str, str] = {}

    @property
    def keys(self) -> list[Key]:
        """The stages of a pipeline follow each other under each top-level key."""
        tops = {key.path.partition("/")[0]: None for key in self._keys.values()}
        order = {top: position for position, top in enumerate(tops)}
        return sorted(self._keys.values(), key=lambda key: order[key.path.partition("/")[0]])

    def add(self, rank: int, tree: bytes) -> None:
        with _parsing(rank):
            document, own = json.loads(tree), dict[int, str]()
            for path, node in _leaves(document["state"]):
                self._add(text.printable(path), node, document["tensors"], own)

    def _add(self, path: str, node: Json, table: list[Json], own: dict[int, str]) -> None:
        nbytes, tied_to, is_own = 0, None, False
        for number in _entries(node):
            dtype, shape, place = table[number][:3]
            seen: dict[Any, str] = self._shared if isinstance(place, str) else own
            name, is_own = place if isinstance(place, str) else number, is_own or seen is own
            if name not in seen:
                seen[name], nbytes = path, nbytes + _nbytes(dtype, shape)
            elif seen[name] != path:
                tied_to = seen[name]
        kind, dtype, shape = _describe(node, table)
        if known := self._keys.get(alike := (path, kind, dtype, shape)):
            is_copy = (is_own or nbytes > 0 or dtype is None) and not (kind == "tensor" and node["t"] == "shard")
            self._keys[alike] = known.model_copy(
                update={"nbytes": known.nbytes + nbytes, "copies": known.copies + is_copy}
            )
        else:
            self._keys[alike] = Key(path=path, type=kind, dtype=dtype, shape=shape, nbytes=nbytes, tied_to=tied_to)


def _describe(node: Json, table: list[Json]) -> tuple[str, str | None, tuple[int, ...] | None]:
    """A leaf's type, dtype and shape."""
    if not isinstance(node, dict):
        return "None" if node is None else type(node).__name__, None, None
    kind = text.printable(node["t"], 40)
    if kind in ("tensor", "parameter", *_MADE_OF_PARTS):
        dtype, shape = (node["dtype"], node["shape"]) if kind in _MADE_OF_PARTS else table[node["i"]][:2]
        return "tensor", text.printable(dtype, 40), tuple(shape)
    if kind == "ndarray":
        return kind, text.printable(str(_key(node["dtype"])), 40), tuple(node["shape"])
    return kind, None, (len(node["v"]),) if _is_container(node) else None


def below(keys: list[Key], prefix: str) -> list[Key]:
    return [key for key in keys if names.is_at_or_below(key.path, prefix)]


def ranks_to_read(world_size: int, rank: int | None) -> range:
    if rank is not None and not 0 <= rank < world_size:
        raise NotFound(f"the checkpoint has no rank {rank}: it has ranks 0 to {world_size - 1}.")
    return range(world_size) if rank is None else range(rank, rank + 1)
