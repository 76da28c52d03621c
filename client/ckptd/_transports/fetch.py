"""Fetches chunks of one checkpoint, and verifies each where it has landed."""

import itertools
import os
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import grpc
import numpy as np
import xxhash

from ckptd_proto import wire
from ckptd_proto.limits import MAX_CHUNK
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .._exceptions import Corrupt, Timeout
from .._rpc.connection import Options, Sidecar

_THREADS = 8
# For less, making a file to stage it in takes longer than sending it.
_WORTH_STAGING = 8 << 20


@dataclass(frozen=True)
class Index:
    reply: pb.IndexReply
    # Where each chunk starts, and where the last one ends.
    offsets: list[int]


@dataclass(frozen=True)
class Job:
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
        self._names: dict[str, Any] = {"run": run, "checkpoint": checkpoint}
        # Whether to read files that the sidecar names, instead of having it send their bytes.
        self._direct = direct
        self._indexes: dict[int, Index] = {}
        self.sources: set[int] = set()
        self._guide = guide
        self._on_progress = on_progress
        self._token = secrets.token_hex(8)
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
        self._pin.cancel()

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            request = pb.IndexRequest(rank=rank, **self._names)
            reply = self._sidecar.call(lambda stub, options: stub.Index(request, **options))
            self._indexes[rank] = Index(reply, [0, *itertools.accumulate(chunk.size for chunk in reply.chunks)])
        return self._indexes[rank]

    def _chunk(self, job: Job) -> pb.Chunk:
        return self.index(job.rank).reply.chunks[job.position]

    def _batches(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        batch: list[Job] = []
        size = 0
        for job in sorted(jobs, key=lambda job: (job.rank, job.position)):
            if batch and (batch[0].rank != job.rank or size + self._chunk(job).size > wire.STAGE_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(job)
            size += self._chunk(job).size
        if batch:
            yield batch

    def fetch(self, jobs: Sequence[Job], allocate: Callable[[int], memoryview] | None = None) -> None:
        """`allocate` gives each thread its scratch memory."""
        batches = deque(self._batches(jobs))

        afar = sum(chunk.size for chunk in map(self._chunk, jobs) if not chunk.file)

        def work(reader: int) -> None:
            size = MAX_CHUNK if any(job.into is None for job in jobs) else 0
            scratch = allocate(size) if allocate and size else np.empty(size, np.uint8).data
            try:
                while True:
                    try:
                        batch = batches.popleft()
                    except IndexError:
                        return
                    left = [job for job in batch if not self._read_in_place(job, scratch)]
                    if left and self._direct and afar >= _WORTH_STAGING:
                        left = self._read_staged(left, f"{self._token}-{reader}", scratch)
                    self._stream(deque(left), scratch)
            finally:
                batches.clear()

        # Files keep a core busy, while streams mostly wait.
        local = self._direct and all(self._chunk(batch[0]).file for batch in batches)
        threads = min(len(batches), _THREADS, len(os.sched_getaffinity(0)) if local else _THREADS)
        if threads <= 1:
            work(0)
            return
        with ThreadPoolExecutor(threads, thread_name_prefix="ckptd-read") as pool:
            try:
                for future in [pool.submit(work, reader) for reader in range(threads)]:
                    future.result()
            finally:
                batches.clear()

    def _accept(self, job: Job, data: memoryview, source: int) -> bool:
        if xxhash.xxh3_128_digest(data) != self._chunk(job).digest:
            return False
        self.sources.add(source)
        self._on_progress()
        if job.then:
            job.then(data)
        return True

    def _read_in_place(self, job: Job, scratch: memoryview) -> bool:
        """On any failure the sidecar is asked instead. It has the other copies, and can name the damage."""
        chunk = self._chunk(job)
        if not (self._direct and chunk.file):
            return False
        file = self.index(job.rank).reply.files[chunk.file - 1]
        path = Path(file.path)
        if file.source == pb.SOURCE_MEMORY and (folder := self._sidecar.buffer_dir):
            path = folder / path.name
        return self._read_file(job, path, chunk.file_offset, file.source, scratch)

    def _read_staged(self, jobs: list[Job], reader: str, scratch: memoryview) -> list[Job]:
        """Returns the jobs that are still to do."""
        read = pb.ReadRequest(rank=jobs[0].rank, chunks=[job.position for job in jobs], **self._names)
        request = pb.StageRequest(read=read, reader=reader)
        try:
            reply = self._sidecar.call(lambda stub, options: stub.Stage(request, **options))
        except Timeout:
            # A stream shows whether the store is slow or dead.
            return jobs
        if not (reply.file and (folder := self._sidecar.buffer_dir)):
            return jobs
        placed = zip(jobs, itertools.accumulate((self._chunk(job).size for job in jobs), initial=0), strict=False)
        return [job for job, at in placed if not self._read_file(job, folder / reply.file, at, reply.source, scratch)]

    def _read_file(self, job: Job, path: Path, offset: int, source: int, scratch: memoryview) -> bool:
        chunk = self._chunk(job)
        target = scratch[: chunk.size] if job.into is None else job.into
        try:
            fd = os.open(path, os.O_RDONLY)
            try:
                whole = os.preadv(fd, [target], offset) == chunk.size
            finally:
                os.close(fd)
        except OSError:
            return False
        return whole and self._accept(job, target, source)

    def _stream(self, jobs: deque[Job], scratch: memoryview) -> None:
        def receive(stub: SidecarStub, options: Options) -> None:
            if not jobs:
                return
            request = pb.ReadRequest(rank=jobs[0].rank, chunks=[job.position for job in jobs], **self._names)
            call = self._sidecar.read(request.SerializeToString(), **options)
            try:
                while jobs:
                    job = jobs[0]
                    target = scratch[: self._chunk(job).size] if job.into is None else job.into
                    if not self._accept(job, target, _receive_into(call, target)):
                        raise Corrupt(f"chunk {job.position} of rank {job.rank} changed on its way from the sidecar.")
                    jobs.popleft()
                # Reading to the end lets the call finish in good order.
                next(call, None)
            finally:
                cast(grpc.RpcContext, call).cancel()

        while left := len(jobs):
            # The deadline is on progress: a slow store is not a dead one.
            try:
                self._sidecar.call(receive)
            except Timeout:
                if len(jobs) == left:
                    raise


def _receive_into(messages: Iterator[bytes], target: memoryview) -> int:
    """Returns the source."""
    done = 0
    for message in messages:
        data, rest = wire.unframe(pb.ReadReply.DATA_FIELD_NUMBER, message) or (None, message)
        reply = pb.ReadReply.FromString(rest)
        data = data or memoryview(reply.data)
        if done + len(data) > len(target):
            break
        target[done : done + len(data)] = data
        done += len(data)
        if done == len(target):
            return reply.source
    raise Corrupt("the sidecar sent a chunk of the wrong size.")
