"""Reads the files of one import, and keeps track of which those are."""

import importlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors

from ckptd_common import text

from . import safetensors_files, torch_files
from .torch_files import UnfitFile


def is_index(path: Path) -> bool:
    """A variant's is called `model.safetensors.index.fp16.json`."""
    return re.search(r"\.index(\.[^.]+)?\.json$", path.name) is not None


def is_shard(path: Path) -> bool:
    """Whether its name says that it has only some of a model's tensors."""
    found = re.search(r"-\d{5}-of-(\d{5,})\.", path.name)
    return found is not None and int(found[1]) > 1


def check_not_one_ranks(path: Path) -> None:
    """DCP's writer of safetensors gives each rank's pieces the names of the whole tensors."""
    if re.fullmatch(r"shard-\d+-model-\d+-of-\d+\.safetensors", path.name):
        raise UnfitFile(
            f"{path} has one rank's pieces of the tensors. Join the ranks' files with torch's "
            "consolidate_safetensors_files, and import the folder that it writes."
        )


class WeightFiles:
    def __init__(self, allow_pickle: bool) -> None:
        self.allow_pickle = allow_pickle
        self.taken: set[Path] = set()
        # For the user, once the import is done.
        self.notes: list[str] = []

    def read(self, path: Path) -> Any:
        """One whole file, or an index with all of its shards."""
        check_not_one_ranks(path)
        if is_shard(path):
            raise UnfitFile(f"{path} is one of several shards. Name their index, or a folder that has it.")
        # The metadata of the safetensors files.
        described: dict[str, str] = {}
        found = self._read_shards(path, described) if is_index(path) else self._read_file(path, described)
        return _with_torchaos_tensors(path, found, described) if "tensor_names" in described else found

    def _read_shards(self, index: Path, described: dict[str, str]) -> dict[str, Any]:
        self.taken.add(index)
        places: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        found: dict[str, Any] = {}
        for name in dict.fromkeys(places.values()):
            found |= self._read_file(inside(index.parent, name), described)
        if missing := [key for key in places if key not in found]:
            raise UnfitFile(
                f"{index} lists {text.listing(missing)}, which its shards lack. They may be of different saves: "
                "copy or download the folder again."
            )
        return found

    def _read_file(self, path: Path, described: dict[str, str]) -> Any:
        self.taken.add(path)
        if not safetensors_files.is_one(path):
            return torch_files.read(path, allow_pickle=self.allow_pickle)
        with safetensors.safe_open(path, "pt") as file:
            described |= file.metadata() or {}
        return safetensors_files.read(path)


def _with_torchaos_tensors(path: Path, tensors: dict[str, Any], described: dict[str, str]) -> dict[str, Any]:
    """torchao takes its tensors apart for safetensors, and says in the metadata how to put them together."""
    if all(name in tensors for name in re.findall(r'"([^"]+)"', described["tensor_names"])):
        return tensors
    try:
        support = importlib.import_module("torchao.prototype.safetensors.safetensors_support")
    except ImportError:
        raise UnfitFile(f"{path} has torchao's quantized tensors. Install torchao.") from None
    whole, rest = support.unflatten_tensor_state_dict(tensors, described)
    return {**whole, **rest}


def inside(folder: Path, name: str) -> Path:
    """A path that one of the folder's own files names. It may be a link, as in the Hub's cache."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UnfitFile(f"a file in {folder} names {name!r}, which lies outside it. Move that in, and mend the name.")
    return folder / name
