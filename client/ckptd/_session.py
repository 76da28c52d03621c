"""A Checkpointer's attempts: how each begins, and waiting for their saves."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Container, MutableMapping
from dataclasses import dataclass
from typing import Any

from ckptd_proto import names
from ckptd_proto.v1 import sidecar_pb2 as pb

from . import _restore
from ._attempt import Attempt
from ._capture.overlap import Overlap
from ._exceptions import CkptdError, RunExists
from ._group import Group, Meeting, Moved
from ._log import log
from ._models import Checkpoint
from ._save import Saver
from ._settings import Policy
from ._source import Source
from ._state.paths import Prefixes
from ._team import Team

# How long a rank that has loaded nothing waits to hear that rank 0 has.
_AWAIT_RANK_0 = 30.0
# When the program is failing anyway: how long the other ranks get to complete a save.
_AWAIT_OTHERS = 5.0


@dataclass(frozen=True)
class Start:
    """Where an attempt begins."""

    attempt: str
    parent: str | None
    deliberate: bool


class Session:
    def __init__(
        self, source: Source, policy: Policy, start_over: bool, overlap: bool, group: Callable[[], Group]
    ) -> None:
        self.source = source
        self.saver: Saver | None = None
        # All with saves that may not be durable yet. A restore starts another.
        self.attempts: list[Attempt] = []
        # The checkpoint last restored, and the sidecar that knows on which nodes its shards are.
        self.guide: tuple[str, pb.Contact] | None = None
        self._policy = policy
        self._unscored: int | None = 0
        self._start_over = start_over
        self._group = group
        self._overlaps = overlap
        self._overlap: Overlap | None = None
        self._timeout = source.sidecar.timeout
        self._meeting: Meeting | None = None
        self._loaded: Start | None = None
        self._refusal: RunExists | None = None

    @property
    def _starts_over(self) -> bool:
        return self._start_over and not any(attempt.newest for attempt in self.attempts)

    def _start(self, start: Start, meeting: Meeting, team: Team, resumed: int | None) -> Saver:
        group, source = meeting.group, self.source
        writer = self._policy.writer(
            run=source.run,
            attempt=start.attempt,
            parent=start.parent or "",
            deliberate=start.deliberate,
            world_size=group.size,
            rank=group.rank,
            client=secrets.token_hex(8),
        )
        attempt = Attempt(source.sidecar, writer, group, source.transport, team)
        for earlier in self.attempts:
            earlier.leave()
            earlier.transport.close()
            if earlier.newest is None:
                earlier.close()
        self.attempts = [*(earlier for earlier in self.attempts if earlier.newest), attempt]
        if self._overlaps and self._overlap is None:
            self._overlap = Overlap(self._timeout, speaks=group.rank == 0)
        self.saver, self._refusal, self._meeting = (
            Saver(attempt, resumed, source.allow_pickle, self._overlap),
            None,
            None,
        )
        return self.saver

    def meet(self) -> Saver:
        """Start an attempt without a restore. No rank waits for another, since `save` must not."""
        source = self.source
        # Kept across failures, so that a rank that tries again still meets the others.
        meeting = self._meeting = self._meeting or self._group().meeting(source.run, self._timeout)
        loaded = None if self._starts_over else self._loaded
        begun = source.begin()
        refused = begun.has_checkpoints and loaded is None and not self._starts_over
        if refused and meeting.group.rank != 0:
            meeting.await_proposal(_AWAIT_RANK_0)
        # The id from the time of the load, so that a rollback since then is not undone.
        own = loaded or Start(begun.attempt, None, self._starts_over)
        *agreed, refused = meeting.propose([*dataclasses.astuple(own), refused])
        start = Start(*agreed)
        if loaded and start.parent and (latest := source.resolve("latest").checkpoint).id not in ("", start.parent):
            log.warning(
                "run %r goes on from step %d, which was loaded, and not from its latest, step %d. "
                "Saving abandons the later checkpoints; they stay readable by id.",
                source.run,
                names.step_of(start.parent),
                latest.step,
            )
        saver = self._start(start, meeting, Team(source.sidecar, meeting), None)
        if refused:
            self._refusal = RunExists(
                f"run {source.run!r} already has checkpoints in {source.sidecar.hello.store}. Call restore(state) "
                "before the first save to continue it, choose another run name, or pass start_over=True."
            )
        return saver

    def ready_to_save(self) -> Saver:
        # `prepare` may have found that the run exists before the user loaded from it.
        saver = self.meet() if self.saver is None or (self._refusal and self._loaded) else self.saver
        if self._refusal:
            self.saver = None
            raise self._refusal
        return saver

    def note_loaded(self, id: str, attempt: str, ref: str) -> None:
        """A first save continues from the newest checkpoint that was loaded."""
        earlier = self._loaded
        if earlier is None or id >= (earlier.parent or "") or attempt[:6] > earlier.attempt[:6]:
            self._loaded = Start(attempt, id, ref != "latest")

    def note_rollback(self) -> None:
        """What was loaded before it no longer says where to go on from."""
        self._loaded = None

    def restore(
        self, state: MutableMapping[Any, Any], ref: str, run: str | None, skip: Prefixes, rest: bool
    ) -> Checkpoint | None:
        foreign = run not in (None, self.source.run)
        source = dataclasses.replace(self.source, run=run, best=None) if foreign and run else self.source
        lenient = ref == "latest" and run is None
        request = _restore.Request(ref, skip, lenient, lenient and self._starts_over, rest)
        meeting = self._group().meeting(self.source.run, self._timeout, votes=True)
        while True:
            with contextlib.suppress(Moved), contextlib.closing(Team(source.sidecar, meeting)) as team:
                found = _restore.restore(source, meeting, team, state, request, self.hand_over)
                break
        checkpoint = found.checkpoint
        self.guide = (checkpoint.id, found.guide) if checkpoint and found.guide else None
        if not foreign:
            parent, step = (checkpoint.id, checkpoint.step) if checkpoint else (None, None)
            self._start(Start(found.attempt, parent, ref != "latest" or request.start_over), meeting, team, step)
        return checkpoint

    def hand_over(self) -> None:
        for attempt in self.attempts:
            attempt.await_handover(self._timeout)

    def catch_up(self, ref: str) -> None:
        """Wait until the sidecar knows of this process's saves that `ref` could name."""
        self.hand_over()
        for attempt in self.attempts:
            for progress in attempt.unsettled:
                own = progress.checkpoint
                if own.status == "incomplete" and ref in (
                    "latest",
                    "best",
                    own.id,
                    str(own.step),
                    *own.tags,
                    *own.aliases,
                ):
                    attempt.wait(progress, "buffered", None)

    def note_metrics(self, names: Container[str], *, of_save: bool) -> None:
        """A mistyped metric would have retention delete the true best without a word."""
        best = self._policy.keep_best
        if best is None or self._unscored is None:
            return
        if best.metric in names:
            self._unscored = None
            return
        self._unscored += of_save
        if self._unscored > best.pending:
            self._unscored = None
            if self.saver and self.saver.attempt.group.rank == 0:
                log.warning(
                    "keep_best goes by %r, which this process has given to none of its last %d saves. Unless another "
                    "records it, check the name: older checkpoints that lack it are deleted.",
                    best.metric,
                    best.pending + 1,
                )

    def raise_failure(self, step: int) -> None:
        for attempt in self.attempts:
            if error := attempt.take_failure(of_store=self.saver is not None and attempt is self.saver.attempt):
                raise type(error)(f"{error} (This call did take step {step}.)")

    def flush(self, timeout: float) -> None:
        began = time.monotonic()
        newest = [(attempt, attempt.newest) for attempt in self.attempts if attempt.newest]
        for attempt, progress in newest:
            attempt.persist(progress)
        for attempt in self.attempts:
            for progress in attempt.unsettled:
                attempt.pause(progress, "durable", began, timeout)
        # The earliest failure is the likeliest to be the cause of the others.
        for attempt in self.attempts:
            if error := attempt.take_failure(of_store=False):
                raise error
        for attempt, progress in [*newest[-1:], *((a, p) for a in self.attempts for p in a.unsettled)]:
            attempt.check(progress, "durable", timeout)

    def leave(self, timeout: float) -> None:
        # Before waiting, or ranks that ended at different steps would wait for each other.
        for attempt in self.attempts:
            attempt.await_handover(timeout)
            attempt.leave()

    def finish(self, timeout: float) -> None:
        began = time.monotonic()
        self.leave(timeout)
        self.flush(timeout)
        for attempt in self.attempts:
            attempt.await_retention(began + timeout - time.monotonic())

    def salvage(self, error: BaseException) -> None:
        """The program is failing, so its own error comes first, and it is not held up for long."""
        try:
            self.leave(self._timeout)
            for attempt in self.attempts if isinstance(error, Exception) else ():
                for progress in (
                    attempt.unsettled[-1:] if attempt.writer.HasField("persist_every") else attempt.unsettled
                ):
                    attempt.wait(progress, "buffered", _AWAIT_OTHERS)
                    if not attempt.store_is_failing:
                        attempt.wait(progress, "durable", None)
        except CkptdError as failure:
            log.error("%s", failure)

    def close(self) -> None:
        for attempt in self.attempts:
            attempt.close()
        if self._overlap:
            self._overlap.close()
        self.source.sidecar.close()
        self.saver = None
