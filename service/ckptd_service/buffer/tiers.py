"""Decides where a shard may go: to memory, to the spill folder, or through a window to the store. Pure."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptd_common.limits import MAX_CHUNK

from ..flags import MAX_CONNECTIONS
from . import budget
from .sharing import Demand

Tier = Literal["memory", "spill", "through"]

_LEAST_WINDOW = 64 << 10
# A window holds at least so many chunks. They may be small for that, but not so many that they swell the index.
_CHUNKS_IN_A_WINDOW = 4
_MOST_CHUNKS = 1 << 15
_WORTH_A_REQUEST = 1 << 20
# Beside other jobs, one that writes through takes this part of the buffer.
_PART_BESIDE_OTHERS = 4


class Room(NamedTuple):
    """The two budgets. That of a spill folder that does not exist is 0."""

    memory: int
    spill: int = 0


class Ways(NamedTuple):
    """What one checkpoint takes of each tier in which its shards can have slots."""

    memory: Demand | None
    spill: Demand | None

    @property
    def first(self) -> Tier:
        return "memory" if self.memory else "spill" if self.spill else "through"


@dataclass
class Needs:
    """What the newest shard of each rank costs on this node: for the node's own ranks, and for replicas.

    A rank that has not been heard from counts as the largest, and a replica as the average of the node's own.
    """

    own: dict[int, int] = field(default_factory=dict)
    replicas: dict[int, int] = field(default_factory=dict)

    def of_own(self, own_seats: int) -> Demand:
        largest = max((self.own or self.replicas).values(), default=0)
        total = sum(self.own.values()) + max(0, own_seats - len(self.own)) * largest
        return Demand(own_seats, total // own_seats)

    def of_all(self, own_seats: int, seats: int) -> Demand:
        own, unheard = self.of_own(own_seats), max(0, seats - own_seats - len(self.replicas))
        return Demand(seats, (own.total + sum(self.replicas.values()) + unheard * own.slot_cost) // seats)

    def ways(self, own_seats: int, seats: int, room: Room, *, for_replica: bool = False) -> Ways:
        """A tier is open only if it could hold every seat's shard, so that no rank waits for another's slot.

        Replicas leave the memory to the node's own ranks if that helps, and the spill folder can have them.
        """
        everyone = self.of_all(own_seats, seats)
        spill = everyone if room.spill and everyone.total <= room.spill else None
        choices = [everyone, self.of_own(own_seats)] if spill and not for_replica else [everyone]
        return Ways(next((demand for demand in choices if demand.total <= room.memory), None), spill)


def least_window(size: int) -> int:
    return budget.paged(
        min(_CHUNKS_IN_A_WINDOW * MAX_CHUNK, max(_LEAST_WINDOW, size * _CHUNKS_IN_A_WINDOW // _MOST_CHUNKS))
    )


def room_for_windows(memory: int, *, is_alone: bool) -> int:
    """How much of the budget a job's windows may cost together."""
    return memory if is_alone else memory // _PART_BESIDE_OTHERS


def window(size: int, share: int, free: int) -> int | None:
    """The size of a shard's window, or `None` to wait. The whole save would be slow in a far smaller one."""
    least, whole = least_window(size), budget.paged(size)
    wanted = max(least, min(whole, budget.largest(share)))
    return found if (found := min(wanted, budget.largest(free))) >= max(least, wanted // 4) else None


def chunk_bytes(size: int, window: int, ranks: int) -> int:
    """Each upload needs a chunk, so small windows have small ones. A power of two cuts no number in half."""
    wanted = max(_WORTH_A_REQUEST, window * ranks // MAX_CONNECTIONS, size // _MOST_CHUNKS)
    return 1 << min(MAX_CHUNK, window // _CHUNKS_IN_A_WINDOW, wanted).bit_length() - 1
