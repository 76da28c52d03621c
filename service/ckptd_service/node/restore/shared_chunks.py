"""Lets the ranks of one node fetch a chunk from afar once between them, where no window is used for it."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from ..runtime.tasks import Supervisor

# Ranks read in the same order, and the one in front waits for the network while the others catch up.
_WINDOW_BYTES = 32 << 20

T = TypeVar("T")


class SharedChunks(Generic[T]):
    def __init__(self, tasks: Supervisor, run: str) -> None:
        self._tasks = tasks
        self._run = run
        # By digest: the size, the fetch that brings it, and its place in that fetch's result.
        self._entries: OrderedDict[str, tuple[int, asyncio.Future[Sequence[T]], int]] = OrderedDict()
        self._bytes = 0

    async def get(
        self, chunks: Sequence[tuple[str, int]], fetch: Callable[[list[int]], Coroutine[Any, Any, Sequence[T]]]
    ) -> AsyncGenerator[T]:
        """`chunks` are digests with sizes. `fetch` is given the places in that list of those that nobody has."""
        missing = {digest: at for at, (digest, _) in enumerate(chunks) if not self._has(digest)}
        if missing:
            # A task of its own, as others may still wait for it when this reader has gone.
            task = self._tasks.detach("reading", self._run, fetch(list(missing.values())))
            for place, (digest, at) in enumerate(missing.items()):
                self._bytes += chunks[at][1] - self._entries.pop(digest, (0,))[0]
                self._entries[digest] = chunks[at][1], task, place
        entries = [self._entries[digest] for digest, _ in chunks]
        while self._bytes > _WINDOW_BYTES:
            self._bytes -= self._entries.popitem(last=False)[1][0]
        for _, future, place in entries:
            yield (await asyncio.shield(future))[place]

    def _has(self, digest: str) -> bool:
        if digest not in self._entries:
            return False
        future = self._entries[digest][1]
        return not (future.done() and (future.cancelled() or future.exception()))
