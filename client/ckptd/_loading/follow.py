"""Follows a run: gives its checkpoints in turn, while the sidecar keeps retention off those that are yet to come."""

import copy
import queue
import secrets
import time
import weakref
from collections.abc import Iterator

from ckptd_common import processes
from ckptd_proto.v1 import sidecar_pb2 as pb

from .. import _threads
from .._exceptions import Timeout, Unavailable
from .._interrupts import deferring
from .._log import log
from .._models import Checkpoint, from_message
from .._rpc.connection import BRIEF_SECONDS, Sidecar
from .._rpc.held import ENDLESS, HeldCall
from .run_client import RunClient

# A checkpoint that becomes durable after so many newer ones is missed.
_GIVEN_REMEMBERED = 64
_LONGEST_CALL, _LAST_TRY = 30.0, 10.0
_ASK_AGAIN_AFTER = 1.0


class Presence:
    """Keeps a Follow call open, however long the follower spends on one checkpoint, and takes its leave."""

    def __init__(self, sidecar: Sidecar, request: pb.FollowRequest) -> None:
        # It is replaced and never changed, as other threads read it.
        self.request = request
        self.is_ending = False
        self._sidecar = sidecar
        # The one kind of queue that is safe to use while garbage is collected.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.thread = _threads.start_daemon("follower", self._work)

    def end_soon(self) -> None:
        self.is_ending = True
        self._wake.put(None)

    def end(self) -> None:
        """Return once retention has caught up."""
        self.end_soon()
        self.thread.join(self._sidecar.timeout)

    def _work(self) -> None:
        sidecar = self._sidecar
        # The follower's own next call reports a sidecar that stays away.
        call = HeldCall(sidecar, "following", lambda stub, o: stub.Follow.future(self.request, **o | ENDLESS))
        self._wake.get()
        patience = BRIEF_SECONDS if call.is_broken else sidecar.timeout
        call.end()
        sidecar.notify(lambda stub, options: stub.Unfollow(self.request, **options), patience)


class Follower(Iterator[Checkpoint]):
    """It holds from the moment that it is made until it ends, is closed, or is no longer referred to."""

    def __init__(self, run: RunClient, after: str, timeout: float, newest_only: bool, buffered: bool) -> None:
        self._run, self._after, self._timeout, self._buffered = run, after, timeout, buffered
        request = pb.FollowRequest(
            run=run.name, follower=secrets.token_hex(4), process=processes.own_name(), newest_only=newest_only
        )
        self.presence = Presence(run.sidecar, request)
        weakref.finalize(self, self.presence.end_soon).atexit = False
        try:
            self._move("", self._ask(0).after)
        except BaseException:
            self.presence.end_soon()
            raise

    def _move(self, in_hand: str, after: str = "") -> None:
        moved = copy.copy(self.presence.request)
        given = sorted(filter(None, [*moved.given, in_hand]))
        moved.after, moved.in_hand = max([after, moved.after, *given[:-_GIVEN_REMEMBERED]]), in_hand
        moved.given[:] = given[-_GIVEN_REMEMBERED:]
        self.presence.request = moved

    def _ask(self, seconds: float, timeout: float | None = None) -> pb.NextReply:
        request = pb.NextRequest(
            follower=self.presence.request, start=self._after, buffered=self._buffered, wait_seconds=seconds
        )
        reply = self._run.sidecar.call(lambda stub, options: stub.Next(request, **options), timeout, slack=seconds)
        self._run.once.say(reply.warning)
        return reply

    def _await_one(self, deadline: float) -> pb.Checkpoint | None:
        """An outage of the store must not pass for a run that has ended. It raises once it has lasted `timeout`."""
        failing_since, patience = None, self._run.sidecar.timeout
        while True:
            began = time.monotonic()
            # This process may have been suspended. So only a call that began too late can end the wait.
            is_last_try = failing_since is not None and began - failing_since >= patience
            try:
                if is_last_try:
                    reply = self._ask(0, min(patience, _LAST_TRY))
                else:
                    reply = self._ask(min(_LONGEST_CALL, max(0.0, deadline - began)))
            except (Unavailable, Timeout) as error:
                if is_last_try:
                    raise
                if failing_since is None:
                    failing_since = began
                    log.warning("%s The follower keeps trying.", error)
                time.sleep(_ASK_AGAIN_AFTER)
                continue
            failing_since = None
            if reply.HasField("checkpoint"):
                return reply.checkpoint
            if began >= deadline or self.presence.is_ending:
                return None

    @deferring
    def __next__(self) -> Checkpoint:
        while not self.presence.is_ending:
            self._move("")
            if (found := self._await_one(time.monotonic() + self._timeout)) is None:
                break
            self._move(found.id)
            if found.status == "failed":
                log.error("step %d is left out, as it can't be read: %s", found.step, found.error.message)
            elif found.health == "suspect":
                log.warning("step %d is left out, as it is suspect: %s", found.step, "; ".join(found.findings))
            else:
                return from_message(found)
        self.close()
        raise StopIteration

    @deferring
    def close(self) -> None:
        """Let go of all that it holds, and wait for retention to catch up."""
        self.presence.end()
