"""Fetches chunks of one checkpoint, and verifies each where it has landed."""

import operator
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple, cast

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

_THREADS = 8
# It is checksummed while it is still in the core's own cache.
_BLOCK_BYTES = 1 << 20
# What a thread takes at a time, of chunks that are on this host already.
_BATCH_BYTES = 16 << 20


class _Place(NamedTuple):
    """Where this process can read a chunk itself."""

    path: str
    offset: int
    source: str


class Chunk(NamedTuple):
    size: int
    digest: bytes
    # Whether the sidecar's host has it in a slot, or in a local store's pack.
    is_near: bool
    place: _Place | None


class Index(NamedTuple):
    """Plain tuples, as the threads that read would wait for each other while one of them looks into a message."""

    tree: pb.Range
    chunks: list[Chunk]
    # Where each chunk starts, and where the last one ends.
    offsets: list[int]


class ChunkRead(NamedTuple):
    """A chunk is read straight `into` its place, or else into scratch memory that `then` is shown."""

    rank: int
    position: int
    into: memoryview | None = None
    then: Callable[[memoryview], None] | None = None


_Batch = list[tuple[ChunkRead, _Place | None]]


class Fetcher:
    """Keeps the checkpoint's slots pinned until it is closed."""

    def __init__(self, sidecar: Sidecar, reading: pb.Reading, direct: bool, on_progress: Callable[[], None]) -> None:
        self._sidecar = sidecar
        self.timeout = sidecar.timeout
        self.added = Added(sidecar, reading.run, reading.checkpoint)
        self._reading = reading
        # Whether to read files that the sidecar names, instead of having it send their bytes.
        self._direct = direct
        self._indexes: dict[int, Index] = {}
        self.sources: set[str] = set()
        self._on_progress = on_progress
        self._pin, self.opened = sidecar.call(self._open)

    def _open(self, stub: SidecarStub, options: Options) -> tuple[grpc.RpcContext, pb.OpenReply]:
        # The call lasts for as long as the reading does, so only its answer has a deadline.
        replies = stub.Open(self._reading, **options | {"timeout": None})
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
        self._pin.cancel()

    def load_indexes(self, ranks: Iterable[int]) -> None:
        """One call, where `index` would make one for each."""
        if missing := sorted(set(ranks).difference(self._indexes)):
            request = pb.IndexRequest(reading=self._reading, ranks=missing)
            reply = self._sidecar.call(lambda stub, options: stub.Index(request, **options))
            for rank, shard in zip(missing, reply.shards, strict=True):
                self._indexes[rank] = self._unpack(shard)

    def _unpack(self, shard: pb.ShardIndex) -> Index:
        folder, source, paths = self._sidecar.buffer_dir, shard.source, list(shard.files)
        if not (self._direct and folder) or (shard.is_spilled and not self._sidecar.spill_dir):
            paths = []
        elif source == "memory" and not shard.is_spilled:
            paths = [str(folder / Path(path).name) for path in paths]
        found = []
        for chunk in shard.chunks:
            place = _Place(paths[chunk.file - 1], chunk.file_offset, source) if chunk.file and paths else None
            found.append(Chunk(chunk.size, chunk.digest, chunk.file > 0, place))
        return Index(shard.tree, found, chunks.offsets(chunk.size for chunk in found))

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            self.load_indexes([rank])
        return self._indexes[rank]

    def _chunk(self, read: ChunkRead) -> Chunk:
        return self.index(read.rank).chunks[read.position]

    def _request(self, reads: Iterable[ChunkRead]) -> pb.ReadRequest:
        ranks, positions = zip(*((read.rank, read.position) for read in reads), strict=True)
        return pb.ReadRequest(reading=self._reading, ranks=ranks, positions=positions)

    def fetch(self, reads: Sequence[ChunkRead], allocate: Callable[[int], memoryview] | None = None) -> None:
        """`allocate` gives each thread its scratch memory."""
        size, local = MAX_CHUNK if any(read.into is None for read in reads) else 0, threading.local()

        def take(batch: _Batch) -> None:
            if not hasattr(local, "scratch"):
                local.scratch = allocate(size) if allocate and size else np.empty(size, np.uint8).data
            # The sidecar has the other copies of a chunk that fails here, and can name the damage.
            self._stream(self._read_files(batch, local.scratch), local.scratch)

        found = [(read, self._chunk(read)) for read in sorted(reads, key=operator.itemgetter(0, 1))]
        afar = {(read.rank, read.position): read for read, chunk in found if not chunk.is_near}
        near = [(read, chunk.place) for read, chunk in found if chunk.is_near]
        batches = [near[group] for group in chunks.groups([c.size for _, c in found if c.is_near], _BATCH_BYTES)]
        if len(batches) == 1 and not afar:
            return take(batches[0])
        # Files keep a core busy, while streams mostly wait.
        threads = min(_THREADS, len(os.sched_getaffinity(0))) if self._direct else _THREADS
        pool = ThreadPoolExecutor(threads, thread_name_prefix="ckptd-read")
        try:
            taking = [pool.submit(take, batch) for batch in batches]
            while afar:
                self._sidecar.call(lambda stub, options: self._stage(stub, options, afar, pool, take))
            for each in wait(taking, return_when=FIRST_EXCEPTION).done:
                each.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _stage(
        self,
        stub: SidecarStub,
        options: Options,
        left: dict[tuple[int, int], ChunkRead],
        pool: ThreadPoolExecutor,
        take: Callable[[_Batch], None],
    ) -> None:
        """Take chunks as the sidecar gets them, and remove them from `left`.

        A call that has got anywhere does not count as failed, as a slow store is not a dead one.
        """
        folder, before = self._sidecar.buffer_dir if self._direct else None, len(left)
        requests, taking = queue.SimpleQueue[pb.StageRequest | None](), list[Future[None]]()
        requests.put(pb.StageRequest(wanted=self._request(left.values())))
        replies = stub.Stage(iter(requests.get, None), **options)
        call = cast(grpc.RpcContext, replies)

        def take_reply(number: int, reply: pb.StageReply) -> None:
            path = str(folder / reply.file) if folder and reply.file else None
            places = {
                (c.rank, c.position): _Place(path, c.offset, c.source) if path and c.source else None
                for c in reply.chunks
            }
            try:
                take([(left[key], place) for key, place in places.items()])
            except BaseException:
                call.cancel()
                raise
            for key in places:
                del left[key]
            requests.put(pb.StageRequest(done=number))

        broken = None
        try:
            for number, reply in enumerate(replies):
                taking.append(pool.submit(take_reply, number, reply))
        except grpc.RpcError as error:
            broken = error
        finally:
            call.cancel()
            requests.put(None)
            begun = [each for each in taking if not each.cancel()]
            wait(begun)
        for each in begun:
            each.result()
        if broken and len(left) == before:
            raise broken

    def _accept(self, read: ChunkRead, data: memoryview, digest: bytes, source: str) -> bool:
        if digest != self._chunk(read).digest:
            return False
        self.sources.add(source)
        self._on_progress()
        if read.then:
            read.then(data)
        return True

    def _read_files(self, batch: _Batch, scratch: memoryview) -> deque[ChunkRead]:
        """Returns the chunks for which that gives no sound bytes."""
        files: dict[str, int] = {}

        def is_read(read: ChunkRead, place: _Place) -> bool:
            target = scratch[: self._chunk(read).size] if read.into is None else read.into
            try:
                if place.path not in files:
                    files[place.path] = os.open(place.path, os.O_RDONLY)
                digest = _read_and_sum(files[place.path], place.offset, target)
            except OSError:
                return False
            return self._accept(read, target, digest, place.source)

        try:
            return deque(read for read, place in batch if not (place and is_read(read, place)))
        finally:
            for fd in files.values():
                os.close(fd)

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


def _read_and_sum(fd: int, offset: int, target: memoryview) -> bytes:
    digest = xxhash.xxh3_128()
    for start in range(0, len(target), _BLOCK_BYTES):
        block = target[start : start + _BLOCK_BYTES]
        if os.preadv(fd, [block], offset + start) < len(block):
            raise OSError("the file is too short")
        digest.update(block)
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
