"""The copies of a checkpoint's shards, nearest first: this node's slot, other nodes' slots, and the store."""

import asyncio
import contextlib
import functools
import logging
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from ckptd_common.names import attempt_of, step_of

from ...buffer.cache import Source, Window
from ...buffer.slot import Slot
from ...core import records
from ...core.records import CommitRecord, Contact, IndexRecord, Member
from ...core.roster import Roster
from ...errors import Corrupt, NotFound, PeerError, ServiceError
from ...logs import about
from ...repository import holds
from ..node import Node
from ..peers.protocol import HEADER, INDEX, PLACES, ROSTER, Header, Places, Query, Question
from ..runtime.tasks import SharedWork
from .locator import ShardLocator
from .team import Means, Team

log = logging.getLogger(__name__)

T = TypeVar("T")


class Located(NamedTuple):
    """A chunk, and a file of this host that has it as it is, if there is one."""

    rank: int
    position: int
    size: int
    digest: str
    file: str = ""
    offset: int = 0


class Index(NamedTuple):
    tree: tuple[int, int]
    chunks: Sequence[Located]
    source: Source
    is_spilled: bool = False


class Company(NamedTuple):
    """Whom a rank reads with. `Reading` in sidecar.proto says what the fields mean."""

    guide: Contact
    members: Iterable[Member]
    # Whether it comes with the rank's Open. If a later call is the first, this sidecar has been restarted.
    is_opening: bool


def at_positions(chunks: Sequence[T], positions: Sequence[int]) -> list[T]:
    if positions and not 0 <= min(positions) <= max(positions) < len(chunks):
        raise ValueError(f"the shard has only {len(chunks)} chunks.")
    return [chunks[position] for position in positions]


class Sources:
    """Owns what is known of one checkpoint's copies, and of those that have failed. Only the event loop touches it."""

    def __init__(self, node: Node, locator: ShardLocator, run: str, id: str, restore: str) -> None:
        self.run = node.catalog.run(run)
        self.id = id
        # How many ranks saved it, once its header is known.
        self.world_size = 0
        # Empty for those who read alone.
        self.restore = restore
        # The windows that were filled for this read, and whether the buffer's volume has refused one.
        self.fetched = weakref.WeakSet[Window]()
        self.lacks_volume = False
        self._node = node
        self._locator = locator
        # The sidecar that planned the restore, which knows where the shards are, unless this is that one.
        self._guide: Contact | None = None
        # It is put off, as a restore from this node's slots needs no team.
        self._forming: Callable[[], Coroutine[Any, Any, Team | None]] | None = None
        # What has been asked for, so that the node's ranks share each answer.
        self._once = SharedWork(self.detach)
        # By rank: what is wrong with this node's own slot.
        self._damage: dict[int, ServiceError] = {}
        # By node: those that are not asked again.
        self._unreachable: dict[str, PeerError] = {}

    def detach(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self._node.tasks.detach("reading", self.run.name, work)

    def question(self, rank: int = 0, positions: Sequence[int] = ()) -> Question:
        return Question(self.run.name, self.id, rank=rank, positions=tuple(positions), restore=self.restore)

    async def ask(self, peer: Contact, query: Query[T], question: Question) -> T:
        return await self._node.peers.ask(peer, query, question, self._node.waits.peer_read)

    def join(self, company: Company, owners: dict[str, str]) -> None:
        """`owners` is for `Team`."""
        if company.guide.node != self._node.peers.node:
            self._guide = company.guide
        if self.restore and not self.has_joined and ((members := list(company.members)) or self._guide):
            self._forming = functools.partial(self._form_team, company, Roster.of(members) if members else None, owners)

    @property
    def has_joined(self) -> bool:
        return self._forming is not None

    async def _form_team(self, company: Company, roster: Roster | None, owners: dict[str, str]) -> Team | None:
        node, question = self._node, self.question()
        try:
            roster = roster or await self.ask(company.guide, ROSTER, question)
        except ServiceError as error:
            self.warn_of(error, "is read without sharing among the nodes")
            return None
        if all(contact.node != node.peers.node for contact in roster.nodes):
            return None

        def has_chunk(digest: str) -> bool:
            return bool((cached := node.buffer.cache.find(question.run, digest)) and cached.source)

        means = Means(self.ask, node.pools.records.run, self.detach, has_chunk)
        team = Team(self.run, question, roster, node.peers.node, owners, means)
        team.note_caches((await self._once("places", self._find_places)).caches)
        if not company.is_opening:
            # The others have turned to its stand-in, which now knows more than it does.
            team.failed.add(team.own)
        return team

    async def team(self) -> Team | None:
        return await self._once("team", self._forming) if self._forming else None

    def slots(self) -> dict[int, Slot]:
        return self._node.buffer.holding(self.run.name, self.id)

    def note_damaged_slot(self, rank: int, error: Corrupt) -> None:
        if rank not in self._damage:
            self.warn_of(error)
        self._damage[rank] = error

    def warn_of(self, error: Exception, effect: str = "needs another copy") -> None:
        step = step_of(self.id)
        log.warning("step %d %s, as %s", step, effect, error, extra=about(self.run.name, step))

    @property
    def _may_be_elsewhere(self) -> bool:
        """Whether a shard may be on another node, or in the store before the commit."""
        run, attempt = self.run.name, self._node.attempts.get((self.run.name, attempt_of(self.id)))
        is_through = (
            attempt and attempt.checkpoints.is_buffered(self.id) and len(self.slots()) < attempt.record.world_size
        )
        return bool(is_through or self._node.contacts(run) or self._locator.knows_peers(run, self.id))

    async def header_from_buffers(self) -> Header | None:
        """For a checkpoint that has no commit yet, and whose shards are not all in this node's slots."""
        if self._guide:
            return await self.ask(self._guide, HEADER, self.question())
        return await self._locator.header(self.run.name, self.id) if self._may_be_elsewhere else None

    async def header_from_store(self) -> Header:
        commit = await self._commit()
        size, name = len(commit.indexes), commit.layout
        if name is None:
            return Header(size, b"")
        data = await team.layout(name) if (team := await self.team()) else b""
        return Header(size, await self._node.pools.records.run(lambda: self.run.checked_layout(name, size, data)))

    async def _find_places(self) -> Places:
        if self._guide:
            # The store may have it all the same.
            with contextlib.suppress(PeerError):
                return await self.ask(self._guide, PLACES, self.question())
        elif self._may_be_elsewhere:
            return await self._locator.places(self.run.name, self.id)
        return Places()

    async def _holders(self, rank: int) -> list[Contact]:
        places = await self._once("places", self._find_places)
        holders = (places.nodes[number] for number in places.holders.get(rank, ()))
        return [contact for contact in holders if contact.address and contact.node != self._node.peers.node]

    async def is_on_a_peer(self, rank: int) -> bool:
        return any(peer.node not in self._unreachable for peer in await self._holders(rank))

    @contextlib.asynccontextmanager
    async def explained(self, earlier: ServiceError | None) -> AsyncGenerator[None]:
        """Say why the store lacks something: it was deleted, or a nearer copy had failed with `earlier`."""
        try:
            yield
        except (Corrupt, NotFound) as error:
            if await self._node.pools.records.run(lambda: self.run.is_deleted(self.id)):
                raise holds.deleted(self.run, self.id) from None
            raise earlier if earlier and isinstance(error, NotFound) else error from None

    async def _commit(self) -> CommitRecord:
        return await self._once("commit", lambda: self._node.pools.records.run(lambda: self.run.commit(self.id)))

    async def _read_index(self, rank: int) -> IndexRecord:
        digest, commit, data = (await self._once("places", self._find_places)).indexes.get(rank), None, b""
        if digest is None:
            digest = (commit := await self._commit()).index_of(rank)
        if team := await self.team():
            data = await team.index(self.world_size, rank, digest)
        read = functools.partial(self.run.index_named, self.id, rank, digest, commit, data)
        return await self._node.pools.records.run(read)

    async def from_nearest(
        self, rank: int, from_peer: Callable[[Contact], Awaitable[T]], from_store: Callable[[IndexRecord], Awaitable[T]]
    ) -> T:
        """The ladder: each other node that has the shard, and then the store."""
        failure, holders = self._damage.get(rank), await self._holders(rank)
        for peer in holders:
            try:
                if peer.node not in self._unreachable:
                    return await from_peer(peer)
            except ServiceError as error:
                failure = error
                if isinstance(error, PeerError):
                    self._unreachable[peer.node] = error
                if not isinstance(error, NotFound):
                    self.warn_of(error)
        # A node that is out of reach may have a sound copy, so the shard does not count as damaged.
        unreachable = (self._unreachable[peer.node] for peer in holders if peer.node in self._unreachable)
        async with self.explained(next(unreachable, failure)):
            return await from_store(await self._once(("stored", rank), lambda: self._read_index(rank)))

    async def _index_from_afar(self, rank: int) -> Index:
        async def from_peer(peer: Contact) -> Index:
            reply = await self.ask(peer, INDEX, self.question(rank))
            return Index(reply.tree, [Located(rank, at, c.size, c.digest) for at, c in enumerate(reply.chunks)], "peer")

        async def from_store(index: IndexRecord) -> Index:
            run, is_near = self.run, self._node.store_is_near
            files = [run.store.local_path(run.pack_key(pack.name)) if is_near else None for pack in index.packs]
            located = [
                Located(rank, at, c.size, c.digest, (files[c.pack] or "") if c.codec == records.RAW else "", c.offset)
                for at, c in enumerate(index.chunks)
            ]
            return Index(index.shard.tree, located, "store")

        return await self.from_nearest(rank, from_peer, from_store)

    async def index(self, rank: int) -> Index:
        if rank >= self.world_size:
            raise NotFound(f"checkpoint {self.id} has no rank {rank}: {self.world_size} saved it.")
        if (slot := self.slots().get(rank)) and slot.seal:
            file, starts = str(slot.path), slot.offsets
            located = [Located(rank, at, c.size, c.digest, file, starts[at]) for at, c in enumerate(slot.chunks)]
            return Index(slot.seal.shard.tree, located, "memory", slot.is_spilled)
        return await self._once(("index", rank), lambda: self._index_from_afar(rank))

    async def indexes(self, ranks: Sequence[int]) -> list[Index]:
        """They are fetched together."""
        if len(ranks) > self.world_size:
            raise ValueError(f"only {self.world_size} ranks saved the checkpoint.")
        return await asyncio.gather(*map(self.index, ranks))

    async def locate(self, ranks: Sequence[int], positions: Sequence[int]) -> list[Located]:
        distinct = list(dict.fromkeys(ranks))
        indexes = dict(zip(distinct, await self.indexes(distinct), strict=True))
        return [at_positions(indexes[rank].chunks, [at])[0] for rank, at in zip(ranks, positions, strict=True)]
