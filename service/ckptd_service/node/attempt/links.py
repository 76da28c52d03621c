"""The two ends of the call between a leader and one member. Announcements go down it, and reports come up."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from ...core.attempt.members import LinkStatus
from ...core.messages import Announcement, Report
from ...errors import ServiceError
from ...typed_json import dump, parse
from ..peers.calls import BROKEN_CALL
from ..peers.protocol import LEAD, Appointment, PieceLists
from ..runtime.tasks import RestartingTask
from .chores import Scope


class LinkToMember:
    """The leader's end. It opens the call, and opens it again when it breaks."""

    def __init__(self, scope: Scope, term: str, status: LinkStatus) -> None:
        self.status = status
        # Set to have the member sent its view, if that has changed.
        self.news = asyncio.Event()
        self._attempt, self._context, self._term = scope.attempt, scope.context, term
        self._call: Any = None
        self._name = f"leading {status.contact.host}"
        self._caller = RestartingTask(scope.context.tasks, self._name, scope.attempt.run, self._keep_calling)
        self._speaker = RestartingTask(scope.context.tasks, self._name, scope.attempt.run, self._speak)
        self._caller.start()

    def close(self) -> None:
        self._caller.stop()
        self._speaker.stop()

    async def _keep_calling(self) -> None:
        attempt, peers, member = self._attempt, self._context.peers, self.status.contact
        while True:
            await self._context.peers.take_turn()
            why = f"the sidecar on {member.host} hung up."
            try:
                with peers.call(member, LEAD) as self._call:
                    # If writing fails, reading gets the reason.
                    with contextlib.suppress(*BROKEN_CALL):
                        appointment = Appointment(attempt.run, attempt.record, self._term, peers.own, member)
                        await self._call.write(dump(appointment))
                    self._speaker.start()
                    await self._listen()
            except (ServiceError, ValueError) as error:
                why = str(error)
            except Exception as error:
                self._context.tasks.note_failure(self._name, attempt.run, error)
            self._speaker.stop()
            attempt.note_break(member.node, why)
            await asyncio.sleep(self._context.waits.redial)

    async def _listen(self) -> None:
        lists, node = PieceLists(), self.status.contact.node
        async for data in self._call:
            await self._context.peers.take_turn()
            self._attempt.hear_member(dataclasses.replace(lists.fill(parse(Report, data)), node=node))
            self.news.set()

    async def _speak(self) -> None:
        said = None
        with contextlib.suppress(*BROKEN_CALL):
            while True:
                await self._context.peers.take_turn()
                self.news.clear()
                if self.status.is_up and (view := self._attempt.view(self.status.contact.node)) != said:
                    are_known = said is not None and said.acquaintances == view.acquaintances
                    said = view
                    await self._call.write(dump(dataclasses.replace(view, acquaintances=()) if are_known else view))
                await self.news.wait()


class LinkToLeader:
    """A member's end. It lasts for one call."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self._scope.changed.fire()

    async def converse(self, announcements: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        """Yield a report whenever it differs from the last, until the leader goes or another takes its place."""
        attempt, lists, said = self._scope.attempt, PieceLists(), None
        listening = self._scope.context.tasks.detach("hearing the leader", attempt.run, self._listen(announcements))
        try:
            while not self._stopped:
                if (report := attempt.report()) == said:
                    await self._scope.changed.wait()
                else:
                    said = report
                    yield dump(lists.strip(report))
        finally:
            listening.cancel()

    async def _listen(self, announcements: AsyncIterator[bytes]) -> None:
        try:
            with contextlib.suppress(*BROKEN_CALL):
                async for data in announcements:
                    if not self._stopped:
                        self._scope.attempt.hear(parse(Announcement, data))
        finally:
            # Whatever ended it, the call ends too, and the leader calls again.
            self.stop()
