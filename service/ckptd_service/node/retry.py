"""The pauses between tries of work that must reach the store in the end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from ..core.messages import Trouble
from ..errors import StoreError
from ..logs import about

log = logging.getLogger(__name__)

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0


class Retry:
    def __init__(self, run: str, on_change: Callable[[Trouble | None], None]) -> None:
        self._run = run
        self._on_change = on_change
        self._trouble: Trouble | None = None
        self._pause = _FIRST_PAUSE

    def clear(self) -> None:
        if self._trouble:
            self._trouble = None
            self._on_change(None)

    async def attempt(self, work: Awaitable[None]) -> bool:
        """Returns whether it worked, after a pause if it did not."""
        try:
            await work
        except StoreError as error:
            message, refused = str(error), error.cause == "refused"
        except Exception as error:
            # The shards are sound as far as anyone knows, so they stay owed.
            log.exception("a flush failed", extra=about(self._run))
            message, refused = f"the flush failed with {error!r}.", True
        else:
            self.clear()
            return True
        self._pause = min(2 * self._pause, _LONGEST_PAUSE) if self._trouble else _FIRST_PAUSE
        before = self._trouble or Trouble(message, time.time(), 0)
        self._trouble = Trouble(message, before.since, before.refusals + 1 if refused else 0)
        log.error("%s The flush will be tried until it works.", message, extra=about(self._run))
        self._on_change(self._trouble)
        await asyncio.sleep(self._pause)
        return False
