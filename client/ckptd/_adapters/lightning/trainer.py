"""The parts for Lightning's `Trainer`: its callback, its 2D strategy, and what "last" and "best" mean."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from ckptd import Checkpointer, CkptdError
from ckptd.adapter import as_name, check_hooks, numbers_in

from .paths import LAST, LIMITED, RESUMABLE, WEIGHTS_ONLY, CheckpointsByPath, Label, NewRun, is_file, name_of
from .plugin import CheckpointIO

log = logging.getLogger("ckptd")

TESTED = "2.6"
_DROPS_REMEMBERED = 16
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


def _by_path(trainer: "pl.Trainer") -> CheckpointsByPath | None:
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy):
        return strategy.by_path
    plugin = getattr(strategy, "_checkpoint_io", None)
    if not isinstance(plugin, CheckpointIO):
        return None
    if isinstance(strategy, strategies.FSDPStrategy | strategies.ModelParallelStrategy | strategies.DeepSpeedStrategy):
        raise CkptdError(
            f"{type(strategy).__name__} writes its own files and passes the CheckpointIO by. "
            "Use ckptd.lightning.ModelParallelStrategy(ckpt), or DDP."
        )
    return plugin.by_path


class ModelCheckpoint(callbacks.ModelCheckpoint):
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

    @property
    def best_tag(self) -> str:
        return as_name(f"best-{self.monitor}")

    def _by_path(self, trainer: "pl.Trainer") -> CheckpointsByPath:
        if (by_path := _by_path(trainer)) is None:
            raise CkptdError("this ModelCheckpoint needs Trainer(plugins=[ckptd.lightning.CheckpointIO(ckpt)]).")
        return by_path

    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        self._by_path(trainer)
        super().setup(trainer, pl_module, stage)

    def _note_folders(self, trainer: "pl.Trainer") -> None:
        self._shares_run = len({c.dirpath for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)}) > 1

    def on_train_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        super().on_train_start(trainer, pl_module)
        if not trainer.fast_dev_run and (trainer.is_global_zero or isinstance(trainer.strategy, ModelParallelStrategy)):
            self._by_path(trainer).connector.check_can_save('Pass ckpt_path="last" to fit()')

    def state_dict(self) -> dict[str, Any]:
        # Lightning removes a file only after it has saved the next, so that one is counted in ahead.
        going = () if self.save_top_k == -1 else self._written - {*self.best_k_models, self.best_model_path}
        return {**super().state_dict(), "ckptd_dropped": [*self._dropped, *map(self._name, going)]}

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

    def _name(self, path: str) -> str:
        return as_name(os.path.relpath(path, os.path.dirname(self.dirpath) if self._shares_run else self.dirpath))

    def file_exists(self, filepath: Any, trainer: "pl.Trainer") -> bool:
        # Another callback's count too. Under the same name, its checkpoint would go when this one's does.
        return any(filepath in c._written for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint))

    def _save_checkpoint(self, trainer: "pl.Trainer", filepath: str) -> None:
        self._note_folders(trainer)
        paths, ranked = [filepath], self.monitor is not None and filepath in self.best_k_models
        if self.save_last and filepath != self.last_model_path:
            paths.append(self.format_checkpoint_name(self._monitor_candidates(trainer), self.CHECKPOINT_NAME_LAST))
            self._also_last = trainer.global_step
        kinds = [WEIGHTS_ONLY if self.save_weights_only else RESUMABLE]
        if self.save_top_k != -1 and self._by_path(trainer).connector.has_retention:
            kinds.append(LIMITED)
        label = Label(
            aliases=[*map(self._name, paths), *kinds],
            tags=[self.best_tag] if ranked and filepath == self.best_model_path else [],
            metrics=numbers_in(trainer.callback_metrics),
            persist=ranked and self.save_top_k > 0,
        )
        with self._by_path(trainer).labelled(label):
            super()._save_checkpoint(trainer, filepath)
        self._written |= {filepath} - {self.last_model_path}
        self._dropped = tuple(name for name in self._dropped if name not in label.aliases)
        if not self._dropped_again:
            self._dropped_again = True
            for name in self._dropped if trainer.is_global_zero else ():
                self._by_path(trainer).remove(name)

    def _save_last_checkpoint(self, trainer: "pl.Trainer", monitor_candidates: dict[str, Any]) -> None:
        if not self.save_last:
            return
        done, self._also_last = self._also_last == trainer.global_step, None
        previous = self.last_model_path
        self.last_model_path = self.format_checkpoint_name(monitor_candidates, self.CHECKPOINT_NAME_LAST)
        if not done:
            self._save_checkpoint(trainer, self.last_model_path)
        if previous not in ("", self.last_model_path):
            self._remove_checkpoint(trainer, previous)

    def _should_remove_checkpoint(self, trainer: "pl.Trainer", previous: str, current: str) -> bool:
        return previous != current

    def _remove_checkpoint(self, trainer: "pl.Trainer", filepath: str) -> None:
        self._written -= {filepath}
        self._dropped = (*self._dropped[-_DROPS_REMEMBERED:], self._name(filepath))
        if trainer.is_global_zero:
            self._by_path(trainer).remove(self._name(filepath))


class ModelParallelStrategy(strategies.ModelParallelStrategy):
    """Lightning's strategy for FSDP2 and tensor parallelism. Each rank saves its own shards, and any mesh restores."""

    def __init__(self, ckpt: Checkpointer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.by_path = CheckpointsByPath(ckpt)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        # Only for hooks to look at, so nothing is gathered.
        return dict(self.model.state_dict()) if self.model else {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return dict(optimizer.state_dict())

    def _live(self, *, optimizers: bool) -> dict[str, Any]:
        return {"state_dict": self.model} | ({"optimizer_states": list(self.optimizers)} if optimizers else {})

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("ckptd's ModelParallelStrategy takes no storage_options.")
        # As in Lightning's own format, all but the tensors is rank 0's.
        state = (checkpoint if self.is_global_zero else {}) | self._live(optimizers="optimizer_states" in checkpoint)
        self.by_path.save(state, filepath, checkpoint["global_step"])

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path, state = self.broadcast(checkpoint_path), self._live(optimizers=bool(self.optimizers))
        if self.by_path.restore(state, path, skip=["optimizer_states"] * (not self.optimizers)) is None:
            return dict(super().load_checkpoint(path, weights_only))
        return {key: value for key, value in state.items() if key not in ("state_dict", "optimizer_states")}

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.by_path.remove(name_of(filepath))

    def teardown(self) -> None:
        self.by_path.finish()
        super().teardown()


def _parse_path(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def parse(self: Any, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        trainer = self.trainer
        wanted = "best" if ckpt_path is None and model_connected and not model_provided else ckpt_path
        if _by_path(trainer) is None or wanted not in ("last", "best"):
            return stock(self, state_fn, ckpt_path, model_provided, model_connected)
        callback = trainer.checkpoint_callback
        if isinstance(callback, callbacks.ModelCheckpoint) and not isinstance(callback, ModelCheckpoint):
            raise CkptdError(
                f"Lightning's own ModelCheckpoint looks for {wanted!r} among files, and ckptd writes none. "
                "Use ckptd.lightning.ModelCheckpoint."
            )
        if wanted == "best" and isinstance(callback, ModelCheckpoint) and callback.monitor:
            return callback.best_tag
        if wanted == "best" and not getattr(callback, "save_top_k", 0):
            return stock(self, state_fn, ckpt_path, model_provided, model_connected)
        return LAST

    return parse


def _resume(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def resume(self: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        trainer = self.trainer
        if by_path := _by_path(trainer):
            by_path.resuming = trainer.state.fn == "fit"
        try:
            stock(self, checkpoint_path, *args, **kwargs)
        except NewRun:
            # A job that has been saving to files goes on from those.
            ours = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)]
            files = [path for callback in ours for path in callback._find_last_checkpoints(trainer) if is_file(path)]
            path = trainer.strategy.broadcast(max(files, key=os.path.getmtime, default=None))
            if path is None and trainer.state.fn != "fit":
                raise CkptdError("the run has no checkpoints to evaluate.") from None
            if path is None and trainer.is_global_zero:
                log.info("the run has no checkpoints, so training starts from nothing")
            stock(self, path, *args, **kwargs)

    return resume


def install() -> None:
    """Wrap the methods in which Lightning looks for "last" and "best" among files. Other Trainers are left alone."""
    connector: Any = _CheckpointConnector
    check_hooks("lightning", TESTED, connector, "_parse_ckpt_path", "resume_start")
    saving = "_save_checkpoint", "_save_last_checkpoint", "_remove_checkpoint", "_should_remove_checkpoint"
    check_hooks(
        "lightning", TESTED, callbacks.ModelCheckpoint, *saving, "_find_last_checkpoints", "_monitor_candidates"
    )
    connector._parse_ckpt_path = _parse_path(connector._parse_ckpt_path)
    connector.resume_start = _resume(connector.resume_start)
