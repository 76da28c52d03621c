"""A mixin that overrides how the `Trainer` saves and resumes."""

import contextlib
import copy
import dataclasses
import json
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import transformers
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from ckptd import RNG, Checkpoint, Checkpointer, CkptdError, NotFound, Replicated, RunExists, StateMismatch
from ckptd.adapter import Connector, IfSaved, Verbatim, check_hooks, numbers_in

from . import peft_weights

log = logging.getLogger("ckptd")

_TESTED = "5.27"
_BEST = "best-model"
_ALIAS_PREFIX = "checkpoint-"
_HOOKS = (
    *("_save_checkpoint", "_load_from_checkpoint", "_load_optimizer_and_scheduler"),
    *("_load_rng_state", "_load_best_model", "_inner_training_loop"),
)

# What follows it in a subclass is some Trainer.
_Base: Any = object


def _innermost(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


class _AtTrainBegin(transformers.TrainerCallback):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._call()


class TrainerMixin(_Base):
    """Put it before any subclass of `transformers.Trainer`, and pass `checkpointer=`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come first: class {cls.__name__}(TrainerMixin, SomeTrainer).")

    def __init__(self, *args: Any, checkpointer: Checkpointer, **kwargs: Any) -> None:
        self.checkpointer, self._connector = checkpointer, Connector(checkpointer)
        check_hooks("transformers", _TESTED, transformers.Trainer, *_HOOKS)
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise CkptdError(
                "ckptd's Trainer supports one device and DDP, not the Trainer's DeepSpeed or FSDP options."
            )
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            raise CkptdError('there are no checkpoint folders to push to the Hub. Set hub_strategy="end".')
        self._set_limit()
        # While a resume is under way: the folder that stands for it, its ref, and what is yet to be applied.
        self._resume_folder: str | None = None
        self._resume_ref: Any = "latest"
        self._has_saved = False
        self._resumed: dict[str, Any] = {}
        # Where this call of `train` began, and whether the present try from there has saved.
        self._origin: Checkpoint | None = None
        self._try_has_saved = False
        # After a resume: its best checkpoint, if a later one that is about to be abandoned has taken the tag.
        self._untagged_best: Checkpoint | None = None

    def _is_peft(self) -> bool:
        return peft_weights.is_peft(self._bare_model())

    def _bare_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _find(self, wanted: Any) -> Any:
        """The ref to resume from, or `None` if that is not in the run."""
        is_path = isinstance(wanted, os.PathLike) or (isinstance(wanted, str) and os.sep in wanted)
        if is_path and Path(wanted, "trainer_state.json").is_file():
            return None
        ref = "latest" if wanted is True else Path(wanted).name if is_path else wanted
        try:
            found = self._connector.find(ref)
        except NotFound:
            if isinstance(wanted, str) and os.path.isdir(wanted):
                return None
            raise
        if found.checkpoint is None:
            found.resume()
        elif is_path:
            self._check_folder(Path(wanted), found.checkpoint)
        return ref if found.checkpoint else None

    def _check_folder(self, wanted: Path, found: Checkpoint) -> None:
        """Another experiment's checkpoint-500 is not this run's, even if that folder is missing."""
        folder = os.path.realpath(wanted.parent)
        if str(wanted.parent) == "." or folder == os.path.realpath(self.args.output_dir):
            return
        if (saved_to := self._connector.peek(found, "output_dir")) not in (None, folder):
            raise NotFound(
                f"{wanted} is no checkpoint folder. The run's own {wanted.name} was saved to {saved_to}; "
                f"if you mean that one, pass resume_from_checkpoint={wanted.name!r}."
            )

    def _set_limit(self) -> None:
        # As the Trainer counts: the best and the newest always stay, and count towards the limit.
        limit = self.args.save_total_limit or 0
        self._connector.keep_newest(limit if limit > 0 else None, _ALIAS_PREFIX, counting=_BEST)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`resume_from_checkpoint` may be `True`, which starts a new run afresh, a ref, or a folder of files."""
        if trial is not None:
            raise CkptdError("a hyperparameter search needs a run for each trial. Use the stock Trainer for it.")
        wanted = None if resume_from_checkpoint is False else resume_from_checkpoint
        self._set_limit()
        with tempfile.TemporaryDirectory(prefix="ckptd-") as folder:
            self._resume_folder, self._origin, self._try_has_saved = None, None, False
            if wanted is not None and (ref := self._find(wanted)) is not None:
                self._resume_ref, self._resume_folder, wanted = ref, folder, folder
            elif wanted in (True, "latest"):
                # A job that has been saving to files goes on from those.
                wanted = get_last_checkpoint(self.args.output_dir) if os.path.isdir(self.args.output_dir) else None
            if wanted is None and self._has_saved:
                raise RunExists("this Trainer has already saved to its run. Resume it, or give a new one another run.")
            if self._resume_folder is None:
                self._connector.check_can_save("Pass resume_from_checkpoint=True to train()")
            self.add_callback(preparing := _AtTrainBegin(self._prepare_buffer))
            try:
                result = super().train(wanted, trial, *args, **kwargs)
            finally:
                self.pop_callback(preparing)
        self._connector.finish()
        # A save on SIGTERM leaves an empty folder, which the stock Trainer would take for a checkpoint.
        for left in Path(self.args.output_dir).glob(f"{_ALIAS_PREFIX}*") if self.is_world_process_zero() else ():
            with contextlib.suppress(OSError):
                left.rmdir()
        return result

    def _inner_training_loop(self, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`auto_find_batch_size` calls it again after running out of memory, and the steps then begin again."""
        if self._try_has_saved:
            self._connector.go_back(self._origin)
        self._try_has_saved, self._untagged_best = False, None
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _read(self, ref: Any, skip: Sequence[str] = (), *, resumes: bool) -> dict[str, Any]:
        """Fill the model. If training `resumes`, continue the run from there, and return all else that was saved."""
        is_peft = self._is_peft()
        state: dict[str, Any] = {"model": None if is_peft else self.model}
        if resumes and not self.args.auto_find_batch_size:
            # Straight to the device. As part of the rest, each rank of a node would have a copy in host memory.
            state["optimizer"] = IfSaved()
        skip = skip if resumes or not is_peft else ["optimizer", "rng"]
        found = self._connector.read(state, ref, skip=skip, rest=resumes or is_peft)
        if is_peft:
            peft_weights.load(self._bare_model(), state)
        if resumes and "trainer" not in state:
            raise StateMismatch(
                f"run {self._connector.run!r} has weights there, but not the Trainer's own state. To go on from a "
                "Trainer's folder, pass it as resume_from_checkpoint in a new run, without importing it."
            )
        if resumes:
            self._origin = found.checkpoint
            found.resume()
        found_values = {key: value for key, value in state.items() if not isinstance(value, IfSaved)}
        return {key: value for key, value in found_values.items() if key not in ("model", "other_adapters")}

    def _look_up(self, folder: str) -> Checkpoint | None:
        with contextlib.suppress(NotFound):
            return self._connector.find(Path(folder).name).checkpoint
        return None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if resume_from_checkpoint != self._resume_folder:
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
            return
        try:
            self._resumed = self._read(self._resume_ref, resumes=True)
        except StateMismatch:
            # Either the model does not fit, and this raises again, or there is another number of ranks.
            self._resumed = self._read(self._resume_ref, ["rng"], resumes=True)
            log.warning("the number of ranks has changed, so the random generators are not restored")
        # The Trainer reads this file itself, and would forget a best checkpoint that is no folder.
        progress = json.loads(self._resumed["trainer"]) | {"best_model_checkpoint": None}
        Path(resume_from_checkpoint, "trainer_state.json").write_text(json.dumps(progress))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or checkpoint != self._resume_folder:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        self._resume_best(json.loads(self._resumed["trainer"])["best_model_checkpoint"])
        for key, owner in (("optimizer", self.optimizer), ("scheduler", self.lr_scheduler), ("scaler", self._scaler)):
            if owner is not None and key in self._resumed:
                # A further try needs it again, as it was saved.
                retries = self.args.auto_find_batch_size
                owner.load_state_dict(copy.deepcopy(self._resumed[key]) if retries else self._resumed.pop(key))

    def _resume_best(self, best: str | None) -> None:
        if best is None or Path(best, "trainer_state.json").is_file():
            self.state.best_model_checkpoint = best
        elif found := self._look_up(best):
            self.state.best_model_checkpoint = best
            self._untagged_best = None if _BEST in found.tags else found
        elif self.is_world_process_zero():
            log.warning("%s was the best at the time, but has since been deleted", Path(best).name)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or checkpoint != self._resume_folder:
            super()._load_rng_state(checkpoint)
        elif "rng" in self._resumed:
            RNG().load_state_dict(self._resumed["rng"])

    @property
    def _scaler(self) -> Any:
        return getattr(self.accelerator, "scaler", None)

    def _progress(self) -> str:
        known = self.state.stateful_callbacks
        states: dict[str, list[Any]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        known |= {name: some if len(some) > 1 else some[0] for name, some in states.items()}
        return json.dumps(dataclasses.asdict(self.state))

    def _weights(self) -> dict[str, Any]:
        if not self._is_peft():
            return {"model": self.model_wrapped}
        return peft_weights.saved_state(self._bare_model()) if self.is_world_process_zero() else {}

    def _tensors(self) -> dict[str, Any]:
        if self.args.save_only_model:
            return self._weights()
        optimizer = _innermost(self.optimizer)
        return self._weights() | {"optimizer": Replicated(optimizer) if self._is_peft() else optimizer, "rng": RNG()}

    def _prepare_buffer(self) -> None:
        if self.args.save_strategy != "no":
            self._connector.prepare(self._tensors())

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        step = self.state.global_step
        name, is_best = f"{_ALIAS_PREFIX}{step}", self.state.best_global_step == step
        self.store_flos()
        if is_best:
            self.state.best_model_checkpoint = os.path.join(self.args.output_dir, name)
        state = self._tensors()
        if self.is_world_process_zero():
            state |= {"trainer": self._progress(), "output_dir": os.path.realpath(self.args.output_dir)}
            for key, owner in (
                () if self.args.save_only_model else (("scheduler", self.lr_scheduler), ("scaler", self._scaler))
            ):
                state |= {key: Verbatim(owner.state_dict())} if owner is not None else {}
        logged = (entry for entry in self.state.log_history[-8:] if entry.get("step") == step)
        metrics = numbers_in({k: v for entry in logged for k, v in entry.items() if k != "step"})
        if self._untagged_best and not is_best and self.is_world_process_zero():
            with contextlib.suppress(NotFound):
                self.checkpointer.tag(_BEST, self._untagged_best)
        self._untagged_best = None
        self.checkpointer.save(step, state, metrics=metrics, tags=[_BEST] * is_best, aliases=[name])
        self._has_saved = self._try_has_saved = True

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if (best / "trainer_state.json").is_file():
            super()._load_best_model()
            return
        if self._look_up(best.name) is None:
            log.warning("%s, the best, has been deleted, so the model keeps its last weights", best.name)
        else:
            self._read(best.name, resumes=False)
        if self.args.save_total_limit == 1 and any(best.parent.glob("checkpoint-*")):
            # The Trainer is about to compare it with the folders of the time before ckptd.
            best.mkdir(exist_ok=True)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with one more argument: `checkpointer`."""
