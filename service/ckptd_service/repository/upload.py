"""Writes a shard: the packs of the chunks that the store lacks, and then its index."""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from zlib_ng import zlib_ng

from ckptd_common.chunks import offsets
from ckptd_common.limits import MAX_CHUNK

from ..core import records
from ..core.messages import Upload
from ..core.records import Chunk, IndexRecord, Pack, Shard, StoredChunk
from ..stores import Body
from . import codec
from .run import StoredRun, owner_of

PACK_BYTES = 64 << 20
# A small shard still makes several packs, so that it is uploaded in parallel. Compressed packs are
# this small too, as they are put together in memory.
_MIN_PACK_BYTES = 8 << 20
_PACKS_WANTED = 8
# Every reused chunk is read back once in so many flushes.
CHECK_EVERY = 48


@dataclass(frozen=True)
class Placed:
    """Where the store has a chunk."""

    pack: Pack
    offset: int
    stored_size: int
    codec: str


def reusable(chunks: Sequence[Chunk], base: Mapping[str, Placed]) -> dict[str, Placed]:
    """The chunks to take from the base. None keeps alive a pack that is more than half dead."""
    found = {chunk.digest: base[chunk.digest] for chunk in chunks if chunk.digest in base}
    used: Counter[Pack] = Counter()
    for placed in found.values():
        used[placed.pack] += placed.stored_size
    packs = {pack for pack, size in used.items() if 2 * size >= pack.size}
    return {digest: placed for digest, placed in found.items() if placed.pack in packs}


def due_for_check(chunks: Sequence[Chunk], reused: Mapping[str, Placed], flush: int) -> dict[Pack, list[StoredChunk]]:
    """The reused chunks that flush number `flush` reads back, in their packs' order.

    A chunk's turn follows from where it lies, so it keeps its turn whatever else changes. The digests in the
    packs' names spread the turns evenly.
    """
    due = defaultdict(set)
    for chunk in chunks:
        if (at := reused.get(chunk.digest)) is None:
            continue
        if (int(at.pack.name[-8:], 16) + at.offset // MAX_CHUNK + flush) % CHECK_EVERY == 0:
            due[at.pack].add(StoredChunk(chunk.size, chunk.digest, 0, at.offset, at.stored_size, at.codec))
    return {pack: sorted(some, key=lambda chunk: chunk.offset) for pack, some in due.items()}


class PackPlan:
    """Groups the chunks that are to be uploaded, one pack at a time. `size` is how much that will be in all.

    Chunks that the base has too are packed apart from the others, as they are likely to last.
    """

    def __init__(self, chunks: Sequence[Chunk], size: int, *, compress: bool) -> None:
        # The bytes that have been added, and not yet taken.
        self.left = 0
        self.largest = min(PACK_BYTES, max(_MIN_PACK_BYTES, 0 if compress else size // _PACKS_WANTED))
        self._chunks = chunks
        self._queues = deque[int](), deque[int]()

    @classmethod
    def of(cls, chunks: Sequence[Chunk], stored: Container[str], base: Container[str], *, compress: bool) -> "PackPlan":
        """For the chunks whose digests are not yet `stored`. Equal ones are uploaded once."""
        first: dict[str, int] = {}
        for position, chunk in enumerate(chunks):
            if chunk.digest not in stored:
                first.setdefault(chunk.digest, position)
        plan = cls(chunks, sum(chunks[position].size for position in first.values()), compress=compress)
        for digest, position in first.items():
            plan.add(position, is_lasting=digest in base)
        return plan

    def add(self, position: int, *, is_lasting: bool) -> None:
        self._queues[not is_lasting].append(position)
        self.left += self._chunks[position].size

    def take(self, size: int = PACK_BYTES, count: int | None = None) -> list[int]:
        """The positions of the next pack's chunks, within `size` bytes and `count` chunks. None are left at the end."""
        queue = next(filter(None, self._queues), deque())
        pack: list[int] = []
        room = min(size, self.largest)
        while queue and len(pack) != count and not (pack and self._chunks[queue[0]].size > room):
            room -= self._chunks[queue[0]].size
            self.left -= self._chunks[queue[0]].size
            pack.append(queue.popleft())
        return pack


def crc32_of(parts: Iterable[tuple[int, int]]) -> int:
    """The CRC32 of chunks end to end, from each one's CRC32 and size."""
    whole = 0
    for crc, size in parts:
        whole = zlib_ng.crc32_combine(whole, crc, size)
    return whole


def put_pack(run: StoredRun, checkpoint: str, chunks: Sequence[Chunk], body: Body) -> dict[str, Placed]:
    """Upload chunks as they are, and return the place of each by digest."""
    return _put(run, checkpoint, chunks, [(chunk.digest, records.RAW, chunk.size) for chunk in chunks], body)


def put_compressed_pack(
    run: StoredRun, checkpoint: str, chunks: Sequence[Chunk], contents: Iterator[memoryview]
) -> dict[str, Placed]:
    """As `put_pack`. `contents` yields each chunk whole."""
    encoded = [codec.encode(data, chunk.float_size) for data, chunk in zip(contents, chunks, strict=True)]
    stored = [(records.digest(data), name, len(data)) for name, data in encoded]
    body = Body(sum(len(data) for _, data in encoded), lambda: (data for _, data in encoded))
    return _put(run, checkpoint, chunks, stored, body)


def _put(
    run: StoredRun, checkpoint: str, chunks: Sequence[Chunk], stored: Sequence[tuple[str, str, int]], body: Body
) -> dict[str, Placed]:
    """`stored` has the digest, the codec and the size of each chunk as it lies in `body`."""
    name = records.digest("".join(f"{digest} {name} {size}\n" for digest, name, size in stored).encode())
    pack = Pack(f"{checkpoint}/{name}", body.size)
    run.store.put(run.pack_key(pack.name), body)
    return {
        chunk.digest: Placed(pack, offset, size, name)
        for chunk, offset, (_, name, size) in zip(chunks, offsets(size for *_, size in stored), stored, strict=False)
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
