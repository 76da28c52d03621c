"""A shard's way into the buffer: reserve, write, seal."""

import asyncio
import contextlib
import functools
import itertools
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from ckptd_proto import text
from ckptd_proto.names import step_of

from ..buffer import budget, files
from ..buffer.slot import Claim, Slot
from ..core import records
from ..core.messages import LEFT
from ..core.records import Chunk, SealRecord, Shard
from ..errors import BufferFull, Corrupt, NoRoom, SlotGone
from .node import Node
from .part import Part
from .pools import CPU_THREADS
from .tasks import let_run

# One to keep the newest checkpoint, and one to take the next.
_WARM_SLOTS = 2
# Clients release their locks without a word, so a wait for room also looks now and then.
_LOOK_AGAIN = 0.1
_REGISTRATION_PATIENCE = 1.0
# Ranks that are merely out of step make each other wait for less than this.
_STARVED_AFTER = 1.0


Parts = AsyncIterator[bytes | memoryview]


@dataclass(frozen=True)
class Writer:
    attempt: Part
    rank: int
    client: str

    @property
    def owner(self) -> tuple[str, int]:
        return self.attempt.run, self.rank


class Saves:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._buffer = node.buffer
        self._sealing: dict[tuple[str, str, int], asyncio.Task[None]] = {}

    async def prepare(self, writer: Writer, size: int, growth: int) -> list[Slot]:
        self._buffer.check_fits(size, writer.attempt.seats)
        share = self._node.share(writer.attempt)
        size = max(size, min(size + growth, budget.largest(share)))
        slots = []
        with contextlib.ExitStack() as pins:
            # What a restore may be about to read stays where it is.
            for slot in self._buffer.slots.values():
                if self._node.use(slot) is budget.Use.CACHE:
                    pins.enter_context(slot.pinned())
            for _ in range(_WARM_SLOTS):
                if taken := await self._buffer.take(writer.owner, size, 0, share, self._node.use):
                    pins.enter_context(taken.pinned())
                    slots.append(taken)
        return slots

    async def reserve(self, writer: Writer, id: str, size: int, label_bytes: int, patience: float) -> Slot:
        attempt, extra = writer.attempt, budget.extra_for(size, label_bytes)
        self._node.start(attempt)
        self._buffer.check_fits(size, attempt.seats, extra)
        for slot in self._claimed(writer, id):
            # The call is being repeated, as its answer was lost or the slot turned out unusable.
            if not slot.pins:
                self._buffer.remove(slot)

        def check() -> None:
            attempt.check_not_fenced()
            if time.monotonic() >= deadline:
                raise NoRoom(
                    f"step {step_of(id)} ({text.size(size)}) found no room in the buffer of "
                    f"{text.size(self._buffer.size)} after {patience:.0f} s: {self._hold_up(attempt)}"
                )

        deadline = time.monotonic() + patience
        attempt.check_not_fenced()
        attempt.saving(writer.rank, id, size)
        slot = await self._take(attempt, writer.rank, size, extra, check)
        slot.claim = Claim(attempt.record.id, id, writer.client, size, time.monotonic())
        if attempt.coordinator is None:
            attempt.report()
        return slot

    async def _take(self, attempt: Part, rank: int, size: int, extra: int, check: Callable[[], None]) -> Slot:
        """Wait for an empty slot, for as long as `check` does not raise. The caller claims or pins it at once."""
        began, starved = time.monotonic(), False
        try:
            while True:
                self._node.tidy()
                if slot := await self._buffer.take(
                    (attempt.run, rank), size, extra, self._node.share(attempt), self._node.use
                ):
                    return slot
                if not starved and time.monotonic() - began > _STARVED_AFTER:
                    starved, attempt.starved = True, attempt.starved + 1
                    attempt.report()
                check()
                await self._node.changed.wait(_LOOK_AGAIN)
                attempt.check_not_fenced()
        finally:
            if starved:
                attempt.starved -= 1
                attempt.report()

    def _hold_up(self, own: Part) -> str:
        for attempt in (own, *self._node.attempts.values()):
            for checkpoint in attempt.unsettled:
                what = f"step {checkpoint.step}" + ("" if attempt.run == own.run else f" of run {attempt.run!r}")
                if attempt.notice:
                    return f"{what} is held up, as {attempt.notice}"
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

    def _own(self, writer: Writer, slot_id: str) -> tuple[Slot, Claim]:
        slot = self._buffer.slots.get(slot_id)
        if slot and slot.claim and slot.claim.client == writer.client and not slot.pins:
            if slot.is_whole():
                return slot, slot.claim
            self._buffer.remove(slot)
        raise SlotGone(f"slot {slot_id[:40]!r} is not reserved for this client. Reserve one first.")

    async def write(self, writer: Writer, slot_id: str, parts: Parts, sizes: Sequence[int]) -> None:
        slot, claim = self._own(writer, slot_id)
        with slot.pinned():
            await self._fill(slot, claim.size, parts, sizes)

    async def _fill(self, slot: Slot, size: int, parts: Parts, sizes: Sequence[int]) -> None:
        """It checksums chunks of these `sizes` on the way, while they are in the CPU's cache."""
        slot.arrived, offset = [], 0
        cutter = records.Cutter(sizes)
        with open(slot.path, "r+b", buffering=0, opener=files.opener) as file:
            async for data in parts:
                if offset + len(data) > size:
                    raise ValueError(f"the stream is longer than the {size} bytes that were reserved.")
                if os.pwrite(file.fileno(), data, offset) < len(data):
                    raise BufferFull(f"the volume that holds {self._buffer.folder} is full. Enlarge it.")
                cutter.feed(data)
                offset += len(data)
        slot.arrived = cutter.chunks

    async def keep_replica(self, seal: SealRecord, parts: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        """Take in a copy of another node's shard. It answers once to ask for the bytes, and once when it has them."""
        attempt, id, rank = self._node.attempt(seal.run, seal.shard.attempt), seal.shard.checkpoint, seal.shard.rank
        size = sum(chunk.size for chunk in seal.chunks)

        def is_needed() -> bool:
            return not attempt.is_settled(id) and rank not in self._buffer.holding(seal.run, id)

        if is_needed():
            extra = budget.extra_for(size, seal.shard.label_bytes)
            self._buffer.check_fits(size, attempt.seats, extra)
            self._node.start(attempt)
            slot = await self._take(attempt, rank, size, extra, lambda: None)
            with slot.pinned():
                yield b"send"
                await self._fill(slot, size, parts, [chunk.size for chunk in seal.chunks])
                await self._checksum(slot, seal.chunks)
                if is_needed():
                    copy = seal.model_copy(update={"replica": True})
                    attempt.hold(slot, copy, await self._record(slot, copy))
            attempt.report()
        yield b""

    async def seal(self, writer: Writer, slot_id: str, shard: Shard, chunks: Sequence[Chunk]) -> None:
        """`chunks` have an empty digest unless the client took one."""
        key = writer.attempt.run, shard.checkpoint, shard.rank
        if key not in self._sealing:
            # A task of its own, so that the shard is sealed even if the trainer dies now.
            self._sealing[key] = asyncio.create_task(self._seal(writer, slot_id, shard, chunks))
            let_run(self._sealing[key], lambda: self._sealing.pop(key))
        await asyncio.shield(self._sealing[key])

    async def _seal(self, writer: Writer, slot_id: str, shard: Shard, chunks: Sequence[Chunk]) -> None:
        attempt, id = writer.attempt, shard.checkpoint
        if attempt.is_settled(id) or shard.rank in self._buffer.holding(attempt.run, id):
            self._unclaim(writer, id)
            return
        size = sum(chunk.size for chunk in chunks)
        survivor = self._buffer.slots.get(slot_id)
        if survivor and not survivor.owner[0] and size <= survivor.capacity:
            # The client was writing it when this sidecar started.
            survivor.owner = writer.owner
            survivor.claim = Claim(attempt.record.id, id, writer.client, size, time.monotonic())
        slot, claim = self._own(writer, slot_id)
        if (claim.checkpoint, claim.size) != (id, size):
            raise ValueError(
                f"slot {slot_id} was reserved for {claim.size} bytes of {claim.checkpoint}, not {size} of {id}."
            )
        shard.check(chunks)
        self._node.start(attempt)
        with slot.pinned():
            seal = SealRecord(
                store=self._node.settings.store,
                run=attempt.run,
                client=writer.client,
                shard=shard,
                chunks=await self._checksum(slot, chunks),
            )
            await self._await_registration(attempt)
            piece_list = await self._record(slot, seal)
        self._unclaim(writer, id)
        attempt.hold(slot, seal, piece_list)
        attempt.report()

    async def _checksum(self, slot: Slot, chunks: Sequence[Chunk]) -> tuple[Chunk, ...]:
        sizes = [chunk.size for chunk in chunks]
        ranges = list(zip([0, *itertools.accumulate(sizes)], sizes, strict=False))
        each = max(4, -(-len(ranges) // CPU_THREADS))
        work = (functools.partial(slot.digests, ranges[at : at + each]) for at in range(0, len(ranges), each))
        arrived, slot.arrived = slot.arrived, []
        if [size for size, _ in arrived] == sizes and all(chunk.digest for chunk in chunks):
            digests = [digest for _, digest in arrived]
        else:
            digests = list(itertools.chain(*await asyncio.gather(*map(self._node.pools.cpu.run, work))))
        for chunk, digest, (offset, _) in zip(chunks, digests, ranges, strict=True):
            if chunk.digest and chunk.digest != digest:
                raise Corrupt(f"the chunk at byte {offset} of the shard changed on its way to the sidecar.")
        return tuple(chunk._replace(digest=digest) for chunk, digest in zip(chunks, digests, strict=True))

    async def _await_registration(self, attempt: Part) -> None:
        """Give the store a moment to say that a first save comes too late. An outage must not hold it up."""
        if attempt.checkpoints or (coordinator := attempt.coordinator) is None:
            return
        if attempt.has_rank(0):
            await self._node.changed.until(lambda: coordinator.registered or attempt.trouble, _REGISTRATION_PATIENCE)
        if not attempt.checkpoints:
            attempt.check_not_fenced()

    async def _record(self, slot: Slot, seal: SealRecord) -> bytes:
        """Write the seal record, and return the shard's list of pieces."""
        sealed = Slot(slot.path, slot.capacity, slot.owner)
        sealed.set_seal(seal)
        piece_list = await self._node.pools.cpu.run(lambda: sealed.read(*seal.shard.pieces))
        try:
            await self._node.pools.cpu.run(lambda: slot.write_seal(seal))
        except OSError as error:
            raise BufferFull(f"can't write to {self._buffer.folder}: {error.strerror}. Check its volume.") from None
        slot.set_seal(seal)
        return piece_list

    def _unclaim(self, writer: Writer, id: str) -> None:
        for slot in self._claimed(writer, id):
            slot.claim = None

    def abandon(self, writer: Writer, id: str, error: str, message: str) -> None:
        attempt = writer.attempt
        if (id, writer.rank) in attempt.summaries or (attempt.run, id, writer.rank) in self._sealing:
            return
        self._unclaim(writer, id)
        attempt.reach(writer.rank, id)
        attempt.saving(writer.rank, id, 0)
        attempt.blame(writer.rank, message)
        attempt.fail(id, error, f"step {step_of(id)} was not saved, as it failed on rank {writer.rank}: {message}")

    def leave(self, writer: Writer) -> None:
        if not any(rank == writer.rank and run == writer.attempt.run for run, _, rank in self._sealing):
            writer.attempt.reach(writer.rank, LEFT)
            writer.attempt.report()
