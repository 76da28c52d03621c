"""Writes and reads the records of a run's jobs. `core/job_state.py` says what they mean."""

import contextlib
import time
from collections.abc import Sequence

from ckptd_common import processes
from ckptd_common.names import attempt_of, is_rollback, step_of

from ..core import job_state, jobs
from ..core.job_ledger import JobAccount
from ..core.job_records import JobEndRecord, JobStartRecord
from ..core.job_state import Evidence, RunJobs
from ..core.jobs import JobStart
from ..core.models import PastJob, ResumePoint
from ..errors import StoreError
from ..stores.parallel import each
from .catalog import Catalog
from .history import History


def write(catalog: Catalog, job: JobAccount) -> None:
    """Bring the store's records of a job up to date. It may be repeated, and never brings a removed run back."""
    run, id = catalog.run(job.run), job.start.id
    keys = run.jobs()
    stored = next((start for start in jobs.starts(keys) if start.id == id), None)
    if not stored and (run.was_removed(id) or (job.was_stored and not run.attempts())):
        return
    # A job's last answers may come with its end.
    if not (stored and job.ending) or job.record.answers:
        run.write(run.job_key(stored or job.start), job.record)
    # Another node's crash came first if it is there already, and so has the cause.
    if job.ending and job.end and jobs.end_name(id, job.ending) not in keys:
        run.write(run.job_key(jobs.end_name(id, job.ending)), job.end)
    if not job.ending and (mistaken := jobs.end_name(id, "vanished")) in keys:
        run.store.delete([run.job_key(mistaken)])
    if settled := [one for one in jobs.requests_to(id, keys) if one in job.record.answers or job.has_left]:
        with contextlib.suppress(StoreError):
            run.store.delete([run.job_key(jobs.request_name(id, one)) for one in settled])
    if not stored and len(jobs.starts(keys)) >= jobs.KEPT:
        # Here and not only in retention, as a job that keeps crashing never gets that far.
        with contextlib.suppress(StoreError):
            run.store.delete(outdated(catalog, job.run))


def outdated(catalog: Catalog, name: str) -> list[str]:
    """The keys of all but the newest jobs.

    The trainer stays however many evaluators have come since. So does the last job that went back from a crash loop,
    so that none does again.
    """
    run = catalog.run(name)
    starts = jobs.starts(keys := run.jobs())
    kept = starts[-jobs.KEPT :]
    if older := each(lambda s: Evidence(s, catalog.of_job(name, JobStartRecord, s, afresh=True)), starts[: -jobs.KEPT]):
        newest = max((id for id in run.attempts() if not is_rollback(id)), default=None)
        kept += [job.start for job in older if newest and job.owns(newest)]
        kept += [job.start for job in older if job.record and job.record.instead_of][-1:]
    return [run.job_key(key) for key in jobs.outdated(keys, kept)]


def _read(history: History, start: JobStart) -> Evidence:
    ending, record, end = jobs.ending_of(start.id, history.listing.jobs), None, None
    may_run = not (ending or history.stale)
    with history.skipping_uncached():
        record = history.catalog.of_job(history.name, JobStartRecord, start, afresh=may_run)
        end = history.catalog.of_job(history.name, JobEndRecord, jobs.end_name(start.id, ending)) if ending else None
    # On its own host, a job that has died with its sidecar shows at once.
    has_died = may_run and record is not None and processes.has_ended(record.process)
    return Evidence(start, record, "vanished" if has_died else ending, end)


def evidence(history: History, at_least: int = 1) -> Sequence[Evidence]:
    """Of the newest jobs, back to the one that saved last. The earlier ones have no say in the run's state."""
    starts, last = jobs.starts(history.listing.jobs), max(history.complete, default=None)
    saver = max((at for at, start in enumerate(starts) if last and Evidence(start).owns(attempt_of(last))), default=0)
    return each(lambda start: _read(history, start), starts[max(0, min(saver, len(starts) - at_least)) :])


def last_saved(history: History) -> ResumePoint | None:
    return ResumePoint.of(history.as_saved(max(history.complete))) if history.complete else None


def of(history: History, at_least: int = 2 * jobs.KEPT) -> RunJobs:
    """The run's state, and `at_least` so many of its newest jobs. By default that is all of them."""
    stored, now = evidence(history, at_least), time.time()
    asked_at = 0.0 if history.stale else now
    return job_state.judge(stored, history.unflushed.jobs, last_saved(history), asked_at=asked_at, now=now)


def failed_resumes(history: History, id: str, but: str = "") -> list[JobStart]:
    """The jobs other than `but` that have resumed from this checkpoint's step, and failed before saving a later one."""
    found = jobs.failed_resumes(
        history.listing.jobs,
        step_of(id),
        history.complete | history.listing.deleted.named,
        lambda parent: any(history.line([parent])),
    )
    return [start for start in found if start.id != but]


def outcome(job: PastJob) -> str:
    """Its state in words."""
    if job.error:
        return f"crashed{f' on rank {job.rank}' * (job.world_size > 1)} with {job.error}"
    return job.state
