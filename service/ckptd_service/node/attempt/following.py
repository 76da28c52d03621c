"""The role of a node whose leader is another node's sidecar. `link.py` is the leader's end of the same stream."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING

from ...core.messages import Announcement
from ..runtime.peer_protocol import PieceLists, dump, parse
from ..runtime.peers import BROKEN_CALL

if TYPE_CHECKING:
    from .runner import AttemptRunner


class Following:
    """It lasts for one call from the leader."""

    def __init__(self, attempt: "AttemptRunner") -> None:
        self._attempt = attempt
        self._news = asyncio.Event()
        self._stopped = False

    def report(self) -> None:
        """Have `converse` send the leader a report, which `Link._listen` receives."""
        self._news.set()

    def stop(self) -> None:
        self._stopped = True
        self._news.set()

    async def converse(self, announcements: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        """Yield a report whenever it differs from the last, until the leader goes or another takes its place."""
        attempt, lists, said = self._attempt, PieceLists(), None
        listening = attempt.context.tasks.detach("following the leader", attempt.run, self._listen(announcements))
        try:
            while not self._stopped:
                self._news.clear()
                report = dataclasses.replace(attempt.snapshot(), ranks=attempt.rank_statuses())
                if report != said:
                    said = report
                    yield dump(lists.strip(report))
                await self._news.wait()
        finally:
            listening.cancel()

    async def _listen(self, announcements: AsyncIterator[bytes]) -> None:
        try:
            with contextlib.suppress(*BROKEN_CALL):
                async for data in announcements:
                    if not self._stopped:
                        self._attempt.hear(parse(Announcement, data))
                        self.report()
        finally:
            # Whatever ended it, the call ends too, and the leader calls again.
            self.stop()
