"""Where one shard's bytes go."""

from ckptd_proto.v1 import sidecar_pb2 as pb

from .area import Area
from .base import Reservation, Transport


class Destination:
    """Its slot is reserved on first use, so that a background copy can wait for room in the trainer's place."""

    def __init__(self, transport: Transport, checkpoint: str, size: int, label_bytes: int) -> None:
        self._transport = transport
        self._request = pb.ReserveRequest(checkpoint=checkpoint, size=size, label_bytes=label_bytes)
        self._reservation: Reservation | None = None

    @property
    def is_reserved(self) -> bool:
        return self._reservation is not None

    def reserve(self) -> Reservation:
        """The first call waits for room in the buffer."""
        self._reservation = self._reservation or self._transport.reserve(self._request)
        return self._reservation

    def area(self) -> Area:
        return self.reserve().area

    def spoil(self) -> None:
        if self._reservation:
            self._reservation.area.spoil()

    def deliver(self, seal: pb.SealRequest) -> pb.SealReply:
        return self._transport.deliver(self.reserve(), seal)

    def release(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation:
            self._transport.release(reservation)
