"""The strategies in which no rank has the whole model: FSDP and ModelParallel."""

import operator
from collections.abc import Callable
from typing import Any

from ckptd import CkptdError
from ckptd.adapter import Found, local_state_dict, replacing

from .callback import overrides
from .contents import LEFT_OUT_KEY, OPTIMIZERS, SHARDED_KEY, WEIGHTS, leaves
from .finding import is_scratch
from .saving import SavingFiles


class OnAllRanks:
    """Takes the place of the methods `replaces` of `base`, which is Lightning's own class of the strategy."""

    replaces: tuple[str, ...] = ("save_checkpoint", "load_checkpoint")

    def __init__(self, strategy: Any, base: type) -> None:
        self.strategy, self.base = strategy, base
        self.files: SavingFiles = strategy.checkpoint_io.files

    def stock(self, name: str, *args: Any) -> Any:
        with replacing(self.files, "is_in_stock", True):
            return getattr(self.base, name)(self.strategy, *args)

    def live(self, optimizers: list[Any] | None) -> dict[str, Any]:
        return {WEIGHTS: self.strategy.model} | ({} if optimizers is None else {OPTIMIZERS: optimizers})

    def prepare(self, optimizers: list[Any]) -> None:
        self.files.connector.prepare(self.live(optimizers))

    def for_file(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return dict(checkpoint)

    def take(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any, state_of: Callable[[Any], dict[str, Any]]
    ) -> None:
        def write(path: Any) -> None:
            self.stock("save_checkpoint", self.for_file(checkpoint), path, storage_options)

        # Lightning itself refuses storage_options.
        if is_scratch(path) or storage_options is not None:
            write(path)
        else:
            self.files.take(checkpoint, path, self.strategy.checkpoint_io.reader, write, state_of)


class ShardSaver(OnAllRanks):
    """The module and its optimizers are saved as they are, each rank its own shards, so any layout restores them."""

    replaces = "lightning_module_state_dict", "optimizer_state", "save_checkpoint", "load_checkpoint", "teardown"

    def __init__(self, strategy: Any, base: type) -> None:
        super().__init__(strategy, base)
        # The hooks get the local shards, so that nothing is gathered. A subclass's own saving needs what is.
        self._gathers = "save_checkpoint" in overrides(strategy)
        # What the hooks of the save under way were given.
        self._weights: dict[str, Any] = {}
        self._states: list[Any] = []
        self._left_out: list[str] = []

    def lightning_module_state_dict(self) -> dict[str, Any]:
        made = self.stock("lightning_module_state_dict") if self._gathers else local_state_dict(self.strategy.model)
        self._weights, self._states = dict(made), []
        return dict(made)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        made = dict(self.stock("optimizer_state", optimizer) if self._gathers else optimizer.state_dict())
        self._states += leaves(made)
        return made

    def _check_hooks(self, checkpoint: dict[str, Any]) -> None:
        """They may take weights out, and may take out all optimizers."""
        given, states, self._weights, self._states = self._weights, self._states, {}, []
        weights, now = checkpoint.get(WEIGHTS, {}), list(leaves(checkpoint.get(OPTIMIZERS, states)))
        are_states_same = len(now) == len(states) and all(map(operator.is_, now, states))
        if not are_states_same or any(name not in given or given[name] is not one for name, one in weights.items()):
            raise CkptdError(
                f"on_save_checkpoint has changed {WEIGHTS if are_states_same else OPTIMIZERS!r}, but under "
                f"{self.base.__name__} ckptd saves the module and its optimizers as they are. Give what the hook makes "
                "a key of its own in the checkpoint."
            )
        self._left_out = [name for name in given if name not in weights]

    def for_file(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        weights = self.stock("lightning_module_state_dict")
        gathered: dict[str, Any] = {WEIGHTS: {name: one for name, one in weights.items() if name not in self._left_out}}
        if OPTIMIZERS in checkpoint:
            gathered[OPTIMIZERS] = [self.stock("optimizer_state", one) for one in self.strategy.optimizers]
        return checkpoint | gathered

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self._check_hooks(checkpoint)
        live = self.live(list(self.strategy.optimizers) if OPTIMIZERS in checkpoint else None)
        own: dict[str, Any] = {SHARDED_KEY: "model" if self.base.__name__ == "FSDPStrategy" else WEIGHTS}
        own |= {LEFT_OUT_KEY: self._left_out} if self._left_out else {}
        # As in Lightning's own format, all but the tensors is rank 0's.
        self.take(checkpoint, filepath, storage_options, lambda values: live | (values and values | own) | live)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        connector, optimizers = self.files.connector, list(self.strategy.optimizers) if self.files.is_resuming else []
        state = self.live(optimizers)

        def read(ref: str) -> Found:
            is_strict = self.strategy.lightning_module.strict_loading
            skip = [] if is_strict else [f"{WEIGHTS}/{name}" for name in connector.peek(ref, LEFT_OUT_KEY) or ()]
            return connector.read(state, ref, skip=skip if optimizers else [*skip, OPTIMIZERS], rest=True)

        if (found := self.files.restore(checkpoint_path, read)) is None:
            return dict(self.stock("load_checkpoint", checkpoint_path, weights_only))
        return self.files.for_this_job(found, {key: state[key] for key in state if key not in (WEIGHTS, OPTIMIZERS)})

    def teardown(self) -> None:
        self.files.finish()
        self.stock("teardown")
