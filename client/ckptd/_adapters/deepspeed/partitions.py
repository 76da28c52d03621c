"""An engine's checkpoint files as values in a state, and back. Every adapter that meets DeepSpeed uses this."""

import contextlib
import fnmatch
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine

from ckptd import Checkpoint, Checkpointer, CkptdError, StateMismatch
from ckptd.adapter import Connector, Found, IfSaved, Verbatim, check_hooks, replacing

from . import classes

# The files of a tag's folder that hold the weights and the optimizer's state.
BULK = "*mp_rank_*_states.pt", "layer_*model_states.pt"
_TESTED = "0.20"
_HOOKS = "zero_nvme_offload_optimizer", "load_universal_checkpoint", "_take_model_step"
_NO_NVME = "with NVMe offload DeepSpeed copies files past its checkpoint engine. Offload to the CPU instead."
_NO_WRITER = "ckptd takes the place of DeepSpeed's own writers. Remove checkpoint.writer from the config."


def check_config(config: Mapping[str, Any]) -> None:
    """Raise at start-up for what an engine that is yet to be made would be refused for."""
    offload = config.get("zero_optimization", {}).get("offload_optimizer") or {}
    if offload.get("device") == "nvme":
        raise CkptdError(_NO_NVME)
    if config.get("checkpoint", {}).get("writer"):
        raise CkptdError(_NO_WRITER)


@dataclass
class HeldFiles(CheckpointEngine):
    """Stands in for the files of one tag's folder. `fetch` gets one that another rank saved.

    If there is a `stock` engine, that gets all but the bulk, and that too if it `writes`. With `copies`, the bulk is
    copied at once.
    """

    folder: Path
    stock: Any = None
    files: dict[str, Any] = field(default_factory=dict)
    fetch: Callable[[str], Any] | None = None
    writes: bool = False
    copies: bool = False

    def _name(self, path: str) -> str | None:
        """`None` for a file that is the stock engine's."""
        name = os.path.relpath(Path(path).parent.resolve() / Path(path).name, self.folder.resolve())
        is_bulk = os.sep not in name and any(fnmatch.fnmatchcase(name, pattern) for pattern in BULK)
        return name if is_bulk or name in self.files or not self.stock else None

    def create(self, info: object) -> None:
        """A save begins when all of its files are known."""

    def save(self, state_dict: Any, path: str) -> None:
        if (name := self._name(path)) is None or self.writes:
            self.stock.save(state_dict, path)
        if name and self.copies:
            torch.save(state_dict, data := io.BytesIO())
            data.seek(0)
            # These are bytes that this process has just made, not a checkpoint's.
            state_dict = torch.load(data, "cpu", weights_only=False)
        if name:
            self.files[name] = state_dict

    def load(self, path: str, map_location: object = None) -> Any:
        if (name := self._name(path)) is None:
            return self.stock.load(path, map_location=map_location)
        if name not in self.files and self.fetch:
            self.files[name] = self.fetch(name)
        # DeepSpeed loads some files twice, and changes the dict that it gets.
        return dict(self.files[name])

    def commit(self, info: object) -> bool:
        return True

    def preserves_storage_sharing(self) -> bool:
        # If so, pipeline layers are cloned first.
        return self.writes


def read(
    connector: Connector, ref: Any, *, leaving: Iterable[str] = (), suffixes: Iterable[str] = ("",)
) -> tuple[Found, dict[str, Any]]:
    """All but the keys `leaving`. Each rank reads what it saved, so that damage anywhere makes all fall back."""
    classes.admit()

    def all_but(keys: list[str]) -> tuple[Found, dict[str, Any]]:
        state: dict[str, Any] = {"deepspeed": None} | dict.fromkeys(keys, IfSaved())
        # As the rest they come on the CPU, where DeepSpeed always asks for them.
        found = connector.read(state, ref, skip=keys, rest=True)
        return found, {key: value for key, value in state.items() if key not in keys}

    try:
        return all_but([*leaving])
    except StateMismatch:
        # There is another number of ranks now, or this raises again.
        return all_but([*leaving, "rng", *(key + suffix for key in ("names", "files") for suffix in suffixes)])


class Partitions:
    """One engine's. `suffix` ends its keys in the state, which tells several engines apart."""

    def __init__(self, engine: Any, ckpt: Checkpointer, suffix: str = "") -> None:
        check_hooks("deepspeed", _TESTED, type(engine), *_HOOKS)
        if engine.zero_nvme_offload_optimizer():
            raise CkptdError(_NO_NVME)
        if type(engine.checkpoint_engine).__name__ != "TorchCheckpointEngine":
            raise CkptdError(_NO_WRITER)
        classes.admit()
        self.engine = engine
        self._ckpt, self._connector = ckpt, Connector(ckpt)
        self._suffix = suffix

    @contextlib.contextmanager
    def through(self, files: HeldFiles) -> Iterator[None]:
        """Swap the checkpoint engine for one call only, so that `save_16bit_model` and the like still write files."""
        with (
            replacing(self.engine, "checkpoint_engine", files),
            # A config that led in from a universal checkpoint is still the job's at its next restart.
            replacing(self.engine, "load_universal_checkpoint", lambda: False),
        ):
            yield

    def prepare_after_first_step(self, model: Callable[[], Mapping[str, Any]]) -> None:
        """Only then does the optimizer have its state. `model` returns the rest of what is to be saved."""
        engine, take_step = self.engine, self.engine._take_model_step

        def first_step(*args: Any, **kwargs: Any) -> Any:
            engine._take_model_step = take_step
            result = take_step(*args, **kwargs)
            state = dict(model())
            is_first = engine.save_non_zero_checkpoint
            if engine.save_zero_checkpoint or (is_first and engine.optimizer and not engine.zero_optimization()):
                state["optimizer"] = Verbatim(engine.optimizer.state_dict())
            self._connector.prepare(state)
            return result

        engine._take_model_step = first_step

    def capture(self, about: Mapping[str, Any], client_state: Any = None, **kwargs: Any) -> dict[str, Any]:
        """What to save on this rank. `about` has the tag. The other arguments are `save_checkpoint`'s last ones."""
        engine = self.engine
        # DeepSpeed makes folders and copies its scripts whatever the engine, so it is given a place that then goes.
        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            files = HeldFiles(Path(scratch, "tag"))
            with self.through(files):
                type(engine).save_checkpoint(engine, scratch, "tag", client_state or {}, False, **kwargs)
        return self.state(files.files, about)

    def state(self, files: Mapping[str, Any], about: Mapping[str, Any]) -> dict[str, Any]:
        engine = self.engine
        about = {"step": engine.global_steps, "stage": int(engine.zero_optimization_stage()), **about}
        # Rank 0's stands for all, as a folder's path may differ from node to node.
        state: dict[str, Any] = {"deepspeed": about} if dist.get_rank() == 0 else {}
        state |= {"names": list(files), "files": {name: self._verbatim(f) for name, f in files.items()}}
        return {key + self._suffix: value for key, value in state.items()}

    def _verbatim(self, file: Any) -> Any:
        """An object in `client_state` that can't be pickled is saved by its state dict, if it has one."""
        if self._connector.allow_pickle or type(file) is not dict:
            return Verbatim(file)
        return {key: value if hasattr(value, "state_dict") else Verbatim(value) for key, value in file.items()}

    def _owners(self, found: Checkpoint, state: Mapping[str, Any]) -> dict[str, int]:
        key = "names" + self._suffix
        if key in state and found.world_size == dist.get_world_size():
            lists = self._connector.gather(state[key])
        else:
            lists = [self._ckpt.load(found, keys=[key], rank=rank)[key] for rank in range(found.world_size)]
        return {name: rank for rank, some in reversed(list(enumerate(lists))) for name in some}

    def _check_size(self, found: Checkpoint, owners: dict[str, int]) -> None:
        size, run = dist.get_world_size(), self._connector.run
        if found.world_size != size and any("zero_pp_rank" in name for name in owners):
            raise StateMismatch(
                f"step {found.step} was partitioned by ZeRO among {found.world_size} ranks, and this job has {size}. "
                f"Write it out with `ckptd export {run} {found.step} FOLDER --format files`, convert that with "
                "DeepSpeed's ds_to_universal.py, and load the result in a new run, with checkpoint.load_universal set."
            )

    @contextlib.contextmanager
    def _blaming_stage(self, found: Checkpoint, saved: int) -> Iterator[None]:
        """Name a change of ZeRO stage as the cause of an error, which DeepSpeed itself does not."""
        try:
            yield
        except Exception as error:
            if isinstance(error, CkptdError) or (own := int(self.engine.zero_optimization_stage())) == saved:
                raise
            raise StateMismatch(
                f"step {found.step} was saved under ZeRO stage {saved}, and DeepSpeed can't load it under stage "
                f"{own}. Go back to that stage, or convert `ckptd export {self._connector.run} {found.step} FOLDER "
                "--format files` with DeepSpeed's own scripts."
            ) from error

    def apply(
        self, found: Checkpoint, state: Any, /, *args: Any, real: Path | None = None, load: Any = None, **kwargs: Any
    ) -> Any:
        """Load what `read` returned, with the engine's `load_checkpoint` or else `load`, and that one's last arguments.

        It also sees the other files of the tag's `real` folder.
        """
        engine, load = self.engine, load or type(self.engine).load_checkpoint
        key, owners = "files" + self._suffix, self._owners(found, state)
        self._check_size(found, owners)

        def fetch(name: str) -> Any:
            return self._connector.load(found.id, keys=[f"{key}/{name}"], rank=owners[name])[key][name]

        # DeepSpeed looks for the files itself before it asks the engine for them. Empty ones in the real folder
        # might pass for a checkpoint after a crash.
        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            folder = Path(scratch, real.name if real else "tag")
            folder.mkdir()
            for name in owners:
                (folder / Path(name).name).touch()
            for source, place in ((real, folder), (real.parent, folder.parent)) if real else ():
                for name in set(os.listdir(source)).difference(os.listdir(place)):
                    (place / name).symlink_to(source / name)
            with (
                self.through(HeldFiles(folder, real and engine.checkpoint_engine, state.get(key, {}), fetch)),
                self._blaming_stage(found, state["deepspeed" + self._suffix]["stage"]),
            ):
                return load(engine, scratch, folder.name, *args, **kwargs)
