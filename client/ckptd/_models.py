"""Plain values of the public interface."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, cast

from ckptd_common.names import Origin
from ckptd_proto.v1 import sidecar_pb2 as pb

Status = Literal["incomplete", "buffered", "durable", "failed"]
Source = Literal["memory", "peer", "store"]
Health = Literal["ok", "suspect", "unchecked"]
T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """What was known of a checkpoint at the moment of asking."""

    id: str
    step: int
    status: Status
    tags: tuple[str, ...]
    metrics: Mapping[str, float]
    world_size: int
    nbytes: int
    """The size of its shards."""
    stored_bytes: int
    """What it added to the store; 0 until it is durable."""
    source: Source | None = None
    """After a restore, the farthest place that this rank read from."""
    replicated: bool = False
    """It is buffered, and every shard has its copies on other nodes."""
    aliases: tuple[str, ...] = ()
    abandoned: bool = False
    """It is off the run's current line."""
    health: Health = "unchecked"
    """It is "unchecked" until it is buffered, and for good if it was stored before ckptd had these checks."""
    findings: tuple[str, ...] = ()
    """Why it is suspect."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What rank 0 gave to `save`. What ckptd records by itself is under the key "ckptd"."""
    notes: tuple[str, ...] = ()
    """What the checks saw that does not make it suspect."""
    paths: tuple[str, ...] = ()
    """Where a framework saved it. Each is a ref. One that begins with "./" is from the job's own folder."""

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def origin(self) -> Origin | None:
        """The checkpoint of another run that its run has started from."""
        return Origin.of(self.metadata)


@dataclass(frozen=True)
class Run:
    """One of a store's runs."""

    name: str
    state: str
    """That of its last job, such as "training", "closed" or "crashed"."""
    checkpoint_count: int
    latest: Checkpoint | None
    best: Checkpoint | None
    metric: str | None
    """What the two scores are of."""
    best_score: float | None
    latest_score: float | None
    """That of the newest checkpoint that has one."""
    origin: Origin | None
    problem: str | None
    """Why it can't be read."""


def from_message(message: pb.Checkpoint) -> Checkpoint:
    return Checkpoint(
        id=message.id,
        step=message.step,
        status=cast(Status, message.status),
        tags=tuple(message.tags),
        metrics=dict(sorted(message.metrics.items())),
        world_size=message.world_size,
        nbytes=message.nbytes,
        stored_bytes=message.stored_bytes,
        replicated=message.replicated,
        aliases=tuple(message.aliases),
        abandoned=message.abandoned,
        health=cast(Health, message.health or "unchecked"),
        findings=tuple(message.findings),
        notes=tuple(message.notes),
        paths=tuple(message.paths),
        metadata=json.loads(message.metadata or "{}"),
    )


@dataclass
class Replicated(Generic[T]):
    """Marks a part of the state as equal on all ranks.

    Its tensors are split among the ranks and stored once, and it restores on any number of ranks.
    `restore` fills `value` in place, or assigns it.
    """

    value: T
