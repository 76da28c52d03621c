"""The copies of a checkpoint's shards, nearest first: this node's slot, other nodes' slots, and the store."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

from ckptd_common.names import attempt_of, step_of
from ckptd_proto.wire import MAX_STAGE_BYTES

from ...buffer.chunk_file import ChunkFile, Span
from ...buffer.slot import Slot
from ...core import records
from ...core.records import CommitRecord, Contact, IndexRecord
from ...errors import Corrupt, NotFound, PeerError, ServiceError
from ...logs import about
from ...repository import download, holds
from ...transfer.engine import MAX_CHUNKS
from ...transfer.kinds import GetRange, Receive
from ...transfer.together import wait_for_all
from ...typed_json import dump, parse
from ..node import Node
from ..peers.protocol import HEADER, INDEX, LEND, PLACE, VERIFY, Header, Place, Question, Ticket
from .locator import ShardLocator

log = logging.getLogger(__name__)

# A bulk connection may fail once for a reason that passes, such as the end of a worker.
_BULK_TRIES = 2

Source = Literal["memory", "peer", "store"]
T = TypeVar("T")


class Located(NamedTuple):
    """A chunk, and a file of this host that has it as it is, if there is one."""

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


def at_positions(chunks: Sequence[T], positions: Sequence[int]) -> list[T]:
    if positions and not 0 <= min(positions) <= max(positions) < len(chunks):
        raise ValueError(f"the shard has only {len(chunks)} chunks.")
    return [chunks[position] for position in positions]


class Sources:
    """Owns what is known of one checkpoint's copies, and of those that have failed. Only the event loop touches it."""

    def __init__(self, node: Node, locator: ShardLocator, run: str, id: str) -> None:
        self.run = node.catalog.run(run)
        self.id = id
        # The sidecar that planned the restore, which knows where the shards are.
        self.guide: Contact | None = None
        self._node = node
        self._patience = node.settings.waits.peer_read
        self._locator = locator
        self._commit: CommitRecord | None = None
        self._places: dict[int, Place] = {}
        self._stored: dict[int, IndexRecord] = {}
        self._indexes: dict[int, Index] = {}
        # By rank: what is wrong with this node's own slot.
        self._damage: dict[int, ServiceError] = {}
        # By node: those that are not asked again.
        self._unreachable: dict[str, PeerError] = {}

    def slots(self) -> dict[int, Slot]:
        return self._node.buffer.holding(self.run.name, self.id)

    def note_damaged_slot(self, rank: int, error: Corrupt) -> None:
        self._damage[rank] = error
        self._warn_of(error)

    def _warn_of(self, error: ServiceError) -> None:
        step = step_of(self.id)
        log.warning("step %d needs another copy, as %s", step, error, extra=about(self.run.name, step))

    def _question(self, rank: int = 0, positions: Sequence[int] = ()) -> Question:
        return Question(self.run.name, self.id, rank=rank, positions=tuple(positions))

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
        if self.guide:
            return await self._node.peers.ask(self.guide, HEADER, self._question(), self._patience)
        return await self._locator.header(self.run.name, self.id) if self._may_be_elsewhere else None

    async def _place(self, rank: int) -> Place:
        if rank not in self._places:
            place = Place()
            if self.guide:
                # The store may have it all the same.
                with contextlib.suppress(PeerError):
                    place = await self._node.peers.ask(self.guide, PLACE, self._question(rank), self._patience)
            elif self._may_be_elsewhere:
                place = await self._locator.place(self.run.name, self.id, rank)
            self._places[rank] = place
        return self._places[rank]

    async def _holders(self, rank: int) -> list[Contact]:
        return [c for c in (await self._place(rank)).holders if c.address and c.node != self._node.peers.node]

    @contextlib.asynccontextmanager
    async def explained(self, earlier: ServiceError | None) -> AsyncGenerator[None]:
        """Say why the store lacks something: it was deleted, or a nearer copy had failed with `earlier`."""
        try:
            yield
        except (Corrupt, NotFound) as error:
            if await self._node.pools.records.run(lambda: self.run.is_deleted(self.id)):
                raise holds.deleted(self.run, self.id) from None
            raise earlier if earlier and isinstance(error, NotFound) else error from None

    async def commit(self) -> CommitRecord:
        self._commit = self._commit or await self._node.pools.records.run(lambda: self.run.commit(self.id))
        return self._commit

    async def _stored_index(self, rank: int) -> IndexRecord:
        if rank not in self._stored:
            if digest := (await self._place(rank)).index:
                work = functools.partial(self.run.index_named, self.id, rank, digest)
            else:
                work = functools.partial(self.run.index, await self.commit(), rank)
            self._stored[rank] = await self._node.pools.records.run(work)
        return self._stored[rank]

    async def _from_nearest(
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
                    self._warn_of(error)
        # A node that is out of reach may have a sound copy, so the shard does not count as damaged.
        unreachable = (self._unreachable[peer.node] for peer in holders if peer.node in self._unreachable)
        async with self.explained(next(unreachable, failure)):
            return await from_store(await self._stored_index(rank))

    async def index(self, rank: int) -> Index:
        if (slot := self.slots().get(rank)) and slot.seal:
            file = str(slot.path)
            located = [Located(at, c.size, c.digest, file, slot.offsets[at]) for at, c in enumerate(slot.chunks)]
            return Index(slot.seal.shard.tree, located, "memory", slot.is_spilled)

        async def from_peer(peer: Contact) -> Index:
            reply = await self._node.peers.ask(peer, INDEX, self._question(rank), self._patience)
            return Index(reply.tree, [Located(at, c.size, c.digest) for at, c in enumerate(reply.chunks)], "peer")

        async def from_store(index: IndexRecord) -> Index:
            run, is_near = self.run, self._node.store_is_near
            files = [run.store.local_path(run.pack_key(pack.name)) if is_near else None for pack in index.packs]
            located = [
                Located(at, c.size, c.digest, (files[c.pack] or "") if c.codec == records.RAW else "", c.offset)
                for at, c in enumerate(index.chunks)
            ]
            return Index(index.shard.tree, located, "store")

        if rank not in self._indexes:
            self._indexes[rank] = await self._from_nearest(rank, from_peer, from_store)
        return self._indexes[rank]

    async def bytes_ahead(self, rank: int) -> int:
        """How much of a shard must be on its way to keep the connections busy."""
        engine = self._node.engine
        if any(peer.node not in self._unreachable for peer in await self._holders(rank)):
            return engine.dials.limit * MAX_STAGE_BYTES
        return engine.downloads.limit * engine.range_bytes

    async def fill(
        self, rank: int, positions: Sequence[int], window: ChunkFile, spans: Sequence[Span], *, verify: bool
    ) -> Source:
        """Fetch chunks into `spans`, which lie end to end. Without `verify`, the store's may arrive damaged."""
        engine = self._node.engine

        async def from_peer(peer: Contact) -> Source:
            await self._borrow(peer, self._question(rank, positions), window, spans)
            return "peer"

        async def from_store(index: IndexRecord) -> Source:
            chunks = at_positions(index.chunks, positions)

            async def get(group: list[int]) -> None:
                some, offset = tuple(chunks[at] for at in group), spans[group[0]].offset
                request = GetRange(self.run.name, index.packs[some[0].pack].name, some, window.path, offset, verify)
                with await engine.turn(request) as turn:
                    await engine.download(request, window.fd, turn)

            await wait_for_all(
                map(get, download.plan_ranges(chunks, range(len(chunks)), engine.range_bytes, MAX_CHUNKS))
            )
            return "store"

        return await self._from_nearest(rank, from_peer, from_store)

    async def _borrow(self, peer: Contact, asked: Question, window: ChunkFile, spans: Sequence[Span]) -> None:
        """Raises `Corrupt` only if the other node's slot is damaged, and not for a fault on the way."""
        for _ in range(_BULK_TRIES):
            with self._node.peers.call(peer, LEND, dump(asked)) as call:
                try:
                    ticket = parse(Ticket, await asyncio.wait_for(call.read(), self._patience))
                    return await self._node.bulk.carry(peer, ticket, Receive, window, spans)
                except asyncio.TimeoutError:
                    raise PeerError(f"the sidecar on {peer.host} ({peer.address}) does not answer.") from None
                except (Corrupt, PeerError) as error:
                    failure = error
            await self._node.peers.ask(peer, VERIFY, asked, self._patience)
        raise PeerError(f"rank {asked.rank}'s shard can't be fetched from {peer.host}: {failure}")
