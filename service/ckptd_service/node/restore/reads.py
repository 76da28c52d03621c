"""The checkpoints that clients and other nodes are reading."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence

from ...buffer.slot import Slot
from ...core.records import Contact
from ...errors import NotFound
from ...stores import TRANSFERS
from ...transfer.jobs import Send
from ..node import Node
from ..runtime.peer_protocol import Outline, Question, ShardIndex, dump
from .locator import ShardLocator
from .reader import CheckpointReader, Fetched, Index, check_positions
from .staging import Staged


class Reads:
    def __init__(self, node: Node, locator: ShardLocator) -> None:
        self._node = node
        self._locator = locator
        self._readers: dict[tuple[str, str], CheckpointReader] = {}
        self._turns = asyncio.Semaphore(TRANSFERS // 2)
        self._releasing: set[asyncio.Task[None]] = set()

    @property
    def active(self) -> bool:
        return bool(self._readers or self._releasing)

    @contextlib.contextmanager
    def _using(self, run: str, id: str) -> Iterator[CheckpointReader]:
        if (run, id) not in self._readers:
            self._readers[run, id] = CheckpointReader(self._node, self._locator, run, id, self._turns)
        reader = self._readers[run, id]
        reader.users += 1
        try:
            yield reader
        finally:
            reader.users -= 1
            if not reader.users:
                del self._readers[run, id]
                reader.close()
                if hold := reader.hold:
                    self._releasing.add(hold.task)
                    hold.task.add_done_callback(self._releasing.discard)
                self._node.context.room.fire()

    async def released(self, timeout: float) -> None:
        """Wait for the holds of readers that have finished to leave the store."""
        if self._releasing:
            await asyncio.wait(self._releasing, timeout=timeout)

    @contextlib.asynccontextmanager
    async def open(self, run: str, id: str, guide: Contact | None) -> AsyncIterator[Outline]:
        """Keep the checkpoint's slots from reuse, and its objects from deletion."""
        with self._using(run, id) as reader, contextlib.ExitStack() as pins:
            if guide and guide.node != self._node.peers.node:
                reader.guide = guide
            for slot in reader.slots().values():
                pins.enter_context(slot.pinned())
            with reader.pinned():
                yield await reader.outline()

    async def index(self, run: str, id: str, rank: int) -> Index:
        with self._using(run, id) as reader:
            await reader.outline()
            return await reader.index(rank)

    async def read(self, run: str, id: str, rank: int, positions: Sequence[int]) -> AsyncGenerator[Fetched]:
        with self._using(run, id) as reader:
            await reader.outline()
            async with contextlib.aclosing(reader.read(rank, positions)) as chunks:
                async for fetched in chunks:
                    yield fetched

    async def stage(
        self, run: str, id: str, rank: int, positions: Sequence[int], name: str, *, together: bool
    ) -> list[Staged] | None:
        with self._using(run, id) as reader:
            if not reader.pins:
                return None
            await reader.outline()
            return await reader.stage(rank, positions, name, together=together)

    def _slot(self, asked: Question) -> tuple[Slot, ShardIndex]:
        slot = self._node.buffer.holding(asked.run, asked.checkpoint).get(asked.rank)
        if slot is None or slot.seal is None:
            raise NotFound(f"rank {asked.rank}'s shard is no longer in its buffer.")
        return slot, ShardIndex(slot.seal.shard.tree, slot.seal.chunks)

    def index_for_peer(self, asked: Question) -> ShardIndex:
        return self._slot(asked)[1]

    async def read_for_peer(self, asked: Question) -> AsyncGenerator[bytes]:
        slot, index = self._slot(asked)
        check_positions(asked.positions, len(index.chunks))
        with slot.pinned():
            for position in asked.positions:
                await self._node.engine.outward.wait(index.chunks[position].size)
                yield await self._node.pools.cpu.run(functools.partial(slot.copy_chunk, position))

    async def lend_to_peer(self, asked: Question) -> AsyncGenerator[bytes]:
        slot, index = self._slot(asked)
        check_positions(asked.positions, len(index.chunks))
        self._node.engine.workers.expect(slot.capacity)
        with slot.pinned(), slot.reading() as file:
            async with self._node.context.bulk.expecting(Send, file, slot.spans(asked.positions)) as expected:
                yield dump(expected.ticket)
                await asyncio.Event().wait()
