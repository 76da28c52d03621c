"""Reads what `torch.save` wrote, or says what a file is instead. It runs no code from it unless allowed."""

import contextlib
import io
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._exceptions import UnsupportedValue
from . import safe_globals

_TRUST = "If you trust it, pass --allow-pickle."
_CONVERT = "Load it with its own library, and write the weights with torch.save."
_UNPACK = "Unpack it, and name the checkpoint in it."
# The number that the format from before torch 1.6 begins with.
_OLD_FORMAT = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# By how a file begins.
_OTHER_FILES = {
    rb"\Z": "is empty. Copy or download it again.",
    rb"version https://git-lfs": "is a Git LFS pointer, and not the file itself. Run `git lfs pull`.",
    rb"(?i)\s*<(!doctype|html|\?xml)": "is a web page, as a failed download leaves one. Download it again.",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": f"is compressed. {_UNPACK}",
    rb"GGUF": f"is a GGUF file. {_CONVERT}",
    rb"\x89HDF": f"is an HDF5 file. {_CONVERT}",
    rb"\x93NUMPY": f"is a NumPy file. {_CONVERT}",
}


class UnfitFile(ValueError):
    """Its message names the cause and the remedy."""


class Unpickler(pickle.Unpickler):
    """Runs whatever code the pickle names. It also reads the paths of other systems and versions of Python."""

    def find_class(self, module: str, name: str) -> Any:
        return safe_globals.PATHS.get(f"{module}.{name}") or super().find_class(module, name)


# What `torch.load` uses of a `pickle_module`.
_PICKLE = types.SimpleNamespace(
    __name__="pickle", Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load()
)


def needs_code(what: str) -> UnsupportedValue:
    return UnsupportedValue(f"loading this checkpoint would run code ({what}). {_TRUST}")


def read(path: Path, *, allow_pickle: bool) -> Any:
    with open(path, "rb") as file:
        start = file.read(512)
    if start.startswith(b"PK"):
        return _read_archive(path, allow_pickle)
    for pattern, verdict in _OTHER_FILES.items():
        if re.match(pattern, start):
            raise UnfitFile(f"{path} {verdict}")
    if start[257:262] == b"ustar":
        raise UnfitFile(f"{path} is a tar archive. {_UNPACK}")
    if not start.startswith(b"\x80"):
        raise UnfitFile(f"{path} is not a torch file, safetensors or a DCP folder.")
    if _OLD_FORMAT not in start[:32]:
        if not allow_pickle:
            raise UnsupportedValue(f"{path} is a plain pickle, and not a file of torch.save's. {_TRUST}")
        with open(path, "rb") as file, _naming_missing_code():
            return Unpickler(file).load()
    return load(path, allow_pickle, protocol=start[1])


def _read_archive(path: Path, allow_pickle: bool) -> Any:
    if not zipfile.is_zipfile(path):
        raise UnfitFile(f"{path} is damaged: its end is missing. Was it still being written or copied?")
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "data.pkl" not in members:
            is_numpy = all(name.endswith(".npy") for name in archive.namelist())
            what = f"a NumPy file. {_CONVERT}" if is_numpy else f"a zip archive, and not a torch file. {_UNPACK}"
            what = f"a torch.export program. {_CONVERT}" if "archive_format" in members else what
            raise UnfitFile(f"{path} is {what}")
        with archive.open(members["data.pkl"]) as data:
            protocol = data.read(2)[-1]
    if "constants.pkl" not in members:
        return load(path, allow_pickle, mmap=True, protocol=protocol)
    if not allow_pickle:
        raise needs_code("it is a TorchScript program")
    return torch.jit.load(path, map_location="cpu").state_dict()


def load(file: Path | io.BytesIO, allow_pickle: bool, *, mmap: bool = False, protocol: int = 2) -> Any:
    if mmap and isinstance(file, Path) and protocol <= 2:
        with contextlib.suppress(Exception):
            safe_globals.admit_packages(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    try:
        with (
            torch.serialization.safe_globals(safe_globals.PLAIN_DATA),
            warnings.catch_warnings(),
            _naming_missing_code(),
        ):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            module = _PICKLE if allow_pickle else None
            return torch.load(file, "cpu", module, weights_only=not allow_pickle, mmap=mmap)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise needs_code(named[1]) from None
        if kind := re.search(r"Can only .* but got <class '(\S+)'>", str(error)):
            raise needs_code(kind[1]) from None
        if protocol > 2 or "Unsupported operand" in str(error):
            how = f"was saved with pickle protocol {protocol}" if protocol > 2 else "uses a part of pickle"
            raise UnsupportedValue(
                f"this checkpoint {how}, which torch can't read without allowing it to run code. {_TRUST}"
            ) from None
        raise


@contextlib.contextmanager
def _naming_missing_code() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UnfitFile(
            f"this checkpoint holds an object whose class is not here: {str(error).partition(' from ')[0]:.200}. "
            "Install its package or add it to PYTHONPATH, or save the state_dict() from the script that has it."
        ) from None
