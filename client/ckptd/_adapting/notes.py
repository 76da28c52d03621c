"""The note that stands where a framework's files would be, and says which checkpoint has them."""

import contextlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

from ckptd_proto import names

# Its name in a folder.
NAME = "saved-by-ckptd.txt"
# In place of an id, while the folder is being saved to again. It sorts after every id.
UNFINISHED = "unfinished"
_MOST_BYTES = 4096
# Begins a note that stands for a file. To pickle, "c" begins a class's name, so `torch.load` quotes it as it fails.
_FOR_A_FILE = "ckptd has this checkpoint, and the file only notes its id and run; use `ckptd export RUN ID FILE`\n"


class Note(NamedTuple):
    id: str
    run: str


def write(file: Path, note: Note, store: str = "") -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Another node may be writing it too, and the name may be a link to a file that must stay.
    partial = file.with_name(f".{file.name}.{os.urandom(4).hex()}.partial")
    text = f"{note.id}\n{note.run}\n{store}\n\nThat ckptd run has this checkpoint. See `ckptd export --help`.\n"
    partial.write_text(text if file.name == NAME else _FOR_A_FILE + text, encoding="utf-8")
    partial.replace(file)


def _lines(file: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((found := file.stat()).st_mode) and found.st_size <= _MOST_BYTES:
            return file.read_text(encoding="utf-8").removeprefix(_FOR_A_FILE).splitlines()
    return []


def read(file: Path) -> Note | None:
    """`None` if there is no such file, or if it is something else."""
    id, run, *_ = *_lines(file), "", ""
    return Note(id, run) if run and (id == UNFINISHED or names.is_checkpoint_id(id)) else None


def store_of(file: Path) -> str:
    """The store that a note names, or ""."""
    return "".join(_lines(file)[2:3])
