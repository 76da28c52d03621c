"""Tensor subclasses, taken apart and put together by their flatten protocol."""

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._exceptions import UnsupportedValue
from ..tree import layout
from ..tree.flat import PLAIN_TENSORS


def is_subclass(value: object) -> bool:
    """Whether it is a tensor with the flatten protocol, other than a DTensor."""
    has_protocol = hasattr(type(value), "__tensor_flatten__") and hasattr(type(value), "__tensor_unflatten__")
    return has_protocol and isinstance(value, torch.Tensor) and not (layout.is_dtensor(value) or value.is_nested)


def is_sharded_subclass(value: object) -> bool:
    return layout.is_dtensor(value) and type(layout.local_of(value)) not in PLAIN_TENSORS


def has_subclass(value: object) -> bool:
    return is_subclass(value) or is_sharded_subclass(value)


def take_apart(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Its inner tensors by name, and the context that goes with them."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def put_together(
    cls: Any, inner: Mapping[str, Any], context: Any, shape: Sequence[int], stride: Sequence[int] | None = None
) -> torch.Tensor:
    stride = torch.empty(shape, device="meta").stride() if stride is None else tuple(stride)
    made: torch.Tensor = cls.__tensor_unflatten__(dict(inner), context, torch.Size(shape), stride)
    return made


def arrived(value: Any) -> Any:
    """The result of a collective that may still be under way, as a plain tensor. Anything else as it is."""
    pending = layout.loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    if isinstance(value, pending):
        return value.trigger_wait()  # type: ignore[attr-defined]
    if layout.is_dtensor(value) and isinstance(local := layout.local_of(value), pending):
        return layout.around(arrived(local), value)
    return value


def plain_weight(value: Any) -> Any:
    """The tensor inside a weight that is wrapped only for FSDP2's all-gather, as float8 training wraps them.

    Saving that one makes the checkpoint the same with and without the wrapper. Anything else stays as it is.
    """
    local = layout.local_of(value)
    if type(local) in PLAIN_TENSORS or not (hasattr(local, "fsdp_pre_all_gather") and is_subclass(local)):
        return value
    inner = [tensor for name, tensor in take_apart(local)[0].items() if name != "_precomputed_scale"]
    if len(inner) != 1 or (type(inner[0]), inner[0].shape, inner[0].dtype) != (torch.Tensor, local.shape, local.dtype):
        return value
    return inner[0].detach() if local is value else layout.around(inner[0].detach(), value)


def _pairs(live: Any, new: Any) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
    """The plain tensors of two that are made alike."""
    if layout.is_dtensor(live) and layout.is_dtensor(new):
        return _pairs(layout.local_of(live), layout.local_of(new))
    if type(live) in PLAIN_TENSORS and type(new) in PLAIN_TENSORS:
        return [(live, new)] if (live.shape, live.dtype) == (new.shape, new.dtype) else None
    if type(live) is not type(new) or not is_subclass(live):
        return None
    (ours, our_context), (theirs, their_context) = take_apart(live), take_apart(new)
    if ours.keys() != theirs.keys() or repr(our_context) != repr(their_context):
        return None
    found = [_pairs(tensor, theirs[name]) for name, tensor in ours.items()]
    return None if any(part is None for part in found) else [pair for part in found for pair in part or ()]


def copy_exactly(live: torch.Tensor, new: torch.Tensor) -> bool:
    """Give `live` the bits of `new` if the two are made alike, and return whether they are."""
    pairs = _pairs(plain_weight(live), plain_weight(new))
    for target, source in pairs or ():
        target.detach().copy_(source.detach())
    return pairs is not None


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_registered(cls: type) -> bool:
    entries = torch.serialization.get_safe_globals()
    return any(cls is (entry[0] if isinstance(entry, tuple) else entry) for entry in entries)


def find_class(name: str, where: str, allow_pickle: bool) -> type:
    """The class of the tensor that was saved at the key path `where`."""
    module, _, path = name.partition(":")
    try:
        source = importlib.import_module(module) if allow_pickle else sys.modules.get(module)
        cls: Any = functools.reduce(lambda owner, part: vars(owner).get(part), path.split("."), source)
    except (ImportError, TypeError, ValueError):
        cls = None
    is_sound = isinstance(cls, type) and issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_unflatten__")
    if is_sound and (allow_pickle or is_registered(cls)):
        return cls  # type: ignore[no-any-return]
    remedy = (
        "Install the package that defines it."
        if allow_pickle
        else f"Import {module.partition('.')[0]:.60} first and, unless that registers the class, register it with "
        "torch.serialization.add_safe_globals. Or, if you trust the checkpoint, pass allow_pickle=True."
    )
    raise UnsupportedValue(
        f"{where} holds a tensor of the class {name.replace(':', '.'):.200}, which is unknown here. {remedy}"
    )
