"""The client's facade. It checks the arguments, and leaves the work to its `Session`."""

import datetime
import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import TracebackType
from typing import Any, Literal

import torch
import torch.distributed as dist

from ckptd_common import names, spelling, store_names, text
from ckptd_proto import places

from . import _interrupts, _threads
from ._exceptions import CkptdError
from ._interrupts import deferring
from ._loading.restore import Request
from ._loading.run_client import Ref, described, ref_text
from ._loading.tensors import tensors
from ._log import log
from ._models import Checkpoint
from ._saving.arguments import check_metrics, check_step
from ._saving.handle import Save
from ._session import Session
from ._settings import Best, Settings, as_seconds, flag, interval, patience, policy, start_over_word, whole_number
from ._state.flatten.walk import check_state

# How long a save that waits for room keeps a signal handler, which may itself save, from running.
_SAVE_FIRST = 10.0

_makers: "weakref.WeakKeyDictionary[Save, Checkpointer]" = weakref.WeakKeyDictionary()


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
        if not (timeout := patience(as_seconds("timeout", timeout), 0)):
            raise ValueError("timeout must be more than 0 seconds.")
        if process_group not in (None, "local") and not isinstance(process_group, dist.ProcessGroup):
            raise ValueError(
                f"process_group must be a group that this rank is in, 'local' or None, not {process_group!r}."
            )
        address = address or spelling.unquoted(os.environ.get("CKPTD_ADDRESS", ""))
        settings = Settings(
            run=names.run_name(run),
            address=places.address(address) if address else None,
            store=None if address and store is None else store_names.chosen_store(store),
            transport=transport,
            policy=policy(keep_last, keep_every, keep_best, compress, persist_every, replicas),
            overlap=flag("overlap", overlap),
            start_over=start_over_word(start_over),
            skip_unhealthy=flag("skip_unhealthy", skip_unhealthy),
            allow_pickle=flag("allow_pickle", allow_pickle),
            timeout=timeout,
            group=process_group,
        )
        self._session = Session(settings)

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._session.settings.group, dist.ProcessGroup):
            raise TypeError("a Checkpointer with its own process_group can't be pickled. Make one in each process.")
        return vars(self) | {"_session": self._session.settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _session=Session(state["_session"]))

    def __repr__(self) -> str:
        settings = self._session.settings
        where = f"address={settings.address!r}" if settings.address else f"store={settings.store!r}"
        return f"Checkpointer({settings.run!r}, {where})"

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._session.end(error)

    @deferring
    def prepare(self, state: Mapping[Any, Any]) -> None:
        """Allocate and touch the memory for saving `state`, so that the first saves are as quick as later ones.

        Optional. Every rank calls it, best after `restore`; none waits for another.
        """
        check_state(state)
        self._session.writer().current_saver().prepare(state)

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
        A state that the buffer could never hold is written through, so `save` then waits for the store.
        Metrics are numbers, and `metadata` is anything that JSON can hold, such as a config. Both are rank 0's.
        `persist`, or any tag, has it flushed whatever `persist_every` says.
        `aliases` are refs too, but neither have it flushed nor keep it from retention.
        If an earlier save has failed meanwhile, this one is taken and then that error raised.
        """
        step = check_step(step)
        labels = {"metrics": metrics, "tags": tags, "aliases": aliases, "persist": persist, "metadata": metadata}
        save = _interrupts.run(lambda: self._session.writer().save(step, state, **labels), _SAVE_FIRST)
        _makers[save] = self
        return save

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
        request = Request.of(state, ref, run, skip, rest=rest, cast=cast)
        return self._session.writer().restore(request)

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
        request = Request.of(state, ref, run, skip, cast=cast, alone=True)
        return self._session.reader().read_alone(request)

    @deferring
    def tensors(
        self, ref: Ref = "latest", *, key: str = "model", dtype: torch.dtype | None = None, rank: int | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the name and the whole CPU tensor of each one below `key`. Any process may call it, alone.

        It holds 128 MiB of them at a time, or one that is larger. Floats of 16 bits or more are cast to `dtype`.
        `rank` says whose to take where the ranks' differ. The checkpoint is open until the iterator ends or is dropped.
        """
        rank = None if rank is None else whole_number("rank", rank, 0)
        return tensors(self._session.reader().run, ref_text(ref), key, dtype, rank)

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
        start, seconds = "" if after is None else ref_text(after), patience(as_seconds("timeout", timeout), math.inf)
        newest_only = flag("newest_only", newest_only)
        return self._session.writer().follow(start, seconds, newest_only=newest_only, buffered=stage == "buffered")

    def should_stop(self, step: int) -> bool:
        """Whether to save and exit. After SIGTERM or SIGUSR1 to any rank, it turns true at one step on all.

        Every rank calls it at each step, from the main thread. The first call installs the signal handlers.
        """
        if not _threads.in_main_thread() and not self._session.timing().hears_signals:
            raise CkptdError("call should_stop() from the main thread, as only that one can handle signals.")
        return self._session.timing().should_stop(check_step(step))

    def should_save(self, step: int, *, every: float | str | datetime.timedelta | None = None) -> bool:
        """Whether to save now. It is true at the same step on all ranks, and runs no collective.

        It is true once `every` has passed since the last save, once after each `ckptd save`, and whenever
        `should_stop` is. Every rank calls it at each step. The first call installs the signal handlers.
        """
        return self._session.timing().should_save(check_step(step), interval("every", every))

    @deferring
    def load(self, ref: Ref = "latest", *, keys: Iterable[str] | None = None, rank: int = 0) -> dict[Any, Any]:
        """Return a checkpoint as a new tree of whole CPU tensors. Any process may call it, alone.

        `keys` lists key paths, such as "model" or "optimizer/state", to read instead of everything.
        `rank` says whose per-rank values to return.
        If no restore comes before the first save, that continues from the newest checkpoint that was loaded whole.
        """
        return self._session.reader().load(ref_text(ref), keys, rank, keeps_forms=False)

    @deferring
    def get(self, ref: Ref = "latest") -> Checkpoint:
        """Describe one checkpoint. Any process may call it, alone. Raises `NotFound`."""
        return described(self._session.reader().run.require(ref_text(ref)).checkpoint)

    @deferring
    def checkpoints(self) -> list[Checkpoint]:
        """Describe all of the run's checkpoints, oldest first. Any process may call it, alone."""
        return self._session.reader().run.checkpoints()

    def _id_of(self, ref: Ref) -> str:
        """Resolve the ref of a checkpoint to change, counting a save that this process has just made."""
        self._session.catch_up(asked := ref_text(ref))
        return self._session.run.require(asked).checkpoint.id

    @deferring
    def tag(self, name: str, ref: Ref = "latest") -> Checkpoint:
        """Set or move a tag. Retention keeps a tagged checkpoint. Any process may call it, alone."""
        return self._session.run.tag(names.tag_name(name), self._id_of(ref))

    @deferring
    def untag(self, name: str) -> Checkpoint:
        """Remove a tag, and return the checkpoint that had it. Any process may call it, alone."""
        self._session.catch_up(name := names.stored_tag_name(name))
        return self._session.run.untag(name)

    @deferring
    def record(self, ref: Ref, metrics: Mapping[str, Any]) -> Checkpoint:
        """Add metrics to a checkpoint, or replace some. Any process may call it, alone.

        A NaN is left out, with a warning: it says nothing, and must not hide a value or end the training.
        """
        numbers, id = check_metrics(metrics), self._id_of(ref)
        self._session.writer().unscored.note(numbers, of_save=False)
        if nans := [name for name, value in numbers.items() if math.isnan(value)]:
            log.warning("%s of step %d is NaN, so it was not recorded.", text.listing(nans), names.step_of(id))
        numbers = {name: value for name, value in numbers.items() if name not in nans}
        return self._session.run.record(id, numbers) if numbers else self.get(id)

    @deferring
    def mark(self, ref: Ref, health: Literal["ok", "suspect"], reason: str = "") -> Checkpoint:
        """Say that a checkpoint is "ok" or "suspect", whatever the checks found. Any process may call it, alone."""
        verdict = names.verdict(health, reason)
        return self._session.run.mark(self._id_of(ref), *verdict)

    @deferring
    def delete(self, ref: Ref) -> None:
        """Delete a checkpoint, unless it is the latest, is tagged or is in use. Any process may call it, alone.

        If it or its successor is only buffered, this waits until that is durable.
        """
        id = self._id_of(ref)
        self._session.catch_up("latest")
        self._session.run.delete(id)

    @deferring
    def rollback(self, ref: Ref) -> Checkpoint:
        """Make a checkpoint the latest. The running job is fenced, and its next restore gets this one.

        Any process may call it, alone. Later checkpoints stay readable by id until `ckptd prune --abandoned`.
        """
        return self._session.writer().rollback(self._id_of(ref))

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the newest save, and every other that is to be flushed, is durable. Raises if one failed."""
        self._session.flush(patience(timeout, self._session.settings.timeout))

    def close(self, timeout: float | None = None) -> None:
        """`flush`, wait for retention, and let go of everything. A script that just ends does this too."""
        self._session.end(None, timeout)


def session_of(ckpt: Checkpointer) -> Session:
    """Return what lies beneath a Checkpointer, for the other facade and for the rest of this package."""
    return ckpt._session  # noqa: SLF001


def checkpointer_of(save: Save) -> Checkpointer:
    """Return the one that has made a save."""
    return _makers[save]
