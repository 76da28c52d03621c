"""The pauses between tries of work that must reach the store in the end, such as a flush."""

import asyncio
import logging
import time
from collections.abc import Awaitable

from ckptd_proto.hiding import scrub

from ...core.messages import Trouble
from ...errors import StoreError
from ...logs import about
from .tasks import Supervisor

log = logging.getLogger(__name__)


class Backoff:
    """`trouble` describes the failures since the last success. Its owner tells the ranks when that changes."""

    def __init__(self, tasks: Supervisor, name: str, run: str) -> None:
        self.trouble: Trouble | None = None
        self._tasks = tasks
        self._name = name
        self._run = run
        self._pause = 0.0

    def clear(self) -> bool:
        """Forget the trouble, and return whether there was any."""
        had, self.trouble = self.trouble is not None, None
        return had

    async def fails(self, work: Awaitable[None]) -> bool:
        """Do `work`, and note it as trouble if it fails."""
        try:
            await work
            return False
        except StoreError as error:
            message, refused = str(error), error.cause == "refused"
        except Exception as error:
            # The shards are sound as far as anyone knows, so they are still to be flushed.
            self._tasks.note_failure(self._name, self._run, error)
            message, refused = scrub(f"the flush failed with {error!r}."), True
        waits = self._tasks.waits
        self._pause = min(2 * self._pause, waits.longest_retry) if self.trouble else waits.first_retry
        before = self.trouble or Trouble(message, time.time(), 0)
        self.trouble = Trouble(message, before.since, before.refusals + 1 if refused else 0)
        log.error("%s The flush will be tried until it works.", message, extra=about(self._run))
        return True

    async def pause(self) -> None:
        await asyncio.sleep(self._pause)
