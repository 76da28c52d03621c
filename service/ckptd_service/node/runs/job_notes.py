"""Notes in the store when jobs start and how they end. No trainer waits long for that, or fails because of it."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from ckptd_proto import processes

from ...core.jobs import JobStart
from ...core.records import Ending, JobEndRecord, JobStartRecord
from ...errors import ServiceError, StoreError
from ...logs import about
from ...repository import jobs
from ..node import Node

log = logging.getLogger(__name__)


@dataclass
class _Running:
    start: JobStart
    record: JobStartRecord
    # Rank 0's.
    process: str
    # When that was last connected. A job that has loaded through DCP is not until it saves.
    seen_at: float | None = None
    is_written: bool = False
    # When to try the write again, if it has failed and may yet work.
    retry_at: float | None = None


class JobNotes:
    """Watches the jobs whose rank 0 is here, as one that is killed can't say so. Only the event loop may touch it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._waits = node.settings.waits
        self._running: dict[tuple[str, str], _Running] = {}
        # With the time at which each began.
        self._writes: dict[asyncio.Task[None], float] = {}
        self._crashed = "", ""

    @property
    def busy(self) -> bool:
        """A store that hangs does not keep the sidecar for long."""
        return any(time.monotonic() - began < self._waits.hold for began in self._writes.values())

    async def written(self) -> None:
        """Give the writes that are under way a moment to land."""
        if self.busy:
            await asyncio.wait(self._writes, timeout=self._waits.registration)

    def _write(self, run: str, work: Callable[[], None]) -> None:
        async def write() -> None:
            try:
                await self._node.pools.records.run(work)
            except ServiceError as error:
                log.info("a job's start or end was not recorded: %s", error, extra=about(run))

        task = self._node.context.tasks.detach("recording a job", run, write())
        self._writes[task] = time.monotonic()
        task.add_done_callback(self._writes.pop)

    def _write_start(self, run: str, job: _Running) -> None:
        stored = self._node.catalog.run(run)
        try:
            stored.write(stored.job_key(job.start), job.record)
            job.is_written = True
        except StoreError as error:
            job.retry_at = None if error.cause == "refused" else time.monotonic() + self._waits.probe
            raise
        # Here and not in retention, as a job that keeps crashing never gets that far.
        with contextlib.suppress(StoreError):
            stored.store.delete(jobs.outdated(self._node.catalog, run))

    def started(self, run: str, start: JobStart, record: JobStartRecord, process: str) -> None:
        if (run, start.id) not in self._running:
            job = self._running[run, start.id] = _Running(start, record, process)
            self._write(run, functools.partial(self._write_start, run, job))

    def ended(self, run: str, id: str, ending: Ending, record: JobEndRecord) -> None:
        job = self._running.pop((run, id), None)
        if ending == "crashed":
            # The node's other ranks are about to follow.
            if self._crashed == (run, id):
                return
            self._crashed = run, id

        def write() -> None:
            if job and not job.is_written:
                self._write_start(run, job)
            jobs.write_end(self._node.catalog.run(run), id, ending, record)

        self._write(run, write)

    def tick(self) -> None:
        now = time.monotonic()
        for (run, id), job in list(self._running.items()):
            if job.retry_at is not None and now >= job.retry_at:
                job.retry_at = None
                self._write(run, functools.partial(self._write_start, run, job))
            firsts = (a.ranks.known[0] for a in self._node.of_run(run) if 0 in a.ranks.connected)
            silence = 0.0 if job.seen_at is None else now - job.seen_at
            if any(rank.process == job.process for rank in firsts):
                job.seen_at = now
            elif processes.has_ended(job.process) or silence > self._waits.deserted:
                # If it was only suspended, the end that it reports later overrides this one.
                self.ended(run, id, "vanished", JobEndRecord(time=time.time() - silence))
