"""Reads boxes of saved tensors into live ones, fetching only the chunks that they touch."""

import functools
import json
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ckptd_common.chunks import groups, touched

from .. import _collector
from .._capture import copy, device
from .._capture.arrangement import LARGE
from .._capture.copy import as_integers
from .._exceptions import Corrupt
from .._models import Source
from .._pieces import Box
from .._state.tree.saved import Read, Stored, StoredPiece
from .._transports.area import prefer_huge_pages
from .._transports.fetch import ChunkRead, Fetcher

# Of chunks that were read for a tree or a small value.
_KEPT_BYTES = 64 << 20


class _Span(NamedTuple):
    """Bytes of a chunk that go, as they are, into host memory."""

    offset: int
    into: memoryview


class _Block(NamedTuple):
    """A box that starts at `offset` in a chunk, of which `wanted` goes into a tensor of any strides or device."""

    offset: int
    box: Box
    wanted: Box
    into: torch.Tensor
    # As it was saved.
    dtype: torch.dtype


class _Scatter:
    """Puts chunks where they go. Each reading thread has its own stream to each device, so while one thread's
    chunk is on its way there, the others read and verify theirs."""

    def __init__(self, tensors: Sequence[torch.Tensor], timeout: float) -> None:
        # What the caller has queued on these tensors comes first.
        self.after = {where: lane.mark(timeout) for where, lane in copy.lanes(tensors).items()}
        self._local = threading.local()

    def __call__(self, targets: Sequence[_Span | _Block], chunk: memoryview) -> None:
        lanes, ends = vars(self._local), {}
        for target in targets:
            if isinstance(target, _Span):
                target.into[:] = chunk[target.offset : target.offset + len(target.into)]
                continue
            with torch.inference_mode():
                into = as_integers(target.into)
                is_cast = target.dtype != target.into.dtype
                dtype = target.dtype if is_cast else into.dtype
                data = torch.frombuffer(chunk, dtype=dtype, count=target.box.volume, offset=target.offset)
                data = data.view(target.box.size)[target.wanted.slices_in(target.box)]
                if is_cast:
                    # On the host, so that a device needs no room for the saved dtype.
                    data = as_integers(data.to(target.into.dtype))
                if (after := self.after.get(into.device)) is None:
                    into.copy_(data)
                    continue
                lane = lanes[str(into.device)] = lanes.get(str(into.device)) or device.Lane(into.device)
                ends[lane] = lane.copy(iter([(into, data)]), after)
        # The chunk's memory is reused for the next one.
        copy.finish(ends)


def _host_bytes(tensor: torch.Tensor) -> memoryview | None:
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    # as_strided, as a dimension of 1 may have any stride, which the byte view would refuse.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


class Reader:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self.world_size = fetcher.opened.world_size
        self.layout: dict[str, Any] = json.loads(fetcher.opened.layout)["tensors"] if fetcher.opened.layout else {}
        self.added = fetcher.added
        self._digests: dict[Stored, bytes] = {}
        # By digest, the oldest first. Small values lie together, and are asked for one at a time.
        self._kept: OrderedDict[bytes, memoryview] = OrderedDict()
        self._kept_bytes = 0

    def close(self) -> None:
        self._kept.clear()
        self._fetcher.close()

    @property
    def source(self) -> Source:
        farthest_first: tuple[Source, ...] = "store", "peer", "memory"
        return next(source for source in farthest_first if source in self._fetcher.sources)

    def sizes(self, ranks: Sequence[int]) -> list[int]:
        self._fetcher.load_indexes(ranks)
        return [self._fetcher.index(rank).offsets[-1] for rank in ranks]

    def _chunks(self, rank: int, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """The position and the bytes of each chunk that a range of a shard touches."""
        offsets = self._fetcher.index(rank).offsets
        if not 0 <= start <= stop <= offsets[-1]:
            raise Corrupt(f"a tensor lies outside rank {rank}'s shard.")
        for position in touched(offsets, start, stop - start):
            yield position, range(offsets[position], offsets[position + 1])

    def _keep(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Fetch together the chunks of these ranges, each a rank, an offset and a size, as far as they can be kept."""
        reads: dict[bytes, ChunkRead] = {}
        room = _KEPT_BYTES
        for rank, offset, size in ranges:
            for position, span in self._chunks(rank, offset, offset + size) if size else ():
                digest = self._fetcher.index(rank).chunks[position].digest
                if digest not in self._kept and digest not in reads and len(span) <= room:
                    reads[digest] = ChunkRead(rank, position, into=np.empty(len(span), np.uint8).data)
                    room -= len(span)
        if reads:
            self._fetcher.fetch(list(reads.values()))
            self._kept |= {digest: read.into for digest, read in reads.items() if read.into}
            self._kept_bytes += _KEPT_BYTES - room
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= len(self._kept.popitem(last=False)[1])

    def _range(self, rank: int, offset: int, size: int) -> Iterator[memoryview]:
        for position, chunk in self._chunks(rank, offset, offset + size) if size else ():
            if (digest := self._fetcher.index(rank).chunks[position].digest) not in self._kept:
                start = max(offset, chunk.start)
                self._keep([(rank, start, offset + size - start)])
            self._kept.move_to_end(digest)
            yield self._kept[digest][max(0, offset - chunk.start) : offset + size - chunk.start]

    def trees(self, ranks: Sequence[int]) -> Iterator[bytes]:
        self._fetcher.load_indexes(ranks)
        ranges = [(rank, (tree := self._fetcher.index(rank).tree).offset, tree.size) for rank in ranks]
        for group in groups([size for _, _, size in ranges], _KEPT_BYTES // 2):
            self._keep(ranges[group])
            yield from (b"".join(self._range(*each)) for each in ranges[group])

    def expect(self, small: Iterable[Stored]) -> None:
        pieces = [(piece, piece.box.volume * stored.dtype.itemsize) for stored in small for piece in stored.pieces]
        self._fetcher.load_indexes(piece.rank for piece, _ in pieces)
        self._keep((piece.rank, piece.offset, size) for piece, size in pieces if size < LARGE)

    def read_bytes(self, stored: Stored) -> memoryview:
        if len(stored.pieces) == 1:
            return memoryview(b"".join(self._range(*stored.pieces[0][:2], stored.nbytes)))
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read([Read(stored, Box.whole(stored.shape), tensor)])
        return (_host_bytes(tensor) if stored.nbytes else None) or memoryview(b"")

    def _fingerprint(self, piece: StoredPiece, width: int) -> object:
        """Equal only for pieces with equal bytes. One that has chunks of its own need not be read."""
        size = piece.box.volume * width
        parts = list(self._chunks(piece.rank, piece.offset, piece.offset + size)) if size else []
        if parts and parts[0][1].start == piece.offset and size >= LARGE:
            chunks = self._fetcher.index(piece.rank).chunks
            return piece.box, [chunks[position].digest for position, _ in parts]
        return piece.box, xxhash.xxh3_128_digest(b"".join(self._range(piece.rank, piece.offset, size)))

    def fingerprint(self, stored: Stored) -> list[object]:
        """Equal for tensors with equal bytes that are cut alike, in whichever checkpoints."""
        return [self._fingerprint(piece, stored.dtype.itemsize) for piece in stored.pieces]

    def same_bytes(self, first: Stored, second: Stored) -> bool:
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        if self.fingerprint(first) == self.fingerprint(second):
            return True
        # They may still be equal, and only cut differently.
        for stored in (first, second):
            if stored not in self._digests:
                self._digests[stored] = xxhash.xxh3_128_digest(self.read_bytes(stored))
        return self._digests[first] == self._digests[second]

    def _targets(self, read: Read, piece: StoredPiece, wanted: Box) -> Iterator[tuple[int, _Span | _Block]]:
        width, span = read.stored.dtype.itemsize, wanted.span_in(piece.box)
        into = read.tensor if wanted == read.box else read.tensor[wanted.slices_in(read.box)]
        host = _host_bytes(into) if len(span) == wanted.volume and into.dtype == read.stored.dtype else None
        start, stop = piece.offset + span.start * width, piece.offset + span.stop * width
        for position, chunk in self._chunks(piece.rank, start, stop):
            low, high = max(start, chunk.start), min(stop, chunk.stop)
            if host is not None:
                yield position, _Span(low - chunk.start, host[low - start : high - start])
                continue
            if (low - start) % width or (high - start) % width:
                raise Corrupt(f"a chunk of rank {piece.rank} ends inside a number.")
            offset = low - chunk.start
            for box in piece.box.cover(range((low - piece.offset) // width, (high - piece.offset) // width)):
                if part := box.intersect(wanted):
                    yield position, _Block(offset, box, part, into[part.slices_in(wanted)], read.stored.dtype)
                offset += box.volume * width

    def read(self, reads: Sequence[Read]) -> None:
        scatter = _Scatter([read.tensor for read in reads], self._fetcher.timeout)
        with _collector.paused():
            chunk_reads = self._chunk_reads(reads, scatter)
        staging = functools.partial(device.staging, next(iter(scatter.after))) if scatter.after else None
        self._fetcher.fetch(chunk_reads, staging)

    def _chunk_reads(self, reads: Sequence[Read], scatter: _Scatter) -> list[ChunkRead]:
        parts: list[tuple[Read, StoredPiece, Box]] = []
        for read in reads:
            if read.tensor.is_cpu and read.tensor.is_contiguous():
                prefer_huge_pages(read.tensor.data_ptr(), read.tensor.nbytes)
            found = [(read, piece, box) for piece in read.stored.pieces if (box := piece.box.intersect(read.box))]
            if sum(box.volume for _, _, box in found) != read.box.volume:
                raise Corrupt(f"the pieces of a {read.stored} tensor do not cover it.")
            parts += found
        self._fetcher.load_indexes(piece.rank for _, piece, _ in parts)
        targets: dict[tuple[int, int], list[_Span | _Block]] = defaultdict(list)
        for read, piece, wanted in parts:
            for position, target in self._targets(read, piece, wanted):
                targets[piece.rank, position].append(target)
        chunk_reads = []
        for (rank, position), (first, *rest) in targets.items():
            size = self._fetcher.index(rank).chunks[position].size
            if not rest and isinstance(first, _Span) and len(first.into) == size:
                chunk_reads.append(ChunkRead(rank, position, into=first.into))
            else:
                chunk_reads.append(ChunkRead(rank, position, then=functools.partial(scatter, [first, *rest])))
        return chunk_reads
