"""The `Trainer` saves and loads by its own code, in real folders. Only weights and optimizer state go another way."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import deepspeed_load_checkpoint

from ckptd import Checkpoint, Checkpointer, CkptdError, NotFound, RunExists
from ckptd.adapter import FellBack, LaidOut, Writing, check_hooks, numbers_in, own_code, replacing, reseed_after

from . import readers, resuming
from .answering import Answering
from .resuming import ABOUT, PREFIX, STATE_FILE, WEIGHT_FILES
from .ways import FsdpWay, WholeWay

_TESTED = "5.27"
_BEST = "best-model"

# What follows it in a subclass is some Trainer.
_Base: Any = object


def _choose_way(trainer: Any, ckpt: Checkpointer) -> WholeWay:
    """How to save this Trainer's model and optimizer. Raises if its set-up can't be saved."""
    if trainer.is_fsdp_xla_enabled:
        raise CkptdError("ckptd can't save a model that XLA has sharded. Use the stock Trainer there.")
    if trainer.is_deepspeed_enabled:
        # DeepSpeed is optional, and slow to import.
        from .partitioned import DeepSpeedWay

        return DeepSpeedWay(trainer, ckpt)
    is_sharded = trainer.is_fsdp_enabled or any(isinstance(p, DTensor) for p in trainer.model.parameters())
    return (FsdpWay if is_sharded else WholeWay)(trainer, ckpt)


class _Adapter:
    """All that ckptd keeps for one Trainer."""

    def __init__(self, trainer: Any, ckpt: Checkpointer, write_files: bool | None) -> None:
        self.trainer, self.ckpt = trainer, ckpt
        self.folders = resuming.TrainerFolders(ckpt, WEIGHT_FILES, write_files=write_files)
        self.connector = self.folders.connector
        # The save that is under way, and the one that `on_save` has yet to follow.
        self.writing: Writing | None = None
        self._written: Writing | None = None
        self.begin_training()
        # On the instance, so that they also enclose the overrides of a class that derives from the mixin.
        save, load_best = trainer._save_checkpoint, trainer._load_best_model
        trainer._save_checkpoint = lambda *args, **kwargs: self.save_checkpoint(save, *args, **kwargs)
        trainer._load_best_model = lambda: self.load_best_model(load_best)

    def begin_training(self) -> None:
        self.way, self.folders.root = _choose_way(self.trainer, self.ckpt), self.trainer._get_output_dir(None)
        self.folders.bulk = WEIGHT_FILES + self.way.optimizer_files
        self.is_sharded = type(self.way) is not WholeWay
        self.folders.unpickled = self.way.optimizer_files * (self.is_sharded and not self.connector.allow_pickle)
        if (limit := self.trainer.args.save_total_limit or 0) > 0:
            # As the Trainer counts: the best and the newest always stay, and count towards the limit.
            self.connector.keep_newest(limit, PREFIX, counting=_BEST)
        else:
            self.connector.keep_named()
        # The checkpoint that is being loaded, what it says of itself, and what has been read but not yet applied.
        self.laid_out: LaidOut | None = None
        self.about: dict[str, Any] = {}
        self.state: dict[str, Any] | None = None
        self.wanted: Any = None
        # Where this call of `train` began, and whether the present try from there has saved.
        self.origin: Checkpoint | None = None
        self.try_has_saved = self.has_applied = False

    # Saving.

    def save_checkpoint(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, step = self.trainer, self.trainer.state.global_step
        self.folders.root = trainer._get_output_dir(None)
        writing = self.folders.begin(Path(self.folders.root, f"{PREFIX}{step}"), reader=readers.first(trainer))
        # The limit comes last. If the folders' times are close it goes by their numbers, and may remove this one.
        limits: list[dict[str, Any]] = []
        later = replacing(transformers.trainer, "rotate_checkpoints", lambda **given: limits.append(given))
        with self.folders.holding_back(writing), replacing(self, "writing", writing), later:
            result = stock(*args, **kwargs)
        if trainer.args.should_save and not (writing.path / STATE_FILE).is_file():
            raise CkptdError(
                f"{type(trainer).__name__} has left no {STATE_FILE} in {writing.path}, so ckptd can't tell what it has "
                "saved. Keep each checkpoint in the Trainer's own folder, and copy it from there."
            )
        self._save(writing, self._own_files())
        for given in limits:
            transformers.trainer.rotate_checkpoints(**given)
        self._written = writing
        return result

    def _own_files(self) -> str:
        """What a subclass's own code saves or loads is kept as files: "all" the bulk, or the "weights"."""
        if own_code(self.trainer, readers.OPTIMIZER_METHODS, readers.KNOWN):
            return "weights" if self.folders.unpickled else "all"
        return "weights" if own_code(self.trainer, readers.WEIGHT_METHODS, readers.KNOWN) else ""

    def after_on_save(self, stock: Callable[..., Any], *args: Any) -> Any:
        """The save comes first, as callbacks may ask after it. If they change much, it is made again."""
        control, written, self._written = stock(*args), self._written, None
        if written and written.has_reader and not self.folders.add_changes():
            self._save(written, self._own_files() or "weights")
        return control

    def bypassing(self, folder: Any) -> contextlib.AbstractContextManager[None]:
        writing = self.writing
        is_held = writing and not writing.writes_files and folder and os.path.realpath(folder) == str(writing.path)
        return self.way.bypassing() if is_held else contextlib.nullcontext()

    def _save(self, writing: Writing, files: str) -> None:
        trainer, step, files = self.trainer, self.trainer.state.global_step, files * writing.writes_files
        has_optimizer = not trainer.args.save_only_model and files != "all"
        state = self.way.state(has_optimizer=has_optimizer)
        if trainer.is_world_process_zero():
            state[ABOUT] = {"samples": trainer.get_total_train_batch_size(trainer.args), "files": files}
            state[ABOUT] |= {"optimizer": has_optimizer, "deepspeed": trainer.is_deepspeed_enabled}
        logged = (entry for entry in trainer.state.log_history[-8:] if entry.get("step") == step)
        self.folders.save(
            writing,
            step,
            state,
            leave_out={"": None, "weights": self.way.optimizer_files, "all": ()}[files],
            metrics=numbers_in({key: value for entry in logged for key, value in entry.items() if key != "step"}),
            tags=[_BEST] * (trainer.state.best_global_step == step),
            aliases=[writing.path.name],
        )
        if not self.try_has_saved and (best := trainer.state.best_global_step) not in (None, step):
            # A checkpoint that has just been abandoned may have the tag.
            found = self.connector.look_up(f"{PREFIX}{best}")
            if found and _BEST not in found.tags and self.connector.rank == 0:
                with contextlib.suppress(NotFound):
                    self.ckpt.tag(_BEST, found)
        self.try_has_saved = True

    # Loading.

    def start_without_run(self, *, has_later_files: bool) -> None:
        """From nothing, or from real files."""
        if has_later_files:
            self.folders.go_on_from(None)
        self.connector.check_can_save("Pass resume_from_checkpoint=True to train()")
        if (latest := self.connector.look_up("latest")) and self.folders.is_own(latest) and not has_later_files:
            raise RunExists("this process has already saved to its run. Resume it, or give a new Trainer another run.")
        if latest is None:
            self.folders.go_on_from(None)
            self.folders.put_back([self.folders.root or ""])

    def lay_out(self, ref: Any, path: Any = None) -> LaidOut:
        self.laid_out, self.state = self.folders.lay_out(ref, path), None
        self.about = resuming.describe(self.trainer, self.folders, self.laid_out)
        return self.laid_out

    @property
    def has_weight_files(self) -> bool:
        """Whether the checkpoint has kept the files that the Trainer's own loading needs."""
        return self.about["files"] in (["all"] if self.is_sharded else ["all", "weights"])

    def loading(self, folder: Any) -> LaidOut | None:
        laid_out = self.laid_out
        return laid_out if laid_out and folder and os.path.realpath(folder) == str(laid_out.folder.resolve()) else None

    def resume(self, ref: Any, path: Any = None) -> str:
        """Returns the folder to resume from."""
        self.folders.put_back([self.folders.root or ""])
        laid_out = self.lay_out(ref, path)
        resuming.check_fits(self.trainer, self.connector.run, laid_out.checkpoint, self.about)
        if self.trainer.is_deepspeed_enabled:
            # Before the engine is made, which is too late to fall back.
            self.read(laid_out)
        return str(laid_out.folder)

    def read(self, laid_out: LaidOut, *, weights: bool = True) -> None:
        """Fill what can be filled by now, and keep the rest in `state`."""
        found, self.state = self.way.read(laid_out, weights=weights, optimizer=self.about["optimizer"])
        if self.origin is None:
            self.folders.go_on_from(found, back=self.wanted is not True)
            # A further try reads the same one.
            self.origin, laid_out.ref = laid_out.checkpoint, laid_out.checkpoint.id

    def load_optimizer(self, laid_out: LaidOut) -> None:
        """Also for a subclass that has looked for files by itself, where the checkpoint has kept none."""
        if self.state is None:
            self.read(laid_out, weights=not self.about["files"])
        # A further try finds nothing if the limit has removed the folder.
        if self.about["optimizer"] and (scheduler := laid_out.folder / "scheduler.pt").is_file():
            self.way.apply(laid_out.checkpoint, self.state or {})
            self.trainer.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))
        self.has_applied = True

    def load_partitions(self, engine: Any, folder: str, **kwargs: Any) -> None:
        if not ((laid_out := self.loading(folder)) and self.about["optimizer"]):
            deepspeed_load_checkpoint(engine, folder, **kwargs)
            return
        if self.state is None:
            self.read(laid_out)
        self.way.apply(laid_out.checkpoint, self.state or {})
        self.state = None

    def begin_try(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """Around `on_train_begin`. After `auto_find_batch_size` has run out of memory, the steps begin again."""
        if self.try_has_saved:
            self.folders.go_back(self.origin)
        self.try_has_saved = False
        control = stock(args, state, control)
        if self.laid_out and not (self.has_applied or self.trainer.is_deepspeed_enabled):
            self.load_optimizer(self.laid_out)
        if self.origin:
            self._check_is_no_other_fold(self.origin, is_done=state.global_step >= state.max_steps)
            # The Trainer forgets the best one if output_dir has changed.
            if (best := Path(self.folders.root or "", f"{PREFIX}{state.best_global_step}")).is_dir():
                state.best_model_checkpoint = state.best_model_checkpoint or str(best)
        if args.save_strategy != "no":
            self.way.prepare()
        return control

    def _check_is_no_other_fold(self, saved: Checkpoint, *, is_done: bool) -> None:
        here = self.connector.from_rank_0(lambda: os.path.realpath(self.folders.root or ""))
        is_from_elsewhere = self.wanted is True and saved.paths and here not in map(os.path.dirname, saved.paths)
        if is_from_elsewhere and (is_done or self.folders.is_own(saved)):
            raise RunExists(
                f"run {self.connector.run!r} has nothing from {self.folders.root}, and its latest checkpoint is from "
                f"the training in {os.path.dirname(saved.paths[-1])}, which is over. Give each fold or trial a run of "
                'its own. To go on from that checkpoint, pass resume_from_checkpoint="latest".'
            )

    def load_best_model(self, stock: Callable[[], None]) -> None:
        self.laid_out, best = None, Path(self.trainer.state.best_model_checkpoint)
        # If it has been deleted, the Trainer says so.
        with contextlib.suppress(NotFound):
            if ref := self.folders.find_folder(best):
                self.lay_out(ref, best)
        if self.laid_out and not self.trainer.is_deepspeed_enabled:
            self.way.read(self.laid_out, weights=True, optimizer=False)
        stock()


class _Beneath(transformers.Trainer):
    """It comes just before `transformers.Trainer` among the bases, so every override runs before it."""

    _ckptd: _Adapter

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        with self._ckptd.bypassing(output_dir):
            super().save_model(output_dir, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # Under FSDP, the folder is made by a call that may now be skipped.
        os.makedirs(output_dir, exist_ok=True)
        with self._ckptd.bypassing(output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if laid_out := (adapter := self._ckptd).loading(resume_from_checkpoint):
            adapter.read(laid_out)
        if not laid_out or adapter.has_weight_files:
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if (laid_out := (adapter := self._ckptd).loading(checkpoint)) and not self.is_deepspeed_enabled:
            adapter.load_optimizer(laid_out)
        if not (laid_out and adapter.about["optimizer"]) or self.is_deepspeed_enabled:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if (laid_out := self._ckptd.loading(checkpoint)) and laid_out.checkpoint.world_size != self.args.world_size:
            reseed_after(laid_out.checkpoint)
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        has_read = (adapter := self._ckptd).loading(self.state.best_model_checkpoint) and not self.is_deepspeed_enabled
        if not has_read or adapter.has_weight_files:
            super()._load_best_model()


class TrainerMixin(_Base):
    """Put it before any subclass of `transformers.Trainer`, and pass `checkpointer=`.

    `write_files` says whether the weights and the optimizer's state are also written to each checkpoint's folder.
    By default they are if a callback or a subclass may read them.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come first: class {cls.__name__}(TrainerMixin, SomeTrainer).")
        if issubclass(cls, transformers.Trainer) and not issubclass(cls, _Beneath):
            cls.__bases__ = *(base for base in cls.__bases__ if base is not transformers.Trainer), _Beneath

    def __init__(self, *args: Any, checkpointer: Checkpointer, write_files: bool | None = None, **kwargs: Any) -> None:
        hooks = *readers.WEIGHT_METHODS, *readers.OPTIMIZER_METHODS, "_get_output_dir", "_maybe_log_save_evaluate"
        check_hooks("transformers", _TESTED, transformers.Trainer, *hooks, "_run_epoch")
        check_hooks("transformers", _TESTED, transformers.trainer, "rotate_checkpoints", "deepspeed_load_checkpoint")
        self.checkpointer = checkpointer
        super().__init__(*args, **kwargs)
        self._ckptd = _Adapter(self, checkpointer, write_files)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`resume_from_checkpoint` may be `True`, which starts a new run afresh, a ref, or a folder."""
        if trial is not None:
            raise CkptdError("a hyperparameter search needs a run for each trial. Use the stock Trainer for it.")
        (adapter := self._ckptd).begin_training()
        # From a command line it comes as text.
        wanted = {"true": True, "false": None}.get(str(resume_from_checkpoint).lower(), resume_from_checkpoint)
        adapter.wanted, (ref, folder) = wanted, (None, None) if wanted is None else adapter.folders.choose(wanted)
        if ref is None:
            adapter.start_without_run(has_later_files=wanted is True and folder is not None)
        handler = self.callback_handler
        with (
            replacing(handler, "on_train_begin", functools.partial(adapter.begin_try, handler.on_train_begin)),
            replacing(handler, "on_save", functools.partial(adapter.after_on_save, handler.on_save)),
            Answering(self, adapter.connector),
            replacing(transformers.trainer, "deepspeed_load_checkpoint", adapter.load_partitions),
        ):
            try:
                result = super().train(folder if ref is None else adapter.resume(ref, folder), trial, *args, **kwargs)
            except FellBack as earlier:
                adapter.wanted = earlier.ref
                if hook := getattr(self, "neftune_hook_handle", None):
                    hook.remove()
                result = super().train(adapter.resume(earlier.ref), trial, *args, **kwargs)
            finally:
                adapter.laid_out = adapter.state = None
        adapter.connector.finish()
        return result

    def _load_from_checkpoint(self, folder: str, *args: Any, **kwargs: Any) -> None:
        if (laid_out := self._ckptd.loading(folder)) and self._ckptd.about["files"] is None:
            # Format 2's adapter saved no files, which the loading of a Trainer such as sentence-transformers' needs.
            self._ckptd.read(laid_out)
        else:
            super()._load_from_checkpoint(folder, *args, **kwargs)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with two more arguments: `checkpointer` and `write_files`."""
