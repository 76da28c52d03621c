"""Writes a shard: the packs of the chunks that the store lacks, and then its index."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..core import records
from ..core.messages import Upload
from ..core.records import Chunk, IndexRecord, Pack, Shard, StoredChunk
from ..stores import Body
from . import codec, download
from .run import StoredRun, owner_of

PACK_BYTES = 64 << 20
# A small shard still makes several packs, so that it is uploaded in parallel. Compressed packs are
# this small too, as they are put together in memory.
_MIN_PACK_BYTES = 8 << 20
_PACKS_WANTED = 8

# Yields the verified bytes of the chunks at these positions. Each lasts until the next is asked for.
ReadChunks = Callable[[Sequence[int]], Iterator[memoryview]]


@dataclass(frozen=True)
class Placed:
    """Where the store has a chunk."""

    pack: Pack
    offset: int
    stored_size: int
    codec: str


def reusable(run: StoredRun, chunks: Sequence[Chunk], base: Mapping[str, Placed]) -> dict[str, Placed]:
    """The chunks to take from the base. None keeps alive a pack that is more than half dead."""
    found = {chunk.digest: base[chunk.digest] for chunk in chunks if chunk.digest in base}
    used: Counter[Pack] = Counter()
    for placed in found.values():
        used[placed.pack] += placed.stored_size
    packs = {pack for pack, size in used.items() if 2 * size >= pack.size}
    # Otherwise one lost pack would spoil every later checkpoint, each of them reported durable.
    packs -= download.lacking(run, packs)
    return {digest: placed for digest, placed in found.items() if placed.pack in packs}


def plan_packs(
    chunks: Sequence[Chunk], stored: Container[str], base: Container[str], *, compress: bool
) -> list[tuple[int, ...]]:
    """Group the positions of the chunks whose digests are not yet `stored`. Equal ones are uploaded once.

    Chunks that the base has too are packed apart from the others, as they are likely to last.
    """
    first: dict[str, int] = {}
    for position, chunk in enumerate(chunks):
        if chunk.digest not in stored:
            first.setdefault(chunk.digest, position)
    total = sum(chunks[position].size for position in first.values())
    limit = _MIN_PACK_BYTES if compress else min(PACK_BYTES, max(_MIN_PACK_BYTES, total // _PACKS_WANTED))
    packs: list[list[int]] = []
    for lasting in (True, False):
        room = 0
        for position in (position for digest, position in first.items() if (digest in base) == lasting):
            if chunks[position].size > room:
                packs.append([])
                room = limit
            packs[-1].append(position)
            room -= chunks[position].size
    return [tuple(pack) for pack in packs]


def put_pack(
    run: StoredRun, shard: Shard, chunks: Sequence[Chunk], positions: Sequence[int], read: ReadChunks
) -> dict[str, Placed]:
    """Upload one pack, and return the place of each of its chunks by digest."""
    members = [chunks[position] for position in positions]
    if shard.attempt.compress:
        encoded = [codec.encode(data, chunk.float_size) for data, chunk in zip(read(positions), members, strict=True)]
        stored = [(records.digest(data), name, len(data)) for name, data in encoded]
        body = Body(sum(len(data) for _, data in encoded), lambda: (data for _, data in encoded))
    else:
        stored = [(chunk.digest, records.RAW, chunk.size) for chunk in members]
        body = Body(sum(chunk.size for chunk in members), lambda: read(positions))
    name = records.digest("".join(f"{digest} {name} {size}\n" for digest, name, size in stored).encode())
    pack = Pack(f"{shard.checkpoint}/{name}", body.size)
    run.store.put(run.pack_key(pack.name), body)
    offsets = itertools.accumulate((size for _, _, size in stored), initial=0)
    return {
        chunk.digest: Placed(pack, offset, size, name)
        for chunk, offset, (_, name, size) in zip(members, offsets, stored, strict=False)
    }


def put_index(run: StoredRun, shard: Shard, chunks: Sequence[Chunk], placed: Mapping[str, Placed]) -> Upload:
    packs: dict[Pack, int] = {}
    stored = []
    for chunk in chunks:
        at = placed[chunk.digest]
        number = packs.setdefault(at.pack, len(packs))
        stored.append(StoredChunk(chunk.size, chunk.digest, number, at.offset, at.stored_size, at.codec))
    index = IndexRecord(shard=shard, packs=tuple(packs), chunks=tuple(stored))
    data = records.encode(index)
    digest = records.digest(data)
    run.store.put(run.index_key(shard.checkpoint, shard.rank, digest), Body.of(data))
    return upload_of(index, digest, len(data))


def upload_of(index: IndexRecord, digest: str, index_size: int) -> Upload:
    older = frozenset(pack.name for pack in index.packs if owner_of(pack.name) != index.shard.checkpoint)
    return Upload(digest, index_size + sum(pack.size for pack in index.packs if pack.name not in older), older)
