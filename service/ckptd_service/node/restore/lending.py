"""What a node gives to others that are reading: from its slots, from its cache, and as a home in their team."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import AsyncGenerator

from ...buffer.slot import Slot
from ...core.roster import Roster
from ...errors import Corrupt, NotFound
from ...repository import download
from ...transfer.kinds import Send
from ...typed_json import dump
from ..node import Node
from ..peers.protocol import Claims, Loan, Loans, Question, Records, ShardIndex
from .reads import Reads
from .sources import at_positions
from .team import Team


class Lending:
    """One method for each such call in `peers/protocol.py`."""

    def __init__(self, node: Node, reads: Reads) -> None:
        self._node = node
        self._reads = reads

    def _slot(self, asked: Question) -> tuple[Slot, ShardIndex]:
        slot = self._node.buffer.holding(asked.run, asked.checkpoint).get(asked.rank)
        if slot is None or slot.seal is None:
            raise NotFound(f"rank {asked.rank}'s shard is no longer in its buffer.")
        at_positions(slot.chunks, asked.positions)
        return slot, ShardIndex(slot.seal.shard.tree, slot.seal.chunks)

    async def index(self, asked: Question) -> ShardIndex:
        return self._slot(asked)[1]

    async def verify(self, asked: Question) -> None:
        slot, _ = self._slot(asked)
        with slot.pinned():
            for position in asked.positions:
                await self._node.pools.cpu.run(functools.partial(slot.copy_chunk, position))

    async def lend(self, asked: Question) -> AsyncGenerator[bytes]:
        slot, _ = self._slot(asked)
        spans = slot.spans(asked.positions)
        # A node that reads only the tree, or a few values, is not worth a worker.
        if sum(span.size for span in spans) >= download.RANGE_BYTES:
            self._node.engine.workers.expect(slot.capacity)
        with slot.pinned(), slot.reading() as file:
            async with self._node.bulk.expecting(Send, file, spans) as expected:
                yield dump(expected.ticket)
                await asyncio.Event().wait()

    async def _team(self, asked: Question) -> Team:
        if team := await (await self._reads.of_restore(asked)).team():
            return team
        raise NotFound("it has not heard who takes part in that restore.")

    async def roster(self, asked: Question) -> Roster:
        return (await self._team(asked)).roster

    async def records(self, asked: Question) -> Records:
        return await (await self._team(asked)).records_for_peer(asked)

    async def claim(self, asked: Question) -> Claims:
        team = await self._team(asked)
        if team.own in team.failed:
            raise NotFound("it has been restarted, and no longer knows who reads what.")
        return team.award(asked)

    async def share(self, asked: Question) -> AsyncGenerator[bytes]:
        """Lend those of the chunks that the cache has, once it has all that it has promised."""
        node, sources = self._node, await self._reads.of_restore(asked)
        found = list(filter(None, (node.buffer.cache.find(asked.run, digest) for digest in asked.digests)))
        while not await self._reads.staging.changed.until(
            lambda: not any(chunk.is_promised for chunk in found), node.waits.peer_read / 3
        ):
            yield dump(Loans(None))
        by_window, loans = defaultdict(list), []
        for chunk in filter(lambda chunk: chunk.source, found):
            by_window[chunk.window].append(chunk.span)
        async with contextlib.AsyncExitStack() as stack:
            for window, spans in by_window.items():
                with contextlib.suppress(Corrupt):
                    file = stack.enter_context(window.opened())
                    expected = await stack.enter_async_context(node.bulk.expecting(Send, file, spans))
                    loans.append(Loan(expected.ticket, tuple(s.digest for s in spans), window in sources.fetched))
            yield dump(Loans(tuple(loans)))
            await asyncio.Event().wait()
