"""Fetches chunks of one checkpoint, and verifies each where it has landed."""

import itertools
import os
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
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
        self.timeout = sidecar.timeout
        self._names: dict[str, Any] = {"run": run, "checkpoint": checkpoint}
        # Whether to read files that the sidecar names, instead of having it send their bytes.
        self._direct = direct
        self._indexes: dict[int, Index] = {}
        self.sources: set[int] = set()
        self._taken = 0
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

    def added(self) -> Added:
        return Added(self._sidecar, self._names["run"], self._names["checkpoint"])

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            request = pb.IndexRequest(rank=rank, **self._names)
            reply = self._sidecar.call(lambda stub, options: stub.Index(request, **options))
            self._indexes[rank] = Index(reply, [0, *itertools.accumulate(chunk.size for chunk in reply.chunks)])
        return self._indexes[rank]

    def _chunk(self, job: Job) -> pb.Chunk:
        return self.index(job.rank).reply.chunks[job.position]

    def _batches(self, jobs: Sequence[Job], most: int) -> Iterator[list[Job]]:
        batch: list[Job] = []
        size = 0
        for job in sorted(jobs, key=lambda job: (job.rank, job.position)):
            if batch and (batch[0].rank != job.rank or size + self._chunk(job).size > most):
                yield batch
                batch, size = [], 0
            batch.append(job)
            size += self._chunk(job).size
        if batch:
            yield batch

    def fetch(self, jobs: Sequence[Job], allocate: Callable[[int], memoryview] | None = None) -> None:
        """`allocate` gives each thread its scratch memory."""
        size = MAX_CHUNK if any(job.into is None for job in jobs) else 0

        def new_scratch() -> memoryview:
            return allocate(size) if allocate and size else np.empty(size, np.uint8).data

        afar = [job for job in jobs if not self._chunk(job).file]
        if sum(self._chunk(job).size for job in afar) >= _WORTH_STAGING and (self._direct or self.opened.stage_bytes):
            jobs = [job for job in jobs if self._chunk(job).file]
            batches = list(self._batches(afar, self.opened.stage_bytes or wire.STAGE_BYTES))
            askers = _ASKERS if self.opened.stage_bytes else _THREADS
            pipeline.run(batches, self._take_staged, self._threads(True), new_scratch, self._stage, askers)
        is_local = all(self._chunk(job).file for job in jobs)
        pipeline.run(list(self._batches(jobs, wire.STAGE_BYTES)), self._take, self._threads(is_local), new_scratch)

    def _threads(self, from_files: bool) -> int:
        # Files keep a core busy, while streams mostly wait.
        return min(_THREADS, len(os.sched_getaffinity(0))) if from_files and self._direct else _THREADS

    def _take(self, batch: list[Job], _: None, scratch: memoryview) -> None:
        self._stream(deque(job for job in batch if not self._read_in_place(job, scratch)), scratch)

    def _accept(self, job: Job, data: memoryview, digest: bytes, source: int) -> bool:
        if digest != self._chunk(job).digest:
            return False
        self.sources.add(source)
        self._taken += 1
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

    def _stage(self, jobs: list[Job] | None, asker: int) -> pb.StageReply | None:
        """Have the sidecar put these chunks in its buffer. That gives back the room of this asker's last ones."""
        read = pb.ReadRequest(rank=jobs[0].rank if jobs else 0, chunks=[j.position for j in jobs or ()], **self._names)
        request = pb.StageRequest(read=read, reader=f"{self._token}-{asker}", anywhere=True)
        if jobs is None:
            if self.opened.stage_bytes and self._pin.is_active():
                self._sidecar.notify(lambda stub, options: stub.Stage(request, **options))
            return None
        while True:
            taken = self._taken
            try:
                return self._sidecar.call(lambda stub, options: stub.Stage(request, **options))
            except Timeout:
                # The calls wait for each other. If none has got anywhere, a stream shows whether the store is dead.
                if self._taken == taken:
                    return None

    def _take_staged(self, jobs: list[Job], reply: pb.StageReply | None, scratch: memoryview) -> None:
        folder = self._sidecar.buffer_dir if self._direct else None
        if folder and reply and (reply.file or reply.chunks):
            offsets = itertools.accumulate((self._chunk(job).size for job in jobs), initial=0)
            places = [(chunk.file, chunk.offset) for chunk in reply.chunks] or [(reply.file, at) for at in offsets]
            jobs = [
                job
                for job, (file, offset) in zip(jobs, places, strict=False)
                if not self._read_file(job, folder / file, offset, reply.source, scratch)
            ]
        self._stream(deque(jobs), scratch)

    def _read_file(self, job: Job, path: Path, offset: int, source: int, scratch: memoryview) -> bool:
        chunk = self._chunk(job)
        target = scratch[: chunk.size] if job.into is None else job.into
        try:
            digest = _read_and_sum(path, offset, target)
        except OSError:
            return False
        return self._accept(job, target, digest, source)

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
                    source = _receive_into(call, target)
                    if not self._accept(job, target, xxhash.xxh3_128_digest(target), source):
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


def _read_and_sum(path: Path, offset: int, target: memoryview) -> bytes:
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
