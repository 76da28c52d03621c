"""The nodes that restore a checkpoint together, and which of them is the *home* of each part of it. Pure.

The checkpoint's shards are laid end to end, and cut into one equal stretch for each rank that restores. A stretch's
home is that rank's node. With the layout that was saved, a shard's home is thus the node of its own rank.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from .records import Contact, Member

# How many nodes get the layout from each one that has it.
_FAN_OUT = 8


@dataclass(frozen=True)
class Roster:
    # In the order of their first ranks. A node's *number* is its place here.
    nodes: tuple[Contact, ...]
    # By rank: the number of its node.
    seats: tuple[int, ...]

    def __post_init__(self) -> None:
        if set(self.seats) != set(range(len(self.nodes))) or not self.nodes:
            raise ValueError("each node of a restore must have a rank, and each rank a node.")

    @classmethod
    def of(cls, members: Iterable[Member]) -> "Roster":
        ordered = sorted(members, key=lambda member: member.ranks)
        seats = sorted((rank, number) for number, member in enumerate(ordered) for rank in member.ranks)
        return cls(tuple(member.contact for member in ordered), tuple(number for _, number in seats))

    def home(self, world_size: int, rank: int, share: float = 0.0) -> int:
        """Of the place that lies `share` of the way through the shard of `rank`, one of `world_size`."""
        ranks = len(self.seats)
        return self.seats[min(ranks - 1, (rank * ranks + int(share * ranks)) // world_size)]

    def stand_in(self, home: int, failed: Container[int]) -> int | None:
        """The node that does a home's work. The one before it reads that stretch soonest, so may have it."""
        numbers = ((home - back) % len(self.nodes) for back in range(len(self.nodes)))
        return next((number for number in numbers if number not in failed), None)

    @staticmethod
    def parent(number: int) -> int:
        """The node from which this one gets the layout. The first is its own."""
        return max(0, number - 1) // _FAN_OUT
