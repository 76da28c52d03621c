"""This rank's part in one attempt."""

import math
import time

from ckptd_common import text
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .. import _threads
from .._exceptions import CkptdError, Timeout, Unavailable
from .._log import log
from .._models import Checkpoint
from .._ranks.discovery import PeerDiscovery
from .._rpc.connection import Options, Sidecar, check_not_forked
from .._rpc.held import ENDLESS, HeldCall
from .._settings import patience
from .._transports import open_transport
from .sender import Sender
from .tracker import Progress, Stage, Tracker

_ABSENT_AFTER = 15.0
_AWAIT_RETURN = 10.0
_SAY_WHY_AFTER = 30.0


class Attempt:
    """Owns the parts that serve one attempt's saves, and waits for those saves. Any thread may wait.

    The sender takes shards to the sidecar, and a Watch call brings its news back. Both tell the tracker.
    `released` has the aliases that a framework has removed, which a restarted sidecar must be told again.
    """

    def __init__(
        self, sidecar: Sidecar, writer: pb.Writer, transport: str, discovery: PeerDiscovery, released: dict[str, str]
    ) -> None:
        self.writer = writer
        self.group = discovery.group
        self.discovery = discovery
        self.transport = open_transport(sidecar, writer, transport)
        self.tracker = tracker = Tracker(writer.rank, writer.world_size)
        self.sender = Sender(sidecar, writer, tracker)
        self._sidecar = sidecar
        sidecar.has_attempt = True
        self._released = released
        # The removals that retention has dealt with. A job that has finished must not need the sidecar to exit.
        self._acted_on: dict[str, str] = {}
        discovery.serve(writer, tracker.wake)
        self._watching = HeldCall(sidecar, "watching the saves", self._watch, tracker.hear, tracker.note_silence)
        self._await_first_news()

    def _await_first_news(self) -> None:
        """Until the sidecar has seen this rank it might exit as idle, or give its share away."""
        tracker, sidecar = self.tracker, self._sidecar

        def refusal() -> Exception | None:
            # The held call reports a silence within seconds, but a slow or restarting sidecar has the whole timeout.
            return None if isinstance(cause := tracker.silence, Timeout | Unavailable) else cause

        tracker.wait_for(lambda: tracker.has_heard or refusal(), sidecar.timeout)
        if not tracker.has_heard:
            kind = Unavailable if isinstance(tracker.silence, Unavailable) else Timeout
            self.close()
            raise refusal() or kind(f"the sidecar at {sidecar.address} did not answer in {sidecar.timeout:g} s.")

    def _watch(self, stub: SidecarStub, options: Options) -> object:
        # The sidecar may have been restarted, and have lost what it kept in memory.
        self.discovery.remind(stub, options)
        if recent := self._released.copy():
            stub.Release(pb.ReleaseRequest(writer=self.writer, aliases=recent), **options)
        return stub.Watch(self.tracker.watch_request(self.writer), **options | ENDLESS)

    def track(self, progress: Progress) -> None:
        """Track a save from now on."""
        is_first = self.tracker.newest is None
        self.tracker.add(progress)
        if is_first and self.group.size > 1:
            _threads.start_daemon("absentees", lambda: self._warn_of_absentees(progress))

    def _warn_of_absentees(self, first: Progress) -> None:
        """Scripts written for files save on rank 0 alone, and would hear nothing of it until they end."""
        tracker, rank = self.tracker, self.group.rank

        def is_moot() -> bool:
            return first.checkpoint.status != "incomplete" or tracker.closed

        # The time counts from the sidecar's word that it has this rank's shard, which may itself take longer.
        tracker.wait_for(lambda: is_moot() or (first.missing_ranks and rank not in first.missing_ranks), math.inf)
        if tracker.wait_for(is_moot, _ABSENT_AFTER):
            return
        # Of the ranks that have saved, the first speaks.
        if (missing := first.missing_ranks) and set(missing).issuperset(range(rank)):
            log.warning("step %d is no checkpoint so far: %s", first.checkpoint.step, text.silent(missing))

    def wait(self, progress: Progress, until: Stage, timeout: float | None) -> Checkpoint:
        """Do what `Save.wait` says."""
        began, timeout = time.monotonic(), patience(timeout, self._sidecar.timeout)
        if until == "copied" and progress.copying:
            try:
                progress.copying.wait(timeout)
            except CkptdError as error:
                progress.raised = not isinstance(error, Timeout)
                raise
        if until == "durable":
            self.persist(progress)
        self.pause(progress, until, began, timeout)
        return self.check(progress, until, timeout)

    def await_flush(self, progress: Progress) -> None:
        """Wait for a buffered save to be durable, but only until something is known to hold it up."""
        tracker, timeout = self.tracker, self._sidecar.timeout
        self.persist(progress)
        tracker.wait_for(lambda: tracker.is_held_up or not tracker.is_unsettled(progress), timeout)
        if not tracker.is_held_up:
            self.check(progress, "durable", timeout)

    def persist(self, progress: Progress) -> None:
        """See that `persist_every` does not pass a save over."""
        if self.writer.HasField("persist_every") and not progress.persists and self.tracker.is_unsettled(progress):
            # Each new Watch call says so again.
            progress.persists = True
            self.sender.persist(progress.checkpoint.id)

    def pause(self, progress: Progress, until: Stage, began: float, timeout: float) -> None:
        """Wait as `wait` does, but raise nothing. `timeout` counts from `began`."""
        check_not_forked()
        tracker, left = self.tracker, began + timeout - time.monotonic()

        def is_over() -> bool:
            refused = progress.checkpoint.status == "buffered" and tracker.has_refused_since(began)
            return bool(
                progress.reached(until) or progress.error or refused or self.discovery.refusal or tracker.closed
            )

        if not tracker.wait_for(is_over, min(left, _SAY_WHY_AFTER)) and left > _SAY_WHY_AFTER:
            if not progress.buffered or tracker.silence or tracker.news.notice:
                log.warning("still waiting for step %d: %s", progress.checkpoint.step, self._why_not(progress))
            tracker.wait_for(is_over, left - _SAY_WHY_AFTER)

    def check(self, progress: Progress, until: Stage, waited: float) -> Checkpoint:
        """Raise the reason why a save has not reached `until`, unless it has."""
        tracker, step = self.tracker, progress.checkpoint.step
        with tracker.changed:
            if progress.reached(until):
                return progress.checkpoint
            if progress.error:
                progress.raised = True
                raise type(progress.error)(str(progress.error))
            if refusal := self.discovery.refusal:
                raise type(refusal)(str(refusal))
            if tracker.closed:
                raise CkptdError(
                    f"step {step} was not {until} when its Checkpointer was closed. Ask a new one with get()."
                )
            if progress.checkpoint.status == "buffered" and tracker.store_refuses:
                raise Unavailable(f"step {step} is buffered, but not durable: {tracker.news.store_error}")
            raise Timeout(f"step {step} is not {until} after {waited:g} s: {self._why_not(progress)}")

    def _why_not(self, progress: Progress) -> str:
        tracker, missing = self.tracker, progress.missing_ranks
        if tracker.silence:
            return str(tracker.silence)
        if self.discovery.error:
            return str(self.discovery.error)
        if tracker.news.notice:
            return tracker.news.notice + (f" It lacks {text.ranks(missing)}." if missing else "")
        if progress.checkpoint.status == "buffered" and not progress.buffered and not tracker.news.store_error:
            return tracker.news.replica_error or "its copies are still on their way to the other nodes."
        if progress.checkpoint.status == "buffered":
            return tracker.news.store_error or f"it is still being flushed to {self._sidecar.hello.store}."
        if others := [rank for rank in missing if rank != self.writer.rank]:
            return text.silent(others)
        if progress.sealed:
            return tracker.news.store_error or f"other ranks are still writing it to {self._sidecar.hello.store}."
        return tracker.news.store_error or f"it is still on its way to the sidecar at {self._sidecar.address}."

    def await_handover(self, timeout: float) -> None:
        """Return once the sidecar has every shard that this rank has copied."""
        if not self.sender.await_idle(timeout):
            why = self.tracker.silence or self.tracker.news.store_error
            raise Timeout(f"a save is still on its way to {self._sidecar.address} after {timeout:g} s. {why}")

    def await_retention(self, timeout: float) -> None:
        # All saves are durable by now, so a sidecar that has gone is not worth holding the job's devices for.
        timeout = min(timeout, _AWAIT_RETURN) if self.tracker.silence else timeout
        tracker, deadline = self.tracker, time.monotonic() + timeout
        try:
            if tracker.newest and (recent := self._released.copy()) != self._acted_on:
                # The tracker may not have heard yet of the pass that the last removal called for.
                request = pb.ReleaseRequest(writer=self.writer, aliases=recent, wait=True)
                self._sidecar.call(lambda stub, options: stub.Release(request, **options), max(0.0, timeout))
                self._acted_on = recent
            done = tracker.wait_for(lambda: not tracker.news.pruning or tracker.closed, deadline - time.monotonic())
        except CkptdError:
            done = False
        if not done:
            log.warning("retention is unfinished. The sidecar goes on with it, or `ckptd prune` will.")

    def leave(self) -> None:
        """Say that there will be no more saves from this rank, which others may be waiting for."""
        if (self.group.size > 1 or self.tracker.newest) and self.sender.await_idle(0):
            request = self.writer
            self._sidecar.notify(lambda stub, options: stub.Leave(request, **options))

    def close(self) -> None:
        self.tracker.close()
        self._watching.end()
        self.sender.close()
        self.discovery.close()
        self.transport.close()
