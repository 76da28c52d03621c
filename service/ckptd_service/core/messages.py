"""What an attempt's nodes and its leader tell each other. Each message is a whole snapshot."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .models import Checkpoint, Problem, RankStatus
from .records import (
    AttemptRecord,
    Checked,
    CheckpointId,
    CommitRecord,
    Contact,
    Count,
    Digest,
    Metric,
    PackName,
    Shard,
    TagName,
    Time,
    digest,
)

# What `Report.reached` says of a rank that has left. It sorts above every id.
LEFT = "~"


@dataclass(frozen=True)
class Upload:
    index: Digest
    stored_bytes: Count
    older_packs: frozenset[PackName] = frozenset()


@dataclass(frozen=True)
class Summary:
    """A sealed shard."""

    checkpoint: CheckpointId
    rank: Count
    nbytes: Count
    # The digest of its list of pieces; a key of `Report.piece_lists`.
    pieces: str
    tags: tuple[TagName, ...]
    metrics: Mapping[str, Metric]
    saved_at: Time
    persist: bool = False
    aliases: tuple[str, ...] = ()
    replica: bool = False
    # A few digests of large chunks of the rank's own tensors, with their offsets.
    sample: Mapping[str, int] = field(default_factory=dict)
    upload: Upload | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    checked: Checked | None = None
    # How many of its bytes are in chunks that the rank's last shard had too, if that is known.
    repeated: int | None = None

    @classmethod
    def of(cls, shard: Shard, nbytes: int, piece_list: bytes) -> "Summary":
        return cls(
            checkpoint=shard.checkpoint,
            rank=shard.rank,
            nbytes=nbytes,
            pieces=digest(piece_list),
            tags=shard.tags,
            metrics=shard.metrics,
            saved_at=shard.saved_at,
            persist=shard.persist,
            aliases=shard.aliases,
            metadata=shard.metadata,
            checked=shard.checked,
        )


@dataclass(frozen=True)
class Trouble:
    """A run of failed calls to the store."""

    message: str
    since: float
    # How many of the latest, in a row, the store refused.
    refusals: int


@dataclass(frozen=True)
class Report:
    """All that one node holds of the checkpoints that it has not heard are settled."""

    node: str
    shards: tuple[Summary, ...] = ()
    piece_lists: Mapping[str, bytes] = field(default_factory=dict)
    failures: Mapping[str, Problem] = field(default_factory=dict)
    # Shards that an earlier sidecar sealed and this one lacks, by id and rank.
    lost: frozenset[tuple[str, int]] = frozenset()
    # Shards that are being written through. Each is among `shards` once the store has all of it.
    through: frozenset[tuple[str, int]] = frozenset()
    # Checkpoints that someone waits to see durable.
    wanted: frozenset[str] = frozenset()
    # The last id that each rank has sealed or given up. Ranks go through their saves in order.
    reached: Mapping[int, str] = field(default_factory=dict)
    ranks: tuple[RankStatus, ...] = ()
    draining: bool = False
    # Its trainers are gone or out of room, so `persist_every` no longer holds a flush back.
    hurry: bool = False
    trouble: Trouble | None = None

    @property
    def mentions(self) -> set[str]:
        return {
            *(shard.checkpoint for shard in self.shards),
            *self.failures,
            *(id for id, _ in self.lost | self.through),
            *self.wanted,
        }


@dataclass(frozen=True)
class Flush:
    checkpoint: str
    # Whose shards the addressee uploads.
    ranks: tuple[int, ...]
    base: str | None = None
    # By rank. A node builds on its own upload of the base only if that is the one that was committed.
    base_indexes: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Announcement:
    """For one node: the unsettled checkpoints, the verdicts that it lacks, and what to do now."""

    checkpoints: Mapping[str, Checkpoint] = field(default_factory=dict)
    flush: Flush | None = None
    # A checkpoint, and an offset in rank 0's shard of a chunk that all ranks saved as their own.
    duplicate: tuple[str, int] | None = None
    # The nodes that keep copies of its shards.
    replicate_to: tuple[Contact, ...] = ()
    # Other nodes of the job, for a restore that has to do without the leader. They are sent only when they change.
    acquaintances: tuple[Contact, ...] = ()
    # Counts the returns of nodes, which may have lost their copies.
    epoch: int = 0
    # How many ranks' shards it holds, copies included; 0 until that is known.
    seats: int = 0
    fenced_by: str | None = None
    trouble: Trouble | None = None
    # Names the nodes that do not answer.
    notice: str = ""
    pruning: bool = False
    prune_error: str = ""
    # The places of samples that have differed between ranks.
    differing: tuple[str, ...] = ()


class Layout(NamedTuple):
    digest: str
    data: bytes

    @classmethod
    def of(cls, data: bytes) -> "Layout | None":
        return cls(digest(data), data) if data else None


@dataclass(frozen=True)
class Commit:
    """What the leader writes to make a checkpoint durable."""

    record: CommitRecord
    layout: Layout | None
    tags: tuple[str, ...]
    # For each node that has uploaded shards, the rank of one.
    uploaders: Mapping[str, int] = field(default_factory=dict)

    @property
    def checkpoint(self) -> str:
        return self.record.id


@dataclass(frozen=True)
class Holding:
    """A node's unsettled shards of one attempt."""

    attempt: AttemptRecord
    shards: tuple[Summary, ...]
    piece_lists: Mapping[str, bytes]


@dataclass(frozen=True)
class Inventory:
    """What a node has of a run in its buffer, for a restore."""

    holdings: tuple[Holding, ...]
    # Shards of durable checkpoints, by id and rank.
    cached: tuple[tuple[str, int], ...]
    # Nodes that it has worked with, which may have more.
    contacts: tuple[Contact, ...]
    # The highest attempt that has begun to save here, which the store and the other nodes may never have heard of.
    newest_attempt: str = ""
    # The checkpoints of which its cache has chunks.
    fetched: tuple[str, ...] = ()
