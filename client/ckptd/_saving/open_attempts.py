"""Waits for the saves of all the attempts that a Checkpointer still has open."""

import time

from ckptd_common import names
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._ranks.discovery import PeerDiscovery
from .._rpc.connection import Sidecar
from .attempt import Attempt

# How long the other ranks get to complete a save, where this rank can't count on them.
AWAIT_OTHERS = 5.0
_RELEASES_REMEMBERED = 256


class OpenAttempts:
    """Owns the current attempt, and earlier ones with saves in flight. Only the user's thread may touch it."""

    def __init__(self, sidecar: Sidecar, transport: str) -> None:
        self._sidecar = sidecar
        self._transport = transport
        # Oldest first.
        self._all: list[Attempt] = []
        # The aliases that a framework has removed, oldest first, each with the id of the newest save at the time.
        self._released: dict[str, str] = {}

    @property
    def current(self) -> Attempt:
        return self._all[-1]

    @property
    def newest_id(self) -> str:
        """The id of the newest save, or "" if there is none."""
        return next((one.tracker.newest.checkpoint.id for one in reversed(self._all) if one.tracker.newest), "")

    def open(self, writer: pb.Writer, discovery: PeerDiscovery) -> Attempt:
        """Open the next attempt, and close those that have nothing more to tell."""
        new = Attempt(self._sidecar, writer, self._transport, discovery, self._released)
        saved = [attempt for attempt in self._all if attempt.tracker.newest]
        # The last that has saved stays, for `flush` and retention.
        kept = [attempt for attempt in saved if attempt is saved[-1] or not attempt.tracker.is_finished]
        earlier, self._all = self._all, [*kept, new]
        for attempt in earlier:
            attempt.leave()
            attempt.transport.close()
            if attempt not in kept:
                attempt.close()
        return new

    def hand_over(self) -> None:
        """Wait until pending saves reach the sidecar, so that reads see them."""
        for attempt in self._all:
            attempt.await_handover(self._sidecar.timeout)

    def await_leader(self) -> None:
        """Wait until rank 0's sidecar knows the other nodes, so that it takes none of their saves for an orphan."""
        if self._all and self.current.tracker.newest:
            self.current.discovery.assemble()

    def catch_up(self, ref: str) -> None:
        """Wait until the sidecar has all ranks' shards of this process's saves that `ref` could name."""
        self.hand_over()
        base = (names.steps_back(ref) or [ref])[0]
        for attempt in self._all:
            for progress in attempt.tracker.unsettled:
                own = progress.checkpoint
                refs = *names.RESERVED_TAGS, own.id, str(own.step), *own.tags, *own.aliases, *own.paths
                if own.status == "incomplete" and (ref in refs or base in refs):
                    attempt.wait(progress, "buffered", None)

    def release_alias(self, alias: str, id: str) -> None:
        self._released.pop(alias, None)
        self._released[alias] = id
        if len(self._released) > _RELEASES_REMEMBERED:
            del self._released[next(iter(self._released))]
        # After a restore, the attempt before applies retention until the new one has saved.
        for attempt in self._all[-2:]:
            attempt.sender.release_alias(alias, id)

    def take_failure(self, *, but: str) -> Exception | None:
        """Return a background failure that the user has not seen. That of the save `but` is left for a later call."""
        for attempt in self._all:
            if error := attempt.tracker.take_failure(but=but):
                return error
        return self.current.tracker.take_store_failure(self._sidecar.timeout) or self.current.discovery.refusal

    def flush(self, timeout: float) -> None:
        """Wait until the newest save, and every other that is to be flushed, is durable."""
        began = time.monotonic()
        newest = [(attempt, attempt.tracker.newest) for attempt in self._all if attempt.tracker.newest]
        for attempt, progress in newest:
            attempt.persist(progress)
        for attempt in self._all:
            for progress in attempt.tracker.unsettled:
                attempt.pause(progress, "durable", began, timeout)
        # The earliest failure is the likeliest to be the cause of the others.
        for attempt in self._all:
            if error := attempt.tracker.take_failure():
                raise error
        for attempt, progress in [*newest[-1:], *((a, p) for a in self._all for p in a.tracker.unsettled)]:
            attempt.check(progress, "durable", timeout)

    def salvage(self) -> None:
        """Wait for the saves that can still become durable, without holding a failing program up for long."""
        for attempt in self._all:
            for progress in attempt.tracker.unsettled[-1 if attempt.writer.HasField("persist_every") else 0 :]:
                attempt.wait(progress, "buffered", AWAIT_OTHERS)
                attempt.await_flush(progress)

    def await_retention(self, deadline: float) -> None:
        for attempt in self._all:
            attempt.await_retention(deadline - time.monotonic())

    def leave(self, timeout: float) -> None:
        """Say that no more saves will come. Otherwise ranks that ended at different steps would wait for each other."""
        for attempt in self._all:
            attempt.await_handover(timeout)
            attempt.leave()

    def close(self) -> None:
        for attempt in self._all:
            attempt.close()
