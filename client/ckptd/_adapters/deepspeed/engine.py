"""Takes the place of an engine's `save_checkpoint` and `load_checkpoint`."""

import contextlib
import inspect
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine

from ckptd import Checkpoint, Checkpointer, CkptdError, NotFound, StateMismatch
from ckptd.adapter import Connector, Found, Verbatim, as_name, check_hooks

from . import classes
from .places import Place, from_all_ranks, spells_step

log = logging.getLogger("ckptd")

_TESTED = "0.20"
_HOOKS = "_configure_checkpointing", "zero_nvme_offload_optimizer", "load_universal_checkpoint", "_take_model_step"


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


class _Attachment:
    def __init__(self, engine: Any, ckpt: Checkpointer) -> None:
        self._engine = engine
        self._ckpt = ckpt
        self._connector = Connector(ckpt)
        # Added to the engine's steps once those have begun again, after a load of the weights alone.
        self._offset = 0
        # The least step for a save. After a load that abandons nothing, it is the step of the run's latest.
        self._floor = 0
        # The aliases of the folders that this job has saved to or resumed from.
        self._folders: set[str] = set()
        self._save, self._load = engine.save_checkpoint, engine.load_checkpoint

    @contextlib.contextmanager
    def _through(self, files: _Files) -> Iterator[None]:
        """Swap the checkpoint engine for one call only, so that `save_16bit_model` and the like still write files."""
        engine, config = self._engine, self._engine._config
        stock = engine.checkpoint_engine, config.load_universal_checkpoint
        # A config that led in from a universal checkpoint is still the job's at its next restart.
        engine.checkpoint_engine, config.load_universal_checkpoint = files, False
        try:
            yield
        finally:
            engine.checkpoint_engine, config.load_universal_checkpoint = stock

    def prepare_after_first_step(self) -> None:
        """Only then does the optimizer have its state, and only then is the engine known to be training."""
        engine, take_step = self._engine, self._engine._take_model_step

        def first_step(*args: Any, **kwargs: Any) -> Any:
            engine._take_model_step = take_step
            result = take_step(*args, **kwargs)
            state = {"model": engine.module.state_dict()} if engine.save_non_zero_checkpoint else {}
            if engine.save_zero_checkpoint or (state and engine.optimizer and not engine.zero_optimization()):
                state["optimizer"] = Verbatim(engine.optimizer.state_dict())
            self._connector.prepare(state)
            return result

        engine._take_model_step = first_step

    def save_checkpoint(
        self,
        save_dir: object,
        tag: object = None,
        client_state: Any = None,
        save_latest: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        self._connector.check_can_save("Call load_checkpoint() first")
        step = self._engine.global_steps
        tag = f"global_step{step}" if tag is None else str(tag)
        # DeepSpeed makes folders and copies its scripts whatever the engine, so it is given a place that then goes.
        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            files = _Files(Path(scratch, "tag"), {})
            with self._through(files):
                self._save(scratch, "tag", client_state or {}, False, *args, **kwargs)
        name, folder = as_name(tag), Place.of(save_dir, None)
        stage = int(self._engine.zero_optimization_stage())
        about = {"tag": tag, "step": step, "offset": self._offset, "stage": stage, "folder": folder.path}
        self._folders.add(folder.alias)
        about["several_folders"] = len(self._folders) > 1
        # Rank 0's stands for all, as the folder's path may differ from node to node.
        shared = {"deepspeed": about} if dist.get_rank() == 0 else {}
        self._ckpt.save(
            max(self._floor, self._offset + step),
            shared
            | {"names": list(files.files), "files": {name: self._verbatim(file) for name, file in files.files.items()}},
            # A tag that only spells the step is no sign that the user wants this one kept.
            tags=([] if spells_step(tag, step) else [name]) + ([folder.alias] if folder.is_for_best else []),
            aliases=(name, folder.alias, Place.of(save_dir, tag).alias),
        )
        return True

    def _verbatim(self, file: Any) -> Any:
        """An object in `client_state` that can't be pickled is saved by its state dict, if it has one."""
        if self._connector.allow_pickle or type(file) is not dict:
            return Verbatim(file)
        return {key: value if hasattr(value, "state_dict") else Verbatim(value) for key, value in file.items()}

    def _read(self, ref: str) -> tuple[Found, dict[str, Any]]:
        """Each rank reads the files that it saved, so that damage anywhere makes all fall back together."""
        state: dict[str, Any] = {"deepspeed": None, "names": None}
        try:
            # As the rest they come on the CPU, where DeepSpeed always asks for them.
            return self._connector.read(state, ref, rest=True), state
        except StateMismatch:
            # There is another number of ranks now, or this raises again.
            return self._connector.read(state, ref, skip=["names", "files"]), state

    def _is_in_run(self, alias: str) -> bool:
        with contextlib.suppress(NotFound):
            return self._connector.find(alias).checkpoint is not None
        return False

    def _owners(self, found: Checkpoint, names: list[str] | None) -> dict[str, int]:
        if names is not None and found.world_size == dist.get_world_size():
            lists = from_all_ranks(names)
        else:
            lists = [self._ckpt.load(found, keys=["names"], rank=rank)["names"] for rank in range(found.world_size)]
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
            if isinstance(error, CkptdError) or (own := int(self._engine.zero_optimization_stage())) == saved:
                raise
            raise StateMismatch(
                f"step {found.step} was saved under ZeRO stage {saved}, and DeepSpeed can't load it under stage "
                f"{own}. Go back to that stage, or convert `ckptd export {self._connector.run} {found.step} FOLDER "
                "--format files` with DeepSpeed's own scripts."
            ) from error

    def _load_files(self, asked: Place, *args: Any, **kwargs: Any) -> Any:
        """Load DeepSpeed's own files, for a job that has been saving to those."""
        if (named := asked.tag_in_files()) is not None and not Path(asked.path, named).is_dir():
            source = f"{Path(asked.folder, 'latest')} names" if asked.tag is None else "you asked for"
            raise NotFound(
                f"{source} the tag {named!r}, but run {self._connector.run!r}, like {asked.folder}, lacks it."
            )
        return self._load(asked.folder, asked.tag, *args, **kwargs) if asked.folder else (None, None)

    def _choose_ref(self, asked: Place, latest: Checkpoint, weights_only: bool) -> tuple[str | None, bool]:
        """The ref that stands for this place, or `None` if its files are to be read; and whether it has files."""
        is_known = asked.alias in latest.aliases or self._is_in_run(asked.alias)
        # Otherwise a folder that the run doesn't know is taken for the job's own, under this launch's name.
        is_particular = weights_only or asked.is_for_best or asked.tag is not None
        has_files = is_particular and asked.has_files()
        if has_files and not is_known:
            return None, True
        if asked.is_for_best and not is_known:
            run = self._connector.run
            raise NotFound(f"run {run!r} has nothing from {asked}, nor are there files. `ckptd ls {run}` lists it all.")
        if asked.is_for_best or asked.tag is not None:
            return asked.alias if is_known else as_name(str(asked.tag)), has_files
        # Only "latest" falls back from damage to another checkpoint.
        return asked.alias if is_known and asked.alias not in latest.aliases else "latest", has_files

    def _read_from_run(self, asked: Place, weights_only: bool) -> tuple[Checkpoint, dict[str, Any]] | None:
        """Read the checkpoint that stands for this place, and resume the run. `None` means to read its files."""
        latest = self._connector.find()
        if latest.checkpoint is None:
            # It raises if only some ranks have the files.
            asked.has_files()
            return None
        ref, has_files = self._choose_ref(asked, latest.checkpoint, weights_only)
        if ref is None:
            return None
        found, state = self._read(ref)
        if (checkpoint := found.checkpoint) is None:
            raise NotFound(f"run {self._connector.run!r} has just been removed.")
        about = state["deepspeed"]
        if about["folder"] == asked.path:
            self._folders.add(Place.of(asked.folder, None).alias)
        if about["folder"] != from_all_ranks(asked.path)[0]:
            if has_files and weights_only:
                return None
            if from_all_ranks(asked.is_another(about))[0]:
                if asked.has_files():
                    return None
                raise NotFound(
                    f"run {self._connector.run!r} has no sound checkpoint from {asked}, nor are there files. "
                    f"Retention may have deleted it: `ckptd ls {self._connector.run}` lists what is left."
                )
            if dist.get_rank() == 0:
                log.warning(
                    "%s is loaded from step %d, which was saved to %s.", asked, checkpoint.step, about["folder"]
                )
        # To name a step is to go back to it. To name anything else abandons nothing, as with files.
        goes_back = ref == "latest" or (asked.tag is not None and spells_step(asked.tag, about["step"]))
        self._offset, self._floor = about["offset"], (found if goes_back and not weights_only else latest).resume()
        return checkpoint, state

    def load_checkpoint(self, load_dir: Any, tag: object = None, *args: Any, **kwargs: Any) -> Any:
        asked = Place.of(load_dir, tag)
        arguments = inspect.signature(self._load).bind(load_dir, tag, *args, **kwargs).arguments
        weights_only = bool(arguments.get("load_module_only"))
        chosen = self._read_from_run(asked, weights_only)
        loaded = self._apply(asked, *chosen, *args, **kwargs) if chosen else self._load_files(asked, *args, **kwargs)
        if weights_only or not chosen:
            # The engine's steps are no longer the run's, so later saves are numbered on from the latest.
            least = self._floor if chosen else self._connector.find().resume()
            self._offset, self._floor = max(0, least - self._engine.global_steps), 0
        return loaded

    def _apply(self, asked: Place, found: Checkpoint, state: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        about, owners = state["deepspeed"], self._owners(found, state["names"])
        self._check_size(found, owners)

        def fetch(name: str) -> Any:
            return self._connector.load(found.id, keys=[f"files/{name}"], rank=owners[name])["files"][name]

        # DeepSpeed looks for the files itself before it asks the engine for them.
        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            folder = Path(scratch, "tag")
            folder.mkdir()
            for name in owners:
                (folder / Path(name).name).touch()
            with (
                self._through(_Files(folder, state.get("files", {}), fetch)),
                self._blaming_stage(found, about["stage"]),
            ):
                path, client_state = self._load(scratch, "tag", *args, **kwargs)
        return path and os.path.join(asked.folder, about["tag"], os.path.basename(path)), client_state


def attach(engine: Any, ckpt: Checkpointer) -> None:
    """Send `engine.save_checkpoint` and `engine.load_checkpoint` through `ckpt`. Every rank calls it.

    Nothing is then written to their folder.
    """
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(f"attach needs the engine that deepspeed.initialize() returns, not a {type(engine).__name__}.")
    check_hooks("deepspeed", _TESTED, type(engine), *_HOOKS)
    if "save_checkpoint" in vars(engine):
        raise CkptdError("this engine's save_checkpoint has already been replaced. Call attach() once.")
    if engine.zero_nvme_offload_optimizer():
        raise CkptdError(
            "with NVMe offload DeepSpeed copies files past its checkpoint engine. Offload to the CPU instead."
        )
    if type(engine.checkpoint_engine).__name__ != "TorchCheckpointEngine":
        raise CkptdError("ckptd takes the place of DeepSpeed's own writers. Remove checkpoint.writer from the config.")
    attachment = _Attachment(engine, ckpt)
    classes.admit()
    attachment.prepare_after_first_step()
    engine.save_checkpoint, engine.load_checkpoint = attachment.save_checkpoint, attachment.load_checkpoint
