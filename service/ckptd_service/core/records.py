"""The stored records, and the checksummed envelope around each. docs/format.md specifies them."""

import json
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import pydantic
import xxhash
from pydantic import Field, StringConstraints
from zlib_ng import zlib_ng

from ckptd_common import limits, names, text

from ..errors import Corrupt, NewerFormat, NotFound

# The highest that this release reads. Only what compaction writes has it.
FORMAT = 2
RAW = "raw"

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
AttemptId = Annotated[str, StringConstraints(pattern=f"^{names.ATTEMPT_PATTERN}$")]
CheckpointId = Annotated[str, StringConstraints(pattern=f"^{names.CHECKPOINT_PATTERN}$")]
# "OWNER/DIGEST": the checkpoint that uploaded a pack or a layout, and the object's name.
PackName = Annotated[str, StringConstraints(pattern=f"^{names.CHECKPOINT_PATTERN}/[0-9a-f]{{32}}$")]
# These become parts of keys, whoever wrote the record.
RunName = Annotated[str, pydantic.AfterValidator(names.run_name)]
TagName = Annotated[str, pydantic.AfterValidator(names.stored_tag_name)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(gt=0, lt=2**63)]
ChunkSize = Annotated[int, Field(gt=0, le=limits.MAX_CHUNK)]
# An offset and a size within a shard.
JsonRange = tuple[Count, Annotated[int, Field(ge=0, le=limits.MAX_TREE_BYTES)]]
# Seconds since 1970, within what a date can show.
Time = Annotated[float, Field(ge=0, le=2.5e11)]

Health = Literal["ok", "suspect", "unchecked"]

# JSON has no NaN, and a diverged loss must still be saved.
Metric = Annotated[
    float, pydantic.PlainSerializer(lambda v: v if math.isfinite(v) else json.dumps(v), float | str, when_used="json")
]

_HEAD = b'{"xxh3":"%s","record":'
_ENVELOPE = re.compile(rb'\{"xxh3":"([0-9a-f]{32})","record":(.*)\}\n', re.DOTALL)


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class Cutter:
    """Takes the digest, and the CRC32 or 0, of each chunk of a stream of bytes. The chunks' sizes are given."""

    def __init__(self, sizes: Sequence[int], *, with_crc: bool) -> None:
        self.chunks: list[tuple[int, str, int]] = []
        self._sizes = sizes
        self._with_crc = with_crc
        self._hash, self._crc, self._taken = xxhash.xxh3_128(), 0, 0

    def feed(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view and len(self.chunks) < len(self._sizes):
            size = self._sizes[len(self.chunks)]
            part, view = view[: size - self._taken], view[size - self._taken :]
            self._hash.update(part)
            self._crc = zlib_ng.crc32(part, self._crc) if self._with_crc else 0
            self._taken += len(part)
            if self._taken == size:
                self.chunks.append((size, self._hash.hexdigest(), self._crc))
                self._hash, self._crc, self._taken = xxhash.xxh3_128(), 0, 0


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class Record(Model):
    format: int = 1


class Best(Model):
    metric: str
    mode: Literal["min", "max"] = "min"
    count: Positive = 1
    pending: Count = 8


class KeepNewest(Model):
    """A framework's limit: of the checkpoints that have an alias with this prefix, keep the newest."""

    count: Positive
    prefix: str
    # A tag whose checkpoint stays, and counts as one of them.
    counting: str = ""


class KeepNamed(Model):
    """A framework's limit: keep a checkpoint until each of its aliases is released, or has passed to a later one."""

    # Only checkpoints with this alias are also kept from the user's rules.
    marker: str = ""


class Retention(Model):
    """With no rule set, everything is kept."""

    keep_last: Positive | None = None
    keep_every: Positive | None = None
    keep_best: Best | None = None
    keep_newest: KeepNewest | None = None
    keep_named: KeepNamed | None = None

    @property
    def has_users_rules(self) -> bool:
        return bool(self.keep_last or self.keep_every or self.keep_best)

    @property
    def has_limit(self) -> bool:
        return bool(self.keep_newest or self.keep_named)

    @property
    def keeps_all(self) -> bool:
        return not (self.has_users_rules or self.has_limit)


class AttemptRecord(Record):
    kind: Literal["attempt"] = "attempt"
    id: AttemptId
    parent: CheckpointId | None
    world_size: Annotated[int, Field(gt=0, le=limits.MAX_RANKS)]
    # The user chose the parent, or chose to have none. Retention keeps what that leaves behind.
    deliberate: bool = False
    retention: Retention = Retention()
    compress: bool = False
    persist_every: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    replicas: Count = 0
    # The job's `start_over`. A job with the same one resumes from its checkpoints.
    start_over: Annotated[str, StringConstraints(max_length=200)] = ""
    # `StoredRun.place` where it was saved. Only there does a follower apply its `retention`.
    home: str = ""


class Chunk(NamedTuple):
    """A run of a shard's bytes, as it lies in a slot."""

    size: ChunkSize
    digest: Digest
    float_size: Count


class StoredChunk(NamedTuple):
    """A chunk and where a pack holds it. `size` and `digest` are those of the decoded bytes."""

    size: ChunkSize
    digest: Digest
    pack: Count
    offset: Count
    stored_size: ChunkSize
    codec: str


class Pack(NamedTuple):
    name: PackName
    size: Count


class Baseline(Model):
    """Which tensors have NaN or Inf, other than as parameters. `health.fingerprint` makes each number."""

    # Those that have it by design, and those that made the checkpoint suspect.
    tolerated: tuple[Count, ...] = ()
    flagged: tuple[Count, ...] = ()
    # For the client, which tells by them whether it saves the same tensors.
    outlines: tuple[str, ...] = ()
    # Replicas have differed between ranks.
    drifted: bool = False


class Checked(Model):
    """What the seal has found in a shard."""

    # The first few key paths that make it suspect, each with "NaN" or "Inf", and how many there are in all.
    found: tuple[tuple[str, str], ...] = ()
    count: Count = 0
    # As `found`, for those that leave it healthy.
    noted: tuple[tuple[str, str], ...] = ()
    # See `Checks.samples` in sidecar.proto.
    samples: tuple[str, ...] = ()
    # `None` if there are too many to list.
    baseline: Baseline | None = None


class Shard(Model):
    """All that is known of a shard apart from its chunks."""

    attempt: AttemptRecord
    checkpoint: CheckpointId
    rank: Count
    tree: JsonRange
    pieces: JsonRange
    tags: tuple[TagName, ...]
    metrics: dict[str, Metric]
    saved_at: Time
    persist: bool = False
    aliases: tuple[str, ...] = ()
    metadata: dict[str, Any] = {}
    checked: Checked | None = None

    @property
    def label_bytes(self) -> int:
        rest = self.model_dump_json(include={"metadata", "checked"})
        return names.label_bytes(self.metrics, self.tags, self.aliases) + len(rest.encode())

    def check(self, chunks: Sequence[Chunk] | Sequence[StoredChunk]) -> None:
        if self.rank >= self.attempt.world_size or names.attempt_of(self.checkpoint) != self.attempt.id:
            raise ValueError("the shard does not belong to its attempt")
        if max(sum(self.tree), sum(self.pieces)) > sum(chunk.size for chunk in chunks):
            raise ValueError("the tree or the list of pieces lies outside the shard")


class IndexRecord(Record):
    kind: Literal["index"] = "index"
    shard: Shard
    packs: tuple[Pack, ...]
    chunks: tuple[StoredChunk, ...]

    @pydantic.model_validator(mode="after")
    def _check(self) -> "IndexRecord":
        self.shard.check(self.chunks)
        for chunk in self.chunks:
            if chunk.pack >= len(self.packs) or chunk.offset + chunk.stored_size > self.packs[chunk.pack].size:
                raise ValueError("a chunk lies outside its pack")
            if chunk.codec == RAW and chunk.stored_size != chunk.size:
                raise ValueError("a raw chunk has two sizes")
        return self


class Piece(NamedTuple):
    """A box of a tensor, stored row-major at `offset` in `rank`'s shard."""

    rank: Count
    offset: Count
    start: tuple[Count, ...]
    size: tuple[Count, ...]


class SharedTensor(NamedTuple):
    dtype: str
    shape: tuple[Count, ...]
    pieces: tuple[Piece, ...]


class LayoutRecord(Record):
    kind: Literal["layout"] = "layout"
    tensors: dict[str, SharedTensor]


class CommitRecord(Record):
    kind: Literal["commit"] = "commit"
    id: CheckpointId
    # A second copy, so that a damaged attempt record does not break the lineage.
    attempt: AttemptRecord
    # By rank.
    indexes: tuple[Digest, ...]
    layout: PackName | None
    # The packs and layouts of earlier checkpoints that must stay for as long as this one does.
    older_packs: tuple[PackName, ...]
    # If set, no later commit uses an object of an earlier checkpoint unless this one does.
    in_order: bool = False
    aliases: tuple[str, ...] = ()
    metrics: dict[str, Metric]
    nbytes: Count
    stored_bytes: Count
    saved_at: Time
    metadata: dict[str, Any] = {}
    health: Health = "unchecked"
    findings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # Its ranks each saved a part of a tensor that differed between them. `None` if an earlier release wrote it.
    mixed: bool | None = None
    baseline: Baseline | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> "CommitRecord":
        if len(self.indexes) != self.attempt.world_size or names.attempt_of(self.id) != self.attempt.id:
            raise ValueError("the commit does not fit its attempt")
        return self

    def index_of(self, rank: int) -> str:
        if rank >= len(self.indexes):
            raise NotFound(f"checkpoint {self.id} has no rank {rank}: {len(self.indexes)} saved it.")
        return self.indexes[rank]


class Mark(Model):
    """A person's verdict on a checkpoint."""

    health: Literal["ok", "suspect"]
    reason: str = ""

    @classmethod
    def of(cls, health: str, reason: str) -> "Mark":
        """From what the person has typed."""
        verdict, why = names.verdict(health, reason)
        return cls(health=verdict, reason=why)


class MetricsRecord(Record):
    """What came after the save: metrics, a mark, or what has become of a framework's folder."""

    kind: Literal["metrics"] = "metrics"
    metrics: dict[str, Metric]
    mark: Mark | None = None
    # Paths that it has gained, and those that it has lost.
    paths: tuple[str, ...] = ()
    gone: tuple[str, ...] = ()
    # By name, the packs that make up each file that has landed in the folder. `None` is for one that was removed.
    files: dict[str, tuple[Digest, ...] | None] = {}

    @property
    def parts(self) -> set[str]:
        return {part for parts in self.files.values() for part in parts or ()}

    @property
    def subjects(self) -> set[tuple[str, str]]:
        """A later record overrides it in those that they share."""
        kinds = {"mark": [""] * bool(self.mark), "metric": self.metrics, "path": self.paths + self.gone}
        return {(kind, name) for kind, some in (kinds | {"file": self.files}).items() for name in some}


class CompactionRecord(Record):
    """Stands for many tombstones, and for the records of old attempts."""

    format: int = 2
    kind: Literal["compaction"] = "compaction"
    # Each is the first and the last id of a range within one attempt.
    deleted: tuple[tuple[CheckpointId, CheckpointId], ...]
    # An attempt below it is dropped, with all its checkpoints, unless it is among `attempts`.
    horizon: AttemptId
    attempts: dict[AttemptId, AttemptRecord]
    # For a dropped attempt that another continues: the position at which the line goes on.
    skips: dict[AttemptId, CheckpointId]
    # The positions at which the line entered each of `attempts`, newest first.
    line: tuple[CheckpointId, ...]

    @pydantic.model_validator(mode="after")
    def _check(self) -> "CompactionRecord":
        if any(first > last or names.attempt_of(first) != names.attempt_of(last) for first, last in self.deleted):
            raise ValueError("a range does not lie within one attempt")
        if any(to >= id for id, to in self.skips.items()) or any(id != kept.id for id, kept in self.attempts.items()):
            raise ValueError("its attempts do not fit together")
        return self


class ScoresRecord(Record):
    """A cache of one metric, by the id of a commit or the name of a metrics record. `None` if that lacks it."""

    kind: Literal["scores"] = "scores"
    metric: str
    values: dict[str, Metric | None]


class StampRecord(Record):
    """The body of an object whose key says everything."""

    kind: Literal["mark"] = "mark"
    written_at: float


class SealRecord(Record):
    """Lies beside a slot. It is all that a restarted sidecar knows of the shard."""

    kind: Literal["seal"] = "seal"
    store: str
    run: RunName
    client: str
    shard: Shard
    chunks: tuple[Chunk, ...]
    # A copy of a shard that another node's rank saved.
    replica: bool = False
    # Of each chunk, for a store that checks them. The first release wrote none.
    crcs: tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] = ()

    @pydantic.model_validator(mode="after")
    def _check(self) -> "SealRecord":
        self.shard.check(self.chunks)
        if self.crcs and len(self.crcs) != len(self.chunks):
            raise ValueError("the checksums do not fit the chunks")
        return self


class Contact(Model):
    """How one sidecar reaches another."""

    node: str
    host: str
    address: str
    # Empty if the sidecars share CKPTD_TOKEN.
    key: str = Field(default="", repr=False)


class Member(Model):
    contact: Contact
    ranks: tuple[Count, ...]


class TeamRecord(Record):
    """Lies in the buffer, for an attempt that spans nodes. It lets a restarted sidecar find the others."""

    kind: Literal["team"] = "team"
    run: RunName
    attempt: AttemptRecord
    own: Contact
    # A follower knows its leader and some of the members; the leader knows all.
    leader: Contact | None
    members: tuple[Member, ...]
    # The attempt whose restore appointed the leader. Of two leaders, the one with the higher term wins.
    term: AttemptId


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    body = record.model_dump_json().encode()
    data = _HEAD % digest(body).encode() + body + b"}\n"
    if len(data) > limits.MAX_RECORD_BYTES:
        raise ValueError(
            f"its {type(record).__name__} would have {text.size(len(data))}, and the limit is "
            f"{text.size(limits.MAX_RECORD_BYTES)}. Save fewer, larger tensors."
        )
    return data


def body_of(data: bytes) -> bytes:
    """The JSON within what `encode` has just made, or nothing for nothing."""
    return data[len(_HEAD % bytes(32)) : -len(b"}\n")]


def decode(kind: type[R], data: bytes, name: str) -> R:
    """Parse the object called `name`. Raises `Corrupt` or `NewerFormat`."""
    match = _ENVELOPE.fullmatch(data)
    if match is None or digest(match[2]) != match[1].decode():
        raise Corrupt(f"{name} is damaged: it does not match its checksum.")
    try:
        record = kind.model_validate_json(match[2])
    except pydantic.ValidationError as error:
        _check_format(_claimed_format(match[2]), name)
        first = error.errors()[0]
        raise Corrupt(f"{name} is not a valid record: {first['msg']} at {first['loc']}.") from None
    _check_format(record.format, name)
    return record


def _claimed_format(body: bytes) -> int:
    try:
        return int(json.loads(body)["format"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return FORMAT


def _check_format(version: int, name: str) -> None:
    if version > FORMAT:
        raise NewerFormat(f"{name} has format {version}, and this ckptd reads up to {FORMAT}. Upgrade ckptd.")
