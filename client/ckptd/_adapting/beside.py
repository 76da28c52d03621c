"""The files that a script keeps beside the tags' folders. Each tag's folder has copies, which are saved with it."""

import contextlib
import os
import shutil
from pathlib import Path

NAME = ".beside"
# A larger file, such as a log or an exported model, would slow every save.
_MOST_BYTES = 1 << 20


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # Another node may be doing the same.
    shutil.copy2(source, partial := target.with_name(f".{os.urandom(4).hex()}.partial"))
    partial.replace(target)


def take_in(parent: Path, folder: Path, large_since: float, but: tuple[str, ...]) -> None:
    """Bring the copies up to date, `but` for names that begin so. A large file must be newer than that time."""
    # The job's code and data are there, so only what the save itself has written counts.
    most = -1 if Path.cwd().is_relative_to(parent) else _MOST_BYTES
    stale = {file.name: file.stat() for file in (folder / NAME).glob("[!.]*")}
    with os.scandir(parent) as entries:
        files = [one for one in entries if one.is_file() and not one.name.startswith((*but, "."))]
    for file in files if folder != parent else ():
        with contextlib.suppress(FileNotFoundError):
            if (now := file.stat()).st_size <= most or now.st_mtime >= large_since:
                old = stale.pop(file.name, None)
                if not old or (old.st_size, old.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
                    _copy(Path(file), folder / NAME / file.name)
    for name in stale:
        (folder / NAME / name).unlink(missing_ok=True)


def put_out(parent: Path, folder: Path, saved_at: float) -> None:
    """Put the files back, except those that have been written since the save."""
    for file in (folder / NAME).glob("[!.]*"):
        target = parent / file.name
        if not target.exists() or (target.stat().st_mtime < saved_at and target.read_bytes() != file.read_bytes()):
            _copy(file, target)
            os.utime(target, (saved_at, saved_at))
