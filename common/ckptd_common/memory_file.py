"""Files that have no path and live in memory."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """As `os.memfd_create`, which conda's Pythons lack."""
    fd: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd
