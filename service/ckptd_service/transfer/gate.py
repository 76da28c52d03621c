"""Decides when each transfer may begin: by connections, by memory and by bandwidth."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from ..stores import News
from .concurrency import Concurrency

# While the limit may grow with time alone.
_LOOK_AGAIN = 0.02


class Pace:
    """Keeps the bytes of one direction to `rate` a second, by spacing out the transfers' starts."""

    def __init__(self, rate: float | None) -> None:
        self.rate = rate
        self._free_at = 0.0

    async def wait(self, size: int) -> None:
        if self.rate:
            start = max(self._free_at, time.monotonic())
            self._free_at = start + size / self.rate
            await asyncio.sleep(start - time.monotonic())


@dataclass
class Connections:
    """A cap that several gates share. When more than one of them has work waiting, they share it equally."""

    most: int
    gates: list["Gate"] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def has_one_for(self, gate: "Gate") -> bool:
        wanting = sum(1 for other in self.gates if other.waiting)
        is_within_share = gate.running < -(-self.most // max(1, wanting))
        return is_within_share and sum(other.running for other in self.gates) < self.most


class Gate:
    """Lets one kind of transfer through in the order of arrival. Only the event loop may touch it."""

    def __init__(self, connections: Connections, memory: int) -> None:
        self.concurrency = Concurrency(connections.most)
        # While this is set, it is the limit, and nothing is measured.
        self.fixed: int | None = connections.most
        self.running = self.waiting = 0
        self._connections = connections
        self._free_memory = memory
        self._queue = asyncio.Lock()
        connections.gates.append(self)

    @property
    def limit(self) -> int:
        return self.fixed or self.concurrency.limit

    def wake(self) -> None:
        self._connections.changed.set()

    def _has_room(self, memory: int) -> bool:
        fits = memory <= self._free_memory or not self.running
        return fits and self.running < self.limit and self._connections.has_one_for(self)

    async def _await_room(self, memory: int) -> None:
        while not self._has_room(memory):
            self._connections.changed.clear()
            if self.concurrency.is_on_trial and self.running >= self.concurrency.limit:
                await asyncio.sleep(_LOOK_AGAIN)
                self.concurrency.hurry(time.monotonic())
            else:
                await self._connections.changed.wait()

    async def enter(self, size: int, memory: int, pace: Pace) -> "Turn":
        """Wait until a transfer of `size` bytes, which needs `memory` while it runs, may begin."""
        self.waiting += 1
        try:
            async with self._queue:
                if not (self.running or self.fixed):
                    self.concurrency.note_start(time.monotonic())
                await self._await_room(memory)
                await pace.wait(size)
                await self._await_room(memory)
                self.running += 1
                self._free_memory -= memory
                return Turn(self, size, memory)
        finally:
            self.waiting -= 1
            self.wake()

    def leave(self, memory: int) -> None:
        self.running -= 1
        self._free_memory += memory
        self.wake()


class Turn:
    """One transfer's place among those under way. A `with` block ends it."""

    def __init__(self, gate: Gate, size: int, memory: int) -> None:
        self._gate = gate
        self._size = size
        self._memory = memory
        self._round = gate.concurrency.round
        self._began = time.monotonic()

    def __enter__(self) -> "Turn":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self._gate.leave(self._memory)

    def last_for(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start `work`, and end when it does, even if it is cancelled before it has begun."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.end())
        return task

    def note_done(self) -> None:
        gate, now = self._gate, time.monotonic()
        if not gate.fixed:
            gate.concurrency.note_done(self._round, self._size, now - self._began, gate.running, now)

    def hear(self, news: News) -> None:
        if news == "throttled":
            self._gate.concurrency.note_throttled(self._round)
        else:
            self._gate.concurrency.note_flowing(time.monotonic() - self._began)
