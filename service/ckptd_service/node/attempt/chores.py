"""What an attempt's tasks run on. They read from the attempt what is due, and answer with events."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ckptd_common.hiding import scrub

from ...core.attempt.machine import AttemptMachine
from ...core.attempt.state import Activity
from ...core.messages import Trouble
from ...errors import StoreError
from ...logs import about
from ..context import NodeContext
from ..runtime.signal import Signal
from ..runtime.tasks import RestartingTask

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Scope:
    """All that a task has of its attempt, and the chores that are woken and stopped together."""

    attempt: AttemptMachine
    context: NodeContext
    # Fires at every change of the attempt.
    changed: Signal
    chores: list["Chore[Any]"] = field(default_factory=list)

    def wake(self) -> None:
        for chore in self.chores:
            if not chore.task.is_running and chore.due():
                chore.task.start()

    def stop(self) -> None:
        for chore in self.chores:
            chore.task.stop()


class Chore(Generic[T]):
    """Does `work` on what is `due`, again and again, until nothing is. So `work` ends in an event that changes that."""

    def __init__(self, scope: Scope, name: str, due: Callable[[], T | None], work: Callable[[T], Awaitable[None]]):
        self.due, self._work, self._scope, self._name = due, work, scope, name
        self.task = RestartingTask(scope.context.tasks, name, scope.attempt.run, self._run)
        scope.chores.append(self)

    async def _run(self) -> None:
        while order := self.due():
            await self._work(order)


class StoreChore(Chore[T]):
    """One that never gives up on the store. It reports each failure, pauses, and reports the end of the trouble."""

    def __init__(self, scope: Scope, kind: Activity, due: Callable[[], T | None], work: Callable[[T], Awaitable[None]]):
        super().__init__(scope, "flushing" if kind in ("flush", "through") else "committing", due, work)
        self._kind = kind

    async def _run(self) -> None:
        attempt, waits = self._scope.attempt, self._scope.context.waits
        pause = waits.first_retry
        while (order := self.due()) or attempt.troubles.get(self._kind):
            before = attempt.troubles.get(self._kind)
            trouble = await self._try(order, before) if order else None
            if trouble or before:
                attempt.note_trouble(self._kind, trouble)
            if trouble:
                await asyncio.sleep(pause)
            pause = min(2 * pause, waits.longest_retry) if trouble else waits.first_retry

    async def _try(self, order: T, before: Trouble | None) -> Trouble | None:
        try:
            await self._work(order)
            return None
        except StoreError as error:
            message, is_refused = str(error), error.cause == "refused"
        except Exception as error:
            # The shards are sound as far as anyone knows, so they are still to be flushed.
            self._scope.context.tasks.note_failure(self._name, self._scope.attempt.run, error)
            message, is_refused = scrub(f"the flush failed with {error!r}."), True
        log.error("%s The flush will be tried until it works.", message, extra=about(self._scope.attempt.run))
        before = before or Trouble(message, time.time(), 0)
        return Trouble(message, before.since, before.refusals + 1 if is_refused else 0)
