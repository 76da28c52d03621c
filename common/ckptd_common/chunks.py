"""Arithmetic on a shard's chunks, which lie end to end."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where each chunk starts, and where the last one ends."""
    return [0, *itertools.accumulate(sizes)]


def touched(offsets: Sequence[int], start: int, size: int) -> range:
    """The positions of the chunks that have these bytes."""
    return range(bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, start + size) if size else 0)


def groups(sizes: Sequence[int], most_bytes: int, most_chunks: int | None = None) -> Iterator[slice]:
    """Cut a list of chunks into runs within these limits. Each has at least one chunk."""
    first = filled = 0
    for at, size in enumerate(sizes):
        if at > first and (filled + size > most_bytes or at - first == most_chunks):
            yield slice(first, at)
            first, filled = at, 0
        filled += size
    if sizes:
        yield slice(first, len(sizes))
