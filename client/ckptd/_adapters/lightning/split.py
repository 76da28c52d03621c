"""One device and DDP: Lightning's own checkpoint, of which every rank saves a share."""

import copy
import sys
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ckptd import Replicated
from ckptd.adapter import Agreed, Stepped, Verbatim

from ..._state.objects.ddp import kept_equal
from .contents import OPTIMIZERS, WEIGHTS
from .finding import is_requeue
from .sharded import OnAllRanks

# The keys that lead to a tensor in a checkpoint.
KeyPath = tuple[Any, ...]


def _memory(tensor: Any) -> Hashable:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and tensor.dim()
    return (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_plain and tensor.numel() else None


def _tensors_in(checkpoint: Mapping[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    """Hooks may have made anything of it."""
    if isinstance(checkpoint.get(WEIGHTS), dict):
        yield from (((WEIGHTS, name), value) for name, value in checkpoint[WEIGHTS].items())
    for number, saved in enumerate(checkpoint[OPTIMIZERS] if type(checkpoint.get(OPTIMIZERS)) is list else ()):
        entries = saved.get("state") if type(saved) is dict else None
        for key, entry in entries.items() if type(entries) is dict else ():
            if type(entry) is dict:
                yield from (((OPTIMIZERS, number, "state", key, name), value) for name, value in entry.items())


def _with(tree: Any, leaves: dict[KeyPath, Any]) -> Any:
    """A copy of `tree` with these leaves put in. An optimizer's state dict shares its dicts with the optimizer."""
    below: dict[Any, dict[KeyPath, Any]] = {}
    for (key, *rest), leaf in leaves.items():
        below.setdefault(key, {})[tuple(rest)] = leaf
    made = {} if tree is None else copy.copy(tree)
    for key, some in below.items():
        made[key] = some[()] if () in some else _with(None if tree is None else tree[key], some)
    return made


def _equal_tensors(module: torch.nn.Module, optimizers: Sequence[Any], equal: Container[int]) -> dict[Hashable, Any]:
    """The parameters with the ids `equal`, and their optimizers' state, by names that all ranks agree on."""
    found: dict[Hashable, Any] = {}
    for name, parameter in module.named_parameters():
        if id(parameter) in equal:
            found[name, None, None] = parameter.detach()
            for number, optimizer in enumerate(optimizers):
                found |= {(name, number, key): one for key, one in (optimizer.state.get(parameter) or {}).items()}
    return {key: value for key, value in found.items() if _memory(value)}


class SplitSaver(OnAllRanks):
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
        """The entries of rank 0's checkpoint that have such tensors, as this rank saves them. Every rank calls it."""
        strategy, connector = self.strategy, self.files.connector
        equal = kept_equal(strategy.model, self._began_with)
        live = _equal_tensors(strategy.lightning_module, strategy.optimizers, equal)

        def find() -> dict[KeyPath, Hashable]:
            names = {_memory(value): key for key, value in live.items()}
            return {keys: names[memory] for keys, one in _tensors_in(checkpoint) if (memory := _memory(one)) in names}

        shared = {keys: Replicated(live[name]) for keys, name in connector.from_rank_0(find).items()}
        tree = _with(checkpoint if connector.rank == 0 else None, shared)
        if OPTIMIZERS in tree and connector.rank != 0:
            tree[OPTIMIZERS] = [tree[OPTIMIZERS].get(number, {}) for number in range(max(tree[OPTIMIZERS]) + 1)]
        return {key: Agreed(Verbatim(tree[key])) for key in dict.fromkeys(keys[0] for keys in shared)}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        strategy, module = self.strategy, self.strategy.lightning_module
        is_fitting = module.trainer.state.fn == "fit" and module.trainer.state.status == "running"

        def state_of(values: dict[str, Any]) -> dict[str, Any]:
            # A tensor that is in the state twice is shared out or not by its first place.
            state = (shared := self._shared(checkpoint) if self._is_ddp else {}) | values | shared
            return state | {key: Stepped(state[key], [module], list(strategy.optimizers)) for key in list(state)[:1]}

        # After an exception or on a signal, the other ranks may be anywhere. Rank 0 then saves it all by itself.
        is_in_step = is_fitting and sys.exc_info()[0] is None and not is_requeue(filepath)
        if is_in_step and (not self._is_ddp or isinstance(strategy.model, DistributedDataParallel)):
            with self.files.together():
                self.take(checkpoint, filepath, storage_options, state_of)
        elif strategy.is_global_zero:
            strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)
