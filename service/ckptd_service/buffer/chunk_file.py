"""Reads and writes the chunks of an open file of the buffer, in blocks that stay in the CPU's cache."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import xxhash
from zlib_ng import zlib_ng

from ..core.floats import Scanner
from ..errors import BufferFull, Corrupt, Unreadable

BLOCK_BYTES = 512 << 10
# Several blocks are scanned for NaN at once. For a single one, the calls cost nearly as much as the scan.
_SCAN_BYTES = 4 * BLOCK_BYTES

_GONE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.ESPIPE}


class Span(NamedTuple):
    """Where a chunk lies in a file."""

    offset: int
    size: int
    digest: str


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn an error of the volume into `Corrupt`, or into `Unreadable` if it may pass."""
    try:
        yield
    except OSError as error:
        kind = Corrupt if error.errno in _GONE else Unreadable
        raise kind(f"the buffer's file {path} can't be read: {error.strerror}.") from None


def _scratch(sizes: Iterable[int], most: int) -> memoryview:
    return memoryview(bytearray(min(most, max(sizes, default=0))))


class ChunkFile(NamedTuple):
    """`path` is only for messages. Whoever opened `fd` closes it."""

    fd: int
    path: str

    def _read(self, offset: int, into: memoryview) -> memoryview:
        with reading(self.path):
            self._check_length(os.preadv(self.fd, [into], offset), len(into))
        return into

    def _check_length(self, read: int, wanted: int) -> None:
        if read < wanted:
            raise Corrupt(f"the buffer's file {self.path} is damaged: it is too short.")

    def _check_digest(self, span: Span, digest: str) -> None:
        if digest != span.digest:
            problem = f"the chunk at byte {span.offset} does not match its checksum"
            raise Corrupt(f"the buffer's file {self.path} is damaged: {problem}.")

    def copy(self, span: Span) -> bytes:
        """A verified chunk."""
        with reading(self.path):
            data = os.pread(self.fd, span.size, span.offset)
        self._check_length(len(data), span.size)
        self._check_digest(span, xxhash.xxh3_128_hexdigest(data))
        return data

    def sums(
        self, ranges: list[tuple[int, int]], scanner: Scanner, *, with_crc: bool, starts: Sequence[int] = ()
    ) -> list[tuple[str, int]]:
        """Each range's digest, and its CRC32 or 0, from one pass over its bytes. `scanner` is shown them too.

        `starts` says where the ranges lie in their shard, if that is not where they lie in the file.
        """
        scratch, found = _scratch((size for _, size in ranges), _SCAN_BYTES), []
        for number, (offset, size) in enumerate(ranges):
            shift = starts[number] - offset if starts else 0
            digest, crc = xxhash.xxh3_128(), 0
            for start in range(offset, offset + size, _SCAN_BYTES):
                window = scratch[: offset + size - start]
                for at in range(0, len(window), BLOCK_BYTES):
                    digest.update(block := self._read(start + at, window[at : at + BLOCK_BYTES]))
                    crc = zlib_ng.crc32(block, crc) if with_crc else 0
                scanner.feed(start + shift, window)
            found.append((digest.hexdigest(), crc))
        return found

    def unverified(self, offset: int, size: int) -> Iterator[memoryview]:
        """Yield a range in blocks, each of which lasts until the next."""
        scratch = _scratch([size], BLOCK_BYTES)
        for start in range(0, size, BLOCK_BYTES):
            yield self._read(offset + start, scratch[: size - start])

    def verified(self, spans: list[Span], block_bytes: int = BLOCK_BYTES) -> Iterator[memoryview]:
        """Yield the chunks in blocks, each of which lasts until the next. A damaged chunk's last one never comes."""
        scratch = _scratch((span.size for span in spans), block_bytes)
        for span in spans:
            digest = xxhash.xxh3_128()
            for start in range(0, span.size, block_bytes):
                digest.update(block := self._read(span.offset + start, scratch[: span.size - start]))
                if start + block_bytes >= span.size:
                    self._check_digest(span, digest.hexdigest())
                yield block

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if os.pwrite(self.fd, data, offset) < len(data):
            raise BufferFull(f"the volume that holds {os.path.dirname(self.path)} is full. Enlarge it.")

    def take_from(self, source: "ChunkFile", span: Span, offset: int) -> bool:
        """Copy a chunk of `source` to `offset`, unless it lies there already. Returns whether it is sound."""
        is_there = (source.path, span.offset) == (self.path, offset)
        try:
            for block in source.verified([span]):
                if not is_there:
                    self.write(offset, block)
                offset += len(block)
        except Corrupt:
            return False
        return True
