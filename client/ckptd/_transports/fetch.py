"""Fetches chunks of one checkpoint, and verifies each where it has landed."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import grpc
import numpy as np
import xxhash

from ckptd_common import chunks
from ckptd_common.limits import MAX_CHUNK
from ckptd_proto import wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .._exceptions import Corrupt, Timeout
from .._rpc.added import Added
from .._rpc.connection import Options, Sidecar
from . import pipeline

_THREADS = 8
# It is checksummed while it is still in the core's own cache.
_BLOCK_BYTES = 512 << 10
# Calls to stage chunks that are kept open. The sidecar works on as many as its link needs.
_ASKERS = 32
# For less, making a file to stage it in takes longer than sending it.
_WORTH_STAGING = 8 << 20


@dataclass(frozen=True)
class Index:
    reply: pb.IndexReply
    # Where each chunk starts, and where the last one ends.
    offsets: list[int]


@dataclass(frozen=True)
class ChunkRead:
    """A chunk is read straight `into` its place, or else into scratch memory that `then` is shown."""

    rank: int
    position: int
    into: memoryview | None = None
    then: Callable[[memoryview], None] | None = None


class Fetcher:
    """Keeps the checkpoint's slots pinned until it is closed."""

    def __init__(
        self,
        sidecar: Sidecar,
        run: str,
        checkpoint: str,
        direct: bool,
        guide: pb.Contact | None,
        on_progress: Callable[[], None],
    ) -> None:
        self._sidecar = sidecar
        self.timeout = sidecar.timeout
        self.added = Added(sidecar, run, checkpoint)
        self._names: dict[str, Any] = {"run": run, "checkpoint": checkpoint}
        # Whether to read files that the sidecar names, instead of having it send their bytes.
        self._direct = direct
        self._indexes: dict[int, Index] = {}
        self.sources: set[str] = set()
        self._taken = 0
        self._guide = guide
        self._on_progress = on_progress
        # The calls of Stage that are open.
        self._staging: set[grpc.RpcContext] = set()
        self._is_closed = False
        self._pin, self.opened = sidecar.call(self._open)

    def _open(self, stub: SidecarStub, options: Options) -> tuple[grpc.RpcContext, pb.OpenReply]:
        # The call lasts for as long as the reading does, so only its answer has a deadline.
        replies = stub.Open(pb.OpenRequest(guide=self._guide, **self._names), **options | {"timeout": None})
        call = cast(grpc.RpcContext, replies)
        deadline = threading.Timer(min(options["timeout"], threading.TIMEOUT_MAX / 2), call.cancel)
        deadline.daemon = True
        deadline.start()
        try:
            return call, next(replies)
        except BaseException:
            call.cancel()
            if deadline.finished.wait(0.01):
                raise Timeout(
                    f"the sidecar at {self._sidecar.address}, or its store, did not open the checkpoint in time."
                ) from None
            raise
        finally:
            deadline.cancel()

    def close(self) -> None:
        self._is_closed = True
        for call in (self._pin, *self._staging):
            call.cancel()

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            request = pb.IndexRequest(rank=rank, **self._names)
            reply = self._sidecar.call(lambda stub, options: stub.Index(request, **options))
            self._indexes[rank] = Index(reply, chunks.offsets(chunk.size for chunk in reply.chunks))
        return self._indexes[rank]

    def _chunk(self, read: ChunkRead) -> pb.Chunk:
        return self.index(read.rank).reply.chunks[read.position]

    def _request(self, reads: Sequence[ChunkRead]) -> pb.ReadRequest:
        return pb.ReadRequest(rank=reads[0].rank, chunks=[read.position for read in reads], **self._names)

    def _batches(self, reads: Sequence[ChunkRead], most: int) -> list[list[ChunkRead]]:
        ordered = sorted(reads, key=lambda read: (read.rank, read.position))
        shards = [list(some) for _, some in itertools.groupby(ordered, lambda read: read.rank)]
        return [some[group] for some in shards for group in chunks.groups([self._chunk(r).size for r in some], most)]

    def fetch(self, reads: Sequence[ChunkRead], allocate: Callable[[int], memoryview] | None = None) -> None:
        """`allocate` gives each thread its scratch memory."""
        size, local = MAX_CHUNK if any(read.into is None for read in reads) else 0, threading.local()

        def take(batch: list[ChunkRead], staged: Mapping[int, pb.StagedChunk]) -> None:
            if not hasattr(local, "scratch"):
                local.scratch = allocate(size) if allocate and size else np.empty(size, np.uint8).data
            # The sidecar has the other copies of a chunk that fails here, and can name the damage.
            self._stream(deque(r for r in batch if not self._read_file(r, staged, local.scratch)), local.scratch)

        afar = [read for read in reads if not self._chunk(read).file]
        # Files keep a core busy, while streams mostly wait.
        threads = min(_THREADS, len(os.sched_getaffinity(0))) if self._direct else _THREADS
        if sum(self._chunk(read).size for read in afar) >= _WORTH_STAGING:
            pipeline.run(self._batches(afar, self.opened.stage_bytes), self._staged, _ASKERS, take, threads)
            reads = [read for read in reads if self._chunk(read).file]
        elif afar:
            threads = _THREADS
        batches = self._batches(reads, wire.STAGE_BYTES)
        pipeline.run(batches, lambda _: contextlib.nullcontext({}), threads + 1, take, threads)

    def _accept(self, read: ChunkRead, data: memoryview, digest: bytes, source: str) -> bool:
        if digest != self._chunk(read).digest:
            return False
        self.sources.add(source)
        self._taken += 1
        self._on_progress()
        if read.then:
            read.then(data)
        return True

    @contextlib.contextmanager
    def _staged(self, reads: list[ChunkRead]) -> Iterator[Mapping[int, pb.StagedChunk]]:
        """Have the sidecar keep these chunks in its buffer until the block ends, as far as it has room."""

        def stage(stub: SidecarStub, options: Options) -> Mapping[int, pb.StagedChunk]:
            replies = stub.Stage(self._request(reads), **options)
            self._staging.add(call := cast(grpc.RpcContext, replies))
            calls.callback(self._staging.discard, call)
            calls.callback(call.cancel)
            return {} if self._is_closed else next(replies).chunks

        with contextlib.ExitStack() as calls:
            staged = None
            while staged is None:
                taken = self._taken
                try:
                    staged = self._sidecar.call(stage)
                except Timeout:
                    # The calls wait for each other. If none has got anywhere, a stream shows whether the store is dead.
                    staged = {} if self._taken == taken else None
            yield staged

    def _read_file(self, read: ChunkRead, staged: Mapping[int, pb.StagedChunk], scratch: memoryview) -> bool:
        """Read a chunk from a window, a slot or a local store's pack. Returns whether that gave sound bytes."""
        chunk, folder = self._chunk(read), self._sidecar.buffer_dir
        if not (self._direct and folder and (chunk.file or read.position in staged)):
            return False
        if chunk.file:
            index = self.index(read.rank).reply
            path, offset, source = Path(index.files[chunk.file - 1]), chunk.file_offset, index.source
            if index.is_spilled and not self._sidecar.spill_dir:
                return False
            path = folder / path.name if source == "memory" and not index.is_spilled else path
        else:
            place = staged[read.position]
            path, offset, source = folder / place.file, place.offset, place.source
        target = scratch[: chunk.size] if read.into is None else read.into
        try:
            digest = _read_and_sum(path, offset, target)
        except OSError:
            return False
        return self._accept(read, target, digest, source)

    def _stream(self, reads: deque[ChunkRead], scratch: memoryview) -> None:
        def receive(stub: SidecarStub, options: Options) -> None:
            if not reads:
                return
            call = self._sidecar.read(self._request(reads).SerializeToString(), **options)
            try:
                while reads:
                    read = reads[0]
                    target = scratch[: self._chunk(read).size] if read.into is None else read.into
                    source = _receive_into(call, target)
                    if not self._accept(read, target, xxhash.xxh3_128_digest(target), source):
                        raise Corrupt(f"chunk {read.position} of rank {read.rank} changed on its way from the sidecar.")
                    reads.popleft()
                # Reading to the end lets the call finish in good order.
                next(call, None)
            finally:
                cast(grpc.RpcContext, call).cancel()

        while left := len(reads):
            # The deadline is on progress: a slow store is not a dead one.
            try:
                self._sidecar.call(receive)
            except Timeout:
                if len(reads) == left:
                    raise


def _read_and_sum(path: Path, offset: int, target: memoryview) -> bytes:
    # A file object would add system calls for each chunk.
    fd, digest = os.open(path, os.O_RDONLY), xxhash.xxh3_128()
    try:
        for start in range(0, len(target), _BLOCK_BYTES):
            block = target[start : start + _BLOCK_BYTES]
            if os.preadv(fd, [block], offset + start) < len(block):
                raise OSError("the file is too short")
            digest.update(block)
    finally:
        os.close(fd)
    return digest.digest()


def _receive_into(messages: Iterator[bytes], target: memoryview) -> str:
    """Returns the source."""
    done = 0
    for message in messages:
        data, rest = wire.unframe(pb.ReadReply.DATA_FIELD_NUMBER, message) or (b"", b"")
        if not 0 < len(data) <= len(target) - done:
            break
        target[done : done + len(data)] = data
        done += len(data)
        if done == len(target):
            return pb.ReadReply.FromString(rest).source
    raise Corrupt("the sidecar sent a chunk of the wrong size.")
