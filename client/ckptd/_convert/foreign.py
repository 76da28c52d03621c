"""Reads a torch file, safetensors or a DCP folder into a state, running no code from it unless allowed."""

import io
import json
import pickle
import warnings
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
from torch.utils._pytree import tree_leaves

from ckptd_proto import text

from .._exceptions import CkptdError, UnsupportedValue
from .._state import layout
from . import safe_globals, safetensors_files, torch_files
from .torch_files import Unreadable

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def read(path: Path, *, allow_pickle: bool) -> Any:
    if not path.exists():
        raise ValueError(f"there is no file or folder {path}.")
    try:
        found = _read(path, allow_pickle)
    except (CkptdError, Unreadable):
        raise
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        raise ValueError(f"{path} {'lacks a part' if missing else 'cannot be read'}: {error}") from None
    except (Exception, CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        if isinstance(cause, UnsupportedValue | Unreadable):
            raise cause from None
        said = str(cause).partition("\n")[0][:200] or type(cause).__name__
        raise ValueError(f"{path} is damaged or incomplete: {said}") from error
    if any(map(layout.is_dtensor, tree_leaves(found))):
        raise ValueError(f"{path} has only one rank's shards of DTensors. Import a DCP folder or a full state dict.")
    return found


def _read(path: Path, allow_pickle: bool) -> Any:
    if (path / ".metadata").exists():
        return _read_dcp(path, allow_pickle)
    if path.name == ".metadata" or path.suffix == ".distcp":
        return _read_dcp(path.parent, allow_pickle)
    if path.is_dir():
        return _read(_model_in(path), allow_pickle)
    if path.name.endswith(".index.json"):
        names = dict.fromkeys(json.loads(path.read_bytes())["weight_map"].values())
        return {key: value for name in names for key, value in _read_file(path.parent / name, allow_pickle).items()}
    return _read_file(path, allow_pickle)


def _read_file(path: Path, allow_pickle: bool) -> Any:
    if safetensors_files.is_one(path):
        return safetensors_files.read(path)
    return torch_files.read(path, allow_pickle=allow_pickle)


def _model_in(folder: Path) -> Path:
    """The file that stands for a folder, as Hugging Face lays them out."""
    if any(folder.glob("*.distcp")):
        raise Unreadable(f"{folder} is a DCP folder with no .metadata. Its save did not finish, or a copy left it out.")
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*model.bin"):
        if len(found := sorted(folder.glob(pattern))) > 1:
            raise Unreadable(
                f"{folder} has several models, such as {found[0].name} and {found[1].name}. Name one file."
            )
        if found:
            return found[0]
    if any(folder.glob("*_model_states.pt")) or any(folder.glob("*/*_model_states.pt")):
        raise Unreadable(
            f"{folder} is DeepSpeed's. Load it with engine.load_checkpoint after ckptd.deepspeed.attach, "
            "or import what its zero_to_fp32.py writes."
        )
    found = sorted(path for path in folder.iterdir() if path.suffix in _TORCH_SUFFIXES or path.is_dir())
    if len(found) == 1 and found[0].is_file():
        return found[0]
    some = f" It has {text.listing([path.name for path in found])}." if found else ""
    raise Unreadable(f"{folder} holds neither one model nor a DCP checkpoint. Name a file or folder in it.{some}")


def as_state(found: Any, key: str | None) -> Mapping[Any, Any]:
    """Bare weights go under "model", where a training script would have them."""
    if key is None and isinstance(found, Mapping) and not all(isinstance(v, torch.Tensor) for v in found.values()):
        return found
    for part in reversed((key or "model").strip("/").split("/")):
        found = {part: found}
    return dict(found)


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's .metadata is a pickle. This admits only the records that DCP itself puts there."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in safe_globals.DCP_METADATA or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        raise torch_files.needs_code(f"{module}.{name}")


class _Planner(DefaultLoadPlanner):
    def __init__(self, allow_pickle: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._allow_pickle = allow_pickle

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch_files.load(value, self._allow_pickle)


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
    state = unflatten_state_dict(ordered, {name: paths.get(name, (name,)) for name in ordered})
    # Lightning keeps all but the tensors beside them.
    rest = folder / "meta.pt"
    return {**torch_files.read(rest, allow_pickle=allow_pickle), **state} if rest.is_file() else state
