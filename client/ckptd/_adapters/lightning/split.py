"""One device and DDP: Lightning's own checkpoint, of which every rank saves a share."""

import sys
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ckptd.adapter import Stepped, equal_tensors, kept_equal, share_out

from .contents import OPTIMIZERS, WEIGHTS
from .finding import is_requeue
from .sharded import OnAllRanks


class Split(OnAllRanks):
    """Rank 0's checkpoint is the one that counts, with all that hooks have done to it.

    Those of its tensors that are parameters which DDP keeps equal, or an optimizer's state for them, are on every
    rank. Rank 0 tells the others which they are.
    """

    def __init__(self, strategy: Any, base: type) -> None:
        super().__init__(strategy, base)
        self._is_ddp = hasattr(base, "configure_ddp")
        self.replaces = ("save_checkpoint", "configure_ddp") if self._is_ddp else ("save_checkpoint",)
        self._began_with: frozenset[int] | None = None

    def configure_ddp(self) -> None:
        self.stock("configure_ddp")
        if isinstance(model := self.strategy.model, DistributedDataParallel):
            self._began_with = kept_equal(model)

    def _shared(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        strategy = self.strategy
        live = equal_tensors(
            strategy.lightning_module, strategy.optimizers, kept_equal(strategy.model, self._began_with)
        )
        return share_out(self.files.connector, checkpoint, live, WEIGHTS, OPTIMIZERS)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        strategy, module = self.strategy, self.strategy.lightning_module
        is_fitting = module.trainer.state.fn == "fit" and module.trainer.state.status == "running"

        def state_of(values: dict[str, Any]) -> dict[str, Any]:
            # A tensor that is in the state twice is shared out or not by its first place.
            state = (shared := self._shared(checkpoint) if self._is_ddp else {}) | values | shared
            return state | {key: Stepped(state[key], [module], list(strategy.optimizers)) for key in list(state)[:1]}

        # After an exception or on a signal, the other ranks may be anywhere. Rank 0 then saves it all by itself.
        if (
            not is_fitting
            or (self._is_ddp and not isinstance(strategy.model, DistributedDataParallel))
            or sys.exc_info()[0] is not None
            or is_requeue(filepath)
        ):
            if strategy.is_global_zero:
                strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)
        else:
            with self.files.together():
                self.take(checkpoint, filepath, storage_options, state_of)
