"""A slot that the sidecar has handed out."""

from dataclasses import dataclass, field

from ckptd_proto.v1 import sidecar_pb2 as pb

from .area import Area


@dataclass
class Reservation:
    request: pb.ReserveRequest
    slot: str
    tier: "pb.Tier.ValueType"
    chunk_bytes: int
    # The memory to copy the shard into. Only a slot in memory has it.
    area: Area | None = None
    # The slot's file, locked, if this process writes to that itself.
    fd: int | None = None
    # Of the chunks that were streamed to a slot in the spill folder.
    digests: list[bytes] = field(default_factory=list)

    @classmethod
    def of(cls, request: pb.ReserveRequest, reply: pb.ReserveReply) -> "Reservation":
        return cls(request, reply.slot.id, reply.slot.tier, reply.chunk_bytes)
