"""One checkpoint that is being read: where its shards are, and its chunks from the nearest sound copy."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass

from ckptd_proto.names import attempt_of, step_of
from ckptd_proto.wire import MAX_STAGE_BYTES

from ...buffer.chunk_file import ChunkFile, Span
from ...buffer.slot import Slot
from ...core import records
from ...core.records import CommitRecord, Contact, IndexRecord, body_of
from ...errors import Corrupt, NotFound, PeerError, ServiceError
from ...logs import about
from ...repository import download, holds, layouts
from ..node import Node
from ..runtime.peer_protocol import INDEX, OUTLINE, PLACE, Outline, Place, Question
from . import fetching
from .locator import ShardLocator
from .read_hold import HoldKeeper
from .shared_chunks import SharedChunks
from .staging import Filler, Source, Staged, Staging, farthest

log = logging.getLogger(__name__)

Fetched = tuple[bytes | memoryview, Source]


@dataclass(frozen=True)
class Located:
    """A chunk, and a file of this host that has it as it is, if there is one."""

    size: int
    digest: str
    file: tuple[str, Source] | None = None
    offset: int = 0


@dataclass(frozen=True)
class Index:
    tree: tuple[int, int]
    chunks: Sequence[Located]


def check_positions(positions: Sequence[int], count: int) -> None:
    if positions and not 0 <= min(positions) <= max(positions) < count:
        raise ValueError(f"the shard has only {count} chunks.")


def _ranges(chunks: Sequence[Located], positions: Sequence[int]) -> Iterator[list[int]]:
    group: list[int] = []
    size = 0
    for position in positions:
        if group and size + chunks[position].size > download.RANGE_BYTES:
            yield group
            group, size = [], 0
        group.append(position)
        size += chunks[position].size
    if group:
        yield group


class CheckpointReader:
    """Shared by the checkpoint's readers on this node. `turns` bounds the memory of all reads together."""

    def __init__(self, node: Node, locator: ShardLocator, run: str, id: str, turns: asyncio.Semaphore) -> None:
        self.users = 0
        # How many clients have it open.
        self.pins = 0
        # The sidecar that planned the restore, which knows where the shards are.
        self.guide: Contact | None = None
        self.hold: HoldKeeper | None = None
        self._node = node
        self._patience = node.settings.waits.peer_read
        self._locator = locator
        self._run = node.catalog.run(run)
        self._id = id
        self._turns = turns
        self._lock = asyncio.Lock()
        self._outline: Outline | None = None
        self._commit: CommitRecord | None = None
        self._places: dict[int, Place] = {}
        self._stored: dict[int, IndexRecord] = {}
        self._indexes: dict[int, Index] = {}
        self._failed_peers: set[str] = set()
        self._staging = self._new_staging()
        self._shared: SharedChunks[Fetched] = SharedChunks(node.context.tasks, run)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """For as long as a client has it open. The windows go when the last has left."""
        self.pins += 1
        try:
            yield
        finally:
            self.pins -= 1
            if not self.pins:
                self._staging.close()
                self._staging = self._new_staging()

    def _new_staging(self) -> Staging:
        return Staging(self._node, self._run.name, lambda: self.pins > 1)

    def close(self) -> None:
        if self.hold:
            self.hold.end()

    def slots(self) -> dict[int, Slot]:
        return self._node.buffer.holding(self._run.name, self._id)

    @property
    def _may_be_elsewhere(self) -> bool:
        run = self._run.name
        return bool(self.guide or self._node.contacts(run) or self._locator.knows_peers(run, self._id))

    async def outline(self) -> Outline:
        """Raises unless the checkpoint is complete. From then on the store keeps it, if it is needed from there."""
        async with self._lock:
            self._outline = self._outline or await self._find_outline()
            return self._outline

    async def _find_outline(self) -> Outline:
        attempt = self._node.attempts.get((self._run.name, attempt_of(self._id)))
        known = attempt.checkpoints.get(self._id) if attempt else None
        slots, damage = self.slots(), None
        shards = [(slot, slot.seal.shard) for _, slot in sorted(slots.items()) if slot.seal]
        complete = (known and known.complete) or any(slot.durable for slot in slots.values())
        if complete and shards and len(shards) == shards[0][1].attempt.world_size:
            try:
                merged = await self._node.pools.cpu.run(
                    lambda: layouts.merge([slot.read(*at.pieces) for slot, at in shards])
                )
                return Outline(len(shards), body_of(merged))
            except Corrupt as error:
                damage = error
        if self._may_be_elsewhere and (outline := await self._ask_for_outline()):
            return outline
        if known and not known.complete and not (attempt and attempt.team):
            if known.problem and known.problem.error == "corrupt":
                raise Corrupt(known.problem.message)
            if known.superseded:
                raise holds.deleted(self._run, self._id)
            raise NotFound(
                f"step {step_of(self._id)} of run {self._run.name!r} is {known.status}, so it can't be read. "
                "Use 'latest'."
            )
        self.hold = self.hold or HoldKeeper(self._node.context, self._run, self._id)
        await self.hold.taken()
        async with self._explained(damage):
            commit = await self._read_commit()
            if (name := commit.layout) is None:
                return Outline(len(commit.indexes), b"")
            size = len(commit.indexes)
            return await self._node.pools.records.run(lambda: Outline(size, self._run.checked_layout(name, size)))

    async def _ask_for_outline(self) -> Outline | None:
        if self.guide is None:
            return await self._locator.outline(self._run.name, self._id)
        return await self._node.peers.ask(self.guide, OUTLINE, Question(self._run.name, self._id), self._patience)

    async def _place(self, rank: int) -> Place:
        if rank not in self._places:
            place = Place()
            if self.guide:
                question = Question(self._run.name, self._id, rank=rank)
                # The store may have it all the same.
                with contextlib.suppress(PeerError):
                    place = await self._node.peers.ask(self.guide, PLACE, question, self._patience)
            elif self._may_be_elsewhere:
                place = (await self._locator.of(self._run.name, self._id)).place(self._id, rank)
            self._places[rank] = place
        return self._places[rank]

    async def _peers(self, rank: int) -> list[Contact]:
        holders = (await self._place(rank)).holders
        return [c for c in holders if c.address and c.node not in (self._node.peers.node, *self._failed_peers)]

    @contextlib.asynccontextmanager
    async def _explained(self, earlier: ServiceError | None) -> AsyncGenerator[None]:
        """Say why the store lacks something: it was deleted, or a nearer copy had failed with `earlier`."""
        try:
            yield
        except (Corrupt, NotFound) as error:
            if await self._node.pools.records.run(lambda: self._run.is_deleted(self._id)):
                raise holds.deleted(self._run, self._id) from None
            raise earlier if earlier and isinstance(error, NotFound) else error from None

    async def _read_commit(self) -> CommitRecord:
        self._commit = self._commit or await self._node.pools.records.run(lambda: self._run.commit(self._id))
        return self._commit

    async def _stored_index(self, rank: int) -> IndexRecord:
        if rank not in self._stored:
            if digest := (await self._place(rank)).index:
                work = functools.partial(self._run.index_named, self._id, rank, digest)
            else:
                work = functools.partial(self._run.index, await self._read_commit(), rank)
            self._stored[rank] = await self._node.pools.records.run(work)
        return self._stored[rank]

    def _warn_of(self, error: ServiceError) -> None:
        step = step_of(self._id)
        log.warning("step %d needs another copy, as %s", step, error, extra=about(self._run.name, step))

    def _note_failure(self, peer: Contact, error: ServiceError) -> None:
        if isinstance(error, PeerError):
            self._failed_peers.add(peer.node)
        if not isinstance(error, NotFound):
            self._warn_of(error)

    async def index(self, rank: int) -> Index:
        if (slot := self.slots().get(rank)) and slot.seal:
            file: tuple[str, Source] = str(slot.path), "memory"
            placed = zip(slot.chunks, slot.offsets, strict=False)
            return Index(slot.seal.shard.tree, [Located(c.size, c.digest, file, offset) for c, offset in placed])
        if rank not in self._indexes:
            self._indexes[rank] = await self._remote_index(rank)
        return self._indexes[rank]

    async def _remote_index(self, rank: int) -> Index:
        failure = None
        for peer in await self._peers(rank):
            try:
                question = Question(self._run.name, self._id, rank=rank)
                reply = await self._node.peers.ask(peer, INDEX, question, self._patience)
                return Index(reply.tree, [Located(chunk.size, chunk.digest) for chunk in reply.chunks])
            except ServiceError as error:
                self._note_failure(peer, failure := error)
        async with self._explained(failure):
            index = await self._stored_index(rank)
        paths = [self._direct_path(pack.name) for pack in index.packs]
        return Index(
            index.shard.tree,
            [
                Located(
                    c.size,
                    c.digest,
                    (path, "store") if (path := paths[c.pack]) and c.codec == records.RAW else None,
                    c.offset,
                )
                for c in index.chunks
            ],
        )

    def _direct_path(self, pack: str) -> str | None:
        return self._run.store.local_path(self._run.pack_key(pack)) if self._node.store_is_near else None

    async def read(self, rank: int, positions: Sequence[int]) -> AsyncGenerator[Fetched]:
        """Yield each chunk in turn."""
        done, damage, chunks = 0, None, (await self.index(rank)).chunks
        check_positions(positions, len(chunks))
        if slot := self.slots().get(rank):
            try:
                with slot.pinned():
                    for position in positions:
                        yield await self._node.pools.cpu.run(functools.partial(slot.copy_chunk, position)), "memory"
                        done += 1
            except Corrupt as error:
                damage = error
                self._warn_of(error)
        while done < len(positions) and (staged := await self._staging.read(chunks[positions[done]].digest)):
            yield staged
            done += 1
        for group in _ranges(chunks, positions[done:]):

            async def fetch(places: Sequence[int], group: list[int] = group) -> list[Fetched]:
                async with self._turns:
                    return await self._fetch(rank, chunks, [group[at] for at in places], damage)

            if self.pins > 1:
                async for fetched in self._shared.get([(chunks[p].digest, chunks[p].size) for p in group], fetch):
                    yield fetched
            else:
                for fetched in await fetch(range(len(group))):
                    yield fetched

    async def stage(self, rank: int, positions: Sequence[int], name: str, *, together: bool) -> list[Staged] | None:
        """Put chunks in windows, if there is room. Those of the last call with this `name` may then be reused."""
        if not positions:
            self._staging.release(name)
            return None
        chunks = (await self.index(rank)).chunks
        check_positions(positions, len(chunks))
        if sum(chunks[position].size for position in positions) > MAX_STAGE_BYTES:
            raise ValueError(f"at most {MAX_STAGE_BYTES} bytes can be staged at once.")
        engine, from_store = self._node.engine, rank not in self.slots() and not await self._peers(rank)
        await engine.workers.await_ready(sum(chunk.size for chunk in chunks) * self.pins)
        if not self.pins:
            return None

        def ahead() -> int:
            return engine.downloads.limit * engine.range_bytes if from_store else engine.dials.limit * MAX_STAGE_BYTES

        wanted = [(position, chunks[position].size, chunks[position].digest) for position in positions]
        filler = Filler(ahead, functools.partial(self._fill, rank))
        return await self._staging.stage(name, wanted, filler, together=together)

    async def _fill(self, rank: int, window: ChunkFile, positions: Sequence[int], spans: Sequence[Span]) -> Source:
        context, failure = self._node.context, None
        if rank in self.slots():
            return await self._copy(rank, window, positions, spans)
        for peer in await self._peers(rank):
            try:
                await fetching.peer_to_window(context, peer, self._question(rank, positions), window, spans)
                return "peer"
            except ServiceError as error:
                self._note_failure(peer, failure := error)
        async with self._explained(failure):
            index = await self._stored_index(rank)
        check_positions(positions, len(index.chunks))
        await fetching.store_to_window(context, self._run, index, positions, window, spans)
        return "store"

    async def _copy(self, rank: int, window: ChunkFile, positions: Sequence[int], spans: Sequence[Span]) -> Source:
        """For a client that could not read this node's own slot, which may be damaged."""
        offsets, sources = (span.offset for span in spans), set[Source]()
        async with contextlib.aclosing(self.read(rank, positions)) as fetched:
            async for data, source in fetched:
                await self._node.pools.cpu.run(functools.partial(window.write, next(offsets), data))
                sources.add(source)
        return farthest(sources)

    def _question(self, rank: int, positions: Sequence[int]) -> Question:
        return Question(self._run.name, self._id, rank=rank, positions=tuple(positions))

    async def _fetch(
        self, rank: int, chunks: Sequence[Located], positions: list[int], failure: ServiceError | None
    ) -> list[Fetched]:
        context, spans = self._node.context, [Span(0, chunks[at].size, chunks[at].digest) for at in positions]
        for peer in await self._peers(rank):
            try:
                parts = await fetching.peer_to_memory(context, peer, self._question(rank, positions), spans)
                return [(data, "peer") for data in parts]
            except ServiceError as error:
                self._note_failure(peer, failure := error)
        async with self._explained(failure):
            index = await self._stored_index(rank)
            check_positions(positions, len(index.chunks))
            return [(data, "store") for data in await fetching.store_to_memory(context, self._run, index, positions)]
