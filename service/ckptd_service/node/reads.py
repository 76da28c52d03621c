"""The checkpoints that clients and other nodes are reading."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence

from ..buffer.slot import Slot
from ..core.records import Contact
from ..errors import NotFound
from ..stores import TRANSFERS
from .node import Node
from .opened import Fetched, Index, Opened, Source, check_positions
from .peers import Outline, Question, ShardIndex
from .surveys import Surveys


class Reads:
    def __init__(self, node: Node, surveys: Surveys) -> None:
        self._node = node
        self._surveys = surveys
        self._opened: dict[tuple[str, str], Opened] = {}
        self._turns = asyncio.Semaphore(TRANSFERS)
        self._releasing: set[asyncio.Task[None]] = set()

    @property
    def active(self) -> bool:
        return bool(self._opened or self._releasing)

    @contextlib.contextmanager
    def _using(self, run: str, id: str) -> Iterator[Opened]:
        if (run, id) not in self._opened:
            self._opened[run, id] = Opened(self._node, self._surveys, run, id, self._turns)
        opened = self._opened[run, id]
        opened.users += 1
        try:
            yield opened
        finally:
            opened.users -= 1
            if not opened.users:
                del self._opened[run, id]
                opened.close()
                if lease := opened.lease:
                    self._releasing.add(lease.task)
                    lease.task.add_done_callback(self._releasing.discard)
                self._node.changed.fire()

    async def released(self, timeout: float) -> None:
        """Wait for the holds of readers that have finished to leave the store."""
        if self._releasing:
            await asyncio.wait(self._releasing, timeout=timeout)

    @contextlib.asynccontextmanager
    async def open(self, run: str, id: str, guide: Contact | None) -> AsyncIterator[Outline]:
        """Keep the checkpoint's slots from reuse, and its objects from deletion."""
        with self._using(run, id) as opened, contextlib.ExitStack() as pins:
            if guide and guide.node != self._node.peers.node:
                opened.guide = guide
            for slot in opened.slots().values():
                pins.enter_context(slot.pinned())
            opened.pins += 1
            try:
                yield await opened.outline()
            finally:
                opened.pins -= 1

    async def index(self, run: str, id: str, rank: int) -> Index:
        with self._using(run, id) as opened:
            await opened.outline()
            return await opened.index(rank)

    async def read(self, run: str, id: str, rank: int, positions: Sequence[int]) -> AsyncGenerator[Fetched]:
        with self._using(run, id) as opened:
            await opened.outline()
            async with contextlib.aclosing(opened.read(rank, positions)) as chunks:
                async for fetched in chunks:
                    yield fetched

    async def stage(
        self, run: str, id: str, rank: int, positions: Sequence[int], reader: str
    ) -> tuple[str, Source] | None:
        with self._using(run, id) as opened:
            await opened.outline()
            return await opened.stage(rank, positions, reader)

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
                yield await self._node.pools.cpu.run(functools.partial(slot.copy_chunk, position))
