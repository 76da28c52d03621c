"""Makes sure that only one sidecar uses a buffer or a socket."""

import contextlib
import fcntl
import os
from pathlib import Path

from . import files


class Lock:
    """A lock file. It counts as held only while its path still leads to the file that was locked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None

    @property
    def is_held(self) -> bool:
        try:
            return self._fd is not None and os.path.samestat(os.fstat(self._fd), self._path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def take(self, group: int | None) -> bool:
        """Returns false if another process has it."""
        while not self.is_held:
            self._close()
            files.make_folder(self._path.parent, group)
            # An exiting sidecar may remove the file, or its folder, at any of these steps.
            with contextlib.suppress(FileNotFoundError):
                self._fd = files.opener(self._path, os.O_RDWR | os.O_CREAT)
                try:
                    fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:
                    self._close()
                    if isinstance(error, BlockingIOError):
                        return False
                    raise
        return True

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_held:
                self._path.unlink()
        self._close()

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
