"""Makes sure that only one sidecar uses a buffer or a socket."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import InUse
from . import files


@contextlib.contextmanager
def exclusive(path: Path, group: int | None, in_use: str) -> Iterator[None]:
    """Hold `path` as a lock file, and remove it afterwards. Raises `InUse(in_use)`."""
    while True:
        files.make_folder(path.parent, group)
        # An exiting sidecar may remove the file, or its folder, at any of these steps.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as attempt:
            fd = files.opener(path, os.O_RDWR | os.O_CREAT)
            attempt.callback(os.close, fd)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InUse(in_use) from None
            if os.path.samestat(os.fstat(fd), path.stat()):
                held = attempt.pop_all()
                break
    with held:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
