"""One sidecar's attempts and buffer, and the housekeeping between them."""

import logging
import time

from ckptd_proto.names import is_rollback

from ..buffer import teams
from ..buffer.budget import Use
from ..buffer.pool import Buffer
from ..buffer.recovery import Recovered
from ..buffer.slot import Slot
from ..config import Settings
from ..core.leader import Tick
from ..core.models import Checkpoint
from ..core.records import AttemptRecord, Contact, SealRecord, Shard
from ..errors import Corrupt
from ..repository.catalog import Catalog
from ..stores import Store
from ..stores.metered import MeteredStore
from .means import Means
from .part import Part
from .peers import Peers
from .pools import Pools
from .signal import Signal

log = logging.getLogger(__name__)

# After a restart of the sidecar a client may reserve a moment before it is seen to be present.
_CLAIM_GRACE = 2.0
_DESERTED_AFTER = 60.0
_HANG_UP_AFTER = 10.0
_FINISHED_ATTEMPTS_KEPT = 32
_TEAMS_REMEMBERED = 2


class Node:
    def __init__(self, settings: Settings, store: Store, recovered: Recovered) -> None:
        self.settings = settings
        self.pools = Pools()
        self.store = MeteredStore(store)
        self.catalog = Catalog(self.store)
        self.buffer = Buffer(
            settings.buffer_dir, settings.buffer_size, settings.group, recovered.slots, self.pools.cpu.run
        )
        self.changed = Signal()
        self.peers = Peers(settings)
        self.attempts: dict[tuple[str, str], Part] = {}
        self.warnings = list(settings.warnings)
        # By run: the shards that the last sidecar left damaged, so that a restore does not pass over them in silence.
        self.damaged: dict[str, list[tuple[Shard, str]]] = {}
        self.draining = False
        self._means = Means(self.buffer, self.catalog, self.pools, self.peers, self.changed)
        self._take_over(recovered)

    def _note_damage(self, seal: SealRecord | None, message: str) -> None:
        self.warnings.append(f"a buffered shard was lost, and its checkpoint with it: {message}")
        if seal and not seal.replica:
            self.damaged.setdefault(seal.run, []).append((seal.shard, message))

    def _take_over(self, recovered: Recovered) -> None:
        for damage in recovered.damaged:
            self._note_damage(*damage)
        for team in teams.read_all(self.buffer.folder):
            self.peers.own = team.own if team.own.address else self.peers.own
            self.attempts[team.run, team.attempt.id] = Part(team.run, team.attempt, self._means, team)
        for slot in recovered.slots:
            if (seal := slot.seal) and not slot.durable:
                attempt = self.attempt(seal.run, seal.shard.attempt)
                if not seal.replica:
                    attempt.admit(seal.shard.rank, seal.client)
                try:
                    attempt.hold(slot, seal, slot.read(*seal.shard.pieces))
                except Corrupt as error:
                    self._note_damage(seal, str(error))
                    slot.remove_seal()
                    slot.set_seal(None)
        # Only now: a report of half the shards would make the rest look skipped.
        for attempt in self.attempts.values():
            if attempt.summaries:
                self.start(attempt)
            attempt.report()
        for warning in self.warnings:
            log.warning("%s", warning)
        if owed := self.owed():
            log.info("recovered %d buffered checkpoints from %s", len(owed), self.buffer.folder)

    def attempt(self, run: str, record: AttemptRecord) -> Part:
        attempt = self.attempts.get((run, record.id))
        if attempt is None:
            attempt = self.attempts[run, record.id] = Part(run, record, self._means)
            attempt.draining = self.draining
        elif attempt.record != record:
            differ = next(name for name, value in record if value != getattr(attempt.record, name))
            raise ValueError(
                f"the ranks of attempt {record.id} differ in their {differ.replace('_', ' ')}. "
                "Give all of them the same arguments, and start them again together."
            )
        return attempt

    def of_run(self, run: str) -> list[Part]:
        return [attempt for attempt in self.attempts.values() if attempt.run == run]

    def contacts(self, run: str) -> list[Contact]:
        """The nodes that the run's last jobs here have had."""
        spanning = sorted((a for a in self.of_run(run) if a.team and a.started), key=lambda a: a.record.id)
        found = {contact.node: contact for attempt in spanning[-_TEAMS_REMEMBERED:] for contact in attempt.contacts}
        return [contact for node, contact in found.items() if node != self.peers.node and contact.address]

    def start(self, attempt: Part) -> None:
        """Called at an attempt's first save."""
        if not attempt.started:
            attempt.start()
            newest = max(other.record.id for other in self.of_run(attempt.run) if other.started)
            self.fence(attempt.run, newest)

    def fence(self, run: str, by: str) -> None:
        for older in self.of_run(run):
            if older.record.id < by and not older.fenced_by and (older.started or is_rollback(by)):
                older.fenced_by = by
                if older.coordinator:
                    older.coordinator.announce()

    def owed(self) -> list[tuple[str, Checkpoint]]:
        return [(attempt.run, checkpoint) for attempt in self.attempts.values() for checkpoint in attempt.owed]

    @property
    def has_trainers(self) -> bool:
        return any(attempt.watchers for attempt in self.attempts.values())

    @property
    def has_work(self) -> bool:
        return bool(self.owed()) or any(a.coordinator and a.coordinator.busy for a in self.attempts.values())

    def share(self, attempt: Part) -> int:
        """How much of the buffer each rank may fill."""
        seats = {a.run: a.seats for a in self.attempts.values() if a.watchers}
        return self.buffer.size // sum((seats | {attempt.run: attempt.seats}).values())

    def holds_unsettled(self, slot: Slot) -> bool:
        if slot.seal is None:
            return False
        shard = slot.seal.shard
        attempt = self.attempts.get((slot.seal.run, shard.attempt.id))
        return attempt is not None and attempt.needs_slot(shard.checkpoint, shard.rank)

    def use(self, slot: Slot) -> Use:
        if slot.pins or slot.claim or self.holds_unsettled(slot) or slot.has_writer():
            return Use.BUSY
        if slot.seal is None or not slot.durable:
            return Use.SPARE
        id = slot.seal.shard.checkpoint
        attempts = self.of_run(slot.seal.run)
        superseded = any(c.complete and c.id > id for attempt in attempts for c in attempt.checkpoints.values())
        return Use.SPARE if superseded else Use.CACHE

    def drain(self) -> None:
        self.draining = True
        for attempt in self.attempts.values():
            attempt.draining = True
            attempt.report()
        self.tidy()

    def tick(self) -> None:
        self.tidy()
        for attempt in self.attempts.values():
            if attempt.coordinator:
                attempt.coordinator.tell(Tick())

    def tidy(self) -> None:
        """Let go of what vanished clients left behind."""
        now = time.monotonic()
        for slot in list(self.buffer.slots.values()):
            if slot.pins or slot.seal:
                continue
            if claim := slot.claim:
                attempt = self.attempts.get((slot.owner[0], claim.attempt))
                present = attempt and any(watcher.rank == slot.owner[1] for watcher in attempt.watchers)
                if not present and now - claim.since > _CLAIM_GRACE:
                    self.buffer.remove(slot)
            elif not slot.owner[0]:
                # It was being written when this sidecar started, and was never sealed.
                self.buffer.remove(slot)
        writing = {slot.claim.attempt for slot in self.buffer.slots.values() if slot.claim}
        finished = []
        for key, attempt in self.attempts.items():
            if attempt.watchers:
                attempt.last_seen = now
            if attempt.record.id in writing:
                continue
            self._clear_stuck(attempt, now - attempt.last_seen > _DESERTED_AFTER)
            if attempt.watchers or self._is_at_work(attempt):
                attempt.keep_team()
            else:
                finished.append(key)
                if attempt.team and now - attempt.last_seen > _HANG_UP_AFTER:
                    attempt.forget_team()
                    if attempt.coordinator:
                        attempt.coordinator.hang_up()
        for key in finished[:-_FINISHED_ATTEMPTS_KEPT]:
            self.attempts.pop(key).stop()

    @staticmethod
    def _is_at_work(attempt: Part) -> bool:
        busy = attempt.coordinator is not None and attempt.coordinator.busy
        return busy or bool(attempt.owed) or any(attempt.needs_slot(*key) for key in attempt.summaries)

    def _clear_stuck(self, attempt: Part, deserted: bool) -> None:
        stuck = [checkpoint.id for checkpoint in attempt.unsettled if attempt.is_stuck(checkpoint.id)]
        if attempt.team is None:
            for id in stuck if attempt.fenced_by or deserted else ():
                attempt.give_up(id)
            return
        # The other shards may be anywhere, so only a restore that has looked for them shows that these are useless.
        newer = [a.record for a in self.of_run(attempt.run) if a.started and a.record.id > attempt.record.id]
        for id in stuck if newer else ():
            if id > (max(newer, key=lambda record: record.id).parent or ""):
                attempt.give_up(id)
        last_chance = attempt.draining and (not attempt.watchers or attempt.notice != "")
        if (on_its_own := deserted or last_chance or bool(newer)) != attempt.on_its_own:
            attempt.on_its_own = on_its_own
            self.changed.fire()

    def release_memory(self) -> None:
        """At exit, keep only the slots that a later sidecar could still make durable."""
        kept = set()
        for slot in self.buffer.slots.values():
            if slot.seal and self.holds_unsettled(slot):
                attempt = self.attempts[slot.seal.run, slot.seal.shard.attempt.id]
                if attempt.watchers or attempt.team or not attempt.is_stuck(slot.seal.shard.checkpoint):
                    kept.add(attempt)
                    continue
            if not slot.remove():
                # Its writer keeps the pages, and hands them to the next sidecar.
                slot.unlink()
        for attempt in set(self.attempts.values()) - kept:
            attempt.forget_team()
