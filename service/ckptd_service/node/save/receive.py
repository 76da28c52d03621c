"""Fills slots from gRPC streams: for a client that can't map them, and with other nodes' replicas."""

import functools
from collections.abc import AsyncIterator, Sequence

from ...buffer.slot import Slot
from ...core import records
from ...core.floats import Floats, Scanner
from ..node import Node
from .reserve import Reservations
from .writer import Writer

# Small messages are written in batches, as each handover to a thread costs time. Larger batches measured slower.
_BATCH_BYTES = 1 << 20

Parts = AsyncIterator[bytes | memoryview]


class Receiver:
    def __init__(self, node: Node, reservations: Reservations) -> None:
        self._node = node
        self._reservations = reservations

    async def write(
        self, writer: Writer, slot_id: str, parts: Parts, sizes: Sequence[int], floats: Sequence[Floats]
    ) -> None:
        slot, claim = self._reservations.claimed_slot(writer, slot_id)
        with slot.pinned():
            await self.fill(slot, claim.size, parts, sizes, floats)

    async def fill(
        self, slot: Slot, size: int, parts: Parts, sizes: Sequence[int], floats: Sequence[Floats] = ()
    ) -> None:
        """It checksums chunks of these `sizes` and scans `floats` on the way, while they are in the CPU's cache."""
        slot.arrived, cutter = [], records.Cutter(sizes, with_crc=self._node.store.wants_crc32)
        scanner = Scanner(floats)
        batch: list[bytes | memoryview] = []
        written = received = 0
        async for data in parts:
            received += len(data)
            if received > size:
                raise ValueError(f"the stream is longer than the {size} bytes that were reserved.")
            batch.append(data)
            if received - written >= _BATCH_BYTES:
                await self._node.pools.cpu.run(functools.partial(slot.write, written, batch, cutter, scanner))
                batch, written = [], received
        await self._node.pools.cpu.run(functools.partial(slot.write, written, batch, cutter, scanner))
        slot.arrived, slot.scanned = cutter.chunks, scanner
