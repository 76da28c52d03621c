"""Whose code, other than the Trainer's own, may open a checkpoint's weights."""

from typing import Any

from ..._adapting.overrides import is_known_code, own_code

# Their saving and loading touch only small files.
KNOWN = "transformers", "trl"
WEIGHT_METHODS = "_save_checkpoint", "save_model", "_save", "_load_from_checkpoint", "_load_best_model"
OPTIMIZER_METHODS = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"


def _uploads(callback: Any) -> bool:
    """Whether it has an `on_save`, other than that of a logger which is set not to upload."""
    if not is_known_code(callback.on_save, ["transformers.integrations"]):
        return not is_known_code(callback.on_save, ["transformers.trainer_callback"])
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
        if _uploads(callback):
            return f"{type(callback).__name__}.on_save"
        # Comet uploads output_dir at the end, and others copy the best checkpoint.
        may_copy_best = trainer.args.metric_for_best_model and not is_known_code(callback.on_train_end, KNOWN)
        if may_copy_best or getattr(callback, "_log_assets", False):
            return f"{type(callback).__name__}.on_train_end"
    return own_code(trainer, WEIGHT_METHODS + OPTIMIZER_METHODS, KNOWN)
