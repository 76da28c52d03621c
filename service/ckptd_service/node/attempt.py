"""One attempt as this node has it: its ranks and shards, what it tells the leader, and what it has heard."""

import dataclasses
import heapq
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone

from ckptd_proto import text
from ckptd_proto.names import is_rollback, step_of

from .. import counters
from ..buffer.slot import Slot
from ..core.messages import LEFT, Announcement, Holding, Report, Summary, Trouble, Upload
from ..core.models import Checkpoint, Problem, RankStatus, Stage
from ..core.records import AttemptRecord, SealRecord, TeamRecord
from ..core.tally import Tally
from ..errors import Fenced
from ..logs import about
from ..repository.salvage import summarize
from .means import Means

log = logging.getLogger(__name__)

_SAMPLED_CHUNKS = 32
_SAMPLED_CHUNK_BYTES = 1 << 20
_SETTLED_KEPT = 256


@dataclass(eq=False)
class Watcher:
    rank: int
    unsent: dict[str, Checkpoint] = field(default_factory=dict)


@dataclass
class _Rank:
    client: str
    # Its newest save.
    checkpoint: str | None = None
    nbytes: int = 0
    active_at: float = field(default_factory=time.time)
    error: str | None = None


def _account_for(run: str, settled: Checkpoint) -> None:
    counters.checkpoints.labels("superseded" if settled.superseded else settled.status).inc()
    extra = about(run, settled.step)
    if settled.status == "durable":
        log.info("step %d is durable (%s)", settled.step, text.size(settled.nbytes), extra=extra)
        if settled.saved_at:
            counters.durable_delay.observe(max(0.0, time.time() - settled.saved_at.timestamp()))
    elif settled.problem:
        log.log(logging.DEBUG if settled.superseded else logging.WARNING, "%s", settled.problem.message, extra=extra)


class Attempt:
    def __init__(self, run: str, record: AttemptRecord, means: Means) -> None:
        self.run = run
        self.record = record
        self.announcement = Announcement()
        self.checkpoints: dict[str, Checkpoint] = {}
        self.summaries: dict[tuple[str, int], Summary] = {}
        self.lost: set[tuple[str, int]] = set()
        self.watchers: set[Watcher] = set()
        self.first_seen = time.time()
        self.last_seen = time.monotonic()
        self.newest_durable: Checkpoint | None = None
        self.fenced_by: str | None = None
        # Set if the attempt spans nodes.
        self.team: TeamRecord | None = None
        # Passes a change on to the leader. It is `None` while there is no leader to tell.
        self.upstream: Callable[[], None] | None = None
        # Until its first save it leaves no trace, and fences nobody.
        self.started = False
        self.draining = False
        # Whether to upload shards that no leader is going to ask for.
        self.on_its_own = False
        # How many of its saves have long been waiting for room.
        self.starved = 0
        self.expected_ranks = record.world_size
        self._means = means
        self._ranks: dict[int, _Rank] = {}
        self._piece_lists: dict[str, bytes] = {}
        self._failures: dict[str, Problem] = {}
        self._wanted: set[str] = set()
        self._reached: dict[int, str] = {}
        self._trouble: Trouble | None = None

    @property
    def trouble(self) -> Trouble | None:
        return self._trouble or self.announcement.trouble

    @property
    def notice(self) -> str:
        """Names the nodes that hold the attempt up by not answering."""
        if self.upstream is None and self.team and (leader := self.team.leader):
            return f"the leading sidecar, on {leader.host} ({leader.address}), is not in touch."
        return self.announcement.notice

    @property
    def seats(self) -> int:
        """Among how many ranks its part of the buffer is divided."""
        ranks = max(self.expected_ranks, len(self._ranks))
        return self.announcement.seats or min(self.record.world_size, ranks * (1 + self.record.replicas))

    @property
    def is_deserted(self) -> bool:
        """Whether its trainers here have all gone, and not all of them by closing."""
        return self.started and not self.watchers and any(self._reached.get(rank) != LEFT for rank in self._ranks)

    def has_rank(self, rank: int) -> bool:
        return rank in self._ranks

    def is_settled(self, id: str) -> bool:
        return id in self.checkpoints and self.checkpoints[id].settled

    def is_stuck(self, id: str) -> bool:
        """Whether no leader will flush it, as things stand."""
        return self.upstream is None or id not in self.checkpoints or not self.checkpoints[id].complete

    def needs_slot(self, id: str, rank: int) -> bool:
        summary = self.summaries.get((id, rank))
        return summary is not None and not (summary.upload and self.on_its_own and self.is_stuck(id))

    @property
    def unsettled(self) -> list[Checkpoint]:
        """Oldest first."""
        return [checkpoint for _, checkpoint in sorted(self.checkpoints.items()) if not checkpoint.settled]

    @property
    def owed(self) -> list[Checkpoint]:
        # With other nodes about, a shard that looks useless here may be the one that a checkpoint lacks.
        held = {id for (id, _), summary in self.summaries.items() if self.team and not summary.upload}
        return [c for c in self.unsettled if c.id in held or not self.is_stuck(c.id)]

    def admit(self, rank: int, client: str) -> None:
        """Shards of two launches must never meet in one checkpoint."""
        if self._ranks.setdefault(rank, _Rank(client)).client != client:
            raise Fenced(
                f"another process is already rank {rank} of attempt {self.record.id} of run {self.run!r}. "
                "Start all ranks again together."
            )
        self.last_seen, self._ranks[rank].active_at = time.monotonic(), time.time()

    def check_not_fenced(self) -> None:
        if self.fenced_by:
            cause = "been rolled back" if is_rollback(self.fenced_by) else "gone on in a newer attempt"
            raise Fenced(
                f"run {self.run!r} has {cause} ({self.fenced_by}), so this one may save no "
                "more. Stop this job, call restore() to join the run again, or save under another run name."
            )

    def saving(self, rank: int, id: str, nbytes: int) -> None:
        state = self._ranks[rank]
        if id >= (state.checkpoint or ""):
            state.checkpoint, state.nbytes = id, nbytes

    def blame(self, rank: int, message: str) -> None:
        if state := self._ranks.get(rank):
            state.error = message

    def hold(self, slot: Slot, seal: SealRecord, piece_list: bytes) -> None:
        """Take in a sealed shard. The leader hears of it at the next `report`."""
        shard = seal.shard
        own = range(sum(shard.pieces), shard.tree[0])
        large = (
            (chunk.digest, offset)
            for chunk, offset in zip(seal.chunks, slot.offsets, strict=False)
            if chunk.size >= _SAMPLED_CHUNK_BYTES and offset in own
        )
        summary = summarize(shard, slot.offsets[-1], piece_list)
        self._piece_lists[summary.pieces] = piece_list
        sample = dict(heapq.nsmallest(_SAMPLED_CHUNKS, large))
        self.summaries[shard.checkpoint, shard.rank] = dataclasses.replace(summary, sample=sample, replica=seal.replica)
        if not seal.replica:
            self.saving(shard.rank, shard.checkpoint, summary.nbytes)
            self.reach(shard.rank, shard.checkpoint)

    def reach(self, rank: int, id: str) -> None:
        self._reached[rank] = max(id, self._reached.get(rank, ""))

    def uploaded(self, id: str, rank: int, upload: Upload) -> None:
        if summary := self.summaries.get((id, rank)):
            self.summaries[id, rank] = dataclasses.replace(summary, upload=upload)
            self.report()

    def discard(self, id: str, rank: int) -> None:
        """Give up a damaged shard. The checkpoint survives if another node has a copy."""
        if slot := self._means.buffer.holding(self.run, id).get(rank):
            slot.remove_seal()
        if (summary := self.summaries.pop((id, rank), None)) and not summary.replica:
            self.lost.add((id, rank))
        self.report()

    def want(self, id: str) -> None:
        if not self.is_settled(id):
            self._wanted.add(id)
            self.report()

    def fail(self, id: str, error: str, message: str) -> None:
        self._failures[id] = Problem(error=error, message=message)
        self.report()

    def give_up(self, id: str) -> None:
        """Its other shards are not going to come, or are of no more use."""
        # A leader that has just started may not have described it yet.
        checkpoint = self.checkpoints.get(id) or Tally(id, self.record).describe("incomplete")
        why = (
            f"{text.ranks(checkpoint.missing_ranks)} never saved it" if not self.team else "the run went on without it"
        )
        message = f"step {checkpoint.step} is incomplete: {why}."
        if self.upstream is None:
            problem = Problem(error="timeout", message=message)
            self.settle(checkpoint.model_copy(update={"status": "incomplete", "problem": problem}))
        elif id not in self._failures:
            self.fail(id, "timeout", message)

    def set_trouble(self, trouble: Trouble | None) -> None:
        self._trouble = trouble
        self.report()

    def repeat_failures(self) -> None:
        """For a leader that comes after this node has judged them alone."""
        self._failures |= {id: c.problem for id, c in self.checkpoints.items() if c.problem and not c.superseded}

    def rank_statuses(self) -> tuple[RankStatus, ...]:
        connected = {watcher.rank for watcher in self.watchers}
        return tuple(self._rank_status(rank, state, rank in connected) for rank, state in self._ranks.items())

    def _rank_status(self, rank: int, state: _Rank, connected: bool) -> RankStatus:
        id = state.checkpoint
        summary, checkpoint = self.summaries.get((id or "", rank)), self.checkpoints.get(id or "")
        stage: Stage = "copying" if id else "idle"
        if checkpoint and checkpoint.settled:
            stage = "failed" if checkpoint.problem else "durable"
        elif summary:
            stage = "uploaded" if summary.upload else "sealed"
        return RankStatus(
            rank=rank,
            host=self._means.peers.host,
            connected=connected,
            stage=stage,
            step=step_of(id) if id else None,
            nbytes=state.nbytes,
            last_activity=datetime.fromtimestamp(state.active_at, timezone.utc),
            last_error=self._trouble.message if self._trouble else state.error,
        )

    def snapshot(self) -> Report:
        return Report(
            node=self._means.peers.node,
            shards=tuple(self.summaries.values()),
            piece_lists=dict(self._piece_lists),
            failures=dict(self._failures),
            lost=frozenset(self.lost),
            wanted=frozenset(self._wanted),
            reached=dict(self._reached),
            draining=self.draining,
            hurry=not self.watchers or self.starved > 0 or LEFT in self._reached.values(),
            trouble=self._trouble,
        )

    def holding(self) -> Holding:
        slots = {id: self._means.buffer.holding(self.run, id) for id, _ in self.summaries}
        shards = tuple(s for (id, rank), s in self.summaries.items() if s.upload or rank in slots[id])
        return Holding(self.record, shards, dict(self._piece_lists))

    def report(self) -> None:
        if self.upstream:
            self.upstream()
        else:
            self._describe_alone()
        self._means.changed.fire()

    def _describe_alone(self) -> None:
        tallies = {id: Tally(id, self.record) for id, _ in self.summaries if self.is_stuck(id)}
        for (id, _), summary in self.summaries.items():
            tallies[id].add(self._means.peers.node, summary, self._piece_lists)
        for id, tally in tallies.items():
            if not (id in self.checkpoints and self.checkpoints[id].complete):
                self._learn(tally.describe("incomplete"))

    def hear(self, announcement: Announcement) -> None:
        self.announcement = announcement
        self.fenced_by = self.fenced_by or announcement.fenced_by
        held = {id for id, _ in self.summaries} | announcement.checkpoints.keys()
        self.checkpoints = {id: c for id, c in self.checkpoints.items() if c.settled or id in held}
        for checkpoint in announcement.checkpoints.values():
            self._learn(checkpoint)
        self._forget_settled()

    def settle(self, checkpoint: Checkpoint) -> None:
        self._learn(checkpoint)
        self._forget_settled()

    def _learn(self, checkpoint: Checkpoint) -> None:
        id, before = checkpoint.id, self.checkpoints.get(checkpoint.id)
        if before is checkpoint or before == checkpoint or (before and before.settled and not checkpoint.settled):
            return
        self.checkpoints[id] = checkpoint
        for watcher in self.watchers:
            watcher.unsent[id] = checkpoint
        if checkpoint.status == "durable" and id > (self.newest_durable.id if self.newest_durable else ""):
            self.newest_durable = checkpoint
        if checkpoint.settled and not (before and before.settled and before.status == checkpoint.status):
            _account_for(self.run, checkpoint)

    def _forget_settled(self) -> None:
        for id in {id for id, _ in self.summaries if self.is_settled(id)}:
            for slot in self._means.buffer.holding(self.run, id).values():
                if self.checkpoints[id].status == "durable":
                    slot.mark_durable()
                elif self.checkpoints[id].superseded:
                    slot.remove_seal()
        self.summaries = {key: summary for key, summary in self.summaries.items() if not self.is_settled(key[0])}
        self.lost = {key for key in self.lost if not self.is_settled(key[0])}
        self._failures = {id: problem for id, problem in self._failures.items() if not self.is_settled(id)}
        self._wanted = {id for id in self._wanted if not self.is_settled(id)}
        self._piece_lists = {s.pieces: self._piece_lists[s.pieces] for s in self.summaries.values()}
        if len(self.checkpoints) > 2 * _SETTLED_KEPT:
            for id in sorted(filter(self.is_settled, self.checkpoints))[:-_SETTLED_KEPT]:
                del self.checkpoints[id]
        self._means.changed.fire()
