"""Where each run would resume, and what a failure would cost it. Status, metrics, REST and the page all ask here."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone

from ckptd_proto.names import attempt_of, step_of

from ... import counters
from ...core.lineage import are_one_job
from ...core.messages import LEFT
from ...core.models import Checkpoint, Outlook, PastJob, ResumePoint, RunState
from ...errors import Corrupt, NewerFormat, NotFound, ServiceError
from ...repository import resuming
from ...repository.history import History
from ...repository.resuming import Standing
from ..attempt.runner import AttemptRunner
from ..node import Node
from .queries import Runs

# A job elsewhere that has not ended counts as training for this long after its last save. Its node may be gone.
_SILENT_AFTER = 2 * 3600.0
_KEPT_FOR = 3600.0


@dataclass(frozen=True)
class _Local:
    """What this node has heard of a job, without the store."""

    attempt: str
    resume: ResumePoint | None
    durable: ResumePoint | None


@dataclass(frozen=True)
class _Seen:
    standing: Standing
    # As it was just before the store was listed. What has changed here since is newer than `standing`.
    local: _Local | None
    at: float


def _seconds(position: ResumePoint | None) -> float:
    return position.saved_at.timestamp() if position and position.saved_at else 0.0


def _is_suspect(position: ResumePoint | None) -> bool:
    return position is not None and position.health == "suspect"


def _newest(attempt: AttemptRunner, last: str, *, durable: bool) -> Checkpoint | None:
    known = attempt.checkpoints
    newest = known.newest_durable if durable else known.newest_complete
    if newest is None or newest.id <= last:
        return newest
    fitting = (c for c in known.values() if c.id <= last and (c.status == "durable" if durable else c.complete))
    return max(fitting, key=lambda c: c.id, default=None)


def _state(attempt: AttemptRunner | None, job: PastJob | None, resume: ResumePoint | None) -> RunState:
    is_its_own = attempt is not None and job is not None and are_one_job(job.id, attempt.record.id)
    if attempt and attempt.ranks.watchers and not attempt.fenced_by:
        # The other ranks may hang for long after one has crashed.
        return "crashed" if is_its_own and job and job.ending == "crashed" else "training"
    if job and job.ending:
        return job.ending
    if attempt and attempt.ranks.have_died and (is_its_own or job is None):
        return "vanished"
    if job is None:
        return "idle"
    return "training" if time.time() - max(job.started_at.timestamp(), _seconds(resume)) < _SILENT_AFTER else "silent"


class Outlooks:
    """Joins the last look at the store with this node's news since. Only the event loop may touch it."""

    def __init__(self, node: Node, runs: Runs) -> None:
        self._node = node
        self._runs = runs
        self._seen: dict[str, _Seen] = {}
        self._looking: dict[str, asyncio.Task[None]] = {}

    def job_here(self, run: str) -> AttemptRunner | None:
        """The attempt that speaks for the run. One that saves comes before an evaluator's."""
        attempts = [a for a in self._node.of_run(run) if a.started or a.ranks.watchers]
        return max(attempts, key=lambda a: (bool(a.ranks.watchers), a.started, a.record.id), default=None)

    def _ancestry(self, attempt: AttemptRunner) -> Iterator[tuple[AttemptRunner, str]]:
        """The attempt and its parents on this node, each with the last of its positions that counts."""
        yield attempt, LEFT
        while (parent := attempt.record.parent) and attempt_of(parent) < attempt.record.id:
            if (older := self._node.attempts.get((attempt.run, attempt_of(parent)))) is None:
                return
            yield (attempt := older), parent

    def _newest_here(self, attempt: AttemptRunner, *, durable: bool) -> ResumePoint | None:
        for one, last in self._ancestry(attempt):
            if found := _newest(one, last, durable=durable):
                return ResumePoint.of(found)
            parent = one.record.parent
        return ResumePoint(id=parent, step=step_of(parent)) if parent else None

    def _local(self, attempt: AttemptRunner) -> _Local:
        resume, durable = (self._newest_here(attempt, durable=durable) for durable in (False, True))
        return _Local(attempt.record.id, resume, durable)

    def _standing(self, run: str, attempt: AttemptRunner | None) -> Standing:
        seen = self._seen.get(run)
        if attempt is None:
            return seen.standing if seen else Standing()
        now = self._local(attempt)
        if not (seen and seen.local and seen.local.attempt == now.attempt):
            return Standing(now.resume, now.durable, self._healthy_here(attempt, now.resume))
        standing = seen.standing
        if seen.local.resume != now.resume:
            # While saves stay suspect, the way back stays the same.
            healthy = standing.healthy if _is_suspect(now.resume) else None
            healthy = healthy or self._healthy_here(attempt, now.resume)
            standing = dataclasses.replace(standing, resume=now.resume, healthy=healthy)
        if seen.local.durable != now.durable:
            standing = dataclasses.replace(standing, durable=now.durable, damaged={}, problem=None)
        return standing

    @staticmethod
    def _healthy_here(attempt: AttemptRunner, resume: ResumePoint | None) -> ResumePoint | None:
        if not _is_suspect(resume):
            return None
        sound = (c for c in attempt.checkpoints.values() if c.complete and c.health != "suspect")
        return ResumePoint.of(newest) if (newest := max(sound, key=lambda c: c.id, default=None)) else None

    def _unsaved_seconds(self, attempt: AttemptRunner, standing: Standing) -> float:
        """The time spent training since the durable checkpoint. The time between two jobs does not count."""
        total, durable, job = 0.0, standing.durable, standing.job
        for one, last in self._ancestry(attempt):
            began, newest = one.ranks.first_seen, _newest(one, last, durable=False)
            if job and job.id == one.record.id:
                # This sidecar may have been restarted since.
                began = min(began, job.started_at.timestamp())
            is_running = one is attempt and bool(one.ranks.watchers)
            end = time.time() if is_running else _seconds(ResumePoint.of(newest)) if newest else 0.0
            total += max(0.0, end - max(began, _seconds(durable)))
            if durable and attempt_of(durable.id) >= one.record.id:
                break
        return total

    def of(self, run: str, attempt: AttemptRunner | None = None) -> Outlook:
        """It does not ask the store."""
        attempt = attempt or self.job_here(run)
        standing, seen = self._standing(run, attempt), self._seen.get(run)
        resume, durable = standing.resume, standing.durable
        outlook = Outlook(
            run=run,
            state=_state(attempt, standing.job, resume),
            job=standing.job,
            resume=resume,
            healthy=standing.healthy,
            durable=durable,
            problem=standing.problem,
            warnings=standing.warnings,
            checked_at=datetime.fromtimestamp(seen.at, timezone.utc) if seen else None,
        )
        if attempt is None or not attempt.is_live:
            return outlook
        begun = [*attempt.checkpoints, *(rank.checkpoint or "" for rank in attempt.ranks.known.values())]
        reached = step_of(newest) if (newest := max(begun, default="")) else resume.step if resume else 0
        copied = [c for c in attempt.checkpoints.unsettled if c.complete and c.replicated]
        here = {
            "replicated": ResumePoint.of(copied[-1]) if copied else None,
            "unsaved_seconds": self._unsaved_seconds(attempt, standing),
            "unsaved_steps": max(0, reached - durable.step) if durable else None,
        }
        return outlook.model_copy(update=here)

    def age(self, run: str) -> float:
        """Of the last look at the run in the store."""
        return time.time() - self._seen[run].at if run in self._seen else float("inf")

    def forget_old(self) -> None:
        """Not in an outage, when the last look is all that there is."""
        if not self._runs.read_trouble:
            self._seen = {run: seen for run, seen in self._seen.items() if self.age(run) < _KEPT_FOR}

    def has_seen(self, run: str) -> bool:
        return run in self._seen

    def damaged(self, run: str) -> dict[str, str]:
        return dict(self._seen[run].standing.damaged) if run in self._seen else {}

    async def look(self, run: str, *, keep: bool = False) -> History:
        """Bring what is known of the run up to date. In an outage the result is `stale`, or it raises."""
        attempt, began = self.job_here(run), time.time()
        local = self._local(attempt) if attempt else None
        is_live = attempt is not None and attempt.is_live
        seals = (slot.seal for slot in self._node.buffer.slots.values() if slot.durable)
        in_memory = {seal.shard.checkpoint for seal in seals if seal and seal.run == run}
        before, known = self._seen.get(run), attempt.checkpoints.values() if attempt and is_live else ()
        oldest = min((c.id for c in known if c.status == "durable"), default=None)

        def question(history: History) -> tuple[History, Standing]:
            if not is_live:
                history.require()
            standing = resuming.assess(history, in_memory, before.standing if before else Standing())
            if local and (gone := local.durable) and not (history.stale or history.listing.attempts or history.durable):
                problem = (
                    f"The run is no longer in {history.catalog.store.url}, though step {gone.step} was durable there. "
                    "It was removed or moved while its job was running."
                )
                standing = dataclasses.replace(standing, problem=problem)
            elif oldest and oldest not in standing.damaged and resuming.has_vanished(history, oldest):
                warning = (
                    f"step {step_of(oldest)} has gone from the store, and retention did not delete it. The run was "
                    "probably removed while its job was saving, and has only what was saved since."
                )
                standing = dataclasses.replace(standing, warnings=(*standing.warnings, warning))
            return history, standing

        try:
            history, standing = await self._runs.look_or_recall(run, question, keep=keep)
        except NotFound:
            self._seen.pop(run, None)
            raise
        except (Corrupt, NewerFormat) as error:
            self._seen[run] = _Seen(Standing(problem=str(error)), local, began)
            raise
        if not history.stale:
            counters.damaged_reads.inc(len(standing.damaged.keys() - self.damaged(run).keys()))
            self._seen[run] = _Seen(standing, local, began)
        elif before:
            self._seen[run] = _Seen(standing, local, before.at)
        return history

    async def _look_quietly(self, run: str) -> None:
        try:
            # The status has the store's errors.
            with contextlib.suppress(ServiceError):
                await self.look(run)
        finally:
            del self._looking[run]

    def _is_due(self, run: str) -> bool:
        attempt, seen = self.job_here(run), self._seen.get(run)
        if not (attempt and seen and seen.local and seen.local.attempt == attempt.record.id):
            return True
        # With hundreds of nodes, the store should hear from the leader alone.
        return attempt.leading is not None and self.age(run) >= self._node.settings.waits.outlook

    def refresh(self, *, only_if_due: bool) -> list[asyncio.Task[None]]:
        """Begin a look at each run that has a job here. Returns the looks that are under way."""
        self.forget_old()
        for run in {a.run for a in self._node.attempts.values() if a.ranks.watchers} - self._looking.keys():
            if self._is_due(run) or not only_if_due:
                work = self._look_quietly(run)
                self._looking[run] = self._node.context.tasks.detach("looking at the store", run, work)
        return list(self._looking.values())
