"""Decides which slot a shard gets. Pure."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

PAGE = 4096
MAX_SLOTS_PER_RANK = 128
# A rank keeps so many idle slots, as a trainer may save its step, its best and its last one after the other.
IDLE_SLOTS_KEPT = 3
# Room for the seal record and its copy: a fixed part, and a part that grows with the number of chunks.
_RECORD_BYTES = 4 * PAGE
_RECORD_RATIO = 1024
# So much of a record may be metrics, tags and aliases before it needs more.
_LABEL_BYTES = PAGE // 2


class Use(enum.IntEnum):
    """In the order in which slots are given up."""

    SPARE = 0
    # Holds a run's newest checkpoint, which is durable. Worth keeping for a quick restore.
    CACHE = 1
    BUSY = 2


@dataclass(frozen=True)
class Candidate:
    id: str
    capacity: int
    extra: int
    use: Use
    mine: bool

    @property
    def cost(self) -> int:
        return cost(self.capacity) + self.extra


@dataclass(frozen=True)
class Reuse:
    id: str


@dataclass(frozen=True)
class Allocate:
    capacity: int
    evict: tuple[str, ...]


def paged(size: int) -> int:
    return -(-size // PAGE) * PAGE


def cost(capacity: int) -> int:
    return capacity + capacity // _RECORD_RATIO + _RECORD_BYTES


def extra_for(size: int, label_bytes: int) -> int:
    """The room that a shard's records need beyond `cost`. It goes in powers of two, so that slots stay reusable."""
    # Chunks take less than half of the part that grows.
    short = 2 * (label_bytes - _LABEL_BYTES) - size // (2 * _RECORD_RATIO)
    return 1 << (short - 1).bit_length() if short > 0 else 0


def needed(size: int) -> int:
    """The budget to ask a user for. It is rounded up, so that the figure that a message prints is enough."""
    return cost(size) * 21 // 20


def largest(allowance: int) -> int:
    """The largest capacity that costs at most `allowance`."""
    return max(0, allowance - _RECORD_BYTES) * _RECORD_RATIO // (_RECORD_RATIO + 1) // PAGE * PAGE


def capacity_for(size: int, extra: int, share: int) -> int:
    """A little more than `size`, as trees grow by a few bytes, unless that would cost the rank a slot."""
    exact = paged(size)
    roomy = (exact + size // 128 + 16 * PAGE) // PAGE * PAGE
    return max(exact, min(roomy, largest(share // min(3, max(1, share // (cost(exact) + extra))) - extra)))


def choose(slots: Sequence[Candidate], size: int, extra: int, budget: int, share: int) -> Reuse | Allocate | None:
    """`None` means wait. A rank may always hold one slot, and more only within its `share`."""
    capacity = capacity_for(size, extra, share)
    price = cost(capacity) + extra
    busy = [slot for slot in slots if slot.mine and slot.use is Use.BUSY]
    held = sum(slot.cost for slot in busy)
    if busy and (held + price > share or len(busy) >= MAX_SLOTS_PER_RANK):
        return None
    idle = sorted((s for s in slots if s.use is not Use.BUSY), key=lambda s: (s.use, not s.mine, s.capacity))
    limit = min(max(capacity, largest(share - held - extra)), 4 * capacity)
    fitting = [slot for slot in idle if slot.mine and size <= slot.capacity <= limit and slot.extra >= extra]
    if fitting and fitting[0].use is Use.SPARE:
        return Reuse(fitting[0].id)

    # This rank's spare slots are of the wrong size, so they go in any case.
    evict = [slot for slot in idle if slot.mine and slot.use is Use.SPARE]
    mine = sum(slot.cost for slot in slots if slot.mine and slot not in evict)
    used = sum(slot.cost for slot in slots if slot not in evict)
    others = [slot for slot in idle if slot not in evict]
    if fitting and mine + price > share:
        return Reuse(fitting[0].id)
    for slot in others:
        if used + price <= budget:
            break
        if slot in fitting:
            return Reuse(slot.id)
        evict.append(slot)
        used -= slot.cost
    return Allocate(capacity, tuple(slot.id for slot in evict)) if used + price <= budget else None
