"""One checkpoint that is being read. A chunk that lies in a file of this host is read there, any other by windows."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from ckptd_common.chunks import groups
from ckptd_common.names import attempt_of, step_of
from ckptd_proto.wire import MAX_STAGE_BYTES

from ...buffer import files
from ...buffer.chunk_file import ChunkFile, Span, reading
from ...core.records import body_of
from ...errors import Corrupt, NotFound
from ...repository import download, holds, layouts
from ..node import Node
from ..peers.protocol import Header
from .read_hold import HoldKeeper
from .sources import Located, Source, Sources, at_positions
from .windows import Staged, Windows


def _copy_from_pack(chunk: Located) -> bytes:
    with reading(chunk.file), open(chunk.file, "rb", 0, opener=files.opener) as pack:
        return ChunkFile(pack.fileno(), chunk.file).copy(Span(chunk.offset, chunk.size, chunk.digest))


class CheckpointReader:
    """Shared by the checkpoint's readers on this node. It owns their hold. Only the event loop may touch it."""

    def __init__(self, node: Node, sources: Sources) -> None:
        self.users = 0
        self.sources = sources
        self.windows = Windows(node, sources)
        self.hold: HoldKeeper | None = None
        self._node = node
        self._lock = asyncio.Lock()
        self._header: Header | None = None

    async def header(self) -> Header:
        """Raises unless the checkpoint is complete. From then on the store keeps it, if it is needed from there."""
        async with self._lock:
            self._header = self._header or await self._find_header()
            return self._header

    async def _find_header(self) -> Header:
        run, id = self.sources.run, self.sources.id
        attempt = self._node.attempts.get((run.name, attempt_of(id)))
        known = attempt.checkpoints.get(id) if attempt else None
        slots, damage = self.sources.slots(), None
        shards = [(slot, slot.seal.shard) for _, slot in sorted(slots.items()) if slot.seal]
        complete = (known and known.complete) or any(slot.durable for slot in slots.values())
        if complete and shards and len(shards) == shards[0][1].attempt.world_size:
            try:
                merged = await self._node.pools.cpu.run(
                    lambda: layouts.merge([slot.read(*at.pieces) for slot, at in shards])
                )
                return Header(len(shards), body_of(merged))
            except Corrupt as error:
                damage = error
        if header := await self.sources.header_from_buffers():
            return header
        if known and not known.complete and not (attempt and attempt.team):
            if known.problem and known.problem.error == "corrupt":
                raise Corrupt(known.problem.message)
            if known.superseded:
                raise holds.deleted(run, id)
            raise NotFound(
                f"step {step_of(id)} of run {run.name!r} is {known.status}, so it can't be read. Use 'latest'."
            )
        self.hold = self.hold or HoldKeeper(self._node, run, id)
        await self.hold.taken()
        async with self.sources.explained(damage):
            commit = await self.sources.commit()
            size, name = len(commit.indexes), commit.layout
            if name is None:
                return Header(size, b"")
            return Header(size, await self._node.pools.records.run(lambda: run.checked_layout(name, size)))

    async def read(self, rank: int, positions: Sequence[int]) -> AsyncGenerator[tuple[bytes, Source]]:
        """Yield each chunk in turn, verified."""
        chunks, done = at_positions((await self.sources.index(rank)).chunks, positions), 0
        if slot := self.sources.slots().get(rank):
            try:
                with slot.pinned():
                    for position in positions:
                        yield await self._node.pools.cpu.run(functools.partial(slot.copy_chunk, position)), "memory"
                        done += 1
            except Corrupt as error:
                self.sources.note_damaged_slot(rank, error)
        else:
            # These are in a store on a local disk. The way by a window names any damage.
            with contextlib.suppress(Corrupt):
                for chunk in itertools.takewhile(lambda chunk: chunk.file, chunks):
                    yield await self._node.pools.transfers.run(functools.partial(_copy_from_pack, chunk)), "store"
                    done += 1
        rest = chunks[done:]
        for group in groups([chunk.size for chunk in rest], download.RANGE_BYTES):
            async with contextlib.aclosing(self.windows.read(rank, rest[group])) as fetched:
                async for one in fetched:
                    yield one

    @contextlib.asynccontextmanager
    async def stage(self, rank: int, positions: Sequence[int]) -> AsyncIterator[dict[int, Staged]]:
        """As `Windows.stage`."""
        all_chunks = (await self.sources.index(rank)).chunks
        chunks = at_positions(all_chunks, positions)
        if sum(chunk.size for chunk in chunks) > MAX_STAGE_BYTES:
            raise ValueError(f"at most {MAX_STAGE_BYTES} bytes can be staged at once.")
        await self._node.engine.workers.await_ready(sum(c.size for c in all_chunks) * max(1, self.windows.clients))
        # A replica may have arrived since the client read the index.
        async with self.windows.stage(rank, [] if rank in self.sources.slots() else chunks) as places:
            yield places
