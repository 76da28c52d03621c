"""The trainer copies into memory of its own, which is then sent over gRPC."""

import threading
from collections.abc import Iterator

import xxhash

from ckptd_proto import wire
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import Timeout
from .._rpc.connection import Sidecar
from .area import Area
from .base import Reservation, Transport


class Stream(Transport):
    def __init__(self, sidecar: Sidecar, writer: pb.Writer) -> None:
        super().__init__(sidecar, writer)
        self._area: Area | None = None
        self._in_use = threading.Lock()

    def _fit(self, size: int) -> Area:
        if self._area is None or not size <= len(self._area.bytes) <= 4 * size + (1 << 20):
            # Dropped first, so that the two never add up.
            self._area = None
            self._area = Area(size + size // 128 + (1 << 16))
        return self._area

    def _await_last_shard(self) -> None:
        if not self._in_use.acquire(timeout=self._sidecar.timeout):
            raise Timeout(
                f"the last save is still on its way to {self._sidecar.address} after {self._sidecar.timeout:g} s."
            )

    def warm(self, size: int, growth: int) -> list[Area]:
        self._await_last_shard()
        try:
            slots = self._prepare(size, growth).slots
            return [self._fit(min(size + growth, max((slot.capacity for slot in slots), default=size)))]
        finally:
            self._in_use.release()

    def reserve(self, checkpoint: str, size: int, label_bytes: int) -> Reservation:
        self._await_last_shard()
        try:
            slot = self._ask_for_slot(checkpoint, size, label_bytes).slot
            return Reservation(checkpoint, size, label_bytes, slot.id, self._fit(size))
        except BaseException:
            self._in_use.release()
            raise

    def release(self, reservation: Reservation) -> None:
        self._in_use.release()

    def close(self) -> None:
        self._area = None

    def _fill(self, reservation: Reservation, seal: pb.SealRequest) -> None:
        data = reservation.area.bytes.data[: reservation.size]

        sizes = [chunk.size for chunk in seal.chunks]

        def requests() -> Iterator[bytes]:
            yield pb.WriteRequest(writer=self._writer, slot=reservation.slot, chunk_sizes=sizes).SerializeToString()
            offset = 0
            for chunk in seal.chunks:
                view, offset = data[offset : offset + chunk.size], offset + chunk.size
                # Here, as it leaves the chunk in the CPU's cache, and the sidecar is busy with the last one.
                chunk.digest = xxhash.xxh3_128_digest(view)
                for start in range(0, len(view), wire.MESSAGE_BYTES):
                    yield wire.frame(pb.WriteRequest.DATA_FIELD_NUMBER, view[start : start + wire.MESSAGE_BYTES])

        self._sidecar.call(lambda stub, options: self._sidecar.write(requests(), **options))

    def _renew(self, reservation: Reservation) -> None:
        reservation.slot = self._ask_for_slot(reservation.checkpoint, reservation.size, reservation.label_bytes).slot.id
