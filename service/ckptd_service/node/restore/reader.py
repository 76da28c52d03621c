"""One checkpoint that is being read: where its shards are, and its chunks from the nearest sound copy."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from ckptd_proto.names import attempt_of, step_of
from ckptd_proto.wire import STAGE_BYTES

from ...buffer.slot import Slot
from ...buffer.window import Window
from ...core import layout, records
from ...core.records import CommitRecord, Contact, IndexRecord
from ...errors import Corrupt, NotFound, PeerError, ServiceError
from ...logs import about
from ...repository import download, holds
from ..node import Node
from ..runtime.peer_protocol import INDEX, OUTLINE, PLACE, Outline, Place, Question
from .locator import ShardLocator
from .read_hold import HoldKeeper
from .shared_chunks import SharedChunks

log = logging.getLogger(__name__)

Source = Literal["memory", "peer", "store"]
Fetched = tuple[bytes | memoryview, Source]

_MAX_WINDOWS = 64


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


def _copy_into(memory: memoryview, at: int, data: bytes | memoryview) -> None:
    memory[at : at + len(data)] = data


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
        self._windows: dict[str, Window | None] = {}
        self._scratch: list[memoryview] = []
        self._shared: SharedChunks[Fetched] = SharedChunks(node.context.tasks, run)

    def close(self) -> None:
        for window in filter(None, self._windows.values()):
            window.close()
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
                return await self._node.pools.cpu.run(
                    lambda: Outline.of(len(shards), layout.merge([slot.read(*at.pieces) for slot, at in shards]))
                )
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
            return await self._node.pools.records.run(lambda: Outline.of(size, self._run.checked_layout(name, size)))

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
        paths = [self._run.store.local_path(self._run.pack_key(pack.name)) for pack in index.packs]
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

    async def stage(self, rank: int, positions: Sequence[int], name: str) -> tuple[str, Source] | None:
        """Put chunks end to end in the window of this name, if there is room for it. Its caller verifies them."""
        chunks = (await self.index(rank)).chunks
        check_positions(positions, len(chunks))
        if sum(chunks[position].size for position in positions) > STAGE_BYTES:
            raise ValueError(f"at most {STAGE_BYTES} bytes can be staged at once.")
        if self.pins and name not in self._windows and len(self._windows) < _MAX_WINDOWS:
            self._windows[name] = None
            self._windows[name] = await Window.open(self._node.buffer)
        if (window := self._windows.get(name)) is None or window.busy:
            return None
        window.busy = True
        try:
            return window.name, await self._fill(window.memory, rank, positions)
        finally:
            window.busy = False

    async def _fill(self, memory: memoryview, rank: int, positions: Sequence[int]) -> Source:
        if self.pins == 1 and rank not in self.slots() and not await self._peers(rank):
            async with self._explained(None):
                index = await self._stored_index(rank)
            if all(index.chunks[position].codec == records.RAW for position in positions):
                async with self._turns:
                    await self._node.pools.transfers.run(lambda: download.copy_raw(self._run, index, positions, memory))
                return "store"
        at, sources = 0, set[Source](["memory"])
        async with contextlib.aclosing(self.read(rank, positions)) as fetched:
            async for data, source in fetched:
                await self._node.pools.cpu.run(functools.partial(_copy_into, memory, at, data))
                at += len(data)
                sources.add(source)
        return max(sources, key=get_args(Source).index)

    async def _fetch(
        self, rank: int, chunks: Sequence[Located], positions: list[int], failure: ServiceError | None
    ) -> list[Fetched]:
        for peer in await self._peers(rank):
            try:
                return await self._from_peer(peer, rank, chunks, positions)
            except ServiceError as error:
                self._note_failure(peer, failure := error)
        async with self._explained(failure):
            index = await self._stored_index(rank)
            check_positions(positions, len(index.chunks))
            scratch = self._scratch.pop() if self._scratch else memoryview(bytearray(download.RANGE_BYTES))

            def work() -> list[Fetched]:
                groups = download.plan_ranges(index.chunks, positions)
                return [(bytes(data), "store") for g in groups for data in download.fetch(self._run, index, g, scratch)]

            fetched = await self._node.pools.transfers.run(work)
        self._scratch.append(scratch)
        return fetched

    async def _from_peer(
        self, peer: Contact, rank: int, chunks: Sequence[Located], positions: list[int]
    ) -> list[Fetched]:
        question = Question(self._run.name, self._id, rank=rank, positions=tuple(positions))
        parts = await self._node.peers.read(peer, question, self._patience)
        digests = await self._node.pools.cpu.run(lambda: list(map(records.digest, parts)))
        if digests != [chunks[position].digest for position in positions]:
            raise Corrupt(f"a chunk of rank {rank} changed on its way from {peer.host}.")
        return [(data, "peer") for data in parts]
