"""Writes and reads the records of a run's jobs: where each resumed from, and how it ended."""

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from ckptd_proto.names import attempt_of, step_of

from ..core import jobs
from ..core.jobs import JobStart
from ..core.lineage import are_one_job
from ..core.models import PastJob
from ..core.records import Ending, JobEndRecord, JobStartRecord
from ..stores.parallel import each
from .catalog import Catalog
from .run import StoredRun

if TYPE_CHECKING:
    from .history import History


def write_end(run: StoredRun, job: str, ending: Ending, record: JobEndRecord) -> None:
    key = run.job_key(jobs.end_name(job, ending))
    # The first rank to crash has the cause. The others only lose touch with it.
    if ending != "crashed" or not run.exists(key):
        run.write(key, record)


def outdated(catalog: Catalog, name: str) -> list[str]:
    """The keys of all but the newest jobs. The last that went back from a crash loop stays, so that none does again."""
    run = catalog.run(name)
    starts = jobs.starts(keys := run.jobs())
    older, kept = starts[: -jobs.KEPT], starts[-jobs.KEPT :]
    records = each(lambda start: catalog.of_job(name, JobStartRecord, start), older)
    kept += [start for start, record in zip(older, records, strict=True) if record and record.instead_of][-1:]
    return [run.job_key(key) for key in jobs.outdated(keys, kept)]


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, 2.5e11), timezone.utc)


def _is_outlived(history: "History", start: JobStart, newest: JobStart) -> bool:
    """Whether another job has come since, and this one has saved nothing after that. A sidecar may die with its job."""
    if start == newest:
        return False
    latest = next(history.line(history.complete), None)
    is_its_own = latest is not None and are_one_job(attempt_of(latest), start.id)
    saved_at = history.as_saved(latest).saved_at if latest and is_its_own else None
    return saved_at is None or saved_at < _moment(newest.milliseconds / 1000)


def describe(history: "History", starts: Sequence[JobStart]) -> list[PastJob]:
    keys, catalog = history.listing.jobs, history.catalog
    newest = jobs.starts(keys)[-1:]

    def one(start: JobStart) -> PastJob:
        ending, began, ended = jobs.ending_of(start.id, keys), None, None
        with history.skipping_uncached():
            began = catalog.of_job(history.name, JobStartRecord, start)
            ended = catalog.of_job(history.name, JobEndRecord, jobs.end_name(start.id, ending)) if ending else None
        return PastJob(
            id=start.id,
            resumed_from=start.parent,
            resumed_step=step_of(start.parent) if start.parent else None,
            started_at=_moment(start.milliseconds / 1000),
            ending=ending or ("vanished" if _is_outlived(history, start, newest[0]) else None),
            **(began.model_dump(include={"host", "world_size", "instead_of"}) if began else {}),
            ended_at=_moment(ended.time) if ended else None,
            error=ended.error if ended and ending == "crashed" else None,
            rank=ended.rank if ended and ending == "crashed" else None,
            last_step=ended.step if ended else None,
        )

    return each(one, starts)


def newest(history: "History", count: int) -> list[PastJob]:
    """Oldest first."""
    return describe(history, jobs.starts(history.listing.jobs)[-count:])


def failed_resumes(history: "History", id: str, but: str = "") -> list[JobStart]:
    """The jobs other than `but` that have resumed from this checkpoint's step, and failed before saving a later one."""
    found = jobs.failed_resumes(
        history.listing.jobs,
        step_of(id),
        history.complete | history.listing.deleted.named,
        lambda parent: any(history.line([parent])),
    )
    return [start for start in found if start.id != but]


def outcome(job: PastJob) -> str:
    """How it ended, in words."""
    if job.error:
        return f"crashed{f' on rank {job.rank}' * (job.world_size > 1)} with {job.error}"
    return job.ending or "running, or not seen to end"
