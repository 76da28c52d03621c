"""The client's facade."""

import datetime
import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import TracebackType
from typing import Any, Literal, cast

import torch
import torch.distributed as dist

from ckptd_proto import names, places, spelling, text

from . import _exit, _interrupts
from ._exceptions import CkptdError, from_wire
from ._interrupts import deferring
from ._loading.follow import Follower, Following
from ._loading.load import Wanted, load
from ._loading.run_client import Ref, RunClient, ref_text
from ._loading.tensors import check_selection, tensors
from ._log import log
from ._models import Checkpoint, from_message
from ._ranks.group import Group, GroupChoice, check_choice
from ._ranks.rendezvous import Rendezvous
from ._ranks.stop import Stopper
from ._rpc.connection import Sidecar, check_not_forked
from ._saving.arguments import check_metrics, check_step
from ._saving.handle import Save, check_timeout
from ._session import Session
from ._settings import Best, Policy, as_seconds, flag, whole_number
from ._starts import start_over_word
from ._state.flatten import check_state
from ._state.paths import Prefixes

# How long a save that waits for room keeps a signal handler, which may itself save, from running.
_SAVE_FIRST = 10.0
_LONGEST_TIMEOUT = 365 * 86400.0


def check_fillable(state: object) -> None:
    check_state(state)
    if not isinstance(state, MutableMapping):
        raise TypeError(f"restore assigns into the state, so it must be a dict, not a {type(state).__name__}.")


class Checkpointer:
    """Saves and restores the checkpoints of one run.

    `store` is a folder, or a URL with `s3://`, `gs://` or `az://`; it defaults to `CKPTD_STORE`, then `./checkpoints`.
    `address` (or `CKPTD_ADDRESS`) names a running sidecar. Without one, an embedded sidecar is started.
    `timeout` bounds every wait, in seconds. `process_group` defaults to the default group; "local" means
    this process alone. `allow_pickle` admits objects whose loading runs code.

    `overlap` copies the optimizers' parameters and state beside the next forward and backward pass. Whoever
    writes to those other than through an optimizer's step must first call `wait("copied")` on the save.

    `keep_last`, `keep_every` (steps that are multiples of it) and `keep_best` add up; with none, all is kept.
    `persist_every` flushes only the newest save, at most once in that many seconds. `replicas` keeps copies
    of each shard in other nodes' memory. `compress` shrinks what is stored, losslessly.

    `start_over`, which is True or a word, begins the run again from nothing and leaves what it had aside. `restore`
    still resumes from a checkpoint that was saved with the same value, so a job that is restarted goes on.

    `skip_unhealthy` has whatever reads "latest" take the newest checkpoint that is not suspect. It also has a job
    that keeps crashing after it resumes try the checkpoint before, once.

    Nothing is contacted until first use. An instance can be pickled; use it from one thread at a time.
    """

    def __init__(
        self,
        run: str,
        *,
        store: str | os.PathLike[str] | None = None,
        address: str | None = None,
        transport: Literal["auto", "shm", "stream"] = "auto",
        overlap: bool = False,
        persist_every: float | str | datetime.timedelta | None = None,
        replicas: int = 0,
        compress: bool = False,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | str | None = None,
        start_over: bool | str = False,
        allow_pickle: bool = False,
        timeout: float | str | datetime.timedelta = 600,
        process_group: "dist.ProcessGroup | Literal['local'] | None" = None,
        skip_unhealthy: bool = False,
    ) -> None:
        if transport not in ("auto", "shm", "stream"):
            raise ValueError(f"transport must be 'auto', 'shm' or 'stream', not {transport!r}.")
        timeout = as_seconds("timeout", timeout)
        check_timeout(timeout)
        if timeout == 0:
            raise ValueError("timeout must be more than 0 seconds.")
        address = address or spelling.unquoted(os.environ.get("CKPTD_ADDRESS", ""))
        self._run = names.run_name(run)
        self._address = places.address(address) if address else None
        self._store = None if address and store is None else places.chosen_store(store)
        self._transport = transport
        self._policy = Policy.of(keep_last, keep_every, keep_best, compress, persist_every, replicas)
        self._overlap = flag("overlap", overlap)
        self._start_over = start_over_word(start_over)
        self._skip_unhealthy = flag("skip_unhealthy", skip_unhealthy)
        self._allow_pickle = flag("allow_pickle", allow_pickle)
        self._timeout: float = min(cast(float, timeout), _LONGEST_TIMEOUT)
        self._process_group = check_choice(process_group)
        self._reset()

    def _reset(self) -> None:
        self._live: Session | None = None
        self._stopper: Stopper | None = None
        self._closed = False
        self._pid = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._process_group, dist.ProcessGroup):
            raise TypeError("a Checkpointer with its own process_group can't be pickled. Make one in each process.")
        return {name: value for name, value in vars(self).items() if name not in ("_live", "_stopper")}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)
        self._reset()

    def __repr__(self) -> str:
        where = f"address={self._address!r}" if self._address else f"store={self._store!r}"
        return f"Checkpointer({self._run!r}, {where})"

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finish(error)

    def _session(self) -> Session:
        check_not_forked()
        if self._closed:
            raise CkptdError("this Checkpointer is closed. Make a new one.")
        if self._live is None:
            self._pid = os.getpid()
            sidecar = Sidecar(self._address, self._store, self._timeout)
            run = RunClient(
                sidecar, self._run, self._transport, self._allow_pickle, self._policy.keep_best, self._skip_unhealthy
            )
            self._live = Session(run, self._policy, self._start_over, self._overlap, self._process_group)
        return self._live

    def _reading(self) -> Session:
        """Wait until pending saves reach the sidecar, so that reads see them."""
        session = self._session()
        session.hand_over()
        session.look_at_folders()
        return session

    def _change_settings(self, policy: Policy, group: GroupChoice) -> None:
        self._policy, self._process_group = policy, group
        if self._live:
            self._live.change_settings(policy, group)

    def _writing(self) -> Session:
        """Have the script's end close this Checkpointer, if nothing else does."""
        session = self._session()
        _exit.remember(self._finish)
        return session

    @deferring
    def prepare(self, state: Mapping[Any, Any]) -> None:
        """Allocate and touch the memory for saving `state`, so that the first saves are as quick as later ones.

        Optional. Every rank calls it, best after `restore`; none waits for another.
        """
        check_state(state)
        self._writing().current_saver().prepare(state)

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        persist: bool = False,
        aliases: Iterable[str] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> Save:
        """Copy `state` and return; the sidecar does the rest. Tensors may change at once, but see `overlap`.

        Every rank calls it with the same step. It runs no collective, and waits only for room in the buffer.
        Metrics are numbers, and `metadata` is anything that JSON can hold, such as a config. Both are rank 0's.
        `persist`, or any tag, has it flushed whatever `persist_every` says.
        `aliases` are refs too, but neither have it flushed nor keep it from retention.
        If an earlier save has failed meanwhile, this one is taken and then that error raised.
        """
        step = check_step(step)

        def take() -> Save:
            session = self._writing()
            saver = session.ready_to_save()
            save = saver.save(saver.next_id(step), state, metrics, tags, persist, aliases, metadata)
            session.note_save(save, metrics or ())
            session.raise_earlier_failure(save)
            return save

        return _interrupts.run(take, _SAVE_FIRST)

    @deferring
    def restore(
        self,
        state: MutableMapping[Any, Any],
        ref: Ref = "latest",
        *,
        run: str | None = None,
        skip: Iterable[str] = (),
        rest: bool = False,
        cast: bool = False,
    ) -> Checkpoint | None:
        """Fill `state` from a checkpoint, and continue the run from there. Returns `None` only for a new run.

        Every rank calls it, and all get the same checkpoint or an error. Keys and shapes are checked before
        anything changes. Tensors are filled in place, and plain values are assigned into `state`.
        `skip` lists key paths, such as "loader" or "model/head", that keep their current values.
        `run` names another run of the store to read from, which changes nothing about this one.
        `rest` also adds the saved top-level keys that `state` lacks, with their tensors on the CPU.
        `cast` fills floating tensors from saved ones of another floating dtype, as `load_state_dict` does.
        A suspect checkpoint raises `Unhealthy`, here and in `read`, `load` and `tensors`, unless `ref` is a step or id.
        To take only plain values from an earlier checkpoint, and leave its other keys, does not move the run.
        """
        check_fillable(state)
        asked, other, skipped = ref_text(ref), None if run is None else names.run_name(run), Prefixes("skip", skip)
        session = self._writing()
        agreed = session.read_together(state, asked, other, skipped, flag("rest", rest), cast=flag("cast", cast))
        if other in (None, self._run):
            if agreed.is_glance and agreed.start.deliberate:
                log.info("run %r stays where it is, as no tensor was restored from %r.", self._run, asked)
            else:
                session.resume(agreed)
        return agreed.checkpoint

    @deferring
    def read(
        self,
        state: MutableMapping[Any, Any],
        ref: Ref = "latest",
        *,
        run: str | None = None,
        skip: Iterable[str] = (),
        cast: bool = False,
    ) -> Checkpoint:
        """Fill `state` as `restore` does, but leave the run where it is. Any process may call it, alone.

        It is for evaluators, and for a look at an older checkpoint in the middle of training: the next save
        abandons nothing. Raises `NotFound` if the run has no checkpoints.
        """
        check_fillable(state)
        asked, other, skipped = ref_text(ref), None if run is None else names.run_name(run), Prefixes("skip", skip)
        return self._session().read_alone(state, asked, other, skipped, cast=flag("cast", cast))

    @deferring
    def tensors(
        self, ref: Ref = "latest", *, key: str = "model", dtype: torch.dtype | None = None, rank: int | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the name and the whole CPU tensor of each one below `key`. Any process may call it, alone.

        It holds 128 MiB of them at a time, or one that is larger. Floats of 16 bits or more are cast to `dtype`.
        `rank` says whose to take where the ranks' differ. The checkpoint is open until the iterator ends or is dropped.
        """
        check_selection(key, dtype)
        rank = None if rank is None else whole_number("rank", rank, 0)
        return tensors(self._reading().run, ref_text(ref), key, dtype, rank)

    @deferring
    def follow(
        self,
        *,
        after: Ref | None = None,
        newest_only: bool = False,
        stage: Literal["durable", "buffered"] = "durable",
        timeout: float | str | datetime.timedelta | None = None,
    ) -> Iterator[Checkpoint]:
        """Yield the checkpoints on the run's line, and then each new one. Any process may call it, alone.

        It starts from the oldest, or after the ref `after`, and waits for a run that does not exist yet. It ends when
        none has come for `timeout`. Until then, retention spares the one in hand and all that are yet to come.
        `newest_only` skips ahead, and holds only the one in hand. `stage="buffered"` also yields those that are only
        in the memory of this process's sidecar.
        """
        if stage not in ("durable", "buffered"):
            raise ValueError(f"stage must be 'durable' or 'buffered', not {stage!r}.")
        if (seconds := as_seconds("timeout", timeout)) is not None:
            check_timeout(seconds)
        start = "" if after is None else ref_text(after)
        how = Following(start, flag("newest_only", newest_only), stage == "buffered", seconds)
        session = self._writing()
        session.hand_over()
        follower = Follower(session.run, how)
        session.followers = [*(one for one in session.followers if not one.has_ended), follower.presence]
        return follower

    def should_stop(self, step: int) -> bool:
        """Whether to save and exit. After SIGTERM or SIGUSR1 to any rank, it turns true at one step on all.

        Every rank calls it at each step, from the main thread. The first call installs the signal handlers.
        """
        if self._stopper is None or self._stopper.group.is_outdated:
            _interrupts.run(self._writing)
            rendezvous = Rendezvous(Group.of(self._process_group), f"{self._run}/stop", self._timeout)
            self._stopper = Stopper(rendezvous, self._timeout, before=self._stopper)
        if (stops := self._stopper.should_stop(check_step(step))) and self._live:
            self._live.job.was_stopped = True
        return stops

    def load(self, ref: Ref = "latest", *, keys: Iterable[str] | None = None, rank: int = 0) -> dict[Any, Any]:
        """Return a checkpoint as a new tree of whole CPU tensors. Any process may call it, alone.

        `keys` lists key paths, such as "model" or "optimizer/state", to read instead of everything.
        `rank` says whose per-rank values to return.
        If no restore comes before the first save, that continues from the newest checkpoint that was loaded whole.
        """
        return self._load(ref, keys, rank, keeps_forms=False)

    @deferring
    def _load(self, ref: Ref, keys: Iterable[str] | None, rank: int, *, keeps_forms: bool) -> dict[Any, Any]:
        session, asked = self._reading(), ref_text(ref)
        found, (tree, unread) = load(session.run, asked, Wanted.of(keys, rank, keeps_forms), session.restored)
        if found and found.checkpoint:
            session.note_loaded(found.checkpoint.id, found, deliberate=found.is_deliberate(asked), unread=unread)
        result: dict[Any, Any] = tree
        return result

    @deferring
    def get(self, ref: Ref = "latest") -> Checkpoint:
        """Describe one checkpoint. Any process may call it, alone. Raises `NotFound`."""
        found = self._reading().run.require(ref_text(ref)).checkpoint
        if found.HasField("error") and not found.world_size:
            raise from_wire(found.error.kind, found.error.message)
        return from_message(found)

    @deferring
    def checkpoints(self) -> list[Checkpoint]:
        """Describe all of the run's checkpoints, oldest first. Any process may call it, alone."""
        return self._reading().run.checkpoints()

    def _target(self, ref: Ref) -> tuple[RunClient, str]:
        """Resolve the ref of a checkpoint to change, counting a save that this process has just made."""
        session, asked = self._session(), ref_text(ref)
        session.catch_up(asked)
        return session.run, session.run.require(asked).checkpoint.id

    @deferring
    def tag(self, name: str, ref: Ref = "latest") -> Checkpoint:
        """Set or move a tag. Retention keeps a tagged checkpoint. Any process may call it, alone."""
        name = names.tag_name(name)
        run, id = self._target(ref)
        return run.tag(name, id)

    @deferring
    def untag(self, name: str) -> Checkpoint:
        """Remove a tag, and return the checkpoint that had it. Any process may call it, alone."""
        name, session = names.stored_tag_name(name), self._session()
        session.catch_up(name)
        return session.run.untag(name)

    @deferring
    def record(self, ref: Ref, metrics: Mapping[str, Any]) -> Checkpoint:
        """Add metrics to a checkpoint, or replace some. Any process may call it, alone.

        A NaN is left out, with a warning: it says nothing, and must not hide a value or end the training.
        """
        numbers = check_metrics(metrics)
        run, id = self._target(ref)
        self._session().unscored.note(numbers, of_save=False)
        if nans := [name for name, value in numbers.items() if math.isnan(value)]:
            log.warning("%s of step %d is NaN, so it was not recorded.", text.listing(nans), names.step_of(id))
        numbers = {name: value for name, value in numbers.items() if name not in nans}
        return run.record(id, numbers) if numbers else self.get(id)

    @deferring
    def mark(self, ref: Ref, health: Literal["ok", "suspect"], reason: str = "") -> Checkpoint:
        """Say that a checkpoint is "ok" or "suspect", whatever the checks found. Any process may call it, alone."""
        verdict = names.verdict(health, reason)
        run, id = self._target(ref)
        return run.mark(id, *verdict)

    @deferring
    def delete(self, ref: Ref) -> None:
        """Delete a checkpoint, unless it is the latest, is tagged or is in use. Any process may call it, alone.

        If it or its successor is only buffered, this waits until that is durable.
        """
        run, id = self._target(ref)
        self._session().catch_up("latest")
        run.delete(id)

    @deferring
    def rollback(self, ref: Ref) -> Checkpoint:
        """Make a checkpoint the latest. The running job is fenced, and its next restore gets this one.

        Any process may call it, alone. Later checkpoints stay readable by id until `ckptd prune --abandoned`.
        """
        run, id = self._target(ref)
        done = run.rollback(id)
        self._session().note_rollback()
        return done

    def _patience(self, timeout: float | None) -> float:
        if timeout is None:
            return self._timeout
        check_timeout(timeout)
        return min(timeout, _LONGEST_TIMEOUT)

    @deferring
    def flush(self, timeout: float | None = None) -> None:
        """Wait until the newest save, and every other that is to be flushed, is durable. Raises if one failed."""
        patience = self._patience(timeout)
        if self._live:
            self._live.flush(patience)

    def close(self, timeout: float | None = None) -> None:
        """`flush`, wait for retention, and let go of everything. A script that just ends does this too."""
        patience = self._patience(timeout)
        if self._closed or self._pid != os.getpid():
            return
        try:
            if self._live:
                _interrupts.run(functools.partial(self._live.finish, patience))
        finally:
            self._disconnect()

    def _finish(self, error: BaseException | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif not self._closed and self._pid == os.getpid():
            try:
                if self._live:
                    _interrupts.run(functools.partial(self._live.salvage, error))
            finally:
                self._disconnect()

    def _disconnect(self) -> None:
        self._closed = True
        _exit.forget(self._finish)
        if self._stopper:
            self._stopper.close()
        if self._live:
            _interrupts.run(self._live.close)
