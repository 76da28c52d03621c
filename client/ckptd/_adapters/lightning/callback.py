"""ckptd's `ModelCheckpoint`, and what the adapter reads from any callback or logger."""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ckptd import CkptdError
from ckptd.adapter import as_name

from . import packages

_Stock: Any = packages.pl.callbacks.ModelCheckpoint
KNOWN = {"ckptd", "lightning", "lightning_fabric", "pytorch_lightning"}
# What a subclass of ModelCheckpoint may override without a say in saving.
_HARMLESS = {"__init__", "setup", "state_dict", "load_state_dict", "format_checkpoint_name"}


@functools.cache
def _for_both(cls: type, other: Any) -> type:
    """A class that the other package's Trainer takes for a callback of its own too."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_made_from": cls}
    return type(cls.__name__, (cls, other.callbacks.ModelCheckpoint), names)


class ModelCheckpoint(_Stock):
    """Lightning's callback, with the same arguments. It needs ckptd's `CheckpointIO` or `ModelParallelStrategy`.

    Its top-k save and its `last.ckpt` are copied once, and it stays in the `version_N` folder that it resumes from.
    """

    # Whether Lightning has chosen its folder.
    has_default_folder = False
    # The `last.ckpt` and the step that the plug-in has saved along with the top-k one.
    covered: tuple[str, int] | None = None

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        other = packages.other()
        return object.__new__(_for_both(cls, other) if other and not issubclass(cls, other.Callback) else cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return packages.blank, (vars(type(self)).get("_made_from", type(self)),), *super().__reduce_ex__(2)[2:]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not hasattr(trainer.strategy.checkpoint_io, "files"):
            raise CkptdError("this ModelCheckpoint needs Trainer(plugins=[ckptd.lightning.CheckpointIO(ckpt)]).")
        self.has_default_folder |= self.dirpath is None
        super().setup(trainer, pl_module, stage)

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        covered, self.covered = self.covered, None
        if covered != (filepath, trainer.global_step):
            super()._save_checkpoint(trainer, filepath)


def callbacks_of(trainer: Any, kind: str = "ModelCheckpoint") -> list[Any]:
    """Fabric has no `trainer`, and so has none."""
    given = trainer.callbacks if trainer else ()
    return [one for one in given if isinstance(one, getattr(packages.package_of(trainer).callbacks, kind))]


def best_tag(callback: Any) -> str:
    return as_name(f"best-{callback.monitor}")


def held_by(callbacks: Iterable[Any]) -> set[str]:
    """The paths that they count as theirs now."""
    return {path for c in callbacks for path in (*c.best_k_models, c.best_model_path, c.last_model_path) if path}


def next_last(callback: Any) -> str | None:
    """The `last.ckpt` that it will save next, unless that takes its version counter or its metrics to know."""
    if not callback.save_last or "{" in callback.CHECKPOINT_NAME_LAST:
        return None
    first = callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST)
    return callback.last_model_path or (None if os.path.lexists(first) else first)


def overrides(value: Any) -> set[str]:
    """The methods of Lightning's and ckptd's classes that the user's subclass has its own of."""
    known = [cls for cls in type(value).__mro__ if cls.__module__.partition(".")[0] in KNOWN]
    own = (vars(cls).items() for cls in type(value).__mro__ if cls not in known and cls is not object)
    return {name for some in own for name, one in some if callable(one) and any(name in vars(cls) for cls in known)}


def has_own_saving(callback: Any) -> bool:
    return bool(overrides(callback) - _HARMLESS)


def readers(plugin: Any, trainer: Any) -> Iterator[str]:
    """Whatever may open a checkpoint's file, and so needs the real one."""
    savers = (plugin, trainer.strategy) if trainer else (plugin,)
    yield from (f"{type(one).__name__}.save_checkpoint" for one in savers if "save_checkpoint" in overrides(one))
    yield from (f"the callback {type(one).__name__}" for one in callbacks_of(trainer) if has_own_saving(one))
    for logger in trainer.loggers if trainer else ():
        # Lightning's own loggers open the file only to upload it.
        if "after_save_checkpoint" in overrides(logger) or vars(logger).get("_log_model"):
            yield f"the logger {type(logger).__name__}"
