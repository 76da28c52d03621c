"""Decides each job's state, and so its run's, from the evidence. The page, commands, REST and metrics all ask here."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

from ckptd_common.names import attempt_of, step_of

from .job_records import Ending, JobEndRecord, JobStartRecord
from .jobs import JobStart, heaviest, in_order
from .lineage import are_one_job
from .models import JobState, PastJob, ResumePoint, RunState

IN_GOOD_ORDER = ("closed", "stopped")


@dataclass(frozen=True)
class Evidence:
    """What the store, or a sidecar that has one of its ranks, knows of a job."""

    start: JobStart
    # Either record is `None` if it can't be read.
    record: JobStartRecord | None = None
    ending: Ending | None = None
    end: JobEndRecord | None = None
    # Only from a sidecar: the job's lowest rank there, whether that is connected, and when the store took all this.
    rank: int | None = None
    is_connected: bool = False
    stored_at: float = 0.0

    @property
    def last_news(self) -> float:
        """When it was last known to run, or else when it ended."""
        return max(self.start.time, self.record.seen_at if self.record else 0, self.end.time if self.end else 0)

    @property
    def has_only_read(self) -> bool:
        """Whether it left in good order without saving, as an evaluator does."""
        return self.ending in IN_GOOD_ORDER and self.end is not None and self.end.step is None

    def owns(self, attempt: str) -> bool:
        own = self.start.id, self.record.attempt if self.record else ""
        return any(are_one_job(id, attempt) for id in own if id)


class RunJobs(NamedTuple):
    state: RunState
    # The job that `state` is about.
    current: PastJob | None
    # Oldest first.
    all: Sequence[PastJob]


def _join(stored: Evidence, seen: Evidence) -> Evidence:
    """Rank 0's sidecar knows better than the store. Any other only adds what has become of its own ranks."""
    if seen.rank != 0:
        # "Vanished" is a conclusion, which any later sign of life overturns.
        if seen.ending == "vanished" and stored.last_news > seen.last_news:
            return stored
        joined = dataclasses.replace(stored, is_connected=seen.is_connected)
    else:
        joined = dataclasses.replace(seen, start=stored.start)
        if stored.ending == "vanished" and (seen.is_connected or seen.ending):
            return joined
    ended = stored if stored.ending == heaviest([stored.ending, seen.ending]) else seen
    return dataclasses.replace(joined, ending=ended.ending, end=ended.end)


def _state(job: Evidence, *, is_replaced: bool, is_outlived: bool, asked_at: float, now: float) -> JobState:
    if job.ending:
        return job.ending
    if job.rank == 0:
        # Its own sidecar is waiting to see whether it comes back.
        return "training" if job.is_connected else "unknown"
    # It is 0 if the job's sidecar has withdrawn it, or is of a release that wrote none.
    alive_until = job.record.alive_until if job.record else 0.0
    if 0 < alive_until < asked_at:
        return "vanished" if is_outlived else "silent"
    if job.is_connected or (now < alive_until and not (is_replaced and is_outlived)):
        return "training"
    return "vanished" if is_outlived and asked_at and not alive_until else "unknown"


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, 2.5e11), timezone.utc)


def _describe(job: Evidence, state: JobState) -> PastJob:
    start, end = job.start, job.end
    return PastJob(
        id=start.id,
        resumed_from=start.parent,
        resumed_step=step_of(start.parent) if start.parent else None,
        started_at=_moment(start.time),
        **(job.record.model_dump(include={"host", "world_size", "instead_of"}) if job.record else {}),
        state=state,
        listens=bool(job.record and job.record.listens) and state in ("training", "unknown"),
        ending="vanished" if state == "vanished" else job.ending,
        ended_at=_moment(end.time) if end else None,
        error=end.error if end and state == "crashed" else None,
        rank=end.rank if end and state == "crashed" else None,
        last_step=end.step if end else None,
    )


def judge(
    stored: Iterable[Evidence], seen: Iterable[Evidence], newest: ResumePoint | None, *, asked_at: float, now: float
) -> RunJobs:
    """Join what the store said at `asked_at`, which is 0 if it did not answer, with what a sidecar has `seen`.

    `newest` is the run's last checkpoint, on the line or not. The job that saved it has replaced all earlier ones.
    """
    by_id = {job.start.id: job for job in stored}
    for job in seen:
        # Once the store has a job's end, only the store speaks of it, as the run may be removed.
        if not (job.ending and 0 < job.stored_at < asked_at):
            by_id[job.start.id] = _join(by_id[job.start.id], job) if job.start.id in by_id else job
    jobs = [by_id[start.id] for start in in_order(job.start for job in by_id.values())]
    saver = max((at for at, job in enumerate(jobs) if newest and job.owns(attempt_of(newest.id))), default=-1)
    saved_at = newest.saved_at.timestamp() if newest and newest.saved_at else 0.0
    described = []
    for at, job in enumerate(jobs):
        last_news = max(job.last_news, saved_at if at == saver else 0.0)
        is_outlived = job is not jobs[-1] and last_news < jobs[-1].start.time
        state = _state(job, is_replaced=at < saver, is_outlived=is_outlived, asked_at=asked_at, now=now)
        described.append(_describe(job, state))

    def weight(at: int) -> tuple[bool, bool, float]:
        """A run is about the job that is training, or else the last that did more than read."""
        if described[at].state != "training":
            return False, not jobs[at].has_only_read, jobs[at].last_news
        # Another has saved since this one began, so it can only read.
        is_outrun = newest and at != saver and jobs[at].start.time < saved_at and jobs[at].start.parent != newest.id
        return not is_outrun, at == saver, at

    current = max(range(max(saver, 0), len(jobs)), key=weight, default=None)
    if current is None or (jobs[current].has_only_read and not asked_at):
        return RunJobs("idle" if asked_at else "unknown", None, described)
    return RunJobs(described[current].state, described[current], described)
