"""Hands out slots, and waits for room when there is none."""

import contextlib
import functools
import math
import time
from collections import Counter

from ckptd_common import text
from ckptd_common.names import step_of

from ...buffer import budget, sharing
from ...buffer.sharing import Demand
from ...buffer.slot import Claim, Slot
from ...errors import NoRoom, SlotGone
from ..attempt.runner import AttemptRunner
from ..node import Node
from .passing import despite_passing_errors
from .writer import Writer

# One to keep the newest checkpoint, and one to take the next.
_WARM_SLOTS = 2
# Clients release their locks without a word, so a wait for room also looks now and then.
_LOOK_AGAIN = 0.1


class Reservations:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._buffer = node.buffer
        # The run of each request for a slot that is under way, and when it came.
        self._waiting: list[tuple[str, float]] = []

    def _demands(self, attempt: AttemptRunner, size: int) -> dict[str, Demand]:
        own = Demand(attempt.seats, budget.cost(max(size, attempt.ranks.largest_shard)))
        return self._node.demands() | {attempt.run: own}

    def _has_turn(self, demands: dict[str, Demand], run: str, id: str, since: float) -> bool:
        """Jobs that do not fit in the buffer together take turns, a whole checkpoint at a time."""
        if len(demands) == 1 or sharing.together(demands) <= self._buffer.size:
            return True
        slots, busy = self._buffer.slots.values(), Counter[str]()
        if self._buffer.holding(run, id) or any(slot.claim and slot.claim.checkpoint == id for slot in slots):
            return True
        for slot in slots:
            busy[slot.owner[0]] += slot.cost * (self._node.use(slot) is budget.Use.BUSY)
        ahead = {other for other, began in self._waiting if began < since}
        return sharing.may_begin(demands, run, busy, ahead, self._buffer.size)

    async def prepare(self, writer: Writer, size: int, growth: int) -> list[Slot]:
        """Allocate the slots that a rank's first saves will use, as far as there is room."""
        self._buffer.check_fits(size, writer.attempt.seats)
        self._node.engine.workers.expect((size + growth) * writer.attempt.seats)
        run = writer.attempt.run
        share = sharing.share(self._demands(writer.attempt, size + growth), run, self._buffer.size)
        size = max(size, min(size + growth, budget.largest(share)))
        slots = []
        with contextlib.ExitStack() as pins:
            # What a restore may be about to read stays where it is. What a finished job has left makes way.
            for slot in self._buffer.slots.values():
                is_wanted = slot.owner[0] == run or self._node.is_present(slot.owner)
                if is_wanted and self._node.use(slot) is budget.Use.CACHE:
                    pins.enter_context(slot.pinned())
            for _ in range(_WARM_SLOTS):
                take = functools.partial(
                    self._buffer.take, writer.owner, size, 0, share, self._node.use, writer.numa_node
                )
                if taken := await despite_passing_errors(self._node, take, math.inf):
                    pins.enter_context(taken.pinned())
                    slots.append(taken)
        return slots

    async def reserve(self, writer: Writer, id: str, size: int, label_bytes: int, patience: float) -> Slot:
        """Claim a slot for one shard. Raises `NoRoom` after `patience` seconds."""
        attempt, extra = writer.attempt, budget.extra_for(size, label_bytes)
        self._node.start(attempt)
        self._buffer.check_fits(size, attempt.seats, extra)
        for slot in self._claimed(writer, id):
            # The call is being repeated, as its answer was lost or the slot turned out unusable.
            if not slot.pins:
                self._buffer.remove(slot)
        attempt.begin_save(writer.rank, id, size)
        slot = await self.take(writer, id, size, extra, patience)
        slot.claim = Claim(attempt.record.id, id, writer.client, size, time.monotonic())
        return slot

    async def take(self, writer: Writer, id: str, size: int, extra: int, patience: float = math.inf) -> Slot:
        """Wait for an empty slot. The caller claims or pins it before it next awaits."""
        node, attempt, began, starved = self._node, writer.attempt, time.monotonic(), False

        async def try_once() -> Slot | None:
            node.tidy()
            if not self._has_turn(demands := self._demands(attempt, size), attempt.run, id, began):
                return None
            share = sharing.share(demands, attempt.run, self._buffer.size)
            return await self._buffer.take(writer.owner, size, extra, share, node.use, writer.numa_node)

        self._waiting.append((attempt.run, began))
        try:
            while True:
                if slot := await despite_passing_errors(node, try_once, began + patience - time.monotonic()):
                    return slot
                waited = time.monotonic() - began
                if not starved and waited > node.settings.waits.starved:
                    starved = True
                    attempt.note_starving(is_waiting=True)
                if waited >= patience:
                    raise NoRoom(
                        f"step {step_of(id)} ({text.size(size)}) found no room in the buffer of "
                        f"{text.size(self._buffer.size)} after {patience:.0f} s: {self._why_no_room(attempt)}"
                    )
                await node.room.wait(_LOOK_AGAIN)
                attempt.check_not_fenced()
        finally:
            self._waiting.remove((attempt.run, began))
            if starved:
                attempt.note_starving(is_waiting=False)

    def _why_no_room(self, own: AttemptRunner) -> str:
        demands = self._node.demands()
        if (others := sorted(demands.keys() - {own.run})) and sharing.together(demands) > self._buffer.size:
            names = text.listing([repr(run) for run in others])
            return (
                f"it can't hold a checkpoint of this job beside one of run {names}, and this job's turn has not come. "
                f"Raise --buffer-size to {text.size(budget.needed(sharing.together(demands)))}, or the timeout."
            )
        for attempt in (own, *self._node.attempts.values()):
            for checkpoint in attempt.checkpoints.unsettled:
                what = f"step {checkpoint.step}" + ("" if attempt.run == own.run else f" of run {attempt.run!r}")
                if attempt.silent_nodes:
                    return f"{what} is held up, as {attempt.silent_nodes}"
                if checkpoint.missing_ranks:
                    return f"{what} is still incomplete, as {text.silent(checkpoint.missing_ranks)}"
                if attempt.trouble:
                    return f"{what} is not flushed yet: {attempt.trouble.message}"
                return (
                    f"{what} is still being flushed to {self._node.settings.store}. "
                    "Save less often, or raise --buffer-size or the timeout."
                )
        return "its slots are being read or written. Raise --buffer-size."

    def _claimed(self, writer: Writer, id: str) -> list[Slot]:
        return [
            slot
            for slot in self._buffer.owned_by(writer.owner)
            if slot.claim and (slot.claim.checkpoint, slot.claim.client) == (id, writer.client)
        ]

    def claimed_slot(self, writer: Writer, slot_id: str) -> tuple[Slot, Claim]:
        """Raises `SlotGone` unless the slot is still this writer's to fill."""
        slot = self._buffer.slots.get(slot_id)
        if slot and slot.claim and slot.claim.client == writer.client and not slot.pins:
            if slot.is_whole():
                return slot, slot.claim
            self._buffer.remove(slot)
        raise SlotGone(f"slot {slot_id[:40]!r} is not reserved for this client. Reserve one first.")

    def unclaim(self, writer: Writer, id: str) -> None:
        for slot in self._claimed(writer, id):
            slot.claim = None
