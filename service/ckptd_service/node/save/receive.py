"""Fills slots from gRPC streams, for a client that can't map them."""

import functools
from collections.abc import AsyncIterator, Sequence

from ...buffer.slot import Slot
from ...core import records
from ...core.floats import Floats, Scanner
from ..node import Node

# Small messages are written in batches, as each handover to a thread costs time. Larger batches measured slower.
_BATCH_BYTES = 1 << 20

Parts = AsyncIterator[bytes | memoryview]


async def fill(node: Node, slot: Slot, size: int, parts: Parts, sizes: Sequence[int], floats: Sequence[Floats]) -> None:
    """Write up to `size` bytes. It checksums chunks of `sizes` and scans `floats` while they are in the cache."""
    slot.arrived, cutter = [], records.Cutter(sizes, with_crc=node.store.wants_crc32)
    scanner = Scanner(floats)
    batch: list[bytes | memoryview] = []
    written = received = 0
    with slot.pinned():
        async for data in parts:
            received += len(data)
            if received > size:
                raise ValueError(f"the stream is longer than the {size} bytes that were reserved.")
            batch.append(data)
            if received - written >= _BATCH_BYTES:
                await node.pools.cpu.run(functools.partial(slot.write, written, batch, cutter, scanner))
                batch, written = [], received
        await node.pools.cpu.run(functools.partial(slot.write, written, batch, cutter, scanner))
    slot.arrived, slot.scanned = cutter.chunks, scanner
