"""Whose code, other than the Trainer's own, may open a checkpoint's weights."""

import inspect
from typing import Any

import transformers

# Their saving and loading touch only small files.
_KNOWN = "transformers", "trl", "ckptd"
WEIGHT_METHODS = "_save_checkpoint", "save_model", "_save", "_load_from_checkpoint", "_load_best_model"
OPTIMIZER_METHODS = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"


def _module_of(method: Any) -> str:
    # Unlike __module__, a wrapper does not copy this.
    return str(getattr(method, "__globals__", {}).get("__name__", ""))


def _is_known(method: Any) -> bool:
    return all(_module_of(one).partition(".")[0] in _KNOWN for one in (method, inspect.unwrap(method)))


def override(trainer: Any, names: tuple[str, ...]) -> str:
    """The first of these methods that a subclass or a patch has its own code for, or ""."""
    found = ((owner, name) for owner in (trainer, *type(trainer).__mro__) for name in names if name in vars(owner))
    for owner, name in found:
        if not _is_known(vars(owner)[name]):
            return f"{getattr(owner, '__name__', 'trainer')}.{name}"
    return ""


def _uploads(callback: Any) -> bool:
    """For one of transformers' own integrations."""
    kinds = {kind.__name__ for kind in type(callback).__mro__}
    if "WandbCallback" in kinds:
        return bool(getattr(callback, "_log_model", "checkpoint") == "checkpoint")
    if "MLflowCallback" in kinds:
        return bool(getattr(callback, "_log_artifacts", True) or getattr(callback, "log_artifacts", False))
    return kinds.isdisjoint({"TrackioCallback", "SwanLabCallback"})


def first(trainer: Any) -> str:
    """The first that may, or ""."""
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        return "push_to_hub"
    for callback in trainer.callback_handler.callbacks:
        module = _module_of(callback.on_save)
        is_silent = module == transformers.TrainerCallback.__module__ or module.startswith("ckptd.")
        if not is_silent and (not module.startswith("transformers.integrations.") or _uploads(callback)):
            return f"{type(callback).__name__}.on_save"
        # Comet uploads output_dir at the end, and others copy the best checkpoint.
        may_copy_best = trainer.args.metric_for_best_model and not _is_known(callback.on_train_end)
        if may_copy_best or getattr(callback, "_log_assets", False):
            return f"{type(callback).__name__}.on_train_end"
    return override(trainer, WEIGHT_METHODS + OPTIMIZER_METHODS)
