"""The note that stands where a framework's files would be, and says which checkpoint has them."""

import contextlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

from ckptd_common import names

# Its name in a folder.
NAME = "saved-by-ckptd.txt"
# In place of an id, while the folder is being saved to again. It sorts after every id.
UNFINISHED = "unfinished"
_MOST_BYTES = 4096
_BEFORE_NS = 5 * 10**9
# Begins a note that stands for a file. To pickle, "c" begins a class's name, so `torch.load` quotes it as it fails.
_FOR_A_FILE = "ckptd has this checkpoint, and the file only notes its id and run; use `ckptd export RUN ID FILE`\n"


class Note(NamedTuple):
    id: str
    run: str
    store: str


def write(file: Path, note: Note) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Another node may be writing it too, and the name may be a link to a file that must stay.
    partial = file.with_name(f".{file.name}.{os.urandom(4).hex()}.partial")
    text = f"{note.id}\n{note.run}\n{note.store}\n\nThat ckptd run has this checkpoint. See `ckptd export --help`.\n"
    partial.write_text(text if file.name == NAME else _FOR_A_FILE + text, encoding="utf-8")
    # Its first reader moves this time on.
    written = partial.stat().st_mtime_ns
    os.utime(partial, ns=(written - _BEFORE_NS, written))
    partial.replace(file)


def is_unread(file: Path | int) -> bool:
    """Whether only ckptd has read it. It is never so on a file system that keeps no such time."""
    with contextlib.suppress(OSError):
        return (found := os.stat(file)).st_atime_ns < found.st_mtime_ns
    return False


def read(file: Path) -> Note | None:
    """`None` if there is no such file, or if it is something else."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((found := file.stat()).st_mode) and found.st_size <= _MOST_BYTES:
            # Only its owner may read it unseen.
            flags = os.O_RDONLY | os.O_NOATIME * (found.st_uid == os.geteuid())
            with open(os.open(file, flags), encoding="utf-8") as opened:
                id, run, store, *_ = *opened.read().removeprefix(_FOR_A_FILE).splitlines(), "", "", ""
            return Note(id, run, store) if run and (id == UNFINISHED or names.is_checkpoint_id(id)) else None
    return None
