"""Runs as this sidecar sees them: what the store lists, and what is still in the buffer."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ..core.models import Checkpoint, Run
from ..errors import Corrupt, NotFound, StoreError
from ..repository.catalog import Listing
from ..repository.history import History, Unflushed
from .attempt import Attempt
from .node import Node

T = TypeVar("T")


def _as_it_stands(attempt: Attempt, checkpoint: Checkpoint) -> Checkpoint:
    """Without a leader, nobody can vouch that the other nodes still have their shards."""
    doubtful = checkpoint.status == "buffered" and attempt.upstream is None
    return checkpoint.model_copy(update={"status": "incomplete"}) if doubtful else checkpoint


class Runs:
    def __init__(self, node: Node) -> None:
        self._node = node
        # The last listing of each run that is saved through this sidecar.
        self._listings: dict[str, Listing] = {}
        # Listings that outlasted their caller's patience. No more are started until they end.
        self._overdue: dict[str, asyncio.Task[Any]] = {}
        self.read_trouble: tuple[StoreError, float] | None = None

    async def ask_store(self, work: Callable[[], T]) -> T:
        try:
            result = await self._node.pools.records.insist(work)
        except StoreError as error:
            self.read_trouble = error, self.read_trouble[1] if self.read_trouble else time.time()
            raise
        self.read_trouble = None
        return result

    async def probe(self) -> None:
        """Raises `StoreError` unless the store answers."""
        await self.ask_store(lambda: self._node.catalog.store.list(".probe/"))

    def _is_live(self, run: str) -> bool:
        return any(attempt.started and (attempt.watchers or attempt.owed) for attempt in self._node.of_run(run))

    def _unflushed(self, run: str) -> Unflushed:
        attempts = [a for a in self._node.of_run(run) if a.started]
        return Unflushed(
            {attempt.record.id: attempt.record for attempt in attempts},
            {id: _as_it_stands(attempt, c) for attempt in attempts for id, c in attempt.checkpoints.items()},
        )

    async def _list(self, run: str) -> Listing:
        listing = await self.ask_store(lambda: self._node.catalog.listing(run))
        self._listings = {name: kept for name, kept in self._listings.items() if self._node.of_run(name)}
        self._listings[run] = listing
        return listing

    async def _within(self, patience: float, subject: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if subject not in self._overdue:
            task = asyncio.create_task(work())
            if (await asyncio.wait([task], timeout=patience))[0]:
                return task.result()
            self._overdue[subject] = task
            task.add_done_callback(lambda _: (self._overdue.pop(subject, None), task.cancelled() or task.exception()))
        raise StoreError(f"{self._node.settings.store} did not answer within {patience:.0f} s.", "unreachable")

    async def read(self, run: str, question: Callable[[History], T], *, patience: float | None = None) -> T:
        """Ask about a run. With `patience`, one that is being saved here is described even in an outage."""
        unflushed, stale = self._unflushed(run), None
        if patience is None or not self._is_live(run):
            listing = await self._list(run)
        else:
            try:
                listing = await self._within(patience, run, lambda: self._list(run))
            except StoreError as error:
                listing, stale = self._listings.get(run, Listing()), error
        history = History(self._node.catalog, run, listing, unflushed, stale)
        # The pool for records may be full of calls to a store that hangs.
        pool = self._node.pools.cpu if stale else self._node.pools.records
        return await pool.insist(lambda: question(history))

    async def summaries(self, patience: float) -> list[Run]:
        live = {attempt.run for attempt in self._node.attempts.values() if self._is_live(attempt.run)}
        list_runs = functools.partial(self.ask_store, self._node.catalog.run_names)
        try:
            stored = await (self._within(patience, "/", list_runs) if live else list_runs())
        except StoreError:
            if not live:
                raise
            stored = []
        return await asyncio.gather(
            *(self.read(n, History.summary, patience=patience) for n in sorted({*stored, *live}))
        )

    async def begin(self, run: str) -> tuple[str, bool]:
        """The id for a new attempt, and whether the run has checkpoints."""

        def question(history: History) -> tuple[str, bool]:
            try:
                used = bool(history.complete or history.latest())
            except (Corrupt, NotFound):
                used = True
            return history.next_attempt(), used

        return await self.read(run, question)
