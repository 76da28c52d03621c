"""Takes the place of an engine's `save_checkpoint` and `load_checkpoint`."""

import inspect
import logging
import os
from pathlib import Path
from typing import Any

import deepspeed
import torch.distributed as dist

from ckptd import Checkpoint, Checkpointer, CkptdError, NotFound, StateMismatch
from ckptd.adapter import Connector, as_name

from . import partitions
from .places import Place, from_all_ranks, spells_step

log = logging.getLogger("ckptd")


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
        self._load = engine.load_checkpoint
        self._partitions = partitions.Partitions(engine, ckpt)
        self._partitions.prepare_after_first_step(
            lambda: {"model": engine.module.state_dict()} if engine.save_non_zero_checkpoint else {}
        )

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
        name, folder = as_name(tag), Place.of(save_dir, None)
        self._folders.add(folder.alias)
        about = {"tag": tag, "offset": self._offset, "folder": folder.path, "several_folders": len(self._folders) > 1}
        self._ckpt.save(
            max(self._floor, self._offset + step),
            self._partitions.capture(about, client_state, *args, **kwargs),
            # A tag that only spells the step is no sign that the user wants this one kept.
            tags=([] if spells_step(tag, step) else [name]) + ([folder.alias] if folder.is_for_best else []),
            aliases=(name, folder.alias, Place.of(save_dir, tag).alias),
        )
        return True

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
        is_known = asked.alias in latest.aliases or self._connector.look_up(asked.alias) is not None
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
        found, state = partitions.read(self._connector, ref)
        if (checkpoint := found.checkpoint) is None:
            raise NotFound(f"run {self._connector.run!r} has just been removed.")
        if "folder" not in (about := state["deepspeed"]):
            raise StateMismatch(
                f"step {checkpoint.step} was saved by a trainer that drives DeepSpeed. Resume it with that trainer."
            )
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
        path, client_state = self._partitions.apply(found, state, *args, **kwargs)
        return path and os.path.join(asked.folder, state["deepspeed"]["tag"], os.path.basename(path)), client_state


def attach(engine: Any, ckpt: Checkpointer) -> None:
    """Send `engine.save_checkpoint` and `engine.load_checkpoint` through `ckpt`. Every rank calls it.

    Nothing is then written to their folder.
    """
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(f"attach needs the engine that deepspeed.initialize() returns, not a {type(engine).__name__}.")
    if "save_checkpoint" in vars(engine):
        raise CkptdError("this engine's save_checkpoint has already been replaced. Call attach() once.")
    attachment = _Attachment(engine, ckpt)
    engine.save_checkpoint, engine.load_checkpoint = attachment.save_checkpoint, attachment.load_checkpoint
