"""Keeps a reader's hold in the store for as long as a checkpoint is open."""

import asyncio
import contextlib
import functools

from ...errors import StoreError
from ...repository import holds
from ...repository.run import StoredRun
from ..context import NodeContext


class HoldKeeper:
    """Takes the hold, renews it, and removes it after `end`. `task` is done once the hold has left the store."""

    def __init__(self, context: NodeContext, run: StoredRun, id: str) -> None:
        self._context = context
        self._run = run
        self._ended = asyncio.Event()
        taking = context.pools.records.run(lambda: holds.hold_for_reading(run, id))
        self._taken = context.tasks.detach("holding a checkpoint", run.name, taking)
        self.task = context.tasks.detach("holding a checkpoint", run.name, self._keep())

    async def taken(self) -> None:
        """Raises `Deleted`. It waits only briefly, as a store that takes no writes must not hold up a restore."""
        if (await asyncio.wait([self._taken], timeout=self._context.waits.hold))[0]:
            self._taken.result()

    def end(self) -> None:
        self._ended.set()

    async def _keep(self) -> None:
        (hold,) = await asyncio.gather(self._taken, return_exceptions=True)
        if hold is None or isinstance(hold, BaseException):
            return
        in_thread = self._context.pools.records.run
        while not self._ended.is_set():
            try:
                await asyncio.wait_for(self._ended.wait(), holds.HOLD_SECONDS / 4)
            except asyncio.TimeoutError:
                with self._context.tasks.guarding("renewing a hold", self._run.name), contextlib.suppress(StoreError):
                    hold = await in_thread(functools.partial(holds.renew, self._run, hold))
        await in_thread(functools.partial(holds.release, self._run, hold))
