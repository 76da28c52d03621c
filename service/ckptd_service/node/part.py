"""Who leads an attempt on this node: this sidecar, or another that it follows."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from ..buffer import teams
from ..core.messages import Report
from ..core.records import AttemptRecord, Contact, Member, TeamRecord
from ..errors import BufferFull, Fenced
from ..logs import about
from . import link
from .attempt import Attempt
from .coordinator import Coordinator
from .flusher import Flusher
from .means import Means
from .peers import Appointment
from .replicator import Replicator

log = logging.getLogger(__name__)


class Part(Attempt):
    """An attempt with the tasks that work on it. A node leads until it is told to follow."""

    def __init__(self, run: str, record: AttemptRecord, means: Means, team: TeamRecord | None = None) -> None:
        super().__init__(run, record, means)
        self.team = team
        self.coordinator: Coordinator | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._team_is_saved = team is not None
        if team is None or team.leader is None:
            self.coordinator = Coordinator(self, means, adopted=team is not None and team.term != record.id)
            if team:
                self.coordinator.lead(team.members)

    def start(self) -> None:
        self.started = True
        self._tasks = [asyncio.create_task(Flusher(self, self._means).run())]
        if self.record.replicas:
            self._tasks.append(asyncio.create_task(Replicator(self, self._means).run()))
        if self.coordinator:
            self.coordinator.start()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self.coordinator:
            self.coordinator.stop()
        self.forget_team()

    @property
    def contacts(self) -> list[Contact]:
        if self.team is None:
            return []
        return [
            *filter(None, [self.team.leader]),
            *(member.contact for member in self.team.members),
            *self.announcement.replicate_to,
        ]

    def _set_team(self, own: Contact, leader: Contact | None, members: Sequence[Member], term: str) -> None:
        team = TeamRecord(run=self.run, attempt=self.record, own=own, leader=leader, members=tuple(members), term=term)
        if team != self.team or not self._team_is_saved:
            try:
                teams.write(self._means.buffer.folder, team)
            except OSError as error:
                raise BufferFull(f"can't write to {self._means.buffer.folder}: {error.strerror}.") from None
        self.team, self._team_is_saved = team, True

    def keep_team(self) -> None:
        """Its work has gone on after all."""
        if self.team and not self._team_is_saved:
            with contextlib.suppress(BufferFull):
                self._set_team(self.team.own, self.team.leader, self.team.members, self.team.term)

    def forget_team(self) -> None:
        """Its work is done, so a restarted sidecar need not look for the others."""
        if self.team and self._team_is_saved:
            teams.remove(self._means.buffer.folder, self.team)
            self._team_is_saved = False

    def lead(self, members: Sequence[Member]) -> None:
        """On rank 0's word."""
        if self.coordinator is None or (self.team and self.team.term != self.record.id):
            return
        if len(members) > 1:
            self._set_team(self._means.peers.own, None, members, self.record.id)
        self.coordinator.lead(tuple(members))

    def _yields_to(self, term: str) -> bool:
        """A job that is running keeps its leader."""
        if self.team is None or self.upstream is None or term == self.team.term:
            return True
        return term > self.team.term and (not self.watchers or self.fenced_by is not None)

    def adopt(self, term: str, holders: Sequence[Contact], stored: Report) -> None:
        """Finish the flushes of an attempt whose job is gone. `stored` has the shards that only the store has."""
        if not self._yields_to(term):
            return
        if self.coordinator:
            self.coordinator.stop()
        own = self._means.peers.own
        members = [
            Member(contact=contact, ranks=()) for contact in {own.node: own, **{c.node: c for c in holders}}.values()
        ]
        replaced = self.upstream if self.coordinator is None else None
        self._set_team(own, None, members, term)
        self.coordinator = Coordinator(self, self._means, adopted=True)
        if replaced:
            replaced()
        self.coordinator.lead(tuple(members))
        self.coordinator.tell(stored)
        self.report()
        log.info("finishing the flushes of attempt %s", self.record.id, extra=about(self.run))

    def follow(self, appointment: Appointment, announcements: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        if not self._yields_to(appointment.term):
            raise Fenced(f"attempt {self.record.id} of run {self.run!r} has another leader.")
        if self.team is None:
            self.repeat_failures()
        self._set_team(appointment.follower, appointment.leader, (), appointment.term)
        if self.coordinator:
            self.coordinator.stop()
            self.coordinator = self.upstream = None
        return link.follow(self, announcements)
