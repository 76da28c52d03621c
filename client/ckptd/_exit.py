"""Closes the Checkpointers that a script leaves open, and makes a failure its exit status."""

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

from ._exceptions import CkptdError

# Each is given the exception that the script is dying of, if any.
Closer = Callable[[BaseException | None], None]

_open: list[tuple[int, Closer]] = []
_hooked: set[int] = set()


def remember(closer: Closer) -> None:
    pid = os.getpid()
    if (pid, closer) not in _open:
        _open.append((pid, closer))
    if pid not in _hooked:
        _hooked.add(pid)
        atexit.register(_close_all)
        # multiprocessing ends some of its children without running atexit.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def forget(closer: Closer) -> None:
    _open[:] = [entry for entry in _open if entry[1] != closer]


def _close_all() -> None:
    interactive = hasattr(sys, "ps1")
    dying_of = None if interactive else getattr(sys, "last_value", None)
    failed = False
    for pid, closer in list(_open):
        if pid == os.getpid():
            try:
                closer(dying_of)
            except CkptdError as error:
                print(f"ckptd.{type(error).__name__}: {error}", file=sys.stderr, flush=True)
                failed = True
    if failed:
        _exit_with_failure()


def _exit_with_failure() -> None:
    if multiprocessing.parent_process():
        sys.stdout.flush()
        os._exit(1)
    # Python ignores what an exit hook raises. This has the C library call _exit(1) once Python
    # has finished, so that other hooks still run and files are still flushed.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
