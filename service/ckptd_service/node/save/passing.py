"""Waits out an error of the buffer's volume, such as a moment of being read-only, before a save is failed for it."""

import asyncio
import errno
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...buffer.pool import Pool
from ...errors import BufferFull, Unreadable
from ..context import NodeContext

log = logging.getLogger(__name__)

T = TypeVar("T")


async def despite_passing_errors(
    context: NodeContext, pool: Pool, work: Callable[[], Awaitable[T]], patience: float
) -> T:
    """Do `work` again while it raises such errors, for at most `patience` and the wait `buffer_error`."""
    deadline, is_first = time.monotonic() + min(patience, context.waits.buffer_error), True
    while True:
        try:
            return await work()
        except (OSError, Unreadable) as error:
            problem = f"can't use {pool.folder}: {getattr(error, 'strerror', None) or error}"
            # A full volume has its own ways to make room.
            if time.monotonic() >= deadline or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise BufferFull(f"{problem}. Check {pool.flag} and its volume.") from None
            if is_first:
                log.warning("%s. A save waits for that to pass.", problem)
        is_first = False
        await asyncio.sleep(context.waits.first_retry)
