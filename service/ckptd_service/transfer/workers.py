"""Runs transfers in worker processes once there is enough to move, and until then in the sidecar's own threads.

One Python process can encrypt and send only 1 to 3 GB a second, however many threads it has.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..stores import Listener
from . import messages
from .kinds import Tools, Transfer
from .process import WorkerProcess

log = logging.getLogger(__name__)

# For less, starting a process takes longer than the transfer does.
_WORTH_A_WORKER = 32 << 20
BYTES_FOR_EACH = 256 << 20
# The first worker to die is replaced. Each further one is not, for this long, in case memory is short.
_CAUTIOUS_SECONDS = 600.0
_MOST_THREADS = 128

R = TypeVar("R")


class Workers:
    """Only the event loop may touch it. `on_change` is called when a worker has become ready, or has ended."""

    def __init__(self, tools: Tools, most: int, on_change: Callable[[], None]) -> None:
        self._tools = tools
        self._most = most
        self._on_change = on_change
        self._processes: list[WorkerProcess] = []
        self._deaths: list[float] = []
        self._changed = asyncio.Event()
        self._wanted = 0
        # The gates keep it from growing that far.
        self._threads = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="transfer")

    @property
    def ready(self) -> list[WorkerProcess]:
        return [process for process in self._processes if process.is_ready]

    def expect(self, size: int) -> None:
        """Start as many as suit a transfer of `size` bytes. They stay for the next one."""
        self._deaths = [at for at in self._deaths if time.monotonic() - at < _CAUTIOUS_SECONDS]
        self._wanted = max(self._wanted, math.ceil(size / BYTES_FOR_EACH) if size > _WORTH_A_WORKER else 0)
        try:
            while len(self._processes) < min(self._wanted, self._most - max(0, len(self._deaths) - 1)):
                setup = messages.Setup(self._tools.store.url, self._tools.tls)
                self._processes.append(WorkerProcess(setup, self._note_change))
        except OSError as error:
            self._note_death(f"it could not be started: {error.strerror}")

    def expect_soon(self, size: int, delay: float) -> None:
        if delay:
            asyncio.get_running_loop().call_later(delay, self.expect, size)
        else:
            self.expect(size)

    async def await_ready(self, size: int) -> None:
        """Return once a transfer of `size` bytes had best begin."""
        self.expect(size)
        if size > _WORTH_A_WORKER:
            await self.await_any()

    async def await_any(self) -> None:
        """Wait for a worker, if one is starting."""
        while self._processes and not self.ready:
            self._changed.clear()
            await self._changed.wait()

    def _note_death(self, ending: str) -> None:
        self._deaths.append(time.monotonic())
        log.warning("a transfer worker has ended (%s). Its transfers are done again, and nothing is lost.", ending)

    def _note_change(self, process: WorkerProcess) -> None:
        if process.ending:
            self._processes.remove(process)
            if self._most:
                self._note_death(process.ending)
                self.expect(0)
        self._changed.set()
        self._on_change()

    async def run(self, transfer: Transfer[R], fds: Sequence[int], listener: Listener) -> R:
        """It must not be cancelled, as the transfer would go on with its files. Raises `WorkerDied`."""
        if ready := self.ready:
            result: R = await min(ready, key=lambda process: process.load).submit(transfer, fds, listener)
            return result
        return await asyncio.wrap_future(self._threads.submit(transfer.do, self._tools, fds))

    async def close(self) -> None:
        self._most = 0
        for process in self._processes:
            process.stop()
        while self._processes:
            self._changed.clear()
            await self._changed.wait()
