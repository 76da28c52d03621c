"""Carries out the actions of an attempt's state machine, and runs its tasks."""

import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator

from ckptd_common import processes, text

from ... import counters
from ...buffer.tiers import Needs, Room, Ways
from ...core.attempt import stuck
from ...core.attempt.actions import Announce, AttemptAction, KeepTeam, Learned, ReleaseSlot
from ...core.attempt.machine import AttemptMachine
from ...core.messages import Holding
from ...core.models import Checkpoint
from ...core.records import AttemptRecord, TeamRecord
from ...logs import about
from ...repository import compact
from ..context import NodeContext
from ..peers.protocol import Appointment
from ..runtime.signal import Signal
from .chores import Scope
from .flusher import Flusher
from .leader_tasks import LeaderTasks
from .links import LinkToLeader
from .pruner import Pruner
from .replicator import Replicator

log = logging.getLogger(__name__)


class AttemptRunner(AttemptMachine):
    """An attempt's machine, joined to the node. It owns the tasks, and sets none of the machine's state.

    Only the event loop may touch it. To change the attempt, call an event. For news of it, wait on `changed`.
    """

    def __init__(self, run: str, record: AttemptRecord, context: NodeContext, team: TeamRecord | None = None) -> None:
        """`team` is what an earlier sidecar in this place knew of the attempt's other nodes."""
        is_old = int(record.id[:6]) >= compact.ATTEMPTS
        super().__init__(run, record, context.peers.own, context.waits, time.monotonic, self._carry_out, is_old=is_old)
        self.changed = Signal()
        # `Reservations` keeps it up to date.
        self.needs = Needs()
        self.first_seen = time.time()
        self._context = context
        self._scope = Scope(self, context, self.changed)
        self._flusher, self._replicator = Flusher(self._scope), Replicator(self._scope)
        self._role: LeaderTasks | LinkToLeader | None = None
        # For each open Watch call, the changed checkpoints that it has yet to send.
        self._unsent: dict[object, dict[str, Checkpoint]] = {}
        if team:
            self.rejoin(team)

    @property
    def pruner(self) -> Pruner | None:
        """Only a leader has one."""
        return leader.pruner if (leader := self._leader_tasks()) else None

    @property
    def awaits_ranks(self) -> bool:
        """Whether it has part of a checkpoint whose job may only be suspended."""
        return not all(map(processes.has_ended, stuck.awaited_processes(self, time.monotonic())))

    def ways(self, room: Room, *, for_replica: bool = False) -> Ways:
        """They change as the sizes of the node's shards become known."""
        return self.needs.ways(self.own_seats, self.seats, room, for_replica=for_replica)

    def holding(self) -> Holding:
        """The shards that a restore could get from this node or, once they are uploaded, from the store."""
        slots = {id: self._context.buffer.holding(self.run, id) for id in self.shards.ids}
        shards = tuple(s for (id, rank), s in self.shards.summaries.items() if s.upload or rank in slots[id])
        return Holding(self.record, shards, dict(self.shards.piece_lists))

    async def await_checks(self) -> None:
        """Wait until no checkpoint that has all its shards is still being checked for gaps."""
        await self.changed.until(lambda: not (self.leading and self.leading.leader.merge))

    @contextlib.contextmanager
    def watching(self, rank: int, sealed: Iterable[str], persisting: Iterable[str]) -> Iterator[dict[str, Checkpoint]]:
        """Have a rank connected. Gives the known checkpoints, and adds each that changes. The caller takes them out."""
        unsent = self._unsent[key := object()] = dict(self.checkpoints)
        try:
            self.connect(rank, sealed, persisting)
            yield unsent
        finally:
            del self._unsent[key]
            self.disconnect(rank)

    async def answer_leader(self, call: Appointment, announcements: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        """Be a member for the leader that has called, and yield reports for it, for as long as the call lasts."""
        self.accept_leader(call.term, call.member, call.leader)
        self._replace_role(link := LinkToLeader(self._scope))
        try:
            async with contextlib.aclosing(link.converse(announcements)) as reports:
                async for report in reports:
                    yield report
        finally:
            if self._role is link:
                self.lose_leader()

    def stop(self) -> None:
        self._scope.stop()
        self._replace_role(None)
        self._context.buffer.teams.keep((self.run, self.record.id), None)

    def _replace_role(self, role: LeaderTasks | LinkToLeader | None) -> None:
        if self._role:
            self._role.stop()
        self._role = role

    def _leader_tasks(self) -> LeaderTasks | None:
        """Each term as the leader has tasks of its own."""
        if self.leading is None:
            return None
        if not (isinstance(tasks := self._role, LeaderTasks) and tasks.leading is self.leading):
            self._replace_role(tasks := LeaderTasks(self._scope, self.leading))
        return tasks

    def _carry_out(self, action: AttemptAction) -> None:
        if isinstance(action, Learned):
            for unsent in self._unsent.values():
                unsent[action.checkpoint.id] = action.checkpoint
            _count_and_log(self.run, action)
        elif isinstance(action, ReleaseSlot):
            # If the files stay as they are, a restarted sidecar only has to ask the store again.
            with self._context.tasks.guarding("marking a slot as settled", self.run):
                if slot := self._context.buffer.holding(self.run, action.checkpoint).get(action.rank):
                    (slot.mark_durable if action.is_durable else slot.remove_seal)()
        elif isinstance(action, KeepTeam):
            self._context.buffer.teams.keep((self.run, self.record.id), action.team)
        elif isinstance(action, Announce) and (leader := self._leader_tasks()):
            leader.announce()
        else:
            self._wake()

    def _wake(self) -> None:
        self._replicator.add_routes()
        self._scope.wake()
        if leader := self._leader_tasks():
            leader.scope.wake()
        self.changed.fire()
        self._context.room.fire()


def _count_and_log(run: str, learned: Learned) -> None:
    checkpoint = learned.checkpoint
    step, extra = checkpoint.step, about(run, checkpoint.step)
    if learned.is_newest and checkpoint.health == "suspect":
        counters.suspect.inc()
        if not learned.was_suspect:
            log.warning("step %d is suspect: %s", step, "; ".join(checkpoint.findings), extra=extra)
    if not learned.has_just_settled:
        return
    counters.checkpoints.labels("superseded" if checkpoint.superseded else checkpoint.status).inc()
    if checkpoint.status == "durable":
        log.info("step %d is durable (%s)", step, text.size(checkpoint.nbytes), extra=extra)
        if checkpoint.saved_at:
            counters.durable_delay.observe(max(0.0, time.time() - checkpoint.saved_at.timestamp()))
    elif checkpoint.problem:
        level = logging.DEBUG if checkpoint.superseded else logging.WARNING
        log.log(level, "%s", checkpoint.problem.message, extra=extra)
