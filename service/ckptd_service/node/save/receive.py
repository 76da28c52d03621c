"""Fills slots from gRPC streams: for a client that can't map them, and with other nodes' replicas."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from ...buffer import budget
from ...buffer.slot import Slot
from ...core import records
from ...core.records import SealRecord
from ..node import Node
from .reserve import Reservations
from .seal import Sealer
from .writer import Writer

# Small messages are written in batches, as each handover to a thread costs time. Larger batches measured slower.
_BATCH_BYTES = 1 << 20

Parts = AsyncIterator[bytes | memoryview]


class Receiver:
    def __init__(self, node: Node, reservations: Reservations, sealer: Sealer) -> None:
        self._node = node
        self._reservations = reservations
        self._sealer = sealer

    async def write(self, writer: Writer, slot_id: str, parts: Parts, sizes: Sequence[int]) -> None:
        slot, claim = self._reservations.claimed_slot(writer, slot_id)
        with slot.pinned():
            await self._fill(slot, claim.size, parts, sizes)

    async def _fill(self, slot: Slot, size: int, parts: Parts, sizes: Sequence[int]) -> None:
        """It checksums chunks of these `sizes` on the way, while they are in the CPU's cache."""
        slot.arrived, cutter = [], records.Cutter(sizes)
        batch: list[bytes | memoryview] = []
        written = received = 0
        async for data in parts:
            received += len(data)
            if received > size:
                raise ValueError(f"the stream is longer than the {size} bytes that were reserved.")
            batch.append(data)
            if received - written >= _BATCH_BYTES:
                await self._node.pools.cpu.run(functools.partial(slot.write, written, batch, cutter))
                batch, written = [], received
        await self._node.pools.cpu.run(functools.partial(slot.write, written, batch, cutter))
        slot.arrived = cutter.chunks

    async def keep_replica(self, seal: SealRecord, parts: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        """Take in a copy of another node's shard. It answers once to ask for the bytes, and once when it has them."""
        buffer, id, rank = self._node.buffer, seal.shard.checkpoint, seal.shard.rank
        attempt, size = self._node.attempt(seal.run, seal.shard.attempt), sum(chunk.size for chunk in seal.chunks)

        def is_needed() -> bool:
            return not attempt.checkpoints.is_settled(id) and rank not in buffer.holding(seal.run, id)

        if is_needed():
            extra = budget.extra_for(size, seal.shard.label_bytes)
            buffer.check_fits(size, attempt.seats, extra)
            self._node.start(attempt)
            slot = await self._reservations.take(attempt, rank, id, size, extra)
            with slot.pinned():
                yield b"send"
                await self._fill(slot, size, parts, [chunk.size for chunk in seal.chunks])
                await self._sealer.checksum(slot, seal.chunks)
                if is_needed():
                    copy = seal.model_copy(update={"replica": True})
                    attempt.add_shard(slot, copy, await self._sealer.write_record(slot, copy))
            attempt.report()
        yield b""
