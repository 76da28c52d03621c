"""Objects that are not plain values, by way of `torch.save`."""

import enum
import io
import pickle
import re
import types
import zipfile
from typing import Any, ClassVar

import torch
import xxhash

from ..._exceptions import UnsupportedValue

# Pickles that have been seen to load. Most are the same at every save, and trying takes longer than making them.
_loadable: set[bytes] = set()
_LOADABLE_KEPT = 100_000
_GIVE_STATE = "Leave it out, or give it state_dict() and load_state_dict()."
_COPIERS = ("bytearray", "set", "encode", "OrderedDict", "Counter", "Size")


class _Inert:
    """Stands in for whatever a pickle names or makes."""

    def __new__(cls, *arguments: object) -> "_Inert":
        return object.__new__(cls)

    def __init__(self, *arguments: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __init__


class _Rehearsal(pickle._Unpickler):
    """Goes through a pickle without making anything, to see that it asks for no more than its own size.

    `weights_only` keeps code out, but would carry out bytearray(10**12).
    """

    dispatch: ClassVar[dict[int, Any]] = {
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        # Bytes are spelt as text, then encoded, and then perhaps put in a bytearray.
        self._allowance = 2 * len(data)

    def persistent_load(self, pid: object) -> _Inert:
        return _Inert()

    def _copy(self, *arguments: Any) -> Any:
        source, *rest = arguments or [()]
        self._allowance -= len(source)
        if self._allowance < 0 or rest not in ([], ["latin1"]):
            raise ValueError("it would take too much memory")
        return source if isinstance(source, str) else _Inert()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda function, kind, arguments, state: function(*arguments)
        if module in ("__builtin__", "builtins", "_codecs", "collections") or (module, name) == ("torch", "Size"):
            return self._copy if name in _COPIERS else _Inert
        # Tensors and storages are made from stored bytes, and never by calling their class with a size.
        sized = module.partition(".")[0] == "torch" and re.search("Tensor$|Storage$|^_rebuild_device", name)
        return NotImplemented if sized else _Inert


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Early Pythons 3.11 pickle a member as a call of getattr, which no safe load allows.
        is_by_name = isinstance(value, enum.Enum) and value.__reduce_ex__(2)[0] is getattr
        return (type(value), (value.value,)) if is_by_name else NotImplemented


# For `torch.save`, which takes a module.
_PICKLE = types.SimpleNamespace(Pickler=_Pickler, __name__=pickle.__name__)


def _load_safely(data: bytes, device: Any) -> Any:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        pickles = [member for member in members if member.filename.lower().endswith("/data.pkl")]
        # torch.load would take a file that starts otherwise for its older format, which states sizes freely.
        if not data.startswith(b"PK\3\4") or sum(member.file_size for member in members) > len(data):
            raise ValueError("it is not as torch.save writes it")
        for member in pickles:
            _Rehearsal(archive.read(member)).load()
    # Unless told to check, torch takes a sparse tensor whose indices lie outside its memory.
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.load(io.BytesIO(data), weights_only=True, map_location=device)


def _refused_global(error: Exception) -> str:
    found = re.search(r"GLOBAL (\S+)", str(error))
    return f" (it needs {found[1]})" if found else ""


def _remedy(value: object, in_state_dict: bool) -> str | None:
    """For values that people often put in a state by mistake."""
    if isinstance(value, torch.utils.data.DataLoader | torch.utils.data.dataloader._BaseDataLoaderIter):
        return (
            "It does not know its place in the data, so a resumed job would start the epoch again. Use a stateful "
            "loader, such as torchdata's StatefulDataLoader, and put the loader itself in the state."
        )
    if in_state_dict and callable(getattr(type(value), "state_dict", None)):
        return (
            "Have the state_dict() that it is in hold this object's own state_dict() instead, "
            "or pass allow_pickle=True to save a copy of the object, as torch.save does."
        )
    return None


def dump(value: object, *, allow_pickle: bool, in_state_dict: bool = False) -> bytes:
    """Pickle a value, having checked that it will load. Its errors need `blaming`."""
    what = f"holds a {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "")
    file, remedy = io.BytesIO(), _remedy(value, in_state_dict)
    if remedy and not allow_pickle and type(value) not in torch.serialization.get_safe_globals():
        # Without trying, which would copy a whole dataset or model.
        raise UnsupportedValue(f"{what}. {remedy}")
    try:
        torch.save(value, file, _PICKLE)
    except Exception as error:
        if remedy is None or in_state_dict:
            remedy = "Put plain values in its place." if in_state_dict else _GIVE_STATE
        raise UnsupportedValue(f"{what}, which can't be pickled ({error}). {remedy}") from error
    if not allow_pickle and (digest := xxhash.xxh3_128_digest(file.getvalue())) not in _loadable:
        try:
            _load_safely(file.getvalue(), "cpu")
            if len(_loadable) >= _LOADABLE_KEPT:
                _loadable.clear()
            _loadable.add(digest)
        except Exception as error:
            protocol = "" if in_state_dict else "give it state_dict() and load_state_dict(), "
            raise UnsupportedValue(
                f"{what}, which can't be loaded without running code{_refused_global(error)}. Use plain values, "
                f"{protocol}register it with torch.serialization.add_safe_globals, or pass allow_pickle=True."
            ) from None
    return file.getvalue()


def undump(data: bytes, *, allow_pickle: bool, home: torch.device | None = None) -> Any:
    """Unpickle a value. An accelerator's tensors go to `home`, or else back to it. Its errors need `blaming`."""

    def move(storage: Any, saved_on: str) -> Any:
        return storage if saved_on == "cpu" else torch.serialization.default_restore_location(storage, str(home))

    device: Any = "cpu" if home and home.type == "cpu" else home and move
    try:
        if allow_pickle:
            return torch.load(io.BytesIO(data), weights_only=False, map_location=device)
        return _load_safely(data, device)
    except Exception as error:
        if allow_pickle:
            raise UnsupportedValue(f"holds an object that can't be unpickled here: {error!r}.") from error
        raise UnsupportedValue(
            f"holds an object that can't be loaded without running code{_refused_global(error)}. Register it with "
            "torch.serialization.add_safe_globals or, if you trust the checkpoint, pass allow_pickle=True."
        ) from None
