"""Names the tensors in which the seal's pass has found NaN or Inf. For a sound shard it reads nothing."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...buffer.chunk_file import ChunkFile
from ...buffer.slot import Slot
from ...core import floats, health, trees
from ...core.floats import Floats, Hit, Oddity
from ...core.health import Odd
from ...core.records import Checked, Shard
from ...core.trees import TensorBytes
from ...errors import Corrupt

# Gives a shard's bytes from an offset, and of a size.
Read = Callable[[int, int], bytes]
WorstOf = Callable[[TensorBytes, Sequence[Hit]], Oddity]


@dataclass(frozen=True)
class AskedChecks:
    """What a client asks to have checked. sidecar.proto says what each field means."""

    floats: Sequence[Floats]
    tolerated: frozenset[int]
    outline: str
    samples: tuple[str, ...]


def _tensors(read: Read, shard: Shard, hits: Sequence[Hit]) -> list[TensorBytes]:
    """A save is never refused for its health, so without a tree that can be read, tensors go by their offsets."""
    with contextlib.suppress(Corrupt):
        if max(shard.tree[1], shard.pieces[1]) <= trees.LARGEST_FOR_A_SIDECAR:
            return trees.placed(read(*shard.tree), read(*shard.pieces), shard.rank)
    stretches = dict.fromkeys(hit.within for hit in hits)
    return [TensorBytes(one.offset, one.size, f"the tensor at byte {one.offset}") for one in stretches]


def _worst(file: ChunkFile, tensor: TensorBytes, hits: Sequence[Hit]) -> Oddity:
    """Small tensors lie together, so a hit may be a neighbour's. It reads no further than to the first proof."""
    found = Oddity.NONE
    for hit in hits:
        start, stop = max(hit.start, tensor.offset), min(hit.stop, tensor.offset + tensor.size)
        width = floats.width_of(hit.within.dtype) or 1
        for block in file.unverified(start, (stop - start) // width * width) if found < hit.worst else ():
            if (found := max(found, floats.worst_in(block, hit.within.dtype))) >= hit.worst:
                break
    return found


def _judge(read: Read, worst_of: WorstOf, shard: Shard, checks: AskedChecks, hits: Sequence[Hit]) -> Checked:
    odd: dict[str, Odd] = {}
    for tensor in _tensors(read, shard, hits) if hits else ():
        first = bisect.bisect_right(hits, tensor.offset, key=lambda hit: hit.stop)
        own = hits[first : bisect.bisect_left(hits, tensor.offset + tensor.size, key=lambda hit: hit.start)]
        known = odd[tensor.path].worst if tensor.path in odd else Oddity.NONE
        if tensor.size > 0 and (worst := worst_of(tensor, own)) > known:
            odd[tensor.path] = Odd(tensor.path, worst, own[0].within.role, own[0].within.is_first)
    return health.of_shard(odd.values(), checks.tolerated, checks.outline, checks.samples)


def examine(slot: Slot, shard: Shard, checks: AskedChecks, hits: Sequence[Hit]) -> Checked:
    """`hits` are in the order of their bytes."""
    with slot.reading() as file:

        def read(offset: int, size: int) -> bytes:
            return b"".join(map(bytes, file.unverified(offset, size)))

        return _judge(read, functools.partial(_worst, file), shard, checks, hits)


def examine_hits(read: Read, shard: Shard, checks: AskedChecks, hits: Sequence[Hit]) -> Checked:
    """For a shard whose bytes have gone to the store. Each tensor was scanned alone, so a hit needs no closer look."""
    stretches, within = checks.floats, []
    for hit in sorted(hits):
        at = bisect.bisect_right(stretches, hit.start, key=lambda stretch: stretch.offset) - 1
        if at >= 0 and hit.start < stretches[at].offset + stretches[at].size:
            within.append(hit._replace(within=stretches[at]))
    return _judge(read, lambda _, own: max((hit.worst for hit in own), default=Oddity.NONE), shard, checks, within)
