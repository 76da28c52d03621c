"""Keeps a reader's hold in the store for as long as a checkpoint is open."""

import asyncio
import contextlib
import functools

from ..errors import StoreError
from ..repository import holds
from ..repository.run import StoredRun
from .pools import Pool

# A store that takes reads but not writes must not hold up a restore.
_PATIENCE = 5.0


class ReadLease:
    def __init__(self, run: StoredRun, id: str, pool: Pool) -> None:
        self._ended = asyncio.Event()
        self._taken = asyncio.create_task(pool.insist(lambda: holds.hold_for_reading(run, id)))
        self.task = asyncio.create_task(self._keep(run, pool))

    async def taken(self) -> None:
        """Raises `Deleted`."""
        if (await asyncio.wait([self._taken], timeout=_PATIENCE))[0]:
            self._taken.result()

    def end(self) -> None:
        self._ended.set()

    async def _keep(self, run: StoredRun, pool: Pool) -> None:
        (lease,) = await asyncio.gather(self._taken, return_exceptions=True)
        if lease is None or isinstance(lease, BaseException):
            return
        while not self._ended.is_set():
            try:
                await asyncio.wait_for(self._ended.wait(), holds.HOLD_SECONDS / 4)
            except asyncio.TimeoutError:
                with contextlib.suppress(StoreError):
                    lease = await pool.run(functools.partial(holds.renew, run, lease))
        await pool.run(functools.partial(holds.release, run, lease))
