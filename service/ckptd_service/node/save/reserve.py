"""Hands out slots in the first tier that has room, and waits when none has."""

import contextlib
import functools
import logging
import math
import time
from collections import Counter
from dataclasses import dataclass

from ckptd_common import text
from ckptd_common.names import step_of

from ... import counters
from ...buffer import budget, sharing, tiers
from ...buffer.pool import Pool
from ...buffer.sharing import Demand
from ...buffer.slot import Claim, Slot
from ...buffer.tiers import Room, Ways
from ...errors import BufferFull, NoRoom, SlotGone
from ...logs import about
from ..attempt.runner import AttemptRunner
from ..node import Node
from . import advice
from .passing import despite_passing_errors
from .through.shards import ThroughShards
from .writer import Writer

log = logging.getLogger(__name__)

# One to keep the newest checkpoint, and one to take the next.
_WARM_SLOTS = 2
# Clients release their locks without a word, so a wait for room also looks now and then.
_LOOK_AGAIN = 0.1
# Until a job's ranks have said where they are, a window leaves room for so many.
_USUAL_RANKS = 8


@dataclass(frozen=True)
class Wish:
    """A rank's request for a slot. sidecar.proto says what each field means."""

    checkpoint: str
    size: int
    label_bytes: int = 0
    memory_only: bool = False
    spill_error: str = ""

    @property
    def extra(self) -> int:
        return budget.extra_for(self.size, self.label_bytes)

    @property
    def cost(self) -> int:
        return budget.cost(budget.paged(self.size)) + self.extra


@dataclass
class _Search:
    """A look for room that is under way."""

    writer: Writer
    wish: Wish
    # The budgets that it may count on.
    room: Room
    began: float
    is_for_replica: bool = False

    @property
    def ways(self) -> Ways:
        return self.writer.attempt.ways(self.room, for_replica=self.is_for_replica)


class Reservations:
    def __init__(self, node: Node, through: ThroughShards) -> None:
        self._node = node
        self._buffer = node.buffer
        self._through = through
        self._searches: list[_Search] = []

    def _busy(self, pool: Pool) -> Counter[str]:
        """The bytes that each run has in use."""
        busy = Counter[str]()
        for slot in pool.slots.values():
            busy[slot.owner[0]] += slot.cost * (self._node.use(slot) is budget.Use.BUSY)
        return busy

    def _has_turn(self, pool: Pool, demands: dict[str, Demand], search: _Search) -> bool:
        """Jobs that do not fit in a tier together take turns, a whole checkpoint at a time."""
        if len(demands) == 1 or sharing.together(demands) <= pool.size:
            return True
        run, id = search.writer.attempt.run, search.wish.checkpoint
        claimed = (slot for slot in pool.slots.values() if slot.claim and slot.claim.checkpoint == id)
        if any(slot.id in pool.slots for slot in (*claimed, *self._buffer.holding(run, id).values())):
            return True
        ahead = {other.writer.attempt.run for other in self._searches if other.began < search.began}
        return sharing.may_begin(demands, run, self._busy(pool), ahead, pool.size)

    async def prepare(self, writer: Writer, size: int, growth: int) -> list[Slot] | None:
        """Allocate the slots that a rank's first saves will use, as far as there is room. `None` if it is too large."""
        attempt, memory = writer.attempt, self._buffer.memory
        search = self._begin(writer, Wish("", size), self._buffer.room)
        self._node.engine.workers.expect((size + growth) * attempt.seats)
        if not (demand := search.ways.memory):
            return None
        # All of the job's shards are going to grow alike.
        grown = demand._replace(slot_cost=demand.slot_cost * (size + growth) // size)
        share = sharing.share(self._node.demands(memory) | {attempt.run: grown}, attempt.run, memory.size)
        share = share * search.wish.cost // demand.slot_cost
        size = max(size, min(size + growth, budget.largest(share)))
        slots = []
        with contextlib.ExitStack() as pins:
            # What a restore may be about to read stays where it is. What a finished job has left makes way.
            for slot in memory.slots.values():
                is_wanted = slot.owner[0] == attempt.run or self._node.is_present(slot.owner)
                if is_wanted and self._node.use(slot) is budget.Use.CACHE:
                    pins.enter_context(slot.pinned())
            for _ in range(_WARM_SLOTS):
                take = functools.partial(memory.take, writer.owner, size, 0, share, self._node.use, writer.numa_node)
                if taken := await despite_passing_errors(self._node, memory, take, math.inf):
                    pins.enter_context(taken.pinned())
                    slots.append(taken)
        return slots

    def _begin(self, writer: Writer, wish: Wish, room: Room, *, is_for_replica: bool = False) -> _Search:
        needs = writer.attempt.needs
        (needs.replicas if is_for_replica else needs.own)[writer.rank] = wish.cost
        self._check(search := _Search(writer, wish, room, time.monotonic(), is_for_replica))
        return search

    def _check(self, search: _Search) -> None:
        """Raises `BufferFull` if the shard has no way to go. It then takes nothing from the others' room."""
        size, attempt, memory = search.wish.size, search.writer.attempt, search.room.memory
        if search.ways.first != "through":
            return
        if search.is_for_replica or search.wish.memory_only:
            needed = attempt.needs.of_all(attempt.own_seats, attempt.seats).total
        elif (needed := budget.cost(tiers.least_window(size)) * attempt.own_seats) <= memory:
            return
        (attempt.needs.replicas if search.is_for_replica else attempt.needs.own).pop(search.writer.rank, None)
        raise BufferFull(advice.never_fits(size, memory, needed))

    async def reserve(self, writer: Writer, wish: Wish, patience: float) -> Slot:
        """Claim a slot for one shard. Raises `NoRoom` after `patience` seconds."""
        attempt, id, room = writer.attempt, wish.checkpoint, self._buffer.room
        if wish.spill_error:
            self._note_spill_error(attempt, wish.spill_error)
        room = Room(room.memory) if wish.memory_only or wish.spill_error else room
        self._node.start(attempt)
        search = self._begin(writer, wish, room)
        # The call may be a repetition, as its answer was lost or the slot turned out unusable.
        for shard in self._through.of_save(writer, id):
            shard.stop()
        for slot in self._claimed(writer, id):
            if not slot.pins:
                self._buffer.remove(slot)
        attempt.begin_save(writer.rank, id, wish.size)
        slot = await self._take(search, patience)
        slot.claim = Claim(attempt.record.id, id, writer.client, wish.size, time.monotonic())
        if slot.is_window:
            self._through.begin(writer, slot, slot.claim)
        self._node.shards_by_tier[slot.tier] += 1
        counters.shards.labels(slot.tier).inc()
        return slot

    async def take_for_replica(self, writer: Writer, wish: Wish) -> Slot:
        """Wait for an empty slot, which the caller pins before it next awaits. Raises `BufferFull`."""
        return await self._take(self._begin(writer, wish, self._buffer.room, is_for_replica=True), math.inf)

    async def _take(self, search: _Search, patience: float) -> Slot:
        node, attempt, wish, starved = self._node, search.writer.attempt, search.wish, False
        self._searches.append(search)
        try:
            while True:
                left = search.began + patience - time.monotonic()
                if slot := await despite_passing_errors(node, node.buffer.memory, lambda: self._try(search), left):
                    return slot
                waited = time.monotonic() - search.began
                if not starved and waited > node.settings.waits.starved:
                    starved = True
                    attempt.note_starving(is_waiting=True)
                if waited >= patience:
                    raise NoRoom(
                        f"step {step_of(wish.checkpoint)} ({text.size(wish.size)}) found no room in "
                        f"{advice.places(search.room)} after {patience:.0f} s: {advice.why_no_room(node, attempt)}"
                    )
                await node.room.wait(_LOOK_AGAIN)
                attempt.check_not_fenced()
        finally:
            self._searches.remove(search)
            if starved:
                attempt.note_starving(is_waiting=False)

    async def _try(self, search: _Search) -> Slot | None:
        """A slot in memory, or else in the spill folder, or a window if the shard can never have either."""
        self._node.tidy()
        self._check(search)
        ways, attempt, spill = search.ways, search.writer.attempt, self._buffer.spill
        if ways.first == "through":
            return await self._window(search)
        try:
            if ways.memory and (slot := await self._slot_in(self._buffer.memory, search, ways.memory)):
                return slot
        except BufferFull:
            if not ways.spill:
                raise
        try:
            return await self._slot_in(spill, search, ways.spill) if spill and ways.spill else None
        except (OSError, BufferFull) as error:
            self._note_spill_error(attempt, getattr(error, "strerror", None) or str(error))
            search.room = Room(search.room.memory)
            return await self._try(search)

    async def _slot_in(self, pool: Pool, search: _Search, demand: Demand) -> Slot | None:
        writer, wish = search.writer, search.wish
        if not self._has_turn(pool, demands := self._node.demands(pool) | {writer.attempt.run: demand}, search):
            return None
        share = sharing.share(demands, writer.attempt.run, pool.size) * wish.cost // demand.slot_cost
        return await pool.take(writer.owner, wish.size, wish.extra, share, self._node.use, writer.numa_node)

    async def _window(self, search: _Search) -> Slot | None:
        """It needs no turn, as it comes free again whatever other ranks do."""
        writer, attempt, memory = search.writer, search.writer.attempt, self._buffer.memory
        world_size, ranks = attempt.record.world_size, attempt.own_seats
        if len(attempt.ranks.known) < world_size and not attempt.announcement.seats:
            ranks = max(ranks, min(world_size, _USUAL_RANKS))
        # The volume may be shared, and have less room than the budget.
        total = min(memory.size, memory.used + memory.cache.size + memory.volume_free)
        total = tiers.room_for_windows(total, is_alone=self._node.demands(memory).keys() <= {attempt.run})
        share = total * search.wish.cost // attempt.needs.of_own(ranks).total
        if (size := tiers.window(search.wish.size, share, memory.size - self._busy(memory).total())) is None:
            return None
        if slot := await memory.take(writer.owner, size, 0, budget.cost(size), self._node.use, writer.numa_node):
            slot.is_window = True
        return slot

    def _note_spill_error(self, attempt: AttemptRunner, why: str) -> None:
        if spill := self._buffer.spill:
            message = f"shards can't go to the spill folder {spill.folder}: {why}"
            if not self._buffer.spill_error:
                log.warning("%s", message, extra=about(attempt.run))
            self._buffer.spill_error = message

    def _claimed(self, writer: Writer, id: str) -> list[Slot]:
        return [
            slot
            for slot in self._buffer.owned_by(writer.owner)
            if slot.claim and (slot.claim.checkpoint, slot.claim.client) == (id, writer.client) and not slot.is_window
        ]

    def claimed_slot(self, writer: Writer, slot_id: str) -> tuple[Slot, Claim]:
        """Raises `SlotGone` unless the slot is still this writer's to fill."""
        slot = self._buffer.slots.get(slot_id)
        if slot and slot.claim and not slot.pins:
            if slot.claim.client == writer.client and slot.is_whole():
                return slot, slot.claim
            # Without an owner it is from before a restart, and its client is about to begin again.
            if slot.claim.client == writer.client or not slot.owner[0]:
                self._buffer.remove(slot)
        raise SlotGone(f"slot {slot_id[:40]!r} is not reserved for this client. Reserve one first.")

    def unclaim(self, writer: Writer, id: str) -> None:
        for slot in self._claimed(writer, id):
            slot.claim = None
