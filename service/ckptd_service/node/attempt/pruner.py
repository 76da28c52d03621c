"""Applies an attempt's retention policy after its commits, without holding up the next flush."""

import functools
import logging
import time
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from ckptd_proto import text
from ckptd_proto.names import step_of

from ...core.models import Removal
from ...errors import ServiceError
from ...logs import about
from ...repository import compact, prune
from ...repository.history import History
from ..runtime.tasks import Worker

if TYPE_CHECKING:
    from .leading import Leading
    from .runner import AttemptRunner

log = logging.getLogger(__name__)

# Passes are spaced out, so that each deletes several checkpoints of a job that saves often.
_REST_FACTOR = 4
_LONGEST_REST = 30.0
_TRIES = 3
# With this many released aliases, it is worth a listing to see which no checkpoint has any more.
_MANY_RELEASED = 512


def log_removal(done: Removal) -> None:
    steps = text.listing([step_of(id) for id in done.deleted])
    log.info("deleted step %s, which freed %s", steps, text.size(done.freed_bytes), extra=about(done.run))


class Pruner:
    def __init__(self, attempt: "AttemptRunner", leading: "Leading") -> None:
        # Why the last pass failed.
        self.error = ""
        # What it spared only for followers.
        self.followed_steps: tuple[int, ...] = ()
        self._attempt = attempt
        self._leading = leading
        self._released: dict[str, str] = {}
        self._awaiting_paths: dict[str, set[str]] = {}
        self._due = self._in_pass = self._was_asked = False
        self._awaited = self._failures = 0
        self._worker = Worker(attempt.context.tasks, "retention", attempt.run, self._work)

    @property
    def busy(self) -> bool:
        return self._due or self._in_pass

    @property
    def is_in_charge(self) -> bool:
        """Whether `ask_again` would have a pass made."""
        return self._applies_policy and bool(self._leading.leader.newest_durable)

    @property
    def _applies_policy(self) -> bool:
        return not (self._leading.adopted or self._attempt.fenced_by or self._attempt.record.retention.keeps_all)

    def stop(self) -> None:
        self._worker.stop()
        self._due = self._in_pass = False

    def ask(self) -> None:
        """Have a pass made soon, if this attempt is the one to apply a policy or to compact the run."""
        # A run that keeps everything still piles up attempts. Their numbers show when it may be time.
        is_old = int(self._attempt.record.id[:6]) >= compact.FIRST_ATTEMPTS and not self._was_asked
        if self._applies_policy or (is_old and not (self._leading.adopted or self._attempt.fenced_by)):
            self._due = self._was_asked = True
            self._worker.start()

    def ask_again(self) -> None:
        """Have another pass made, as something other than a commit has changed what the policy keeps."""
        if self._leading.leader.newest_durable:
            self.ask()
            self._leading.announce()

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
        """Return once no pass is due or under way."""
        self._awaited += 1
        self._attempt.changed.fire()
        try:
            await self._attempt.changed.until(lambda: not self.busy)
        finally:
            self._awaited -= 1

    def _is_hurried(self) -> bool:
        return self._attempt.draining or self._attempt.ranks.need_flushes or self._awaited > 0

    async def _work(self) -> None:
        while self._due:
            self._due, self._in_pass, began = False, True, time.monotonic()
            await self._prune()
            self._in_pass = False
            self._leading.announce()
            rest = min(_LONGEST_REST, _REST_FACTOR * (time.monotonic() - began))
            await self._attempt.changed.until(self._is_hurried, rest)

    async def _prune(self) -> None:
        attempt, leader, context = self._attempt, self._leading.leader, self._attempt.context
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
            self.error = f"retention was not applied: {error}"
            if isinstance(error, ServiceError):
                log.error("%s", self.error, extra=about(attempt.run))
            else:
                context.tasks.note_failure("retention", attempt.run, error)
                # The store's own errors have been tried again already, and no further commit may come.
                self._failures += 1
                self._due |= self._failures < _TRIES
            return
        self.error, self._failures = "", 0
        self.followed_steps = tuple(step_of(id) for id, reason in done.spared.items() if reason == prune.FOLLOWED)
        if done.deleted:
            log_removal(done)

    async def _forget_released(self, before: str) -> None:
        """Forget the aliases that were released before that id, unless a durable checkpoint still has them."""
        catalog, run = self._attempt.context.catalog, self._attempt.run
        stored = await self._attempt.context.pools.records.run(lambda: History.stored(catalog, run).checkpoints())
        in_use = {alias for checkpoint in stored for alias in checkpoint.all_aliases}
        self._released = {alias: id for alias, id in self._released.items() if id >= before or alias in in_use}
