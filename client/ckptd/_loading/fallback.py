"""Passing over damaged checkpoints, and following a ref that retention keeps overtaking."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptd_common import names
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import Corrupt, Deleted
from .._log import log
from .run_client import RunClient

T = TypeVar("T")

# A ref such as `latest` moves on while retention follows it, but not for ever faster than a reader can hold it.
_MOVES = 20


class Fallback:
    """The damaged checkpoints that a read of `latest` has passed over."""

    def __init__(self, run: RunClient, ref: str, *, allowed: bool = True, only_looks: bool = False) -> None:
        self._run = run
        self._ref = ref
        self._allowed = allowed and ref == "latest"
        self._only_looks = only_looks
        self._moves = 0
        self.damaged: dict[str, str] = {}

    def note(self, id: str, error: Corrupt | Deleted) -> None:
        """Note that a checkpoint could not be read. Raises unless another may be tried."""
        if isinstance(error, Deleted):
            self._moves += 1
            if self._moves > _MOVES:
                raise error
            return
        self.damaged[id] = f"step {names.step_of(id)} of run {self._run.name!r} is damaged: {error}"
        if not self._allowed:
            raise Corrupt(self.damaged[id]) from None
        log.error("%s Falling back to the checkpoint before it.", self.damaged[id])

    def resolve(self, peers: Sequence[pb.Contact] | None = None, job: str | None = None) -> pb.ResolveReply:
        """The next checkpoint to try, or none for a new run."""
        reply = self._run.resolve(self._ref, self.damaged, peers=peers, job=job, only_looks=self._only_looks)
        if reply.HasField("lost"):
            self.note(reply.lost.id, Corrupt(reply.lost.error.message))
        if self.damaged and not reply.HasField("checkpoint"):
            raise Corrupt(
                f"{next(iter(self.damaged.values()))} There is no sound checkpoint before it, and nothing was "
                f"deleted. {names.HOW_TO_START_OVER}"
            )
        return reply

    def first_to_work(self, work: Callable[[str], T]) -> tuple[pb.ResolveReply, T]:
        """For a process that reads alone. `work` is given a checkpoint's id."""
        while True:
            if not (reply := self.resolve()).HasField("checkpoint"):
                raise self._run.nothing_saved()
            self._run.once.say(*reply.warnings)
            try:
                return reply, work(reply.checkpoint.id)
            except (Corrupt, Deleted) as error:
                self.note(reply.checkpoint.id, error)
