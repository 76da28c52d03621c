"""The files that a script keeps beside the tags' folders. A checkpoint has them as if they were in `.beside`."""

import contextlib
import filecmp
import os
import time
from collections.abc import Container
from pathlib import Path

from .folder_files import Survey, holds_the_job, remove
from .watching import last_step

NAME = ".beside"
# A larger file that this job has not written, such as the model that it started from, is none of its output.
_SMALL = 1 << 20
_JOB_BEGAN = time.time()
# A file's time may lag the clock.
_TICK = 0.02


def survey(parent: Path, known: Container[str], but: tuple[str, ...]) -> Survey:
    """`known` are those that a checkpoint has had. Names that begin with one of `but` are left out."""
    # Where the job's code and data are, only what was written around the save counts.
    small, since = (-1, last_step()) if holds_the_job(parent) else (_SMALL, _JOB_BEGAN)
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(parent) as entries:
        for file in (one for one in entries if one.is_file() and not one.name.startswith((*but, "."))):
            with contextlib.suppress(FileNotFoundError):
                name, now = f"{NAME}/{file.name}", file.stat()
                if now.st_size <= small or now.st_mtime >= since - _TICK or name in known:
                    found[name] = now.st_size, now.st_mtime_ns
    return found


def put_out(parent: Path, folder: Path, saved_at: float) -> list[str]:
    """Move the files that were laid out to their places, unless those have been written since the save."""
    files = list((folder / NAME).glob("[!.]*"))
    for file in files:
        # Another node may be doing the same.
        with contextlib.suppress(FileNotFoundError):
            target = parent / file.name
            if not target.exists() or (target.stat().st_mtime < saved_at and not filecmp.cmp(file, target, False)):
                os.utime(file, (saved_at, saved_at))
                file.replace(target)
    remove(folder / NAME)
    return [f"{NAME}/{file.name}" for file in files]
