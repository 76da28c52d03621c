"""Closes the Checkpointers that a script leaves open, tells them how it ends, and makes a failure its exit status."""

import atexit
import ctypes
import functools
import gc
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from ._exceptions import CkptdError

# Each is given the uncaught exception that the script is dying of, if any.
Closer = Callable[[BaseException | None], None]

# By process, as a forked child must leave its parent's alone.
_open: dict[int, list[Closer]] = {}
_exiting_with: list[SystemExit] = []


@functools.cache
def _watch_exits() -> None:
    """Find out which SystemExit ends the script, which Python tells no exit hook.

    Python reads its `code` with no caller on the stack. Watching `sys.exit` alone would miss `raise SystemExit` and
    `exit()`, and could not tell whether the script has caught the exception.
    """
    members = gc.get_referents(vars(SystemExit))[0]
    stock = members["code"]

    def code(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            _exiting_with[:] = [error]
        return stock.__get__(error)

    members["code"] = property(code, stock.__set__, stock.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


@functools.wraps(_stock_exit := sys.exit)
def _exit_with_an_instance(*status: Any) -> NoReturn:
    """Before Python 3.12, `sys.exit` makes no SystemExit to read unless something catches it."""
    try:
        _stock_exit(*status)
    except SystemExit:
        raise


if sys.version_info < (3, 12):
    # Now, as `sys.exit(main())` looks the function up before it trains.
    sys.exit = _exit_with_an_instance


def cause() -> BaseException | None:
    """Return the exception that has ended the script, if it has ended."""
    if _exiting_with:
        return _exiting_with[0]
    # At a prompt an exception ends nothing.
    return None if threading.main_thread().is_alive() or hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def remember(closer: Closer) -> None:
    if os.getpid() not in _open:
        _watch_exits()
        atexit.register(_close_all)
        # multiprocessing ends some of its children without running atexit.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    if closer not in (closers := _open.setdefault(os.getpid(), [])):
        closers.append(closer)


def forget(closer: Closer) -> None:
    if closer in (closers := _open.get(os.getpid(), [])):
        closers.remove(closer)


def _close_all() -> None:
    # A script that exits with a status has chosen to, so all its saves are waited for.
    dying_of, failed = None if _exiting_with else cause(), False
    for closer in list(_open.get(os.getpid(), ())):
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
