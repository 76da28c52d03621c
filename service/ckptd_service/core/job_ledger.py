"""What a sidecar has seen of its jobs, and what it owes the store for them. It does no I/O, and reads no clock."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from .job_records import Ending, JobEndRecord, JobStartRecord
from .job_state import IN_GOOD_ORDER, Evidence
from .jobs import JobStart, heaviest
from .records import Count, Record, RunName

# A sign of life holds for so many heartbeats.
_BEATS = 3
_REMEMBERED_SECONDS = 3600.0


class JobAccount(Record):
    """A job as one of its ranks tells it. It lies in the buffer until the store has the job's end."""

    kind: Literal["job"] = "job"
    store: str
    run: RunName
    rank: Count
    start: JobStart
    record: JobStartRecord
    # It has neither resumed nor saved, so only a failure is worth recording.
    is_tentative: bool = False
    ending: Ending | None = None
    end: JobEndRecord | None = None
    # Whether the store has ever taken its start.
    was_stored: bool = False

    @property
    def key(self) -> tuple[str, str]:
        return self.run, self.start.id

    @property
    def progress(self) -> tuple[bool, str, str]:
        """Of two accounts of one job, the later never has less."""
        return not self.is_tentative, self.record.attempt, max(self.record.answers.values(), default="")

    @property
    def is_for_store(self) -> bool:
        """Rank 0 speaks for the job, except that any rank's crash counts."""
        is_of_note = self.ending == "vanished" or self.was_stored or not self.is_tentative
        return self.ending == "crashed" or (self.rank == 0 and is_of_note)

    @property
    def has_left(self) -> bool:
        """One that has only vanished may yet return."""
        return self.ending not in (None, "vanished")

    @property
    def has_left_traces(self) -> bool:
        """If not, it may be a reader whose credentials allow no write."""
        return self.was_stored or (self.end is not None and self.end.step is not None)


@dataclass
class _Entry:
    job: JobAccount
    # When its rank was last connected, or it ended.
    seen_at: float
    # The open calls, by rank.
    calls: Counter[int] = field(default_factory=Counter)
    # When the store took the account as it is now, or 0.
    stored_at: float = 0.0

    def change(self, **changes: object) -> None:
        if (job := self.job.model_copy(update=changes)) != self.job:
            self.job, self.stored_at = job, 0.0

    @property
    def is_connected(self) -> bool:
        return not self.job.ending and self.calls[self.job.rank] > 0

    @property
    def is_owed(self) -> bool:
        return not self.stored_at and self.job.is_for_store


class JobLedger:
    """Owns the jobs that have ranks on this node. `kept` is what the last sidecar left in the buffer."""

    def __init__(self, kept: Iterable[JobAccount], now: float, heartbeat: float) -> None:
        self.began = now
        self._heartbeat = heartbeat
        self._entries = {job.key: _Entry(job, job.record.seen_at) for job in kept}

    def _hear(self, told: JobAccount, now: float) -> _Entry:
        """The node's lowest rank speaks for the job. Calls may overtake each other, so it only moves forward."""
        entry = self._entries.setdefault(told.key, _Entry(told, now))
        job = entry.job
        is_newer = told.progress >= job.progress
        if job.ending != "crashed" and (told.rank < job.rank or (told.rank == job.rank and is_newer)):
            record = told.record.model_copy(update=job.record.model_dump(include={"seen_at", "alive_until"}))
            entry.change(rank=told.rank, start=told.start, record=record, is_tentative=told.is_tentative)
            if job.ending == "vanished" or told.rank < job.rank:
                # It was only cut off, or it was another rank that ended.
                entry.change(ending=None, end=None)
        return entry

    def connect(self, told: JobAccount, now: float) -> None:
        entry = self._hear(told, now)
        entry.calls[told.rank] += 1
        self._vouch(entry, now)

    def disconnect(self, told: JobAccount) -> None:
        self._entries[told.key].calls[told.rank] -= 1

    def end(self, told: JobAccount, ending: Ending, record: JobEndRecord) -> None:
        entry = self._hear(told, record.time)
        counts = ending == "crashed" or told.rank == entry.job.rank
        # Of two crashes, the first has the cause. The other ranks only lose touch with that one.
        if counts and heaviest([entry.job.ending, ending]) != entry.job.ending:
            entry.change(ending=ending, end=record)
            entry.seen_at = record.time

    def note_stored(self, job: JobAccount, now: float) -> None:
        if entry := self._entries.get(job.key):
            is_current = entry.job == job
            entry.change(was_stored=True)
            entry.stored_at = now if is_current else 0.0

    def note_refusal(self, run: str) -> None:
        """Give up on the mere readers, or a sidecar that may only read would owe more with each of them."""
        for job in self.owed:
            if job.run == run and job.ending in IN_GOOD_ORDER and not job.has_left_traces:
                self._entries[job.key].change(is_tentative=True)

    def _vouch(self, entry: _Entry, now: float) -> None:
        """Renew the sign of life of a job that is connected, and withdraw that of one that is not."""
        record = entry.job.record
        if entry.is_connected:
            entry.seen_at = now
            if not record.alive_until or abs(now - record.seen_at) >= self._heartbeat:
                times = {"seen_at": now, "alive_until": now + _BEATS * self._heartbeat}
                entry.change(record=record.model_copy(update=times))
        elif not entry.job.ending:
            entry.change(record=record.model_copy(update={"alive_until": 0.0}))

    def tick(self, now: float, is_gone: Callable[[str, float], bool]) -> None:
        """`is_gone` is given a rank's process, and the seconds for which this sidecar has had no call of it."""
        for entry in self._entries.values():
            absence = 0.0 if entry.is_connected else now - max(entry.seen_at, self.began)
            if not entry.job.ending and is_gone(entry.job.record.process, absence):
                entry.change(ending="vanished", end=JobEndRecord(time=entry.seen_at))
            self._vouch(entry, now)
        self._drop(lambda entry: now - max(entry.seen_at, entry.stored_at, self.began) > _REMEMBERED_SECONDS)

    def forget(self, run: str) -> None:
        """For a run that has been removed."""
        self._drop(lambda entry: entry.job.run == run)

    def _drop(self, is_old: Callable[[_Entry], bool]) -> None:
        for key, entry in list(self._entries.items()):
            if is_old(entry) and entry.job.ending and not (entry.is_owed or entry.calls.total()):
                del self._entries[key]

    @property
    def has_connections(self) -> bool:
        return any(entry.is_connected for entry in self._entries.values())

    @property
    def owed(self) -> list[JobAccount]:
        return [entry.job for entry in self._entries.values() if entry.is_owed]

    @property
    def to_keep(self) -> list[JobAccount]:
        """What the next sidecar must take over."""
        return [e.job for e in self._entries.values() if e.is_owed or (e.job.rank == 0 and not e.job.ending)]

    @property
    def runs(self) -> set[str]:
        """Those with a job that is running, has failed in the last hour, or has an end that the store lacks."""
        return {e.job.run for e in self._entries.values() if e.job.ending not in IN_GOOD_ORDER or e.is_owed}

    def evidence(self, run: str) -> list[Evidence]:
        return [
            Evidence(job.start, job.record, job.ending, job.end, job.rank, entry.is_connected, entry.stored_at)
            for entry in self._entries.values()
            if (job := entry.job).run == run and (job.is_for_store or job.ending not in IN_GOOD_ORDER)
        ]
