"""One sidecar's attempts and buffer, and the housekeeping between them."""

import logging
import time
from collections import Counter

from ..buffer import cache, sharing, tiers
from ..buffer.budget import Use
from ..buffer.pool import Pool
from ..buffer.recovery import Recovered
from ..buffer.sharing import Demand
from ..buffer.slot import Claim, Slot
from ..config import Settings
from ..core.attempt import stuck
from ..core.attempt.ranks import RankCall
from ..core.models import Checkpoint
from ..core.records import AttemptRecord, Contact, SealRecord, Shard
from ..errors import Corrupt
from ..logs import about
from ..stores import Store
from .attempt.pruner import Pruner
from .attempt.runner import AttemptRunner
from .context import NodeContext
from .runtime.collector import Collector

log = logging.getLogger(__name__)

_FINISHED_ATTEMPTS_KEPT = 32
_TEAMS_REMEMBERED = 2


class Node(NodeContext):
    """Owns the buffer and the attempts. Only the event loop may touch it."""

    def __init__(self, settings: Settings, store: Store, recovered: Recovered) -> None:
        super().__init__(settings, store, recovered)
        self.attempts: dict[tuple[str, str], AttemptRunner] = {}
        self.warnings = list(settings.warnings)
        # Where it listens for trainers, once it does.
        self.addresses: tuple[str, ...] = ()
        # By run: the shards that the last sidecar left damaged, so that a restore does not pass over them in silence.
        self.damaged: dict[str, list[tuple[Shard, str]]] = {}
        self.draining = False
        # The Stay calls of ranks, which may be waiting for each other and have no attempt yet, and followers' calls.
        self.open_stays = 0
        # How many of the ranks' shards have gone to each tier.
        self.shards_by_tier = Counter[tiers.Tier]()
        self._collector = Collector()
        self._take_over(recovered)

    def _note_damage(self, seal: SealRecord | None, message: str) -> None:
        self.warnings.append(f"a buffered shard was lost, and its checkpoint with it: {message}")
        if seal and not seal.replica:
            self.damaged.setdefault(seal.run, []).append((seal.shard, message))

    def _take_over(self, recovered: Recovered) -> None:
        for damage in recovered.damaged:
            self._note_damage(*damage)
        for team in list(self.buffer.teams.written.values()):
            self.peers.own = team.own if team.own.address else self.peers.own
            self.attempts[team.run, team.attempt.id] = AttemptRunner(team.run, team.attempt, self, team)
        for slot in recovered.slots:
            if slot.is_spilled and not slot.seal:
                # Its client may be about to seal it.
                slot.claim = Claim("", "", "", 0, time.monotonic() + self.waits.hang_up)
            if (seal := slot.seal) and not slot.durable:
                attempt = self.attempt(seal.run, seal.shard.attempt)
                if not seal.replica:
                    attempt.admit(seal.shard.rank, RankCall(seal.client, time.time()))
                try:
                    attempt.add_shard(seal, slot.read(*seal.shard.pieces))
                    slot.keep_open()
                except Corrupt as error:
                    self._note_damage(seal, str(error))
                    slot.remove_seal()
                    slot.set_seal(None)
        for attempt in self.attempts.values():
            if attempt.shards.summaries:
                self.start(attempt)
        for warning in self.warnings:
            log.warning("%s", warning)

    async def finish_recovery(self) -> None:
        """Wait until the checkpoints that the last sidecar left count as buffered again."""
        for attempt in list(self.attempts.values()):
            await attempt.await_checks()
        if owed := self.owed():
            log.info("recovered %d buffered checkpoints from %s", len(owed), self.buffer.memory.folder)

    def attempt(self, run: str, record: AttemptRecord) -> AttemptRunner:
        """The attempt that a call names. It is made if it is new, so a client needs no session."""
        attempt = self.attempts.get((run, record.id))
        if attempt is None:
            attempt = self.attempts[run, record.id] = AttemptRunner(run, record, self)
            if self.draining:
                attempt.drain()
        elif attempt.record != record:
            differ = next(name for name, value in record if value != getattr(attempt.record, name))
            raise ValueError(
                f"the ranks of attempt {record.id} differ in their {differ.replace('_', ' ')}. "
                "Give all of them the same arguments, and start them again together."
            )
        return attempt

    def of_run(self, run: str) -> list[AttemptRunner]:
        return [attempt for attempt in self.attempts.values() if attempt.run == run]

    def pruners(self, run: str) -> list[Pruner]:
        """Those of the run's jobs that are running, and led from here."""
        return [a.pruner for a in self.of_run(run) if a.ranks.watchers and a.pruner]

    def contacts(self, run: str) -> list[Contact]:
        """The nodes that the run's last jobs here have had."""
        spanning = sorted((a for a in self.of_run(run) if a.team and a.started), key=lambda a: a.record.id)
        found = {contact.node: contact for attempt in spanning[-_TEAMS_REMEMBERED:] for contact in attempt.contacts}
        return [contact for node, contact in found.items() if node != self.peers.node and contact.address]

    def start(self, attempt: AttemptRunner) -> None:
        """Start an attempt at its first save, and fence the run's older ones."""
        if not attempt.started:
            attempt.start()
            started = [other.record.id for other in self.of_run(attempt.run) if other.started]
            for by in {attempt.record.id, max(started)}:
                self.fence(attempt.run, by)

    def fence(self, run: str, by: str) -> None:
        for older in self.of_run(run):
            if older.yields_to(by):
                older.fence(by)

    def owed(self) -> list[tuple[str, Checkpoint]]:
        return [(attempt.run, checkpoint) for attempt in self.attempts.values() for checkpoint in attempt.owed]

    @property
    def has_trainers(self) -> bool:
        return any(attempt.ranks.watchers for attempt in self.attempts.values())

    @property
    def has_work(self) -> bool:
        return any(attempt.has_work for attempt in self.attempts.values())

    @property
    def awaits_ranks(self) -> bool:
        return any(attempt.awaits_ranks for attempt in self.attempts.values())

    def demands(self, pool: Pool) -> dict[str, Demand]:
        """By run, what the jobs that are connected need of a tier."""
        found = []
        for attempt in (attempt for attempt in self.attempts.values() if attempt.ranks.watchers):
            ways = attempt.ways(self.buffer.room)
            if demand := ways.spill if pool.is_spill else ways.memory:
                found.append((attempt.run, demand))
            elif ways.first == "through" and not pool.is_spill:
                found.append((attempt.run, Demand(1, tiers.room_for_windows(pool.size, is_alone=False))))
        return dict(sorted(found, key=lambda item: item[1].total))

    def _attempt_of(self, seal: SealRecord | None) -> AttemptRunner | None:
        return self.attempts.get((seal.run, seal.shard.attempt.id)) if seal else None

    def use(self, slot: Slot) -> Use:
        seal, attempt = slot.seal, self._attempt_of(slot.seal)
        if slot.pins or slot.claim or (seal and attempt and attempt.needs_slot(seal.shard.checkpoint, seal.shard.rank)):
            return Use.BUSY
        if slot.seal is None or not slot.durable:
            return Use.SPARE
        id = slot.seal.shard.checkpoint
        superseded = any(attempt.checkpoints.has_complete_after(id) for attempt in self.of_run(slot.seal.run))
        return Use.SPARE if superseded else Use.CACHE

    def is_present(self, owner: tuple[str, int]) -> bool:
        """Whether a running job has this rank here, or may keep copies of its shards here."""
        run, rank = owner
        return any(a.ranks.watchers and (rank in a.ranks.known or a.record.replicas) for a in self.of_run(run))

    def drain(self) -> None:
        self.draining = True
        for attempt in self.attempts.values():
            attempt.drain()
        self.tidy()

    def flush_all(self) -> None:
        """Have all that is buffered flushed, whatever `persist_every` says."""
        for attempt in self.attempts.values():
            for id in attempt.shards.ids:
                attempt.want(id)

    def tick(self) -> None:
        with self.tasks.guarding("housekeeping"):
            self.tidy()
            for pool in self.buffer.pools:
                pool.give_back(self.use, self.is_present, self.waits)
            members = sum(len(a.leading.members.links) for a in self.attempts.values() if a.leading)
            self._collector.suit(max(members, len(self.peers.channels)))
        for attempt in self.attempts.values():
            with self.tasks.guarding("leading", attempt.run):
                for why in attempt.tick():
                    log.warning("%s", why, extra=about(attempt.run))

    def tidy(self) -> None:
        """Let go of what vanished clients left behind."""
        self._free_forsaken_slots(time.monotonic())
        writing = {slot.claim.attempt for slot in self.buffer.slots.values() if slot.claim}
        starving = {attempt.run for attempt in self.attempts.values() if attempt.ranks.starved}
        is_crowded = bool(starving) and any(sharing.together(self.demands(p)) > p.size for p in self.buffer.pools)
        cramped = {a.run for a in self.attempts.values() if a.ranks.starved and self._is_cramped(a)}
        around = stuck.Surroundings(self.attempts.values(), starving, is_crowded, cramped)
        idle = {key: attempt for key, attempt in self.attempts.items() if attempt.record.id not in writing}
        for attempt in idle.values():
            attempt.tidy(around, may_return=attempt.team is None and attempt.awaits_ranks)
        for key in [key for key, attempt in idle.items() if attempt.is_finished][:-_FINISHED_ATTEMPTS_KEPT]:
            self.attempts.pop(key).stop()

    def _is_cramped(self, attempt: AttemptRunner) -> bool:
        """Whether a rank has a slot that is more than its share, as it came before the others were known."""
        ways, ids = attempt.ways(self.buffer.room), attempt.shards.ids
        slots = (slot for id in ids for slot in self.buffer.holding(attempt.run, id).values())
        return any(not (ways.spill if slot.is_spilled else ways.memory) for slot in slots)

    def _free_forsaken_slots(self, now: float) -> None:
        for slot in list(self.buffer.slots.values()):
            if slot.pins or slot.seal:
                continue
            if claim := slot.claim:
                attempt = self.attempts.get((slot.owner[0], claim.attempt))
                present = attempt and slot.owner[1] in attempt.ranks.connected
                if not present and now - claim.since > self.waits.claim:
                    self.buffer.remove(slot)
            elif not slot.owner[0]:
                # It was being written when this sidecar started, and was never sealed.
                self.buffer.remove(slot)

    def release_memory(self) -> None:
        """At exit, keep only the slots that a later sidecar could still make durable."""
        cache.remove_windows(self.buffer.memory.folder)
        kept = set()
        for slot in self.buffer.slots.values():
            seal, attempt = slot.seal, self._attempt_of(slot.seal)
            if seal and attempt and stuck.outlives_sidecar(attempt, seal.shard.checkpoint, seal.shard.rank):
                kept.add(attempt)
            elif not slot.remove():
                # Its writer keeps the pages, and hands them to the next sidecar.
                slot.unlink()
        for attempt in set(self.attempts.values()) - kept:
            self.buffer.teams.keep((attempt.run, attempt.record.id), None)
