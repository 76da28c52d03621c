"""Which accelerators a process and a state use, so that a restore puts things where the job is now."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..._models import Replicated
from ..tree import containers, layout
from ..tree.flat import INTEGERS, is_dense
from . import members
from .optimizer import parameters_of

# A second copy of a smaller tensor does no harm.
WORTH_SPARING = 1 << 20


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def is_on_accelerator(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def in_use(kind: torch.device) -> list[int]:
    """The numbers of the devices on which this process has memory. Asking makes no context on any."""
    module, count = torch.get_device_module(kind), torch.accelerator.device_count()
    if count < 2 or not hasattr(module, "memory_stats_as_nested_dict"):
        return []
    stats = map(module.memory_stats_as_nested_dict, range(count))
    return [number for number, found in enumerate(stats) if found and found["reserved_bytes"]["all"]["current"]]


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those in its containers, modules and optimizers. No object is asked for its state dict."""
    for leaf in containers.leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, torch.nn.Module):
            yield from itertools.chain(members.parameters(leaf), members.buffers(leaf))
        elif isinstance(leaf, torch.optim.Optimizer):
            yield from parameters_of(leaf) if hasattr(leaf, "param_groups") else ()
            yield from tensors_in(getattr(leaf, "state", None))
        elif isinstance(leaf, Replicated):
            yield from tensors_in(leaf.value)


def homes_of(state: Any) -> set[torch.device]:
    return {tensor.device for tensor in tensors_in(state) if is_on_accelerator(tensor)} if accelerator() else set()


def _memory_of(tensor: torch.Tensor) -> int | None:
    local = layout.local_of(tensor)
    return local.untyped_storage()._cdata if is_dense(local) and is_on_accelerator(local) else None


def safe_to_fill(state: Any, state_dicts: Iterable[Any]) -> dict[int, torch.Tensor]:
    """By id, the large device tensors of objects' state dicts that share their memory with nothing else."""
    theirs = [tensor for state_dict in state_dicts for tensor in tensors_in(state_dict)]
    users = Counter(map(_memory_of, [*theirs, *tensors_in(state)]))
    alone = (tensor for tensor in theirs if (memory := _memory_of(tensor)) and users[memory] == 1)
    # `summary` can't view the bytes of one whose sign is flipped lazily.
    alone = (tensor for tensor in alone if not (tensor.is_conj() or tensor.is_neg()))
    return {id(t): t for t in alone if t.numel() * t.element_size() >= WORTH_SPARING and t.is_contiguous()}


def summary(tensor: torch.Tensor) -> list[int]:
    """A few numbers that tell whether a contiguous tensor has been overwritten. It takes no memory on the device."""
    data = layout.local_of(tensor).detach().reshape(-1)
    data = data.view(INTEGERS.get(data.element_size(), torch.int64))
    numbers: list[int] = torch.stack([data.sum(dtype=data.dtype), *data.aminmax()]).tolist() if len(data) else []
    return numbers
