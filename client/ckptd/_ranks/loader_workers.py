"""Keeps DataLoader workers alive through the signal that `should_stop` answers.

Launchers and schedulers signal every process of a job. The workers would die, and torch would raise in the trainer
before it has saved. They may be started before the first `should_stop`, so all of them learn to ask their trainer.
"""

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


def _listen(pipe: int, trainer: int) -> None:
    while numbers := os.read(pipe, 64):
        if not set(STOP_SIGNALS).isdisjoint(numbers) and not stop_notice.is_up(trainer):
            # As torch's own handler does when the trainer ends a worker.
            os._exit(0)


def _guard_worker() -> None:
    trainer = multiprocessing.parent_process()
    read, write = os.pipe()
    os.set_blocking(write, False)
    # A thread decides, so that a worker that is stuck in C code can still be ended.
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    threading.Thread(target=_listen, args=(read, trainer and trainer.pid), name="ckptd-worker", daemon=True).start()
    for number in STOP_SIGNALS:
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=_unguard)


def _ignore(number: int, frame: FrameType | None) -> None:
    """Unlike SIG_IGN, it is not passed on to the programs that a worker runs."""


def _unguard() -> None:
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is _ignore:
            signal.signal(number, signal.SIG_DFL)


def _guarding(stock: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(stock)
    def set_handlers() -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        stock()
        _guard_worker()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return set_handlers


def install() -> None:
    """Wrap what each worker calls as it starts. A spawned one gets here by importing the script."""
    handling = vars(signal_handling)
    handling["_set_worker_signal_handlers"] = _guarding(handling["_set_worker_signal_handlers"])
    preloaded = getattr(vars(multiprocessing.forkserver).get("_forkserver"), "_preload_modules", [])
    multiprocessing.set_forkserver_preload([*preloaded, "ckptd_proto.in_fork_server"])
