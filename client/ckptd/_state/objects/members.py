"""A module's parts, read from its own dicts as `state_dict()` reads them.

`named_parameters` and its kin may be overridden with other arguments or results, as in all of TorchRL's losses.
"""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch.nn import Module


def named_modules(module: Module, name: str = "") -> Iterator[tuple[str, Module]]:
    """One that is shared comes under each of its names."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, f"{name}.{key}" if name else key)


def modules(root: Module) -> Iterator[Module]:
    """Each one once, level by level. torch's own would take several times as long, building names."""
    level, seen = {id(root): root}, set[int]()
    while level:
        yield from level.values()
        seen.update(level)
        level = {id(c): c for m in level.values() for c in m._modules.values() if c is not None and id(c) not in seen}


def named_tensors(root: Module, kind: Literal["_parameters", "_buffers"]) -> Iterator[tuple[str, Any]]:
    """One that is tied comes under each of its names."""
    for name, module in named_modules(root):
        for key, tensor in getattr(module, kind).items():
            if tensor is not None:
                yield f"{name}.{key}" if name else key, tensor


def parameters(root: Module) -> Iterator[torch.Tensor]:
    return (tensor for module in modules(root) for _, tensor in module._parameters.items() if tensor is not None)


def buffers(root: Module) -> Iterator[torch.Tensor]:
    return (tensor for module in modules(root) for _, tensor in module._buffers.items() if tensor is not None)
