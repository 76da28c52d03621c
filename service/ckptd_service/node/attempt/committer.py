"""A leader's work in the store: it registers the attempt, begins each flush, and writes each commit."""

import contextlib
import logging
from typing import TYPE_CHECKING

from ckptd_proto.names import step_of

from ...core.leader import Began, Begin, Event, LookUp, NotStored, Settled
from ...core.messages import Commit, Trouble
from ...core.models import Checkpoint, Problem
from ...core.records import CommitRecord
from ...errors import Deleted, Fenced, StoreError
from ...logs import about
from ...repository import commits
from ..runtime.backoff import Backoff
from ..runtime.tasks import Worker

if TYPE_CHECKING:
    from .leading import Leading
    from .runner import AttemptRunner

log = logging.getLogger(__name__)

StoreAction = Begin | LookUp | Commit


def _failed(id: str, error: str, message: str) -> Settled:
    return Settled(Checkpoint(id=id, step=step_of(id), status="failed", problem=Problem(error=error, message=message)))


class Committer:
    """Does one action at a time, and tells the leader each outcome. An action that fails is tried until it works."""

    def __init__(self, attempt: "AttemptRunner", leading: "Leading") -> None:
        # Whether the store has the attempt's record.
        self.registered = leading.adopted
        self._attempt = attempt
        self._leading = leading
        self._catalog = attempt.context.catalog
        self._in_thread = attempt.context.pools.records.run
        self._run = self._catalog.run(attempt.run)
        self._commits = commits.Commits(self._run, attempt.record, adopted=leading.adopted)
        # The attempt of another job that began from the same place, and got to the store first.
        self._twin: str | None = None
        self._todo: list[StoreAction] = []
        self._backoff = Backoff(attempt.context.tasks, "committing", attempt.run)
        self._worker = Worker(attempt.context.tasks, "committing", attempt.run, self._work)

    @property
    def trouble(self) -> Trouble | None:
        return self._backoff.trouble

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()

    def submit(self, action: StoreAction) -> None:
        """Queue an action for `_work`."""
        self._todo.append(action)
        self._worker.start()
        self._attempt.changed.fire()

    def _must_register(self) -> bool:
        # Until rank 0 comes, this node may yet turn out to be a follower.
        ranks = self._attempt.ranks
        has_rank_0 = self._attempt.started and 0 in ranks.known and bool(ranks.watchers)
        return not self.registered and (has_rank_0 or any(isinstance(action, Begin) for action in self._todo))

    async def _work(self) -> None:
        while True:
            unsettled = self._leading.leader.unsettled
            self._todo = [action for action in self._todo if action.checkpoint in unsettled]
            has_work = self._must_register() or bool(self._todo)
            if has_work and await self._backoff.fails(self._do_next()):
                # One action that keeps failing must not starve the others.
                self._todo = self._todo[1:] + self._todo[:1]
                self._leading.announce()
                await self._backoff.pause()
            elif self._backoff.clear():
                self._leading.announce()
            elif not has_work:
                await self._idle()

    async def _idle(self) -> None:
        """Wait for work, and meanwhile look now and then whether a newer attempt has taken the run over."""
        attempt = self._attempt
        woken = await attempt.changed.until(
            lambda: self._todo or self._must_register(), attempt.context.waits.successor
        )
        if not woken and self.registered and attempt.ranks.watchers and not attempt.fenced_by:
            with contextlib.suppress(StoreError):
                await self._look_for_successor()

    async def _do_next(self) -> None:
        if self._must_register():
            if twin := await self._in_thread(self._commits.register):
                self._twin = twin
                self._attempt.fence(twin)
            else:
                await self._look_for_successor()
            self.registered = True
            self._attempt.changed.fire()
            return
        action = self._todo[0]
        outcome = await self._carry_out(action)
        self._todo.remove(action)
        if isinstance(outcome, Settled) and outcome.checkpoint.status == "durable":
            # First, so that the ranks hear at once that it is durable and that retention is still to come.
            self._leading.pruner.ask()
        self._leading.tell(outcome)

    async def _carry_out(self, action: StoreAction) -> Event:
        if self._twin:
            # Its first commit could take the run from the other job.
            try:
                self._attempt.check_not_fenced()
            except Fenced as error:
                return _failed(
                    action.checkpoint, error.kind, f"step {step_of(action.checkpoint)} was not saved: {error}"
                )
        try:
            if isinstance(action, Commit):
                return await self._commit(action)
            if isinstance(action, Begin):
                return await self._begin(action.checkpoint)
            return await self._look_up(action.checkpoint)
        except Deleted as error:
            return _failed(action.checkpoint, error.kind, str(error))

    async def _begin(self, id: str) -> Event:
        if found := await self._in_thread(lambda: self._commits.found(id)):
            known = self._attempt.checkpoints.get(id)
            return await self._after_commit(found, known.tags if known else ())
        return Began(id, await self._in_thread(lambda: self._commits.begin(id)))

    async def _commit(self, commit: Commit) -> Event:
        return await self._after_commit(await self._in_thread(lambda: self._commits.commit(commit)), commit.tags)

    async def _after_commit(self, record: CommitRecord, tags: tuple[str, ...]) -> Settled:
        attempt = self._attempt
        checkpoint = self._catalog.remember(attempt.run, record)
        try:
            await self._look_for_successor()
            is_latest = not attempt.fenced_by and record.id >= self._leading.leader.newest_durable
            await self._in_thread(lambda: self._commits.tidy(record.id, tags, is_latest=is_latest))
        except StoreError as error:
            log.warning("step %d is durable, but %s", checkpoint.step, error, extra=about(attempt.run, checkpoint.step))
        return Settled(checkpoint.model_copy(update={"tags": tags}))

    async def _look_up(self, id: str) -> Event:
        if commit := await self._in_thread(lambda: commits.find_commit(self._run, id)):
            return Settled(self._catalog.remember(self._attempt.run, commit))
        if await self._in_thread(lambda: self._run.is_deleted(id)):
            # An earlier leader committed it, and retention deleted it before this node heard of either.
            return _failed(id, "superseded", f"step {step_of(id)} has been deleted, as newer ones are durable.")
        return NotStored(id)

    async def _look_for_successor(self) -> None:
        if newer := await self._in_thread(lambda: commits.successor(self._run, self._attempt.record.id)):
            self._attempt.fence(newer)
