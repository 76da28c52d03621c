"""Runs an engine's own `save_checkpoint` and `load_checkpoint`, a subclass's included, and steps in beneath them."""

import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine

from ckptd import Checkpointer, CkptdError, Corrupt, StateMismatch
from ckptd.adapter import LaidOut, NoSuchPlace, beneath, own_code

from ..._log import log
from . import partitions
from .tags import TagFolders

Method = Callable[..., Any]
# By the id of the Checkpointer, as several engines may share one.
_tags: "weakref.WeakValueDictionary[int, TagFolders]" = weakref.WeakValueDictionary()


class _AttachedEngine:
    def __init__(self, engine: Any, ckpt: Checkpointer, write_files: bool | None) -> None:
        self._engine, self._partitions = engine, partitions.Partitions(engine, ckpt)
        self._partitions.prepare_after_first_step(
            lambda: {"model": engine.module.state_dict()} if engine.save_non_zero_checkpoint else {}
        )
        tags = TagFolders(ckpt, partitions.BULK, write_files=write_files)
        self._tags, self._connector, self._write_files = _tags.setdefault(id(ckpt), tags), tags.connector, write_files
        if self._tags is tags:
            # The script may look at the disk before it loads.
            tags.mend_latest()
            tags.put_back()
        # Added to the engine's steps once those have begun again, as after a load of the weights alone.
        self._offset = 0
        # The end of a save that has begun. It waits until a subclass has written its own files too.
        self._ending: Callable[[], None] | None = None
        self._override = own_code(engine, ["save_checkpoint"], ["deepspeed"])

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        self._connector.check_can_save("Call load_checkpoint() first")
        engine, self._ending = self._engine, None
        given = (args[0] if args else kwargs.get("save_dir")) if self._override else None
        watched = Path(given) if isinstance(given, str | os.PathLike) else None
        before = set(watched.glob("*")) if watched else set()
        with beneath(DeepSpeedEngine, "save_checkpoint", engine, self._save):
            result = type(engine).save_checkpoint(engine, *args, **kwargs)
        if not self._end() and watched and any(map(self._tags.has_files, set(watched.glob("*")) - before)):
            raise CkptdError(
                f"{type(engine).__name__}.save_checkpoint wrote to {watched} without calling DeepSpeed's own, so "
                "ckptd has saved nothing. Have it call super().save_checkpoint()."
            )
        return result

    def _end(self) -> bool:
        ending, self._ending = self._ending, None
        if ending:
            ending()
        return ending is not None

    def _save(
        self,
        stock: Method,
        engine: Any,
        /,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        save_latest: Any = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not save_dir:
            return stock(engine, save_dir)
        self._end()
        folder, step = Path(save_dir).resolve(), engine.global_steps
        name, self._tags.write_files = f"global_step{step}" if tag is None else str(tag), self._write_files
        writing = self._tags.begin(folder / name, reader=self._override)
        # A subclass may change the weights again before the save ends, as when it has swapped an average in.
        copies = bool(self._override)
        held = partitions.HeldFiles(folder / name, engine.checkpoint_engine, writes=writing.writes_files, copies=copies)
        with self._partitions.through(held):
            result = stock(engine, save_dir, tag, client_state or {}, save_latest, *args, **kwargs)

        def end() -> None:
            about = {"tag": name, "offset": self._offset, "folder": str(folder), "time": time.time()}
            state = self._partitions.state(held.files, about)
            self._tags.save_tag(writing, folder, name, self._offset + step, state, bool(save_latest))

        self._ending = end
        return result

    def load_checkpoint(self, load_dir: Any, *args: Any, **kwargs: Any) -> Any:
        """The folder is laid out before a subclass runs, as that may read it first."""

        def through_subclass(method: Method, *args: Any, **kwargs: Any) -> Any:
            with beneath(DeepSpeedEngine, "load_checkpoint", self._engine, method):
                return type(self._engine).load_checkpoint(self._engine, *args, **kwargs)

        return self._load(through_subclass, self._load_beneath, load_dir, *args, **kwargs)

    def _load_beneath(self, stock: Method, engine: Any, /, load_dir: Any, *args: Any, **kwargs: Any) -> Any:
        """A subclass may ask DeepSpeed for another folder than it was given."""
        return self._load(lambda own, *a, **k: own(stock, engine, *a, **k), self._load_files, load_dir, *args, **kwargs)

    def _find(self, load_dir: Any, tag: object, *, resumes: bool) -> tuple[str | None, Path | None]:
        """The ref for the arguments of `load_checkpoint`, and the tag's folder. With no ref, they are DeepSpeed's."""
        if os.fspath(load_dir).startswith("ckptd:"):
            ref = self._tags.find(load_dir)
            return ref if ref != "latest" or self._connector.look_up(ref) else None, None
        ref, named = self._tags.find_tag(folder := Path(load_dir).resolve(), tag, resumes=resumes)
        return ref, folder / (named or "")

    def _load(self, call: Method, otherwise: Method, load_dir: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`call` takes what is to stand in for DeepSpeed's own method, and then the arguments."""
        tag = args[0] if args else kwargs.get("tag")
        is_partial = args[1:] or kwargs.get("load_module_only") or not kwargs.get("load_optimizer_states", True)
        ref, path = self._find(load_dir, tag, resumes=tag is None and not is_partial)
        if ref is None:
            return call(otherwise, load_dir, *args, **kwargs)
        weights_only = False

        def work(laid_out: LaidOut) -> Any:
            found, state = partitions.read(self._connector, laid_out.ref, leaving=TagFolders.KEYS)
            laid_out.check(found)
            checkpoint, folder, about = laid_out.checkpoint, laid_out.folder, state["deepspeed"]
            if "folder" not in about:
                raise StateMismatch(
                    f"step {checkpoint.step} was saved by a trainer that drives DeepSpeed. Resume it with that trainer."
                )
            parent = Path(load_dir).resolve() if path and checkpoint.paths else folder.parent
            if not folder.is_relative_to(parent):
                raise Corrupt(f"the newest checkpoint in {load_dir} is damaged. Load an earlier one by its tag.")
            # Under a ref it is the checkpoint that names the folder, so that must be one of the job's own.
            if self._connector.from_rank_0(lambda: path is not None or Path.cwd() in parent.parents):
                self._tags.put_beside(parent, folder, about.get("time", 0))

            def apply(stock: Method, engine: Any, /, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
                nonlocal weights_only
                if Path(load_dir, TagFolders.tag_for(Path(load_dir), tag) or "").resolve() != folder.resolve():
                    return self._load_beneath(stock, engine, load_dir, tag, *args, **kwargs)
                weights_only = bool(args[3] if args[3:] else kwargs.get("load_module_only"))
                self._offset = about["offset"]
                file, client_state = self._partitions.apply(checkpoint, state, *args, real=folder, load=stock, **kwargs)
                return file and os.path.join(load_dir, folder.relative_to(parent), os.path.basename(file)), client_state

            if folder == path and TagFolders.tag_for(parent, tag) == os.path.relpath(folder, parent):
                return call(apply, load_dir, *args, **kwargs)
            place = (load_dir if path and checkpoint.paths else str(parent)), os.path.relpath(folder, parent)
            return call(apply, *place, *args[1:], **{key: value for key, value in kwargs.items() if key != "tag"})

        result = self._tags.load(ref, path, work)
        if weights_only:
            self._count_on()
        return result

    def _load_files(
        self, stock: Method, engine: Any, /, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        folder, run = Path(load_dir), self._connector.run
        named = TagFolders.tag_for(folder, tag)
        has_files = self._connector.gather(named is not None and any((folder / named).glob("*.pt")))
        if any(has_files) and not all(has_files):
            raise NoSuchPlace(
                f"rank {has_files.index(True)} has DeepSpeed's files in {folder}, and rank {has_files.index(False)} "
                "has none. Copy them to every node, or remove them."
            )
        if named is not None and not any(has_files):
            source = f"{folder / 'latest'} names" if tag is None else "you asked for"
            raise NoSuchPlace(f"{source} the tag {named!r}, but run {run!r}, like {folder}, lacks it.")
        result = stock(engine, load_dir, tag, *args, **kwargs)
        if self._count_on() and result[0] is None and self._connector.rank == 0:
            log.info(
                'run %r has nothing from %s. If its folder changes at each launch, load "ckptd:latest".', run, folder
            )
        return result

    def _count_on(self) -> bool:
        """Number later saves on from the run's latest, and abandon nothing. Returns whether there is one."""
        self._tags.go_on_from(None)
        latest = self._connector.look_up("latest")
        self._offset = max(0, latest.step - self._engine.global_steps) if latest else 0
        return latest is not None


def attach(engine: Any, ckpt: Checkpointer, *, write_files: bool | None = None) -> None:
    """Send the weights and optimizer state of `engine.save_checkpoint` and `load_checkpoint` through `ckpt`.

    Every rank calls it. `write_files` says whether they go to the disk as well. By default they do only if something
    may read them there, such as a subclass's `save_checkpoint`.
    """
    if not isinstance(engine, DeepSpeedEngine):
        raise TypeError(f"attach needs the engine that deepspeed.initialize() returns, not a {type(engine).__name__}.")
    if "save_checkpoint" in vars(engine):
        raise CkptdError("this engine's save_checkpoint has already been replaced. Call attach() once.")
    attachment = _AttachedEngine(engine, ckpt, write_files)
    engine.save_checkpoint, engine.load_checkpoint = attachment.save_checkpoint, attachment.load_checkpoint
