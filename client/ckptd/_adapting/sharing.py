"""Under DDP, has all ranks share the copying of a checkpoint that a framework has put together on rank 0."""

import copy
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._models import Replicated
from .._state.sharded import Agreed, Verbatim
from .connector import Connector

# The keys that lead to a tensor in a checkpoint.
KeyPath = tuple[Any, ...]


def _memory(tensor: Any) -> Hashable:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and tensor.dim()
    return (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_plain and tensor.numel() else None


def _tensors_in(checkpoint: Mapping[str, Any], weights: str, optimizers: str) -> Iterator[tuple[KeyPath, Any]]:
    """Hooks may have made anything of it."""
    if isinstance(checkpoint.get(weights), dict):
        yield from (((weights, name), value) for name, value in checkpoint[weights].items())
    for number, saved in enumerate(checkpoint[optimizers] if type(checkpoint.get(optimizers)) is list else ()):
        entries = saved.get("state") if type(saved) is dict else None
        for key, entry in entries.items() if type(entries) is dict else ():
            if type(entry) is dict:
                yield from (((optimizers, number, "state", key, name), value) for name, value in entry.items())


def _with(tree: Any, leaves: dict[KeyPath, Any]) -> Any:
    """A copy of `tree` with these leaves put in. An optimizer's state dict shares its dicts with the optimizer."""
    below: dict[Any, dict[KeyPath, Any]] = {}
    for (key, *rest), leaf in leaves.items():
        below.setdefault(key, {})[tuple(rest)] = leaf
    made = {} if tree is None else copy.copy(tree)
    for key, some in below.items():
        made[key] = some[()] if () in some else _with(None if tree is None else tree[key], some)
    return made


def equal_tensors(module: torch.nn.Module, optimizers: Sequence[Any], equal: Container[int]) -> dict[Hashable, Any]:
    """The parameters whose ids `kept_equal` gave, and their optimizers' state, by names that all ranks agree on."""
    found: dict[Hashable, Any] = {}
    for name, parameter in module.named_parameters():
        if id(parameter) in equal:
            found[name, None, None] = parameter.detach()
            for number, optimizer in enumerate(optimizers):
                found |= {(name, number, key): one for key, one in (optimizer.state.get(parameter) or {}).items()}
    return {key: value for key, value in found.items() if _memory(value)}


def share_out(
    connector: Connector, checkpoint: Mapping[str, Any], live: Mapping[Hashable, Any], weights: str, optimizers: str
) -> dict[str, Any]:
    """The entries of rank 0's checkpoint that have tensors of `live`, as this rank saves them. Every rank calls it.

    `weights` is the key of a module's state dict, and `optimizers` that of a list of optimizers' state dicts.
    """

    def find() -> dict[KeyPath, Hashable]:
        names = {_memory(value): key for key, value in live.items()}
        tensors = _tensors_in(checkpoint, weights, optimizers)
        return {keys: names[memory] for keys, one in tensors if (memory := _memory(one)) in names}

    shared = {keys: Replicated(live[name]) for keys, name in connector.from_rank_0(find).items()}
    tree = _with(checkpoint if connector.rank == 0 else None, shared)
    if optimizers in tree and connector.rank != 0:
        tree[optimizers] = [tree[optimizers].get(number, {}) for number in range(max(tree[optimizers]) + 1)]
    return {key: Agreed(Verbatim(tree[key])) for key in dict.fromkeys(keys[0] for keys in shared)}
