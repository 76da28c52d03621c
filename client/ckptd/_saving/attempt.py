"""This rank's part in one attempt."""

import math
import time

from ckptd_proto import text
from ckptd_proto.v1 import sidecar_pb2 as pb

from .. import _threads
from .._exceptions import CkptdError, Timeout
from .._log import log
from .._ranks.discovery import PeerDiscovery
from .._ranks.group import Group
from .._rpc.connection import Sidecar
from .._transports import open_transport
from .handle import Progress
from .released import ReleasedAliases
from .sender import Sender
from .tracker import Tracker
from .waiting import Waiter
from .watcher import Watcher

_ABSENT_AFTER = 15.0
_AWAIT_RETURN = 10.0


class Attempt:
    """Opens and closes the four parts that serve an attempt's saves.

    The sender takes shards to the sidecar, and the watcher brings its news back. Both tell the tracker, and the
    waiter blocks the user's thread until the tracker has what that is waiting for.
    """

    def __init__(
        self,
        sidecar: Sidecar,
        writer: pb.Writer,
        group: Group,
        transport: str,
        discovery: PeerDiscovery | None = None,
        released: ReleasedAliases | None = None,
    ) -> None:
        self.id = writer.attempt
        self.writer = writer
        self.group = group
        self.discovery = discovery
        self.transport = open_transport(sidecar, writer, transport)
        self.tracker = tracker = Tracker(group.rank, group.size)
        self.sender = Sender(sidecar, writer, tracker)
        self.waiter = Waiter(sidecar, writer, tracker, self.sender, discovery)
        self._sidecar = sidecar
        sidecar.has_attempt = True
        self._released = released or ReleasedAliases()
        # The removals that retention has dealt with. A job that has finished must not need the sidecar to exit.
        self._acted_on: dict[str, str] = {}
        if discovery:
            discovery.serve(writer, tracker.wake)
        self._watcher = Watcher(sidecar, writer, tracker, discovery, self._released)
        # Until the sidecar has seen this rank it might exit as idle, or give its share away.
        tracker.wait_for(lambda: tracker.has_heard or tracker.silence, sidecar.timeout)
        if not tracker.has_heard:
            self.close()
            raise tracker.silence or Timeout(
                f"the sidecar at {sidecar.address} did not answer in {sidecar.timeout:g} s."
            )

    @property
    def store_is_failing(self) -> bool:
        """Or anything else that keeps flushes from ending."""
        return bool(self.tracker.store.error or self.tracker.silence or self.tracker.news.notice)

    def follow(self, progress: Progress) -> None:
        """Follow a save from now on."""
        is_first = self.tracker.newest is None
        self.tracker.add(progress)
        if is_first and self.group.size > 1:
            _threads.start_daemon("absentees", self._warn_of_absentees)

    def _warn_of_absentees(self) -> None:
        """Scripts written for files save on rank 0 alone, and would hear nothing of it until they end."""
        tracker, rank = self.tracker, self.group.rank

        def is_moot() -> bool:
            return tracker.has_been_whole or tracker.closed

        def waiting_for_others() -> list[Progress]:
            return [one for one in tracker.unsettled[:1] if one.missing_ranks and rank not in one.missing_ranks]

        # The time counts from the sidecar's word that it has this rank's shard, which may itself take longer.
        tracker.wait_for(lambda: is_moot() or waiting_for_others(), math.inf)
        if tracker.wait_for(is_moot, _ABSENT_AFTER):
            return
        for progress in waiting_for_others():
            # Of the ranks that have saved, the first speaks.
            if (missing := set(progress.missing_ranks)).issuperset(range(rank)):
                log.warning("step %d is no checkpoint so far: %s", progress.checkpoint.step, text.silent(missing))

    def await_handover(self, timeout: float) -> None:
        """Return once the sidecar has every shard that this rank has copied."""
        if not self.sender.await_idle(timeout):
            why = self.tracker.silence or ""
            raise Timeout(f"a save is still on its way to {self._sidecar.address} after {timeout:g} s. {why}")

    def await_retention(self, timeout: float) -> None:
        # All saves are durable by now, so a sidecar that has gone is not worth holding the job's devices for.
        timeout = min(timeout, _AWAIT_RETURN) if self.tracker.silence else timeout
        tracker, deadline = self.tracker, time.monotonic() + timeout
        try:
            if tracker.newest and (recent := self._released.recent()) != self._acted_on:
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
        if (self.group.size > 1 or self.tracker.newest) and self.sender.is_idle:
            request = pb.LeaveRequest(writer=self.writer)
            self._sidecar.notify(lambda stub, options: stub.Leave(request, **options))

    def close(self) -> None:
        self.tracker.close()
        self._watcher.stop()
        self.sender.close()
        if self.discovery:
            self.discovery.close()
        self.transport.close()
