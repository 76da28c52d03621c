"""Lightning's strategy for FSDP2 and tensor parallelism, saving through ckptd."""

import functools
from typing import Any

from ckptd import Checkpointer

from . import packages, resuming
from .paths import CheckpointsByPath, name_of

# What follows it in a subclass is one package's ModelParallelStrategy.
_Base: Any = object
_LIVE = "state_dict", "optimizer_states"


class _SavesShards(_Base):
    def __init__(self, ckpt: Checkpointer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.by_path = CheckpointsByPath(ckpt)
        resuming.install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        resuming.install()

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_ours = type(self) is _for_package(packages.likeliest())
        return packages.blank, (ModelParallelStrategy if is_ours else type(self),), self.__getstate__()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        # Only for hooks to look at, so nothing is gathered.
        return dict(self.model.state_dict()) if self.model else {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return dict(optimizer.state_dict())

    def _live(self, *, optimizers: bool) -> dict[str, Any]:
        return {"state_dict": self.model} | ({"optimizer_states": list(self.optimizers)} if optimizers else {})

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("ckptd's ModelParallelStrategy takes no storage_options.")
        # As in Lightning's own format, all but the tensors is rank 0's.
        values = checkpoint if self.is_global_zero else {}
        live = self._live(optimizers="optimizer_states" in checkpoint)
        self.by_path.save(values, filepath, checkpoint["global_step"], live)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path, state = self.broadcast(checkpoint_path), self._live(optimizers=bool(self.optimizers))
        if self.by_path.restore(state, path, skip=["optimizer_states"] * (not self.optimizers)) is None:
            return dict(super().load_checkpoint(path, weights_only))
        return {key: value for key, value in state.items() if key not in _LIVE}

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.by_path.remove(name_of(filepath))

    def teardown(self) -> None:
        self.by_path.finish()
        super().teardown()


_Stock: Any = packages.pl.strategies.ModelParallelStrategy


class ModelParallelStrategy(_SavesShards, _Stock):
    """Lightning's strategy for FSDP2 and tensor parallelism. Each rank saves its own shards, and any mesh restores."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        chosen = _for_package(packages.likeliest()) if cls is ModelParallelStrategy else cls
        made = object.__new__(chosen)
        if chosen is not cls and (args or kwargs):
            # Python calls it only for an instance of `cls`.
            chosen.__init__(made, *args, **kwargs)
        return made


@functools.cache
def _for_package(package: Any) -> Any:
    if package is packages.pl:
        return ModelParallelStrategy
    return type("ModelParallelStrategy", (_SavesShards, package.strategies.ModelParallelStrategy), {})
