"""Keeps DataLoader workers alive through the signal that `should_stop` answers.

Launchers and schedulers signal every process of a job. The workers would die, and torch would raise in the trainer
before it has saved. They may be started before the first `should_stop`, so each listens for news of that call. Until
then it keeps torch's own handlers. Nothing of torch's is replaced in the trainer's process.
"""

import contextlib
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

from ckptd_common import stop_notice
from ckptd_common.stop_notice import STOP_SIGNALS

from .._log import log

# The private function of torch that each worker calls as it starts.
_MODULE, _FUNCTION = "torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers"
# Tells a worker to look for its trainer's notice. By default a process ignores this signal, so any child may get it.
_NEWS = signal.SIGURG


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
        self._inherited = signal.getsignal(signal.SIGTERM)
        self._signals: list[int] = []

    def start_if_needed(self, *_: object) -> None:
        # Taking the handler off in the same step lets only one call through, should the news interrupt another.
        if not stop_notice.is_up(self._trainer) or signal.signal(_NEWS, signal.SIG_DFL) == signal.SIG_DFL:
            return
        # The program's own handlers stay, such as faulthandler's or one that `worker_init_fn` has set.
        if signal.getsignal(signal.SIGTERM) == self._inherited:
            self._signals.append(signal.SIGTERM)
        if _is_fatal(signal.SIGUSR1):
            self._signals.append(signal.SIGUSR1)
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


def _torchs_function() -> Callable[[], None] | None:
    return getattr(sys.modules.get(_MODULE), _FUNCTION, None)


@functools.cache
def _prepare_child() -> None:
    """Wrap that function, in a child process that may turn out to be a worker."""
    if (stock := _torchs_function()) is None:
        return

    @functools.wraps(stock)
    def set_handlers() -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        stock()
        guard = _Guard()
        signal.signal(_NEWS, guard.start_if_needed)
        signal.siginterrupt(_NEWS, False)
        guard.start_if_needed()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    setattr(sys.modules[_MODULE], _FUNCTION, set_handlers)


def prepare() -> None:
    """Have each future worker listen for `alert`. A spawned one gets here by importing the script."""
    os.register_at_fork(after_in_child=_prepare_child)
    # While a spawned child imports the script, it does not know its parent yet.
    if multiprocessing.parent_process() or getattr(multiprocessing.current_process(), "_inheriting", False):
        _prepare_child()
    preloaded = getattr(vars(multiprocessing.forkserver).get("_forkserver"), "_preload_modules", None)
    if preloaded is not None:
        multiprocessing.set_forkserver_preload([*preloaded, "ckptd_common.in_fork_server"])


def alert() -> None:
    """Tell the workers that are running that the notice is up. Later ones look for it as they start."""
    if _torchs_function() is None:
        log.warning(
            "this release of torch lacks %s, so a signal to the whole job ends its DataLoader workers before the last "
            "save. Upgrade ckptd, or signal only the trainers.",
            _FUNCTION,
        )
        return
    for child in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            if child.pid:
                os.kill(child.pid, _NEWS)
