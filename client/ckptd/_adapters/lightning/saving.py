"""The save that every strategy ends in."""

import os
import sys
from collections.abc import Callable, Mapping, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ckptd.adapter import numbers_in, own_code

from . import contents
from .answering import answering
from .callback import KNOWN, ModelCheckpoint, best_tag, has_own_saving, held_by, next_last
from .finding import (
    LIMITED,
    REQUEUE,
    RESUMABLE,
    WEIGHTS_ONLY,
    TrainerFiles,
    is_in_folder,
    is_requeue,
    name_of,
    requested_path,
)

_STEP_KEYS = ("global_step", "step", "step_count", "iter_num", "iteration")
# Makes this rank's state from rank 0's values. It is `None` where rank 0 saves without the others.
_StateOf = Callable[[dict[str, Any]], dict[str, Any]] | None


@dataclass
class _Plan:
    """What rank 0 makes of a save. Other ranks may have formatted another file name."""

    path: str
    step: int | None
    aliases: list[str]
    tags: tuple[str, ...] = ()
    persist: bool = False
    reader: str = ""
    # The number of the callback that saves, and the `last.ckpt` that it will make of this same checkpoint next.
    owner: int | None = None
    last: str | None = None


class SavingFiles(TrainerFiles):
    """One plug-in's. Only the thread that trains uses it."""

    # The paths that the callbacks had at the last save.
    _held: Set[str] = frozenset()

    def begin_training(self, plugin: Any, way: Any) -> AbstractContextManager[None] | None:
        """Before all epochs, once the callbacks have their state. Returns a context for those.

        `way` is what has taken over the strategy's save.
        """
        trainer, self._held = self.trainer, held_by(self.callbacks)
        # The tuner's trials have no callbacks.
        if (active := [one for one in self.callbacks if one.save_top_k or one.save_last]) and not trainer.fast_dev_run:
            with self.together():
                self.connector.check_can_save('Pass ckpt_path="last" to fit()')
                if trainer.ckpt_path is None:
                    self.go_on_from(None)
                if way:
                    # Lightning's own checkpoint can't be made without running the user's hooks.
                    way.prepare([] if all(one.save_weights_only for one in active) else list(trainer.optimizers))
        self._make_real(way, self._held, plugin.reader)
        return answering(self, active[0]) if active and not trainer.fast_dev_run else None

    def end_training(self, way: Any) -> None:
        """Before the end of training, where callbacks copy or upload the best checkpoint."""
        own = (own_code(one, ("on_train_end", "on_fit_end"), KNOWN) for one in self.trainer.callbacks)
        self._make_real(way, {one.best_model_path for one in self.callbacks} - {""}, next(filter(None, own), ""))

    def _make_real(self, way: Any, paths: Set[str], reader: str) -> None:
        # Only a sharded strategy's first save shows whether it makes files or folders.
        if self.trainer.is_global_zero and not hasattr(way, "load_checkpoint"):
            self.fill_in(paths, reader, contents.from_saved)

    def _plan(self, checkpoint: Mapping[str, Any], path: str, is_alone: bool) -> _Plan:
        step = next((checkpoint[key] for key in _STEP_KEYS if type(checkpoint.get(key)) is int), None)
        plan = _Plan(path, step, [name_of(path)])
        is_fitting, is_failing = self.is_resuming and self.trainer.state.status != "finished", sys.exc_info()[0]
        kind = RESUMABLE if contents.OPTIMIZERS in checkpoint else WEIGHTS_ONLY
        owners = [one for one in self.callbacks if path in held_by([one])]
        owners += [one for one in self.callbacks if is_failing and one.save_on_exception and is_in_folder(one, path)]
        if is_requeue(path) or self.place_of(path) in self.on_exception:
            plan.aliases, plan.persist = [*plan.aliases, REQUEUE if is_requeue(path) else kind], True
        elif path in map(requested_path, self.callbacks):
            plan.aliases, plan.persist = [self.alias_of(path), kind], True
        elif is_fitting and (owner := next(iter(owners), None)):
            is_ranked = owner.monitor is not None and path in owner.best_k_models
            is_limited = owner.save_top_k != -1 and self.connector.has_retention
            plan.aliases = [self.alias_of(path), kind, *[LIMITED] * is_limited]
            plan.tags = (best_tag(owner),) if is_ranked and path == owner.best_model_path else ()
            plan.persist = bool(is_failing) or (is_ranked and owner.save_top_k > 0)
            plan.owner, last = self.callbacks.index(owner), next_last(owner)
            is_shared = isinstance(owner, ModelCheckpoint) and not (is_alone or self.has_files(last or ""))
            # The other ranks must know of a new link, or their version counters would not stop where rank 0's does.
            is_link = owner.save_last == "link" and (last == owner.last_model_path or not is_alone)
            plan.last = last if last != path and (is_shared or is_link) else None
        elif self.trainer:
            plan.reader = "the code that calls save_checkpoint"
        return plan

    def take(self, checkpoint: Any, path: Any, reader: str, write: Callable[[str], None], state_of: _StateOf) -> None:
        """Save what Lightning would write to `path`. `write` does that, if the real file is wanted."""
        is_alone = state_of is None and self.is_distributed
        plan = self.connector.from_rank_0(lambda: self._plan(checkpoint, os.fspath(path), is_alone))
        writing, is_first = self.begin(plan.path, reader=reader or plan.reader), self.connector.rank == 0
        if writing.writes_files:
            write(plan.path)
            if is_first:
                self.fill_in(held_by(self.callbacks), reader, None if os.path.isdir(plan.path) else contents.from_saved)
        values = dict(checkpoint) if is_first else {}
        also = self._share_with_last(plan, values, writing.writes_files)
        state = (state_of or dict)(contents.to_save(values, self.connector.allow_pickle))
        metrics = None if plan.owner is None else numbers_in(self.trainer.callback_metrics)
        going = [] if plan.owner is None else self._going(plan.owner)
        labels = {"aliases": plan.aliases, "tags": plan.tags, "persist": plan.persist, "metrics": metrics}
        save = self.save(writing, plan.step, state, also, going, **labels)
        if REQUEUE in plan.aliases:
            # Lightning has the job killed next, and Slurm may start it on another node.
            save.wait()

    def _share_with_last(self, plan: _Plan, values: dict[str, Any], writes_files: bool) -> list[str]:
        """Returns the further path of this save, if `last.ckpt` is to be the same checkpoint."""
        if plan.owner is None or plan.last is None:
            return []
        if (owner := self.callbacks[plan.owner]).save_last != "link":
            if writes_files:
                return []
            owner.covered = plan.last, self.trainer.global_step
            if state := values.get("callbacks", {}).get(owner.state_key):
                values["callbacks"] = values["callbacks"] | {owner.state_key: state | {"last_model_path": plan.last}}
        # Or it would take the note there for another callback's, and go on to last-v1.ckpt.
        owner.last_model_path = plan.last
        plan.aliases.insert(1, self.alias_of(plan.last))
        return [plan.last]

    def _going(self, number: int) -> list[str]:
        """The paths that this callback will remove once it has saved. It never removes the one that `fit` began at."""
        owner, before, self._held = self.callbacks[number], self._held, held_by(self.callbacks)
        began_at = self.trainer.ckpt_path and self.place_of(self.trainer.ckpt_path)
        dropped = () if owner.save_top_k == -1 or has_own_saving(owner) else before - self._held
        return [path for path in dropped if is_in_folder(owner, path) and self.place_of(path) != began_at]
