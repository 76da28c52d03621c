"""An Accelerator's models and optimizers as a state. Each key is the name that Accelerate gives the file."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ckptd import Checkpointer
from ckptd.adapter import Serving, Verbatim, innermost

from ..._state.objects.optimizer import parameters_of


def keyed(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}_{number}" if number else name: value for number, value in enumerate(values)}


def any_sharded(values: Iterable[Any]) -> bool:
    return any(isinstance(value, DTensor) for value in values)


def _is_sharded(optimizer: Any) -> bool:
    return hasattr(optimizer, "consolidate_state_dict") or any_sharded(parameters_of(optimizer))


class AcceleratorParts:
    """What is sharded or under DDP is saved by all ranks. Anything else is rank 0's, as in Accelerate's files."""

    def __init__(self, accelerator: Any, ckpt: Checkpointer, tokenizer: Any) -> None:
        self.accelerator, self._ckpt, self._tokenizer = accelerator, ckpt, tokenizer
        self.is_fsdp = accelerator.distributed_type == "FSDP"
        self.is_deepspeed = accelerator.distributed_type == "DEEPSPEED"
        self._wrappers: weakref.WeakKeyDictionary[Any, weakref.ref[Any] | None] = weakref.WeakKeyDictionary()
        if self.is_deepspeed:
            # DeepSpeed is optional, and slow to import.
            from ..deepspeed import partitions, weights

            self.partitions, self.weights = partitions, weights
            partitions.check_config(accelerator.state.deepspeed_plugin.deepspeed_config)

    @property
    def models(self) -> list[Any]:
        return list(self.accelerator._models)

    @property
    def optimizers(self) -> dict[str, Any]:
        return keyed("optimizer", [] if self.is_deepspeed else map(innermost, self.accelerator._optimizers))

    @property
    def registered(self) -> dict[str, Any]:
        return {f"custom_checkpoint_{number}": one for number, one in enumerate(self.accelerator._custom_objects)}

    @property
    def engines(self) -> dict[str, Any]:
        """DeepSpeed's, by the end of their keys in the state."""
        engines = keyed("", self.models if self.is_deepspeed else [])
        return {suffix: self.partitions.Partitions(engine, self._ckpt, suffix) for suffix, engine in engines.items()}

    @property
    def are_sharded(self) -> bool:
        """Whether no one rank has everything."""
        if self.is_fsdp or self.is_deepspeed:
            return True
        firsts = (next(model.parameters(), None) for model in self.models)
        return any_sharded(firsts) or any(map(_is_sharded, self.optimizers.values()))

    def for_export(self) -> dict[str, Any]:
        return Serving(self.models[0], self._tokenizer).state() if self.models else {}

    def _under_ddp(self, model: Any) -> Any:
        """The Accelerator keeps only what DDP has wrapped, so the wrapper has to be searched for, once."""
        if model not in self._wrappers:
            objects = gc.get_objects() if self.accelerator.num_processes > 1 else []
            wrappers = [one for one in objects if issubclass(type(one), DistributedDataParallel)]
            self._wrappers[model] = next((weakref.ref(one) for one in wrappers if one.module is model), None)
        return (reference := self._wrappers[model]) and reference()

    def tensors(self, models: list[Any]) -> dict[str, Any]:
        """The optimizers, and `models`: modules, or dicts of weights that a hook has changed."""
        is_first = self.accelerator.is_main_process
        state: dict[str, Any] = {}
        everyones: set[int] = set()
        for key, model in keyed("model", models).items():
            if not isinstance(model, torch.nn.Module):
                state |= {key: Verbatim(model)} if is_first else {}
            elif self.is_fsdp or any_sharded(model.parameters()):
                state[key] = model
            elif wrapper := self._under_ddp(model):
                state[key] = wrapper
                everyones.update(map(id, model.parameters()))
            elif is_first:
                state[key] = model
        for key, optimizer in self.optimizers.items():
            is_sharded = self.is_fsdp or _is_sharded(optimizer)
            if is_first or is_sharded or not everyones.isdisjoint(map(id, parameters_of(optimizer))):
                state[key] = optimizer
        return state
