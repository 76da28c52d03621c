"""What the nodes of one restore agree on, so that each record and each chunk leaves the store once.

A record is read by its home (`core/roster.py`), which passes it on. A chunk is read by its *owner*: the first node
that *claims* it at its home. So an owner always needs the chunk itself, and a slow node takes on less.

All of this only spares the store. Whatever fails here is read from there.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ckptd_common.names import step_of

from ...core import records
from ...core.records import Contact
from ...core.roster import Roster
from ...errors import NotFound, PeerError, ServiceError
from ...logs import about
from ...repository.run import StoredRun
from ..peers.protocol import CLAIM, RECORDS, Claims, Query, Question, Records
from ..runtime.tasks import SharedWork

log = logging.getLogger(__name__)

# With so many out of reach, the fault is probably this node's own, and each further try would cost a timeout.
_MOST_FAILED = 3
_CALLS_AT_ONCE = 64

T = TypeVar("T")


@dataclass(frozen=True)
class Means:
    """What a team uses of its node."""

    ask: Callable[[Contact, Query[Any], Question], Awaitable[Any]]
    in_thread: Callable[[Callable[[], bytes]], Awaitable[bytes]]
    detach: Callable[[Any], "asyncio.Task[Any]"]
    has_chunk: Callable[[str], bool]


class Team:
    """One node's part. `owners` has the owner's name for each chunk whose home this is, and may outlast the team."""

    def __init__(
        self, run: StoredRun, about: Question, roster: Roster, own: str, owners: dict[str, str], means: Means
    ) -> None:
        self.roster = roster
        self._numbers = {contact.node: number for number, contact in enumerate(roster.nodes)}
        self.own = self._numbers[own]
        self.about = replace(about, node=self.own)
        self.failed: set[int] = set()
        self._run = run
        self._owners = owners
        self._means = means
        self._likely_owner: int | None = None
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        # By key: the records that this node has for the others.
        self._keep = SharedWork(means.detach)
        # By node: the indexes for a call that has yet to be made.
        self._unasked: dict[int, tuple[dict[int, str], asyncio.Task[dict[int, bytes]]]] = {}

    def note_caches(self, nodes: Collection[str]) -> None:
        """A node that replaces another knows no owners, but the others may have its stretch from their last read."""
        lacking = {number for node, number in self._numbers.items() if node not in nodes}
        self._likely_owner = self.roster.stand_in(self.own, lacking) if self.own in lacking else None

    def note_failure(self, number: int, error: ServiceError) -> None:
        if number not in self.failed:
            self.failed.add(number)
            step = step_of(self.about.checkpoint)
            log.warning(
                "the other nodes take over a share of reading step %d, as %s",
                step,
                error,
                extra=about(self._run.name, step),
            )

    def _stand_in(self, home: int) -> int | None:
        return self.roster.stand_in(home, self.failed) if len(self.failed) < _MOST_FAILED else None

    async def _ask(self, number: int, query: Query[T], question: Question) -> T | None:
        """`None` if that node has failed, which is then noted."""
        try:
            answer: T = await self._means.ask(self.roster.nodes[number], query, question)
        except (NotFound, PeerError) as error:
            self.note_failure(number, error)
            return None
        return answer

    # Records.

    async def _from_store(self, key: str, digest: str) -> bytes:
        return await self._means.in_thread(lambda: self._run.bytes_named(key, digest))

    def _own_index(self, rank: int, digest: str) -> Awaitable[bytes]:
        key = self._run.index_key(self.about.checkpoint, rank, digest)
        return self._keep(key, lambda: self._from_store(key, digest))

    async def _ask_for_indexes(self, number: int) -> dict[int, bytes]:
        async with self._calls:
            question = replace(self.about, indexes=self._unasked.pop(number)[0])
            found = None if number in self.failed else await self._ask(number, RECORDS, question)
        return found.indexes if found else {}

    async def index(self, world_size: int, rank: int, digest: str) -> bytes:
        """Its bytes, verified. Those that are wanted at the same time take one call to each home."""
        while (number := self._stand_in(self.roster.home(world_size, rank))) not in (None, self.own):
            if number not in self._unasked:
                self._unasked[number] = {}, self._means.detach(self._ask_for_indexes(number))
            wanted, call = self._unasked[number]
            wanted[rank] = digest
            if records.digest(data := (await asyncio.shield(call)).get(rank, b"")) == digest:
                return data
            if number not in self.failed:
                break
        return await self._own_index(rank, digest)

    async def _read_layout(self, name: str) -> bytes:
        parent, digest = self.roster.parent(self.own), name.partition("/")[2]
        found = await self._ask(parent, RECORDS, replace(self.about, layout=name)) if parent != self.own else None
        if found and records.digest(found.layout) == digest:
            return found.layout
        return await self._from_store(self._run.layout_key(name), digest)

    async def layout(self, name: str) -> bytes:
        """Its bytes, verified. All nodes need it, so it spreads down a tree."""
        return await self._keep(name, lambda: self._read_layout(name))

    async def records_for_peer(self, asked: Question) -> Records:
        """It leaves out what it can't read. The other node then asks the store, which names the cause."""

        async def tried(reading: Awaitable[bytes]) -> bytes:
            try:
                return await reading
            except ServiceError:
                return b""

        indexes = await asyncio.gather(*(tried(self._own_index(*named)) for named in asked.indexes.items()))
        layout = await tried(self.layout(asked.layout)) if asked.layout else b""
        return Records(dict(zip(asked.indexes, indexes, strict=True)), layout)

    # Chunks.

    async def claim(self, home: int, digests: Sequence[str], passed_over: int | None) -> Sequence[int]:
        """The owner of each chunk. `passed_over` is one that has failed to give them."""
        while (number := self._stand_in(home)) is not None:
            failed = self.failed if passed_over is None else {*self.failed, passed_over}
            question = replace(self.about, digests=tuple(digests), failed=tuple(failed))
            found = self.award(question) if number == self.own else await self._ask(number, CLAIM, question)
            if found:
                return found.owners
        return [self.own] * len(digests)

    def award(self, asked: Question) -> Claims:
        """As the chunks' home. One whose owner is unknown or has failed goes to the node that asks."""
        owners = []
        for digest in asked.digests:
            known = self._numbers.get(self._owners.get(digest, ""))
            # The node that asks lacks it, even if it was the owner in an earlier restore.
            known = None if known == asked.node else known
            candidates = known, self.own if self._means.has_chunk(digest) else self._likely_owner
            owners.append(next((c for c in candidates if c is not None and c not in asked.failed), asked.node))
            self._owners[digest] = self.roster.nodes[owners[-1]].node
        return Claims(tuple(owners))
