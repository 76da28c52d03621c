"""Reads a torch.distributed.checkpoint folder whole, in one process."""

import io
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.state_dict_loader import load

from ckptd_common import text

from .._state.restore import dcp_keys
from .._state.tree.paths import show
from . import safe_globals, torch_files
from .torch_files import UnfitFile
from .weight_files import WeightFiles


class _MetadataUnpickler(torch_files.Unpickler):
    """DCP's .metadata is a pickle. This admits only the records that DCP itself puts there."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in safe_globals.DCP_METADATA:
            return super().find_class(module, name)
        raise torch_files.needs_code(f"{module}.{name}")


class _SafeLoadPlanner(DefaultLoadPlanner):
    def __init__(self, allow_pickle: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._allow_pickle = allow_pickle

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch_files.load(value, self._allow_pickle)


def is_one(folder: Path) -> bool:
    return (folder / ".metadata").exists() or any(folder.glob("*.distcp"))


def _read_metadata(folder: Path, allow_pickle: bool) -> Metadata:
    if not (folder / ".metadata").exists():
        if any(folder.glob("__*.metadata")):
            raise UnfitFile(
                f"{folder} was saved with use_collectives=False, so each rank has a checkpoint of its own in it. "
                "Load it with dcp.load on as many ranks, and save that state with a Checkpointer."
            )
        raise UnfitFile(f"{folder} is a DCP folder with no .metadata. Its save did not finish, or a copy left it out.")
    with open(folder / ".metadata", "rb") as file:
        metadata: Metadata = (torch_files.Unpickler if allow_pickle else _MetadataUnpickler)(file).load()
    for name, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata) and sum(c.sizes.numel() for c in entry.chunks) < entry.size.numel():
            raise UnfitFile(
                f"{folder} has only a part of {name}. Not all of the ranks that have it took part in the save."
            )
    return metadata


def read(folder: Path, files: WeightFiles) -> Any:
    metadata = _read_metadata(folder, files.allow_pickle)

    class WithCheckedMetadata(FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
            return metadata

    flat: dict[str, Any] = dict.fromkeys(metadata.state_dict_metadata)
    for name, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            flat[name] = torch.empty(entry.size, dtype=entry.properties.dtype)
    planner = _SafeLoadPlanner(files.allow_pickle)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        load(flat, storage_reader=WithCheckedMetadata(folder), planner=planner, no_dist=True)
    files.taken.update([folder / ".metadata", *folder.glob("*.distcp")])
    paths = metadata.planner_data or {}
    # The paths have the order of the state that was saved, while the entries have that of the ranks.
    ordered = {name: planner.state_dict[name] for name in dict.fromkeys([*paths, *flat]) if name in flat}
    state = dcp_keys.from_dcp(ordered, paths)
    if places := [show(path) or "the state" for path in dcp_keys.in_doubt(state)]:
        files.notes.append(
            f"DCP has saved the keys of {text.listing(places)} as strings. A restore gives them the types that they "
            "have in your state, but `load` and an export leave them strings."
        )
    # Lightning keeps all but the tensors beside them.
    rest = folder / "meta.pt"
    return type(state)({**files.read(rest), **state}) if rest.is_file() else state
