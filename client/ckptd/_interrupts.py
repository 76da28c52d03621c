"""Puts off signal handlers while the main thread is inside ckptd, until a moment when they can do no harm.

Python runs a handler between any two instructions. One that raises, as Ctrl-C's does, can leave a lock of gRPC's held
for good, and one that saves would meet a save that is half done. So a handler runs when the call ends, or as soon as
the call is seen to be waiting.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import functools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# These handlers raise. The others may well save.
_INTERRUPTING = (signal.SIGINT, signal.SIGALRM, signal.SIGCHLD, signal.SIGQUIT)
_SIGNALS = (*_INTERRUPTING, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
# Has the main thread look where it is. Nothing else uses it, and by default it does nothing.
_TICK, _TICK_SECONDS = signal.SIGURG, 0.02
# gRPC returns to Python after a wait of 0.2 s, which each signal starts over. So a tick gets this long to be seen.
_ANSWER_SECONDS = 0.5
# How long a handler is put off for a call that is busy, and not waiting.
_LONGEST = 2.0
_LOCKING = {"__enter__", "__exit__", "_acquire_restore", "_release_save"}

# Unlike CDLL it keeps the interpreter lock, which a save's background threads would take in the middle of the stall.
_libc = ctypes.PyDLL(None)
_action = ctypes.create_string_buffer(256)


def _set_handler(number: int, handler: Any) -> None:
    """In Python's own table alone. The system's entry may have flags, or a C library's handler in front."""
    _libc.sigaction(number, None, _action)
    _signal.signal(number, handler)
    _libc.sigaction(number, _action, None)


class _Deferral:
    """One outermost call. It is also the handler that stands in for the program's."""

    def __init__(self, patience: float) -> None:
        self.pid = os.getpid()
        self.is_over = False
        self.patience = patience
        self.handlers: dict[int, Any] = {}
        # When each signal came.
        self._pending: dict[int, float] = {}
        self._place: tuple[FrameType, int] | None = None
        self._ticks = False
        self._next_tick = 0.0

    def begin(self) -> None:
        for number in _SIGNALS:
            # A deferral is left over if an interruption came in the middle of `end`.
            if callable(handler := handler_of(number)):
                self.handlers[number] = handler
                _set_handler(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_over or self.pid != os.getpid():
            self.handlers[number](number, frame)
            return
        self._pending.setdefault(number, time.monotonic())
        if not self._ticks:
            self._ticks = True
            signal.signal(_TICK, _on_tick)
            # Not `threading`, whose locks this thread may be holding.
            _thread.start_new_thread(self._tick, (threading.get_ident(),))

    def _tick(self, main: int) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            if self.is_over:
                return
            if self._pending and time.monotonic() >= self._next_tick:
                self._next_tick = time.monotonic() + _ANSWER_SECONDS
                signal.pthread_kill(main, _TICK)

    def look(self, frame: FrameType) -> None:
        """Run the handlers that are due, if the main thread has not moved since the last look."""
        self._next_tick = 0.0
        before, self._place = self._place, (frame, frame.f_lasti)
        if frame.f_code.co_name in _LOCKING:
            return
        is_careless = frame.f_globals.get("__name__", "").partition(".")[0] not in ("threading", "grpc", "contextlib")
        for number, since in list(self._pending.items()):
            waited = time.monotonic() - since - (0 if number in _INTERRUPTING else self.patience)
            if waited >= 0 and (before == self._place or (waited > _LONGEST and is_careless)):
                self._place = None
                if self._pending.pop(number, None):
                    self.handlers[number](number, frame)

    def end(self, frame: FrameType | None) -> None:
        self.is_over, self._place = True, None
        with contextlib.ExitStack() as due:
            # In the order of their coming, and each even if one before it raises.
            for number in reversed(self._pending):
                due.callback(self.handlers[number], number, frame)
            # Ctrl-C's last, as it may strike at once.
            for number, handler in reversed(self.handlers.items()):
                if _signal.getsignal(number) is self:
                    _set_handler(number, handler)


_current: list[_Deferral] = []


def handler_of(number: int) -> Any:
    """The program's handler for a signal, even while that is put off."""
    # `_signal` is `signal` without its enums, which would add to each save's stall.
    handler = _signal.getsignal(number)
    return handler.handlers[number] if isinstance(handler, _Deferral) else handler


def _on_tick(number: int, frame: FrameType | None) -> None:
    if frame and _current and not _current[0].is_over:
        _current[0].look(frame)


def run(work: Callable[[], T], patience: float = 0.0) -> T:
    """`patience` is how long handlers that may save are put off even while `work` waits."""
    is_nested = _current and not _current[0].is_over and _current[0].pid == os.getpid()
    if is_nested or threading.current_thread() is not threading.main_thread():
        return work()
    deferral = _Deferral(patience)
    try:
        deferral.begin()
        _current[:] = [deferral]
        return work()
    finally:
        deferral.end(sys._getframe())


@contextlib.contextmanager
def no_other_save() -> Iterator[None]:
    """Put off the handlers that may save for as long as the block takes. Such a save would wait for this one's room."""
    if not _current or threading.current_thread() is not threading.main_thread():
        yield
        return
    deferral, usual = _current[0], _current[0].patience
    try:
        deferral.patience = math.inf
        yield
    finally:
        deferral.patience = usual


def deferring(function: Callable[P, T]) -> Callable[P, T]:
    """For each call that users make."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(lambda: function(*args, **kwargs))

    return call
