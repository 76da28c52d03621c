"""Refuses a restore whose nodes do not share one store, so that the job does not train until its first flush."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Sequence

from ...core.records import Contact
from ...errors import NotFound, PeerError, ServiceError, StoreError
from ...stores import Body
from ..node import Node
from ..peers import one_store
from ..peers.protocol import PROBE, Question, Sighting


class StoreProbe:
    """Only a clear answer refuses. Whatever stays unknown is left to `UploadCheck`, which every commit must pass."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._in_thread = node.pools.records.run
        # The members of the last job that was not refused. An adapter reads a checkpoint in several restores.
        self._passed: set[Contact] = set()

    async def check(self, run: str, members: Sequence[Contact]) -> None:
        """Write an object, and have each of `members` look for it. Raises `PeerError` if one surely lacks it."""
        if self._passed.issuperset(members):
            return
        waits = self._node.settings.waits
        probing = self._node.tasks.detach("probing the store", run, self._probe(run, members))
        is_done = (await asyncio.wait([probing], timeout=waits.hold + waits.store_lag))[0]
        if is_done and (lacking := probing.result()):
            raise PeerError(one_store.refusal(self._node.store, self._node.peers.host, lacking[0].host))
        self._passed = set(members)

    async def _probe(self, run: str, members: Sequence[Contact]) -> list[Contact]:
        store, question = self._node.store, Question(run, token=secrets.token_hex(16))
        key = one_store.probe_key(question.token)
        try:
            await self._in_thread(lambda: store.put(key, Body.of(b"")))
        except StoreError:
            # Credentials that only read are enough for a restore.
            return []
        try:
            deadline = time.monotonic() + self._node.settings.waits.store_lag
            sightings = await asyncio.gather(*(self._ask(member, question, deadline) for member in members))
            return [member for member, sighting in zip(members, sightings, strict=True) if sighting == "absent"]
        finally:
            with contextlib.suppress(StoreError):
                await self._in_thread(lambda: store.delete([key]))

    async def _ask(self, member: Contact, question: Question, deadline: float) -> Sighting:
        waits = self._node.settings.waits
        while True:
            try:
                sighting = await self._node.peers.ask(member, PROBE, question, waits.hold)
            except ServiceError:
                return "unknown"
            if sighting != "absent" or time.monotonic() >= deadline:
                return sighting
            await asyncio.sleep(waits.redial)

    async def look(self, token: str) -> Sighting:
        """Answer another node's probe."""
        store = self._node.store
        try:
            await self._in_thread(lambda: store.get(one_store.probe_key(token)))
        except NotFound:
            return "unknown" if await self._in_thread(lambda: one_store.may_lag(store)) else "absent"
        return "seen"
