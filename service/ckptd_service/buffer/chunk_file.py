"""Reads and writes the chunks of an open file of the buffer, in blocks that stay in the CPU's cache."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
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


def _as_damage(path: object, error: OSError) -> Corrupt:
    """It is `Unreadable` if the error may pass."""
    kind = Corrupt if error.errno in _GONE else Unreadable
    return kind(f"the buffer's file {path} can't be read: {error.strerror}.")


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _as_damage(path, error) from None


def _scratch(sizes: Iterable[int], most: int) -> memoryview:
    return memoryview(bytearray(min(most, max(sizes, default=0))))


class ChunkFile(NamedTuple):
    """`path` is only for messages. Whoever opened `fd` closes it."""

    fd: int
    path: str

    def _read(self, offset: int, into: memoryview) -> None:
        try:
            if os.preadv(self.fd, [into], offset) < len(into):
                raise Corrupt(f"the buffer's file {self.path} is damaged: it is too short.")
        except OSError as error:
            raise _as_damage(self.path, error) from None

    def _blocks(self, offset: int, size: int, scratch: memoryview) -> Iterator[tuple[memoryview, bool]]:
        """Each block of a range, and whether it is the last."""
        end = offset + size
        while offset < end:
            self._read(offset, block := scratch[: end - offset])
            offset += len(block)
            yield block, offset == end

    def sums(self, ranges: list[tuple[int, int]], scanner: Scanner, *, with_crc: bool) -> list[tuple[str, int]]:
        """Each range's digest, and its CRC32 or 0, from one pass over its bytes. `scanner` is shown them too."""
        scratch, found = _scratch((size for _, size in ranges), _SCAN_BYTES), []
        for offset, size in ranges:
            digest, crc = xxhash.xxh3_128(), 0
            for start in range(offset, offset + size, _SCAN_BYTES):
                window = scratch[: offset + size - start]
                for at in range(0, len(window), BLOCK_BYTES):
                    self._read(start + at, block := window[at : at + BLOCK_BYTES])
                    digest.update(block)
                    crc = zlib_ng.crc32(block, crc) if with_crc else 0
                scanner.feed(start, window)
            found.append((digest.hexdigest(), crc))
        return found

    def unverified(self, offset: int, size: int) -> Iterator[memoryview]:
        """Yield a range in blocks, each of which lasts until the next."""
        return (block for block, _ in self._blocks(offset, size, _scratch([size], BLOCK_BYTES)))

    def verified(self, spans: list[Span], block_bytes: int = BLOCK_BYTES) -> Iterator[memoryview]:
        """Yield the chunks in blocks, each of which lasts until the next. A damaged chunk's last one never comes."""
        scratch = _scratch((span.size for span in spans), block_bytes)
        for span in spans:
            digest = xxhash.xxh3_128()
            for block, is_last in self._blocks(span.offset, span.size, scratch):
                digest.update(block)
                if is_last and digest.hexdigest() != span.digest:
                    raise Corrupt(
                        f"the buffer's file {self.path} is damaged: the chunk at byte {span.offset} "
                        "does not match its checksum."
                    )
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
