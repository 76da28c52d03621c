"""Where the shards of one unsettled checkpoint are. Adding or removing one takes constant time."""

import itertools
from collections.abc import Collection, Mapping
from datetime import datetime, timezone

from ckptd_common.names import is_path, step_of

from . import health
from .messages import Commit, Layout, Summary
from .models import Checkpoint, Problem, Status
from .records import AttemptRecord, Checked, CommitRecord

# Stands for a node in the place of an uploaded shard, which outlives the node that sent it.
STORE = ""
# More than a message or a page would show, and few enough to send to every node.
_MISSING_LISTED = 1024


class Tally:
    def __init__(self, id: str, attempt: AttemptRecord, replicas: int = 0) -> None:
        self.id = id
        self.attempt = attempt
        # By rank, then by node.
        self.copies: dict[int, dict[str, Summary]] = {}
        # By rank, the node that has uploaded it.
        self.uploaded: dict[int, str] = {}
        # The ranks that are writing their shards through.
        self.coming: set[int] = set()
        self.piece_lists: dict[str, bytes] = {}
        # Whether `persist_every` may not pass it over.
        every = attempt.retention.keep_every
        self.must_flush = every is not None and step_of(id) % every == 0
        self._replicas = replicas
        self._safe: set[int] = set()
        self._verdict: health.Verdict | None = None
        # By rank, one of its copies.
        self._shards: dict[int, Summary] = {}
        # By rank. Equal ones are one object, so that the verdict need not compare thousands.
        self._checked: dict[int, Checked] = {}
        self._distinct: dict[Checked, Checked] = {}

    def add(self, node: str, shard: Summary, piece_lists: Mapping[str, bytes]) -> None:
        copies = self.copies.setdefault(shard.rank, {})
        copies[node] = self._shards[shard.rank] = shard
        if shard.checked and shard.rank not in self._checked:
            self._checked[shard.rank] = self._distinct.setdefault(shard.checked, shard.checked)
        if shard.upload:
            copies.setdefault(STORE, shard)
            # A restore finds shards in the store, and not who put them there.
            self.uploaded.setdefault(shard.rank, f"the node of rank {shard.rank}" if node == STORE else node)
        self.piece_lists[shard.pieces] = piece_lists[shard.pieces]
        self.must_flush |= shard.persist or bool(shard.tags)
        self._count(shard.rank)

    def remove(self, node: str, rank: int) -> None:
        if self.copies.get(rank, {}).pop(node, None):
            self._count(rank)
            if not self.copies[rank]:
                del self.copies[rank], self._shards[rank]

    def _count(self, rank: int) -> None:
        safe = rank in self.uploaded or len(self.copies[rank]) > self._replicas
        (self._safe.add if safe else self._safe.discard)(rank)

    def set_replicas(self, replicas: int) -> None:
        self._replicas = replicas
        for rank in self.copies:
            self._count(rank)

    @property
    def whole(self) -> bool:
        return len(self.copies) == self.attempt.world_size

    @property
    def is_uploaded(self) -> bool:
        return len(self.uploaded) == self.attempt.world_size

    @property
    def safe(self) -> bool:
        """Whether every shard has all the copies that were asked for."""
        return len(self._safe) == self.attempt.world_size

    @property
    def replicated(self) -> bool:
        return self._replicas > 0 and self.safe

    @property
    def repeated(self) -> int:
        """How many bytes a flush may be spared by building on the last."""
        return sum(shard.nbytes if shard.repeated is None else shard.repeated for shard in self.shards())

    def uploader(self, rank: int) -> str:
        """The store if it has the shard, else the rank's own node, else one with a copy."""
        return min(self.copies[rank], key=lambda node: (node != STORE, self.copies[rank][node].replica, node))

    def shards(self) -> list[Summary]:
        return [self._shards[rank] for rank in sorted(self._shards)]

    @property
    def aliases(self) -> tuple[str, ...]:
        return self._shards[0].aliases if 0 in self._shards else ()

    @property
    def verdict(self) -> health.Verdict:
        """It is "unchecked" until all shards have been there."""
        if self._verdict is None and self.whole:
            self._verdict = health.of_checkpoint([self._checked.get(rank) for rank in range(self.attempt.world_size)])
        return self._verdict or health.Verdict()

    def describe(self, status: Status, problem: Problem | None = None) -> Checkpoint:
        shards = self.shards()
        saved_at = min((shard.saved_at for shard in shards), default=None)
        missing = [
            rank for rank in range(self.attempt.world_size) if rank not in self.copies and rank not in self.coming
        ]
        return Checkpoint(
            id=self.id,
            step=step_of(self.id),
            status=status,
            tags=_tags(shards),
            aliases=tuple(itertools.filterfalse(is_path, self.aliases)),
            paths=tuple(filter(is_path, self.aliases)),
            metrics=dict(shards[0].metrics) if 0 in self.copies else {},
            world_size=self.attempt.world_size,
            nbytes=sum(shard.nbytes for shard in shards),
            missing_ranks=tuple(missing[:_MISSING_LISTED]),
            replicated=status == "buffered" and self.replicated,
            saved_at=None if saved_at is None else datetime.fromtimestamp(saved_at, timezone.utc),
            problem=problem,
            metadata=dict(shards[0].metadata) if 0 in self.copies else {},
            **self.verdict.shown,
        )

    def commit(self, layout: Layout | None) -> Commit:
        """Once every shard is uploaded. Its writer adds the layout, and puts `older_packs` in order."""
        shards = [self.copies[rank][STORE] for rank in range(self.attempt.world_size)]
        uploads = [shard.upload for shard in shards if shard.upload]
        # Each part was checked as it came, and to check thousands again would hold the event loop up.
        record = CommitRecord.model_construct(
            id=self.id,
            attempt=self.attempt,
            indexes=tuple(upload.index for upload in uploads),
            layout=None,
            aliases=shards[0].aliases,
            older_packs=tuple(pack for upload in uploads for pack in upload.older_packs),
            metrics=dict(shards[0].metrics),
            nbytes=sum(shard.nbytes for shard in shards),
            stored_bytes=sum(upload.stored_bytes for upload in uploads),
            saved_at=min(shard.saved_at for shard in shards),
            metadata=dict(shards[0].metadata),
            **self.verdict.shown,
        )
        return Commit(record, layout, _tags(shards), {node: rank for rank, node in self.uploaded.items()})


def _tags(shards: Collection[Summary]) -> tuple[str, ...]:
    return tuple(sorted({tag for shard in shards for tag in shard.tags}))
