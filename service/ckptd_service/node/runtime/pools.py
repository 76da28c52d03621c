"""The three bounded thread pools. Work goes in as values and comes back as values."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ... import host
from ...stores import RECORD_CALLS, TRANSFERS

T = TypeVar("T")

CPU_THREADS = min(16, host.cores())


class Pool:
    def __init__(self, name: str, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix=name)

    async def run(self, work: Callable[[], T]) -> T:
        """If cancelled, it still waits for work that has begun, so that pins outlast their use."""
        submitted = self._executor.submit(work)
        future = asyncio.wrap_future(submitted)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            if not submitted.cancel():
                await asyncio.wait([future])
                future.exception()
            raise


class Pools:
    def __init__(self) -> None:
        self.cpu = Pool("cpu", CPU_THREADS)
        # For late files' parts, and a local store's chunks. The transfer engine has all other transfers.
        self.transfers = Pool("transfer", TRANSFERS)
        self.records = Pool("record", RECORD_CALLS)
