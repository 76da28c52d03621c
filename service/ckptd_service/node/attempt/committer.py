"""A leader's writes to the store: it registers the attempt, begins each flush, and writes each commit."""

import contextlib
import logging

from ckptd_common.names import step_of

from ...core.attempt import due
from ...core.attempt.leading import Leading
from ...core.events import Began, Begin, LookUp, NotStored, Settled
from ...core.messages import Commit
from ...core.records import AttemptRecord, CommitRecord
from ...errors import Deleted, StoreError
from ...logs import about
from ...repository import commits, salvage
from .chores import Chore, Scope, StoreChore
from .upload_check import UploadCheck

log = logging.getLogger(__name__)


class Committer:
    """Answers each order with an event. Commits are a chore of their own, so that flushes overlap."""

    def __init__(self, scope: Scope, leading: Leading) -> None:
        self._scope, self._leading = scope, leading
        self._attempt = attempt = scope.attempt
        self._catalog = scope.context.catalog
        self._in_thread = scope.context.pools.records.run
        self._run = self._catalog.run(attempt.run)
        self._commits = commits.Commits(self._run, attempt.record, adopted=leading.adopted)
        self._uploads = UploadCheck(scope.context, self._run, leading.members)
        StoreChore(scope, "commit", lambda: leading.leader.next_commit, self._do)
        StoreChore(scope, "prepare", lambda: due.preparation(attempt, leading), self._do)
        self._looking = Chore(scope, "committing", lambda: due.looks_for_successor(attempt, leading), self._look_later)

    async def _do(self, order: AttemptRecord | Begin | LookUp | Commit) -> None:
        if isinstance(order, AttemptRecord):
            if not (twin := await self._in_thread(self._commits.register)):
                await self._look_for_successor()
            self._attempt.note_registration(twin)
            return
        id = order.checkpoint
        try:
            if isinstance(order, LookUp):
                self._attempt.tell_leader(await self._look_up(order))
            elif isinstance(order, Begin):
                await self._begin(order)
            elif why := await self._uploads.refusal(order):
                self._attempt.fail(id, StoreError.kind, f"step {step_of(id)} is not durable, as {why}")
            elif id in self._leading.leader.unsettled:
                await self._confirm(await self._in_thread(lambda: self._commits.commit(order)), order.tags)
        except Deleted as error:
            self._attempt.tell_leader(Settled.as_failed(id, error.kind, str(error)))

    async def _begin(self, begin: Begin) -> None:
        id = begin.checkpoint
        if found := await self._in_thread(lambda: self._commits.found(id)):
            await self._confirm(found, known.tags if (known := self._attempt.checkpoints.get(id)) else ())
        else:
            if begin.is_under_way:
                await self._in_thread(lambda: self._commits.take_over_holds(id))
            base = await self._in_thread(lambda: self._commits.begin(id, begin.base, begin.layout))
            self._attempt.tell_leader(Began(id, base))

    async def _confirm(self, record: CommitRecord, tags: tuple[str, ...]) -> None:
        attempt, step = self._attempt, step_of(record.id)
        is_latest = not attempt.fenced_by and record.id >= self._leading.leader.newest_durable
        done = await self._in_thread(lambda: self._commits.confirm(record.id, is_latest=is_latest))
        if done.successor:
            attempt.fence(done.successor)
        if done.trouble:
            log.warning("step %d is durable, but %s", step, done.trouble, extra=about(attempt.run, step))
        if tags:
            with contextlib.suppress(StoreError):
                await self._in_thread(lambda: commits.drop_older_tags(self._run, record.id, tags))
        attempt.tell_leader(Settled(self._catalog.remember(attempt.run, record).model_copy(update={"tags": tags})))

    async def _look_up(self, order: LookUp) -> Settled | NotStored:
        id = order.checkpoint
        if commit := await self._in_thread(lambda: commits.find_commit(self._run, id)):
            return Settled(self._catalog.remember(self._attempt.run, commit))
        if await self._in_thread(lambda: self._run.is_deleted(id)):
            # An earlier leader committed it, and retention deleted it before this node heard of either.
            message = f"step {step_of(id)} has been deleted, as newer ones are durable."
            return Settled.as_failed(id, "superseded", message)
        return NotStored(id, await self._in_thread(lambda: salvage.stored_shards(self._run, id, order.lost)))

    async def _look_later(self, _: bool) -> None:
        if not await self._scope.changed.until(lambda: not self._looking.due(), self._scope.context.waits.successor):
            with contextlib.suppress(StoreError):
                await self._look_for_successor()

    async def _look_for_successor(self) -> None:
        if newer := await self._in_thread(lambda: commits.successor(self._run.attempts(), self._attempt.record.id)):
            self._attempt.fence(newer)
