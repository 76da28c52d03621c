"""A leader's work in the store: it registers the attempt, begins each flush, and writes each commit."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from ckptd_proto.names import step_of

from ...core.events import Began, Begin, Event, LookUp, NotStored, Settled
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


class _Lane:
    """Actions that are done one at a time, each tried until it works."""

    def __init__(self, attempt: "AttemptRunner", work: Callable[[], Awaitable[None]]) -> None:
        self.todo: list[StoreAction] = []
        self.backoff = Backoff(attempt.context.tasks, "committing", attempt.run)
        self.worker = Worker(attempt.context.tasks, "committing", attempt.run, work)


class Committer:
    """Tells the leader the outcome of each action. Commits have a lane of their own, so that flushes overlap."""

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
        self._preparing = _Lane(attempt, self._prepare)
        self._committing = _Lane(attempt, self._write_commits)

    @property
    def trouble(self) -> Trouble | None:
        return self._committing.backoff.trouble or self._preparing.backoff.trouble

    @property
    def busy(self) -> bool:
        return self._committing.worker.is_running

    def start(self) -> None:
        self._preparing.worker.start()

    def stop(self) -> None:
        for lane in (self._preparing, self._committing):
            lane.worker.stop()

    def submit(self, action: StoreAction) -> None:
        """Queue a commit for `_write_commits`, and any other action for `_prepare`."""
        lane = self._committing if isinstance(action, Commit) else self._preparing
        lane.todo.append(action)
        lane.worker.start()
        self._attempt.changed.fire()

    def _must_register(self) -> bool:
        # Until rank 0 comes, this node may yet turn out to be a follower.
        ranks = self._attempt.ranks
        has_rank_0 = self._attempt.started and 0 in ranks.known and bool(ranks.watchers)
        return not self.registered and (has_rank_0 or any(isinstance(action, Begin) for action in self._preparing.todo))

    def _left_in(self, lane: _Lane) -> list[StoreAction]:
        unsettled = self._leading.leader.unsettled
        lane.todo = [action for action in lane.todo if action.checkpoint in unsettled]
        return lane.todo

    async def _works(self, lane: _Lane, work: Awaitable[None]) -> bool:
        """The ranks hear of a failure, and of its end."""
        if await lane.backoff.fails(work):
            self._leading.announce()
            await lane.backoff.pause()
            return False
        self._clear_trouble(lane)
        return True

    def _clear_trouble(self, lane: _Lane) -> None:
        if lane.backoff.clear():
            self._leading.announce()

    async def _prepare(self) -> None:
        lane = self._preparing
        while True:
            todo = self._left_in(lane)
            if self._must_register():
                await self._works(lane, self._register())
            elif not todo:
                self._clear_trouble(lane)
                await self._idle()
            elif not await self._works(lane, self._do(lane, todo[0])):
                # One action that keeps failing must not starve the others.
                lane.todo = lane.todo[1:] + lane.todo[:1]

    async def _write_commits(self) -> None:
        """In the order of saving, except that a drain has time for the newest above all."""
        lane = self._committing
        while todo := self._left_in(lane):
            action = (max if self._leading.leader.is_draining else min)(todo, key=lambda action: action.checkpoint)
            await self._works(lane, self._do(lane, action))
        self._clear_trouble(lane)

    async def _idle(self) -> None:
        """Wait for work, and meanwhile look now and then whether a newer attempt has taken the run over."""
        attempt = self._attempt
        woken = await attempt.changed.until(
            lambda: self._preparing.todo or self._must_register(), attempt.context.waits.successor
        )
        if not woken and self.registered and attempt.ranks.watchers and not attempt.fenced_by:
            with contextlib.suppress(StoreError):
                await self._look_for_successor()

    async def _register(self) -> None:
        if twin := await self._in_thread(self._commits.register):
            self._twin = twin
            self._attempt.fence(twin)
        else:
            await self._look_for_successor()
        self.registered = True
        self._attempt.changed.fire()

    async def _do(self, lane: _Lane, action: StoreAction) -> None:
        outcome = await self._carry_out(action)
        lane.todo = [other for other in lane.todo if other is not action]
        durable = (
            outcome.checkpoint if isinstance(outcome, Settled) and outcome.checkpoint.status == "durable" else None
        )
        if durable:
            # First, so that the ranks hear at once that it is durable and that retention is still to come.
            self._leading.pruner.ask()
        self._leading.tell(outcome)
        if durable and durable.tags:
            with contextlib.suppress(StoreError):
                await self._in_thread(lambda: commits.drop_older_tags(self._run, durable.id, durable.tags))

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
                return await self._begin(action)
            return await self._look_up(action.checkpoint)
        except Deleted as error:
            return _failed(action.checkpoint, error.kind, str(error))

    async def _begin(self, begin: Begin) -> Event:
        id = begin.checkpoint
        if found := await self._in_thread(lambda: self._commits.found(id)):
            known = self._attempt.checkpoints.get(id)
            return await self._confirm(found, known.tags if known else ())
        return Began(id, await self._in_thread(lambda: self._commits.begin(id, begin.base, begin.layout)))

    async def _commit(self, commit: Commit) -> Event:
        return await self._confirm(await self._in_thread(lambda: self._commits.commit(commit)), commit.tags)

    async def _confirm(self, record: CommitRecord, tags: tuple[str, ...]) -> Settled:
        attempt, step = self._attempt, step_of(record.id)
        is_latest = not attempt.fenced_by and record.id >= self._leading.leader.newest_durable
        done = await self._in_thread(lambda: self._commits.confirm(record.id, is_latest=is_latest))
        if done.successor:
            attempt.fence(done.successor)
        if done.trouble:
            log.warning("step %d is durable, but %s", step, done.trouble, extra=about(attempt.run, step))
        return Settled(self._catalog.remember(attempt.run, record).model_copy(update={"tags": tags}))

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
