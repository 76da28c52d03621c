"""A run as its sidecar has it: resolving refs, opening checkpoints, and changing the history."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ckptd_common import names, schemes
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import Corrupt, NotFound, from_wire
from .._log import Once
from .._models import Checkpoint, from_message
from .._rpc.added import Added
from .._rpc.connection import Sidecar
from .._settings import Settings
from .._transports import shares_memory
from .._transports.fetch import Fetcher
from .reader import Reader

Ref = str | int | Checkpoint


def ref_text(ref: Any) -> str:
    if isinstance(ref, Checkpoint):
        return ref.id
    if isinstance(ref, str):
        return names.ref_name(ref)
    if not isinstance(ref, bool):
        with contextlib.suppress(TypeError):
            return names.ref_name(str(operator.index(ref)))
    raise TypeError(f"a ref is 'latest', 'best', a step, a tag, an id or a Checkpoint, not a {type(ref).__name__}.")


def is_chosen(ref: str, reply: pb.ResolveReply) -> bool:
    """Say whether `ref` has been resolved to anything but the plain latest."""
    return ref != "latest" or bool(reply.passed_over)


def described(found: pb.Checkpoint) -> Checkpoint:
    """Raises if its commit can't be read."""
    if found.HasField("error") and not found.world_size:
        raise from_wire(found.error.kind, found.error.message)
    return from_message(found)


class RunClient:
    """Makes the calls about one run. Thread-safe."""

    def __init__(self, sidecar: Sidecar, settings: Settings) -> None:
        self.sidecar, self.name, self.allow_pickle = sidecar, settings.run, settings.allow_pickle
        # An adapter reads a checkpoint in several parts, and each would bring the same news.
        self.once = Once()
        self.settings = settings

    def other(self, run: str | None) -> "RunClient":
        """Return the client of another run in the same store, or this one if `run` names no other."""
        if run is None or run == self.name:
            return self
        client = RunClient(self.sidecar, dataclasses.replace(self.settings, run=run, policy=pb.Writer()))
        client.once = self.once
        return client

    @property
    def place(self) -> str:
        """Where its checkpoints go, for the log."""
        store = self.sidecar.hello.store
        return store if schemes.of(store) else f"the folder {store}"

    def resolve(
        self,
        ref: str,
        damaged: Iterable[str] | None = None,
        *,
        peers: Sequence[pb.Contact] | None = None,
        job: str | None = None,
        only_looks: bool = False,
    ) -> pb.ResolveReply:
        """A reader passes the checkpoints that it has found `damaged`, and a restore the job's other sidecars.

        One that may resume from the checkpoint passes its `job`'s id, which is empty at first.
        One that `only_looks` is not refused a suspect checkpoint.
        """
        request = pb.ResolveRequest(
            run=self.name,
            ref=ref,
            skip=damaged,
            to_read=damaged is not None,
            fresh=peers is not None,
            best=self.settings.best,
            peers=peers,
            skip_unhealthy=self.settings.skip_unhealthy and damaged is not None,
            to_resume=job is not None,
            job=job or "",
            only_looks=only_looks,
        )
        return self.sidecar.call(lambda stub, options: stub.Resolve(request, **options))

    def require(self, ref: str, *, to_read: bool = False, job: str | None = None) -> pb.ResolveReply:
        """As `resolve`, but the reply is sure to have a checkpoint."""
        reply = self.resolve(ref, () if to_read else None, job=job)
        if reply.HasField("lost"):
            raise Corrupt(f"{reply.lost.error.message} Name an earlier checkpoint.")
        if not reply.HasField("checkpoint"):
            raise self.nothing_saved()
        return reply

    def checkpoints(self) -> list[Checkpoint]:
        pages = self.sidecar.call(lambda stub, options: list(stub.List(pb.ListRequest(run=self.name), **options)))
        return [from_message(message) for page in pages for message in page.checkpoints]

    def begin(self, peers: Sequence[pb.Contact] | None = None) -> pb.BeginReply:
        """Ask for the id of a next attempt. A restore passes the job's other sidecars."""
        request = pb.BeginRequest(run=self.name, fresh=peers is not None, peers=peers)
        return self.sidecar.call(lambda stub, options: stub.Begin(request, **options))

    def open(
        self, id: str, on_progress: Callable[[], None] = lambda: None, **company: Any
    ) -> contextlib.closing[Reader]:
        """`company` has the other fields of `Reading`."""
        direct = shares_memory(self.sidecar, self.settings.transport)
        reading = pb.Reading(run=self.name, checkpoint=id, **company)
        return contextlib.closing(Reader(Fetcher(self.sidecar, reading, direct, on_progress)))

    def tag(self, name: str, id: str) -> Checkpoint:
        request = pb.TagRequest(run=self.name, name=name, ref=id)
        return from_message(self.sidecar.call(lambda stub, options: stub.Tag(request, **options)))

    def untag(self, name: str) -> Checkpoint:
        request = pb.TagRequest(run=self.name, name=name)
        return from_message(self.sidecar.call(lambda stub, options: stub.Untag(request, **options)))

    def record(self, id: str, metrics: dict[str, float]) -> Checkpoint:
        request = pb.RecordRequest(run=self.name, ref=id, metrics=metrics)
        return from_message(self.sidecar.call(lambda stub, options: stub.Record(request, **options)))

    def added(self, id: str) -> Added:
        return Added(self.sidecar, self.name, id)

    def mark(self, id: str, health: str, reason: str) -> Checkpoint:
        request = pb.MarkRequest(run=self.name, ref=id, health=health, reason=reason)
        return from_message(self.sidecar.call(lambda stub, options: stub.Mark(request, **options)))

    def rollback(self, id: str) -> Checkpoint:
        request = pb.CheckpointRequest(run=self.name, checkpoint=id)
        return from_message(self.sidecar.call(lambda stub, options: stub.Rollback(request, **options)))

    def delete(self, id: str) -> None:
        request = pb.CheckpointRequest(run=self.name, checkpoint=id)
        self.sidecar.call(lambda stub, options: stub.Delete(request, **options))

    def nothing_saved(self) -> NotFound:
        return NotFound(
            f"run {self.name!r} has no checkpoints in {self.sidecar.hello.store}. `ckptd ls` lists the runs."
        )
