"""Hands this rank's shards to the sidecar, in the order of saving."""

from ckptd_common import names
from ckptd_common.hiding import scrub
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .._exceptions import CkptdError
from .._rpc.connection import Options, Sidecar
from .._threads import QueueThread
from .pending import PendingSave
from .tracker import Tracker


class Sender(QueueThread):
    """The thread that makes one attempt's calls to the sidecar after `save` has returned."""

    def __init__(self, sidecar: Sidecar, writer: pb.Writer, tracker: Tracker) -> None:
        super().__init__("sender")
        self._sidecar = sidecar
        self._writer = writer
        self._tracker = tracker

    def send(self, pending: PendingSave) -> None:
        self.start(lambda: self._deliver(pending))

    def abandon(self, id: str, error: BaseException) -> None:
        """Free the save's slot, and spare the other ranks their wait."""
        message = str(error) or type(error).__name__
        self.start(lambda: self._abandon(id, message))

    def persist(self, id: str) -> None:
        """At once, as a later save may be about to supersede it. If the sidecar is slow to answer, again in turn."""

        def ask(stub: SidecarStub, options: Options) -> None:
            stub.Persist(pb.SaveRequest(writer=self._writer, checkpoint=id), **options)

        if not self._sidecar.notify(ask):
            self.start(lambda: self._sidecar.notify(ask, self._sidecar.timeout))

    def release_alias(self, alias: str, id: str) -> None:
        """If the call fails, the attempt repeats it when it reconnects."""
        request = pb.ReleaseRequest(writer=self._writer, aliases={alias: id})
        self.start(lambda: self._sidecar.notify(lambda stub, options: stub.Release(request, **options)))

    def _deliver(self, pending: PendingSave) -> None:
        try:
            pending.deliver()
        except Exception as error:
            kind = type(error) if isinstance(error, CkptdError) else CkptdError
            self._tracker.fail(pending.progress, kind(f"step {names.step_of(pending.id)} was not saved: {error}"))
            self._abandon(pending.id, str(error))
        finally:
            pending.release()

    def _abandon(self, id: str, message: str) -> None:
        error = scrub(message).encode(errors="replace").decode()
        request = pb.SaveRequest(writer=self._writer, checkpoint=id, error=error)
        self._sidecar.notify(lambda stub, options: stub.Abandon(request, **options))
