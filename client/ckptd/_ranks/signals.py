"""Catches the signals that ask a job to stop, so that it can save first."""

import os
import signal
from types import FrameType
from typing import Any

from ckptd_common import stop_notice
from ckptd_common.stop_notice import STOP_SIGNALS

from .. import _interrupts, _threads
from . import loader_workers


class StopSignals:
    """Catches the signals, and passes them on to any handlers that the program had. Make it in the main thread.

    With `only_unhandled` it catches SIGTERM alone, and only for as long as the program has no handler of its own.
    """

    def __init__(self, *, only_unhandled: bool = False) -> None:
        self.caught = False
        self._pid = os.getpid()
        self._only_unhandled = only_unhandled
        is_unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        numbers = [signal.SIGTERM] * is_unhandled if only_unhandled else STOP_SIGNALS
        self._previous: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
        self._notice: int | None = stop_notice.put_up()
        for number in numbers:
            signal.signal(number, self._handle)
        _catching.append(self)
        loader_workers.alert()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous, is_first = self._previous[number], _interrupts.handler_of(number) == self._handle
        if self._notice is not None:
            self.caught |= not self._only_unhandled or is_first
        elif os.getpid() != self._pid and stop_notice.is_up(self._pid):
            # A DataLoader worker that has yet to set its own handlers up.
            return
        elif previous == signal.SIG_DFL and (is_first or os.getpid() != self._pid):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if callable(previous):
            previous(number, frame)

    def close(self, *, keeps_handlers: bool = False) -> None:
        if self._notice is not None:
            os.close(self._notice)
            self._notice = None
            _catching.remove(self)
        if not keeps_handlers and _threads.in_main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle and previous is not None:
                    signal.signal(number, previous)


def _after_fork() -> None:
    """A forked child has nobody to ask should_stop(), so it can be ended as it could before."""
    for signals in _catching[::-1]:
        signals.close(keeps_handlers=loader_workers.is_being_forked())


_catching: list[StopSignals] = []
os.register_at_fork(after_in_child=_after_fork)
loader_workers.prepare()
