"""Turns a signal to any one rank into a step at which all ranks stop. It runs no collective."""

import json
import os
import signal
import threading
import weakref
from types import FrameType
from typing import Any

import torch.distributed as dist

from ckptd_common import stop_notice, text
from ckptd_common.stop_notice import STOP_SIGNALS

from .. import _threads
from .._exceptions import CkptdError, Timeout
from .._log import log
from . import loader_workers
from .exchange import Roll, poll
from .group import Store, store_errors
from .rendezvous import Rendezvous

_LOOK_EVERY = 0.05
# The limit for all ranks together, so that a large job does not flood torch's store.
_LOOKS_PER_SECOND = 4000


class StopSignals:
    """Catches the signals, and passes them on to any handlers that the program had."""

    def __init__(self) -> None:
        self.caught = False
        self._pid = os.getpid()
        if not _threads.in_main_thread():
            raise CkptdError("call should_stop() from the main thread, as only that one can handle signals.")
        self._previous: dict[int, Any] = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        self._notice: int | None = stop_notice.put_up()
        _catching.append(self)
        loader_workers.alert()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if os.getpid() == self._pid:
            self.caught = True
        elif stop_notice.is_up(self._pid):
            # A DataLoader worker that has yet to set its own handlers up.
            return
        elif previous == signal.SIG_DFL:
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


class Stopper:
    """On a signal, each rank's thread holds its rank at the next call, and says how far it had got.

    All then stop at the first step that none of them had passed. A rank that is stuck in a collective
    behind a held one has already been answered for, so nobody deadlocks.
    """

    def __init__(self, rendezvous: Rendezvous, timeout: float, signals: StopSignals | None = None) -> None:
        self._signals = signals or StopSignals()
        self.group = rendezvous.group.without_store()
        self._timeout = timeout
        self._lock = threading.Lock()
        self._passed = -1
        self._stop_after: int | None = None
        self._error: Exception | None = None
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        if store := rendezvous.group.store:
            # While the store is kept alive, a new process group can't listen on its port.
            weak_store, key = weakref.ref(store), rendezvous.prefix
            self._thread = _threads.start_daemon("stop", lambda: self._run(weak_store, key))

    def should_stop(self, step: int) -> bool:
        if self._thread is None:
            return self._signals.caught
        with self._lock:
            if self._error:
                raise self._error
            self._passed = step
            return self._stop_after is not None and step > self._stop_after

    def _run(self, weak_store: "weakref.ref[Store]", key: str) -> None:
        if self._await_signal(weak_store, key) and (store := weak_store()):
            with self._lock:
                try:
                    with store_errors():
                        self._stop_after = self._agree(store, key)
                except Exception as error:
                    self._error = _threads.as_failure("agreeing on a step to stop at", error)

    def _await_signal(self, weak_store: "weakref.ref[Store]", key: str) -> bool:
        """Return whether any rank has been signalled, or false once there is no more need to know."""
        pause, warned = max(_LOOK_EVERY, self.group.size / _LOOKS_PER_SECOND), False
        while True:
            try:
                if (store := weak_store()) is None:
                    return False
                if self._signals.caught or store.check([key + "notice"]):
                    return True
            except dist.DistError:
                # The store goes with the job's normal end too.
                return False
            except Exception as error:
                if not warned:
                    _threads.as_failure("looking for a signal to stop", error)
                warned = True
            store = None
            if self._closed.wait(pause):
                return False

    def _agree(self, store: Store, key: str) -> int:
        rank, size = self.group.rank, self.group.size
        if self._signals.caught:
            log.info("rank %d was asked to stop", rank)
            store.set(key + "notice", "")
        roll = Roll(store, key + "passed", size)
        roll.sign(rank, self._passed)
        if store.add(key + "answers", 1) == size and roll.is_full():
            store.set(key + "verdict", json.dumps(max(roll.values.values())))
        if not poll(lambda: store.check([key + "verdict"]), self._timeout, size, self._closed):
            raise Timeout(
                f"{text.ranks(roll.absent())} did not agree on a step to stop at. Every rank must call should_stop()."
            )
        step: int = json.loads(store.get(key + "verdict"))
        return step

    def stop_agreeing(self) -> StopSignals:
        """End the thread, and return the handlers: to close them, or for a new group's stopper to miss no signal."""
        self._closed.set()
        if self._thread:
            self._thread.join(1.0)
        return self._signals
