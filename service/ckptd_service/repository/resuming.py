"""Works out where a restore of `latest` would resume a run, without restoring it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from ckptd_proto.names import step_of

from ..core.models import PastJob, ResumePoint
from ..errors import Corrupt, NotFound
from . import choosing, jobs
from .history import History

# An evaluator may have come and gone since the trainer began.
_JOBS_WEIGHED = 3


@dataclass(frozen=True)
class Standing:
    # With the buffers as they are, and from the store alone.
    resume: ResumePoint | None = None
    durable: ResumePoint | None = None
    # Only if `resume` is suspect.
    healthy: ResumePoint | None = None
    # What is wrong with each checkpoint that the store can't give, of those after `durable`.
    damaged: Mapping[str, str] = field(default_factory=dict)
    problem: str | None = None
    warnings: tuple[str, ...] = ()
    job: PastJob | None = None


def _damage(history: History, id: str) -> str | None:
    """It reads the commit again, as a restore would. The cached one may be from before the damage."""
    try:
        history.run.commit(id)
    except (Corrupt, NotFound) as error:
        return None if history.run.is_deleted(id) else str(error)
    return None


def _positions(history: History, in_memory: Container[str], damaged: dict[str, str]) -> tuple[str | None, str | None]:
    """The ids of `resume` and `durable`. What it passes over is added to `damaged`."""
    resume = None
    for id in history.line(history.complete):
        if id in history.durable and not history.stale and (message := _damage(history, id)):
            damaged[id] = message
        if resume is None and (id not in damaged or id in in_memory):
            resume = id
        if id in history.durable and id not in damaged:
            return resume, id
    return resume, None


def has_vanished(history: History, id: str) -> bool:
    """Whether a checkpoint that was durable before the listing has gone, and not by retention or `ckptd rm RUN REF`."""
    listing = history.listing
    return not (history.stale or id in listing.commits or id in listing.deleted or history.run.is_deleted(id))


def assess(history: History, in_memory: Container[str], before: Standing) -> Standing:
    """`in_memory` has the durable checkpoints that are also in the buffer. In an outage, `before` fills the gaps."""
    recent = jobs.newest(history, _JOBS_WEIGHED)
    job = next((job for job in reversed(recent) if job.ending is None), recent[-1] if recent else None)
    job, damaged = (before.job or job, dict(before.damaged)) if history.stale else (job, {})
    try:
        if (lost := history.lost()) and lost.problem:
            damaged[lost.id] = lost.problem.message
        resume, durable = _positions(history, in_memory, damaged)
        if resume is None and not damaged and not history.stale:
            # It raises unless the run is surely new.
            history.latest()
    except (Corrupt, NotFound) as error:
        return Standing(problem=f"A restore would fail: {error}", job=job)
    problem = None
    if damaged:
        outcome = f"would give step {step_of(durable)}" if durable else "would fail"
        problem = f"Step {step_of(max(damaged))} is damaged, so a restore from the store {outcome}: "
        problem += damaged[max(damaged)]
    if resume is None:
        return Standing(damaged=damaged, problem=problem, job=job)

    def position(id: str | None) -> ResumePoint | None:
        return ResumePoint.of(history.checkpoint(id)) if id else None

    healthy, warnings = before.healthy, before.warnings
    if not history.stale:
        is_suspect = history.checkpoint(resume).health == "suspect"
        healthy = position(history.healthy(history.complete - damaged.keys())) if is_suspect else None
        warnings = tuple(choosing.loop_warnings(history, resume))
    return Standing(position(resume), position(durable), healthy, damaged, problem, warnings, job)
