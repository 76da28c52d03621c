"""Lightning's `ModelCheckpoint`, with aliases in place of files."""

import contextlib
import functools
import os
import sys
from typing import Any

from ckptd import CkptdError
from ckptd.adapter import as_name, numbers_in

from . import packages, resuming
from .paths import LIMITED, RESUMABLE, WEIGHTS_ONLY, CheckpointsByPath, Label

_DROPS_REMEMBERED = 16
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
_Stock: Any = packages.pl.callbacks.ModelCheckpoint


@functools.cache
def _for_both(cls: type, other: Any) -> type:
    """A class that the other package's Trainer takes for a callback of its own too."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_made_from": cls}
    return type(cls.__name__, (cls, other.callbacks.ModelCheckpoint), names)


class ModelCheckpoint(_Stock):
    """Takes the arguments of Lightning's. It needs ckptd's `CheckpointIO` or `ModelParallelStrategy`."""

    last_model_path: str
    _written: frozenset[str] = frozenset()
    # Names whose deletion a crash may have cut short, and whether this launch has asked for it again.
    _dropped: tuple[str, ...] = ()
    _dropped_again = True
    # Whether another callback has another folder, and so may use the same file names.
    _shares_run = False
    # The step of the last save that also counts as last.ckpt, until the callback asks for that.
    _also_last: int | None = None

    # The aliases that earlier launches have used, if all of them are to stay.
    _taken: frozenset[str] = frozenset()
    # The alias that `fit` was told to go on from. Lightning never removes that one.
    _resumed_from: str | None = None

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        other = packages.other()
        return object.__new__(_for_both(cls, other) if other and not issubclass(cls, other.Callback) else cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return packages.blank, (vars(type(self)).get("_made_from", type(self)),), *super().__reduce_ex__(2)[2:]

    @property
    def best_tag(self) -> str:
        return as_name(f"best-{self.monitor}")

    def _by_path(self, trainer: Any) -> CheckpointsByPath:
        if (by_path := resuming.by_path_of(trainer)) is None:
            raise CkptdError("this ModelCheckpoint needs Trainer(plugins=[ckptd.lightning.CheckpointIO(ckpt)]).")
        return by_path

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._by_path(trainer)
        super().setup(trainer, pl_module, stage)

    def note_folders(self, trainer: Any) -> None:
        self._shares_run = len({callback.dirpath for callback in resuming.own_callbacks(trainer)}) > 1

    def _prepare_buffer(self, trainer: Any, saving: Any) -> None:
        """Once for all callbacks. Lightning's own checkpoint can't be made without running the user's hooks."""
        active = [c for c in resuming.own_callbacks(trainer) if c.save_top_k != 0 or c.save_last]
        if active and active[0] is self:
            optimizers = [] if all(c.save_weights_only for c in active) else list(trainer.optimizers)
            if saving:
                saving.prepare(optimizers)
            else:
                state = {"state_dict": trainer.lightning_module, "optimizer_states": optimizers}
                self._by_path(trainer).connector.prepare(state)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        by_path, saving = self._by_path(trainer), getattr(trainer.strategy, "ckptd_saving", None)
        if not trainer.fast_dev_run and (trainer.is_global_zero or saving):
            with saving.together() if saving else contextlib.nullcontext():
                by_path.connector.check_can_save('Pass ckpt_path="last" to fit()')
                self._prepare_buffer(trainer, saving)
        self.note_folders(trainer)
        self._resumed_from = self.alias_of(trainer.ckpt_path) if self.is_in_folder(trainer.ckpt_path or "") else None
        if self.save_top_k == -1 and not trainer.fast_dev_run:
            self._taken = trainer.strategy.broadcast(by_path.aliases() if trainer.is_global_zero else None)

    def state_dict(self) -> dict[str, Any]:
        # Lightning removes a file only after it has saved the next, so that one is counted in ahead.
        going = () if self.save_top_k == -1 else self._written - {*self.best_k_models, self.best_model_path}
        return {
            **super().state_dict(),
            "ckptd_dropped": [*self._dropped, *sorted(set(map(self.alias_of, going)) - {self._resumed_from})],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Move the saved paths into this launch's folder. Lightning itself would forget the top k if that differs."""

        def moved(path: str) -> str:
            return path and os.path.join(self.dirpath or "", os.path.relpath(path, state_dict["dirpath"]))

        if state_dict.get("dirpath") not in (None, self.dirpath):
            scores = {moved(path): score for path, score in state_dict["best_k_models"].items()}
            state_dict = state_dict | {key: moved(state_dict[key]) for key in _PATHS}
            state_dict |= {"dirpath": self.dirpath, "best_k_models": scores}
        super().load_state_dict(state_dict)
        self._written = frozenset(self.best_k_models)
        self._dropped, self._dropped_again = tuple(state_dict.get("ckptd_dropped", ())), False

    def is_in_folder(self, path: Any) -> bool:
        folder, path = (p if "://" in p else os.path.realpath(p) for p in map(os.fspath, (self.dirpath, path)))
        return bool(path.startswith(folder.rstrip("/") + "/"))

    def alias_of(self, path: Any) -> str:
        """For a path in its folder."""
        return as_name(os.path.relpath(path, os.path.dirname(self.dirpath) if self._shares_run else self.dirpath))

    def file_exists(self, filepath: Any, trainer: Any) -> bool:
        # Another callback's count too. Under the same name, its checkpoint would go when this one's does.
        is_written = any(filepath in callback._written for callback in resuming.own_callbacks(trainer))
        return is_written or self.alias_of(filepath) in self._taken

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        self.note_folders(trainer)
        paths, ranked = [filepath], self.monitor is not None and filepath in self.best_k_models
        if self.save_last and filepath != self.last_model_path:
            paths.append(self.format_checkpoint_name(self._monitor_candidates(trainer), self.CHECKPOINT_NAME_LAST))
            self._also_last = trainer.global_step
        kinds = [WEIGHTS_ONLY if self.save_weights_only else RESUMABLE]
        if self.save_top_k != -1 and self._by_path(trainer).connector.has_retention:
            kinds.append(LIMITED)
        label = Label(
            aliases=[*map(self.alias_of, paths), *kinds],
            tags=[self.best_tag] if ranked and filepath == self.best_model_path else [],
            metrics=numbers_in(trainer.callback_metrics),
            persist=(ranked and self.save_top_k > 0) or sys.exc_info()[0] is not None,
            folder=os.fspath(self.dirpath),
        )
        with self._by_path(trainer).labelled(label):
            super()._save_checkpoint(trainer, filepath)
        self._written |= {filepath} - {self.last_model_path}
        self._dropped = tuple(name for name in self._dropped if name not in label.aliases)
        if not self._dropped_again:
            self._dropped_again = True
            for name in self._dropped if trainer.is_global_zero else ():
                self._by_path(trainer).remove(name)

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Any]) -> None:
        if not self.save_last:
            return
        done, self._also_last = self._also_last == trainer.global_step, None
        previous = self.last_model_path
        self.last_model_path = self.format_checkpoint_name(monitor_candidates, self.CHECKPOINT_NAME_LAST)
        if not done:
            self._save_checkpoint(trainer, self.last_model_path)
        if previous not in ("", self.last_model_path):
            self._remove_checkpoint(trainer, previous)

    def _should_remove_checkpoint(self, trainer: Any, previous: str, current: str) -> bool:
        return previous != current and self.alias_of(previous) != self._resumed_from

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        self._written -= {filepath}
        self._dropped = (*self._dropped[-_DROPS_REMEMBERED:], self.alias_of(filepath))
        if trainer.is_global_zero:
            self._by_path(trainer).remove(self.alias_of(filepath))
