"""How the Trainer's model and optimizer are saved and read: whole, or sharded by torch."""

import contextlib
import copy
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

import transformers

from ckptd import Checkpoint, Checkpointer, CkptdError, Replicated
from ckptd.adapter import Connector, Folders, Found, IfSaved, LaidOut, Serving, innermost, replacing

from ..._state.objects.optimizer import parameters_of
from . import peft_weights

# The large values of a checkpoint other than the optimizer's state, and those that are a rank's own.
NOT_OPTIMIZER = "model", "other_adapters", "rng", Serving.KEY, *Folders.KEYS


def _detached(weights: dict[str, Any]) -> dict[str, Any]:
    return {key: tensor.detach() for key, tensor in weights.items()}


class WholeWay:
    """One device, or DDP. It serves one call of `train`."""

    # Where the Trainer would write the optimizer's state. Sharded files are pickles, and have the weights too.
    optimizer_files: tuple[str, ...] = ("optimizer.pt",)

    def __init__(self, trainer: Any, ckpt: Checkpointer) -> None:
        self._trainer = trainer
        self._ckpt, self._connector = ckpt, Connector(ckpt)
        # Each call takes milliseconds.
        self._unwrap = functools.lru_cache(1)(trainer.accelerator.unwrap_model)
        self._check()

    @property
    def _model(self) -> Any:
        return self._unwrap(self._trainer.model, keep_torch_compile=False)

    @property
    def _is_peft(self) -> bool:
        # peft is optional, and a model of its kind can exist only once it has been imported.
        return "peft" in sys.modules and isinstance(self._model, sys.modules["peft"].PeftModel)

    @functools.cached_property
    def _adapters(self) -> peft_weights.Adapters:
        return peft_weights.Adapters(self._model)

    def _check(self) -> None:
        """Raise if this model can't be saved in this way."""

    def _weights(self) -> dict[str, Any]:
        if not self._is_peft:
            return {"model": self._trainer.model_wrapped}
        return peft_weights.saved_state(self._model) if self._trainer.is_world_process_zero() else {}

    def _optimizer(self) -> dict[str, Any]:
        optimizer = innermost(self._trainer.optimizer)
        return {"optimizer": Replicated(optimizer) if self._is_peft else optimizer}

    @functools.cached_property
    def _serving(self) -> Serving:
        tokenizer = self._trainer.processing_class or getattr(self._trainer.data_collator, "tokenizer", None)
        return Serving(self._model, tokenizer if hasattr(tokenizer, "save_pretrained") else None)

    def state(self, *, has_optimizer: bool) -> dict[str, Any]:
        return self._weights() | (self._optimizer() if has_optimizer else {}) | self._serving.state()

    def prepare(self) -> None:
        self._connector.prepare(self.state(has_optimizer=not self._trainer.args.save_only_model))

    @contextlib.contextmanager
    def bypassing(self) -> Iterator[None]:
        """In this block the Trainer's own saving gathers nothing, and `save_pretrained` writes no weights."""
        with self._serving.without_weights(), contextlib.ExitStack() as stack:
            for owner, name in self._gathering():
                stack.enter_context(replacing(owner, name, lambda *args, **kwargs: {}))
            yield

    def _gathering(self) -> list[tuple[Any, str]]:
        """The calls by which the Trainer gathers or writes shards."""
        return []

    def read(self, laid_out: LaidOut, *, weights: bool, optimizer: bool) -> tuple[Found, dict[str, Any]]:
        """Fill what can be filled by now, and return what is left for `apply`."""
        args, state = self._trainer.args, dict[str, Any]()
        if weights and self._is_peft:
            state = {"model": None} | dict.fromkeys(["adapter_name", "adapter_config", "other_adapters"], IfSaved())
        elif weights:
            state = {"model": self._trainer.model}
        # Straight to the device, or each rank of a node would have a copy in host memory. As in the Trainer, a lone
        # process reads it on the CPU, since its model may span several devices.
        on_cpu = optimizer and (args.world_size == 1 or args.auto_find_batch_size)
        state |= {"optimizer": IfSaved()} if optimizer and not on_cpu else {}
        found = laid_out.check(self._connector.read(state or {"trainer": None}, laid_out.ref))
        if weights and self._is_peft:
            peft_weights.load(self._model, {key: one for key, one in state.items() if not isinstance(one, IfSaved)})
        if on_cpu:
            state = dict.fromkeys(NOT_OPTIMIZER, IfSaved())
            laid_out.check(self._connector.read(state, laid_out.ref, skip=NOT_OPTIMIZER, rest=True, quiet=True))
        return found, {key: state[key] for key in state.keys() & {"optimizer"}}

    def apply(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        """Finish what `read` began, now that the Trainer has prepared the model and made the optimizer."""
        if "optimizer" in state:
            # A further try needs it again, as it was saved.
            saved = (
                copy.deepcopy(state["optimizer"]) if self._trainer.args.auto_find_batch_size else state.pop("optimizer")
            )
            self._trainer.optimizer.load_state_dict(saved)


class FsdpWay(WholeWay):
    """FSDP, or any other model of DTensors. Each rank saves its own shards, and reads into them."""

    optimizer_files = "optimizer.pt", "optimizer.bin", "optimizer_0", "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"

    @property
    def _plugin(self) -> Any:
        return getattr(self._trainer.accelerator.state, "fsdp_plugin", None)

    def _check(self) -> None:
        if self._is_peft and self._plugin and self._plugin.fsdp_version == 1:
            raise CkptdError('ckptd saves a PEFT model under FSDP2, but not FSDP1. Set "version": 2 in fsdp_config.')
        if self._is_peft:
            peft_weights.Adapters(self._model)

    def _weights(self) -> dict[str, Any]:
        return self._adapters.state(_detached) if self._is_peft else {"model": self._trainer.model_wrapped}

    def _optimizer(self) -> dict[str, Any]:
        return {"optimizer": innermost(self._trainer.optimizer)}

    def state(self, *, has_optimizer: bool) -> dict[str, Any]:
        layout = {"stock_layout": self._layout} if self._trainer.is_world_process_zero() else {}
        return super().state(has_optimizer=has_optimizer) | layout

    @functools.cached_property
    def _layout(self) -> str:
        """What an export must know to write the Trainer's own files."""
        layout = {"fsdp": self._plugin and self._plugin.state_dict_type.name}
        if self._is_peft:
            names = {id(value): name for name, value in self._model.state_dict(keep_vars=True).items()}
            layout["optimizer_names"] = [
                names.get(id(one)) for one in parameters_of(innermost(self._trainer.optimizer))
            ]
            layout["weight_names"] = self._adapters.names[self._model.active_adapters[0]]
        return json.dumps(layout)

    def _gathering(self) -> list[tuple[Any, str]]:
        saving = [(transformers.trainer, name) for name in ("save_fsdp_model", "save_fsdp_optimizer")]
        return [(self._trainer.accelerator, "get_state_dict"), *saving]

    def read(self, laid_out: LaidOut, *, weights: bool, optimizer: bool) -> tuple[Found, dict[str, Any]]:
        # Each rank has buffers of its own, such as batch norm's.
        is_resized = laid_out.checkpoint.world_size != self._trainer.args.world_size
        state = {"model": Replicated(self._trainer.model) if is_resized else self._trainer.model}
        if self._is_peft:
            state = self._adapters.state(_detached, self._connector.peek(laid_out.ref, "adapter_name"))
        state = state | self._optimizer() if optimizer else state if weights else {"trainer": None}
        return laid_out.check(self._connector.read(state, laid_out.ref)), {}
