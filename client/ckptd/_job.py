"""Tells the sidecar that this job is running, where it has resumed from, and how it has ended."""

import contextlib
import operator
import secrets
import signal
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterable

from ckptd_common import limits, processes, text
from ckptd_common.hiding import scrub
from ckptd_common.stop_notice import STOP_SIGNALS
from ckptd_proto.v1 import sidecar_pb2 as pb

from . import _exit
from ._log import log
from ._ranks.group import Group
from ._rpc.connection import BRIEF_SECONDS, Sidecar
from ._rpc.held import ENDLESS, HeldCall

# As a shell reports them.
_STOP_STATUSES = tuple(128 + number for number in (*STOP_SIGNALS, signal.SIGINT))
# How a job's id begins until the ranks have agreed on an attempt.
_NO_ATTEMPT = "000000-"


def ending_of(error: BaseException | None, *, was_stopped: bool) -> tuple[str, str]:
    """Return how a job that was left by `error` has ended, and what it has crashed with."""
    if isinstance(error, SystemExit):
        # A launcher exits with a status as it handles the real error.
        handled = error.__context__
        # Lightning leaves by a SIGTERMException, which is a SystemExit with no status.
        if error.code in _STOP_STATUSES or "SIGTERM" in type(error).__name__:
            return "stopped", ""
        if error.code in (None, 0) or (was_stopped and not handled):
            error = None
        elif handled and (isinstance(error.code, int) or isinstance(handled, KeyboardInterrupt)):
            error = handled
    if isinstance(error, KeyboardInterrupt):
        return "stopped", ""
    if error is None or isinstance(error, GeneratorExit):
        return "stopped" if was_stopped else "closed", ""
    # Only this process knows its secrets, and one that has been cut in two would no longer be found.
    message = scrub("".join(traceback.format_exception_only(error)))[: 100 * limits.MAX_NOTE_LENGTH]
    return "crashed", text.printable(" ".join(message.split()), limits.MAX_NOTE_LENGTH)


class JobReports:
    """Owns this rank's account of its job. Only the user's thread may touch it.

    A job is *tentative* from the first call that only a trainer makes until it has resumed or saved. One that closes
    while it is tentative leaves nothing in the store, as it may be a look at a mistyped name.
    """

    def __init__(self, sidecar: Sidecar, run: str) -> None:
        # Whether `should_stop` has said so.
        self.was_stopped = False
        self._sidecar = sidecar
        self._run = run
        # It has an id for as long as the job runs, and is sent on the held call.
        self._job = pb.Job(tentative=True)
        self._attending: HeldCall | None = None
        self._last_step: int | None = None
        self._listeners = 0
        # The ids of requests to save, and those with their tags that are yet to be taken. The held call adds them.
        self._heard: set[str] = set()
        self._requests: deque[tuple[str, str]] = deque()
        # Only its id, as an exception keeps its frames' tensors alive.
        self._earlier_error = id(sys.exc_info()[1])

    @property
    def id(self) -> str:
        """That of the attempt in which the job began, or "" until it has resumed or saved."""
        return "" if self._job.tentative else self._job.id

    def expect(self, group: Group) -> None:
        """Begin a job that has no attempt yet, unless there is one. The ranks share no id, so rank 0 speaks for all."""
        if not self._job.id and group.rank == 0 and self._sidecar.hello:
            self._begin(group, _NO_ATTEMPT + secrets.token_hex(4), "")

    def note_choice(self, group: Group, attempt: str, parent: str) -> None:
        """Note what a restore is about to read, so that a crash while it reads counts against that checkpoint."""
        is_unnamed = not self._job.id or self._job.id.startswith(_NO_ATTEMPT)
        if is_unnamed or (self._job.tentative and parent not in ("", self._job.parent)):
            self._begin(group, attempt, parent)

    def note_resume(self, group: Group, attempt: str, parent: str, instead_of: str = "") -> None:
        """Confirm the job. To resume from the same checkpoint again, or from one of its own, makes no new job."""
        has_saved_it = self._last_step is not None and parent[:6] >= self.id[:6]
        if not (self.id and (parent == self._job.parent or has_saved_it)):
            self._begin(group, attempt, parent, instead_of, tentative=False)

    def note_first_start(self, group: Group, attempt: str, parent: str) -> None:
        """Name the job as the ranks have agreed without a restore. Those that loaded alone had a name each."""
        if self._last_step is None and attempt != self.id:
            self._begin(group, attempt, parent)

    def note_save(self, group: Group, writer: pb.Writer, step: int) -> None:
        if self._job.tentative:
            self._begin(group, writer.attempt, writer.parent, tentative=False)
        elif self._attending and self._job.attempt != writer.attempt:
            self._job.attempt = writer.attempt
            self._attending.renew()
        self._last_step = step

    def _begin(self, group: Group, id: str, parent: str, instead_of: str = "", *, tentative: bool = True) -> None:
        if is_another := self._job.id != id:
            self._report_end("closed", "")
        self._job = pb.Job(
            run=self._run,
            id=id,
            parent=parent,
            world_size=group.size,
            rank=group.rank,
            process=processes.own_name(),
            attempt=id,
            time=time.time() if is_another else self._job.time,
            host=text.printable(socket.gethostname()),
            instead_of=instead_of,
            tentative=tentative,
            listens=bool(self._listeners),
            answers={} if is_another else self._job.answers,
        )
        self._attending = self._attending or HeldCall(
            self._sidecar, "attending", lambda stub, options: stub.Attend(self._job, **options | ENDLESS), self._hear
        )
        self._attending.renew()

    # Requests to save.

    def listen(self, group: Group, writer: pb.Writer) -> None:
        """Have the sidecar pass requests on. A job that listens is no mere reader, so this confirms it."""
        self._listeners += 1
        if self._job.tentative:
            self._begin(group, writer.attempt, writer.parent, tentative=False)
        else:
            self._tell_whether_listening()

    def stop_listening(self) -> None:
        self._listeners -= 1
        self._tell_whether_listening()

    def _tell_whether_listening(self) -> None:
        if self._attending and self._job.listens != bool(self._listeners):
            self._job.listens = bool(self._listeners)
            self._attending.renew()

    def _hear(self, request: pb.SaveWanted) -> None:
        """The sidecar repeats a request until it is answered."""
        if request.id not in self._heard:
            self._heard.add(request.id)
            self._requests.append((request.id, request.tag))
            log.info("someone has asked run %r to save%s", self._run, request.tag and f", with the tag {request.tag!r}")

    def take_requests(self) -> tuple[tuple[str, str], ...]:
        """Return those that are new. Any thread may call it."""
        taken = []
        with contextlib.suppress(IndexError):
            while self._requests:
                taken.append(self._requests.popleft())
        return tuple(taken)

    def answer(self, requests: Iterable[str], checkpoint: str) -> None:
        if self._attending and self._job.rank == 0:
            answers = {**self._job.answers, **dict.fromkeys(requests, checkpoint)}
            # A new message, as another thread may be sending the old one.
            (job := pb.Job()).CopyFrom(self._job)
            job.answers.clear()
            job.answers.update(sorted(answers.items(), key=operator.itemgetter(1))[-limits.MAX_ANSWERS :])
            self._job = job
            self._attending.renew()

    # The end.

    def error_on_its_way(self) -> BaseException | None:
        """Return the error that a `close` is running under, as in a `finally` block or an exit hook."""
        error = sys.exc_info()[1]
        # A job that was begun in an `except` block has not crashed of that error.
        return _exit.cause() if error is None or id(error) == self._earlier_error else error

    def end(self, error: BaseException | None, *, only_if_crashed: bool = False) -> None:
        ending, cause = ending_of(error, was_stopped=self.was_stopped)
        if self._attending and (ending == "crashed" or not only_if_crashed):
            self._report_end(ending, cause)
            self._attending.end()
            self._attending, self._job = None, pb.Job(tentative=True)

    def _report_end(self, ending: str, cause: str) -> None:
        if self._attending:
            request = pb.JobEndedRequest(start=self._job, ending=ending, error=cause, step=self._last_step)
            # A sidecar that has gone is not worth holding the job's devices for.
            patience = BRIEF_SECONDS / 4 if self._attending.is_broken else BRIEF_SECONDS
            self._sidecar.notify(lambda stub, options: stub.JobEnded(request, **options), patience)
        self._last_step = None
