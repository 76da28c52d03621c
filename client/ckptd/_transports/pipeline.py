"""Takes batches of chunks in a few threads, while many more wait for the sidecar to bring the next ones."""

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from .._threads import start_daemon

B = TypeVar("B")
R = TypeVar("R")


class _Pipeline(Generic[B, R]):
    def __init__(self, batches: Sequence[B]) -> None:
        self._to_ask = deque(batches)
        # One for each batch that no thread has yet set out to take.
        self._tickets = threading.Semaphore(len(batches))
        # A batch with its answer, and an event for when it has been taken; or what ends the work.
        self._ready: queue.SimpleQueue[tuple[B, R | None, threading.Event] | Exception | None] = queue.SimpleQueue()
        self._events: list[threading.Event] = []
        self._is_over = False

    def skip_asking(self) -> None:
        unused = threading.Event()
        while self._to_ask:
            self._ready.put((self._to_ask.popleft(), None, unused))

    def ask(self, ask: Callable[[B | None, int], R | None], number: int) -> None:
        self._events.append(taken := threading.Event())
        try:
            while not self._is_over:
                try:
                    batch = self._to_ask.popleft()
                except IndexError:
                    ask(None, number)
                    return
                self._ready.put((batch, ask(batch, number), taken))
                if not self._is_over:
                    taken.wait()
                    taken.clear()
        except Exception as error:
            self._ready.put(error)

    def take(self, take: Callable[[B, R | None, memoryview], None], new_scratch: Callable[[], memoryview]) -> None:
        try:
            scratch = new_scratch()
            while not self._is_over and self._tickets.acquire(blocking=False):
                if (ready := self._ready.get()) is None:
                    self._ready.put(None)
                    return
                if isinstance(ready, Exception):
                    raise ready
                take(ready[0], ready[1], scratch)
                ready[2].set()
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        self._is_over = True
        self._ready.put(None)
        for event in list(self._events):
            event.set()


def run(
    batches: Sequence[B],
    take: Callable[[B, R | None, memoryview], None],
    takers: int,
    new_scratch: Callable[[], memoryview],
    ask: Callable[[B | None, int], R | None] | None = None,
    askers: int = 0,
) -> None:
    """`take` is given each batch, what `ask` returned for it, and its thread's scratch memory.

    An asker has a number, and asks again only once its last batch has been taken: at the end, for `None`. Askers write
    to nothing of the caller's, so after a failure only the takers are waited for.
    """
    if not batches:
        return
    pipeline, takers = _Pipeline[B, R](batches), min(takers, len(batches))
    if ask is None:
        pipeline.skip_asking()
    else:
        for number in range(min(askers, len(batches))):
            start_daemon("ask", functools.partial(pipeline.ask, ask, number))
    if takers == 1:
        pipeline.take(take, new_scratch)
        return
    with ThreadPoolExecutor(takers, thread_name_prefix="ckptd-read") as pool:
        try:
            for future in [pool.submit(pipeline.take, take, new_scratch) for _ in range(takers)]:
                future.result()
        except BaseException:
            pipeline.end()
            raise
