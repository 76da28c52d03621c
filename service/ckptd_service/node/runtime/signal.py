"""Lets tasks sleep until something changes."""

import asyncio
import time
from collections.abc import Callable


class Signal:
    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def fire(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self, timeout: float | None = None) -> None:
        """Return at the next `fire`, or after `timeout`. The caller looks again in either case."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            await asyncio.wait([waiter], timeout=timeout)
        finally:
            self._waiters.discard(waiter)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for `condition`, which only changes at a `fire`. Returns whether it holds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not condition():
            if deadline is not None and time.monotonic() >= deadline:
                return False
            await self.wait(None if deadline is None else deadline - time.monotonic())
        return True
