"""Asks a running job to save. It goes through the store, so it works from wherever that can be reached.

The job's sidecar finds the request beside the job's records, and names the answering checkpoint in those.
"""

import contextlib
import secrets
from collections.abc import Collection

from ckptd_common import names

from ..core import jobs as job_keys
from ..core.job_records import JobStartRecord, RequestRecord
from ..core.models import Checkpoint, PastJob, SaveRequest
from ..errors import Corrupt, NewerFormat, NotFound, Timeout, Unanswered
from . import jobs
from .history import History
from .run import StoredRun

# How long a caller that waits pauses between its looks, in seconds.
PAUSE = 0.5
_IDLE_SECONDS = 20.0


def _listener(history: History) -> PastJob:
    _, current, found = jobs.of(history, 1)
    # A newer job that has yet to save is about to fence any older one.
    if job := next((job for job in reversed(found) if job.listens), None):
        return job
    if current and current.state == "training":
        why = "Its job has yet to call should_save(), which the Trainer and Lightning do for you once they train."
    else:
        why = f"The state of its last job is: {jobs.outcome(current)}." if current else "It has no job."
    raise Unanswered(f"no job of run {history.name!r} is listening, so nothing was asked. {why}")


def ask(history: History, tag: str | None) -> SaveRequest:
    request = SaveRequest(id=secrets.token_hex(8), run=history.name, job=_listener(history.require()).id, tag=tag)
    run = history.run
    run.write(run.job_key(job_keys.request_name(request.job, request.id)), RequestRecord(tag=tag))
    return request


def unread(run: StoredRun, job: str, known: Collection[str]) -> dict[str, RequestRecord]:
    """The job's requests by id, but for the `known` ones."""
    found = {}
    for id in set(job_keys.requests_to(job, run.jobs())).difference(known):
        with contextlib.suppress(NotFound, Corrupt, NewerFormat):
            found[id] = run.read(RequestRecord, run.job_key(job_keys.request_name(job, id)))
    return found


class Waiter:
    """Follows one request until its checkpoint is durable."""

    def __init__(self, request: SaveRequest) -> None:
        self._request = request
        self._answer: str | None = None
        self._idle_looks = 0

    def _read_answer(self, history: History) -> str | None:
        start = next((one for one in job_keys.starts(history.listing.jobs) if one.id == self._request.job), None)
        record = start and history.catalog.of_job(history.name, JobStartRecord, start, afresh=True)
        stored = [record] if record else []
        seen = [job.record for job in history.unflushed.jobs if job.start.id == self._request.job and job.record]
        return next((one.answers[self._request.id] for one in stored + seen if self._request.id in one.answers), None)

    def _durable(self, history: History, id: str) -> Checkpoint | None:
        """Retention may already have deleted an untagged one, which it does only for a newer."""
        if id in history.listing.deleted and not self._request.tag:
            id = next((later for later in history.line(history.durable) if later > id), id)
        return history.checkpoint(id) if id in history.durable else None

    def look(self, history: History) -> SaveRequest | None:
        """Returns the request with its checkpoint once that is durable. Raises if it never will be."""
        # The state first, as a job's answers reach the store before its end.
        job = next((job for job in jobs.of(history).all if job.id == self._request.job), None)
        self._answer = self._answer or self._read_answer(history)
        whose = f"the job of run {history.name!r}"
        if self._answer is None:
            if job and job.listens:
                return None
            what = "stopped listening" if job and job.state == "training" else f"ended ({job.state if job else 'gone'})"
            raise Unanswered(
                f"{whose} has {what} without answering. `ckptd ls {history.name}` lists what it has saved."
            )
        if found := self._durable(history, self._answer):
            return self._request.model_copy(update={"checkpoint": found})
        if self._is_lost(history, self._answer, job):
            step = names.step_of(self._answer)
            raise Unanswered(f"{whose} has saved step {step}, but that has not reached the store. See its log.")
        return None

    def _is_lost(self, history: History, id: str, job: PastJob | None) -> bool:
        """The sidecars flush what a job that has ended leaves, and that soon shows as a hold."""
        if id in history.listing.deleted or (id in history.local and history.local[id].problem):
            return True
        is_idle = not (job and job.state in ("training", "unknown")) and not any(
            names.attempt_of(hold.holder) == names.attempt_of(id) for hold in history.run.holds().flushes
        )
        self._idle_looks = self._idle_looks + 1 if is_idle else 0
        return self._idle_looks * PAUSE > _IDLE_SECONDS

    def timeout(self, seconds: float) -> Timeout:
        if self._answer:
            why = f"Its job has saved step {names.step_of(self._answer)}. See `ckptd status` on its nodes, and its log."
        else:
            why = "The request stands, and its job will answer at its next step."
        return Timeout(f"run {self._request.run!r} has no durable checkpoint for it after {seconds:g} s. {why}")
