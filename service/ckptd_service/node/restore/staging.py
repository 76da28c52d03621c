"""Brings the chunks that this node's ranks want into the cache, each once, and tells each rank where they are."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from typing import NamedTuple

from ckptd_common.chunks import offsets
from ckptd_common.limits import MAX_CHUNK

from ...buffer import budget
from ...buffer.cache import Cached, Source, Window
from ...buffer.chunk_file import Span
from ...errors import BufferFull, Corrupt
from ...transfer.together import cancel_all
from ..node import Node
from ..runtime.signal import Signal
from .fetching import Fetch
from .room import PRIVATE_BYTES, CacheRoom
from .sources import Located, Sources
from .wish import Wish

# A window costs a few milliseconds of CPU, but a rank gets none of its chunks until all are there.
_WINDOW_BYTES, _MOST_WINDOW_BYTES = 16 << 20, 64 << 20
# The share of the room for chunks that are on their way, which a save can't take.
_UNDER_WAY = 1 / 2
# Of what keeps the store's connections busy. The engine takes on more only while transfers are waiting.
_AHEAD = 1.25
# The share of the room that a node reads for the others before it turns to their chunks.
_ROUND = 1 / 4
# A client has no more threads. The later windows are named only when it needs them, as a save may remove them.
_REPLIES_AHEAD = 16
# The engine takes on more connections without a word.
_LOOK_AGAIN = 0.02


class Staged(NamedTuple):
    rank: int
    position: int
    offset: int
    source: Source | None


class Staging:
    """Owns the wishes of all readers, and the windows that are being filled. Only the event loop may touch it."""

    def __init__(self, node: Node) -> None:
        self.room = CacheRoom(node)
        # Fires when chunks have arrived or failed, and when a client is done with some.
        self.changed = Signal()
        self._node = node
        self._cache = node.buffer.cache
        self._wishes: dict[Wish, Sources] = {}
        self._filling: dict[Window, Sources] = {}

    async def stage(
        self, sources: Sources, chunks: Sequence[Located], done: AsyncIterator[int]
    ) -> AsyncGenerator[tuple[str, list[Staged]]]:
        """Yield the name of each window's file, with its chunks. `done` gives the replies that the client has taken."""
        numbers, wish = itertools.count(), Wish(chunk for chunk in chunks if not chunk.file)
        await wish.put_in_order(sources, _ROUND * max(self.room.size(), PRIVATE_BYTES))
        self._wishes[wish] = sources
        self._look_in_cache(wish, list(wish.missing))
        tasks = [asyncio.ensure_future(work) for work in (self._fetch_missing(wish), self._listen(wish, done))]
        for task in tasks:
            task.add_done_callback(lambda _: self.changed.fire())
        try:
            # A replica may have arrived since the client read the index.
            if near := [Staged(chunk.rank, chunk.position, 0, None) for chunk in chunks if chunk.file]:
                wish.told[next(numbers)] = None
                yield "", near
            while wish.missing or wish.untold or wish.told:
                if error := wish.error or next((task.exception() for task in tasks if task.done()), None):
                    raise error
                if window := self._next_to_tell(wish):
                    wish.heard_at = wish.heard_at if wish.told else time.monotonic()
                    wish.told[next(numbers)] = window
                    yield window.path.name if window.path else "", self._places(wish, window)
                else:
                    await self.changed.wait()
        finally:
            del self._wishes[wish]
            self.changed.fire()
            await cancel_all(tasks)

    def _look_in_cache(self, wish: Wish, digests: Iterable[str]) -> None:
        sources = self._wishes[wish]
        for digest in digests:
            if cached := self._cache.find(sources.run.name, digest):
                wish.await_in(cached.window, [digest])
                self._cache.note_use(cached.window, sources.id)
                if cached.window in self._filling:
                    sources.fetched.add(cached.window)

    async def _listen(self, wish: Wish, done: AsyncIterator[int]) -> None:
        async for number in done:
            wish.told.pop(number, None)
            wish.heard_at = time.monotonic()
            self.changed.fire()
        raise ValueError("the client has stopped saying which chunks it has taken.")

    def _next_to_tell(self, wish: Wish) -> Window | None:
        while len(wish.told) < _REPLIES_AHEAD:
            window = next((window for window in wish.untold if window not in self._filling), None)
            if window is None or window in self._cache.windows:
                return window
            # It has made way for something else.
            wish.missing |= dict.fromkeys(digests := wish.untold.pop(window))
            self._look_in_cache(wish, digests)
            self.changed.fire()
        return None

    def _places(self, wish: Wish, window: Window) -> list[Staged]:
        sources, found = self._wishes[wish], (window.chunks[digest] for digest in wish.untold.pop(window))
        return [
            Staged(copy.rank, copy.position, cached.span.offset, source_of(cached, sources))
            for cached in found
            for copy in wish.copies[cached.span.digest]
        ]

    def _wanted(self) -> set[Window | None]:
        """A reader that is behind keeps its windows, and so holds the others up, unless it has stopped altogether."""
        since = time.monotonic() - self._node.waits.reader
        alive = [wish for wish in self._wishes if wish.heard_at > since or not wish.told]
        return {window for wish in alive for window in (*wish.untold, *wish.told.values())}

    def _is_far_ahead(self, room: int) -> bool:
        """Whether enough is on its way to keep the connections busy. More would only be kept from other owners."""
        engine, coming = self._node.engine, [c for w in self._filling for c in w.chunks.values() if not c.source]
        promised = sum(chunk.span.size for chunk in coming if chunk.is_promised)
        return (
            promised >= _AHEAD * engine.downloads.limit * engine.range_bytes
            or sum(chunk.span.size for chunk in coming) - promised >= engine.dials.limit * _MOST_WINDOW_BYTES
            or sum(window.size for window in self._filling) >= _UNDER_WAY * room
        )

    async def _fetch_missing(self, wish: Wish) -> None:
        sources = self._wishes[wish]
        if wish.missing:
            await self._node.engine.workers.await_ready(sum(other.size for other in self._wishes))
        while True:
            await self.changed.until(lambda: wish.missing)
            room = self.room.size()
            if is_private := sources.lacks_volume or room < min(PRIVATE_BYTES // 2, budget.paged(wish.size)):
                room = PRIVATE_BYTES
            most = min(_MOST_WINDOW_BYTES, max(_WINDOW_BYTES, wish.size // 128), max(MAX_CHUNK, room // 16))
            batch = wish.next_batch(most)
            size = budget.paged(sum(chunk.size for chunk in batch))
            if not self._is_far_ahead(room) and self.room.clear(size, self._wanted(), is_private=is_private):
                self._begin(sources, batch, wish.homes[batch[0].digest], is_private=is_private)
                await asyncio.sleep(0)
            else:
                await self.changed.wait(_LOOK_AGAIN)

    def _begin(self, sources: Sources, batch: list[Located], home: int, *, is_private: bool) -> None:
        starts = offsets(chunk.size for chunk in batch)
        spans = [Span(start, chunk.size, chunk.digest) for start, chunk in zip(starts, batch, strict=False)]
        window = self._cache.add(sources.run.name, sources.id, spans, is_private=is_private)
        sources.fetched.add(window)
        for wish, its in self._wishes.items():
            if its.run.name == window.run:
                wish.await_in(window, window.chunks)
        window.pins += 1
        # It goes on when this rank has gone, for other ranks and nodes, or for the job's next start.
        task = sources.detach(self._fill(sources, window, batch, home))
        self._filling[window] = sources
        task.add_done_callback(lambda _: self._end(window, task))

    async def _fill(self, sources: Sources, window: Window, batch: list[Located], home: int) -> bool:
        """Returns whether the window is worth telling of. A chunk that is damaged is for `copy` to name."""
        try:
            await self._node.buffer.memory.allocate_window(window)
            with window.opened() as file, contextlib.suppress(Corrupt):
                await Fetch(self._node, sources, window, file, self.changed.fire).shared(batch, home)
        except (OSError, BufferFull, Corrupt) as error:
            if window.path is None:
                raise
            # The buffer's volume has failed, and private windows need none.
            if not sources.lacks_volume:
                sources.warn_of(error, "is read without the cache")
            sources.lacks_volume = True
            return False
        return True

    def _end(self, window: Window, task: asyncio.Task[bool]) -> None:
        sources = self._filling.pop(window)
        window.pins -= 1
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or error or not task.result():
            self._cache.remove(window)
        self._cache.forget([chunk for chunk in window.chunks.values() if not chunk.source])
        for wish, its in self._wishes.items():
            if error and its is sources and window in wish.untold:
                wish.error = error
        self.changed.fire()
        self._node.room.fire()

    async def copy(self, sources: Sources, chunk: Located) -> tuple[bytes, Source]:
        """The chunk, verified. Raises `Corrupt`, naming the damage, if it has no sound copy."""
        if (cached := self._cache.find(sources.run.name, chunk.digest)) and (source := source_of(cached, sources)):
            try:
                with cached.window.opened() as file:
                    return await self._node.pools.cpu.run(functools.partial(file.copy, cached.span)), source
            except Corrupt:
                self._cache.forget([cached])
        # Fetched alone, it shows whether the damage is its own.
        span = Span(0, chunk.size, chunk.digest)
        with (
            contextlib.closing(Window.of(sources.run.name, sources.id, [span], None)) as window,
            window.opened() as file,
        ):
            await Fetch(self._node, sources, window, file, lambda: None).alone([chunk], verify=True)
            data = await self._node.pools.cpu.run(functools.partial(file.copy, span))
            return data, window.chunks[chunk.digest].source or "store"


def source_of(cached: Cached, sources: Sources) -> Source | None:
    """Where a reader has a chunk from. What an earlier read has fetched comes from memory."""
    return cached.source and (cached.source if cached.window in sources.fetched else "memory")
