"""Reports checkpoints to Ray Train or Tune, and resumes from those that Ray hands back."""

import contextlib
import functools
import shutil
import time
import weakref
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray.train
import ray.tune
import xxhash
from ray.tune.trainable.trainable_fn_utils import _in_tune_session

from ckptd import Checkpoint, Checkpointer, CkptdError, Save, Timeout
from ckptd.adapter import Connector, checkpointer_of, numbers_in
from ckptd_common import names

from ..._adapting.keeper import Keeper, Wait
from . import pointers
from .pointers import Pointer
from .unheard import Unheard

# How long an error waits that may only follow from the script's own, which Ray should show instead.
_LET_PASS_SECONDS = 5.0

_reporters: "weakref.WeakKeyDictionary[Checkpointer, _Reporter]" = weakref.WeakKeyDictionary()


class _Reporter:
    """One Checkpointer's, in one worker of Ray Train or one trial of Tune."""

    def __init__(self, ckpt: Checkpointer) -> None:
        connector, self.is_trial = Connector(ckpt), bool(_in_tune_session())
        self._run, self._is_first = connector.run, connector.rank == 0
        self._storage = storage = (ray.tune if self.is_trial else ray.train).get_context().get_storage()
        folder = storage.trial_fs_path if self.is_trial else storage.experiment_fs_path
        self.keeper = Keeper(ckpt, "ray", folder, pointers.Lister(storage.storage_filesystem, folder, self._run))
        own = f"{folder}/.ckptd-{xxhash.xxh32_hexdigest(self._run.encode())}"
        self._unheard, self._last = Unheard(storage.storage_filesystem, own), ""
        self._scratch = storage.trial_working_directory if self.is_trial else storage.local_working_directory
        if Path(self.keeper.store).is_relative_to(Path(self._scratch).resolve()):
            raise CkptdError(
                f"the store {self.keeper.store} is in Ray's temporary folder, which is the working folder here. "
                "Give the Checkpointer a bucket or a whole path as its store, or set CKPTD_STORE."
            )
        if not self.is_trial:
            self.keeper.after_each_flush(self._await_ray)

    @classmethod
    def of(cls, ckpt: Checkpointer) -> "_Reporter":
        if ckpt not in _reporters:
            _reporters[ckpt] = cls(ckpt)
        return _reporters[ckpt]

    def _await_ray(self, timeout: float) -> None:
        heard = ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED, max(1.0, timeout))
        found = (pointers.read(one.checkpoint.filesystem, one.checkpoint.path) for one in heard)
        self._unheard.forget_up_to(max((one.id for one in found if one and one.run == self._run), default=""))

    def unheard_after(self, last: str, ckpt: Checkpointer) -> list[tuple[str, dict[str, Any]]]:
        """What an earlier job reported in vain, if its checkpoint is still there."""
        self._unheard.forget_up_to(last)
        # This process's own are still on their way.
        if not (reports := {id: one for id, one in self._unheard.read().items() if id > self._last}):
            return []
        ids = [one.id for one in ckpt.checkpoints() if one.id in reports and not one.abandoned]
        for id in ids:
            self.keeper.expect(id)
        return [(id, reports[id]) for id in ids]

    def report(self, id: str, wait: Wait, metrics: Mapping[str, Any]) -> None:
        if id <= self._last:
            raise CkptdError(
                f"step {names.step_of(id)} or a later save has been reported already. "
                "Report each save at most once, and other metrics with Ray's own report."
            )
        self._last, metrics, later = id, dict(metrics), ray.train.CheckpointUploadMode.ASYNC
        if not self._is_first:
            ray.train.report(metrics, checkpoint_upload_mode=later)
            return
        self._unheard.add(id, metrics)
        secured = self.keeper.secure(id, wait, {name: float(value) for name, value in numbers_in(metrics).items()})
        folder = pointers.in_new_folder(Pointer(self.keeper.store, self._run, id, names.step_of(id)), self._scratch)
        if self.is_trial:
            self._report_to_tune(id, secured, metrics, folder)
        else:
            upload, given = functools.partial(self._upload, id, secured), ray.train.Checkpoint.from_directory(folder)
            # A report that is made again must reuse the folder, as Ray never removes one that it has not heard of.
            name = f"checkpoint_{id}_{xxhash.xxh32_hexdigest(self._run.encode())}"
            ray.train.report(metrics, given, name, checkpoint_upload_mode=later, checkpoint_upload_fn=upload)

    def _report_to_tune(self, id: str, secured: Future[None], metrics: dict[str, Any], folder: str) -> None:
        """Tune takes a checkpoint only with its report, so this waits for the store."""
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder)
            secured.result()
            # Also if the call ends the trial.
            stack.callback(lambda: self.keeper.tidy(id).result())
            stack.callback(self._unheard.forget_up_to, id)
            ray.tune.report(metrics, checkpoint=ray.tune.Checkpoint.from_directory(folder))

    def _upload(self, id: str, secured: Future[None], given: Any, name: str) -> Any:
        """Ray calls it on a thread of its own, while training goes on."""
        if secured.exception() and not self.keeper.is_open:
            time.sleep(_LET_PASS_SECONDS)
        secured.result()
        uploaded = self._storage.persist_current_checkpoint(given, name)
        self.keeper.tidy(id)
        return uploaded


def report(save: Save, metrics: Mapping[str, Any]) -> None:
    """Use it in place of `ray.train.report` or `ray.tune.report`. Every rank calls it, before its next save.

    Ray hears of the checkpoint once that is durable. Under Ray Train, training goes on meanwhile.
    """
    if not isinstance(save, Save):
        raise TypeError(
            f"this needs what Checkpointer.save returns, not a {type(save).__name__}: report(save, metrics)."
        )
    reporter = _Reporter.of(checkpointer_of(save))
    # So that persist_every does not pass it over.
    with contextlib.suppress(Timeout):
        save.wait(timeout=0)
    reporter.report(save.checkpoint.id, save.wait, metrics)


def restore(ckpt: Checkpointer, state: MutableMapping[Any, Any], **options: Any) -> Checkpoint | None:
    """As `ckpt.restore(state, **options)`, but in step with Ray. Every rank calls it.

    If Ray hands over another run's checkpoint, as population-based training does, the run begins again from that.
    """
    reporter = _Reporter.of(ckpt)
    given = (ray.tune if reporter.is_trial else ray.train).get_checkpoint()
    last, connector = pointers.pointer(given) if given else None, Connector(ckpt)
    if last and last.run != connector.run:
        connector.go_back(None)
        return ckpt.restore(state, last.id, run=last.run, **options)
    found = ckpt.restore(state, **options)
    if last and not found:
        # It raises if the store has changed, where training would silently start from nothing.
        ckpt.get(last.id)
    for id, metrics in connector.from_rank_0(lambda: reporter.unheard_after(last.id if last else "", ckpt)):
        reporter.report(id, functools.partial(reporter.keeper.wait_for, id), metrics)
    return found
