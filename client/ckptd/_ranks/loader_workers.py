"""Keeps DataLoader workers alive through the signal that `should_stop` answers.

Launchers and schedulers signal every process of a job. The workers would die, and torch would raise in the trainer
before it has saved. They may be started before the first `should_stop`, so all of them learn to ask their trainer.
"""

import ctypes
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from torch.utils.data._utils import signal_handling

from ckptd_proto import stop_notice
from ckptd_proto.stop_notice import STOP_SIGNALS


def is_being_forked() -> bool:
    """In a child that has just been forked: whether a DataLoader has done that."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "__init__" and "DataLoaderIter" in type(frame.f_locals.get("self")).__name__:
            return True
        frame = frame.f_back
    return False


class _Guard:
    """A worker's handler. Unlike SIG_IGN, it is not passed on to the programs that the worker runs."""

    def __init__(self) -> None:
        trainer = multiprocessing.parent_process()
        self._trainer = (trainer and trainer.pid) or os.getppid()
        # A handler that the program has for SIGUSR1, such as faulthandler's, keeps the worker alive as it is.
        self._signals = [signal.SIGTERM, *[signal.SIGUSR1] * _is_fatal(signal.SIGUSR1)]
        read, write = os.pipe()
        os.set_blocking(write, False)
        # A thread hears of it too, so that a worker that is stuck in C code can still be ended.
        signal.set_wakeup_fd(write, warn_on_full_buffer=False)
        threading.Thread(target=self._listen, args=(read,), name="ckptd-worker", daemon=True).start()
        for number in self._signals:
            signal.signal(number, self)
            signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=self._remove)

    def __call__(self, number: int, frame: FrameType | None = None) -> None:
        if not stop_notice.is_up(self._trainer):
            # As torch's own handler does when the trainer ends a worker.
            os._exit(0)

    def _listen(self, pipe: int) -> None:
        while numbers := os.read(pipe, 64):
            for number in numbers:
                if isinstance(signal.getsignal(number), _Guard):
                    self(number)

    def _remove(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in self._signals:
            if signal.getsignal(number) is self:
                signal.signal(number, signal.SIG_DFL)


def _is_fatal(number: int) -> bool:
    """Asks the system, as Python knows only its own handlers."""
    action = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(number, None, action)
    return not ctypes.c_void_p.from_buffer(action).value


def _guarding(stock: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(stock)
    def set_handlers() -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        stock()
        _Guard()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return set_handlers


def install() -> None:
    """Wrap what each worker calls as it starts. A spawned one gets here by importing the script."""
    handling = vars(signal_handling)
    handling["_set_worker_signal_handlers"] = _guarding(handling["_set_worker_signal_handlers"])
    preloaded = getattr(vars(multiprocessing.forkserver).get("_forkserver"), "_preload_modules", [])
    multiprocessing.set_forkserver_preload([*preloaded, "ckptd_proto.in_fork_server"])
