"""An adapter's way to a run."""

import contextlib
import math
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn, TypeVar, cast

import torch.distributed as dist

from ckptd_common import names
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._checkpointer import Checkpointer, session_of
from .._exceptions import CkptdError, NotFound, RunExists, StateMismatch, UnsupportedValue
from .._interrupts import deferring
from .._loading.restore import Request, Restored
from .._loading.run_client import Ref, ref_text
from .._log import log
from .._models import Checkpoint
from .._ranks.group import Group
from .._saving.arguments import check_step
from .._saving.metadata import spelt
from .._saving.subprocess_saver import SubprocessSaver
from .._session import Session
from .._settings import whole_number
from .._timing import Timing
from .parts import PartReader

T = TypeVar("T")


class Found:
    """What `Connector.find` or `Connector.read` has found. `checkpoint` is `None` only for `latest` of a new run."""

    def __init__(self, session: Session, request: Request, restored: Restored) -> None:
        # Whether "latest" was asked for. It may still be an earlier one, in place of a damaged one.
        self.is_latest = request.ref == "latest"
        self._session = session
        self._restored = restored
        self._resumed = False
        self._may_resume = request.run in (None, session.settings.run)

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self._restored.checkpoint

    @deferring
    def resume(self) -> int:
        """Continue the run from here, as `restore` does. Returns the least step that the next save may have.

        Every rank calls it, once, before it saves again. That save abandons any later checkpoints.
        """
        if not self._may_resume:
            raise CkptdError("this was read from another run. Call find().resume() to continue your own.")
        if self._resumed:
            raise CkptdError("the run has been resumed from this already. Call find() or read() again.")
        self._resumed = True
        return self._session.writer().resume(self._restored)


class Listener:
    """Tells a framework when to save and stop. Every rank makes each call, at each step."""

    def __init__(self, timing: Timing, stop: Callable[[], NoReturn]) -> None:
        self._timing = timing
        self._stop = stop

    def should_save(self, step: int) -> bool:
        return self._timing.should_save(check_step(step), math.inf)

    def exit_if_stopping(self, step: int) -> None:
        """Call it once that step is saved."""
        if self._timing.should_stop(step):
            self._stop()


class Connector:
    """Gives an adapter what a training script does not need of a Checkpointer. It can be pickled."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        if not isinstance(checkpointer, Checkpointer):
            raise TypeError(f"this needs a ckptd.Checkpointer, not a {type(checkpointer).__name__}.")
        self._ckpt = checkpointer

    @property
    def _session(self) -> Session:
        return session_of(self._ckpt)

    @property
    def run(self) -> str:
        return self._session.settings.run

    @property
    def timeout(self) -> float:
        return self._session.settings.timeout

    @property
    def allow_pickle(self) -> bool:
        return self._session.settings.allow_pickle

    @property
    def has_retention(self) -> bool:
        """Whether the user has set `keep_last`, `keep_every` or `keep_best`."""
        return bool(self._session.settings.policy.retention.ListFields())

    @property
    def rank(self) -> int:
        """Among the ranks that the Checkpointer acts for."""
        return Group.of(self._session.settings.group).rank

    def gather(self, value: T) -> list[T]:
        """Each rank's value, by rank. It is a collective of the ranks that the Checkpointer acts for."""
        return Group.of(self._session.settings.group).gather(value)

    def from_rank_0(self, work: Callable[[], T]) -> T:
        """What `work` returns on rank 0, where alone it is called. It is a collective too."""
        group = Group.of(self._session.settings.group)
        values = [work() if group.rank == 0 else None]
        if group.size > 1 and group.source:
            dist.broadcast_object_list(values, group.members[0], group.source())
        return cast(T, values[0])

    def act_alone(self) -> None:
        """Have the Checkpointer act for this process alone from now on, for a framework that saves on one rank."""
        self._session.change_settings(group="local", acts_alone=True)

    def act_together(self) -> None:
        """Undo `act_alone`. If a rank has saved alone, all must resume before they save together."""
        if self._session.settings.group == "local":
            self._session.change_settings(group=None, acts_alone=False)

    @contextlib.contextmanager
    def together(self, from_rank_0: Callable[[Any], Any]) -> Iterator[None]:
        """Have a Checkpointer that acts alone act for all ranks in this block. Every rank enters it.

        `from_rank_0` is the framework's broadcast of an object. If rank 0 has saved or resumed alone meanwhile, all
        go on from there.
        """
        if self._session.settings.group != "local":
            yield
            return
        self.act_together()
        try:
            deferring(self._session.writer().rejoin)(from_rank_0)
            yield
        finally:
            self.act_alone()

    @deferring
    def check_can_save(self, remedy: str) -> None:
        """Raise `RunExists` now, and not at the first save, if the run has checkpoints and has not been resumed.

        Every rank that saves calls it. `remedy` is how the framework's users resume, such as "Pass resume=True".
        """
        try:
            self._session.writer().ready_to_save()
        except RunExists:
            raise RunExists(
                f"run {self.run!r} already has checkpoints. {remedy} to continue it, choose another run name, "
                "or make the Checkpointer with start_over=True, which abandons them. Give each fold a run of its own."
            ) from None

    def prepare(self, state: Mapping[Any, Any]) -> None:
        """As `Checkpointer.prepare`, for a state that is only much like the one to be saved. So it raises nothing.

        Call it once the run has been resumed, or is known to start from nothing.
        """
        try:
            self._ckpt.prepare(state)
        except UnsupportedValue as error:
            log.debug("the buffer was not prepared: %s", error)
        except CkptdError as error:
            log.warning("the buffer could not be prepared for the first save: %s", error)

    def find(self, ref: Ref = "latest") -> Found:
        """Look a checkpoint up, and leave the run where it is. Every rank calls it, and all get the same.

        Raises `NotFound`. Unlike `get`, it sees checkpoints that are only in other nodes' buffers.
        It also finds a suspect one, which a `read` of the same ref would refuse.
        """
        return self.read({}, ref, quiet=True)

    def look_up(self, ref: Ref) -> Checkpoint | None:
        """The checkpoint that `find` would find, or `None` if there is none. Every rank calls it."""
        with contextlib.suppress(NotFound):
            return self.find(ref).checkpoint
        return None

    @deferring
    def read(
        self,
        state: MutableMapping[Any, Any],
        ref: Ref = "latest",
        *,
        skip: Iterable[str] = (),
        rest: bool = False,
        run: str | None = None,
        quiet: bool = False,
        cast: bool = False,
    ) -> Found:
        """Fill `state` as `restore` does, but leave the run where it is. Every rank calls it.

        What was read from another `run` is nothing to resume from. A `quiet` read is only a look: it logs no line,
        and does not raise `Unhealthy`.
        """
        request = Request.of(state, ref, run, skip, rest=rest, quiet=quiet, cast=cast)
        return Found(self._session, request, self._read(request))

    def _read(self, request: Request) -> Restored:
        writer = self._session.writer()
        writer.attempts.await_leader()
        return writer.read_together(request)

    def peek(self, ref: Ref, key: str) -> Any:
        """One small top-level value of a checkpoint, or `None` if it lacks that key. Every rank calls it."""
        state = {key: None}
        with contextlib.suppress(StateMismatch):
            self.read(state, ref, quiet=True)
        return state[key]

    @deferring
    def load(self, ref: Ref, *, keys: Iterable[str] | None = None, rank: int = 0) -> dict[Any, Any]:
        """As `Checkpointer.load`, but tensors get back their strides and views, as from `torch.load`."""
        return self._session.reader().load(ref_text(ref), keys, rank, keeps_forms=True)

    @deferring
    def go_back(self, checkpoint: Checkpoint | None) -> None:
        """Continue the run from a checkpoint that may since have been deleted, or with `None` from nothing.

        For a framework that tries again from where it began. Every rank calls it. The next save abandons the others.
        """
        latest = self._read(Request.of({}, "latest", None, (), cast=False, quiet=True))
        parent = pb.Checkpoint(id=checkpoint.id, metadata=spelt(checkpoint.metadata)) if checkpoint else None
        reply = pb.ResolveReply(attempt=latest.reply.attempt, checkpoint=parent)
        self._session.writer().resume(Restored(reply, None, latest.discovery, is_chosen=True))

    @deferring
    def open(self, ref: Ref = "latest") -> PartReader:
        """Resolve `ref`, for a framework that plans by itself which parts to read. Any process may call it, alone."""
        return PartReader(self._session, ref_text(ref))

    def keep_newest(self, count: int | None, prefix: str, *, counting: str | None = None) -> None:
        """Add the framework's limit to retention: keep the newest `count` of the saves with an alias of this prefix.

        The checkpoint with the tag `counting` is one of them. `None` lifts the limit. Every rank calls it.
        """
        limit = None
        if count is not None:
            if not prefix:
                raise ValueError("prefix is empty. Give what the framework's aliases begin with, such as 'epoch-'.")
            tag = names.tag_name(counting) if counting else ""
            rule = pb.KeepNewest(count=whole_number("count", count, 1), prefix=names.tag_name(prefix), counting=tag)
            limit = pb.Retention(keep_newest=rule)
        self._session.change_settings(limit=limit)

    def keep_named(self, marker: str | None = None) -> None:
        """Have retention treat aliases as files: a checkpoint goes once each of its own is released or used again.

        If the user has set rules too, those decide, and this only adds the saves that have the alias `marker`.
        Every rank that saves calls it.
        """
        rule = pb.KeepNamed(marker=names.tag_name(marker) if marker else "")
        self._session.change_settings(limit=pb.Retention(keep_named=rule))

    @deferring
    def release(self, alias: str) -> None:
        """Stop an alias from keeping its checkpoint, for `keep_named`. Rank 0 calls it.

        It counts once this process has made a save, and its newest so far is durable.
        """
        self._session.writer().release_alias(names.alias_name(alias))

    @contextlib.contextmanager
    def listening(self, exit: type[SystemExit] = SystemExit) -> Iterator[Listener]:
        """Answer `ckptd save` and SIGTERM within a block, which every rank enters once the run is resumed or begun.

        SIGTERM ends in `exit`, once the saves are durable. A script that handles it itself is left to do so.
        """

        def stop() -> NoReturn:
            self.finish()
            if self.rank == 0:
                log.info("run %r has stopped on SIGTERM, and its last save is durable.", self.run)
            # The signal's own status, so that neither the script nor its scheduler takes the training for finished.
            raise exit(128 + signal.SIGTERM)

        timing = Timing(deferring(self._session.writer)(), only_unhandled=True)
        with contextlib.closing(timing):
            timing.listen()
            yield Listener(timing, stop)
        if timing.was_signalled:
            stop()

    def finish(self) -> None:
        """`flush`, and wait for retention. For the end of training, where the Checkpointer stays open."""
        self._session.flush(self.timeout, with_retention=True)

    @deferring
    def in_subprocess(self, step: int) -> SubprocessSaver:
        """Count a save of `step` as this rank's, and return what another process of this host needs to make it."""
        return self._session.writer().save_in_subprocess(check_step(step))
