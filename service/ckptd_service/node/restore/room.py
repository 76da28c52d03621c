"""Decides how much room the cache has, and which windows make way."""

import math
import time
from collections.abc import Collection

from ... import host
from ...buffer.budget import Use
from ...buffer.cache import Window
from ...buffer.slot import Slot
from ..node import Node

# For private windows, which are used where the buffer has less than half of this free.
PRIVATE_BYTES = 64 << 20
# While the host is short of memory, the cache has only what keeps a read going.
_LEAST_BYTES = 256 << 20
# It is short once less than this share is left of the memory that is not the buffer's.
_SHORT = 1 / 4
# What this node has read for the others is spared for as long as it takes no more than this share of the room.
_FOR_OTHERS = 2 / 3
_MEASURED_FOR = 0.1


class CacheRoom:
    """Only the event loop may touch it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._pool, self._cache = node.buffer.memory, node.buffer.cache
        self._most, self._measured_at = 0, -math.inf
        # By run and checkpoint: the run's newest on this node when it was read. After a rollback that is a later one.
        self._newest_at_read: dict[tuple[str, str], str] = {}
        self._memory_to_spare = _SHORT * (host.memory_limit() - node.settings.buffer_memory)

    def _host_allows(self) -> int:
        """The buffer's size may be only a default, and the trainer may need that memory or that volume."""
        pool, cached = self._pool, self._cache.size
        if time.monotonic() - self._measured_at > _MEASURED_FOR:
            volume = host.volume(pool.folder)
            spare = volume.free - _SHORT * max(0, volume.total - pool.size)
            spare = min(spare, host.memory_available() - self._memory_to_spare) if pool.in_memory else spare
            self._most = min(cached + volume.free, max(_LEAST_BYTES, cached + int(spare)))
            self._measured_at = time.monotonic()
        return self._most

    def _leftovers(self) -> list[Slot]:
        """A save's idle window, and what a job that has ended has left and nobody could want to read."""
        node = self._node
        training = {(a.run, rank) for a in node.attempts.values() for rank in a.ranks.connected}
        left = (s for s in self._pool.slots.values() if s.is_window or (s.seal and s.owner not in training))
        return [slot for slot in left if node.use(slot) is Use.SPARE]

    def size(self) -> int:
        """How much the windows in the buffer may take in all."""
        left = sum(slot.cost for slot in self._leftovers())
        return min(self._pool.size - self._pool.used + left, self._host_allows() + left)

    def clear(self, size: int, wanted: Collection[Window | None], *, is_private: bool) -> bool:
        """Make room for a window, unless that takes one that is pinned or `wanted`. Returns whether there is some."""
        cache, pool = self._cache, self._pool
        room = PRIVATE_BYTES if is_private else self.size()
        over = (cache.private_size if is_private else cache.size) + size - room
        if over > 0:
            alike = [window for window in cache.windows if (window.path is None) == is_private]
            spares = sum(window.size for window in alike if window.is_for_others) <= _FOR_OTHERS * room
            idle = [window for window in alike if not window.pins and window not in wanted]
            is_waiting_of_use = spares and len(idle) < len(alike)
            for window in sorted(idle, key=lambda window: spares and window.is_for_others):
                if over > 0 and not (window.is_for_others and is_waiting_of_use):
                    cache.remove(window)
                    over -= window.size
        if over > 0 or is_private:
            return over <= 0
        for slot in self._leftovers():
            if pool.used + cache.size + size > pool.size or cache.size + size > self._host_allows():
                pool.remove(slot)
        return pool.used + cache.size + size <= pool.size

    def _current(self) -> set[tuple[str, str]]:
        """Each run's checkpoint that was read last, unless one has been saved here since. A restart would read it."""
        known, self._newest_at_read, current = self._newest_at_read, {}, set()
        for run, id in {window.run: window.checkpoint for window in self._cache.windows}.items():
            complete = filter(None, (attempt.checkpoints.newest_complete for attempt in self._node.of_run(run)))
            newest = max((checkpoint.id for checkpoint in complete), default="")
            self._newest_at_read[run, id] = known.get((run, id), newest)
            if newest <= self._newest_at_read[run, id]:
                current.add((run, id))
        return current

    def note_read(self, run: str, id: str) -> None:
        self._newest_at_read.pop((run, id), None)
        self._current()

    def tidy(self, being_read: Collection[tuple[str, str]]) -> None:
        """Give back what the host is short of, and the windows that have been idle for as long as a slot may be."""
        node, cache, now = self._node, self._cache, time.monotonic()
        if not cache.windows:
            return
        cache.shrink(self._host_allows())
        current = self._current()
        training = {attempt.run for attempt in node.attempts.values() if attempt.ranks.watchers}
        for window in list(cache.windows):
            named = window.run, window.checkpoint
            if window.pins or named in being_read or (window.path and named in current and window.run in training):
                window.used_at = now
            elif not window.path or now - window.used_at > (node.waits.cache if named in current else node.waits.spare):
                cache.remove(window)
