"""Plain values as JSON that keeps their types."""

import base64
import contextlib
import functools
import math
import pathlib
import struct
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, TypeGuard

import numpy as np
import torch

from ckptd_common.limits import MAX_DEPTH, MAX_KEYS

from ..._exceptions import CkptdError, Corrupt, UnsupportedValue
from .pickles import dump, undump

Json = Any
NOT_PLAIN = object()
_INLINE_BYTES = 256
# Beyond it, other readers of JSON would round.
LARGEST_PLAIN_INT = 2**53
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    SyntaxError,
    struct.error,
)


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """For a block that interprets a checkpoint's JSON, and runs none of the user's code."""
    try:
        yield
    except _MALFORMED as error:
        raise Corrupt(f"{what} is malformed: {error!r:.200}.") from None


def _float(value: float) -> Json:
    # By its bits, as JSON has no NaN or infinity.
    return value if math.isfinite(value) else {"t": "float", "v": struct.pack(">d", value).hex()}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def numpy_descr(dtype: np.dtype[Any]) -> Json:
    """`None` for a type that is more than its bytes, or that NumPy's own files can't describe."""
    if dtype.hasobject or dtype.metadata or dtype.isbuiltin == 2 or dtype.kind == "T":
        return None
    return encode_key(np.lib.format.dtype_to_descr(dtype), allow_pickle=False)


def numpy_dtype(descr: Json) -> np.dtype[Any]:
    with parsing("an array's dtype"):
        dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(decode(descr, allow_pickle=False))
        if dtype.hasobject or dtype.kind == "T" or dtype.subdtype or dtype.itemsize < 0:
            raise ValueError("it is more than its bytes")
    return dtype


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedValue(f"the checkpoint holds a {name[:40]!r} tensor, which torch {torch.__version__} lacks.")
    return dtype


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_ENCODERS: dict[type, Callable[[Any], Json]] = {
    type(None): lambda v: v,
    bool: lambda v: v,
    str: lambda v: v,
    int: lambda v: v if abs(v) <= LARGEST_PLAIN_INT else {"t": "int", "v": hex(v)},
    float: _float,
    complex: lambda v: {"t": "complex", "v": [_float(v.real), _float(v.imag)]},
    bytes: lambda v: {"t": "bytes", "v": _base64(v)} if len(v) <= _INLINE_BYTES else NOT_PLAIN,
    range: lambda v: {"t": "range", "v": [_ENCODERS[int](n) for n in (v.start, v.stop, v.step)]},
    pathlib.PosixPath: lambda v: {"t": "path", "v": str(v)},
    pathlib.PurePosixPath: lambda v: {"t": "pure_path", "v": str(v)},
    pathlib.PureWindowsPath: lambda v: {"t": "windows_path", "v": str(v)},
    torch.Size: lambda v: {"t": "size", "v": list(v)},
    torch.dtype: lambda v: {"t": "dtype", "v": dtype_name(v)},
    torch.device: lambda v: {"t": "device", "v": str(v)},
}


def encode(value: object) -> Json:
    """Encode a value that has no parts of its own, or return `NOT_PLAIN`."""
    if encoder := _ENCODERS.get(type(value)):
        return encoder(value)
    if isinstance(value, np.generic) and (descr := numpy_descr(value.dtype)):
        return {"t": "numpy_scalar", "dtype": descr, "v": _base64(value.tobytes()[: value.dtype.itemsize])}
    return NOT_PLAIN


def _is_collection(value: object) -> TypeGuard[Collection[Any]]:
    return isinstance(value, tuple | list | set | frozenset) and type(value).__module__ == "builtins"


def measure_key(value: object, seen: dict[tuple[int, int], tuple[int, int]], depth: int = 0) -> tuple[int, int]:
    """How many items and characters it unfolds into. That is quick even if its parts repeat."""
    if not _is_collection(value):
        return 0, len(value) if isinstance(value, str | bytes) else 0
    if depth >= MAX_DEPTH:
        raise UnsupportedValue(f"is nested more than {MAX_DEPTH} deep.")
    if (id(value), depth) not in seen:
        parts = [measure_key(member, seen, depth + 1) for member in value] if len(value) <= MAX_KEYS else []
        seen[id(value), depth] = len(value) + sum(items for items, _ in parts), sum(size for _, size in parts)
    return seen[id(value), depth]


def encode_key(value: object, *, allow_pickle: bool) -> Json:
    """Encode a dict's key or a set's member, whole and inline. Its errors, like `measure_key`'s, need `blaming`."""
    if _is_collection(value):
        members = [encode_key(member, allow_pickle=allow_pickle) for member in value]
        # Sorted, so that equal sets have equal bytes on every rank.
        is_set = isinstance(value, set | frozenset)
        return {"t": type(value).__name__, "v": sorted(members, key=repr) if is_set else members}
    if (plain := encode(value)) is not NOT_PLAIN:
        return plain
    if type(value) is bytes:
        return {"t": "bytes", "v": _base64(value)}
    if isinstance(value, torch.Tensor):
        raise UnsupportedValue("has a tensor as a key or in a set. It would come back as another one; use a name.")
    return {"t": "pickle", "v": _base64(dump(value, allow_pickle=allow_pickle))}


def unknown(kind: str) -> CkptdError:
    return CkptdError(f"the checkpoint holds a value of the kind {kind!r:.40}, which this ckptd lacks. Upgrade ckptd.")


def decode(node: Json, *, allow_pickle: bool) -> Any:
    if not isinstance(node, dict):
        return node
    with parsing("a value in the tree"):
        kind = node["t"]
        if kind == "numpy_scalar":
            dtype = numpy_dtype(node["dtype"])
            return np.frombuffer(bytearray(base64.b64decode(node["v"])), dtype)[0] if dtype.itemsize else dtype.type()
        if kind == "pickle":
            return undump(base64.b64decode(node["v"]), allow_pickle=allow_pickle)
        if kind not in _DECODERS:
            raise unknown(kind)
        if isinstance(value := node["v"], list):
            value = [decode(part, allow_pickle=allow_pickle) for part in value]
        return _DECODERS[kind](value)


_DECODERS: dict[str, Callable[[Any], Hashable | list[Any] | set[Any]]] = {
    "int": lambda v: int(v, 16),
    "float": lambda v: struct.unpack(">d", bytes.fromhex(v))[0],
    "complex": lambda v: complex(*v),
    "bytes": base64.b64decode,
    "range": lambda v: range(*v),
    "path": pathlib.Path,
    "pure_path": pathlib.PurePosixPath,
    "windows_path": pathlib.PureWindowsPath,
    "size": torch.Size,
    "dtype": torch_dtype,
    "device": torch.device,
    "tuple": tuple,
    "list": list,
    "set": set,
    "frozenset": frozenset,
}
