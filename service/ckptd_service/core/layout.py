"""Joins the ranks' lists of pieces into one layout, and refuses one that leaves a gap."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pydantic

from ckptd_common import text

from .records import Count, LayoutRecord, Piece, SharedTensor, encode

# Beyond this many split dimensions the corners are too many to count.
_MAX_SPLIT_DIMENSIONS = 10
# The boxes of a grid share most of their corners. This bounds the memory that others can take.
_CORNERS_PER_BOX = 64


class Held(NamedTuple):
    """An entry of a shard's list of pieces. A rank that leaves a tensor to its replicas has no box."""

    key: str
    dtype: str
    shape: tuple[Count, ...]
    # Each is an offset in the shard, a start and a size.
    boxes: tuple[tuple[Count, tuple[Count, ...], tuple[Count, ...]], ...]
    # Whether other ranks' pieces within these boxes are left out, as their copies may differ from this one.
    prevails: bool = False


_LIST = pydantic.TypeAdapter(tuple[Held, ...])


def _lies_in(piece: Piece, other: Piece) -> bool:
    sides = zip(piece.start, piece.size, other.start, other.size, strict=False)
    return all(low <= start and start + size <= low + length for start, size, low, length in sides)


def merge(lists: Sequence[bytes]) -> bytes:
    """The layout as it is stored, or nothing if no tensor spans ranks.

    `lists` has each rank's JSON, by rank. Raises `ValueError` unless the pieces tile every tensor.
    """
    first: dict[str, tuple[int, Held]] = {}
    pieces: dict[str, list[Piece]] = defaultdict(list)
    prevailing: dict[str, list[Piece]] = defaultdict(list)
    for rank, data in enumerate(lists):
        try:
            entries = _LIST.validate_json(data) if data else ()
        except pydantic.ValidationError:
            raise ValueError(f"rank {rank}'s list of pieces is malformed.") from None
        for held in entries:
            other_rank, other = first.setdefault(held.key, (rank, held))
            if (held.dtype, held.shape) != (other.dtype, other.shape):
                raise ValueError(
                    f"{held.key} is {other.dtype} {list(other.shape)} on rank {other_rank}, but {held.dtype} "
                    f"{list(held.shape)} on rank {rank}. A tensor that spans ranks must be the same on all."
                )
            (prevailing if held.prevails else pieces)[held.key] += [Piece(rank, *box) for box in held.boxes]
    for key, whole in prevailing.items():
        pieces[key] = whole + [piece for piece in pieces[key] if not any(_lies_in(piece, one) for one in whole)]
    for key, (_, held) in first.items():
        if not tiles(held.shape, pieces[key]):
            holders = {piece.rank for piece in pieces[key]}
            sent = f"the pieces from {text.ranks(holders)}" if holders else "the ranks' pieces"
            have, need = sum(math.prod(piece.size) for piece in pieces[key]), math.prod(held.shape)
            remedy = (
                "Where ranks hold the same piece of a ckptd.Sharded, all but one pass replica=True."
                if have > need
                else "Every rank that holds a part or a replica of it must have it in its state, under the same key."
            )
            raise ValueError(
                f"{sent} leave a gap or overlap in {key} {list(held.shape)}: they have {have:,} elements, and it has "
                f"{need:,}. {remedy}"
            )
    tensors = {key: SharedTensor(held.dtype, held.shape, tuple(pieces[key])) for key, (_, held) in first.items()}
    return encode(LayoutRecord(tensors=tensors)) if tensors else b""


def is_sound(record: LayoutRecord, world_size: int) -> bool:
    """For a stored layout, whoever wrote it. A gap would leave a reader with memory that it never filled."""
    return all(
        all(piece.rank < world_size for piece in tensor.pieces) and tiles(tensor.shape, tensor.pieces)
        for tensor in record.tensors.values()
    )


def tiles(shape: Sequence[int], pieces: Sequence[Piece]) -> bool:
    """Whether the pieces cover every element of `shape` exactly once.

    They do if and only if their corners, counted with alternating signs, cancel those of the whole.
    """
    if any(len(piece.start) != len(shape) or len(piece.size) != len(shape) for piece in pieces):
        return False
    split = [d for d, n in enumerate(shape) if any(p.start[d] != 0 or p.size[d] != n for p in pieces)]
    if not split:
        return len(pieces) == 1 or math.prod(shape) == 0
    if len(split) > _MAX_SPLIT_DIMENSIONS:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [(1, piece.start, piece.size) for piece in pieces] + [(-1, (0,) * len(shape), tuple(shape))]
    for sign, start, size in boxes:
        for far in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(start[d] + size[d] * is_far for d, is_far in zip(split, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
        if len(corners) > _CORNERS_PER_BOX * len(boxes) + 2**_MAX_SPLIT_DIMENSIONS:
            return False
    return not any(corners.values())
