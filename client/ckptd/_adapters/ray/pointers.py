"""The one small file that Ray keeps in place of a checkpoint."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import ray.train
from pyarrow import fs

from ckptd import NotFound

_FILE = "ckptd.json"


class Pointer(NamedTuple):
    """Where a checkpoint that Ray knows of is kept."""

    store: str
    run: str
    id: str
    step: int


def in_new_folder(where: Pointer, scratch: str) -> str:
    """Returns a folder for Ray to upload. It is among Ray's temporary files, as a kill leaves it behind."""
    os.makedirs(scratch, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="ckptd-pointer-", dir=scratch)
    Path(folder, _FILE).write_text(json.dumps(where._asdict(), indent=2))
    return folder


def read(filesystem: Any, folder: str) -> Pointer | None:
    """`None` if the folder has none, or Ray is writing or removing it just now."""
    try:
        with filesystem.open_input_stream(f"{folder}/{_FILE}") as file:
            fields = json.loads(file.read())
    except (FileNotFoundError, json.JSONDecodeError):
        return None
    return Pointer(*(fields[name] for name in Pointer._fields))


class Lister:
    """Finds the ids of one run's pointers in a folder of Ray's. It reads each pointer only once."""

    def __init__(self, filesystem: Any, folder: str, run: str) -> None:
        self._filesystem, self._folder, self._run = filesystem, folder, run
        self._ids: dict[str, str] = {}

    def __call__(self) -> set[str]:
        entries = self._filesystem.get_file_info(fs.FileSelector(self._folder, allow_not_found=True))
        folders = {entry.path for entry in entries if entry.type == fs.FileType.Directory}
        self._ids = {folder: id for folder, id in self._ids.items() if folder in folders}
        for folder in folders - self._ids.keys():
            if (found := read(self._filesystem, folder)) and found.run == self._run:
                self._ids[folder] = found.id
        return set(self._ids.values())


def pointer(checkpoint: Any) -> Pointer:
    """Say what one of Ray's checkpoints stands for, such as `result.checkpoint`. It may also be given as its path."""
    if checkpoint is None:
        raise NotFound("Ray has no checkpoint here, as none was reported. Call ckptd.ray.report(save, metrics).")
    if not isinstance(checkpoint, ray.train.Checkpoint):
        checkpoint = ray.train.Checkpoint(os.path.abspath(checkpoint) if os.path.exists(checkpoint) else checkpoint)
    if (found := read(checkpoint.filesystem, checkpoint.path)) is None:
        raise NotFound(f"{checkpoint.path} has no {_FILE}. Ray has removed it, or ckptd.ray.report did not make it.")
    return found
