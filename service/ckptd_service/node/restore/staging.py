"""Windows: small files in the buffer, through which chunks from afar reach the ranks of this node.

A client verifies each chunk that it takes from one, and asks again if that fails. So a window that is reused too
early costs time, and nothing else.
"""

import asyncio
import contextlib
import functools
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from ckptd_proto.wire import MAX_STAGE_BYTES, STAGE_BYTES

from ...buffer.budget import Use
from ...buffer.chunk_file import ChunkFile, Span
from ...buffer.slot import Slot
from ...errors import BufferFull, Corrupt
from ...transfer.together import cancel_all
from ..node import Node
from ..runtime.signal import Signal

Source = Literal["memory", "peer", "store"]

# Of a checkpoint that several ranks read: how much is kept for those that are behind.
_SHARED_BYTES = 256 << 20
# The rest is for saves, which may go on meanwhile.
_SHARE_OF_BUFFER = 0.5
# The engine takes on more connections without a word.
_LOOK_AGAIN = 0.05


def stage_bytes(buffer_size: int) -> int:
    """How much a client should ask for at once. Fewer calls cost less, but a small buffer must hold many windows."""
    return min(MAX_STAGE_BYTES, STAGE_BYTES * max(1, buffer_size >> 30))


def farthest(sources: Iterable[Source]) -> Source:
    return max(sources, key=get_args(Source).index)


class Filler(NamedTuple):
    """How to get chunks into a window."""

    # How many bytes on their way keep the connections busy. More windows would only stand empty.
    ahead: Callable[[], int]
    # Is given the window's file, and each chunk's position in its shard with its place in the window.
    fill: Callable[[ChunkFile, Sequence[int], Sequence[Span]], Awaitable[Source]]


@dataclass(eq=False)
class _Batch:
    """The chunks of one window."""

    spans: list[Span]
    filling: "asyncio.Task[Source | None]" = field(init=False)
    slot: Slot | None = None
    # The names of the clients' threads that have asked for it, and have not come back since.
    readers: set[str] = field(default_factory=set)
    # When it was last filled or handed out.
    used_at: float = 0.0

    @property
    def size(self) -> int:
        return self.spans[-1].offset + self.spans[-1].size


class Staged(NamedTuple):
    file: str
    offset: int
    source: Source


class Staging:
    """The windows of one checkpoint's readers. Only the event loop may touch it."""

    def __init__(self, node: Node, run: str, is_shared: Callable[[], bool]) -> None:
        self._node = node
        self._run = run
        self._is_shared = is_shared
        self._batches: list[_Batch] = []
        self._by_digest: dict[str, tuple[_Batch, Span]] = {}
        self._line = asyncio.Lock()
        self._changed = Signal()

    def release(self, reader: str) -> None:
        for batch in self._batches:
            batch.readers.discard(reader)
        self._changed.fire()

    async def stage(
        self, reader: str, wanted: Sequence[tuple[int, int, str]], filler: Filler, *, together: bool
    ) -> list[Staged] | None:
        """Fetch chunks, given as position, size and digest, unless a window has them. `None` if there is no room.

        With `together` they lie end to end from the start of one window.
        """
        digests = [digest for *_, digest in wanted]
        if together:
            known = self._by_digest.get(digests[0])
            batch = known[0] if known and [s.digest for s in known[0].spans] == digests else self._add(wanted, filler)
            found = [(batch, span) for span in batch.spans]
        else:
            if missing := {chunk[2]: chunk for chunk in wanted if chunk[2] not in self._by_digest}:
                self._add(list(missing.values()), filler)
            found = [self._by_digest[digest] for digest in digests]
        self.release(reader)
        sources: dict[_Batch, Source] = {}
        for batch, _ in found:
            batch.readers.add(reader)
        for batch in dict(found):
            await asyncio.wait([batch.filling])
            if batch.filling.cancelled() or (source := batch.filling.result()) is None:
                return None
            sources[batch], batch.used_at = source, time.monotonic()
        return [
            Staged(batch.slot.path.name if batch.slot else "", span.offset, sources[batch]) for batch, span in found
        ]

    def _add(self, chunks: Sequence[tuple[int, int, str]], filler: Filler) -> _Batch:
        offsets = itertools.accumulate((size for _, size, _ in chunks), initial=0)
        batch = _Batch([Span(offset, size, digest) for offset, (_, size, digest) in zip(offsets, chunks, strict=False)])
        work = self._fill(batch, [position for position, *_ in chunks], filler)
        # A task of its own, as other ranks may still wait for it when this one has gone.
        batch.filling = self._node.context.tasks.detach("reading", self._run, work)
        self._batches.append(batch)
        self._by_digest |= {span.digest: (batch, span) for span in batch.spans}
        return batch

    def _forget(self, batch: _Batch) -> None:
        for span in batch.spans:
            if self._by_digest.get(span.digest, (None,))[0] is batch:
                del self._by_digest[span.digest]
        if batch.slot is None:
            self._batches.remove(batch)

    @property
    def _bytes_on_their_way(self) -> int:
        return sum(batch.size for batch in self._batches if batch.slot and not batch.filling.done())

    async def _fill(self, batch: _Batch, positions: Sequence[int], filler: Filler) -> Source | None:
        source = None
        try:
            async with self._line:
                while self._bytes_on_their_way > filler.ahead():
                    await self._changed.wait(_LOOK_AGAIN)
                batch.slot = await self._find_window(batch.size)
            if batch.slot:
                # The buffer's volume has failed, and the client can still have the chunks sent.
                with contextlib.suppress(OSError, BufferFull), batch.slot.writing() as file:
                    source = await filler.fill(file, positions, batch.spans)
            return source
        finally:
            batch.used_at = time.monotonic()
            if source is None:
                batch.readers.clear()
                self._forget(batch)
            self._changed.fire()

    async def _find_window(self, size: int) -> Slot | None:
        """A window that its readers are done with, or else a new one, or else the next to come free."""
        patience = self._node.settings.waits.claim
        while True:
            fitting = [batch for batch in self._batches if batch.slot and batch.slot.capacity >= size]
            filled = sorted((batch for batch in fitting if batch.filling.done()), key=lambda batch: batch.used_at)
            free = [batch for batch in filled if not batch.readers]
            kept = sum(batch.slot.capacity for batch in free if batch.slot)
            if free and not (self._is_shared() and kept <= _SHARED_BYTES):
                return self._take_window(free[0])
            if slot := await self._new_window(size):
                return slot
            # A reader that has died, or one of the first release, never comes back.
            lapsed = [b for b in filled if not b.readers or time.monotonic() - b.used_at > patience]
            if lapsed:
                return self._take_window(lapsed[0])
            if not fitting:
                return None
            await self._changed.wait(patience)

    def _take_window(self, batch: _Batch) -> Slot | None:
        slot, batch.slot = batch.slot, None
        self._forget(batch)
        return slot

    async def _new_window(self, size: int) -> Slot | None:
        node, capacity = self._node, -(-size // STAGE_BYTES) * STAGE_BYTES
        taken = sum(batch.slot.capacity for batch in self._batches if batch.slot)
        if taken and taken + capacity > _SHARE_OF_BUFFER * node.buffer.size:
            return None
        training = {(a.run, rank) for a in node.attempts.values() for rank in a.ranks.connected}

        def use(slot: Slot) -> Use:
            # Only what a job that has ended has left, and that nobody could want to read.
            return Use.SPARE if slot.seal and slot.owner not in training and node.use(slot) is Use.SPARE else Use.BUSY

        with contextlib.suppress(BufferFull, OSError):
            if slot := await node.buffer.take(("", -secrets.randbits(32)), capacity, 0, node.buffer.size, use):
                slot.pins += 1
                return slot
        return None

    async def read(self, digest: str) -> tuple[bytes, Source] | None:
        """A verified chunk, if a window has it."""
        batch, span = self._by_digest.get(digest, (None, None))
        if batch is None or span is None or not batch.filling.done() or batch.slot is None:
            return None
        source = None if batch.filling.cancelled() else batch.filling.result()
        try:
            data = await self._node.pools.cpu.run(functools.partial(batch.slot.copy_span, span))
        except Corrupt:
            return None
        return (data, source) if source else None

    def close(self) -> None:
        if self._batches:
            self._node.context.tasks.detach("reading", self._run, self._free())

    async def _free(self) -> None:
        await cancel_all([batch.filling for batch in self._batches])
        for slot in filter(None, (batch.slot for batch in self._batches)):
            slot.pins -= 1
            self._node.buffer.remove(slot)
        self._node.context.room.fire()
