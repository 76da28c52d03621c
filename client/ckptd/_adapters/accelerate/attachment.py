"""Runs an Accelerator's own `save_state` and `load_state` on the real folder, with their bulk in a run."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate

from ckptd import Checkpoint, Checkpointer, CkptdError
from ckptd.adapter import LaidOut, NoSuchPlace, Serving, beneath, check_hooks, own_code

from ..._adapting.frameworks import step_in
from .callers import Callers
from .calls import LOADERS, SAVERS, LoadCall, SaveCall, load_file, weight_files
from .folders import ABOUT, AUTOMATIC, StateFolders
from .parts import AcceleratorParts

_TESTED = "1.16"
_STOCK = accelerate.Accelerator


class _AttachedAccelerator:
    def __init__(self, accelerator: Any, ckpt: Checkpointer, tokenizer: Any, write_files: bool | None) -> None:
        self._accelerator, self._config = accelerator, accelerator.project_configuration
        self._override = own_code(accelerator, ["save_state"], ["accelerate"])
        self._parts = AcceleratorParts(accelerator, ckpt, tokenizer)
        self._folders = StateFolders(ckpt, self._config, write_files)
        self._connector = self._folders.connector
        self._folders.rejoin()
        self._set_limit()
        self.latest = self._folders.start()
        if self.latest is None:
            self._folders.go_on_from(None)
            self._prepare()
        self._callers = Callers(self._folders, accelerator) if accelerator.num_processes > 1 else None
        # Repeats the save of the call under way.
        self._save_again: Callable[[], object] | None = None
        # The automatic number that follows the checkpoint which was loaded, until the next save.
        self._goes_on_at: int | None = None

    def end_training(self, stock: Callable[[], None]) -> None:
        # To destroy the process group may wait for rank 0, while that waits to hear of this rank.
        if self._callers:
            self._callers.end()
        stock()

    def _set_limit(self) -> None:
        if self._config.automatic_checkpoint_naming and self._config.total_limit is not None:
            self._connector.keep_newest(max(1, self._config.total_limit), AUTOMATIC)
        else:
            self._connector.keep_named()

    def _prepare(self) -> None:
        parts = self._parts
        for one in list(parts.engines.values())[:1]:
            one.prepare_after_first_step(lambda one=one: parts.weights.of(one.engine, "model") | parts.for_export())
        if parts.models and not parts.is_deepspeed:
            self._connector.prepare(parts.tensors(parts.models) | parts.for_export())

    # Saving.

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """The state is taken when Accelerate's own method ends. A subclass's may change the weights after that."""
        try:
            with beneath(_STOCK, "save_state", self._accelerator, self._save):
                result = type(self._accelerator).save_state(self._accelerator, *args, **kwargs)
            if self._save_again and self._override and not self._folders.add_changes():
                self._save_again()
        finally:
            self._save_again = None
        return result

    def _save(self, stock: Any, _: Any, output_dir: Any = None, safe_serialization: bool = True, **kwargs: Any) -> Any:
        accelerator, config, parts, folders = self._accelerator, self._config, self._parts, self._folders
        save_state = functools.partial(stock, accelerator, output_dir, safe_serialization, **kwargs)
        if config.automatic_checkpoint_naming:
            output_dir = folders.automatic / f"{AUTOMATIC}{config.iteration}"
        if output_dir is None:
            raise ValueError("save_state needs a folder, unless the project has automatic_checkpoint_naming.")
        aliases, self._save_again = folders.turn_to(path := Path(output_dir)), None
        are_sharded = parts.are_sharded
        # With shards, Accelerate itself needs every rank to call.
        if self._callers and not are_sharded and not self._callers.takes_part(path.name):
            return SaveCall(parts, path, bool(folders.write_files)).run(save_state)
        self._set_limit()
        self._connector.check_can_save("Call load_state() first")
        if self._goes_on_at == config.iteration and accelerator.is_local_main_process:
            # Accelerate never saves to an automatic folder that exists, and these are being redone.
            folders.clear_out(filter(folders.is_noted, folders.numbered(config.iteration)))
        self._goes_on_at = None
        reader = self._override
        if not are_sharded and folders.has_new(path, weight_files(len(parts.models), safe_serialization)):
            reader = reader or "whatever the weights that were already in the folder are for"
        # Accelerate would expand no ~ here.
        writing = folders.begin(os.path.abspath(path), reader=reader, replaces=())
        result = (saving := SaveCall(parts, path, writing.writes_files)).run(save_state)

        # As in Accelerate's files, what rank 0's hooks have done counts.
        sources, bulk = folders.all_written(writing, (saving.sources, saving.bulk))
        changed = saving.weights if accelerator.is_main_process else [None] * len(sources)
        models = [changed[at] if source is None else parts.models[source] for at, source in enumerate(sources)]
        state = parts.tensors(parts.models if parts.is_fsdp else models) | saving.state | parts.for_export()
        state |= {ABOUT: self._about(len(models), saving)} if accelerator.is_main_process else {}
        folders.remove_stale(writing, bulk)
        step = folders.save(writing, step_in(path), state, leave_out=bulk, aliases=aliases).checkpoint.step
        if writing.writes_files:
            # By the time of a second save, only the files are sure to have the weights that the subclass means.
            bulk = [name for name in bulk if name not in weight_files(len(models), safe_serialization)]
            state = state | ({ABOUT: self._about(0, saving)} if accelerator.is_main_process else {})
        self._save_again = functools.partial(folders.save, writing, step, state, leave_out=bulk, aliases=aliases)
        return result

    def _about(self, models: int, saving: SaveCall) -> dict[str, Any]:
        accelerator, parts = self._accelerator, self._parts
        return {
            "places": saving.places,
            "is_in_project": self._folders.root is not None,
            "models": models,
            "step": accelerator.step,
            "ranks": accelerator.num_processes,
            "registered": len(parts.registered),
            "deepspeed": parts.is_deepspeed,
            # For an export of Accelerate's own files.
            "fsdp": accelerator.state.fsdp_plugin.state_dict_type.name if parts.is_fsdp else None,
        }

    # Loading.

    def load_state(self, *args: Any, restart_loaders: bool = False, **kwargs: Any) -> Any:
        with beneath(_STOCK, "load_state", self._accelerator, functools.partial(self._load, restart_loaders)):
            return type(self._accelerator).load_state(self._accelerator, *args, **kwargs)

    def _load(
        self, restart_loaders: bool, stock: Any, _: Any, /, input_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        def load_state(folder: Any) -> Any:
            return stock(self._accelerator, folder, *args, **kwargs)

        def from_run(laid_out: LaidOut) -> Path:
            LoadCall(self._parts, self._connector, laid_out, restart_loaders).run(load_state)
            return laid_out.folder

        folders = self._folders
        if self._callers and not (self._callers.takes_part("/load_state") and len(self._connector.gather(None)) > 1):
            raise CkptdError("every rank must call load_state(). On one alone, use ckpt.read({'model': model}, ref).")
        self._set_limit()
        path = None if input_dir is None or str(input_dir).startswith("ckptd:") else Path(input_dir).expanduser()
        if input_dir is None:
            ref = "latest" if self._connector.look_up("latest") else None
        else:
            ref = folders.find(input_dir, earlier=folders.turn_to(path)[:1] if path else ())
        if ref:
            path = folders.load(ref, path, from_run)
        else:
            self._load_files(path := self._with_files(path), load_state)
        if self._config.automatic_checkpoint_naming and path.name.startswith(AUTOMATIC):
            self._goes_on_at = (step_in(path) or 0) + 1
            self._config.iteration = max(self._config.iteration, self._goes_on_at)
        self._prepare()

    def _with_files(self, path: Path | None) -> Path:
        """The folder of Accelerate's own files that is meant, as the run has no checkpoint for it."""
        folders, run = self._folders, self._connector.run
        if path is None:
            numbered = folders.numbered() if self._config.automatic_checkpoint_naming else []
            if own := list(filter(folders.has_files, numbered)):
                return own[-1]
            raise NoSuchPlace(f"run {run!r} has no checkpoints yet. attach() returns None then, so test its result.")
        if self._connector.from_rank_0(lambda: folders.has_files(path) if folders.is_noted(path) else path.is_dir()):
            return path
        hint = f"`ckptd ls {run}` lists them, and load_state() with no folder takes the latest."
        if self._connector.look_up(name := folders.turn_to(path)[-1]):
            hint = f"It has a {name} from another folder. Load that as 'ckptd:{name}'."
        raise NoSuchPlace(f"{path} is neither a folder of Accelerate's files nor a checkpoint of run {run!r}. {hint}")

    def _load_files(self, path: Path, load_state: Callable[[Any], Any]) -> None:
        def without_code(_: Any, registered: Any, folder: Any, number: int) -> None:
            registered.load_state_dict(load_file(Path(folder, f"custom_checkpoint_{number}.pkl"), self._connector))

        # Some files of a folder with a note may have come from a store.
        is_trusted = self._connector.allow_pickle or not self._folders.is_noted(path)
        guard = beneath(accelerate.accelerator, "load_custom_state", path, without_code)
        with contextlib.nullcontext() if is_trusted else guard:
            load_state(str(path))
        self._folders.go_on_from(None)


def attach(
    accelerator: Any, ckpt: Checkpointer, *, tokenizer: Any = None, write_files: bool | None = None
) -> Checkpoint | None:
    """Send `accelerator.save_state` and `load_state` through `ckpt`. Every rank calls it, best after `prepare`.

    Returns the run's latest checkpoint, or `None` for a new run. An export will have `tokenizer`.
    `write_files` says whether the weights and the optimizer's state are also written to the folder. By default they
    are if something may read them there.
    """
    if not isinstance(accelerator, _STOCK):
        raise TypeError(f"attach needs an accelerate.Accelerator, not a {type(accelerator).__name__}.")
    Serving(None, tokenizer)
    check_hooks("accelerate", _TESTED, accelerator, "_models", "_optimizers", "_dataloaders", "_custom_objects")
    check_hooks("accelerate", _TESTED, accelerate.accelerator, *SAVERS, *LOADERS)
    if "save_state" in vars(accelerator):
        raise CkptdError("this Accelerator's save_state has already been replaced. Call attach() once.")
    if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
        raise CkptdError(
            f"ckptd can't save for Accelerate's {accelerator.distributed_type.value} mode. "
            "Use Accelerate's own files, or for Megatron ckptd.megatron."
        )
    attachment = _AttachedAccelerator(accelerator, ckpt, tokenizer, write_files)
    accelerator.save_state, accelerator.load_state = attachment.save_state, attachment.load_state
    accelerator.end_training = functools.partial(attachment.end_training, accelerator.end_training)
    return attachment.latest
