"""What the two transports have in common."""

import abc
import time
from typing import NamedTuple

from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .._exceptions import SlotGone, Unavailable
from .._rpc.connection import Options, Sidecar
from .area import Area
from .chunkwise import ChunkSender, Source
from .reservation import Reservation

# Each loss of a slot takes a restart of the sidecar or of its buffer, so several in a row mean worse.
SLOT_TRIES = 8
_ANSWER_SECONDS = 120.0


class Filler(NamedTuple):
    """What fills the areas."""

    # Whether it is a device for which they are pinned.
    pins: bool = False
    numa_node: int | None = None


class Transport(abc.ABC):
    def __init__(self, sidecar: Sidecar, writer: pb.Writer) -> None:
        self._sidecar = sidecar
        self._writer = writer
        self.filler = Filler()

    @abc.abstractmethod
    def warm(self, size: int, growth: int) -> list[Area]:
        """Allocate and touch all the memory that the first saves will need."""

    @abc.abstractmethod
    def reserve(self, request: pb.ReserveRequest) -> Reservation:
        """Wait for room for a shard. `release` must follow."""

    @abc.abstractmethod
    def release(self, reservation: Reservation) -> None: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of the memory."""

    @abc.abstractmethod
    def _fill(self, reservation: Reservation, area: Area, seal: pb.SealRequest) -> None:
        """Get the area's bytes into the slot."""

    @abc.abstractmethod
    def _renew(self, reservation: Reservation, area: Area) -> None:
        """Move the reservation to a new slot in memory."""

    def send(self, reservation: Reservation, source: Source) -> None:
        ChunkSender(self._sidecar, self._writer, reservation, source).send()

    def deliver(self, reservation: Reservation, seal: pb.SealRequest) -> pb.SealReply:
        """Return once the sidecar has sealed the shard or `is_unfinished`, even if it has been restarted meanwhile."""
        for _ in range(SLOT_TRIES):
            if (area := reservation.area) is None:
                return self._seal_sent(reservation, seal)
            try:
                self._fill(reservation, area, seal)
                return self._seal(reservation, seal)
            except SlotGone:
                reservation.request.memory_only = True
                self._renew(reservation, area)
        raise self.slots_keep_vanishing()

    def _seal(self, reservation: Reservation, seal: pb.SealRequest) -> pb.SealReply:
        seal.slot, seal.tier = reservation.slot, reservation.tier
        return self._sidecar.call(lambda stub, options: stub.Seal(seal, **options))

    def _seal_sent(self, reservation: Reservation, seal: pb.SealRequest) -> pb.SealReply:
        """For a shard that went a chunk at a time, of which this process has no copy."""
        if reservation.tier == pb.TIER_THROUGH:
            seal.ClearField("chunks")
        for chunk, digest in zip(seal.chunks, reservation.digests, strict=False):
            chunk.digest = digest
        try:
            return self._seal(reservation, seal)
        except SlotGone:
            raise Unavailable("its slot in the spill folder was removed before it was sealed.") from None

    def slots_keep_vanishing(self) -> Unavailable:
        return Unavailable(f"the slots of the sidecar at {self._sidecar.address} keep vanishing. See its log.")

    def _prepare(self, size: int, growth: int) -> pb.PrepareReply:
        request = pb.PrepareRequest(writer=self._writer, size=size, growth=growth, numa_node=self.filler.numa_node)
        return self._sidecar.call(lambda stub, options: stub.Prepare(request, **options), slack=_ANSWER_SECONDS)

    def _ask_for_slot(self, request: pb.ReserveRequest) -> pb.ReserveReply:
        deadline = time.monotonic() + self._sidecar.timeout
        request.MergeFrom(pb.ReserveRequest(writer=self._writer, numa_node=self.filler.numa_node))

        def ask(stub: SidecarStub, options: Options) -> pb.ReserveReply:
            request.wait_seconds = deadline - time.monotonic()
            return stub.Reserve(request, **options)

        # The sidecar keeps the deadline, as it knows who is holding things up. Allocating takes time too.
        reply = self._sidecar.call(ask, slack=min(_ANSWER_SECONDS, 2 + request.size / 1e8))
        self._sidecar.once.say(reply.notice)
        return reply
