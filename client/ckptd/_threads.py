"""The client's background threads. None ends in silence: an unexpected error is logged, and reaches the user."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ._exceptions import CkptdError
from ._log import log


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def in_own_thread() -> bool:
    """Whether ckptd has started this thread. Training may run in any other, and not only in the main one."""
    return threading.current_thread().name.startswith("ckptd-")


def start_daemon(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"ckptd-{name}", daemon=True)
    thread.start()
    return thread


class QueueThread:
    """Does work in order, on a thread that Python waits for at exit, as a checkpoint depends on it. Thread-safe.

    The thread stays for the next save, as starting one would add to the stall.
    """

    def __init__(self, name: str) -> None:
        self._name = f"ckptd-{name}"
        self._pool = ThreadPoolExecutor(1, self._name)
        self._changed = threading.Condition()
        # The first is under way.
        self._queue: deque[Callable[[], object]] = deque()

    def start(self, work: Callable[[], object]) -> None:
        with self._changed:
            self._queue.append(work)
            if len(self._queue) > 1:
                return
        # A pool that could not start its thread still has this in its own queue.
        unclaimed = threading.Lock()
        try:
            self._pool.submit(self._work, unclaimed)
        except RuntimeError:
            # Pools close once the main thread has ended, and from Python 3.12 on no thread may start at exit.
            try:
                threading.Thread(target=self._work, args=(unclaimed,), name=self._name, daemon=False).start()
            except RuntimeError:
                self._work(unclaimed)

    def _work(self, unclaimed: threading.Lock) -> None:
        has_more = unclaimed.acquire(blocking=False)
        while has_more:
            try:
                self._queue[0]()
            except Exception as error:
                log.error("the thread %s failed with %r.", self._name, error, exc_info=error)
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()
                has_more = bool(self._queue)

    def await_idle(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, timeout)

    def close(self) -> None:
        """Have the thread end once it has done the work that it has been given."""
        self._pool.shutdown(wait=False)


def as_failure(doing: str, error: Exception) -> Exception:
    """The error to show the user for one that a thread has caught. An unexpected one is logged with its traceback."""
    if isinstance(error, CkptdError | ValueError):
        return error
    failure = CkptdError(f"{doing} failed with {error!r}.")
    log.error("%s", failure, exc_info=error)
    return failure
