"""The Trainer under DeepSpeed."""

import logging
from typing import Any

from ckptd import Checkpoint, Checkpointer, CkptdError
from ckptd.adapter import Found

from ..deepspeed import partitions, weights
from . import peft_weights
from .ways import FOR_EXPORT, RESIZED, WEIGHTS, Whole

log = logging.getLogger("ckptd")


class Partitioned(Whole):
    """DeepSpeed. Its own files are what a resume loads, and the weights beside them are for everyone else."""

    def __init__(self, trainer: Any, ckpt: Checkpointer) -> None:
        super().__init__(trainer, ckpt)
        self._has_applied = False

    @property
    def _engine(self) -> Any:
        return self._trainer.model_wrapped

    @property
    def _partitions(self) -> partitions.Partitions:
        return partitions.Partitions(self._engine, self._ckpt)

    @property
    def _is_stage_3(self) -> bool:
        return bool(self._trainer.accelerator.state.deepspeed_plugin.zero_stage == 3)

    def check(self) -> None:
        partitions.check_config(self._trainer.accelerator.state.deepspeed_plugin.deepspeed_config)
        if self._is_peft and self._is_stage_3:
            peft_weights.Adapters(self._model)

    def _weights(self) -> dict[str, Any]:
        if not weights.are_whole(self._engine):
            if self._trainer.args.save_only_model:
                raise CkptdError("DeepSpeed splits this model, so only its own files hold it. Unset save_only_model.")
            return {}
        if not self._is_peft:
            return weights.of(self._engine, "model")
        return self._adapters.state(weights.shared_out) if self._is_stage_3 else super()._weights()

    def _optimizer(self) -> dict[str, Any]:
        about = {"tag": f"global_step{self._engine.global_steps}"}
        return self._partitions.capture(about, exclude_frozen_parameters=self._is_peft)

    def prepare(self) -> None:
        self._weights()
        self._partitions.prepare_after_first_step(lambda: self._weights() | self._for_export)

    def read(self, ref: Any) -> tuple[Found, dict[str, Any]]:
        found, state = partitions.read(self._connector, ref, leaving=[*WEIGHTS, *FOR_EXPORT])
        if "rng" not in state:
            log.warning(RESIZED)
        return found, state

    def apply(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        # The engine of a further try needs them again, and this one has made them its own.
        saved, self._has_applied = self.read(checkpoint)[1] if self._has_applied else state, True
        self._partitions.apply(checkpoint, saved, load_module_strict=not self._is_peft)
        state.pop("files", None)

    def read_weights(self, ref: str) -> None:
        found, state = self.read(ref)
        if found.checkpoint:
            self._partitions.apply(found.checkpoint, state, load_module_strict=not self._is_peft)
