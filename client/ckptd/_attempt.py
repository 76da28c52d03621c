"""This rank's part in one attempt: a worker that hands shards over, and a watcher that follows them."""

import bisect
import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import cast

import grpc

from ckptd_proto import text
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from ._exceptions import CkptdError, Superseded, Timeout, Unavailable, from_wire
from ._group import Group
from ._handle import Progress, Stage
from ._log import log
from ._models import Checkpoint, from_message
from ._sidecar import Options, Sidecar, check_not_forked
from ._team import Team
from ._transports import open_transport
from ._transports.base import Lease

_SAY_WHY_AFTER = 30.0
_COURTESY_SECONDS = 2.0
# With the sidecar's pauses, about four seconds: long enough for credentials to be renewed.
_REFUSALS_BEFORE_RAISING = 5


class Attempt:
    def __init__(
        self, sidecar: Sidecar, writer: pb.Writer, group: Group, transport: str, team: Team | None = None
    ) -> None:
        self.id = writer.attempt
        self.writer = writer
        self.group = group
        self._sidecar = sidecar
        self.transport = open_transport(sidecar, self.writer, transport)
        self.newest: Progress | None = None
        self._changed = threading.Condition()
        self._pending: dict[str, Progress] = {}
        self._failed: deque[Progress] = deque()
        # A verdict can arrive before this rank has got to that save.
        self._early: dict[str, pb.Checkpoint] = {}
        self._tasks: deque[Callable[[], None]] = deque()
        self._store_error = ""
        self._refusals = 0
        self._team = team
        self._news = pb.Progress()
        self._newest_durable: str | None = None
        self._failing_since = self._last_refused = 0.0
        self._told_of_store = False
        self._warned_of_duplicate = False
        self._silence: Exception | None = None
        self._watching: grpc.RpcContext | None = None
        self._heard = self._closed = False
        if team:
            team.serve(writer)
        self._watcher = threading.Thread(target=self._watch, name="ckptd-watcher", daemon=True)
        self._watcher.start()
        with self._changed:
            # Until the sidecar has seen this rank it might exit as idle, or give its share away.
            self._changed.wait_for(lambda: self._heard or self._silence, sidecar.timeout)
        if not self._heard:
            self.close()
            raise self._silence or Timeout(f"the sidecar at {sidecar.address} did not answer in {sidecar.timeout:g} s.")

    def _watch(self) -> None:
        while not self._closed:
            try:
                self._sidecar.call(self._follow, timeout=_COURTESY_SECONDS)
            except (CkptdError, ValueError) as error:
                with self._changed:
                    self._silence = error
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closed, 0.2)

    def _follow(self, stub: SidecarStub, options: Options) -> None:
        if self._team:
            self._team.remind(stub, options)
        with self._changed:
            if self._closed:
                return
            sealed = [id for id, progress in self._pending.items() if progress.sealed]
            # A sidecar that died before it had applied retention leaves that to the next.
            sealed += [self._newest_durable] if self._newest_durable and self._news.pruning else []
            persisting = [id for id, progress in self._pending.items() if progress.persists]
            request = pb.WatchRequest(writer=self.writer, sealed=sealed, persisting=persisting)
            call = stub.Watch(request, **options | {"timeout": None})
            self._watching = cast(grpc.RpcContext, call)
        try:
            for update in call:
                with self._changed:
                    self._hear(update)
                    self._changed.notify_all()
        except grpc.RpcError:
            if not self._closed:
                raise

    def _hear(self, update: pb.Progress) -> None:
        self._heard, self._silence = True, None
        if update.HasField("duplicate"):
            self._warn_of_duplicate(update.duplicate)
        for message in update.checkpoints:
            if progress := self._pending.get(message.id):
                self._advance(progress, message, update.replicating)
            elif message.HasField("error") and (self.newest is None or message.id > self.newest.checkpoint.id):
                self._early[message.id] = message
        if bool(update.store_error) != bool(self._store_error):
            self._failing_since, self._told_of_store = time.monotonic(), False
            if update.store_error and self.group.rank == 0:
                log.warning("%s Checkpoints stay in the buffer, and the sidecar keeps trying.", update.store_error)
        self._store_error = update.store_error
        if update.prune_error and not self._news.prune_error and self.group.rank == 0:
            log.warning("%s", update.prune_error)
        self._news = update
        if update.store_refusals > self._refusals:
            self._last_refused = time.monotonic()
        self._refusals = update.store_refusals

    def _advance(self, progress: Progress, message: pb.Checkpoint, replicating: bool) -> None:
        if message.error.kind == pb.ERROR_KIND_SUPERSEDED:
            # It is no failure, and only whoever waits for it to be durable needs to know.
            progress.buffered, progress.error = True, Superseded(message.error.message)
            progress.checkpoint = dataclasses.replace(progress.checkpoint, status="buffered")
            del self._pending[message.id]
            return
        progress.checkpoint, progress.missing_ranks = from_message(message), tuple(message.missing_ranks)
        if message.HasField("error"):
            progress.buffered = False
            self._fail(progress, from_wire(message.error.kind, message.error.message))
        elif message.status == "durable":
            self._newest_durable = max(message.id, self._newest_durable or "")
            del self._pending[message.id]
        elif message.status == "buffered":
            progress.buffered |= message.replicated or not replicating

    def _fail(self, progress: Progress, error: Exception) -> None:
        if self._pending.pop(progress.checkpoint.id, None):
            progress.error = error
            self._failed.append(progress)

    def _warn_of_duplicate(self, duplicate: pb.Duplicate) -> None:
        progress = self._pending.get(duplicate.checkpoint)
        if progress and progress.large and not self._warned_of_duplicate:
            self._warned_of_duplicate = True
            offsets = sorted(progress.large)
            log.warning(
                "%s is the same on all %d ranks, yet each copies and stores it. If it always is, put the DDP "
                "module itself in the state, or wrap the value in ckptd.Replicated(...).",
                progress.large[offsets[bisect.bisect_right(offsets, duplicate.offset) - 1]],
                self.group.size,
            )

    def _later(self, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks.append(task)
            if len(self._tasks) > 1:
                return
        try:
            # Not a daemon, and gone once idle: Python itself then waits for the last shard at exit.
            threading.Thread(target=self._work, name="ckptd-worker", daemon=False).start()
        except RuntimeError:
            # Python 3.12 starts no threads once it is shutting down.
            self._work()

    def _work(self) -> None:
        while True:
            self._tasks[0]()
            with self._changed:
                self._tasks.popleft()
                self._changed.notify_all()
                if not self._tasks:
                    return

    def submit(self, progress: Progress, leases: list[Lease], seal: Callable[[], pb.SealRequest]) -> None:
        """`seal` waits for any background copy. By then `leases` has the shard's slot, unless it raises."""
        id = progress.checkpoint.id

        def deliver() -> None:
            try:
                request = seal()
                self.transport.deliver(leases[0], request)
                progress.sealed = True
            except Exception as error:
                kind = type(error) if isinstance(error, CkptdError) else CkptdError
                with self._changed:
                    if id in self._pending:
                        progress.checkpoint = dataclasses.replace(progress.checkpoint, status="failed")
                    self._fail(progress, kind(f"step {progress.checkpoint.step} was not saved: {error}"))
                self._abandon(id, error)
            finally:
                for lease in leases:
                    self.transport.release(lease)

        self.expect(progress)
        self._later(deliver)

    def expect(self, progress: Progress) -> None:
        """Follow a save from now on."""
        id = progress.checkpoint.id
        with self._changed:
            self._pending[id] = self.newest = progress
            if early := self._early.get(id):
                self._advance(progress, early, False)
            self._early = {later: message for later, message in self._early.items() if later > id}

    def abandon(self, id: str, error: BaseException) -> None:
        """Free the save's slot, and spare the other ranks their wait."""
        message = str(error) or type(error).__name__
        self._later(lambda: self._abandon(id, CkptdError(message)))

    def _abandon(self, id: str, error: Exception) -> None:
        message = str(error).encode(errors="replace").decode()
        request = pb.AbandonRequest(writer=self.writer, checkpoint=id, error=pb.Error(message=message))
        with contextlib.suppress(CkptdError, ValueError):
            self._sidecar.call(lambda stub, options: stub.Abandon(request, **options), _COURTESY_SECONDS)

    def await_handover(self, timeout: float) -> None:
        """Return once the sidecar has every shard that this rank has copied."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._tasks, timeout):
                raise Timeout(
                    f"a save is still on its way to {self._sidecar.address} after {timeout:g} s. {self._silence or ''}"
                )

    @property
    def _store_refuses(self) -> bool:
        return self._refusals >= _REFUSALS_BEFORE_RAISING

    def _is_refused(self, progress: Progress) -> bool:
        return self._store_refuses and progress.checkpoint.status == "buffered"

    def pause(self, progress: Progress, until: Stage, began: float, timeout: float) -> None:
        """Wait as `wait` does, but raise nothing. `timeout` counts from `began`."""
        check_not_forked()
        timeout += began - time.monotonic()

        def over() -> bool:
            # Only a fresh refusal ends the wait: the user may have just put things right.
            refused = self._is_refused(progress) and self._last_refused > began + 1
            return progress.reached(until) or progress.error is not None or refused or self._closed

        with self._changed:
            if not self._changed.wait_for(over, min(timeout, _SAY_WHY_AFTER)) and timeout > _SAY_WHY_AFTER:
                if not progress.buffered or self._silence or self._news.notice:
                    log.warning("still waiting for step %d: %s", progress.checkpoint.step, self._hold_up(progress))
                self._changed.wait_for(over, min(timeout - _SAY_WHY_AFTER, threading.TIMEOUT_MAX / 2))

    def check(self, progress: Progress, until: Stage, waited: float) -> Checkpoint:
        """Raise the reason why a save has not reached `until`, unless it has."""
        step = progress.checkpoint.step
        with self._changed:
            if progress.reached(until):
                return progress.checkpoint
            if progress.error:
                progress.raised = True
                raise type(progress.error)(str(progress.error))
            if self._closed:
                raise CkptdError(
                    f"step {step} was not {until} when its Checkpointer was closed. Ask a new one with get()."
                )
            if self._is_refused(progress):
                raise Unavailable(f"step {step} is buffered, but not durable: {self._store_error}")
            raise Timeout(f"step {step} is not {until} after {waited:g} s: {self._hold_up(progress)}")

    def wait(self, progress: Progress, until: Stage, timeout: float | None) -> Checkpoint:
        timeout = self._sidecar.timeout if timeout is None else timeout
        began = time.monotonic()
        if until == "copied" and progress.copying:
            try:
                progress.copying(timeout)
            except CkptdError as error:
                progress.raised = not isinstance(error, Timeout)
                raise
        if until == "durable":
            self.persist(progress)
        self.pause(progress, until, began, timeout)
        return self.check(progress, until, timeout)

    def persist(self, progress: Progress) -> None:
        """See that `persist_every` does not pass a save over."""
        if self.writer.HasField("persist_every") and not progress.persists and progress.checkpoint.id in self._pending:
            request = pb.PersistRequest(writer=self.writer, checkpoint=progress.checkpoint.id)
            # If this call fails, the next watch says so instead.
            progress.persists = True
            with contextlib.suppress(CkptdError, ValueError):
                self._sidecar.call(lambda stub, options: stub.Persist(request, **options), _COURTESY_SECONDS)

    def await_retention(self, timeout: float) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._news.pruning or self._closed, timeout):
                log.warning("retention is unfinished. The sidecar goes on with it, or `ckptd prune` will.")

    def _hold_up(self, progress: Progress) -> str:
        if self._silence:
            return str(self._silence)
        if self._team and self._team.error:
            return str(self._team.error)
        if self._news.notice:
            missing = progress.missing_ranks
            return self._news.notice + (f" It lacks {text.ranks(missing)}." if missing else "")
        if progress.checkpoint.status == "buffered" and not progress.buffered and not self._store_error:
            return "its copies are still on their way to the other nodes."
        if progress.checkpoint.status == "buffered":
            return self._store_error or f"it is still being flushed to {self._sidecar.hello.store}."
        if others := [rank for rank in progress.missing_ranks if rank != self.group.rank]:
            return text.silent(others)
        return f"it is still on its way to the sidecar at {self._sidecar.address}."

    def take_failure(self, *, of_store: bool) -> Exception | None:
        """The first background failure that the user has not been shown. Later ones are only logged."""
        with self._changed:
            failed = [progress.error for progress in self._failed if progress.error and not progress.raised]
            self._failed.clear()
            for later in failed[1:]:
                log.error("%s", later)
            if failed:
                return type(failed[0])(str(failed[0]))
            lasting = self._store_refuses or time.monotonic() - self._failing_since > self._sidecar.timeout
            if of_store and self._store_error and lasting and not self._told_of_store:
                self._told_of_store = True
                return Unavailable(f"checkpoints are buffered, but not reaching the store: {self._store_error}")
        return None

    @property
    def unsettled(self) -> list[Progress]:
        with self._changed:
            return list(self._pending.values())

    @property
    def store_is_failing(self) -> bool:
        return bool(self._store_error or self._silence or self._news.notice)

    def leave(self) -> None:
        """Say that there will be no more saves from this rank, which others may be waiting for."""
        if (self.group.size > 1 or self.newest) and not self._tasks:
            request = pb.LeaveRequest(writer=self.writer)
            with contextlib.suppress(CkptdError, ValueError):
                self._sidecar.call(lambda stub, options: stub.Leave(request, **options), _COURTESY_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            if self._watching:
                self._watching.cancel()
        self._watcher.join(_COURTESY_SECONDS)
        if self._team:
            self._team.close()
        self.transport.close()
