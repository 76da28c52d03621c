"""Lightning's checkpoint files as a run's checkpoints, each known by its path."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.data import AttributeDict

from ckptd import Checkpoint, Checkpointer, NotFound
from ckptd.adapter import Connector, as_name

# Begins a ref where Lightning wants a path.
_PREFIX = "ckptd:"
LATEST = _PREFIX + "latest"
# Stands for ckpt_path="last". Its alias is on every save of a callback's that training could go on from.
LAST, RESUMABLE = _PREFIX + "last", "resumable"
# The alias of every other save of a callback's.
WEIGHTS_ONLY = "weights-only"
# The alias by which a callback with a top k keeps its saves from the Checkpointer's own retention.
LIMITED = "top-k"
_STEP_KEYS = ("global_step", "step", "step_count", "iter_num", "iteration")


class _NoSuchFile(NotFound, FileNotFoundError):
    """Also the error that scripts written for files expect."""


class NewRun(_NoSuchFile):
    """There is nothing to resume from."""


@dataclass(frozen=True)
class Label:
    """What a callback knows of the save that it is about to ask for."""

    aliases: Sequence[str]
    tags: Sequence[str] = ()
    metrics: Mapping[str, Any] = field(default_factory=dict)
    persist: bool = False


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


def is_file(path: Any) -> bool:
    return bool(not os.fspath(path).startswith(_PREFIX) and get_filesystem(path).exists(path))


class CheckpointsByPath:
    """Saves, finds and removes by path. The plug-in and the strategy each have one."""

    def __init__(self, ckpt: Checkpointer) -> None:
        self.ckpt, self.connector = ckpt, Connector(ckpt)
        self.label: Label | None = None
        # Whether training goes on from what is being loaded. Otherwise later checkpoints stay on the line.
        self.resuming = False
        # Whether it has been pickled for other processes, which have then saved to the run.
        self._was_sent = False
        self._has_saved = False
        self._step = 0
        self.connector.keep_named(LIMITED)
        torch.serialization.add_safe_globals([AttributeDict])

    def __reduce__(self) -> tuple[type, tuple[Checkpointer]]:
        # For the processes that Lightning spawns, which then move the run on.
        self._was_sent = True
        return type(self), (self.ckpt,)

    @contextlib.contextmanager
    def labelled(self, label: Label) -> Iterator[None]:
        self.label = label
        try:
            yield
        finally:
            self.label = None

    def save(self, state: Mapping[str, Any], path: Any, step: int | None) -> None:
        label = self.label or Label([name_of(path)])
        if self._was_sent and self.label is None:
            self._was_sent, self._step = False, self.connector.find().resume()
        if step is None:
            step = next((state[key] for key in _STEP_KEYS if type(state.get(key)) is int), self._step + 1)
        self._step, self._has_saved = max(step, self._step), True
        self.ckpt.save(
            self._step, state, metrics=label.metrics, tags=label.tags, aliases=label.aliases, persist=label.persist
        )

    def remove(self, name: str) -> None:
        if self._has_saved:
            self.connector.release(name)
        else:
            # With no save of its own to wait for, it is a plain request to delete.
            with contextlib.suppress(NotFound):
                self.ckpt.delete(name)

    def restore(self, state: dict[str, Any], path: Any, skip: Sequence[str] = ()) -> Checkpoint | None:
        """Returns `None` if the run has no such checkpoint, but there is such a file. Raises `NewRun`."""
        if (ref := self._find(os.fspath(path))) is None:
            return None
        found = onward = self.connector.read(state, ref, skip=skip, rest=True)
        if not self.resuming:
            onward = self.connector.find()
        elif ref == RESUMABLE:
            # What was saved by hand at the same step is not trained over again, so it stays on the line.
            latest = self.connector.find()
            if latest.checkpoint and found.checkpoint and latest.checkpoint.step == found.checkpoint.step:
                onward = latest
        self._step = onward.resume()
        return found.checkpoint

    def _look_up(self, ref: str) -> Checkpoint | None:
        with contextlib.suppress(NotFound):
            return self.connector.find(ref).checkpoint
        return None

    def _find_newest(self, path: str) -> str:
        latest = self.connector.find()
        if latest.checkpoint is None:
            latest.resume()
            raise NewRun(f"run {self.connector.run!r} has no checkpoints yet.")
        # Where it can be, the ref is "latest", as only that falls back from damage.
        is_earlier = path == LAST and RESUMABLE not in latest.checkpoint.aliases and self._look_up(RESUMABLE)
        return RESUMABLE if is_earlier else "latest"

    def _find(self, path: str) -> str | None:
        """The ref that a path stands for, or `None` for a file. It leaves a run that has checkpoints where it is."""
        if path in (LAST, LATEST):
            return self._find_newest(path)
        if self._look_up(name := path.removeprefix(_PREFIX) if path.startswith(_PREFIX) else name_of(path)):
            return name
        listed = self.ckpt.checkpoints()[::-1]
        if gone := next((c for c in listed if c.abandoned and name in c.aliases), None):
            raise _NoSuchFile(
                f"{path} was saved at step {gone.step}, and abandoned when training went on from an earlier "
                f"checkpoint. Load it as {_PREFIX + gone.id!r}, or rename any file that you mean instead."
            )
        if is_file(path):
            return None
        # A callback's files go by the ends of their paths, as its folder changes from launch to launch.
        for end in (as_name("/".join(Path(path).parts[-count:])) for count in (2, 1)):
            if (found := self._look_up(end)) and (RESUMABLE in found.aliases or WEIGHTS_ONLY in found.aliases):
                return end
        known = ", ".join(list(dict.fromkeys(name for c in listed if not c.abandoned for name in c.aliases))[:8])
        raise _NoSuchFile(
            f"{path} is neither a file nor a checkpoint of run {self.connector.run!r}, which has: {known or 'none'}."
        )

    def finish(self) -> None:
        # While an error is on its way up, that comes first, and the exit hook does what can be done.
        if sys.exc_info()[0] is None and self._has_saved:
            self.connector.finish()
