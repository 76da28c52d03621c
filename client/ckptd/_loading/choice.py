"""What a ref was resolved to."""

from dataclasses import dataclass

from ckptd_proto.v1 import sidecar_pb2 as pb

from .._models import Checkpoint, from_message


@dataclass(frozen=True)
class Choice:
    # `None` in a new run.
    checkpoint: Checkpoint | None
    # The id for an attempt that goes on from here.
    attempt: str
    # The sidecar that resolved it, which knows on which nodes its shards are.
    guide: pb.Contact | None = None
    # ResolveReply in sidecar.proto says what these mean.
    baseline: pb.Baseline | None = None
    warnings: tuple[str, ...] = ()
    passed_over: str = ""
    leaves_loop: bool = False

    @classmethod
    def of(cls, reply: pb.ResolveReply, guide: pb.Contact | None = None) -> "Choice":
        return cls(
            from_message(reply.checkpoint) if reply.HasField("checkpoint") else None,
            reply.attempt,
            guide,
            reply.baseline if reply.HasField("baseline") else None,
            tuple(reply.warnings),
            reply.passed_over,
            reply.leaves_loop,
        )

    def is_deliberate(self, ref: str) -> bool:
        """Whether it is anything but the plain latest, given the `ref` that was asked for."""
        return ref != "latest" or bool(self.passed_over)
