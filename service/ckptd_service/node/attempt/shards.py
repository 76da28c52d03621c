"""What this node has of an attempt's unsettled checkpoints, which is what it reports to the leader."""

import dataclasses
import heapq
from collections.abc import Callable, Sequence

from ...core.messages import Summary, Upload
from ...core.models import Problem
from ...core.records import SealRecord
from ...repository.salvage import summarize

_SAMPLED_CHUNKS = 32
_SAMPLED_CHUNK_BYTES = 1 << 20


class HeldShards:
    """A shard is known by its checkpoint's id and its rank. `Report` says what each field means."""

    def __init__(self) -> None:
        self.summaries: dict[tuple[str, int], Summary] = {}
        self.piece_lists: dict[str, bytes] = {}
        self.lost: set[tuple[str, int]] = set()
        self.failures: dict[str, Problem] = {}
        self.wanted: set[str] = set()
        # By rank: the chunks of its last shard.
        self._digests: dict[int, set[str]] = {}

    @property
    def ids(self) -> set[str]:
        """The checkpoints of which it has a shard."""
        return {id for id, _ in self.summaries}

    def add(self, seal: SealRecord, offsets: Sequence[int], piece_list: bytes) -> None:
        """`offsets` are where the shard's chunks start, and where the last one ends."""
        shard = seal.shard
        own_tensors = range(sum(shard.pieces), shard.tree[0])
        large = (
            (chunk.digest, offset)
            for chunk, offset in zip(seal.chunks, offsets, strict=False)
            if chunk.size >= _SAMPLED_CHUNK_BYTES and offset in own_tensors
        )
        summary = summarize(shard, offsets[-1], piece_list)
        self.piece_lists[summary.pieces] = piece_list
        sample = dict(heapq.nsmallest(_SAMPLED_CHUNKS, large))
        last, self._digests[shard.rank] = self._digests.get(shard.rank), {chunk.digest for chunk in seal.chunks}
        repeated = None if last is None else sum(chunk.size for chunk in seal.chunks if chunk.digest in last)
        self.summaries[shard.checkpoint, shard.rank] = dataclasses.replace(
            summary, sample=sample, replica=seal.replica, repeated=repeated
        )

    def note_upload(self, id: str, rank: int, upload: Upload) -> None:
        if summary := self.summaries.get((id, rank)):
            self.summaries[id, rank] = dataclasses.replace(summary, upload=upload)

    def discard(self, id: str, rank: int) -> None:
        if (summary := self.summaries.pop((id, rank), None)) and not summary.replica:
            self.lost.add((id, rank))

    def forget(self, is_settled: Callable[[str], bool]) -> None:
        self.summaries = {key: summary for key, summary in self.summaries.items() if not is_settled(key[0])}
        self.piece_lists = {summary.pieces: self.piece_lists[summary.pieces] for summary in self.summaries.values()}
        self.lost = {key for key in self.lost if not is_settled(key[0])}
        self.failures = {id: problem for id, problem in self.failures.items() if not is_settled(id)}
        self.wanted = {id for id in self.wanted if not is_settled(id)}
