"""Lists a checkpoint's keys from its ranks' trees, wherever those are. No tensor is read."""

import asyncio
import functools

from ckptd_common import chunks, text

from ...core import trees
from ...core.models import Key
from ..runtime.pools import Pools
from .reader import CheckpointReader
from .reads import Reads

_RANKS_AT_ONCE = 4


async def _tree(reader: CheckpointReader, rank: int) -> bytes:
    index = await reader.sources.index(rank)
    offset, size = index.tree
    if size > trees.LARGEST_FOR_A_SIDECAR:
        raise ValueError(
            f"rank {rank}'s keys and plain values take {text.size(size)}, and a sidecar reads at most "
            f"{text.size(trees.LARGEST_FOR_A_SIDECAR)} of them. Use `ckptd show --keys`."
        )
    starts = chunks.offsets(chunk.size for chunk in index.chunks)
    positions = chunks.touched(starts, offset, size)
    fetched = [(await reader.read(index.chunks[position]))[0] for position in positions]
    return b"".join(fetched)[offset - starts[positions.start] :][:size]


class KeyLister:
    """Lists one checkpoint at a time, as parsed trees are large."""

    def __init__(self, reads: Reads, pools: Pools) -> None:
        self._reads = reads
        self._pools = pools
        self._turn = asyncio.Lock()

    async def keys(self, run: str, id: str, rank: int | None) -> list[Key]:
        """Those of one rank, or of all."""
        found = trees.KeyList()
        async with self._turn, self._reads.open(run, id) as reader:
            ranks = trees.ranks_to_read((await reader.header()).world_size, rank)
            for at in range(0, len(ranks), _RANKS_AT_ONCE):
                some = ranks[at : at + _RANKS_AT_ONCE]
                fetched = await asyncio.gather(*(_tree(reader, number) for number in some))
                for number, tree in zip(some, fetched, strict=True):
                    await self._pools.cpu.run(functools.partial(found.add, number, tree))
        return found.keys
