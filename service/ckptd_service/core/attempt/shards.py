"""What this node has of an attempt's unsettled checkpoints, which is what it reports to the leader."""

import dataclasses
import heapq
from collections.abc import Callable
from typing import NamedTuple

from ckptd_common.chunks import offsets

from ..messages import Summary, Upload
from ..models import Problem
from ..records import Contact, SealRecord

_SAMPLED_CHUNKS = 32
_SAMPLED_CHUNK_BYTES = 1 << 20


class Replica(NamedTuple):
    """A shard's copy on another node."""

    checkpoint: str
    rank: int
    target: Contact
    # The leader's count of nodes that have come back. One that has been away since may have lost its copy.
    epoch: int


class Stored(NamedTuple):
    """A shard that has been written through."""

    seal: SealRecord
    piece_list: bytes
    upload: Upload


class HeldShards:
    """A shard is known by its checkpoint's id and its rank. `Report` says what each field means."""

    def __init__(self) -> None:
        self.summaries: dict[tuple[str, int], Summary] = {}
        self.piece_lists: dict[str, bytes] = {}
        self.lost: set[tuple[str, int]] = set()
        self.through: set[tuple[str, int]] = set()
        self.failures: dict[str, Problem] = {}
        self.wanted: set[str] = set()
        # The checkpoints that the store has tombstones for, and the replicas that it has sent.
        self.deleted: set[str] = set()
        self.replicated: set[Replica] = set()
        # By rank: why the last try to send a replica failed, or nothing.
        self.replica_errors: dict[int, str] = {}
        # By rank: the chunks of its last shard.
        self._digests: dict[int, set[str]] = {}

    @property
    def ids(self) -> set[str]:
        """The checkpoints of which it has a shard."""
        return {id for id, _ in self.summaries}

    def add(self, seal: SealRecord, piece_list: bytes) -> Summary:
        shard, starts = seal.shard, offsets(chunk.size for chunk in seal.chunks)
        own_tensors = range(sum(shard.pieces), shard.tree[0])
        large = (
            (chunk.digest, offset)
            for chunk, offset in zip(seal.chunks, starts, strict=False)
            if chunk.size >= _SAMPLED_CHUNK_BYTES and offset in own_tensors
        )
        summary = Summary.of(shard, starts[-1], piece_list)
        self.piece_lists[summary.pieces] = piece_list
        sample = dict(heapq.nsmallest(_SAMPLED_CHUNKS, large))
        last, self._digests[shard.rank] = self._digests.get(shard.rank), {chunk.digest for chunk in seal.chunks}
        repeated = None if last is None else sum(chunk.size for chunk in seal.chunks if chunk.digest in last)
        self.summaries[shard.checkpoint, shard.rank] = dataclasses.replace(
            summary, sample=sample, replica=seal.replica, repeated=repeated
        )
        return summary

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
        self.deleted &= self.ids
        self.replicated = {sent for sent in self.replicated if (sent.checkpoint, sent.rank) in self.summaries}
