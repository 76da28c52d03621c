"""What this rank knows of its saves in one attempt."""

import bisect
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Literal

from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.wire import REFUSALS_BEFORE_RAISING

from .._capture.background import Background
from .._exceptions import Superseded, Unavailable, from_wire
from .._log import log
from .._models import Checkpoint, from_message
from .suspects import Suspects

Stage = Literal["copied", "buffered", "durable"]


@dataclasses.dataclass(eq=False)
class Progress:
    """What is known of one save. The tracker's lock guards it."""

    checkpoint: Checkpoint
    missing_ranks: tuple[int, ...] = ()
    copying: Background | None = None
    sealed: bool = False
    error: Exception | None = None
    # Whether the user has been shown the error.
    raised: bool = False
    # The key path of each large tensor of this rank's own, by offset.
    large: dict[int, str] = dataclasses.field(default_factory=dict)
    # Whether it has been buffered, with its copies on other nodes if it is to have any.
    buffered: bool = False
    # Whether it will be flushed whatever `persist_every` says.
    persists: bool = False

    def reached(self, stage: Stage) -> bool:
        return stage == "copied" or self.checkpoint.status == "durable" or (stage == "buffered" and self.buffered)


class Tracker:
    """Thread-safe. The Watch call and the sender bring it news, and the user's threads wait for that."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.newest: Progress | None = None
        # The sidecar's last message, once there has been one.
        self.news = pb.Progress()
        self.has_heard = False
        # Why no news is coming.
        self.silence: Exception | None = None
        self.closed = False
        # Guards all of this, and every `Progress`.
        self.changed = threading.Condition()
        self._rank = rank
        self._world_size = world_size
        self._unsettled: dict[str, Progress] = {}
        self._failed: list[Progress] = []
        # Another rank can fail a checkpoint before this one has got to that save.
        self._early_failures: dict[str, pb.Checkpoint] = {}
        self._newest_durable = ""
        self._warned_of_duplicate = False
        self._suspects = Suspects()
        # When the store began to fail, until the user has been told of that, and when it last refused.
        self._failing_since: float | None = None
        self._last_refused = 0.0

    @property
    def unsettled(self) -> list[Progress]:
        with self.changed:
            return list(self._unsettled.values())

    @property
    def is_finished(self) -> bool:
        """Whether all its saves are settled, and the user has been told of any that failed."""
        with self.changed:
            return not (self._unsettled or self.news.pruning) and all(progress.raised for progress in self._failed)

    @property
    def store_refuses(self) -> bool:
        """Whether the store keeps refusing, which waiting is unlikely to mend."""
        return self.news.store_refusals >= REFUSALS_BEFORE_RAISING

    def has_refused_since(self, moment: float) -> bool:
        # A refusal that was already on its way says nothing of what the user may have just put right.
        return self.store_refuses and self._last_refused > moment + 1

    def is_unsettled(self, progress: Progress) -> bool:
        return progress.checkpoint.id in self._unsettled

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        with self.changed:
            return bool(self.changed.wait_for(condition, min(timeout, threading.TIMEOUT_MAX / 2)))

    def add(self, progress: Progress) -> None:
        """Track a save from now on."""
        id = progress.checkpoint.id
        with self.changed:
            self._unsettled[id] = self.newest = progress
            if early := self._early_failures.get(id):
                self._advance(progress, early, replicating=False)
            self._early_failures = {later: message for later, message in self._early_failures.items() if later > id}

    def watch_request(self, writer: pb.Writer) -> pb.WatchRequest:
        """Says what this rank is waiting to hear of, which a restarted sidecar may not know."""
        with self.changed:
            sealed = [id for id, progress in self._unsettled.items() if progress.sealed]
            # A sidecar that died before it had applied retention leaves that to the next.
            sealed += [self._newest_durable] if self._newest_durable and self.news.pruning else []
            persisting = [id for id, progress in self._unsettled.items() if progress.persists]
            return pb.WatchRequest(writer=writer, sealed=sealed, persisting=persisting)

    def hear(self, news: pb.Progress) -> None:
        with self.changed:
            self.has_heard, self.silence = True, None
            if news.HasField("duplicate"):
                self._warn_of_duplicate(news.duplicate)
            for message in news.checkpoints:
                if self._rank == 0:
                    self._suspects.hear(message)
                if progress := self._unsettled.get(message.id):
                    self._advance(progress, message, news.replicating)
                elif message.HasField("error") and (self.newest is None or message.id > self.newest.checkpoint.id):
                    self._early_failures[message.id] = message
            if news.replica_error and not self.news.replica_error:
                log.warning("%s", news.replica_error)
            if news.store_refusals > self.news.store_refusals:
                self._last_refused = time.monotonic()
            if news.store_error and not self.news.store_error:
                self._failing_since = time.monotonic()
                if self._rank == 0:
                    log.warning("%s What is buffered stays so, and the sidecar keeps trying.", news.store_error)
            if news.prune_error and not self.news.prune_error and self._rank == 0:
                log.warning("%s", news.prune_error)
            self.news = news
            self.changed.notify_all()

    @property
    def is_held_up(self) -> bool:
        return bool(self.silence or self.news.store_error or self.news.notice)

    def note_silence(self, cause: Exception) -> None:
        self.silence = cause
        self.wake()

    def fail(self, progress: Progress, error: Exception) -> None:
        """Fail a save that did not reach the sidecar, unless it has a verdict already."""
        with self.changed:
            if self.is_unsettled(progress):
                progress.checkpoint = dataclasses.replace(progress.checkpoint, status="failed")
                self._note_failure(progress, error)
                self.changed.notify_all()

    def wake(self) -> None:
        """Have whoever waits look again, as something has changed that is kept elsewhere."""
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def _advance(self, progress: Progress, message: pb.Checkpoint, replicating: bool) -> None:
        if message.error.kind == "superseded":
            # It is no failure, and only whoever waits for it to be durable needs to know.
            progress.buffered, progress.error = True, Superseded(message.error.message)
            progress.checkpoint = dataclasses.replace(from_message(message), status="buffered")
            del self._unsettled[message.id]
            return
        progress.checkpoint, progress.missing_ranks = from_message(message), tuple(message.missing_ranks)
        if message.HasField("error"):
            progress.buffered = False
            self._note_failure(progress, from_wire(message.error.kind, message.error.message))
        elif message.status == "durable":
            self._newest_durable = max(message.id, self._newest_durable)
            del self._unsettled[message.id]
        elif message.status == "buffered":
            progress.buffered |= message.replicated or not replicating

    def _note_failure(self, progress: Progress, error: Exception) -> None:
        del self._unsettled[progress.checkpoint.id]
        progress.error = error
        self._failed.append(progress)

    def _warn_of_duplicate(self, duplicate: pb.Duplicate) -> None:
        progress = self._unsettled.get(duplicate.checkpoint)
        if progress and progress.large and not self._warned_of_duplicate:
            self._warned_of_duplicate = True
            offsets = sorted(progress.large)
            log.warning(
                "%s is the same on all %d ranks, yet each copies and stores it. If it always is, put the DDP "
                "module itself in the state, or wrap the value in ckptd.Replicated(...).",
                progress.large[offsets[bisect.bisect_right(offsets, duplicate.offset) - 1]],
                self._world_size,
            )

    def take_failure(self, *, but: str = "") -> Exception | None:
        """The first failure that the user has not been shown. Later ones are only logged.

        That of the checkpoint `but` is left for another time.
        """
        with self.changed:
            taken = [progress for progress in self._failed if progress.checkpoint.id != but]
            self._failed = [progress for progress in self._failed if progress.checkpoint.id == but]
            errors = [progress.error for progress in taken if progress.error and not progress.raised]
        for later in errors[1:]:
            log.error("%s", later)
        return type(errors[0])(str(errors[0])) if errors else None

    def take_store_failure(self, patience: float) -> Exception | None:
        """Return the store's error, once for each spell of failures, if it is a refusal or has lasted `patience`."""
        with self.changed:
            since, error = self._failing_since, self.news.store_error
            if not error or since is None or not (self.store_refuses or time.monotonic() - since > patience):
                return None
            self._failing_since = None
        return Unavailable(f"checkpoints are buffered, but not reaching the store: {error}")
