"""What `ckpt_path` means. Lightning looks it up before the ranks have met, and so before the notes can be put back."""

import contextlib
import functools
import importlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ckptd import CkptdError
from ckptd.adapter import check_hooks

from ..._adapting.files import load_noted
from ..._adapting.overrides import stand_in_for
from ..._log import log
from . import contents, packages, takeover
from .callback import ModelCheckpoint, best_tag
from .finding import KINDS, LAST, LATEST, PREFIX, RESUMABLE, TrainerFiles, is_requeue

_TESTED = "2.6"
# Lightning's own way to look a `ckpt_path` up.
_LookUp = Callable[[Any], Any]
_ELSEWHERE = f" It has some from other folders. If the job's folder changes at each launch, pass ckpt_path={LAST!r}."


def _stay_in_folder(files: TrainerFiles, callback: Any, given: Any) -> None:
    """Lightning names a new folder after the logger's version at each launch. Go on in the one that has been used."""
    logger, stock = files.trainer.logger, packages.package_of(files.trainer).loggers
    # These two count their launches, so a version that is a word was chosen by the script.
    may_count = isinstance(logger, stock.CSVLogger | stock.TensorBoardLogger)
    if not logger or (may_count and type(logger.version) is str):
        return
    *launches, version, name = files.place_of(callback.dirpath).parts
    # What this process has trained is another fold.
    known = [one for one in files.known if {*KINDS} & {*one.aliases} and not (files.is_resuming and files.is_own(one))]
    places = [place for one in known if one.paths for place in files.places_of(one)]
    if known and not places:
        places = [files.place_of(files.connector.peek(known[0], contents.FOLDER_KEY) or "")]
    below = (place.parts[len(launches) :] for place in places if place.is_relative_to(Path(*launches)))
    used = list(dict.fromkeys(parts[0] for parts in below if parts[1:2] == (name,)))
    if used and version not in used:
        # Such a number may be a fold's, or have been counted before ckptd was imported.
        is_in_doubt = may_count and not hasattr(logger, "has_counted")
        if (used[1:] or is_in_doubt) and given == "last":
            raise CkptdError(f"the run was saved in {used}. Give each fold a dirpath, or pass ckpt_path={LAST!r}.")
        if not is_in_doubt:
            callback.dirpath = os.path.join(os.path.dirname(os.path.dirname(callback.dirpath)), used[0], name)


def _later_file(files: TrainerFiles, step: int) -> str | None:
    """A real `last.ckpt` that is further on than `step`, as the job has run without ckptd for a while."""
    found = (file for one in files.callbacks for file in Path(one.dirpath).glob(f"{one.CHECKPOINT_NAME_LAST}*"))
    # To open a note would pass for the script's own reading of it.
    for file in filter(files.has_files, found):
        # Whatever does not open is no checkpoint.
        with contextlib.suppress(Exception):
            values = file / "meta.pt" if file.is_dir() else file
            if torch.load(values, "meta", weights_only=True, mmap=True)["global_step"] > step:
                return str(file)
    return None


def _last(files: TrainerFiles, given: Any, as_stock: _LookUp) -> Any:
    """Lightning's own callback gets Lightning's own answer. ckptd's needs no `save_last`."""
    trainer, is_ref = files.trainer, given in (LAST, LATEST)
    if files.known and (is_ref or files.is_from_format_2 or not (files.callbacks or files.on_exception)):
        return given if is_ref else LAST
    own = [one for one in files.saved_by_callbacks() if RESUMABLE in one.aliases]
    # Where the job writes real files, a later one is of a save that was lost or rolled back.
    if own and not files.wants_files(trainer.strategy.checkpoint_io.reader):
        step = files.connector.peek(own[0], "global_step") or own[0].step
        if file := trainer.strategy.broadcast(_later_file(files, step) if trainer.is_global_zero else None):
            remedy = f"To go on from it, rename it and pass its path. Otherwise remove it, or pass ckpt_path={LAST!r}."
            raise CkptdError(f"{file} is further on than the run's last checkpoint, of step {step}. {remedy}")
    is_stock = not (own and any(isinstance(one, ModelCheckpoint) for one in files.callbacks))
    found = trainer.strategy.broadcast(as_stock("last")) if is_stock else None
    if found and not files.is_another_runs(found):
        return found
    if own and (found or not is_stock):
        return PREFIX + files.as_newest(f"{own[0].id}~0")
    text = f"run {files.connector.run!r} has no last checkpoint for this Trainer"
    remedy = _ELSEWHERE if any(RESUMABLE in one.aliases and one not in own for one in files.known) else ""
    if not files.is_resuming:
        raise CkptdError(f"{text} to evaluate.{remedy}")
    if files.known and trainer.is_global_zero:
        log.info("%s, so training starts from nothing.%s", text, remedy)
    files.go_on_from(None)
    return None


def _best(files: TrainerFiles, given: Any, as_stock: _LookUp) -> Any:
    """In a new process, the callback does not know its best yet."""
    callback = files.trainer.checkpoint_callback
    if not (isinstance(callback, ModelCheckpoint) and files.known and callback.save_top_k) or callback.best_model_path:
        return as_stock("best")
    if callback.monitor is None:
        return _last(files, given, as_stock)
    own = [one for one in files.saved_by_callbacks() if not math.isnan(one.metrics.get(callback.monitor, math.nan))]
    if not own or any(best_tag(callback) in one.tags for one in own):
        return PREFIX + best_tag(callback)
    # Another fold has taken the tag.
    choose = min if callback.mode == "min" else max
    return f"{PREFIX}{choose(reversed(own), key=lambda one: one.metrics[callback.monitor]).id}~0"


def _choose(files: TrainerFiles, given: Any, as_stock: _LookUp) -> Any:
    trainer = files.trainer
    if given is None and not files.is_resuming:
        return as_stock(None)
    files.known = files.listed()
    # Without a path, Lightning still resumes after a requeue or an exception.
    if given or files.on_exception or packages.fabric_part("plugins.environments").SLURMEnvironment.detect():
        for callback in (one for one in files.callbacks if getattr(one, "has_default_folder", False)):
            _stay_in_folder(files, callback, given)
    folders = [files.place_of(at) for at in (trainer.default_root_dir, *(one.dirpath for one in files.callbacks))]
    files.put_back([*folders, *(path.parent for path in files.on_exception)], only_adds=not files.is_resuming)
    if given in ("last", LAST, LATEST):
        return _last(files, given, as_stock)
    found = trainer.strategy.broadcast(_best(files, given, as_stock) if given == "best" else as_stock(given))
    is_last = given is None and files.on_exception and not (found and (is_requeue(found) or found == trainer.ckpt_path))
    return _last(files, given, as_stock) if is_last else found


def _select_later(
    stock: Any, self: Any, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool
) -> Any:
    def as_stock(path: Any) -> Any:
        return stock(self, state_fn, path, model_provided, model_connected)

    if not isinstance(files := getattr(self.trainer.strategy.checkpoint_io, "files", None), TrainerFiles):
        return as_stock(ckpt_path)
    takeover.take_over(self.trainer)
    is_best = model_connected and not (ckpt_path or model_provided or self.trainer.ckpt_path)
    return functools.partial(_choose, files, "best" if is_best else ckpt_path, as_stock)


def _resume_start(stock: Any, self: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
    if callable(checkpoint_path):
        with self.trainer.strategy.checkpoint_io.files.together():
            checkpoint_path = checkpoint_path()
    stock(self, checkpoint_path, *args, **kwargs)


def _load_file(stock: Any, path: Any, map_location: Any = None, **kwargs: Any) -> Any:
    """For `load_from_checkpoint`."""
    if not isinstance(path, str | os.PathLike) or (saved := load_noted(path)) is None:
        return stock(path, map_location=map_location, **kwargs)
    loaded = contents.from_saved(saved, to_construct=True)
    if isinstance(map_location, str | torch.device) and contents.WEIGHTS in loaded:
        move = packages.fabric_part("utilities").move_data_to_device
        loaded[contents.WEIGHTS] = move(loaded[contents.WEIGHTS], map_location)
    return loaded


def _count(stock: Any, logger: Any) -> Any:
    logger.has_counted = True
    return stock(logger)


@functools.cache
def _install_in(package: Any) -> None:
    packages.load(name := package.__name__)
    connector = importlib.import_module(f"{name}.trainer.connectors.checkpoint_connector")._CheckpointConnector
    stand_ins: list[tuple[Any, str, Any]] = [
        (connector, "_select_ckpt_path", _select_later),
        (connector, "resume_start", _resume_start),
        (importlib.import_module(f"{name}.core.saving"), "pl_load", _load_file),
        (package.loggers.CSVLogger, "_get_next_version", _count),
        (package.loggers.TensorBoardLogger, "_get_next_version", _count),
    ]
    check_hooks(name.partition(".")[0], _TESTED, package.callbacks.ModelCheckpoint, "_save_checkpoint")
    for owner, hook, stand_in in stand_ins:
        check_hooks(name.partition(".")[0], _TESTED, owner, hook)
        stand_in_for(owner, hook, stand_in)


def install() -> None:
    """Wrap what looks up `ckpt_path` and what opens a file, in each package in use. Other Trainers are left alone."""
    for package in filter(None, (packages.pl, packages.other())):
        _install_in(package)
