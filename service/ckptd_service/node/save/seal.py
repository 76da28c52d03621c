"""Seals a filled slot: checksums it, checks its health, writes its seal record, and gives the shard to its attempt."""

import asyncio
import functools
import itertools
import math
import time
from collections.abc import Sequence

from ckptd_common.chunks import offsets

from ...buffer.slot import Claim, Slot
from ...core.floats import Floats, Hit, Scanner
from ...core.records import Checked, Chunk, SealRecord, Shard
from ...errors import BufferFull, Corrupt
from ..attempt.runner import AttemptRunner
from ..node import Node
from ..runtime.pools import CPU_THREADS
from .examine import AskedChecks, examine
from .passing import despite_passing_errors
from .reserve import Reservations
from .through.shards import ThroughShards
from .writer import Writer


class Sealer:
    def __init__(self, node: Node, reservations: Reservations, through: ThroughShards) -> None:
        self._node = node
        self._buffer = node.buffer
        self._reservations = reservations
        self._through = through
        # The seals that are under way, by run, checkpoint and rank.
        self._sealing: dict[tuple[str, str, int], asyncio.Task[Checked | None]] = {}

    async def seal(
        self, writer: Writer, slot_id: str, shard: Shard, chunks: Sequence[Chunk], checks: AskedChecks | None
    ) -> Checked | None:
        """Returns what `checks` have found. `chunks` have an empty digest unless the client took one."""
        attempt, key = writer.attempt, (writer.attempt.run, shard.checkpoint, shard.rank)
        if key not in self._sealing:
            # A task of its own, so that the shard is sealed even if the trainer dies now.
            work = self._seal(writer, slot_id, shard, chunks, checks)
            self._sealing[key] = self._node.tasks.detach("sealing", attempt.run, work)
            self._sealing[key].add_done_callback(lambda _: self._sealing.pop(key))
        checked = await asyncio.shield(self._sealing[key])
        # If this was the last shard, a read that follows the answer must find the checkpoint.
        await attempt.await_checks()
        return checked

    async def seal_through(
        self, writer: Writer, slot_id: str, shard: Shard, checks: AskedChecks | None, patience: float
    ) -> tuple[Checked | None, bool]:
        """As `seal`, for a shard that is written through. It also returns whether that has ended."""
        attempt, id = writer.attempt, shard.checkpoint
        if (found := self._through.find(writer, slot_id, id)) and not await found.seal(shard, checks, patience):
            return None, False
        if (id, shard.rank) not in attempt.shards.summaries:
            # An earlier sidecar may have got it to the store. The rank's Watch call will say what has become of it.
            attempt.note_sealed(shard.rank, [id])
            self._node.start(attempt)
        await attempt.await_checks()
        return self._through.checked(writer, id), True

    async def _seal(
        self, writer: Writer, slot_id: str, shard: Shard, chunks: Sequence[Chunk], checks: AskedChecks | None
    ) -> Checked | None:
        attempt, id, context = writer.attempt, shard.checkpoint, self._node
        earlier = self._buffer.holding(attempt.run, id).get(shard.rank)
        if earlier or attempt.checkpoints.is_settled(id):
            self._reservations.unclaim(writer, id)
            # The rank never heard that it was sealed, so its Watch call has not asked what became of it.
            attempt.note_sealed(shard.rank, [id])
            self._node.start(attempt)
            return earlier.seal.shard.checked if earlier and earlier.seal else None
        slot = self._slot_to_seal(writer, slot_id, id, sum(chunk.size for chunk in chunks))
        shard.check(chunks)
        self._node.start(attempt)
        self._node.engine.workers.expect(slot.capacity * attempt.seats)
        pool = self._buffer.pool_of(slot)
        with slot.pinned():
            one_pass = functools.partial(self._checksum, slot, chunks, checks.floats if checks else ())
            chunks, crcs, hits = await despite_passing_errors(context, pool, one_pass, math.inf)
            if checks:
                look = functools.partial(context.pools.cpu.run, functools.partial(examine, slot, shard, checks, hits))
                checked = await despite_passing_errors(context, pool, look, math.inf)
                shard = shard.model_copy(update={"checked": checked})
            store = self._node.settings.store
            seal = SealRecord(store=store, run=attempt.run, client=writer.client, shard=shard, chunks=chunks, crcs=crcs)
            await self._await_registration(attempt)
            piece_list = await self.write_record(slot, seal)
        self._reservations.unclaim(writer, id)
        attempt.add_shard(seal, piece_list)
        return shard.checked

    def _slot_to_seal(self, writer: Writer, slot_id: str, id: str, size: int) -> Slot:
        survivor = self._buffer.slots.get(slot_id)
        if survivor and not survivor.owner[0] and size <= survivor.capacity:
            # The client was writing it when this sidecar started.
            survivor.owner = writer.owner
            survivor.claim = Claim(writer.attempt.record.id, id, writer.client, size, time.monotonic())
        slot, claim = self._reservations.claimed_slot(writer, slot_id)
        if (claim.checkpoint, claim.size) != (id, size):
            raise ValueError(
                f"slot {slot_id} was reserved for {claim.size} bytes of {claim.checkpoint}, not {size} of {id}."
            )
        return slot

    async def _checksum(
        self, slot: Slot, chunks: Sequence[Chunk], floats: Sequence[Floats]
    ) -> tuple[tuple[Chunk, ...], tuple[int, ...], list[Hit]]:
        """In one pass: the chunks with their digests, their CRCs if the store checks those, and any NaN or Inf.

        Raises `Corrupt` if a chunk differs from a digest that came with it.
        """
        sizes, with_crc = [chunk.size for chunk in chunks], self._node.store.wants_crc32
        ranges = list(zip(offsets(sizes), sizes, strict=False))
        each = max(4, -(-len(ranges) // CPU_THREADS))
        arrived, scanned, slot.arrived, slot.scanned = slot.arrived, slot.scanned, [], None
        is_summed = [size for size, *_ in arrived] == sizes and all(chunk.digest for chunk in chunks)
        if is_summed and scanned and list(scanned.stretches) == list(floats):
            sums, scanners = [(digest, crc) for _, digest, crc in arrived], [scanned]
        else:
            parts = [(ranges[at : at + each], Scanner(floats)) for at in range(0, len(ranges), each)]
            work = (functools.partial(slot.sums, some, scanner, with_crc) for some, scanner in parts)
            sums = list(itertools.chain(*await asyncio.gather(*map(self._node.pools.cpu.run, work))))
            scanners = [scanner for _, scanner in parts]
        for chunk, (digest, _), (offset, _) in zip(chunks, sums, ranges, strict=True):
            if chunk.digest and chunk.digest != digest:
                raise Corrupt(f"the chunk at byte {offset} of the shard changed on its way to the sidecar.")
        digested = tuple(chunk._replace(digest=digest) for chunk, (digest, _) in zip(chunks, sums, strict=True))
        hits = [hit for scanner in scanners for hit in scanner.hits]
        return digested, tuple(crc for _, crc in sums) if with_crc else (), hits

    async def _await_registration(self, attempt: AttemptRunner) -> None:
        """Give the store a moment to say that a first save comes too late. An outage must not hold it up."""
        if attempt.checkpoints or (leading := attempt.leading) is None:
            return
        if 0 in attempt.ranks.known:
            patience = self._node.settings.waits.registration
            await attempt.changed.until(lambda: leading.is_registered or attempt.trouble, patience)
        if not attempt.checkpoints:
            attempt.check_not_fenced()

    async def write_record(self, slot: Slot, seal: SealRecord) -> bytes:
        """Write the seal record, and return the shard's list of pieces."""
        # The slot itself must not look sealed before its record is written.
        sealed = Slot(slot.path, slot.capacity, slot.owner)
        sealed.set_seal(seal)

        def write() -> bytes:
            piece_list = sealed.read(*seal.shard.pieces)
            slot.write_seal(seal)
            return piece_list

        if slot.is_spilled:
            await self._sync(slot)
        node, pool = self._node, self._buffer.pool_of(slot)
        piece_list = await despite_passing_errors(node, pool, lambda: node.pools.cpu.run(write), math.inf)
        slot.set_seal(seal)
        slot.keep_open()
        return piece_list

    async def _sync(self, slot: Slot) -> None:
        """It is not tried again, as the kernel reports a failed write only once."""
        try:
            await self._node.pools.transfers.run(slot.sync)
        except OSError as error:
            self._buffer.stop_spilling(
                f"the disk of the spill folder {slot.path.parent} has failed: {error.strerror}. "
                "No more shards go there. Check it, and restart the sidecar."
            )
            raise BufferFull(self._buffer.spill_error) from None
        if self._buffer.room.spill:
            self._buffer.spill_error = ""

    def abandon(self, writer: Writer, id: str, message: str) -> None:
        """Fail a checkpoint for which this rank will send no shard, unless it already has."""
        attempt = writer.attempt
        through = self._through.of_save(writer, id)
        is_sealing = (attempt.run, id, writer.rank) in self._sealing or any(shard.is_sealed for shard in through)
        if is_sealing or (id, writer.rank) in attempt.shards.summaries:
            return
        for shard in through:
            shard.stop()
        self._reservations.unclaim(writer, id)
        attempt.abandon(writer.rank, id, "unspecified", message)

    def leave(self, writer: Writer) -> None:
        """Note that this rank will seal nothing more, unless it is sealing a shard just now."""
        if not any(rank == writer.rank and run == writer.attempt.run for run, _, rank in self._sealing):
            writer.attempt.leave(writer.rank)
