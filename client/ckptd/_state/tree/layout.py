"""Which boxes of a tensor this rank holds, and which of those it is the one to save."""

import dataclasses
import functools
import itertools
import math
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
import torch.distributed as dist
import xxhash

from ..._exceptions import UnsupportedValue
from ..._pieces import Box
from .paths import Path, blaming, show

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

# Smaller parts would cost more in bookkeeping than they save in copying.
_MIN_PART_BYTES = 1 << 20
# Anything smaller comes from the first rank. Statistics, counters and generators are small, and often differ by rank.
_MIN_SPLIT_BYTES = 256 << 10
_TRANSLATIONS_KEPT = 256


class PlaceInJob(NamedTuple):
    """A process's place among all of its job's, whichever of them it saves or restores with."""

    rank: int
    size: int

    @classmethod
    def here(cls) -> "PlaceInJob":
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        rank, size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
        return cls(int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else cls(0, 1)


class ReplicaRanks(NamedTuple):
    """Ranks of the default group that each hold a copy."""

    ranks: tuple[int, ...]
    # Whether the copies may differ. The first rank's is then the one to save.
    first_only: bool = False


@dataclass(frozen=True)
class Spread:
    """How a DTensor lies across ranks, as one of them sees it."""

    # Each box of the whole tensor, and its place in the local one.
    boxes: tuple[tuple[Box, Box], ...]
    mesh_ranks: tuple[int, ...]
    replicas: ReplicaRanks


def loaded_class(module: str, name: str) -> tuple[type, ...]:
    """For `isinstance`: the class, or nothing if its module was never imported."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if found else ()


def is_dtensor(value: object) -> "TypeGuard[DTensor]":
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _cut(runs: Sequence[range], parts: int, part: int) -> list[range]:
    """The indices that `torch.chunk` would give one part."""
    total = sum(map(len, runs))
    each = -(-total // parts)
    start, stop, kept = part * each, (part + 1) * each, []
    for run in runs:
        kept.append(run[max(0, start) : max(0, stop)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in kept if run]


def _candidates(length: int, cuts: Sequence[tuple[int, int, int]]) -> Iterator[list[range]]:
    """The ways to read a dimension's cuts, each a number of parts, this rank's part and a stride."""
    later = [math.prod(parts for parts, _, _ in cuts[at + 1 :]) for at in range(len(cuts))]
    runs = [range(length)]
    # FSDP2 marks its cut as strided when it came after tensor parallelism's.
    if len(cuts) > 1 and all(stride == after for (_, _, stride), after in zip(cuts, later, strict=True)):
        for parts, part, _ in reversed(cuts):
            runs = _cut(runs, parts, part)
        yield runs
        runs = [range(length)]
    for parts, part, stride in cuts:
        runs = [run for block in range(stride) for run in _cut(_cut(runs, stride, block), parts, part)]
    yield runs


@functools.lru_cache(maxsize=4096)
def _spread(
    shape: torch.Size, local: torch.Size, mesh: "DeviceMesh", placements: "tuple[Placement, ...]", at: tuple[int, ...]
) -> Spread:
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    copies: list[int | slice] = list(at)
    for axis, placement in enumerate(placements):
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            stride = int(getattr(placement, "split_factor", 1))
            cuts[placement.dim].append((mesh.size(axis), at[axis], stride))  # type: ignore[attr-defined]
        elif placement.is_replicate():
            copies[axis] = slice(None)
        else:
            raise UnsupportedValue(
                f"is a DTensor with the placement {placement}, whose value takes a collective to work out. "
                "Redistribute it to Shard or Replicate first."
            )
    per_dimension = []
    for length, own, cut in zip(shape, local, cuts, strict=True):
        runs = next((runs for runs in _candidates(length, cut) if sum(map(len, runs)) == own), None)
        if runs is None and local.numel():
            raise UnsupportedValue(
                f"is a DTensor of shape {list(shape)} whose local shard, {list(local)}, is not the one that its "
                f"placements {placements} describe. Split it as torch.chunk does."
            )
        starts = itertools.accumulate(map(len, runs or ()), initial=0)
        per_dimension.append(list(zip(runs or (), starts, strict=False)))
    boxes = []
    for choice in itertools.product(*per_dimension):
        size = tuple(len(run) for run, _ in choice)
        boxes.append((Box(tuple(run.start for run, _ in choice), size), Box(tuple(to for _, to in choice), size)))
    replicas = ReplicaRanks(tuple(mesh.mesh[tuple(copies)].flatten().tolist()))
    return Spread(tuple(boxes), tuple(mesh.mesh.flatten().tolist()), replicas)


def spread(tensor: "DTensor", path: Path) -> Spread:
    """How a DTensor lies across the ranks. `path` is for errors."""
    mesh = tensor.device_mesh
    if (at := mesh.get_coordinate()) is None:
        return Spread((), tuple(mesh.mesh.flatten().tolist()), ReplicaRanks(()))
    with blaming(show(path)):
        return _spread(tensor.shape, tensor._local_tensor.shape, mesh, tuple(tensor.placements), tuple(at))


def around(local: torch.Tensor, like: Any) -> "DTensor":
    """A DTensor that lies as `like` does. Unlike `from_local`, this neither moves `local` nor makes a view of it."""
    from torch.distributed.tensor import DTensor

    spec = like._spec
    if spec.tensor_meta.dtype != local.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)  # type: ignore[call-arg, arg-type, unused-ignore]


def empty_like(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Plain memory that lies as `like` does, even if that is of a subclass."""
    local = local_of(like)
    if type(local) in (torch.Tensor, torch.nn.Parameter):
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    made = torch.empty(local.shape, dtype=dtype, device=local.device)
    return made if local is like else around(made, like)


def local_of(value: Any) -> Any:
    """This rank's shard of a DTensor. Any other value is returned as it is."""
    return value._local_tensor if is_dtensor(value) else value


class Ranks:
    """Translates ranks of the default group into those of the group that is saving or restoring."""

    def __init__(self, rank: int, members: Sequence[int]) -> None:
        self.rank = rank
        self.members = tuple(members)
        self.job = PlaceInJob.here()
        # Whether copies that should be equal have been seen to differ. The ranks don't all learn that at one save.
        self.have_drifted = False
        self._numbers = {member: number for number, member in enumerate(members)}
        self._within: dict[int, tuple[tuple[int, ...], tuple[int, ...], str]] = {}

    def _translate(self, ranks: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        # By identity, since hashing thousands of ranks for every tensor adds up. The entry keeps `ranks` alive.
        if id(ranks) not in self._within:
            if len(self._within) >= _TRANSLATIONS_KEPT:
                self._within.clear()
            inside = tuple(self._numbers[rank] for rank in ranks if rank in self._numbers)
            everyone = len(inside) == len(self.members)
            label = "" if everyone else "@" + xxhash.xxh3_64_hexdigest(repr(sorted(inside)).encode())
            self._within[id(ranks)] = ranks, inside, label
        return self._within[id(ranks)]

    def within(self, ranks: tuple[int, ...]) -> tuple[int, ...]:
        return self._translate(ranks)[1]

    def label(self, ranks: tuple[int, ...]) -> str:
        """Ends the key of a tensor that spans `ranks`, so that two pipeline stages never share one."""
        return self._translate(ranks)[2]

    def is_split(self, nbytes: int, replicas: ReplicaRanks) -> bool:
        return nbytes >= _MIN_SPLIT_BYTES and self.should_be_equal(replicas)

    def should_be_equal(self, replicas: ReplicaRanks) -> bool:
        """Whether several of the ranks that are saving should have the very same values."""
        return not replicas.first_only and len(self.within(replicas.ranks)) > 1

    def prevails(self, replicas: ReplicaRanks) -> bool:
        """Whether this rank saves all of its copy. The others go on saving their parts, so none need agree on it."""
        return self.have_drifted and self.should_be_equal(replicas) and self.within(replicas.ranks)[0] == self.rank

    def my_parts(self, key: str, box: Box, element_size: int, replicas: ReplicaRanks) -> list[Box]:
        """Share out a box among its replicas. Each works this out alone, and gets the same answer."""
        ranks = self.within(replicas.ranks)
        if self.prevails(replicas) or not self.is_split(box.volume * element_size, replicas):
            return [box] if ranks[0] == self.rank else []
        parts = box.split(min(len(ranks), box.volume * element_size // _MIN_PART_BYTES))
        turn = (ranks.index(self.rank) + zlib.crc32(key.encode())) % len(ranks)
        return parts[turn : turn + 1]
