"""Reads chunks from packs and verifies them."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from ckptd_common.chunks import offsets, touched

from ..core import records
from ..core.records import IndexRecord, Pack, StoredChunk
from ..errors import Corrupt, NewerFormat, NotFound
from ..stores.parallel import each
from . import codec
from .run import StoredRun

RANGE_BYTES = 8 << 20


def plan_ranges(
    chunks: Sequence[StoredChunk], positions: Sequence[int], limit: int | None = None, count: int | None = None
) -> Iterator[list[int]]:
    """Group the positions, in order, into those that one request can fetch, within `limit` bytes and `count`."""
    group: list[int] = []
    size, next_byte = 0, (-1, -1)
    for position in positions:
        chunk = chunks[position]
        larger = max(chunk.size, chunk.stored_size)
        is_full = size + larger > (limit or RANGE_BYTES) or len(group) == count
        if group and (is_full or (chunk.pack, chunk.offset) != next_byte):
            yield group
            group, size = [], 0
        group.append(position)
        size += larger
        next_byte = chunk.pack, chunk.offset + chunk.stored_size
    if group:
        yield group


def decode(name: str, chunk: StoredChunk, stored: memoryview) -> memoryview | Corrupt:
    if not codec.is_known(chunk.codec):
        raise NewerFormat(f"{name} uses the codec {chunk.codec!r}, which this ckptd lacks. Upgrade ckptd.")
    if len(stored) < chunk.stored_size:
        return Corrupt(f"{name} is damaged: it is too short.")
    try:
        data = codec.decode(chunk.codec, stored, chunk.size)
    except ValueError:
        return Corrupt(f"{name} is damaged: the chunk at byte {chunk.offset} can't be decompressed.")
    if len(data) != chunk.size or records.digest(data) != chunk.digest:
        return Corrupt(f"{name} is damaged: the chunk at byte {chunk.offset} does not match its checksum.")
    return data


def examine(
    run: StoredRun, pack: str, chunks: Sequence[StoredChunk], scratch: memoryview
) -> Iterator[memoryview | Corrupt]:
    """Each chunk of one of `plan_ranges`' groups, or what is wrong with it. They may lie in `scratch`."""
    key, start = run.pack_key(pack), chunks[0].offset
    wanted = scratch[: sum(chunk.stored_size for chunk in chunks)]
    try:
        read = wanted[: run.store.read_into(key, start, wanted)]
    except NotFound as error:
        return itertools.repeat(Corrupt(str(error)), len(chunks))
    return (decode(run.store.name(key), chunk, read[chunk.offset - start :][: chunk.stored_size]) for chunk in chunks)


def check_pack(
    run: StoredRun, pack: str, chunks: Collection[StoredChunk]
) -> Iterator[tuple[StoredChunk, Corrupt | None]]:
    """Read these chunks of a pack, and yield each with what is wrong with it."""
    ordered = sorted(chunks, key=lambda chunk: chunk.offset)
    scratch = memoryview(bytearray(min(RANGE_BYTES, sum(chunk.stored_size for chunk in ordered))))
    for group in plan_ranges(ordered, range(len(ordered))):
        some = [ordered[position] for position in group]
        for chunk, result in zip(some, examine(run, pack, some, scratch), strict=True):
            yield chunk, result if isinstance(result, Corrupt) else None


def lacking(run: StoredRun, packs: Collection[Pack]) -> set[Pack]:
    """Those that are missing or too short. It asks for the last byte of each."""

    def is_lacking(pack: Pack) -> bool:
        try:
            return not run.store.read_into(run.pack_key(pack.name), max(0, pack.size - 1), memoryview(bytearray(1)))
        except NotFound:
            return True

    return set(itertools.compress(packs, each(is_lacking, packs)))


def read_range(run: StoredRun, index: IndexRecord, offset: int, size: int) -> bytes:
    """Verified bytes of a stored shard."""
    starts, scratch = offsets(chunk.size for chunk in index.chunks), memoryview(bytearray(RANGE_BYTES))
    positions, data = touched(starts, offset, size), bytearray()
    for group in plan_ranges(index.chunks, positions):
        chunks = [index.chunks[position] for position in group]
        for part in examine(run, index.packs[chunks[0].pack].name, chunks, scratch):
            if isinstance(part, Corrupt):
                raise part
            data += part
    return bytes(data[offset - starts[positions.start] :][:size])
