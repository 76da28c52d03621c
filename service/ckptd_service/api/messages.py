"""Checks gRPC requests and turns them into the node's values, and back."""

import json
import math
import time
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from ckptd_common import limits, names
from ckptd_proto import places
from ckptd_proto.v1 import sidecar_pb2 as pb

from ..core.attempt.ranks import RankCall
from ..core.models import Checkpoint, Run
from ..core.records import AttemptRecord, Best, Chunk, Contact, KeepNamed, KeepNewest, Member, Retention, Shard
from ..node.node import Node
from ..node.restore.sources import Company, Index
from ..node.save.through.shard import Batch
from ..node.save.through.window import Contents
from ..node.save.writer import Writer
from . import health_messages

_MAX_BYTES = 1 << 50


def best(message: pb.Best) -> Best:
    names.check_metric_names({message.metric: 0})
    if not 0 < message.count <= _MAX_BYTES or message.pending > _MAX_BYTES:
        raise ValueError("the rule for the best checkpoints needs a count of 1 or more.")
    mode = "max" if message.maximize else "min"
    return Best.model_validate(
        {"metric": message.metric, "mode": mode, "count": message.count, "pending": message.pending}
    )


def _name_or_none(name: str) -> str:
    return name and names.tag_name(name)


def _keep_newest(message: pb.KeepNewest) -> KeepNewest:
    if not 0 < message.count <= _MAX_BYTES:
        raise ValueError("a framework's limit needs a count of 1 or more.")
    prefix, counting = names.tag_name(message.prefix), _name_or_none(message.counting)
    return KeepNewest(count=message.count, prefix=prefix, counting=counting)


def released(request: pb.ReleaseRequest) -> dict[str, str]:
    return {names.alias_name(alias): str(names.CheckpointId.parse(id)) for alias, id in request.aliases.items()}


def _attempt(message: pb.Writer) -> AttemptRecord:
    rules, pace = message.retention, message.persist_every if message.HasField("persist_every") else None
    if pace is not None and not 0 <= pace < math.inf:
        raise ValueError(f"persist_every must be a number of seconds, not {pace}.")
    if max(rules.keep_last, rules.keep_every) > _MAX_BYTES:
        raise ValueError("keep_last or keep_every is out of range.")
    return AttemptRecord(
        id=message.attempt,
        parent=message.parent or None,
        world_size=message.world_size,
        deliberate=message.deliberate,
        retention=Retention(
            keep_last=rules.keep_last or None,
            keep_every=rules.keep_every or None,
            keep_best=best(rules.keep_best) if rules.HasField("keep_best") else None,
            keep_newest=_keep_newest(rules.keep_newest) if rules.HasField("keep_newest") else None,
            keep_named=KeepNamed(marker=_name_or_none(rules.keep_named.marker))
            if rules.HasField("keep_named")
            else None,
        ),
        compress=message.compress,
        persist_every=pace,
        replicas=message.replicas,
        start_over=message.start_over,
    )


def contact(message: pb.Contact) -> Contact:
    address = message.address and places.join_host_port(*places.host_port(message.address))
    return Contact(node=message.node, host=message.host, address=address, key=message.key)


def members(writer: Writer, request: pb.JoinRequest) -> list[Member]:
    ranks = [rank for member in request.members for rank in member.ranks]
    if writer.rank != 0 or len(set(ranks)) < len(ranks) or max(ranks, default=0) >= writer.attempt.record.world_size:
        raise ValueError("only rank 0 says who takes part, and it names each rank at most once.")
    return list(map(_member, request.members))


def _member(message: pb.Member) -> Member:
    return Member(contact=contact(message.contact), ranks=tuple(sorted(message.ranks)))


def company(request: pb.Reading, is_opening: bool) -> Company | None:
    if not request.HasField("guide"):
        return None
    return Company(contact(request.guide), map(_member, request.members), is_opening)


def writer(node: Node, message: pb.Writer) -> Writer:
    run = names.run_name(message.run)
    if not names.is_attempt_id(message.attempt):
        raise ValueError(f"{message.attempt[:40]!r} is not an attempt id. Get one from Begin.")
    if message.parent and names.CheckpointId.parse(message.parent).attempt >= message.attempt:
        raise ValueError(f"the parent {message.parent} is not older than attempt {message.attempt}.")
    if not message.rank < message.world_size <= limits.MAX_RANKS:
        raise ValueError(
            f"rank {message.rank} does not fit a world size of {message.world_size}, whose limit is {limits.MAX_RANKS}."
        )
    if not 0 < len(message.client) <= 64:
        raise ValueError("the writer needs a client id of 1 to 64 characters.")
    attempt = node.attempt(run, _attempt(message))
    call = RankCall(message.client, time.time(), message.timeout, message.process[:200], message.local_ranks)
    attempt.admit(message.rank, call)
    return Writer(attempt, message.rank, message.client)


def own_checkpoint(writer: Writer, id: str) -> str:
    if names.CheckpointId.parse(id).attempt != writer.attempt.record.id:
        raise ValueError(f"checkpoint {id} does not belong to attempt {writer.attempt.record.id}.")
    return id


def checkpoint_of(request: Any) -> tuple[str, str]:
    return names.run_name(request.run), str(names.CheckpointId.parse(request.checkpoint))


def size(value: int) -> int:
    if not 0 < value <= _MAX_BYTES:
        raise ValueError(f"{value} is not a shard's size.")
    return value


def _range(message: pb.Range) -> tuple[int, int]:
    if message.offset > _MAX_BYTES or message.size > limits.MAX_TREE_BYTES:
        raise ValueError(f"a range lies outside the shard, or has more than {limits.MAX_TREE_BYTES} bytes.")
    return message.offset, message.size


def shard(writer: Writer, request: pb.SealRequest) -> Shard:
    metrics = dict(sorted(request.metrics.items()))
    names.check_metric_names(metrics)
    return Shard(
        attempt=writer.attempt.record,
        checkpoint=own_checkpoint(writer, request.checkpoint),
        rank=writer.rank,
        tree=_range(request.tree),
        pieces=_range(request.pieces),
        tags=names.tag_names(request.tags),
        metrics=metrics,
        saved_at=time.time(),
        persist=request.persist,
        aliases=names.tag_names(request.aliases, names.alias_name),
        metadata=health_messages.metadata(request.metadata),
    )


def chunks(request: pb.SealRequest | pb.Contents) -> list[Chunk]:
    if any(not 0 < chunk.size <= limits.MAX_CHUNK or len(chunk.digest) not in (0, 16) for chunk in request.chunks):
        raise ValueError(f"a chunk has 1 to {limits.MAX_CHUNK} bytes, and a digest of 16 bytes or none.")
    return [Chunk(chunk.size, chunk.digest.hex(), chunk.float_size) for chunk in request.chunks]


def batch(request: pb.AdvanceRequest) -> Batch:
    given, contents = request.contents, None
    if request.HasField("contents"):
        floats = health_messages.floats(given.checks.floats) if given.HasField("checks") else None
        contents = Contents(chunks(given), _range(given.tree), _range(given.pieces), floats)
    return Batch(contents, request.filled, [digest.hex() for digest in request.digests])


def _other_fields(kind: type[Message], value: object, *converted: str) -> dict[str, Any]:
    """The message's fields that are simply `value`'s attributes of the same names."""
    return {field.name: getattr(value, field.name) for field in kind.DESCRIPTOR.fields if field.name not in converted}


def checkpoint(value: Checkpoint) -> pb.Checkpoint:
    return pb.Checkpoint(
        metadata=json.dumps(value.metadata) if value.metadata else "",
        error=pb.Error(kind=value.problem.error, message=value.problem.message) if value.problem else None,
        **_other_fields(pb.Checkpoint, value, "metadata", "error"),
    )


def run(value: Run, best: Checkpoint | None) -> pb.Run:
    return pb.Run(
        name=value.name,
        state=value.state,
        checkpoint_count=value.checkpoint_count,
        latest=checkpoint(value.latest) if value.latest else None,
        best=checkpoint(best) if best else None,
        metric=value.score.metric if value.score else "",
        latest_score=value.score.latest if value.score else 0,
        problem=value.problem.message if value.problem else "",
    )


def progress(writer: Writer, changed: Iterable[Checkpoint] = ()) -> pb.Progress:
    attempt = writer.attempt
    trouble, news, duplicate = attempt.trouble, attempt.announcement, attempt.announcement.duplicate
    return pb.Progress(
        checkpoints=map(checkpoint, changed),
        store_error=trouble.message if trouble else "",
        store_refusals=trouble.refusals if trouble else 0,
        notice=attempt.silent_nodes,
        replicating=bool(news.replicate_to),
        replica_error=attempt.shards.replica_errors.get(writer.rank, ""),
        # A checkpoint whose shard is lost may turn out to be durable, and then call for a pass.
        pruning=not attempt.is_leaderless and (news.pruning or bool(attempt.shards.lost)),
        prune_error=news.prune_error,
        differing=news.differing,
        duplicate=pb.Duplicate(checkpoint=duplicate[0], offset=duplicate[1]) if duplicate else None,
    )


def index(value: Index) -> pb.ShardIndex:
    tree, located = value.tree, value.chunks
    files = {file: number for number, file in enumerate(dict.fromkeys(c.file for c in located if c.file), 1)}
    return pb.ShardIndex(
        tree=pb.Range(offset=tree[0], size=tree[1]),
        files=files,
        source=value.source,
        is_spilled=value.is_spilled,
        chunks=[
            pb.Chunk(
                size=c.size, digest=bytes.fromhex(c.digest), file=files[c.file] if c.file else 0, file_offset=c.offset
            )
            for c in located
        ],
    )
