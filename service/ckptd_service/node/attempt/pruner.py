"""Applies an attempt's retention policy after its commits, without holding up the next flush."""

import functools
import logging
import time
from collections.abc import Collection, Mapping

from ckptd_common import text
from ckptd_common.names import step_of

from ...core.attempt.leading import Leading
from ...core.models import Removal
from ...errors import ServiceError
from ...logs import about
from ...repository import prune
from ...repository.history import History
from .chores import Chore, Scope

log = logging.getLogger(__name__)

# Passes are spaced out, so that each deletes several checkpoints of a job that saves often.
_REST_FACTOR = 4
_LONGEST_REST = 30.0
# With this many released aliases, it is worth a listing to see which no checkpoint has any more.
_MANY_RELEASED = 512


def log_removal(done: Removal) -> None:
    steps = text.listing([step_of(id) for id in done.deleted])
    log.info("deleted step %s, which freed %s", steps, text.size(done.freed_bytes), extra=about(done.run))


class Pruner:
    """Makes the passes that are due, and owns what frameworks have said of their folders.

    Only the event loop may touch it.
    """

    def __init__(self, scope: Scope, leading: Leading) -> None:
        # What the last pass spared only for followers.
        self.followed_steps: tuple[int, ...] = ()
        self._attempt, self._context, self._changed = scope.attempt, scope.context, scope.changed
        self._leading = leading
        self._released: dict[str, str] = {}
        self._awaiting_paths: dict[str, set[str]] = {}
        self._awaited = 0
        Chore(scope, "retention", lambda: leading.prune_request, self._prune_and_rest)

    @property
    def is_in_charge(self) -> bool:
        """Whether `ask_again` would have the policy applied."""
        applies_none = self._leading.adopted or self._attempt.fenced_by or self._attempt.record.retention.keeps_all
        return bool(self._leading.leader.newest_durable) and not applies_none

    def ask_again(self) -> None:
        self._attempt.prune_again()

    def release(self, aliases: Mapping[str, str]) -> None:
        """Note aliases that a framework has removed, each with the save that was its newest at the time."""
        self._released |= {alias: max(id, self._released.get(alias, "")) for alias, id in aliases.items()}
        if any(id <= self._leading.leader.newest_durable for id in aliases.values()):
            self.ask_again()

    def expect(self, id: str, paths: Collection[str]) -> None:
        """Spare a checkpoint until these paths of it are in the store. A later save may overwrite its only one."""
        self._awaiting_paths.setdefault(id, set()).update(paths)

    def note_stored(self, id: str, paths: Collection[str]) -> None:
        if id in self._awaiting_paths and not self._awaiting_paths[id].difference(paths):
            del self._awaiting_paths[id]
            self.ask_again()
        self._awaiting_paths.get(id, set()).difference_update(paths)

    async def finish(self) -> None:
        """Return once no pass is due or under way, or this node has stopped leading."""
        self._awaited += 1
        self._changed.fire()
        try:
            await self._changed.until(
                lambda: not (self._attempt.leading is self._leading and self._leading.prune_request)
            )
        finally:
            self._awaited -= 1

    def _is_hurried(self) -> bool:
        return self._attempt.draining or self._attempt.ranks.need_flushes or self._awaited > 0

    async def _prune_and_rest(self, request: int) -> None:
        began = time.monotonic()
        self._attempt.note_pass(request, await self._prune())
        await self._changed.until(self._is_hurried, min(_LONGEST_REST, _REST_FACTOR * (time.monotonic() - began)))

    async def _prune(self) -> str:
        """Returns why the pass failed, if it did."""
        attempt, leader, context = self._attempt, self._leading.leader, self._context
        rules = prune.Rules(
            attempt.record.retention,
            newest=leader.newest_durable,
            owed=leader.unsettled,
            released=dict(self._released),
            awaiting_paths=self._awaiting_paths,
        )
        try:
            done = await context.pools.records.run(functools.partial(prune.prune, context.catalog, attempt.run, rules))
            if len(self._released) > _MANY_RELEASED:
                await self._forget_released(min([leader.newest_durable, *leader.unsettled]))
        except Exception as error:
            if isinstance(error, ServiceError):
                log.error("retention was not applied: %s", error, extra=about(attempt.run))
            else:
                context.tasks.note_failure("retention", attempt.run, error)
            return f"retention was not applied: {error}"
        self.followed_steps = tuple(step_of(id) for id, reason in done.spared.items() if reason == prune.FOLLOWED)
        if done.deleted:
            log_removal(done)
        return ""

    async def _forget_released(self, before: str) -> None:
        """Forget the aliases that were released before that id, unless a durable checkpoint still has them."""
        catalog, run = self._context.catalog, self._attempt.run
        stored = await self._context.pools.records.run(lambda: History.stored(catalog, run).checkpoints())
        in_use = {alias for checkpoint in stored for alias in checkpoint.all_aliases}
        self._released = {alias: id for alias, id in self._released.items() if id >= before or alias in in_use}
