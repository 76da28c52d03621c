"""Lists a checkpoint's keys from its ranks' trees, wherever those are. No tensor is read."""

import asyncio
import bisect
import contextlib
import functools
import itertools

from ckptd_proto import text

from ...core import trees
from ...core.models import Key
from ..runtime.pools import Pools
from .reads import Reads

_RANKS_AT_ONCE = 4


async def _tree(reads: Reads, run: str, id: str, rank: int) -> bytes:
    index = await reads.index(run, id, rank)
    offset, size = index.tree
    if size > trees.LARGEST_FOR_A_SIDECAR:
        raise ValueError(
            f"rank {rank}'s keys and plain values take {text.size(size)}, and a sidecar reads at most "
            f"{text.size(trees.LARGEST_FOR_A_SIDECAR)} of them. Use `ckptd show --keys`."
        )
    starts = [0, *itertools.accumulate(chunk.size for chunk in index.chunks)]
    first = bisect.bisect_right(starts, offset) - 1
    positions = range(first, bisect.bisect_left(starts, offset + size))
    async with contextlib.aclosing(reads.read(run, id, rank, positions)) as chunks:
        return b"".join([bytes(data) async for data, _ in chunks])[offset - starts[first] :][:size]


class KeyLister:
    """Lists one checkpoint at a time, as parsed trees are large."""

    def __init__(self, reads: Reads, pools: Pools) -> None:
        self._reads = reads
        self._pools = pools
        self._turn = asyncio.Lock()

    async def keys(self, run: str, id: str, rank: int | None) -> list[Key]:
        """Those of one rank, or of all."""
        found = trees.KeyList()
        async with self._turn, self._reads.open(run, id, None) as outline:
            ranks = trees.ranks_to_read(outline.world_size, rank)
            for at in range(0, len(ranks), _RANKS_AT_ONCE):
                some = ranks[at : at + _RANKS_AT_ONCE]
                fetched = await asyncio.gather(*(_tree(self._reads, run, id, number) for number in some))
                for number, tree in zip(some, fetched, strict=True):
                    await self._pools.cpu.run(functools.partial(found.add, number, tree))
        return found.keys
