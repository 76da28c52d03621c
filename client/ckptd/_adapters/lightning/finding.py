"""Where Lightning's checkpoints are, which of them a path stands for, and the load that every strategy ends in."""

import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ckptd import Checkpoint, Checkpointer, StateMismatch
from ckptd.adapter import Found, NoSuchPlace, as_name, job_size

from ..._adapting.files import Files
from . import contents
from .callback import ModelCheckpoint, callbacks_of

# Begins a ref where Lightning wants a path.
PREFIX = "ckptd:"
LAST, LATEST = PREFIX + "last", PREFIX + "latest"
# Each save of a callback's has one of these aliases. Training can go on from those with the first.
KINDS = RESUMABLE, WEIGHTS_ONLY = "resumable", "weights-only"
# The alias by which a callback with a top k keeps its saves from the Checkpointer's own retention.
LIMITED, REQUEUE = "top-k", "slurm-requeue"


def name_of(path: Any) -> str:
    """A path as an alias. Below the working folder it is relative, so that it is the same on every node."""
    text = os.fspath(path)
    if "://" not in text:
        relative = os.path.relpath(text)
        text = os.path.abspath(text) if relative.startswith(os.pardir) else relative
    return as_name(text)


def is_scratch(path: Any) -> bool:
    """Whether it is a hidden file, through which Lightning's launcher and tuner pass weights to themselves."""
    return Path(path).name.startswith(".")


def is_requeue(path: Any) -> bool:
    return re.fullmatch(r"hpc_ckpt_\d+\.ckpt", Path(path).name) is not None


def requested_path(callback: Any) -> str:
    """Where a save on request goes. It is none of the callback's own, and Lightning takes it for a last one."""
    return os.path.join(callback.dirpath, f"{callback.CHECKPOINT_NAME_LAST}-requested{callback.FILE_EXTENSION}")


def is_in_folder(callback: Any, path: Any) -> bool:
    return Files.place_of(path).is_relative_to(Files.place_of(callback.dirpath).resolve())


class TrainerFiles(Files):
    """`Files` that know the Trainer's callbacks. Under Fabric there is no `trainer`."""

    def __init__(self, ckpt: Checkpointer, restart_loaders: bool, write_files: bool | None) -> None:
        super().__init__(ckpt, write_files)
        self.connector.keep_named(LIMITED)
        self.restart_loaders = restart_loaders
        self._trainer: Callable[[], Any] = lambda: None
        # The run's checkpoints when the Trainer began, newest first.
        self.known: list[Checkpoint] = []
        # Whether Lightning's own saving or loading is running, which the plug-in then leaves alone.
        self.is_in_stock = False

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.ckpt, self.restart_loaders, self.write_files)

    def serve(self, trainer: Any) -> None:
        # The Checkpointer may outlive it, and must not keep its model in memory.
        self._trainer = weakref.ref(trainer)

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @property
    def is_resuming(self) -> bool:
        return bool(self.trainer and self.trainer.state.fn == "fit")

    @property
    def callbacks(self) -> list[Any]:
        return [one for one in callbacks_of(self.trainer) if one.dirpath]

    @property
    def on_exception(self) -> list[Path]:
        return [self.place_of(one.ckpt_path) for one in callbacks_of(self.trainer, "OnExceptionCheckpoint")]

    @property
    def is_distributed(self) -> bool:
        return super().is_distributed and not (self.trainer and self.trainer.world_size == 1)

    def _base_of(self, callback: Any) -> str:
        """The folder from which its aliases are spelled. Callbacks in different folders may use the same names."""
        is_shared = len({one.dirpath for one in self.callbacks}) > 1
        return str(os.path.dirname(callback.dirpath) if is_shared else callback.dirpath)

    def alias_of(self, path: Any) -> str:
        """As a callback's save has it."""
        owner = next((one for one in self.callbacks if is_in_folder(one, path)), None)
        return as_name(os.path.relpath(path, self._base_of(owner))) if owner else name_of(path)

    def _is_in_folders(self, place: Path) -> bool:
        return place in self.on_exception or any(is_in_folder(one, place) for one in self.callbacks)

    def saved_by_callbacks(self) -> list[Checkpoint]:
        """Those of `known` that are this Trainer's, and no other fold's. What a moved job's folder held comes last."""
        saved = (one for one in self.known if one.paths and {*KINDS} & {*one.aliases})
        own = ((one, kept) for one in saved for at, kept in self.places_of(one).items() if self._is_in_folders(at))
        return [one for one, _ in sorted(own, key=lambda item: not item[1])]

    @property
    def is_from_format_2(self) -> bool:
        """Whether no callback has saved since an adapter that stored no paths, or since an import."""
        has_paths = any(one.paths and RESUMABLE in one.aliases for one in self.known)
        return not has_paths and not all(one.paths for one in self.known)

    def places_of(self, checkpoint: Checkpoint) -> dict[Path, Sequence[str]]:
        if checkpoint.paths:
            # This Checkpointer's saves from another working folder are another fold's.
            all_places = super().places_of(checkpoint).items()
            return {place: kept for place, kept in all_places if kept or not self.is_own(checkpoint)}
        # Format 2 has an alias for each file name. A new fold gets none of those.
        found: dict[Path, Sequence[str]] = {}
        is_ours = self.trainer and (self.is_from_format_2 or self.saved_by_callbacks())
        is_short = {*KINDS} & {*checkpoint.aliases}
        bases = [self._base_of(one) for one in self.callbacks if is_short and isinstance(one, ModelCheckpoint)]
        for alias in {*checkpoint.aliases} - {*KINDS, LIMITED, REQUEUE} if is_ours else ():
            given = self.place_of(name := alias.replace("|", "/"))
            places = [given] if given in self.on_exception else [self.place_of(Path(at, name)) for at in (*bases, "")]
            if is_requeue(name):
                found[self.place_of(self.trainer.default_root_dir) / given.name] = [alias]
            elif place := next(filter(self._is_in_folders, places), None):
                found[place] = [alias]
        return found

    def _ref_of(self, path: str) -> str | None:
        look_up = self.connector.look_up
        if path == LAST:
            return self.as_newest(RESUMABLE) if look_up(RESUMABLE) else "latest"
        ref = self.find(path if path.startswith(PREFIX) else self.place_of(path), earlier=[name_of(path)])
        if ref or self.connector.from_rank_0(lambda: os.path.exists(path)):
            return ref
        # A callback's checkpoint also goes by its bare name.
        found = None if os.path.dirname(path) else look_up(as_name(path))
        own = (f"{one.id}~0" for one in self.saved_by_callbacks() if as_name(path) in one.aliases)
        return next(own, as_name(path)) if found and {*KINDS} & {*found.aliases} else None

    def restore(self, path: Any, read: Callable[[str], Found]) -> Checkpoint | None:
        """Have `read` read the ref that a path stands for. `None` leaves the path to Lightning. Every rank calls it."""
        if self.is_in_stock or is_scratch(path):
            return None
        with self.together():
            if self.trainer is None:
                self.put_back(only_adds=True)
            ref = self._ref_of(self.connector.from_rank_0(lambda: os.fspath(path)))
            found = read(ref) if ref else None
            # Only `fit` goes back to what it loads.
            self.go_on_from(found if self.is_resuming else None)
        if found and found.checkpoint is None:
            raise NoSuchPlace(f"run {self.connector.run!r} has no checkpoints yet.")
        return found.checkpoint if found else None

    def for_this_job(self, found: Checkpoint, saved: Mapping[str, Any]) -> dict[str, Any]:
        """What was loaded, having checked that no place in the data goes to another number of ranks."""
        loaded = contents.from_saved(saved)
        before, now = job_size(found), dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        is_evaluating = self.trainer and not self.is_resuming
        places = contents.places_in_data(loaded, but_global=self.is_resuming and not self.restart_loaders)
        for place in list(places) if before != now and not is_evaluating else ():
            self.check_may_restart(found.step, before, now)
            place.clear()
        return loaded

    def check_may_restart(self, step: int, before: int, now: int) -> None:
        """For loaders that can't go on with another number of processes."""
        if not self.restart_loaders:
            raise StateMismatch(
                f"step {step} was saved by {before} processes, and on {now} its loaders would skip or repeat samples. "
                "Only a Trainer's one loader can go on, if it has a DistributedSampler in both jobs. "
                "Lightning adds none on one device, and what it adds to a shuffling StatefulDataLoader does not count. "
                f"Resume on {before}, or pass restart_loaders=True to ckptd's CheckpointIO or ModelParallelStrategy "
                "to have them start again."
            )
