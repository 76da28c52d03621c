"""Lightning's DeepSpeed strategy."""

from typing import Any

from ckptd import CkptdError
from ckptd.adapter import Found

from ..deepspeed import partitions, weights
from .contents import OPTIMIZERS, WEIGHTS
from .sharded import OnAllRanks


class PartitionSaver(OnAllRanks):
    """DeepSpeed's own files are what a resume loads, and the weights beside them are for everyone else."""

    # With the weights, they are what `load_from_checkpoint` needs of an export.
    _BESIDE = "epoch", "global_step", "pytorch-lightning_version", "hparams_name", "hyper_parameters", "ckptd_flattened"

    def __init__(self, strategy: Any, base: type) -> None:
        super().__init__(strategy, base)
        if strategy.load_full_weights:
            raise CkptdError("load_full_weights reads single files. Leave it out, or leave ckptd's plug-in out.")
        partitions.check_config(strategy.config or {})

    def _partitions(self) -> partitions.Partitions:
        return partitions.Partitions(self.strategy.deepspeed_engine, self.files.ckpt)

    def _weights(self) -> dict[str, Any]:
        return weights.of(self.strategy.deepspeed_engine, WEIGHTS, frozen=not self.strategy.exclude_frozen_parameters)

    def prepare(self, optimizers: list[Any]) -> None:
        self._partitions().prepare_after_first_step(self._weights)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        def state_of(values: dict[str, Any]) -> dict[str, Any]:
            client_state = {key: value for key, value in checkpoint.items() if key not in (WEIGHTS, OPTIMIZERS)}
            files = self._partitions().capture(
                {"tag": "checkpoint"}, client_state, exclude_frozen_parameters=self.strategy.exclude_frozen_parameters
            )
            return self._weights() | files | {key: values[key] for key in self._BESIDE if key in values}

        self.take(checkpoint, filepath, storage_options, state_of)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        state = dict[str, Any]()

        def read(ref: str) -> Found:
            found, saved = partitions.read(self.files.connector, ref, leaving=[WEIGHTS])
            state.update(saved)
            return found

        if (found := self.files.restore(checkpoint_path, read)) is None:
            return dict(self.stock("load_checkpoint", checkpoint_path, weights_only))
        _, client_state = self._partitions().apply(
            found,
            state,
            load_optimizer_states=self.files.is_resuming,
            load_lr_scheduler_states=False,
            load_module_strict=self.strategy.lightning_module.strict_loading,
        )
        return self.files.for_this_job(found, client_state)
