"""Decides where a shard may go: to memory, to the spill folder, or through a window to the store. Pure."""

from typing import Literal, NamedTuple

from ckptd_common.limits import MAX_CHUNK

from ..flags import MAX_CONNECTIONS
from . import budget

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
    """Where a shard can ever have a slot."""

    # Among how many ranks and replicas the memory is divided. It is 0 if the shard never fits there.
    memory_seats: int
    may_spill: bool

    @property
    def first(self) -> Tier:
        return "memory" if self.memory_seats else "spill" if self.may_spill else "through"


def ways(size: int, extra: int, own_seats: int, seats: int, room: Room) -> Ways:
    """A tier is open to a shard only if it could hold one for each seat, so that no rank waits for another's slot.

    `own_seats` leaves out the replicas, which make way for the node's own ranks if the spill folder can have them.
    """

    def fits(total: int, count: int) -> bool:
        return size <= budget.largest(total // count - extra)

    may_spill = fits(room.spill, seats)
    counts = (seats, own_seats) if may_spill else (seats,)
    return Ways(next((count for count in counts if fits(room.memory, count)), 0), may_spill)


def least_window(size: int) -> int:
    least = min(_CHUNKS_IN_A_WINDOW * MAX_CHUNK, max(_LEAST_WINDOW, size * _CHUNKS_IN_A_WINDOW // _MOST_CHUNKS))
    return -(-least // budget.PAGE) * budget.PAGE


def window_share(memory: int, ranks: int, *, is_alone: bool) -> int:
    """How much of the budget each rank's window may cost."""
    return (memory if is_alone else memory // _PART_BESIDE_OTHERS) // ranks


def window(size: int, share: int, free: int) -> int | None:
    """The size of a shard's window, or `None` to wait. The whole save would be slow in a far smaller one."""
    least, whole = least_window(size), -(-size // budget.PAGE) * budget.PAGE
    wanted = max(least, min(whole, budget.largest(share)))
    return found if (found := min(wanted, budget.largest(free))) >= max(least, wanted // 4) else None


def chunk_bytes(size: int, window: int, ranks: int) -> int:
    """Each upload needs a chunk, so small windows have small ones. A power of two cuts no number in half."""
    wanted = max(_WORTH_A_REQUEST, window * ranks // MAX_CONNECTIONS, size // _MOST_CHUNKS)
    return 1 << min(MAX_CHUNK, window // _CHUNKS_IN_A_WINDOW, wanted).bit_length() - 1
