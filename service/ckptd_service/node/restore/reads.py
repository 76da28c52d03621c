"""The checkpoints that clients and other nodes are reading."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator

from ...buffer.slot import Slot
from ...core.records import Contact
from ...errors import NotFound
from ...repository import download
from ...transfer.kinds import Send
from ...typed_json import dump
from ..node import Node
from ..peers.protocol import Question, ShardIndex
from .locator import ShardLocator
from .reader import CheckpointReader
from .sources import Sources, at_positions


class Reads:
    """Owns a `CheckpointReader` for each checkpoint that some call is using. Only the event loop may touch it."""

    def __init__(self, node: Node, locator: ShardLocator) -> None:
        self._node = node
        self._locator = locator
        self._readers: dict[tuple[str, str], CheckpointReader] = {}
        self._releasing: set[asyncio.Task[None]] = set()

    @property
    def active(self) -> bool:
        return bool(self._readers or self._releasing)

    @contextlib.asynccontextmanager
    async def open(self, run: str, id: str, guide: Contact | None = None) -> AsyncIterator[CheckpointReader]:
        """Keep the checkpoint's slots from reuse, and its objects from deletion.

        Every call that reads does so, as this sidecar may have been restarted since the client's Open.
        """
        if (run, id) not in self._readers:
            self._readers[run, id] = CheckpointReader(self._node, Sources(self._node, self._locator, run, id))
        reader = self._readers[run, id]
        if guide and guide.node != self._node.peers.node:
            reader.sources.guide = guide
        reader.users += 1
        try:
            with contextlib.ExitStack() as pins:
                for slot in reader.sources.slots().values():
                    pins.enter_context(slot.pinned())
                await reader.header()
                yield reader
        finally:
            reader.users -= 1
            if not reader.users:
                del self._readers[run, id]
                reader.windows.close()
                if hold := reader.hold:
                    hold.end()
                    self._releasing.add(hold.task)
                    hold.task.add_done_callback(self._releasing.discard)
                self._node.room.fire()

    async def released(self, timeout: float) -> None:
        """Wait for the holds of readers that have finished to leave the store."""
        if self._releasing:
            await asyncio.wait(self._releasing, timeout=timeout)

    def _slot(self, asked: Question) -> tuple[Slot, ShardIndex]:
        slot = self._node.buffer.holding(asked.run, asked.checkpoint).get(asked.rank)
        if slot is None or slot.seal is None:
            raise NotFound(f"rank {asked.rank}'s shard is no longer in its buffer.")
        at_positions(slot.chunks, asked.positions)
        return slot, ShardIndex(slot.seal.shard.tree, slot.seal.chunks)

    async def index_for_peer(self, asked: Question) -> ShardIndex:
        return self._slot(asked)[1]

    async def verify_for_peer(self, asked: Question) -> None:
        slot, _ = self._slot(asked)
        with slot.pinned():
            for position in asked.positions:
                await self._node.pools.cpu.run(functools.partial(slot.copy_chunk, position))

    async def lend_to_peer(self, asked: Question) -> AsyncGenerator[bytes]:
        slot, _ = self._slot(asked)
        spans = slot.spans(asked.positions)
        # A node that reads only the tree, or a few values, is not worth a worker.
        if sum(span.size for span in spans) >= download.RANGE_BYTES:
            self._node.engine.workers.expect(slot.capacity)
        with slot.pinned(), slot.reading() as file:
            async with self._node.bulk.expecting(Send, file, spans) as expected:
                yield dump(expected.ticket)
                await asyncio.Event().wait()
