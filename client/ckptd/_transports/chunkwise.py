"""Sends a shard a chunk at a time: to its slot in the spill folder, or through a window to the store.

Neither is mapped. So a disk that fails is an error and no SIGBUS, and a window adds nothing to the trainer's size.
"""

import os
from collections.abc import Iterable
from typing import Protocol

import xxhash

from ckptd_common import chunks
from ckptd_proto import wire
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import BufferFull
from .._rpc.connection import Sidecar
from .reservation import Reservation

# So much goes in one call of Write. It is copied first, as the call may have to be repeated.
_CALL_BYTES = 32 << 20


class Source(Protocol):
    """A shard whose chunks can be read in any order, and again."""

    def contents(self, chunk_bytes: int) -> pb.Contents: ...

    def read(self, start: int, size: int) -> memoryview: ...


class ChunkSender:
    """For one reservation. It writes to the slot's file if this process has that open, and else to the sidecar."""

    def __init__(self, sidecar: Sidecar, writer: pb.Writer, reservation: Reservation, source: Source) -> None:
        self._sidecar, self._writer, self._reservation, self._source = sidecar, writer, reservation, source
        self._contents = source.contents(reservation.chunk_bytes)
        self._sizes = [chunk.size for chunk in self._contents.chunks]
        self._starts = chunks.offsets(self._sizes)

    def send(self) -> None:
        """Raises `SlotGone` if the shard must begin again in another slot."""
        if self._reservation.tier == pb.TIER_THROUGH:
            return self._write_through()
        for group in chunks.groups(self._sizes, _CALL_BYTES):
            positions = range(len(self._sizes))[group]
            self._reservation.digests += self._put((position, self._starts[position]) for position in positions)
        return None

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
            request.digests[:] = self._put(enumerate(offsets, request.filled))
            request.filled += len(offsets)

    def _put(self, places: Iterable[tuple[int, int]]) -> list[bytes]:
        """Put each chunk, given by its position, at an offset of the slot. Returns the digests of streamed ones."""
        reservation, digests = self._reservation, []
        messages = [pb.WriteRequest(writer=self._writer, slot=reservation.slot, offset=0).SerializeToString()]
        for position, offset in places:
            data = self._source.read(self._starts[position], self._sizes[position])
            if reservation.area:
                reservation.area.bytes.data[offset : offset + len(data)] = data
            elif reservation.fd is not None:
                _write(reservation.fd, data, offset)
            else:
                digests.append(xxhash.xxh3_128_digest(data))
                for at in range(0, len(data), wire.MESSAGE_BYTES):
                    place = pb.WriteRequest(offset=offset + at).SerializeToString()
                    messages.append(
                        wire.frame(pb.WriteRequest.DATA_FIELD_NUMBER, data[at : at + wire.MESSAGE_BYTES], place)
                    )
        if digests:
            self._sidecar.call(lambda stub, options: self._sidecar.write(iter(messages), **options))
        return digests


def _write(fd: int, data: memoryview, offset: int) -> None:
    try:
        while data:
            written = os.pwrite(fd, data, offset)
            data, offset = data[written:], offset + written
    except OSError as error:
        raise BufferFull(f"its slot can't be written: {error.strerror}.") from None
