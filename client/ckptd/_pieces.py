"""Boxes of tensors: intersecting, splitting, and finding them in row-major bytes. Pure."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def intersect(self, other: "Box") -> "Box | None":
        if self == other:
            return self if self.volume else None
        start = tuple(map(max, self.start, other.start))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        size = tuple(end - at for at, end in zip(start, ends, strict=True))
        return Box(start, size) if all(n > 0 for n in size) else None

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        """Selects this box from a tensor that holds `outer`."""
        return tuple(slice(a - o, a - o + n) for a, n, o in zip(*self, outer.start, strict=True))

    def moved(self, source: "Box", target: "Box") -> "Box":
        """Where this part of `source` is once that has been moved to `target`."""
        starts = zip(self.start, source.start, target.start, strict=True)
        return Box(tuple(at - origin + to for at, origin, to in starts), self.size)

    def span_in(self, outer: "Box") -> range:
        """From its first element to its last in `outer`'s row-major order: its volume, plus any holes."""
        first = last = 0
        for at, n, origin, extent in zip(*self, *outer, strict=True):
            first = first * extent + at - origin
            last = last * extent + at - origin + n - 1
        return range(first, last + 1)

    def cover(self, span: range) -> Iterator["Box"]:
        """The boxes that make up a span of this one's row-major order, in that order. None has holes."""
        if not span:
            return
        if not self.size:
            yield self
            return
        inner = Box(self.start[1:], self.size[1:])
        row = inner.volume
        at = span.start
        while at < span.stop:
            index, into = divmod(at, row)
            if into == 0 and (rows := (span.stop - at) // row):
                yield Box((self.start[0] + index, *inner.start), (rows, *inner.size))
                at += rows * row
            else:
                part = range(into, min(row, into + span.stop - at))
                for box in inner.cover(part):
                    yield Box((self.start[0] + index, *box.start), (1, *box.size))
                at += len(part)

    def split(self, parts: int) -> list["Box"]:
        """Up to `parts` near-equal boxes, cut across the first dimension that is longer than 1."""
        dim = next((d for d, n in enumerate(self.size) if n > 1), None)
        if dim is None or parts <= 1:
            return [self]
        parts = min(parts, self.size[dim])
        cuts = [self.size[dim] * part // parts for part in range(parts + 1)]
        return [
            Box(
                (*self.start[:dim], self.start[dim] + low, *self.start[dim + 1 :]),
                (*self.size[:dim], high - low, *self.size[dim + 1 :]),
            )
            for low, high in itertools.pairwise(cuts)
        ]
