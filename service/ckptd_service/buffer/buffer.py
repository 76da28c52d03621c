"""A node's buffer: its slots in memory, and those in the spill folder."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

from ..config import Settings
from ..core.records import TeamRecord
from .kept import KeptRecords
from .pool import InThread, Owner, Pool
from .slot import Slot
from .tiers import Room


class Buffer:
    """A filled slot is the same to its users, whichever pool it is in. Only the event loop may touch it."""

    def __init__(self, settings: Settings, slots: Sequence[Slot], in_thread: InThread) -> None:
        folder, spill = settings.buffer_dir, settings.spill_dir
        self.memory = Pool(folder, settings, slots, in_thread)
        self.spill = Pool(spill, settings, slots, in_thread, is_spill=True) if spill else None
        self.cache = self.memory.cache
        self.pools = [self.memory, self.spill] if self.spill else [self.memory]
        self.room = Room(settings.buffer_size, settings.spill_size)
        self.slots: Mapping[str, Slot] = (
            ChainMap(self.memory.slots, self.spill.slots) if self.spill else self.memory.slots
        )
        # Why the spill folder could not take a shard, until it has taken one again.
        self.spill_error = ""
        # Who else takes part in each attempt that spans nodes, for as long as that has work left.
        self.teams = KeptRecords(folder, ".team", TeamRecord, lambda team: (team.run, team.attempt.id))

    def stop_spilling(self, why: str) -> None:
        """For a disk that has taken writes and lost them. Each further shard there would fail only after its save."""
        self.room, self.spill_error = Room(self.room.memory), why

    def pool_of(self, slot: Slot) -> Pool:
        return self.spill if self.spill and slot.is_spilled else self.memory

    def holding(self, run: str, checkpoint: str) -> dict[int, Slot]:
        """The sealed slots of a checkpoint, by rank."""
        return {
            slot.seal.shard.rank: slot
            for slot in self.slots.values()
            if slot.seal and slot.seal.shard.checkpoint == checkpoint and slot.seal.run == run
        }

    def owned_by(self, owner: Owner) -> Iterator[Slot]:
        return (slot for slot in self.slots.values() if slot.owner == owner)

    def remove(self, slot: Slot) -> bool:
        """Returns false, and keeps the slot, while a client is writing to it."""
        return self.pool_of(slot).remove(slot)
