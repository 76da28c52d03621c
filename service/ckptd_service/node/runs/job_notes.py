"""Tells the ledger what the jobs do, and gets what it owes into the buffer and the store."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Iterator

from ckptd_common import processes

from ...buffer.kept import KeptRecords
from ...core.job_ledger import JobAccount, JobLedger
from ...core.job_records import Ending, JobEndRecord
from ...errors import StoreError
from ...logs import about
from ...repository import jobs
from ..node import Node
from ..runtime.signal import Signal
from ..runtime.tasks import RestartingTask

log = logging.getLogger(__name__)


class JobNotes:
    """Owns the `JobLedger`. No trainer waits long for it, or fails because of it. Only the event loop may touch it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._waits = node.settings.waits
        self._in_buffer = KeptRecords(node.buffer.memory.folder, ".job", JobAccount, lambda job: job.key)
        self.ledger = JobLedger(self._own_in_buffer(), time.time(), self._waits.heartbeat)
        # By run: the task that writes to the store, and why its last try failed.
        self._writers: dict[str, RestartingTask] = {}
        self._errors: dict[str, StoreError] = {}
        self._tried = Signal()

    @property
    def warnings(self) -> list[str]:
        return [f"a job's state in run {run!r} is not stored yet: {error}" for run, error in self._errors.items()]

    @property
    def busy(self) -> bool:
        """Whether to stay for a job's end. After that, it waits in the buffer for the next sidecar."""
        return any(
            time.time() - max(job.end.time, self.ledger.began)
            < (self._node.settings.drain_timeout if job.has_left_traces else self._waits.hold)
            for job in self.ledger.owed
            if job.end
        )

    @contextlib.contextmanager
    def attending(self, job: JobAccount) -> Iterator[None]:
        """The rank counts as connected within the block."""
        self.ledger.connect(job, time.time())
        try:
            self._pass_on()
            yield
        finally:
            self.ledger.disconnect(job)

    async def end(self, job: JobAccount, ending: Ending, record: JobEndRecord) -> None:
        self.ledger.end(job, ending, record)
        await self.written(job.run)

    def _is_gone(self, process: str, absence: float) -> bool:
        if processes.is_visible(process):
            # It may be suspended for any time, and its forked children may keep its call open after it has died.
            return processes.has_ended(process)
        # After a drain no sidecar may come to decide. If the job does return, that takes the verdict back.
        return absence > (0 if self._node.draining else self._waits.hang_up)

    def tick(self) -> None:
        self.ledger.tick(time.time(), self._is_gone)
        self._pass_on()

    async def written(self, run: str) -> None:
        """Give what is owed for the run a moment to land."""
        self.tick()
        await self._tried.until(lambda: run in self._errors or not self._owed(run), self._waits.registration)

    def _owed(self, run: str) -> JobAccount | None:
        return next((job for job in self.ledger.owed if job.run == run), None)

    def _pass_on(self) -> None:
        self._update_buffer()
        self._writers = {run: writer for run, writer in self._writers.items() if writer.is_running}
        for run in {job.run for job in self.ledger.owed} - self._writers.keys():
            work = functools.partial(self._write, run)
            self._writers[run] = RestartingTask(self._node.tasks, "recording a job", run, work)
            self._writers[run].start()

    def _own_in_buffer(self) -> list[JobAccount]:
        """The others wait for a sidecar of their store."""
        return [job for job in self._in_buffer.written.values() if job.store == self._node.settings.store]

    def _update_buffer(self) -> None:
        wanted = {job.key: job for job in self.ledger.to_keep}
        for key in {*wanted, *(job.key for job in self._own_in_buffer())}:
            self._in_buffer.keep(key, wanted.get(key))

    async def _write(self, run: str) -> None:
        while job := self._owed(run):
            try:
                await self._node.pools.records.run(functools.partial(jobs.write, self._node.catalog, job))
                self.ledger.note_stored(job, time.time())
                self._errors.pop(run, None)
            except StoreError as error:
                if run not in self._errors:
                    log.info("a job's state will be written once the store takes it: %s", error, extra=about(run))
                if error.cause == "refused":
                    self.ledger.note_refusal(run)
                self._errors[run] = error
            self._update_buffer()
            self._tried.fire()
            if run in self._errors and self._owed(run):
                await asyncio.sleep(self._waits.longest_retry)
        self._errors.pop(run, None)
