"""Reads a torch file, safetensors or a DCP folder into a state, running no code from it unless allowed."""

import io
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.state_dict_loader import load

from .._exceptions import CkptdError, UnsupportedValue
from . import safe_globals, safetensors_files


def read(path: Path, *, allow_pickle: bool) -> Any:
    if not path.exists():
        raise ValueError(f"there is no file or folder {path}.")
    try:
        if (path / ".metadata").exists():
            return _read_dcp(path, allow_pickle)
        if path.name == ".metadata" or path.suffix == ".distcp":
            return _read_dcp(path.parent, allow_pickle)
        if files := safetensors_files.find(path):
            return safetensors_files.read(files)
        if path.is_dir():
            raise ValueError(f"{path} holds neither safetensors nor a DCP checkpoint. Name a file in it.")
        return _torch_load(path, allow_pickle, mmap=zipfile.is_zipfile(path))
    except (CkptdError, ValueError):
        raise
    except (Exception, CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        if isinstance(cause, UnsupportedValue):
            raise cause from None
        said = str(cause).partition("\n")[0][:200] or type(cause).__name__
        raise ValueError(f"{path} is damaged, or is not a torch file, safetensors or a DCP folder: {said}") from error


def as_state(found: Any, key: str | None) -> Mapping[Any, Any]:
    """Bare weights go under "model", where a training script would have them."""
    if key is None and isinstance(found, Mapping) and not all(isinstance(v, torch.Tensor) for v in found.values()):
        return found
    for part in reversed((key or "model").strip("/").split("/")):
        found = {part: found}
    return dict(found)


def _needs_code(what: str) -> UnsupportedValue:
    return UnsupportedValue(f"loading this checkpoint would run code ({what}). If you trust it, pass --allow-pickle.")


def _torch_load(file: Path | io.BytesIO, allow_pickle: bool, *, mmap: bool = False) -> Any:
    try:
        with torch.serialization.safe_globals(safe_globals.PLAIN_DATA):
            return torch.load(file, map_location="cpu", weights_only=not allow_pickle, mmap=mmap)
    except pickle.UnpicklingError as error:
        if "GLOBAL " not in str(error):
            raise ValueError(f"{file} is not a torch file, safetensors or a DCP folder.") from None
        raise _needs_code(str(error).split("GLOBAL ")[1].split()[0]) from None


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's .metadata is a pickle. This admits only the records that DCP itself puts there."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in safe_globals.DCP_METADATA or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        raise _needs_code(f"{module}.{name}")


class _Planner(DefaultLoadPlanner):
    def __init__(self, allow_pickle: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._allow_pickle = allow_pickle

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = _torch_load(value, self._allow_pickle)


def _read_dcp(folder: Path, allow_pickle: bool) -> Any:
    with open(folder / ".metadata", "rb") as file:
        metadata: Metadata = (pickle.Unpickler if allow_pickle else _MetadataUnpickler)(file).load()

    class Reader(FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
            return metadata

    flat: dict[str, Any] = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        if isinstance(entry, TensorStorageMetadata)
        else None
        for name, entry in metadata.state_dict_metadata.items()
    }
    planner = _Planner(allow_pickle)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        load(flat, storage_reader=Reader(folder), planner=planner, no_dist=True)
    paths = metadata.planner_data or {}
    # The paths have the order of the state that was saved, while the entries have that of the ranks.
    ordered = {name: planner.state_dict[name] for name in dict.fromkeys([*paths, *flat]) if name in flat}
    return unflatten_state_dict(ordered, {name: paths.get(name, (name,)) for name in ordered})
