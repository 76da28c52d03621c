"""The kinds of transfer. Each is plain data, so that a worker or a thread of the sidecar can run it."""

import abc
import contextlib
import functools
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from ckptd_common.limits import MAX_CHUNK

from ..buffer.chunk_file import BLOCK_BYTES, ChunkFile, Span
from ..core import records
from ..core.records import Chunk, StoredChunk
from ..errors import Corrupt, NotFound
from ..repository import download, upload
from ..repository.run import StoredRun
from ..repository.upload import Placed
from ..stores import Body, Store
from . import bulk_socket

# A block, and the connection's own buffers.
CONNECTION_BYTES = 2 * BLOCK_BYTES

R = TypeVar("R")


@dataclass(frozen=True)
class Tools:
    store: Store
    tls: bulk_socket.Contexts


class Transfer(abc.ABC, Generic[R]):
    result: ClassVar[object] = None

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The bytes that it moves, at most."""

    @property
    def memory(self) -> int:
        """What it needs while it runs."""
        return CONNECTION_BYTES

    @abc.abstractmethod
    def do(self, tools: Tools, fds: Sequence[int]) -> R:
        """`fds` has the buffer's file, and then any socket. It leaves them open."""


@dataclass(frozen=True)
class PutPack(Transfer[dict[str, Placed]]):
    """Uploads chunks of a slot as one pack."""

    result = dict[str, Placed]

    run: str
    checkpoint: str
    path: str
    chunks: tuple[Chunk, ...]
    offsets: tuple[int, ...]
    # Of the chunks end to end, if the seal took it.
    crc32: int | None
    compress: bool

    @classmethod
    def of(
        cls, run: str, id: str, path: str, parts: Sequence[tuple[Chunk, int]], crcs: Sequence[int], compress: bool
    ) -> "PutPack":
        """`parts` has each chunk with its offset in the file. `crcs` is empty for a store that checks none."""
        chunks, offsets = zip(*parts, strict=True)
        crc32 = upload.crc32_of(zip(crcs, (chunk.size for chunk in chunks), strict=True)) if crcs else None
        return cls(run, id, path, chunks, offsets, crc32, compress)

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def memory(self) -> int:
        return CONNECTION_BYTES + self.size + 2 * MAX_CHUNK if self.compress else 2 * self._block_bytes

    @property
    def _block_bytes(self) -> int:
        """Packs are small where connections are slow, and then the memory must do for many of them."""
        return max(BLOCK_BYTES // 4, min(BLOCK_BYTES, self.size // 16))

    def do(self, tools: Tools, fds: Sequence[int]) -> dict[str, Placed]:
        spans = [Span(offset, c.size, c.digest) for offset, c in zip(self.offsets, self.chunks, strict=True)]
        run, read = StoredRun(tools.store, self.run), functools.partial(ChunkFile(fds[0], self.path).verified, spans)
        if self.compress:
            return upload.put_compressed_pack(run, self.checkpoint, self.chunks, read(MAX_CHUNK))
        return upload.put_pack(
            run, self.checkpoint, self.chunks, Body(self.size, lambda: read(self._block_bytes), self.crc32)
        )


@dataclass(frozen=True)
class GetRange(Transfer[None]):
    """Downloads neighbouring chunks of a pack into a window, end to end from `offset`.

    Whoever takes a chunk from there verifies it. So without `verify`, a damaged or missing one need be no error here.
    """

    run: str
    pack: str
    chunks: tuple[StoredChunk, ...]
    path: str
    offset: int
    verify: bool = False

    @property
    def size(self) -> int:
        return sum(chunk.stored_size for chunk in self.chunks)

    @property
    def _is_raw(self) -> bool:
        return all(chunk.codec == records.RAW for chunk in self.chunks)

    @property
    def memory(self) -> int:
        return CONNECTION_BYTES + (0 if self._is_raw else self.size + 2 * MAX_CHUNK)

    def do(self, tools: Tools, fds: Sequence[int]) -> None:
        run, offset, is_raw = StoredRun(tools.store, self.run), self.offset, self._is_raw
        scratch = _mapped(fds[0], offset, self.size) if is_raw else memoryview(bytearray(self.size))
        if is_raw and not self.verify:
            with contextlib.suppress(NotFound):
                run.store.read_into(run.pack_key(self.pack), self.chunks[0].offset, scratch)
            return
        for chunk, data in zip(self.chunks, download.examine(run, self.pack, self.chunks, scratch), strict=True):
            if isinstance(data, Corrupt):
                raise data
            if not is_raw:
                ChunkFile(fds[0], self.path).write(offset, data)
            offset += chunk.size


@dataclass(frozen=True)
class CheckRange(Transfer[str]):
    """Reads neighbouring chunks of a pack. It returns what is wrong with them, or an empty text."""

    result = str

    run: str
    pack: str
    chunks: tuple[StoredChunk, ...]

    @property
    def size(self) -> int:
        return sum(chunk.stored_size for chunk in self.chunks)

    @property
    def memory(self) -> int:
        return CONNECTION_BYTES + self.size + 2 * MAX_CHUNK

    def do(self, tools: Tools, fds: Sequence[int]) -> str:
        run = StoredRun(tools.store, self.run)
        if path := tools.store.local_path(run.pack_key(self.pack)):
            _drop_cached(path, self.chunks[0].offset, self.size)
        found = download.examine(run, self.pack, self.chunks, memoryview(bytearray(self.size)))
        return next((str(one) for one in found if isinstance(one, Corrupt)), "")


def _drop_cached(path: str, offset: int, size: int) -> None:
    """The kernel's cache may still have sound bytes of a file that is damaged on its volume."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


def _mapped(fd: int, offset: int, size: int) -> memoryview:
    """It is unmapped when the last view of it goes."""
    if os.fstat(fd).st_size < offset + size:
        raise Corrupt("the chunks do not fit their window.")
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    memory = mmap.mmap(fd, skipped + size, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=offset - skipped)
    return memoryview(memory)[skipped:]


@dataclass(frozen=True)
class _BetweenNodes(Transfer[None]):
    endpoint: bulk_socket.Endpoint
    path: str
    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


@dataclass(frozen=True)
class Send(_BetweenNodes):
    """Sends chunks of a slot to another node, which verifies them."""

    def do(self, tools: Tools, fds: Sequence[int]) -> None:
        with bulk_socket.opened(self.endpoint, fds[1], tools.tls) as connection:
            bulk_socket.send(connection, ChunkFile(fds[0], self.path), self.spans)


@dataclass(frozen=True)
class Receive(_BetweenNodes):
    """Writes chunks from another node into a slot or a window, and verifies them."""

    def do(self, tools: Tools, fds: Sequence[int]) -> None:
        with bulk_socket.opened(self.endpoint, fds[1], tools.tls) as connection:
            bulk_socket.receive(connection, ChunkFile(fds[0], self.path), self.spans)


KINDS: dict[str, type[Transfer[Any]]] = {kind.__name__: kind for kind in (PutPack, GetRange, CheckRange, Send, Receive)}
