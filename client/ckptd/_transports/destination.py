"""Where one shard's bytes go."""

import threading

from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import BufferFull, SlotGone
from .area import Area
from .base import SLOT_TRIES, Transport
from .chunkwise import Source
from .reservation import Reservation


class Destination:
    """Its slot is reserved on first use, so that a background copy can wait for room in the trainer's place."""

    def __init__(self, transport: Transport, checkpoint: str, size: int, label_bytes: int) -> None:
        self._transport = transport
        self._request = pb.ReserveRequest(checkpoint=checkpoint, size=size, label_bytes=label_bytes)
        self._reservation: Reservation | None = None
        self.has_had_slot = False
        # Set once the sidecar can finish the shard alone, or it is over in any case.
        self._has_seal = threading.Event()

    def reserve(self) -> Reservation:
        """The first call waits for room in the buffer."""
        self._reservation = self._reservation or self._transport.reserve(self._request)
        self.has_had_slot = True
        return self._reservation

    def area(self) -> Area | None:
        """The memory to copy the shard into. Without any, it goes by `send`."""
        return self.reserve().area

    def send(self, source: Source) -> None:
        """Send the shard a chunk at a time. The tensors are still there, so after a setback it begins again."""
        for _ in range(SLOT_TRIES):
            reservation = self.reserve()
            try:
                return self._transport.send(reservation, source)
            except SlotGone:
                pass
            except BufferFull as error:
                if reservation.tier != pb.TIER_SPILL:
                    raise
                self._request.spill_error = str(error)
            self._give_back()
        raise self._transport.slots_keep_vanishing()

    def spoil(self) -> None:
        if self._reservation and self._reservation.area:
            self._reservation.area.spoil()

    def deliver(self, seal: pb.SealRequest) -> pb.SealReply:
        while (reply := self._transport.deliver(self.reserve(), seal)).is_unfinished:
            self._has_seal.set()
        return reply

    def await_seal(self, timeout: float) -> None:
        """For a shard that is written through: a long upload must not be lost to a crash just after `save`."""
        if (reservation := self._reservation) and reservation.tier == pb.TIER_THROUGH:
            self._has_seal.wait(min(timeout, threading.TIMEOUT_MAX / 2))

    def release(self) -> None:
        self._has_seal.set()
        self._give_back()

    def _give_back(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation:
            self._transport.release(reservation)
