"""Where in a shard each tensor goes, and where its chunks are cut. Pure.

A shard holds the pieces of tensors that span ranks, the list of those pieces, the rank's own tensors,
and its tree, in that order. What rarely changes size comes first, so that its offsets stay the same.
"""

import itertools
import json
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .._state.tree.flat import Shared
from .._state.tree.values import dtype_name

# A tensor this large gets chunks of its own, which stay the same for as long as it does.
LARGE = 256 << 10
_ALIGNMENT = 64

Blob = tuple[torch.dtype, tuple[int, ...]]


def aligned(offset: int) -> int:
    """Where the next tensor can start."""
    return offset + -offset % _ALIGNMENT


class Arrangement:
    """`blobs` are the boxes of `shared`, in order, and then the rank's own tensors."""

    def __init__(self, blobs: Sequence[Blob], shared: Sequence[Shared]) -> None:
        self.blobs = blobs
        self.sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in blobs]
        self.offsets = [0] * len(blobs)
        self._gaps: list[range] = []
        self._extents: list[tuple[int, int]] = []
        self.end = 0
        self.first_own = sum(len(one.parts) for one in shared)
        self._place(range(self.first_own))
        offsets = iter(self.offsets)
        entries = [
            [s.key, dtype_name(s.dtype), s.shape, [[next(offsets), *p.box] for p in s.parts], *[True] * s.prevails]
            for s in shared
        ]
        self.piece_list = json.dumps(entries, separators=(",", ":")).encode() if shared else b""
        self.piece_list_at = self.end
        self._advance(len(self.piece_list))
        self._extents.append((self.end - self.piece_list_at, 0))
        self._place(range(self.first_own, len(blobs)))
        # Bytes to clear, as stale ones would make equal chunks differ.
        self.padding = np.fromiter(itertools.chain.from_iterable(self._gaps), np.int64)

    def _advance(self, size: int) -> None:
        self.end += size
        if gap := aligned(self.end) - self.end:
            self._gaps.append(range(self.end, self.end + gap))
            self.end += gap

    def _place(self, numbers: range) -> None:
        for number in (number for number in numbers if self.sizes[number] >= LARGE):
            self.offsets[number], dtype = self.end, self.blobs[number][0]
            self._advance(self.sizes[number])
            self._extents.append((self.end - self.offsets[number], dtype.itemsize if dtype.is_floating_point else 0))
        start = self.end
        for number in (number for number in numbers if self.sizes[number] < LARGE):
            self.offsets[number] = self.end
            self._advance(self.sizes[number])
        self._extents.append((self.end - start, 0))

    def chunks(self, tree_size: int, most: int) -> Iterator[tuple[int, int]]:
        """Each chunk's size, and that of the floating-point numbers that fill it, or 0."""
        for size, float_size in [*self._extents, (tree_size, 0)]:
            for start in range(0, size, most):
                yield min(most, size - start), float_size
