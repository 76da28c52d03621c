"""DeepSpeed's `save_checkpoint` and `load_checkpoint`, through ckptd."""

import contextlib
import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ._adapters import common, deepspeed_classes
from ._checkpointer import Checkpointer
from ._exceptions import CkptdError, NotFound, StateMismatch
from ._log import log
from ._models import Checkpoint

with common.needing("deepspeed", "deepspeed"):
    import deepspeed
    from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine

__all__ = ["attach"]

_TESTED = "0.20"
_HOOKS = "_configure_checkpointing", "zero_nvme_offload_optimizer", "load_universal_checkpoint"


class _Files(CheckpointEngine):
    """Stands in for the files of one tag's folder. `fetch` gets one that another rank saved."""

    def __init__(self, folder: Path, files: dict[str, Any], fetch: Callable[[str], Any] | None = None) -> None:
        super().__init__()
        self.files = files
        self._folder = folder
        self._fetch = fetch

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._folder)

    def create(self, info: object) -> None:
        """A save begins when all of its files are known."""

    def save(self, state_dict: Any, path: str) -> None:
        self.files[self._name(path)] = state_dict

    def load(self, path: str, map_location: object = None) -> Any:
        if (name := self._name(path)) not in self.files and self._fetch:
            self.files[name] = self._fetch(name)
        # DeepSpeed loads some files twice, and changes the dict that it gets.
        return dict(self.files[name])

    def commit(self, info: object) -> bool:
        return True

    def preserves_storage_sharing(self) -> bool:
        # Otherwise pipeline layers are cloned first.
        return False


def _in_folder(folder: Any, tag: object = "") -> str:
    """An alias that tells a script's folders apart, by their last part, which is the same on every node."""
    return common.as_name(f"{os.path.basename(os.path.abspath(folder or ''))}/{tag}")


def _is_for_best(folder: Any) -> bool:
    """Such as `out/best_model`, for which no other checkpoint can stand in. A numbered one is among many."""
    name = os.path.basename(os.path.abspath(folder or ""))
    return "best" in re.split(r"[^a-z]+", name.lower()) and not re.search(r"[0-9]", name)


def _has_files(folder: Any, tag: object) -> bool:
    """On any node, so that all ranks go the same way."""
    names = ["latest", "latest_universal"] if tag is None else [str(tag)]
    answers: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(answers, bool(folder) and any(Path(folder, name).exists() for name in names))
    return any(answers)


class _Attachment:
    def __init__(self, engine: Any, ckpt: Checkpointer) -> None:
        self._engine = engine
        self._ckpt = ckpt
        # Added to the engine's steps once those have begun again, after a load of the weights alone.
        self._offset = 0
        self._save, self._load = engine.save_checkpoint, engine.load_checkpoint

    @contextlib.contextmanager
    def _through(self, files: _Files) -> Iterator[None]:
        """Only for the one call, so that `save_16bit_model` and the like still write files."""
        engine, config = self._engine, self._engine._config
        stock = engine.checkpoint_engine, config.load_universal_checkpoint
        # A config that led in from a universal checkpoint is still the job's at its next restart.
        engine.checkpoint_engine, config.load_universal_checkpoint = files, False
        try:
            yield
        finally:
            engine.checkpoint_engine, config.load_universal_checkpoint = stock

    def save_checkpoint(
        self,
        save_dir: object,
        tag: object = None,
        client_state: Any = None,
        save_latest: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        common.check_can_save(self._ckpt, "Call load_checkpoint() first")
        step = self._engine.global_steps
        tag = f"global_step{step}" if tag is None else str(tag)
        # DeepSpeed makes folders and copies its scripts whatever the engine, so it is given a place that then goes.
        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            files = _Files(Path(scratch, "tag"), {})
            with self._through(files):
                self._save(scratch, "tag", client_state or {}, False, *args, **kwargs)
        name = common.as_name(tag)
        # A tag that only spells the step is no sign that the user wants this one kept.
        counts = re.search(rf"(?<![0-9])0*{step}$", tag) is not None
        about = {"tag": tag, "step": step, "stage": int(self._engine.zero_optimization_stage())}
        state = {"deepspeed": about, "names": list(files.files), "files": files.files}
        tags = ([] if counts else [name]) + ([_in_folder(save_dir)] if _is_for_best(save_dir) else [])
        aliases = name, _in_folder(save_dir), _in_folder(save_dir, tag)
        self._ckpt.save(self._offset + step, state, tags=tags, aliases=aliases)
        return True

    def _restore(self, ref: str) -> tuple[Checkpoint, dict[str, Any]]:
        """Each rank reads the files that it saved, so that damage anywhere makes all fall back together."""
        state: dict[str, Any] = {"deepspeed": None, "names": None, "files": None}
        try:
            found = self._ckpt.restore(state, ref)
        except StateMismatch:
            # There is another number of ranks now, or this raises again.
            found = self._ckpt.restore(state, ref, skip=["names", "files"])
        if found is None:
            raise NotFound(f"run {self._ckpt._run!r} has just been removed.")
        return found, state

    def _owners(self, found: Checkpoint, names: list[str] | None) -> dict[str, int]:
        lists: list[Any] = [None] * found.world_size
        if names is not None and found.world_size == dist.get_world_size():
            dist.all_gather_object(lists, names)
        else:
            lists = [self._ckpt.load(found, keys=["names"], rank=rank)["names"] for rank in range(found.world_size)]
        return {name: rank for rank, some in reversed(list(enumerate(lists))) for name in some}

    def _check_size(self, found: Checkpoint, owners: dict[str, int]) -> None:
        size, run = dist.get_world_size(), self._ckpt._run
        if found.world_size != size and any("zero_pp_rank" in name for name in owners):
            raise StateMismatch(
                f"step {found.step} was partitioned by ZeRO among {found.world_size} ranks, and this job has {size}. "
                f"Write it out with `ckptd export {run} {found.step} FOLDER --format files`, convert that with "
                "DeepSpeed's ds_to_universal.py, and load the result in a new run, with checkpoint.load_universal set."
            )

    @contextlib.contextmanager
    def _blaming_stage(self, found: Checkpoint, saved: int) -> Iterator[None]:
        """DeepSpeed loads some stages into others, and fails on the rest without saying why."""
        try:
            yield
        except Exception as error:
            if isinstance(error, CkptdError) or (own := int(self._engine.zero_optimization_stage())) == saved:
                raise
            raise StateMismatch(
                f"step {found.step} was saved under ZeRO stage {saved}, and DeepSpeed can't load it under stage "
                f"{own}. Go back to that stage, or convert `ckptd export {self._ckpt._run} {found.step} FOLDER "
                "--format files` with DeepSpeed's own scripts."
            ) from error

    def _load_files(self, load_dir: Any, tag: object, *args: Any, **kwargs: Any) -> Any:
        """The way in for a job that has been saving to files."""
        pointer = Path(load_dir or "", "latest")
        named = pointer.read_text().strip() if tag is None and load_dir and pointer.is_file() else tag
        if named is not None and not Path(load_dir or "", str(named)).is_dir():
            source = f"{pointer} names" if tag is None else "you asked for"
            raise NotFound(f"{source} the tag {named!r}, but run {self._ckpt._run!r}, like {load_dir}, lacks it.")
        return self._load(load_dir, tag, *args, **kwargs) if load_dir else (None, None)

    def _wants_files(self, load_dir: Any, tag: object, *args: Any, **kwargs: Any) -> bool:
        """For a folder that the run knows nothing of. Mostly it is the job's own, under this launch's name."""
        asked = inspect.signature(self._load).bind(load_dir, tag, *args, **kwargs).arguments
        if (asked.get("load_module_only") or _is_for_best(load_dir)) and _has_files(load_dir, tag):
            return True
        if _is_for_best(load_dir):
            raise NotFound(
                f"run {self._ckpt._run!r} has nothing that was saved to {Path(load_dir or '', str(tag or ''))}, nor "
                f"are there files. `ckptd ls {self._ckpt._run}` lists what it has."
            )
        if tag is None and dist.get_rank() == 0:
            log.warning("no checkpoint of the run was saved to a folder like %s, so its latest is loaded.", load_dir)
        return False

    def load_checkpoint(self, load_dir: Any, tag: object = None, *args: Any, **kwargs: Any) -> Any:
        ref, is_known = common.newest_with(self._ckpt, _in_folder(load_dir, "" if tag is None else tag))
        if ref is None:
            return self._load_files(load_dir, tag, *args, **kwargs)
        if not is_known and self._wants_files(load_dir, tag, *args, **kwargs):
            loaded = self._load_files(load_dir, tag, *args, **kwargs)
            self._count_on_from_latest()
            return loaded
        found, state = self._restore(common.as_name(str(tag)) if tag is not None and ref == "latest" else ref)
        owners, id = self._owners(found, state["names"]), found.id
        self._check_size(found, owners)

        def fetch(name: str) -> Any:
            return self._ckpt.load(id, keys=[f"files/{name}"], rank=owners[name])["files"][name]

        # DeepSpeed looks for the files itself before it asks the engine for them.
        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            folder = Path(scratch, "tag")
            folder.mkdir()
            for name in owners:
                (folder / Path(name).name).touch()
            files = _Files(folder, state["files"] or {}, fetch)
            with self._through(files), self._blaming_stage(found, state["deepspeed"]["stage"]):
                path, client_state = self._load(scratch, "tag", *args, **kwargs)
        if self._engine.global_steps == state["deepspeed"]["step"]:
            self._offset = found.step - self._engine.global_steps
        else:
            self._count_on_from_latest()
        return path and os.path.join(load_dir or "", state["deepspeed"]["tag"], os.path.basename(path)), client_state

    def _count_on_from_latest(self) -> None:
        self._offset = max(0, common.stay_on_latest(self._ckpt) - self._engine.global_steps)


def attach(engine: Any, ckpt: Checkpointer) -> None:
    """Send `engine.save_checkpoint` and `engine.load_checkpoint` through `ckpt`. Every rank calls it.

    Nothing is then written to their folder.
    """
    common.check_checkpointer(ckpt)
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(f"attach needs the engine that deepspeed.initialize() returns, not a {type(engine).__name__}.")
    common.check_hooks("deepspeed", _TESTED, type(engine), *_HOOKS)
    if "save_checkpoint" in vars(engine):
        raise CkptdError("this engine's save_checkpoint has already been replaced. Call attach() once.")
    if engine.zero_nvme_offload_optimizer():
        raise CkptdError(
            "with NVMe offload DeepSpeed copies files past its checkpoint engine. Offload to the CPU instead."
        )
    if type(engine.checkpoint_engine).__name__ != "TorchCheckpointEngine":
        raise CkptdError("ckptd takes the place of DeepSpeed's own writers. Remove checkpoint.writer from the config.")
    deepspeed_classes.admit()
    attachment = _Attachment(engine, ckpt)
    engine.save_checkpoint, engine.load_checkpoint = attachment.save_checkpoint, attachment.load_checkpoint
