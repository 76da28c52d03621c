"""Plain values as JSON that keeps their types, and other objects by way of `torch.save`."""

import base64
import functools
import io
import math
import pathlib
import re
import struct
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import xxhash

from .._exceptions import CkptdError, UnsupportedValue

Json = Any
NOT_PLAIN = object()
_INLINE_BYTES = 256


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
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(decode(descr, allow_pickle=False))
    if dtype.hasobject:
        raise ValueError("an array of objects can't be stored as bytes")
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
    int: lambda v: v if -(2**53) <= v <= 2**53 else {"t": "int", "v": hex(v)},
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


def encode_key(value: object, *, allow_pickle: bool) -> Json:
    """Encode a dict's key or a set's member, whole and inline."""
    if (plain := encode(value)) is not NOT_PLAIN:
        return plain
    if type(value) is bytes:
        return {"t": "bytes", "v": _base64(value)}
    if isinstance(value, tuple | list | set | frozenset) and type(value).__module__ == "builtins":
        members = [encode_key(member, allow_pickle=allow_pickle) for member in value]
        # Sorted, so that equal sets have equal bytes on every rank.
        return {
            "t": type(value).__name__,
            "v": sorted(members, key=repr) if isinstance(value, set | frozenset) else members,
        }
    if isinstance(value, torch.Tensor):
        raise UnsupportedValue("has a tensor as a key or in a set. It would come back as another one; use a name.")
    return {"t": "pickle", "v": _base64(dump(value, allow_pickle=allow_pickle))}


def _numpy_scalar(node: Json) -> Any:
    dtype = numpy_dtype(node["dtype"])
    return np.frombuffer(bytearray(base64.b64decode(node["v"])), dtype)[0] if dtype.itemsize else dtype.type()


def decode(node: Json, *, allow_pickle: bool) -> Any:
    if not isinstance(node, dict):
        return node
    kind, value = node["t"], node["v"]
    if kind == "numpy_scalar":
        return _numpy_scalar(node)
    if kind == "pickle":
        return undump(base64.b64decode(value), allow_pickle=allow_pickle)
    if kind not in _DECODERS:
        raise CkptdError(f"the checkpoint holds a value of the kind {kind!r}, which this ckptd lacks. Upgrade ckptd.")
    if isinstance(value, list):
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


# Pickles that have been seen to load. Most are the same at every save, and trying takes longer than making them.
_loadable: set[bytes] = set()
_LOADABLE_KEPT = 100_000


def _refused_global(error: Exception) -> str:
    found = re.search(r"GLOBAL (\S+)", str(error))
    return f" (it needs {found[1]})" if found else ""


def dump(value: object, *, allow_pickle: bool) -> bytes:
    """Raises `UnsupportedValue` with a message that lacks only its subject, the key path."""
    what = f"holds a {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "")
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except Exception as error:
        raise UnsupportedValue(
            f"{what}, which can't be pickled ({error}). Leave it out, or give it state_dict() and load_state_dict()."
        ) from error
    if not allow_pickle and (digest := xxhash.xxh3_128_digest(file.getvalue())) not in _loadable:
        try:
            torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
            if len(_loadable) >= _LOADABLE_KEPT:
                _loadable.clear()
            _loadable.add(digest)
        except Exception as error:
            raise UnsupportedValue(
                f"{what}, which can't be loaded without running code{_refused_global(error)}. Use plain values, "
                "give it state_dict() and load_state_dict(), register it with "
                "torch.serialization.add_safe_globals, or pass allow_pickle=True."
            ) from None
    return file.getvalue()


def undump(data: bytes, *, allow_pickle: bool, device: str | None = None) -> Any:
    """Raises `UnsupportedValue` as `dump` does."""
    try:
        return torch.load(io.BytesIO(data), weights_only=not allow_pickle, map_location=device)
    except Exception as error:
        if allow_pickle:
            raise UnsupportedValue(f"holds an object that can't be unpickled here: {error!r}.") from error
        raise UnsupportedValue(
            f"holds an object that can't be loaded without running code{_refused_global(error)}. Register it with "
            "torch.serialization.add_safe_globals or, if you trust the checkpoint, pass allow_pickle=True."
        ) from None
