"""The stream between a leader and one follower, from both ends. The leader opens it, and opens it again."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from ..core.leader import Event, Gone
from ..core.messages import Announcement, Report
from ..core.models import RankStatus
from ..core.records import Contact
from ..errors import ServiceError
from ..logs import about
from .attempt import Attempt
from .means import Means
from .peers import Appointment, PieceLists, dump, parse

log = logging.getLogger(__name__)

# Long enough for a sidecar to be restarted. Only then do its shards stop counting.
_GONE_AFTER = 5.0
_REDIAL = 0.25


class Link:
    def __init__(
        self,
        attempt: Attempt,
        contact: Contact,
        means: Means,
        tell: Callable[[Event], None],
        view: Callable[[str], Announcement],
        on_return: Callable[[], None],
    ) -> None:
        self.contact = contact
        self.is_up = False
        self.error: str | None = None
        self.ranks: tuple[RankStatus, ...] = ()
        self._attempt = attempt
        self._means = means
        self._tell = tell
        self._view = view
        self._on_return = on_return
        self._news = asyncio.Event()
        self._gone: asyncio.TimerHandle | None = None
        self._task = asyncio.create_task(self._keep())

    def wake(self) -> None:
        self._news.set()

    def close(self) -> None:
        self._task.cancel()
        if self._gone:
            self._gone.cancel()

    async def _keep(self) -> None:
        while True:
            try:
                with self._means.peers.call(self.contact, "Lead", "stream_stream") as call:
                    await self._converse(call)
                self.error = f"the sidecar on {self.contact.host} hung up."
            except (ServiceError, ValueError) as error:
                self.error = str(error)
            self.is_up = False
            self._gone = self._gone or asyncio.get_running_loop().call_later(_GONE_AFTER, self._declare_gone)
            await asyncio.sleep(_REDIAL)

    def _declare_gone(self) -> None:
        log.warning("%s", self.error, extra=about(self._attempt.run))
        self._tell(Gone(self.contact.node))

    async def _converse(self, call: Any) -> None:
        attempt, lists = self._attempt, PieceLists()
        term = attempt.team.term if attempt.team else attempt.record.id
        hello = dump(Appointment(attempt.run, attempt.record, term, self._means.peers.own, self.contact))
        speaking = asyncio.create_task(self._speak(call, hello))
        try:
            async for data in call:
                report = lists.fill(parse(Report, data))
                returned, self.is_up, self.ranks = self._gone is not None, True, report.ranks
                if self._gone:
                    self._gone.cancel()
                    self._gone = None
                self._tell(dataclasses.replace(report, node=self.contact.node))
                if returned:
                    self._on_return()
                self.wake()
                self._means.changed.fire()
        finally:
            speaking.cancel()
            # If writing failed, reading has the reason.
            await asyncio.gather(speaking, return_exceptions=True)

    async def _speak(self, call: Any, hello: bytes) -> None:
        await call.write(hello)
        said = None
        while True:
            await self._news.wait()
            self._news.clear()
            if self.is_up and (view := self._view(self.contact.node)) != said:
                said = view
                await call.write(dump(view))


async def follow(attempt: Attempt, announcements: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """Yield a report whenever it differs from the last, until the leader goes or another takes its place."""
    news, lists, said = asyncio.Event(), PieceLists(), None
    replaced, attempt.upstream = attempt.upstream, news.set
    if replaced:
        replaced()

    async def listen() -> None:
        async for data in announcements:
            if attempt.upstream == news.set:
                attempt.hear(parse(Announcement, data))
                news.set()

    listening = asyncio.create_task(listen())
    listening.add_done_callback(lambda _: news.set())
    try:
        while attempt.upstream == news.set and not listening.done():
            news.clear()
            report = dataclasses.replace(attempt.snapshot(), ranks=attempt.rank_statuses())
            if report != said:
                said = report
                yield dump(lists.strip(report))
            await news.wait()
    finally:
        listening.cancel()
        if attempt.upstream == news.set:
            attempt.upstream = None
            attempt.announcement = dataclasses.replace(attempt.announcement, flush=None, trouble=None, pruning=False)
            attempt.report()
        await asyncio.gather(listening, return_exceptions=True)
