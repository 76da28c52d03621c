"""Sends a shard a chunk at a time: to its slot in the spill folder, or through a window to the store.

Neither is mapped. So a disk that fails is an error and no SIGBUS, and a window adds nothing to the trainer's size.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Protocol

import xxhash

from ckptd_common import chunks
from ckptd_proto import wire
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import BufferFull
from .._rpc.connection import Sidecar
from .reservation import Reservation

# So much goes in one call. For the sidecar's Write it is copied first, as the call may have to be repeated.
_CALL_BYTES = 32 << 20


class Source(Protocol):
    """A shard whose bytes can be read again."""

    def contents(self, chunk_bytes: int) -> pb.Contents: ...

    def read(self, start: int, most: int) -> memoryview: ...


class ChunkSender:
    """For one reservation. It writes to the slot's file if this process has that open, and else to the sidecar."""

    def __init__(self, sidecar: Sidecar, writer: pb.Writer, reservation: Reservation, source: Source) -> None:
        self._sidecar, self._writer, self._reservation, self._source = sidecar, writer, reservation, source
        self._contents = source.contents(reservation.chunk_bytes)
        self._sizes = [chunk.size for chunk in self._contents.chunks]
        self._starts = chunks.offsets(self._sizes)

    def send(self) -> None:
        """Raises `SlotGone` if the shard must begin again in another slot."""
        reservation = self._reservation
        if reservation.tier == pb.TIER_THROUGH:
            self._write_through()
        elif reservation.area or reservation.fd is not None:
            self._write(0, reservation.request.size, 0)
        else:
            for group in chunks.groups(self._sizes, _CALL_BYTES):
                positions = range(len(self._sizes))[group]
                reservation.digests += self._stream((position, self._starts[position]) for position in positions)

    def _write_through(self) -> None:
        reservation = self._reservation
        request = pb.AdvanceRequest(
            writer=self._writer,
            checkpoint=reservation.request.checkpoint,
            slot=reservation.slot,
            contents=self._contents,
        )
        while offsets := self._sidecar.call(lambda stub, options: stub.Advance(request, **options)).offsets:
            request.ClearField("contents")
            if reservation.fd is None:
                request.digests[:] = self._stream(enumerate(offsets, request.filled))
            else:
                for position, offset in enumerate(offsets, request.filled):
                    self._write(self._starts[position], self._sizes[position], offset)
            request.filled += len(offsets)

    def _parts(self, start: int, size: int, most: int) -> Iterator[tuple[int, memoryview]]:
        """Bytes of the shard, in parts of at most `most`. Each comes with how many were before it."""
        done = 0
        while done < size:
            yield done, (data := self._source.read(start + done, min(most, size - done)))
            done += len(data)

    def _write(self, start: int, size: int, offset: int) -> None:
        """Put bytes of the shard at an offset of the slot. After a failure of the disk, that may be one in memory."""
        area, fd = self._reservation.area, self._reservation.fd
        for done, data in self._parts(start, size, _CALL_BYTES):
            if area:
                area.bytes.data[offset + done :][: len(data)] = data
            elif fd is not None:
                _write_all(fd, data, offset + done)

    def _stream(self, places: Iterable[tuple[int, int]]) -> list[bytes]:
        """Have the sidecar put each chunk, given by its position, at an offset of the slot. Returns their digests."""
        first = pb.WriteRequest(writer=self._writer, slot=self._reservation.slot, offset=0)
        messages, digests = [first.SerializeToString()], []
        for position, offset in places:
            digest = xxhash.xxh3_128()
            for done, data in self._parts(self._starts[position], self._sizes[position], wire.MESSAGE_BYTES):
                digest.update(data)
                place = pb.WriteRequest(offset=offset + done).SerializeToString()
                messages.append(wire.frame(pb.WriteRequest.DATA_FIELD_NUMBER, data, place))
            digests.append(digest.digest())
        self._sidecar.call(lambda stub, options: self._sidecar.write(iter(messages), **options))
        return digests


def _write_all(fd: int, data: memoryview, offset: int) -> None:
    try:
        while data:
            written = os.pwrite(fd, data, offset)
            data, offset = data[written:], offset + written
    except OSError as error:
        raise BufferFull(f"its slot can't be written: {error.strerror}.") from None
