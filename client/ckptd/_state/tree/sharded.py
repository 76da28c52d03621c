"""Leaves by which the caller says how a value is to be saved."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..._pieces import Box
from .flat import is_dense
from .layout import loaded_class


def _sizes(what: str, values: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{what} must be a list of one whole number for each dimension, not {values!r}.") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"{what} may not have a negative number, as {list(sizes)} does.")
    return sizes


class Sharded:
    """A tensor that you shard by yourself: its whole shape, and this rank's pieces of it, each with its offset.

    A restore fills the pieces in place, however the tensor was cut when it was saved. In a save, the ranks' pieces
    must cover it exactly once. So where several ranks hold the same pieces, all but one pass `replica=True`: theirs
    are restored, but not saved. `dtype` is needed only by a rank that has no piece.
    """

    def __init__(
        self,
        global_shape: Sequence[int],
        pieces: Iterable[tuple[Sequence[int], torch.Tensor]],
        *,
        dtype: torch.dtype | None = None,
        replica: bool = False,
    ) -> None:
        self.global_shape = _sizes("global_shape", global_shape)
        self.pieces = [self._checked(piece) for piece in pieces]
        self.replica = replica
        dtypes = {tensor.dtype for _, tensor in self.pieces} | ({dtype} if dtype else set())
        if not dtypes:
            raise ValueError("a Sharded with no pieces needs the tensor's dtype. Pass dtype=.")
        if len(dtypes) > 1:
            raise ValueError(f"a Sharded has one dtype, but this one has {' and '.join(sorted(map(str, dtypes)))}.")
        (self.dtype,) = dtypes

    def _checked(self, piece: Any) -> tuple[tuple[int, ...], torch.Tensor]:
        if not (isinstance(piece, tuple | list) and len(piece) == 2 and is_dense(piece[1])):
            raise TypeError(
                "pieces must be a list of pairs of an offset and a plain tensor, such as [((0, 8), local)]."
            )
        offset, tensor, shape = _sizes("an offset", piece[0]), piece[1], self.global_shape
        ends = map(operator.add, offset, tensor.shape)
        if not len(offset) == tensor.dim() == len(shape) or any(map(operator.gt, ends, shape)):
            raise ValueError(
                f"a piece of shape {list(tensor.shape)} at offset {list(offset)} does not lie within {list(shape)}. "
                "An offset counts elements, and all three have the same number of dimensions."
            )
        return offset, tensor

    def __repr__(self) -> str:
        pieces = ", ".join(f"{list(tensor.shape)} at {list(offset)}" for offset, tensor in self.pieces)
        return f"<Sharded {self.dtype} {list(self.global_shape)}: {pieces or 'no pieces'}>"


def boxes_of(sharded: Sharded) -> list[tuple[Box, torch.Tensor]]:
    """The pieces that are not empty."""
    return [(Box(offset, tuple(tensor.shape)), tensor) for offset, tensor in sharded.pieces if tensor.numel()]


def flat_pieces(shape: Sequence[int], start: int, values: torch.Tensor) -> list[tuple[tuple[int, ...], torch.Tensor]]:
    """The pieces for a `Sharded` of which this rank has a stretch, in row-major order, that begins at `start`.

    They are views of `values`. What lies beyond the tensor's end is padding, and is left out.
    """
    whole, pieces, at = Box.whole(tuple(shape)), [], 0
    for box in whole.cover(range(start, min(start + len(values), whole.volume))):
        pieces.append((box.start, values[at : at + box.volume].view(box.size)))
        at += box.volume
    return pieces


def is_sharded_tensor(value: object) -> bool:
    """Whether it is one of torch's own, from before DTensor."""
    return isinstance(value, loaded_class("torch.distributed._shard.sharded_tensor", "ShardedTensor"))


def as_sharded(value: Any) -> Sharded | None:
    if not is_sharded_tensor(value):
        return value if isinstance(value, Sharded) else None
    pieces = [(shard.metadata.shard_offsets, shard.tensor) for shard in value.local_shards()]
    return Sharded(value.size(), [piece for piece in pieces if piece[1].numel()], dtype=value.dtype)


class Agreed(NamedTuple):
    """For a save: a value that is equal on the ranks that have it, which need not be all of them.

    It restores on any number of ranks. Around a `Sharded`, it marks an ordinary tensor whose saving was shared out.
    """

    value: Any


class Verbatim(NamedTuple):
    """For a save: a value that a framework would have given to `torch.save`, such as a state dict.

    An object in it comes back as an object, or is refused, even if it has a `state_dict` of its own.
    """

    value: Any


class Stepped(NamedTuple):
    """For a save: a value that holds tensors of these modules and optimizers, such as their state dicts.

    `overlap` may then put off copying those that only a step changes, as if the optimizers were in the state.
    """

    value: Any
    modules: Sequence[torch.nn.Module]
    optimizers: Sequence[torch.optim.Optimizer]


class IfSaved:
    """In a state to restore: a place for a value that the checkpoint may lack. It then stays as it is.

    Unlike with `rest`, tensors that were saved from an accelerator go straight back to one.
    """
