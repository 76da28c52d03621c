"""The trainer copies into memory of its own, which is then sent over gRPC."""

import contextlib
import threading
from collections.abc import Iterator

import xxhash

from ckptd_proto import wire
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import Corrupt, Timeout
from .._rpc.connection import Sidecar
from .area import Area
from .base import Transport
from .reservation import Reservation

_SENDS = 3


class Stream(Transport):
    def __init__(self, sidecar: Sidecar, writer: pb.Writer) -> None:
        super().__init__(sidecar, writer)
        self._area: Area | None = None
        # Stands for the save that has the area.
        self._user: object = None
        self._freed = threading.Condition()

    def _fit(self, size: int) -> Area:
        if self._area is None or self._area.is_spoilt or not size <= len(self._area.bytes) <= 4 * size + (1 << 20):
            # Dropped first, so that the two never add up.
            self._area = None
            self._area = Area(size + size // 128 + (1 << 16))
        return self._area

    @contextlib.contextmanager
    def _taking_area(self) -> Iterator[None]:
        """Wait for the last shard to be sent. If anything fails or is interrupted, the area is free again."""
        user = object()
        try:
            with self._freed:
                if not self._freed.wait_for(lambda: self._user is None, self._sidecar.timeout):
                    raise Timeout(
                        f"the last save is still on its way to {self._sidecar.address} after "
                        f"{self._sidecar.timeout:g} s."
                    )
                self._user = user
            yield
        except BaseException:
            if self._user is user:
                self._free()
            raise

    def _free(self) -> None:
        with self._freed:
            self._user = None
            self._freed.notify_all()

    def warm(self, size: int, growth: int) -> list[Area]:
        with self._taking_area():
            reply = self._prepare(size, growth)
            capacity = max((slot.capacity for slot in reply.slots), default=size)
            areas = [] if reply.is_too_large else [self._fit(min(size + growth, capacity))]
        self._free()
        return areas

    def reserve(self, request: pb.ReserveRequest) -> Reservation:
        with self._taking_area():
            reservation = Reservation.of(request, self._ask_for_slot(request))
            if reservation.tier == pb.TIER_MEMORY:
                reservation.area = self._fit(request.size)
            elif self._area and len(self._area.bytes) < request.size:
                # The state has outgrown it, and needs no copy now.
                self._area = None
            return reservation

    def release(self, reservation: Reservation) -> None:
        self._free()

    def close(self) -> None:
        self._area = None

    def deliver(self, reservation: Reservation, seal: pb.SealRequest) -> pb.SealReply:
        """While the bytes are still here, a stream that was garbled on its way is sent again."""
        for _ in range(_SENDS - 1 if reservation.area else 0):
            with contextlib.suppress(Corrupt, ValueError):
                return super().deliver(reservation, seal)
        return super().deliver(reservation, seal)

    def _fill(self, reservation: Reservation, area: Area, seal: pb.SealRequest) -> None:
        data = area.bytes.data[: reservation.request.size]
        sizes = [chunk.size for chunk in seal.chunks]

        def requests() -> Iterator[bytes]:
            first = pb.WriteRequest(
                writer=self._writer, slot=reservation.slot, chunk_sizes=sizes, floats=seal.checks.floats
            )
            yield first.SerializeToString()
            offset = 0
            for chunk in seal.chunks:
                view, offset = data[offset : offset + chunk.size], offset + chunk.size
                # Here, as it leaves the chunk in the CPU's cache, and the sidecar is busy with the last one.
                chunk.digest = xxhash.xxh3_128_digest(view)
                for start in range(0, len(view), wire.MESSAGE_BYTES):
                    yield wire.frame(pb.WriteRequest.DATA_FIELD_NUMBER, view[start : start + wire.MESSAGE_BYTES])

        self._sidecar.call(lambda stub, options: self._sidecar.write(requests(), **options))

    def _renew(self, reservation: Reservation, area: Area) -> None:
        reservation.slot = self._ask_for_slot(reservation.request).slot.id
