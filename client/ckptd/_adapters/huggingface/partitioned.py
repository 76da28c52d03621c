"""The Trainer under DeepSpeed."""

from typing import Any

from ckptd import Checkpoint, CkptdError
from ckptd.adapter import Found, LaidOut

from ..deepspeed import partitions, weights
from . import peft_weights
from .ways import NOT_OPTIMIZER, WholeWay


class DeepSpeedWay(WholeWay):
    """DeepSpeed. Its own files are what a resume loads, and the weights beside them are for everyone else."""

    optimizer_files = "global_step[0-9]*", "latest"

    @property
    def _engine(self) -> Any:
        return self._trainer.model_wrapped

    @property
    def _partitions(self) -> partitions.Partitions:
        return partitions.Partitions(self._engine, self._ckpt)

    def _check(self) -> None:
        plugin = self._trainer.accelerator.state.deepspeed_plugin
        partitions.check_config(plugin.deepspeed_config)
        if self._is_peft and plugin.zero_stage == 3:
            peft_weights.Adapters(self._model)

    def _weights(self) -> dict[str, Any]:
        if not weights.are_whole(self._engine):
            if self._trainer.args.save_only_model:
                raise CkptdError("DeepSpeed splits this model, so only its own files hold it. Unset save_only_model.")
            return {}
        if not self._is_peft:
            return weights.of(self._engine, "model")
        is_stage_3 = self._engine.zero_optimization_stage() == 3
        return self._adapters.state(weights.shared_out) if is_stage_3 else super()._weights()

    def _optimizer(self) -> dict[str, Any]:
        about = {"tag": f"global_step{self._engine.global_steps}"}
        return self._partitions.capture(about, exclude_frozen_parameters=self._is_peft)

    def prepare(self) -> None:
        self._weights()
        self._partitions.prepare_after_first_step(lambda: self._weights() | self._serving.state())

    def _gathering(self) -> list[tuple[Any, str]]:
        # As the stand-in takes no `exclude_frozen_parameters`, the Trainer asks Accelerate for a PEFT model's too.
        return [(self._trainer.accelerator, "get_state_dict"), (self._engine, "save_checkpoint")]

    def read(self, laid_out: LaidOut, *, weights: bool, optimizer: bool) -> tuple[Found, dict[str, Any]]:
        if not optimizer:
            return laid_out.check(self._connector.read({"trainer": None}, laid_out.ref)), {}
        found, state = partitions.read(self._connector, laid_out.ref, leaving=NOT_OPTIMIZER)
        return laid_out.check(found), state

    def apply(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        self._partitions.apply(checkpoint, state, load_module_strict=not self._is_peft)
