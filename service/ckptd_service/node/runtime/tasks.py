"""Background tasks, supervised: an unexpected error is logged and shown in the status, and the work goes on."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from ckptd_common import text
from ckptd_common.hiding import scrub

from ... import counters
from ...errors import ServiceError
from ...logs import about
from ...waits import Waits

log = logging.getLogger(__name__)

_SHOWN_FOR = 3600.0
_FAILURES_SHOWN = 16

T = TypeVar("T")


@dataclass(frozen=True)
class _Failure:
    error: str
    count: int
    at: float


class Supervisor:
    """Owns a node's tasks. A task's `name` says what it does, such as "flushing", and `run` for which run."""

    def __init__(self, waits: Waits) -> None:
        self.waits = waits
        # asyncio itself keeps only weak references.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failures: dict[str, _Failure] = {}

    @property
    def warnings(self) -> list[str]:
        """The failures of the last hour."""
        return [
            f"{subject} has failed {text.count(failure.count, 'time')}, last with {failure.error}. See the log."
            for subject, failure in self._failures.items()
            if time.monotonic() - failure.at < _SHOWN_FOR
        ]

    def note_failure(self, name: str, run: str | None, error: BaseException) -> None:
        subject = f"{name} for run {run!r}" if run else name
        log.error("%s failed", subject, exc_info=error, extra=about(run) if run else None)
        counters.task_failures.inc()
        before = self._failures.pop(subject, None)
        self._failures[subject] = _Failure(scrub(repr(error)), before.count + 1 if before else 1, time.monotonic())
        if len(self._failures) > _FAILURES_SHOWN:
            del self._failures[next(iter(self._failures))]

    @contextlib.contextmanager
    def guarding(self, name: str, run: str | None = None) -> Iterator[None]:
        """Note an error in the block, and go on after it."""
        try:
            yield
        except Exception as error:
            self.note_failure(name, run, error)

    def detach(self, name: str, run: str | None, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Do `work` once, even if its caller goes away. A refusal is only for whoever awaits the task."""

        def ended(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, ServiceError | ValueError):
                self.note_failure(name, run, error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task


class SharedWork:
    """Does each piece of work once for all who ask. It goes on without its first caller, and again if it has failed."""

    def __init__(self, detach: Callable[[Any], asyncio.Task[Any]]) -> None:
        self._detach = detach
        self._tasks: dict[object, asyncio.Task[Any]] = {}

    async def __call__(self, what: object, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task: asyncio.Task[T] | None = self._tasks.get(what)
        if task is None or (task.done() and task.exception()):
            task = self._tasks[what] = self._detach(work())
        return await asyncio.shield(task)


class RestartingTask:
    """Runs `work` in one task at a time. If it raises, it is run again after a pause, until it returns."""

    def __init__(self, tasks: Supervisor, name: str, run: str | None, work: Callable[[], Awaitable[None]]) -> None:
        self._tasks = tasks
        self._name = name
        self._run = run
        self._work = work
        self._task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self) -> None:
        """Does nothing while it is running, so `work` must look for more to do just before it returns."""
        if not self.is_running:
            self._task = self._tasks.detach(self._name, self._run, self._supervise())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    async def _supervise(self) -> None:
        pause = self._tasks.waits.first_retry
        while True:
            with self._tasks.guarding(self._name, self._run):
                return await self._work()
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._tasks.waits.longest_retry)
