"""Lightning's checkpoint files as a run's checkpoints, each known by its path."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.data import AttributeDict

from .._checkpointer import Checkpointer
from .._exceptions import CkptdError, NotFound, from_text, to_text
from .._handle import Save
from .._models import Checkpoint
from . import common
from .janitor import Janitor

# Begins a ref where Lightning wants a path.
_PREFIX = "ckptd:"
LATEST = _PREFIX + "latest"
# Stands for ckpt_path="last". Its alias is on every save of a callback's that training could go on from.
LAST, RESUMABLE = _PREFIX + "last", "resumable"
# The alias of every other save of a callback's.
WEIGHTS_ONLY = "weights-only"
_STEP_KEYS = ("global_step", "step", "step_count", "iter_num", "iteration")


class _NoSuchFile(NotFound, FileNotFoundError):
    """As scripts written for files expect."""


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
    """The same on every node, as long as the path is, or is as far from the working folder."""
    text = os.fspath(path)
    if "://" not in text:
        relative = os.path.relpath(text)
        text = os.path.abspath(text) if relative.startswith(os.pardir) else relative
    return common.as_name(text)


def is_scratch(path: Any) -> bool:
    """Lightning's launcher and tuner pass weights to themselves through hidden files."""
    return Path(path).name.startswith(".")


def is_file(path: Any) -> bool:
    return bool(not os.fspath(path).startswith(_PREFIX) and get_filesystem(path).exists(path))


class Shelf:
    """Saves, finds and removes by path. The plug-in and the strategy each have one."""

    def __init__(self, ckpt: Checkpointer) -> None:
        self.ckpt = common.check_checkpointer(ckpt)
        self.label: Label | None = None
        # Whether training goes on from what is being loaded. Otherwise later checkpoints stay on the line.
        self.resuming = False
        self._lent = False
        self._step = 0
        self._newest: Save | None = None
        # Each name that was removed, and the newest save at that time, which must be durable first.
        self._removed: dict[str, str] = {}
        self._janitor: Janitor | None = None
        torch.serialization.add_safe_globals([AttributeDict])

    def __reduce__(self) -> tuple[type, tuple[Checkpointer]]:
        # For the processes that Lightning spawns, which then move the run on.
        self._lent = True
        return type(self), (self.ckpt,)

    @contextlib.contextmanager
    def labelled(self, label: Label) -> Iterator[None]:
        self.label = label
        try:
            yield
        finally:
            self.label = None

    def save(self, state: Mapping[str, Any], path: Any, step: int | None, *, tidies: bool) -> None:
        label = self.label or Label([name_of(path)])
        if self._lent and self.label is None:
            self._lent, self._step = False, common.stay_on_latest(self.ckpt)
        if step is None:
            step = next((state[key] for key in _STEP_KEYS if type(state.get(key)) is int), self._step + 1)
        self._step = max(step, self._step)
        self._newest = self.ckpt.save(
            self._step, state, metrics=label.metrics, tags=label.tags, aliases=label.aliases, persist=label.persist
        )
        if tidies:
            self._janitor = self._janitor or Janitor(self.ckpt, self._done_with)
            self._janitor.after(self._newest)

    def remove(self, name: str) -> None:
        self._janitor = self._janitor or Janitor(self.ckpt, self._done_with)
        if self._newest:
            self._removed[name] = self._newest.checkpoint.id
            self._janitor.after(self._newest)
        else:
            with contextlib.suppress(NotFound):
                self.ckpt.delete(name)

    def _done_with(self, line: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Those whose every name has been removed, or has passed to a later one."""
        holders = {name: checkpoint.id for checkpoint in line for name in checkpoint.aliases}
        for name, since in list(self._removed.items()):
            if name in holders and holders[name] <= since <= line[-1].id:
                del holders[name]
        return [c for c in line if c.aliases and c.id not in map(holders.get, c.aliases)]

    def restore(self, state: dict[str, Any], path: Any, skip: Sequence[str] = ()) -> Checkpoint | None:
        """Returns `None` if the run has no such checkpoint, but there is such a file. Raises `NewRun`."""
        if (ref := self._find(os.fspath(path))) is None:
            return None
        found = self.ckpt.restore(state, ref, skip=skip, rest=True)
        if found:
            self._step = found.step if self.resuming else common.stay_on_latest(self.ckpt)
            # What was saved by hand at the same step is not trained over again, so it stays on the line.
            if self.resuming and ref == RESUMABLE and common.stay_on_latest(self.ckpt) > found.step:
                self.ckpt.restore({}, found.id)
        return found

    def _look_up(self, ref: str) -> Checkpoint | None:
        with contextlib.suppress(NotFound):
            return self.ckpt.restore({}, ref)
        return None

    def _find(self, path: str) -> str | None:
        if path in (LAST, LATEST):
            if (ref := common.newest_with(self.ckpt, RESUMABLE)[0]) is None:
                raise NewRun(f"run {self.ckpt._run!r} has no checkpoints yet.")
            return ref if path == LAST else "latest"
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
        for end in (common.as_name("/".join(Path(path).parts[-count:])) for count in (2, 1)):
            if found := self._look_up(end):
                if RESUMABLE in found.aliases or WEIGHTS_ONLY in found.aliases:
                    return end
                common.stay_on_latest(self.ckpt)
        known = ", ".join(list(dict.fromkeys(name for c in listed if not c.abandoned for name in c.aliases))[:8])
        raise _NoSuchFile(
            f"{path} is neither a file nor a checkpoint of run {self.ckpt._run!r}, which has: {known or 'none'}."
        )

    def finish(self) -> None:
        # While an error is on its way up, that comes first, and the exit hook does what can be done.
        if sys.exc_info()[0] is None and self._newest:
            self.ckpt.flush()
            if self._janitor:
                self._janitor.finish()


def _on_rank_0(work: Callable[[], Any]) -> Any:
    """Every rank gets its result, or its error."""
    if not (dist.is_available() and dist.is_initialized()):
        return work()
    outcome: list[Any] = [None, None]
    failure = None
    if dist.get_rank() == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            failure, outcome[1] = error, to_text(error)
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1]:
        name, message = outcome[1]
        kind = next((k for k in (NewRun, _NoSuchFile) if message.startswith(f"{k.__name__}:")), None)
        raise failure or (kind(message.partition(": ")[2]) if kind else from_text(name, message))
    return outcome[0]


class CheckpointIO(TorchCheckpointIO):
    """Lightning's plug-in for one device or DDP, in `Trainer` or `Fabric`.

    Rank 0 alone saves there, so `ckpt` from now on acts for its own process alone.
    """

    def __init__(self, ckpt: Checkpointer) -> None:
        super().__init__()
        self.shelf = Shelf(ckpt)
        ckpt._process_group = "local"

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_scratch(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            self.shelf.save(checkpoint, path, None, tidies=True)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        """Every rank calls it. Rank 0 chooses, so that all get the same. Tensors come back on the CPU."""
        state: dict[str, Any] = {}
        found = None if is_scratch(path) else _on_rank_0(lambda: self.shelf.restore(state, path))
        if found is None:
            return dict(super().load_checkpoint(path, map_location, weights_only))
        return state or self._load_when_visible(found)

    def _load_when_visible(self, found: Checkpoint) -> dict[str, Any]:
        """On another node than rank 0's, a buffered checkpoint shows only once it has been flushed."""
        ckpt = self.shelf.ckpt
        deadline = time.monotonic() + ckpt._timeout
        while True:
            try:
                return ckpt.load(found)
            except NotFound as error:
                if found.status == "durable" or time.monotonic() > deadline:
                    raise CkptdError(f"rank 0 has restored step {found.step}, but on this rank {error}") from None
                time.sleep(0.5)

    def remove_checkpoint(self, path: Any) -> None:
        """It takes effect once the newest save is durable."""
        if is_scratch(path):
            super().remove_checkpoint(path)
        else:
            self.shelf.remove(name_of(path))

    def teardown(self) -> None:
        self.shelf.finish()
