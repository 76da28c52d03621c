"""Makes a rank's shard of a tensor subclass from shards that were cut otherwise, where the subclass allows that."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..._pieces import Box
from ..objects import subclasses

# Each way to join the inner tensors is tried, and few subclasses have more than four.
_MOST_TRIES = 64


class ShardPart(NamedTuple):
    """The box `source` of a saved shard, `tensor`, belongs at `place` in the new one."""

    tensor: torch.Tensor
    source: Box
    place: Box


def _cut(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    for dim, (start, size) in enumerate(zip(*box, strict=True)):
        if size != tensor.shape[dim]:
            tensor = torch.ops.aten.slice.Tensor(tensor, dim, start, start + size)
    return tensor


def _resized(context: Any, old: torch.Size, new: Sequence[int]) -> Any:
    """Some contexts state their tensor's shape."""
    if isinstance(context, list | tuple) and all(type(n) is int for n in context) and tuple(context) == old:
        return type(context)(new)
    if type(context) is dict:
        return {key: _resized(value, old, new) for key, value in context.items()}
    return type(context)(_resized(v, old, new) for v in context) if type(context) in (list, tuple) else context


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (type(first), first.shape) != (type(second), second.shape):
        return False
    if subclasses.is_subclass(first):
        ours, theirs = subclasses.take_apart(first)[0], subclasses.take_apart(second)[0]
        return ours.keys() == theirs.keys() and all(_is_same(inner, theirs[name]) for name, inner in ours.items())
    bits = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (first, second)]
    return first.dtype == second.dtype and torch.equal(*bits)


def _filled(tensors: Sequence[torch.Tensor], parts: Sequence[ShardPart], shape: Sequence[int]) -> torch.Tensor:
    made = torch.empty(shape, dtype=tensors[0].dtype, device="cpu")
    for tensor, part in zip(tensors, parts, strict=True):
        made[part.place.slices_in(Box.whole(shape))] = tensor
    return made


def _ways_to_join(
    inner: Sequence[torch.Tensor], parts: Sequence[ShardPart], shape: Sequence[int]
) -> list[torch.Tensor]:
    """An inner tensor has a value for each element, or for each block of rows, or is the same for all shards."""
    if all(tensor.shape == part.place.size for tensor, part in zip(inner, parts, strict=True)):
        return [_filled(inner, parts, shape)]
    ways = [inner[0].clone()] if all(_is_same(tensor, inner[0]) for tensor in inner) else []
    return ways + ([torch.cat(list(inner))] if inner[1:] and inner[0].dim() else [])


def _candidates(
    parts: Sequence[ShardPart], cuts: Sequence[torch.Tensor], shape: Sequence[int]
) -> Iterator[torch.Tensor]:
    first = parts[0].tensor
    names, context = subclasses.take_apart(first)
    ways = [_ways_to_join([getattr(cut, name) for cut in cuts], parts, shape) for name in names]
    for inner in itertools.islice(itertools.product(*ways), _MOST_TRIES):
        with contextlib.suppress(Exception):
            named = dict(zip(names, inner, strict=True))
            yield subclasses.put_together(type(first), named, _resized(context, first.shape, shape), shape)


def join(parts: Sequence[ShardPart], shape: Sequence[int]) -> torch.Tensor | None:
    """The new shard, on the CPU, or `None` if the subclass does not allow it.

    Only the subclass knows what its inner tensors mean. So a result counts only if its own slicing gives back each
    of the parts, bit for bit.
    """
    parts = sorted(parts, key=lambda part: part.place.start)
    if not any(subclasses.is_subclass(part.tensor) for part in parts):
        return _filled([_cut(part.tensor, part.source) for part in parts], parts, shape)
    if len({type(part.tensor) for part in parts}) > 1:
        return None
    contexts = {repr(_resized(subclasses.take_apart(part.tensor)[1], part.tensor.shape, shape)) for part in parts}
    # A subclass refuses an operation with any kind of error.
    with contextlib.suppress(Exception):
        cuts = [_cut(part.tensor, part.source) for part in parts]
        for made in _candidates(parts, cuts, shape) if len(contexts) == 1 else ():
            with contextlib.suppress(Exception):
                pairs = zip(parts, cuts, strict=True)
                if made.shape == tuple(shape) and all(_is_same(_cut(made, part.place), cut) for part, cut in pairs):
                    return made
    return None


def join_values(parts: Sequence[ShardPart], shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The new shard as a plain tensor, with the values that the subclass says it stands for."""
    plain = (torch.empty(part.tensor.shape, dtype=dtype, device="cpu").copy_(part.tensor) for part in parts)
    return _filled([_cut(tensor, part.source) for tensor, part in zip(plain, parts, strict=True)], parts, shape)
