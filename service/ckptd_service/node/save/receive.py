"""Fills slots from gRPC streams, for a client that can't map them."""

import errno
import functools
from collections.abc import AsyncIterator, Sequence

from ...buffer.slot import Slot
from ...core import records
from ...core.floats import Floats, Scanner
from ...errors import BufferFull, SlotGone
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


async def fill_places(node: Node, slot: Slot, parts: AsyncIterator[tuple[int, bytes | memoryview]]) -> None:
    """Write each part at its offset. It is for a client that sends its shard a few chunks at a time."""

    def write(offset: int, data: bytes | memoryview) -> None:
        with slot.writing() as file:
            file.write(offset, data)

    try:
        with slot.pinned():
            async for offset, data in parts:
                if offset + len(data) > slot.capacity:
                    raise ValueError(f"the stream reaches beyond the slot's {slot.capacity} bytes.")
                await node.pools.cpu.run(functools.partial(write, offset, data))
    except OSError as error:
        raise (SlotGone if error.errno == errno.ENOENT else BufferFull)(f"{slot.path}: {error.strerror}.") from None
