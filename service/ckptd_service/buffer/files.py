"""Opens the buffer's files so that only the right users can, and so that no link in the folder leads elsewhere."""

import contextlib
import os
from pathlib import Path


def opener(path: str | os.PathLike[str], flags: int) -> int:
    # Without O_NONBLOCK, opening a pipe that someone has left there would hang.
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def read(path: Path) -> bytes:
    with open(path, "rb", opener=opener) as file:
        return file.read() or b""


def create(path: Path, group: int | None = None) -> int:
    """A new file in the place of any other, for this user and `group`."""
    path.unlink(missing_ok=True)
    fd = opener(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    try:
        share(fd, group)
    except OSError:
        os.close(fd)
        raise
    return fd


def write(path: Path, data: bytes, group: int | None = None) -> None:
    with open(create(path, group), "wb") as file:
        file.write(data)


def replace(path: Path, partial: Path, data: bytes) -> None:
    """Write a private record that is never seen half-written."""
    write(partial, data)
    partial.replace(path)


def share(target: int | Path, group: int | None, mode: int = 0o660) -> None:
    if group is not None:
        os.chown(target, -1, group)
        os.chmod(target, mode)


def make_folder(folder: Path, group: int | None) -> None:
    """`group` may enter the folders that this makes, but not change what they list."""
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        with contextlib.suppress(FileExistsError):
            missing.mkdir(mode=0o700)
            share(missing, group, 0o750)
