"""Waits for several transfers. None may outlive its caller, whose pin is all that keeps its slot from reuse."""

import asyncio
import contextlib
from collections.abc import Awaitable, Collection, Iterable
from typing import Any

from ..errors import StoreError


async def outlast(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Wait until all have ended, however often this task is cancelled meanwhile. Their errors are dropped."""
    while not all(task.done() for task in tasks):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.exception()


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await outlast(tasks)


async def wait_for_all(work: Iterable[Awaitable[Any]]) -> None:
    """Wait for everything, even after a failure. Then raise one error, if possible not the store's."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    except asyncio.CancelledError:
        await outlast(tasks)
        raise
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise next((error for error in errors if not isinstance(error, StoreError)), errors[0])
