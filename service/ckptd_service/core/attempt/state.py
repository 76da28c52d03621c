"""What a node knows of one attempt, and the questions that it can answer."""

from datetime import datetime, timezone
from typing import Literal

from ckptd_common.names import is_rollback, step_of

from ...errors import Fenced
from ..lineage import are_twins
from ..messages import Announcement, Report, Trouble
from ..models import Checkpoint, RankStatus, Stage
from ..records import AttemptRecord, Contact, TeamRecord
from .checkpoints import KnownCheckpoints
from .leading import Leading
from .ranks import LocalRanks
from .shards import HeldShards

# The kinds of work that call the store, and are tried again until they succeed.
Activity = Literal["flush", "through", "prepare", "commit"]


class AttemptState:
    """Anyone on the event loop may read it and its parts. Only the events of `AttemptMachine` change them."""

    def __init__(self, run: str, record: AttemptRecord, own: Contact, now: float) -> None:
        self.run = run
        self.record = record
        self.node, self.host = own.node, own.host
        self.ranks = LocalRanks(record.world_size, now)
        self.shards = HeldShards()
        self.checkpoints = KnownCheckpoints()
        # The attempt's nodes, if there is more than this one.
        self.team: TeamRecord | None = None
        # Its role. With neither of these it is a member, whose leader is another node's sidecar.
        self.leading: Leading | None = None
        self.is_leaderless = False
        # The leader's last word.
        self.announcement = Announcement()
        # Until its first save it leaves no trace, and fences nobody.
        self.started = False
        self.draining = False
        self.fenced_by: str | None = None
        # Whether to upload shards that no leader is going to ask for.
        self.uploads_unasked = False
        self.troubles: dict[Activity, Trouble | None] = {}

    @property
    def trouble(self) -> Trouble | None:
        return self.own_trouble or self.announcement.trouble

    @property
    def own_trouble(self) -> Trouble | None:
        return self._upload_trouble or self.troubles.get("commit") or self.troubles.get("prepare")

    @property
    def _upload_trouble(self) -> Trouble | None:
        return self.troubles.get("flush") or self.troubles.get("through")

    @property
    def silent_nodes(self) -> str:
        """A sentence that names the nodes that hold the attempt up by not answering, if any do."""
        if self.is_leaderless and self.team and (leader := self.team.leader):
            return f"the leading sidecar, on {leader.host} ({leader.address}), is not in touch."
        return self.announcement.notice

    @property
    def seats(self) -> int:
        """Among how many ranks its part of the buffer is divided. Replicas count as ranks."""
        ranks = max(self.ranks.expected, len(self.ranks.known))
        return self.announcement.seats or min(self.record.world_size, ranks * (1 + self.record.replicas))

    @property
    def own_seats(self) -> int:
        """Those of them that are not for replicas."""
        return min(self.seats, max(self.ranks.expected, len(self.ranks.known)))

    @property
    def contacts(self) -> list[Contact]:
        if (team := self.team) is None:
            return []
        return [*filter(None, [team.leader]), *(m.contact for m in team.members), *self.announcement.replicate_to]

    @property
    def owed(self) -> list[Checkpoint]:
        """The checkpoints that this node has yet to do its part for."""
        # With other nodes about, a shard that looks useless here may be the one that a checkpoint lacks.
        held = {id for (id, _), summary in self.shards.summaries.items() if self.team and not summary.upload}
        return [c for c in self.checkpoints.unsettled if c.id in held or not self.is_stuck(c.id)]

    @property
    def is_live(self) -> bool:
        """Whether it has ranks connected, or checkpoints still to flush."""
        return bool(self.ranks.watchers or self.owed)

    @property
    def has_work(self) -> bool:
        return bool(self.owed or self.shards.through or (self.leading and self.leading.busy))

    @property
    def is_finished(self) -> bool:
        """Whether it has no ranks, needs no slot, and has nothing left to do."""
        return not (self.ranks.watchers or any(self.needs_slot(*at) for at in self.shards.summaries) or self.has_work)

    def has_failed(self, id: str) -> bool:
        """Whether a checkpoint is known to be lost, even if the leader has yet to say so."""
        return id in self.shards.failures or (id in self.checkpoints and self.checkpoints[id].problem is not None)

    def is_stuck(self, id: str) -> bool:
        """Whether no leader will flush a checkpoint, as things stand."""
        is_being_checked = self.leading is not None and self.leading.leader.is_checking(id)
        return self.is_leaderless or not (self.checkpoints.is_complete(id) or is_being_checked)

    def needs_slot(self, id: str, rank: int) -> bool:
        summary = self.shards.summaries.get((id, rank))
        return summary is not None and not (summary.upload and self.uploads_unasked and self.is_stuck(id))

    def yields_to(self, other: str) -> bool:
        """Whether that attempt or rollback, which has begun on this node, fences this one."""
        # Of two jobs that began from one place, only the store can tell which came first.
        return self.record.id < other and (self.started or is_rollback(other)) and not are_twins(self.record.id, other)

    @property
    def refusal(self) -> str:
        """Why it may save no more, if it is fenced."""
        if not self.fenced_by:
            return ""
        cause = "been rolled back" if is_rollback(self.fenced_by) else "gone on in a newer attempt"
        if are_twins(self.fenced_by, self.record.id):
            cause = "been taken by another job that began from the same place"
        return (
            f"run {self.run!r} has {cause} ({self.fenced_by}), so this one may save no "
            "more. Stop this job, call restore() to join the run again, or save under another run name."
        )

    def check_not_fenced(self) -> None:
        if self.fenced_by:
            raise Fenced(self.refusal)

    def report(self) -> Report:
        """What this node has to tell its leader."""
        return Report(
            node=self.node,
            shards=tuple(self.shards.summaries.values()),
            piece_lists=dict(self.shards.piece_lists),
            failures=dict(self.shards.failures),
            lost=frozenset(self.shards.lost),
            through=frozenset(self.shards.through),
            wanted=frozenset(self.shards.wanted),
            reached=dict(self.ranks.reached),
            draining=self.draining,
            hurry=self.ranks.need_flushes,
            trouble=self.own_trouble,
            ranks=() if self.leading else self._own_ranks(),
        )

    def view(self, node: str) -> Announcement:
        """What a leader has to tell that node."""
        return self.leading.view(node, self.fenced_by) if self.leading else Announcement()

    def rank_statuses(self) -> tuple[RankStatus, ...]:
        """Every rank of the job, as far as this node knows of it. A leader hears from all nodes."""
        others = self.leading.members.rank_statuses() if self.leading else ()
        known = {status.rank: status for status in (*others, *self._own_ranks())}
        return tuple(known.get(rank) or RankStatus(rank=rank) for rank in range(self.record.world_size))

    def _own_ranks(self) -> tuple[RankStatus, ...]:
        connected, trouble = self.ranks.connected, self._upload_trouble
        return tuple(
            RankStatus(
                rank=number,
                host=self.host,
                connected=number in connected,
                stage=self._stage(rank.checkpoint, number) if rank.checkpoint else "idle",
                step=step_of(rank.checkpoint) if rank.checkpoint else None,
                nbytes=rank.nbytes,
                last_activity=datetime.fromtimestamp(rank.last_call.at, timezone.utc),
                last_error=trouble.message if trouble else rank.error,
            )
            for number, rank in self.ranks.known.items()
        )

    def _stage(self, id: str, rank: int) -> Stage:
        if self.checkpoints.is_settled(id):
            return "failed" if self.checkpoints[id].problem else "durable"
        if summary := self.shards.summaries.get((id, rank)):
            return "uploaded" if summary.upload else "sealed"
        return "copying"
