"""Imported by multiprocessing's fork server as it starts. Its DataLoader workers would end with it."""

import functools
import os
import signal

from .stop_notice import STOP_SIGNALS, is_up

_server, _trainer = os.getpid(), os.getppid()


def _handle(number: int, _: object) -> None:
    if not (os.getpid() == _server and is_up(_trainer)):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def install() -> None:
    for number in STOP_SIGNALS:
        os.register_at_fork(after_in_child=functools.partial(_reset, number, signal.signal(number, _handle)))


def _reset(number: int, before: "signal._HANDLER") -> None:
    if signal.getsignal(number) is _handle:
        signal.signal(number, before)


install()
