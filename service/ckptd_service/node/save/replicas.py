"""Takes in copies of other nodes' shards. Chunks that an earlier copy has are not sent again."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from ckptd_common.chunks import offsets

from ...buffer.chunk_file import ChunkFile, Span
from ...buffer.slot import Slot
from ...core import records
from ...core.records import SealRecord
from ...errors import Corrupt
from ...transfer.kinds import Receive
from ...transfer.together import wait_for_all
from ...typed_json import dump
from ..node import Node
from ..peers.protocol import Wanted
from ..runtime.pools import CPU_THREADS
from .reserve import Reservations, Wish
from .seal import Sealer
from .writer import Writer


class Replicas:
    def __init__(self, node: Node, reservations: Reservations, sealer: Sealer) -> None:
        self._node = node
        self._buffer = node.buffer
        self._reservations = reservations
        self._sealer = sealer

    @contextlib.asynccontextmanager
    async def _slot_for(self, seal: SealRecord) -> AsyncIterator[Slot | None]:
        """A slot to fill, which is sealed afterwards. `None` if the copy is not needed."""
        id, rank = seal.shard.checkpoint, seal.shard.rank
        attempt, size = self._node.attempt(seal.run, seal.shard.attempt), sum(chunk.size for chunk in seal.chunks)

        def is_needed() -> bool:
            return not attempt.checkpoints.is_settled(id) and rank not in self._buffer.holding(seal.run, id)

        if not is_needed():
            yield None
            return
        self._node.start(attempt)
        self._node.engine.workers.expect(size * attempt.seats)
        slot = await self._reservations.take_for_replica(
            Writer(attempt, rank, seal.client), Wish(id, size, seal.shard.label_bytes)
        )
        with slot.pinned():
            yield slot
            if is_needed():
                copy = seal.model_copy(update={"replica": True})
                attempt.add_shard(copy, await self._sealer.write_record(slot, copy))

    async def keep(self, requests: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        """Answers `COPY`: once with the chunks that it lacks, and once when it has them."""
        seal = records.decode(SealRecord, await anext(requests, b""), "the replica's record")
        owner = seal.run, seal.shard.rank
        # The slot that it gets loses its seal, but not its bytes.
        earlier = {slot: slot.seal for slot in self._buffer.owned_by(owner) if slot.seal}
        async with self._slot_for(seal) as slot:
            if slot:
                spans = _spans(seal)
                with slot.writing() as file:
                    lacking = await self._take_known(slot, file, spans, earlier.get(slot))
                    async with self._node.bulk.expecting(Receive, file, [spans[at] for at in lacking]) as sent:
                        yield dump(Wanted(sent.ticket, tuple(lacking)))
                        await anext(requests, b"")
                        await sent.await_all()
        yield b""

    async def _take_known(
        self, slot: Slot, file: ChunkFile, spans: Sequence[Span], before: SealRecord | None
    ) -> list[int]:
        """Fill in, and verify, the chunks that this node has. Returns the positions of the others."""
        in_place, taken = set(_spans(before) if before else ()), set[int]()
        newest = max(
            (other for other in self._buffer.owned_by(slot.owner) if other.seal),
            key=lambda other: other.seal.shard.checkpoint if other.seal else "",
            default=None,
        )
        with contextlib.ExitStack() as stack:
            known: dict[str, tuple[ChunkFile, Span]] = {}
            if newest:
                with contextlib.suppress(Corrupt):
                    stack.enter_context(newest.pinned())
                    source = stack.enter_context(newest.reading())
                    known = {span.digest: (source, span) for span in newest.spans(range(len(newest.chunks)))}
            found = [
                (position, *((file, span) if span in in_place else known[span.digest]))
                for position, span in enumerate(spans)
                if span in in_place or (span.digest in known and known[span.digest][1].size == span.size)
            ]

            def take(some: Sequence[tuple[int, ChunkFile, Span]]) -> None:
                taken.update([at for at, source, span in some if file.take_from(source, span, spans[at].offset)])

            # Half of the threads, so that this node's own seals are not held up.
            threads = min(len(found), max(1, CPU_THREADS // 2))
            await wait_for_all(
                self._node.pools.cpu.run(functools.partial(take, found[n::threads])) for n in range(threads)
            )
        return [position for position in range(len(spans)) if position not in taken]


def _spans(seal: SealRecord) -> list[Span]:
    starts = offsets(chunk.size for chunk in seal.chunks)
    return [Span(starts[at], chunk.size, chunk.digest) for at, chunk in enumerate(seal.chunks)]
