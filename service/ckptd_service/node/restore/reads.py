"""The checkpoints that clients are reading."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from ... import host
from ...errors import NotFound
from ..node import Node
from ..peers.protocol import Question
from ..runtime.signal import Signal
from .locator import ShardLocator
from .reader import CheckpointReader
from .sources import Company, Sources
from .staging import Staging

_ENDED_REMEMBERED = 64


class Reads:
    """Owns a `CheckpointReader` for each checkpoint that some call is using. Only the event loop may touch it."""

    def __init__(self, node: Node, locator: ShardLocator) -> None:
        self.staging = Staging(node)
        self._node = node
        self._locator = locator
        # By run, checkpoint and restore. Those who read alone share one.
        self._readers: dict[tuple[str, str, str], CheckpointReader] = {}
        self._releasing: set[asyncio.Task[None]] = set()
        self._opened = Signal()
        self._ended_restores: deque[str] = deque(maxlen=_ENDED_REMEMBERED)
        # For `Team`, by run and checkpoint. They last as the cache does, so that a second restore finds the chunks.
        self._owners: dict[tuple[str, str], dict[str, str]] = {}

    @property
    def active(self) -> bool:
        return bool(self._readers or self._releasing)

    @contextlib.asynccontextmanager
    async def open(
        self, run: str, id: str, restore: str = "", company: Company | None = None
    ) -> AsyncIterator[CheckpointReader]:
        """Keep the checkpoint's slots from reuse, and its objects from deletion.

        Every call that reads does so, as this sidecar may have been restarted since the client's Open.
        """
        if (reader := self._readers.get(key := (run, id, restore))) is None:
            reader = CheckpointReader(self._node, Sources(self._node, self._locator, *key), self.staging)
        if company:
            reader.sources.join(company, self._owners.setdefault((run, id), {}))
        self._readers[key] = reader
        reader.users += 1
        self._opened.fire()
        try:
            with contextlib.ExitStack() as pins:
                for slot in reader.sources.slots().values():
                    pins.enter_context(slot.pinned())
                await reader.header()
                yield reader
        finally:
            reader.users -= 1
            if not reader.users:
                self._close(self._readers.pop(key))

    def _close(self, reader: CheckpointReader) -> None:
        self.staging.room.note_read(reader.sources.run.name, reader.sources.id)
        self._ended_restores.extend(filter(None, [reader.sources.restore]))
        if hold := reader.hold:
            hold.end()
            self._releasing.add(hold.task)
            hold.task.add_done_callback(self._releasing.discard)
        if reader.sources.fetched:
            reader.sources.detach(self._node.pools.cpu.run(host.return_freed_memory))
        self._opened.fire()
        self._node.room.fire()

    async def of_restore(self, asked: Question) -> Sources:
        """For another node, which may be a moment ahead of this one's ranks."""

        def found() -> Sources | None:
            reader = self._readers.get((asked.run, asked.checkpoint, asked.restore))
            return reader.sources if reader and reader.sources.has_joined else None

        await self._opened.until(
            lambda: found() or asked.restore in self._ended_restores, self._node.waits.peer_read / 2
        )
        if sources := found():
            return sources
        raise NotFound("none of its ranks is reading for that restore.")

    def tidy(self) -> None:
        self.staging.room.tidy(being_read := {key[:2] for key in self._readers})
        if self._owners:
            kept = being_read | {(window.run, window.checkpoint) for window in self._node.buffer.cache.windows}
            self._owners = {key: owners for key, owners in self._owners.items() if key in kept}

    async def released(self, timeout: float) -> None:
        """Wait for the holds of readers that have finished to leave the store."""
        if self._releasing:
            await asyncio.wait(self._releasing, timeout=timeout)
