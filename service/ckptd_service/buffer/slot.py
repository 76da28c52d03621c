"""A slot's files. The sidecar never touches them through a mapping, so a damaged buffer can't kill it with SIGBUS."""

import contextlib
import errno
import fcntl
import io
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckptd_common.chunks import offsets, touched

from .. import host
from ..core import records
from ..core.floats import Scanner
from ..core.records import Chunk, SealRecord
from . import budget, chunk_file, files, memory
from .chunk_file import ChunkFile, Span
from .tiers import Tier

DATA, SEALED, DURABLE, PARTIAL = ".slot", ".sealed", ".durable", ".partial"
# Until a shard is durable, its seal record is the only sign that it exists, so there are two.
COPY = ".copy"
# What taking the lock of a slot raises while a client is writing to it.
BEING_WRITTEN = BlockingIOError, PermissionError


@dataclass(frozen=True)
class Claim:
    """Who may fill a slot, and with what."""

    attempt: str
    checkpoint: str
    client: str
    size: int
    since: float


class _OpenFile:
    """It is closed once nobody has it, so a thread that reads never sees its number pass to another file."""

    def __init__(self, path: Path) -> None:
        self.fd = files.opener(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd)


@dataclass(eq=False)
class Slot:
    path: Path
    capacity: int
    # The run and rank that used it last, whose client may still have it mapped.
    owner: tuple[str, int]
    # Budget for a seal record with many metrics.
    extra: int = 0
    is_spilled: bool = False
    # It was last handed out for a shard that is written through, and so holds nothing that a rank would reuse.
    is_window: bool = False
    claim: Claim | None = None
    seal: SealRecord | None = None
    offsets: list[int] = field(default_factory=list)
    durable: bool = False
    # The size, digest and CRC32 of each chunk that a stream has just written.
    arrived: list[tuple[int, str, int]] = field(default_factory=list)
    # What was found in them, if the stream said where to look.
    scanned: Scanner | None = None
    # Reads, writes and uploads under way. A pinned slot is neither reused nor removed.
    pins: int = 0
    # Set once housekeeping has seen that nothing uses it.
    idle_since: float | None = None
    # Open from the seal until the shard is durable, so that it can be flushed even if its file is removed.
    _kept: _OpenFile | None = None

    @property
    def id(self) -> str:
        return self.path.stem

    @property
    def cost(self) -> int:
        return budget.cost(self.capacity) + self.extra

    @property
    def tier(self) -> Tier:
        return "through" if self.is_window else "spill" if self.is_spilled else "memory"

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        self.pins += 1
        try:
            yield
        finally:
            self.pins -= 1

    def allocate(self, group: int | None, in_memory: bool, numa_node: int | None) -> None:
        """Take the memory now, so that a full volume is an error here and not a SIGBUS in the trainer."""
        files.make_folder(self.path.parent, group)
        if self.is_spilled and host.volume(self.path.parent).free < self.cost:
            # Trying would fill the disk for a moment, which others may be writing to.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fd = files.create(self.path, group)
        try:
            memory.allocate(fd, self.capacity, in_memory=in_memory, numa_node=numa_node)
        except OSError:
            self.path.unlink(missing_ok=True)
            raise
        finally:
            os.close(fd)

    def is_whole(self) -> bool:
        try:
            return self.path.lstat().st_size == self.capacity
        except FileNotFoundError:
            return False

    def is_usable(self) -> bool:
        """For another shard. On a disk that others have filled, its seal would fail after the save had returned."""
        return self.is_whole() and not (
            self.is_spilled and host.volume(self.path.parent).free < self.cost - self.capacity
        )

    def _lock(self) -> io.FileIO | None:
        """Its open file, unless that is gone. No client can write to it until it is closed. Raises `BEING_WRITTEN`."""
        try:
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(io.FileIO(self.path, "r+", opener=files.opener))
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.pop_all()
                return file
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            return None

    def has_writer(self) -> bool:
        with contextlib.suppress(*BEING_WRITTEN), self._lock() or contextlib.nullcontext():
            return False
        return True

    def begin_removal(self) -> io.FileIO | None:
        """As `_lock`, and unlink the files. The caller empties the result, or a client's mapping keeps the pages."""
        file = self._lock()
        self.unlink()
        return file

    def remove(self) -> bool:
        """Free the memory, unless a client is writing. Returns whether it did."""
        with contextlib.suppress(*BEING_WRITTEN):
            if file := self.begin_removal():
                with file:
                    file.truncate(0)
            return True
        return False

    def unlink(self) -> None:
        self._kept = None
        self.remove_seal()
        self.path.unlink(missing_ok=True)

    def remove_seal(self) -> None:
        for suffix in (COPY, SEALED, DURABLE, PARTIAL):
            self.path.with_suffix(suffix).unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[ChunkFile]:
        with open(self.path, "r+b", buffering=0, opener=files.opener) as file:
            yield ChunkFile(file.fileno(), str(self.path))

    def write(self, offset: int, parts: Sequence[bytes | memoryview], cutter: records.Cutter, scanner: Scanner) -> None:
        """Write `parts` end to end, and feed them to `cutter` and `scanner`."""
        with self.writing() as file:
            for data in parts:
                file.write(offset, data)
                cutter.feed(data)
                scanner.feed(offset, memoryview(data))
                offset += len(data)

    def sync(self) -> None:
        """Have the disk take the bytes. A failure to write them back would otherwise show only when they are read."""
        with self.writing() as file:
            os.fdatasync(file.fd)

    def write_seal(self, seal: SealRecord) -> None:
        data = records.encode(seal)
        files.replace(self.path.with_suffix(SEALED), self.path.with_suffix(PARTIAL), data)
        # The shard is sealed already, so a full volume must not make its save look failed.
        with contextlib.suppress(OSError):
            files.replace(self.path.with_suffix(COPY), self.path.with_suffix(PARTIAL), data)

    def set_seal(self, seal: SealRecord | None) -> None:
        self.seal, self.durable, self.arrived, self.scanned = seal, False, [], None
        self.offsets = offsets(chunk.size for chunk in seal.chunks) if seal else []
        self._kept = None

    def keep_open(self) -> None:
        with contextlib.suppress(OSError):
            self._kept = _OpenFile(self.path)

    def mark_durable(self) -> None:
        self.durable, self._kept = True, None
        self.path.with_suffix(COPY).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self.path.with_suffix(SEALED).replace(self.path.with_suffix(DURABLE))

    @contextlib.contextmanager
    def reading(self) -> Iterator[ChunkFile]:
        with chunk_file.reading(self.path):
            file = self._kept or _OpenFile(self.path)
        yield ChunkFile(file.fd, str(self.path))

    def sums(self, ranges: list[tuple[int, int]], scanner: Scanner, with_crc: bool) -> list[tuple[str, int]]:
        with self.reading() as file:
            return file.sums(ranges, scanner, with_crc=with_crc)

    def read(self, offset: int, size: int) -> bytes:
        """Verified bytes of a sealed slot."""
        positions = touched(self.offsets, offset, size)
        return b"".join(map(self.copy_chunk, positions))[offset - self.offsets[positions.start] :][:size]

    @property
    def chunks(self) -> Sequence[Chunk]:
        return self.seal.chunks if self.seal else ()

    def copy_chunk(self, position: int) -> bytes:
        """A verified chunk."""
        with self.reading() as file:
            return file.copy(*self.spans([position]))

    def spans(self, positions: Iterable[int]) -> list[Span]:
        chunks = self.chunks
        return [Span(self.offsets[at], chunks[at].size, chunks[at].digest) for at in positions]
