"""Windows: small files through which chunks from the store or from another node reach the ranks of this node.

A window is a slot of the buffer, which a client may read itself. Or it is *private*: a file in the sidecar's own
memory, from which the sidecar streams. That needs no room in the buffer.

Whoever takes a chunk from a window verifies it, and has it fetched again if that fails. So a window that is reused
too early costs time, and nothing else.
"""

import asyncio
import contextlib
import functools
import os
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptd_common import memory_file
from ckptd_common.chunks import offsets
from ckptd_proto.wire import MAX_STAGE_BYTES, STAGE_BYTES

from ...buffer import files
from ...buffer.budget import Use
from ...buffer.chunk_file import ChunkFile, Span
from ...buffer.slot import Slot
from ...errors import BufferFull, Corrupt
from ...transfer.together import cancel_all
from ..node import Node
from ..runtime.signal import Signal
from .sources import Located, Source, Sources

# Of a checkpoint that several ranks read: how much of the buffer is kept for those that are behind.
_SHARED_BYTES = 256 << 20
# Of private windows: how much is kept likewise, and how much may be on its way.
_PRIVATE_BYTES = 32 << 20
# The rest is for saves, which may go on meanwhile.
_SHARE_OF_BUFFER = 0.5
# The engine takes on more connections without a word.
_LOOK_AGAIN = 0.05


def stage_bytes(buffer_size: int) -> int:
    """How much a client should ask for at once. Fewer calls cost less, but a small buffer must hold many windows."""
    return min(MAX_STAGE_BYTES, STAGE_BYTES * max(1, buffer_size >> 30))


class Staged(NamedTuple):
    """Where a chunk lies in the buffer."""

    file: str
    offset: int
    source: Source


class _Window(NamedTuple):
    file: ChunkFile
    capacity: int
    slot: Slot | None = None


@dataclass(eq=False)
class _Batch:
    """Chunks that are fetched together, into one window."""

    spans: list[Span]
    is_private: bool
    # It gives `None` if the buffer has no room.
    filling: "asyncio.Task[Source | None]" = field(init=False)
    window: _Window | None = None
    readers: int = 0
    # When it was last filled or handed out.
    used_at: float = 0.0

    @property
    def size(self) -> int:
        return self.spans[-1].offset + self.spans[-1].size

    async def filled(self) -> Source | None:
        await asyncio.wait([self.filling])
        self.used_at = time.monotonic()
        return self.filling.result()


def _private_window(size: int) -> _Window:
    # Few sizes, so that it suits later batches too.
    fd, capacity = memory_file.create("window"), 1 << max(20, (size - 1).bit_length())
    os.ftruncate(fd, capacity)
    return _Window(ChunkFile(fd, "of a private window"), capacity)


class Windows:
    """Owns the windows of one checkpoint's readers, who share what is in them. Only the event loop may touch it."""

    def __init__(self, node: Node, sources: Sources) -> None:
        # How many clients have the checkpoint open.
        self.clients = 0
        self._node = node
        self._sources = sources
        self._batches: list[_Batch] = []
        self._by_digest: dict[str, tuple[_Batch, Span]] = {}
        # By whether they are private. Batches get their windows in the order in which they were asked for.
        self._queues = {False: asyncio.Lock(), True: asyncio.Lock()}
        self._changed = Signal()

    async def serve_client(self) -> None:
        """Count a client until this is cancelled."""
        self.clients += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.clients -= 1

    @contextlib.asynccontextmanager
    async def stage(self, rank: int, chunks: Sequence[Located]) -> AsyncIterator[dict[int, Staged]]:
        """Have chunks in the buffer until the block ends, and say where, by position. `read` has any that it lacks."""
        missing = [chunk for chunk in chunks if chunk.digest not in self._by_digest]
        with self._holding(rank, chunks, missing, is_private=False) as places:
            sources: dict[_Batch, Source | None] = {}
            for batch in dict(places):
                with contextlib.suppress(Corrupt):
                    sources[batch] = await batch.filled()
            yield {
                chunk.position: Staged(batch.window.slot.path.name, span.offset, source)
                for chunk, (batch, span) in zip(chunks, places, strict=True)
                if (source := sources.get(batch)) and batch.window and batch.window.slot
            }

    async def read(self, rank: int, chunks: Sequence[Located]) -> AsyncGenerator[tuple[bytes, Source]]:
        """Yield each chunk, verified. Raises `Corrupt`, naming the damage, if it has no sound copy."""

        def is_at_hand(chunk: Located) -> bool:
            # A batch for the buffer may be far back in its queue, and may find no room.
            found = self._by_digest.get(chunk.digest)
            return found is not None and (found[0].is_private or found[0].filling.done())

        with self._holding(rank, chunks, [c for c in chunks if not is_at_hand(c)], is_private=True) as places:
            for chunk, place in zip(chunks, places, strict=True):
                try:
                    fetched = await self._copy(*place)
                except Corrupt:
                    # The damage may be the window's or a neighbour's. Fetched alone, the chunk shows its own.
                    with self._holding(rank, [chunk], [chunk], is_private=True) as (again,):
                        fetched = await self._copy(*again)
                yield fetched

    async def _copy(self, batch: _Batch, span: Span) -> tuple[bytes, Source]:
        if (source := await batch.filled()) is None or batch.window is None:
            raise Corrupt("the chunk's window has been reused.")
        return await self._node.pools.cpu.run(functools.partial(batch.window.file.copy, span)), source

    @contextlib.contextmanager
    def _holding(
        self, rank: int, chunks: Sequence[Located], missing: Sequence[Located], *, is_private: bool
    ) -> Iterator[list[tuple[_Batch, Span]]]:
        """Begin to fetch the `missing` ones of `chunks`, and keep the windows of all from reuse."""
        if distinct := list({chunk.digest: chunk for chunk in missing}.values()):
            starts = offsets(chunk.size for chunk in distinct)
            batch = _Batch([Span(starts[at], c.size, c.digest) for at, c in enumerate(distinct)], is_private)
            work = self._fill(batch, rank, [chunk.position for chunk in distinct])
            # A task of its own, as other ranks may still wait for it when this one has gone.
            batch.filling = self._node.tasks.detach("reading", self._sources.run.name, work)
            self._batches.append(batch)
            self._by_digest |= {span.digest: (batch, span) for span in batch.spans}
        places = [self._by_digest[chunk.digest] for chunk in chunks]
        for batch, _ in places:
            batch.readers += 1
        try:
            yield places
        finally:
            for batch, _ in places:
                batch.readers -= 1
            self._changed.fire()

    async def _fill(self, batch: _Batch, rank: int, positions: Sequence[int]) -> Source | None:
        source = None
        try:
            async with self._queues[batch.is_private]:
                while await self._is_far_ahead(batch, rank):
                    await self._changed.wait(_LOOK_AGAIN)
                batch.window = await self._find_window(batch)
            if batch.window:
                # Only a verified download can name the damage, and `read` ends up with a private window for that.
                source = await self._sources.fill(
                    rank, positions, batch.window.file, batch.spans, verify=batch.is_private
                )
        except (OSError, BufferFull):
            # The buffer's volume has failed, and the client can still have the chunks sent.
            if batch.is_private:
                raise
        finally:
            if source is None:
                self._forget(batch)
            batch.used_at = time.monotonic()
            self._changed.fire()
        return source

    def _forget(self, batch: _Batch) -> None:
        for span in batch.spans:
            if self._by_digest.get(span.digest, (None,))[0] is batch:
                del self._by_digest[span.digest]
        if batch.window is None:
            self._batches.remove(batch)

    def _in_use(self, is_private: bool) -> dict[_Batch, _Window]:
        return {batch: batch.window for batch in self._batches if batch.window and batch.is_private == is_private}

    async def _is_far_ahead(self, batch: _Batch, rank: int) -> bool:
        """Whether enough is on its way to keep the connections busy. More windows would only stand empty."""
        enough = _PRIVATE_BYTES if batch.is_private else await self._sources.bytes_ahead(rank)
        return sum(other.size for other in self._in_use(batch.is_private) if not other.filling.done()) > enough

    async def _find_window(self, batch: _Batch) -> _Window | None:
        """A window that its readers are done with, or else a new one, or else the next to come free."""
        patience = self._node.settings.waits.claim
        to_keep = 0 if self.clients < 2 else _PRIVATE_BYTES if batch.is_private else _SHARED_BYTES
        while True:
            fitting = {b: w.capacity for b, w in self._in_use(batch.is_private).items() if w.capacity >= batch.size}
            filled = sorted((other for other in fitting if other.filling.done()), key=lambda other: other.used_at)
            free = [other for other in filled if not other.readers]
            if sum(fitting[other] for other in free) > to_keep:
                return self._take_window(free[0])
            if window := _private_window(batch.size) if batch.is_private else await self._new_slot(batch.size):
                return window
            # A reader that is suspended may never come back.
            lapsed = [other for other in filled if not other.readers or time.monotonic() - other.used_at > patience]
            if lapsed:
                return self._take_window(lapsed[0])
            if not fitting:
                return None
            await self._changed.wait(patience)

    def _take_window(self, batch: _Batch) -> _Window | None:
        window, batch.window = batch.window, None
        self._forget(batch)
        return window

    async def _new_slot(self, size: int) -> _Window | None:
        node, memory, capacity = self._node, self._node.buffer.memory, -(-size // STAGE_BYTES) * STAGE_BYTES
        taken = sum(window.capacity for window in self._in_use(is_private=False).values())
        if taken and taken + capacity > _SHARE_OF_BUFFER * memory.size:
            return None
        training = {(a.run, rank) for a in node.attempts.values() for rank in a.ranks.connected}

        def use(slot: Slot) -> Use:
            # Only a save's idle window, or what a job that has ended has left and nobody could want to read.
            is_left = slot.is_window or (slot.seal and slot.owner not in training)
            return Use.SPARE if is_left and node.use(slot) is Use.SPARE else Use.BUSY

        with contextlib.suppress(BufferFull, OSError):
            if slot := await memory.take(("", -secrets.randbits(32)), capacity, 0, memory.size, use):
                file = ChunkFile(files.opener(slot.path, os.O_RDWR), str(slot.path))
                slot.pins += 1
                return _Window(file, slot.capacity, slot)
        return None

    def close(self) -> None:
        """Call it once nobody reads."""
        if self._batches:
            self._node.tasks.detach("reading", self._sources.run.name, self._free())

    async def _free(self) -> None:
        await cancel_all([batch.filling for batch in self._batches])
        for window in filter(None, (batch.window for batch in self._batches)):
            os.close(window.file.fd)
            if window.slot:
                window.slot.pins -= 1
                self._node.buffer.remove(window.slot)
        self._node.room.fire()
