"""The ranks of an attempt that save through this node."""

from dataclasses import dataclass
from typing import NamedTuple

from ..messages import LEFT


class RankCall(NamedTuple):
    """What a rank says of itself in each call, and the time of day."""

    client: str
    at: float
    # How long it waits for anything, which process it is, and how many ranks this node has.
    timeout: float = 0.0
    process: str = ""
    local_ranks: int = 0


@dataclass
class Rank:
    last_call: RankCall
    # The id and size of its newest save.
    checkpoint: str | None = None
    nbytes: int = 0
    # The id of the one before.
    previous: str | None = None
    error: str | None = None


class LocalRanks:
    def __init__(self, world_size: int, now: float) -> None:
        self.known: dict[int, Rank] = {}
        # The rank of each open Watch call. A rank counts as connected for as long as it has one.
        self.watchers: list[int] = []
        self.were_connected = False
        # The last id that each rank has sealed or given up, or `LEFT`.
        self.reached: dict[int, str] = {}
        # How many will come, by the word of those that have.
        self.expected = self._world_size = world_size
        # How many of their saves have long been waiting for room.
        self.starved = 0
        # When one last called or disconnected.
        self.last_seen = now

    @property
    def connected(self) -> set[int]:
        return set(self.watchers)

    @property
    def have_gone(self) -> bool:
        """Whether this sidecar has seen them go. After its own restart, they may just not be back yet."""
        return self.were_connected and not self.watchers

    @property
    def need_flushes(self) -> bool:
        """Whether they are gone, going or out of room, so that `persist_every` should hold nothing back."""
        return not self.watchers or self.starved > 0 or LEFT in self.reached.values()

    def admit(self, number: int, call: RankCall, now: float) -> bool:
        """Note the call, unless another client is that rank already."""
        rank = self.known.setdefault(number, Rank(call))
        if rank.last_call.client != call.client:
            return False
        rank.last_call, self.last_seen, self.expected = call, now, call.local_ranks or self._world_size
        return True

    def note_save(self, rank: int, id: str, nbytes: int) -> None:
        state = self.known[rank]
        if id > (state.checkpoint or ""):
            state.previous = state.checkpoint
        if id >= (state.checkpoint or ""):
            state.checkpoint, state.nbytes = id, nbytes

    def note_reached(self, rank: int, id: str) -> None:
        self.reached[rank] = max(id, self.reached.get(rank, ""))

    def note_error(self, rank: int, message: str) -> None:
        if state := self.known.get(rank):
            state.error = message
