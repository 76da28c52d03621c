"""Leads one attempt: it feeds the leader with events, and carries out what the leader decides."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Coroutine
from typing import Any

from ckptd_proto import text
from ckptd_proto.names import step_of

from ..core.leader import Announce, Began, Begin, Event, Leader, LookUp, NotStored, Settled, Team
from ..core.messages import Announcement, Commit, Report, Trouble
from ..core.models import Checkpoint, Problem, RankStatus
from ..core.records import CommitRecord, Contact, Member
from ..errors import Deleted, StoreError
from ..logs import about
from ..repository import commits, prune
from .attempt import Attempt
from .link import Link
from .means import Means
from .pruner import Pruner
from .retry import Retry

log = logging.getLogger(__name__)

# A rollback from elsewhere stops a job within this time, however rarely it commits.
_LOOK_FOR_SUCCESSOR_EVERY = 10.0


class Coordinator:
    """An `adopted` attempt had another leader, and its trainers are gone."""

    def __init__(self, attempt: Attempt, means: Means, *, adopted: bool = False) -> None:
        self.registered = adopted
        self.leader = Leader(attempt.record)
        self._attempt = attempt
        self._means = means
        self._adopted = adopted
        self._run = means.catalog.run(attempt.run)
        self._commits = commits.Commits(self._run, attempt.record, adopted=adopted)
        self._todo: list[Begin | LookUp | Commit] = []
        self._trouble: Trouble | None = None
        self._pruner = Pruner(attempt.run, means, self._rules, self._is_ending, self.announce)
        self._links: dict[str, Link] = {}
        self._members: dict[str, Member] = {}
        self._targets: dict[str, tuple[Contact, ...]] = {}
        self._seats: dict[str, int] = {}
        self._notice = ""
        self._epoch = 0
        self._tasks: list[asyncio.Task[None]] = []
        attempt.upstream = self._take_own_report

    def start(self) -> None:
        self._tasks = self._tasks or [asyncio.create_task(work) for work in (self._work(), self._pruner.run())]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.hang_up()

    def hang_up(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    @property
    def busy(self) -> bool:
        """Whether there is work left that no slot shows: retention, or verdicts that followers have yet to hear."""
        unheard = any(link.is_up and self.leader.verdicts_for(node) for node, link in self._links.items())
        return self._pruner.busy or unheard

    def lead(self, members: tuple[Member, ...]) -> None:
        """Keep in touch with these nodes. The list grows as the ranks check in."""
        own, record = self._means.peers.node, self._attempt.record
        self._members = {member.contact.node: member for member in members}
        for node, member in self._members.items():
            if node in self._links and self._links[node].contact != member.contact:
                self._links.pop(node).close()
            if node != own and node not in self._links:
                self._links[node] = Link(
                    self._attempt, member.contact, self._means, self.tell, self.view, self._returned
                )
        replicas = 0
        if not self._adopted and sum(len(member.ranks) for member in members) == record.world_size:
            replicas = min(record.replicas, len(members) - 1)
            ring = sorted(members, key=lambda member: member.ranks)
            for at, member in enumerate(ring):
                node, steps = member.contact.node, range(1, replicas + 1)
                self._targets[node] = tuple(ring[(at + step) % len(ring)].contact for step in steps)
                self._seats[node] = len(member.ranks) + sum(len(ring[at - step].ranks) for step in steps)
        self.tell(Team(frozenset(self._members.keys() - {own}), replicas))

    def _returned(self) -> None:
        self._epoch += 1
        self.announce()

    def _take_own_report(self) -> None:
        self.tell(self._attempt.snapshot())
        self._attempt.hear(self.view(self._means.peers.node))

    def tell(self, event: Event) -> None:
        for action in self.leader.handle(event, time.monotonic()):
            if isinstance(action, Announce):
                self.announce()
            else:
                self._todo.append(action)
                self.start()
                self._means.changed.fire()

    def announce(self) -> None:
        away = [self._members[node] for node in self.leader.away if node in self._members]
        hosts = text.listing(sorted(f"{m.contact.host} ({m.contact.address})" for m in away))
        self._notice = hosts and f"the sidecar on {hosts} does not answer."
        self._attempt.hear(self.view(self._means.peers.node))
        for link in self._links.values():
            link.wake()

    def view(self, node: str) -> Announcement:
        view = self.leader.view(node)
        return dataclasses.replace(
            view,
            replicate_to=self._targets.get(node, ()),
            epoch=self._epoch,
            seats=self._seats.get(node, 0),
            fenced_by=self._attempt.fenced_by,
            trouble=self._trouble or view.trouble,
            notice=self._notice,
            pruning=self._pruner.busy,
            prune_error=self._pruner.error,
        )

    def ranks(self) -> list[RankStatus]:
        known = {status.rank: status for link in self._links.values() for status in link.ranks}
        for node, member in self._members.items():
            if node in self._links and not self._links[node].is_up:
                for rank in member.ranks:
                    last = known.get(rank) or RankStatus(rank=rank, host=member.contact.host)
                    gone = {"connected": False, "stage": "unreachable", "last_error": self._links[node].error}
                    known[rank] = last.model_copy(update=gone)
        known |= {status.rank: status for status in self._attempt.rank_statuses()}
        return [known.get(rank) or RankStatus(rank=rank) for rank in range(self._attempt.record.world_size)]

    @property
    def _prunes(self) -> bool:
        return not (self._adopted or self._attempt.fenced_by or self._attempt.record.retention.keeps_all)

    def prune_again(self) -> None:
        """Apply retention again, as a late metric may have changed what it keeps."""
        if self._prunes and self.leader.newest_durable:
            self._pruner.ask()
            self.announce()

    def _is_ending(self) -> bool:
        own = self.leader.reports.get(self._means.peers.node, Report(""))
        return own.draining or own.hurry

    def _rules(self) -> prune.Rules:
        policy = self._attempt.record.retention
        return prune.Rules(policy, newest=self.leader.newest_durable, owed=self.leader.unsettled)

    def _set_trouble(self, trouble: Trouble | None) -> None:
        self._trouble = trouble
        self.announce()

    def _next(self) -> Coroutine[Any, Any, None] | None:
        unsettled = self.leader.unsettled
        self._todo = [action for action in self._todo if action.checkpoint in unsettled]
        if not self.registered and self._must_register():
            return self._register()
        return self._do(self._todo[0]) if self._todo else None

    def _must_register(self) -> bool:
        # Until rank 0 comes, this node may yet turn out to be a follower.
        attempt = self._attempt
        flushing = any(isinstance(action, Begin) for action in self._todo)
        return flushing or (attempt.started and attempt.has_rank(0) and bool(attempt.watchers))

    async def _work(self) -> None:
        attempt, retry = self._attempt, Retry(self._attempt.run, self._set_trouble)
        while True:
            if work := self._next():
                if not await retry.attempt(work):
                    # One call that keeps failing must not starve the others.
                    self._todo = self._todo[1:] + self._todo[:1]
                continue
            retry.clear()
            ready = await self._means.changed.until(
                lambda: self._todo or (not self.registered and self._must_register()), _LOOK_FOR_SUCCESSOR_EVERY
            )
            if not ready and self.registered and attempt.watchers and not attempt.fenced_by:
                with contextlib.suppress(StoreError):
                    await self._look_for_successor()

    async def _register(self) -> None:
        await self._means.pools.records.run(self._commits.register)
        await self._look_for_successor()
        self.registered = True
        self._means.changed.fire()

    async def _look_for_successor(self) -> None:
        attempt = self._attempt
        newer = await self._means.pools.records.run(lambda: commits.successor(self._run, attempt.record.id))
        if newer and not attempt.fenced_by:
            attempt.fenced_by = newer
            self.announce()

    async def _do(self, action: Begin | LookUp | Commit) -> None:
        id = action.checkpoint
        in_thread = self._means.pools.records.run
        event: Event
        try:
            if isinstance(action, Commit):
                record = await in_thread(lambda: self._commits.commit(action))
                event = await self._committed(record, action.tags)
            elif isinstance(action, LookUp):
                event = await self._look_up(id)
            elif found := await in_thread(lambda: self._commits.found(id)):
                event = await self._committed(found, self._tags(id))
            else:
                event = Began(id, await in_thread(lambda: self._commits.begin(id)))
        except Deleted as error:
            problem = Problem(error=error.kind, message=str(error))
            event = Settled(Checkpoint(id=id, step=step_of(id), status="failed", problem=problem))
        self._todo.remove(action)
        if isinstance(event, Settled) and event.checkpoint.status == "durable" and self._prunes:
            self._pruner.ask()
        self.tell(event)

    def _tags(self, id: str) -> tuple[str, ...]:
        return self._attempt.checkpoints[id].tags if id in self._attempt.checkpoints else ()

    async def _look_up(self, id: str) -> Event:
        in_thread = self._means.pools.records.run
        if commit := await in_thread(lambda: commits.find_commit(self._run, id)):
            return Settled(self._means.catalog.remember(self._attempt.run, commit))
        if await in_thread(lambda: self._run.is_deleted(id)):
            # Retention has been quicker than the news.
            problem = Problem(
                error="superseded", message=f"step {step_of(id)} has been deleted, as newer ones are durable."
            )
            return Settled(Checkpoint(id=id, step=step_of(id), status="failed", problem=problem))
        return NotStored(id)

    async def _committed(self, record: CommitRecord, tags: tuple[str, ...]) -> Settled:
        attempt = self._attempt
        checkpoint = self._means.catalog.remember(attempt.run, record)
        try:
            await self._look_for_successor()
            is_latest = not attempt.fenced_by and record.id >= self.leader.newest_durable
            await self._means.pools.records.run(lambda: self._commits.tidy(record.id, tags, is_latest=is_latest))
        except StoreError as error:
            log.warning("step %d is durable, but %s", checkpoint.step, error, extra=about(attempt.run, checkpoint.step))
        return Settled(checkpoint.model_copy(update={"tags": tags}))
