"""Passes requests to save on to this node's jobs, and makes those of REST and the page."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from ...core.job_ledger import JobAccount
from ...core.models import SaveRequest
from ...errors import StoreError
from ...repository import requests
from ..node import Node
from ..runtime.signal import Signal
from .queries import Runs


class Requests:
    """Only the event loop may touch it."""

    def __init__(self, node: Node, runs: Runs) -> None:
        self._node = node
        self._runs = runs
        self._made = Signal()

    async def for_job(self, job: JobAccount) -> AsyncIterator[tuple[str, str | None]]:
        """Yields the id and the tag of each that the job has yet to answer. It waits for more for ever."""
        run, known = self._node.catalog.run(job.run), set(job.record.answers)
        while True:
            await self._made.wait(self._node.settings.waits.requests)
            found = {}
            # The flushes and the heartbeats report a store that fails.
            with contextlib.suppress(StoreError):
                found = await self._node.pools.records.run(lambda: requests.unread(run, job.start.id, known))
            for id, record in found.items():
                known.add(id)
                yield id, record.tag

    async def make(self, run: str, tag: str | None, patience: float | None) -> SaveRequest:
        """With `patience`, it waits that long for the checkpoint to be durable."""
        request = await self._runs.read(run, lambda history: requests.ask(history, tag))
        self._made.fire()
        if patience is None:
            return request
        waiter, deadline = requests.Waiter(request), time.monotonic() + patience
        while not (answered := await self._runs.read(run, waiter.look)):
            if time.monotonic() >= deadline:
                raise waiter.timeout(patience)
            await asyncio.sleep(requests.PAUSE)
        return answered
