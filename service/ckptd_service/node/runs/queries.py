"""Runs as this sidecar sees them: what the store lists, and what is still in the buffer."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from ckptd_common.names import step_of

from ...core.job_ledger import JobLedger
from ...core.models import Checkpoint, Problem
from ...errors import Corrupt, Outdated, StoreError
from ...repository.catalog import Listing
from ...repository.history import History, Unflushed
from ..attempt.runner import AttemptRunner
from ..node import Node
from ..runtime.pools import Pool

# Dashboards must leave most of the pool for records to the flushes.
LOOKS_AT_ONCE = 4
# So many runs that dashboards have shown keep their last listing, beside those that are saved here.
_SHOWN_KEPT = 16

T = TypeVar("T")


def _as_it_stands(attempt: AttemptRunner, checkpoint: Checkpoint) -> Checkpoint:
    """Without a leader, nobody can vouch that the other nodes still have their shards."""
    doubtful = checkpoint.status == "buffered" and attempt.is_leaderless
    return checkpoint.model_copy(update={"status": "incomplete"}) if doubtful else checkpoint


async def until_current(ask: Callable[[], Awaitable[T]]) -> T:
    """`ask` lists a run and answers by that. It is called again if retention has overtaken its listing."""
    while True:
        with contextlib.suppress(Outdated):
            return await ask()


class Runs:
    """Lists runs in the store, and keeps the last listings for an outage. Only the event loop may touch it."""

    def __init__(self, node: Node, ledger: JobLedger) -> None:
        self._node = node
        self._ledger = ledger
        # For an outage: the last listing of each run that is saved here or on a dashboard, and when it was begun.
        self._last_listings: dict[str, tuple[float, Listing]] = {}
        self._looks = asyncio.Semaphore(LOOKS_AT_ONCE)
        self._shown: list[str] = []
        # Listings that outlasted their caller's patience. No more are started until they end.
        self._overdue: dict[str, asyncio.Task[Any]] = {}
        # The last read's error and when the errors began, or else when it was answered.
        self.read_trouble: tuple[StoreError, float] | None = None
        self.answered_at = 0.0

    async def ask_store(self, work: Callable[[], T]) -> T:
        try:
            result = await self._node.pools.records.run(work)
        except StoreError as error:
            self.read_trouble = error, self.read_trouble[1] if self.read_trouble else time.time()
            raise
        self.read_trouble, self.answered_at = None, time.time()
        return result

    async def folders(self) -> list[str]:
        """The names in the store that may be runs. It does not wait long."""
        work = self._node.catalog.folders
        return await self._within(self._node.settings.waits.dashboard, "/folders", lambda: self.ask_store(work))

    async def _list(self, run: str) -> Listing:
        began, listing = time.monotonic(), await self.ask_store(lambda: self._node.catalog.listing(run))
        if run not in self._last_listings or self._last_listings[run][0] < began:
            self._last_listings[run] = began, listing
        self._last_listings = {
            name: last for name, last in self._last_listings.items() if name in self._shown or self._node.of_run(name)
        }
        return listing

    def _is_live(self, run: str) -> bool:
        return any(attempt.started and attempt.is_live for attempt in self._node.of_run(run))

    def _unflushed(self, run: str) -> Unflushed:
        attempts = [a for a in self._node.of_run(run) if a.started]
        records = {attempt.record.id: attempt.record for attempt in attempts}
        checkpoints = {id: _as_it_stands(attempt, c) for attempt in attempts for id, c in attempt.checkpoints.items()}
        for shard, message in self._node.damaged.get(run, ()):
            id, problem = shard.checkpoint, Problem(error=Corrupt.kind, message=message)
            if not (id in checkpoints and checkpoints[id].complete):
                records[shard.attempt.id] = shard.attempt
                checkpoints[id] = Checkpoint(id=id, step=step_of(id), status="failed", problem=problem)
        return Unflushed(records, checkpoints, jobs=self._ledger.evidence(run))

    async def _within(self, patience: float, subject: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if subject not in self._overdue:
            task = self._node.tasks.detach("listing", None, work())
            if (await asyncio.wait([task], timeout=patience))[0]:
                return task.result()
            self._overdue[subject] = task
            task.add_done_callback(lambda _: self._overdue.pop(subject, None))
        raise StoreError(f"{self._node.settings.store} did not answer within {patience:.0f} s.", "unreachable")

    def pool(self, stale: StoreError | None) -> Pool:
        """In an outage, the pool for records may be full of calls to a store that hangs."""
        return self._node.pools.cpu if stale else self._node.pools.records

    async def _ask(
        self, run: str, ask: Callable[[History], T], listing: Listing, here: Unflushed, stale: StoreError | None = None
    ) -> T:
        return await self.pool(stale).run(lambda: ask(History(self._node.catalog, run, listing, here, stale)))

    async def read(
        self, run: str, question: Callable[[History], T], *, patience: float | None = None, shows_stale: bool = False
    ) -> T:
        """Ask about a run. With `patience`, one that is being saved here is described even in an outage.

        So is any that is known at all, for a caller that `shows_stale` answers as such.
        """
        return await until_current(lambda: self._read_once(run, question, patience, shows_stale))

    async def _read_once(
        self, run: str, question: Callable[[History], T], patience: float | None, shows_stale: bool
    ) -> T:
        unflushed, stale = self._unflushed(run), None
        if patience is None or not (shows_stale or self._is_live(run)):
            return await self._ask(run, question, await self._list(run), unflushed)
        try:
            listing = await self._within(patience, run, lambda: self._list(run))
        except StoreError as error:
            if not (run in self._last_listings or unflushed.attempts or unflushed.jobs):
                raise
            listing, stale = self._last_listings.get(run, (0.0, Listing()))[1], error
        return await self._ask(run, question, listing, unflushed, stale)

    async def look(self, run: str, question: Callable[[History], T], *, shows_stale: bool = False) -> T:
        """As `read`, for REST and the page."""
        async with contextlib.nullcontext() if self._is_live(run) else self._looks:
            return await self.read(run, question, patience=self._node.settings.waits.dashboard, shows_stale=shows_stale)

    def note_shown(self, run: str) -> None:
        """Keep the run's listings from now on, for `recall` and for an outage."""
        self._shown = [*(name for name in self._shown[1 - _SHOWN_KEPT :] if name != run), run]

    async def recall(self, run: str, question: Callable[[History], T]) -> T:
        """Ask by the last listing, for the details of what `look` has just shown."""
        if run not in self._last_listings or run in self._overdue or self.read_trouble:
            self.note_shown(run)
            return await self.look(run, question, shows_stale=True)
        async with self._looks:
            return await self._ask(run, question, self._last_listings[run][1], self._unflushed(run))

    async def names(self, wanted: Callable[[str], bool], limit: int) -> list[str]:
        """The first runs whose names are `wanted`. It raises in an outage, as a part would pass for all."""
        list_runs = functools.partial(self.ask_store, lambda: self._node.catalog.run_names(wanted, limit))
        stored = await self._within(self._node.settings.waits.listing, "/", list_runs)
        live = (attempt.run for attempt in self._node.attempts.values() if self._is_live(attempt.run))
        return sorted({*stored, *filter(wanted, live)})[:limit]
