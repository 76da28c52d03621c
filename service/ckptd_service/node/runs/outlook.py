"""Where each run would resume, and what a failure would cost it. Status, metrics, REST and the page all ask here."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from ckptd_common.names import attempt_of, step_of

from ... import counters
from ...core.job_ledger import JobLedger
from ...core.job_state import IN_GOOD_ORDER, Evidence, RunJobs, judge
from ...core.messages import LEFT
from ...core.models import Checkpoint, Outlook, PastJob, ResumePoint
from ...errors import Corrupt, NewerFormat, NotFound, ServiceError
from ...repository import jobs, resuming
from ...repository.history import History
from ..attempt.runner import AttemptRunner
from ..node import Node
from .queries import Runs

_KEPT_FOR = 3600.0


@dataclass(frozen=True)
class _Local:
    """What this node has heard of a job, without the store."""

    attempt: str = ""
    resume: ResumePoint | None = None
    durable: ResumePoint | None = None


@dataclass(frozen=True)
class _Seen:
    """The last look that the store has answered. It began `at`, which is 0 if there has been none."""

    outlook: Outlook
    at: float = 0.0
    # As it was just before. What has changed here since is newer than `outlook`.
    local: _Local = _Local()
    damaged: Mapping[str, str] = dataclasses.field(default_factory=dict)
    jobs: Sequence[Evidence] = ()
    last_saved: ResumePoint | None = None


def _seconds(position: ResumePoint | None) -> float:
    return position.saved_at.timestamp() if position and position.saved_at else 0.0


def _newest(attempt: AttemptRunner, last: str, *, durable: bool) -> Checkpoint | None:
    known = attempt.checkpoints
    newest = known.newest_durable if durable else known.newest_complete
    if newest is None or newest.id <= last:
        return newest
    fitting = (c for c in known.values() if c.id <= last and (c.status == "durable" if durable else c.complete))
    return max(fitting, key=lambda c: c.id, default=None)


class Outlooks:
    """Updates what the store last said with what has happened here since. Only the event loop may touch it."""

    def __init__(self, node: Node, runs: Runs, ledger: JobLedger) -> None:
        self._node = node
        self._ledger = ledger
        self._runs = runs
        self._seen: dict[str, _Seen] = {}
        self._looking: dict[str, asyncio.Task[None]] = {}

    @property
    def runs_here(self) -> set[str]:
        """Those that have a job on this node, have lately had one fail, or have checkpoints here to flush."""
        return self._ledger.runs | {a.run for a in self._node.attempts.values() if a.ranks.watchers or a.owed}

    def _jobs(self, run: str) -> RunJobs:
        seen, saved_here = self._last_look(run), (a.checkpoints.newest_complete for a in self._node.of_run(run))
        saved = seen.last_saved, *map(ResumePoint.of, filter(None, saved_here))
        newest = max(filter(None, saved), key=lambda at: at.id, default=None)
        return judge(seen.jobs, self._ledger.evidence(run), newest, asked_at=seen.at, now=time.time())

    def job_here(self, run: str) -> AttemptRunner | None:
        """The attempt that speaks for the run: of the job that its state is about, else one that runs or has saved."""
        current = self._jobs(run).current if len(self._node.of_run(run)) > 1 else None
        own = [job for job in self._ledger.evidence(run) if current and job.start.id == current.id]

        def weight(a: AttemptRunner) -> tuple[bool, bool, bool, str]:
            return any(job.owns(a.record.id) for job in own), bool(a.ranks.watchers), a.started, a.record.id

        return max((a for a in self._node.of_run(run) if a.started or a.ranks.watchers), key=weight, default=None)

    def _began_here(self, attempt: AttemptRunner) -> bool:
        """If not, it may have saved much that only the last sidecar has heard of."""
        own = (job for job in self._ledger.evidence(attempt.run) if job.owns(attempt.record.id))
        return any(job.start.time > self._ledger.began for job in own)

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
        return ResumePoint(id=parent, step=step_of(parent)) if parent and self._began_here(attempt) else None

    def _local(self, attempt: AttemptRunner | None) -> _Local:
        if attempt is None:
            return _Local()
        return _Local(attempt.record.id, *(self._newest_here(attempt, durable=durable) for durable in (False, True)))

    def _last_look(self, run: str) -> _Seen:
        return self._seen.get(run) or _Seen(Outlook(run=run))

    def _with_news(self, seen: _Seen, attempt: AttemptRunner) -> Outlook:
        old, now = seen.outlook, self._local(attempt)
        before = seen.local if seen.local.attempt == now.attempt else _Local()
        news: dict[str, object] = {}
        if now.resume and now.resume != before.resume:
            news = {"resume": now.resume, "healthy": None} | ({"rolled_back_to": None} if attempt.started else {})
            if now.resume.health == "suspect":
                # For the earlier ones the store's word counts, as they may have been deleted.
                last = old.resume.id if old.resume else ""
                since = (ResumePoint.of(c) for c in attempt.checkpoints.values() if c.complete and c.id > last)
                sound = (at for at in (old.healthy, old.resume, *since) if at and at.health != "suspect")
                news["healthy"] = max(sound, key=lambda at: at.id, default=None)
        if now.durable and now.durable != before.durable:
            news |= {"durable": now.durable, "problem": None}
        return old.model_copy(update=news)

    def _unsaved_seconds(self, attempt: AttemptRunner, durable: ResumePoint | None, job: PastJob | None) -> float:
        """The time spent training since the durable checkpoint. The time between two jobs does not count."""
        total = 0.0
        for one, last in self._ancestry(attempt):
            began, newest = one.first_seen, _newest(one, last, durable=False)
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
        attempt, seen = attempt or self.job_here(run), self._last_look(run)
        outlook = self._with_news(seen, attempt) if attempt else seen.outlook
        resume, durable, (state, job, _) = outlook.resume, outlook.durable, self._jobs(run)
        is_known = bool(seen.at or durable or (attempt and self._began_here(attempt)))
        asked = datetime.fromtimestamp(seen.at, timezone.utc) if seen.at else None
        outlook = outlook.model_copy(update={"state": state, "job": job, "is_known": is_known, "checked_at": asked})
        if attempt is None or not (attempt.is_live and is_known) or state == "unknown":
            return outlook
        begun = [*attempt.checkpoints, *(rank.checkpoint or "" for rank in attempt.ranks.known.values())]
        reached = step_of(newest) if (newest := max(begun, default="")) else resume.step if resume else 0
        copied = [c for c in attempt.checkpoints.unsettled if c.complete and c.replicated]
        here = {
            "replicated": ResumePoint.of(copied[-1]) if copied else None,
            "unsaved_seconds": self._unsaved_seconds(attempt, durable, job),
            "unsaved_steps": max(0, reached - durable.step) if durable else None,
        }
        return outlook.model_copy(update=here)

    def here(self) -> list[Outlook]:
        """Of `runs_here`, without those that a later job has finished."""
        busy = {job.run for job in self._ledger.owed} | {a.run for a in self._node.attempts.values() if a.is_live}
        return [o for o in map(self.of, sorted(self.runs_here)) if o.state not in IN_GOOD_ORDER or o.run in busy]

    def age(self, run: str) -> float:
        """Of the last look at the run in the store."""
        return time.time() - self._last_look(run).at

    def forget_old(self) -> None:
        """Not in an outage, when the last look is all that there is."""
        if not self._runs.read_trouble:
            self._seen = {run: seen for run, seen in self._seen.items() if self.age(run) < _KEPT_FOR}

    def has_seen(self, run: str) -> bool:
        return run in self._seen

    def damaged(self, run: str) -> Mapping[str, str]:
        return self._last_look(run).damaged

    async def look(self, run: str) -> History:
        """Bring what is known of the run up to date. In an outage the result is `stale`, or it raises."""
        attempt, began = self.job_here(run), time.time()
        local = self._local(attempt)
        is_live = attempt is not None and attempt.is_live
        seals = (slot.seal for slot in self._node.buffer.slots.values() if slot.durable)
        in_memory = {seal.shard.checkpoint for seal in seals if seal and seal.run == run}
        known = attempt.checkpoints.values() if attempt and is_live else ()
        oldest = min((c.id for c in known if c.status == "durable"), default=None)

        def question(history: History) -> tuple[History, _Seen | None]:
            if not is_live:
                history.require()
            if history.stale:
                return history, None
            outlook, damaged = resuming.assess(history, in_memory)
            if (gone := local.durable) and not (history.listing.attempts or history.durable):
                problem = (
                    f"The run is no longer in {history.catalog.store.url}, though step {gone.step} was durable there. "
                    "It was removed or moved while its job was running."
                )
                outlook = outlook.model_copy(update={"problem": problem})
            elif oldest and oldest not in damaged and resuming.has_vanished(history, oldest):
                warning = (
                    f"step {step_of(oldest)} has gone from the store, and retention did not delete it. The run was "
                    "probably removed while its job was saving, and has only what was saved since."
                )
                outlook = outlook.model_copy(update={"warnings": (*outlook.warnings, warning)})
            return history, _Seen(outlook, began, local, damaged, jobs.evidence(history), jobs.last_saved(history))

        try:
            history, seen = await self._runs.look(run, question, shows_stale=True)
        except NotFound:
            self._seen.pop(run, None)
            self._ledger.forget(run)
            raise
        except (Corrupt, NewerFormat) as error:
            self._seen[run] = _Seen(Outlook(run=run, problem=str(error)), began, local)
            raise
        # Of two looks that overlap, the later one counts.
        if seen and not began < self._last_look(run).at <= time.time():
            counters.damaged_reads.inc(len(seen.damaged.keys() - self.damaged(run).keys()))
            self._seen[run] = seen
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
        if seen is None or (attempt and seen.local.attempt != attempt.record.id):
            return True
        # While a job of hundreds of nodes trains, the store should hear from its leader alone.
        is_quiet = attempt is not None and attempt.leading is None and self.of(run).state == "training"
        return not is_quiet and self.age(run) >= self._node.settings.waits.outlook

    def refresh(self, *, only_if_due: bool) -> list[asyncio.Task[None]]:
        """Begin a look at each run that has a job here. Returns the looks that are under way."""
        self.forget_old()
        for run in self.runs_here - self._looking.keys():
            if self._is_due(run) or not only_if_due:
                work = self._look_quietly(run)
                self._looking[run] = self._node.tasks.detach("looking at the store", run, work)
        return list(self._looking.values())
