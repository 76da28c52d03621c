"""One checkpoint that is being read. A chunk that lies in a file of this host is read there, any other by the cache."""

import asyncio
import contextlib
import functools

from ckptd_common.names import attempt_of, step_of

from ...buffer import files
from ...buffer.cache import Source
from ...buffer.chunk_file import ChunkFile, Span, reading
from ...core.records import body_of
from ...errors import Corrupt, NotFound
from ...repository import holds, layouts
from ..node import Node
from ..peers.protocol import Header
from .read_hold import HoldKeeper
from .sources import Located, Sources
from .staging import Staging


def _copy_from_pack(chunk: Located) -> bytes:
    with reading(chunk.file), open(chunk.file, "rb", 0, opener=files.opener) as pack:
        return ChunkFile(pack.fileno(), chunk.file).copy(Span(chunk.offset, chunk.size, chunk.digest))


class CheckpointReader:
    """Shared by the checkpoint's readers on this node. It owns their hold. Only the event loop may touch it."""

    def __init__(self, node: Node, sources: Sources, staging: Staging) -> None:
        self.users = 0
        self.sources = sources
        self.hold: HoldKeeper | None = None
        self._node = node
        self._staging = staging
        self._lock = asyncio.Lock()
        self._header: Header | None = None

    async def header(self) -> Header:
        """Raises unless the checkpoint is complete. From then on the store keeps it, if it is needed from there."""
        async with self._lock:
            self._header = self._header or await self._find_header()
            self.sources.world_size = self._header.world_size
            return self._header

    async def _find_header(self) -> Header:
        run, id = self.sources.run, self.sources.id
        attempt = self._node.attempts.get((run.name, attempt_of(id)))
        known = attempt.checkpoints.get(id) if attempt else None
        slots, damage = self.sources.slots(), None
        shards = [(slot, slot.seal.shard) for _, slot in sorted(slots.items()) if slot.seal]
        complete = (known and known.complete) or any(slot.durable for slot in slots.values())
        if complete and shards and len(shards) == shards[0][1].attempt.world_size:
            try:
                merged = await self._node.pools.cpu.run(
                    lambda: layouts.merge([slot.read(*at.pieces) for slot, at in shards])
                )
                return Header(len(shards), body_of(merged))
            except Corrupt as error:
                damage = error
        if header := await self.sources.header_from_buffers():
            return header
        if known and not known.complete and not (attempt and attempt.team):
            if known.problem and known.problem.error == "corrupt":
                raise Corrupt(known.problem.message)
            if known.superseded:
                raise holds.deleted(run, id)
            raise NotFound(
                f"step {step_of(id)} of run {run.name!r} is {known.status}, so it can't be read. Use 'latest'."
            )
        self.hold = self.hold or HoldKeeper(self._node, run, id)
        await self.hold.taken()
        async with self.sources.explained(damage):
            return await self.sources.header_from_store()

    async def read(self, chunk: Located) -> tuple[bytes, Source]:
        """The chunk, verified."""
        if slot := self.sources.slots().get(chunk.rank):
            try:
                with slot.pinned():
                    return await self._node.pools.cpu.run(functools.partial(slot.copy_chunk, chunk.position)), "memory"
            except Corrupt as error:
                self.sources.note_damaged_slot(chunk.rank, error)
        elif chunk.file:
            # It is in a store on a local disk. The way by a window names any damage.
            with contextlib.suppress(Corrupt):
                return await self._node.pools.transfers.run(functools.partial(_copy_from_pack, chunk)), "store"
        return await self._staging.copy(self.sources, chunk)
