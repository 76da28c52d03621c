"""Checks gRPC requests and turns them into the node's values, and back."""

import json
import math
import time

from ckptd_proto import limits, names, places
from ckptd_proto.v1 import sidecar_pb2 as pb

from ..core.models import Checkpoint
from ..core.records import AttemptRecord, Best, Chunk, Contact, KeepNamed, KeepNewest, Member, Retention, Shard
from ..node.node import Node
from ..node.restore.reader import Index
from ..node.save.watch import News
from ..node.save.writer import Writer
from . import health_messages

_MAX_BYTES = 1 << 50
SOURCES = {"memory": pb.SOURCE_MEMORY, "peer": pb.SOURCE_PEER, "store": pb.SOURCE_STORE}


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
    return [Member(contact=contact(member.contact), ranks=tuple(sorted(member.ranks))) for member in request.members]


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
    attempt.ranks.admit(message.rank, message.client)
    rank = attempt.ranks.known[message.rank]
    rank.timeout, rank.process = message.timeout, message.process[:200]
    attempt.ranks.expected = message.local_ranks or message.world_size
    return Writer(attempt, message.rank, message.client)


def own_checkpoint(writer: Writer, id: str) -> str:
    if names.CheckpointId.parse(id).attempt != writer.attempt.record.id:
        raise ValueError(f"checkpoint {id} does not belong to attempt {writer.attempt.record.id}.")
    return id


def checkpoint_of(request: pb.OpenRequest | pb.IndexRequest | pb.ReadRequest | pb.DeleteRequest) -> tuple[str, str]:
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


def chunks(request: pb.SealRequest) -> list[Chunk]:
    if any(not 0 < chunk.size <= limits.MAX_CHUNK or len(chunk.digest) not in (0, 16) for chunk in request.chunks):
        raise ValueError(f"a chunk has 1 to {limits.MAX_CHUNK} bytes, and a digest of 16 bytes or none.")
    return [Chunk(chunk.size, chunk.digest.hex(), chunk.float_size) for chunk in request.chunks]


def error_kind(kind: str) -> "pb.ErrorKind.ValueType":
    return pb.ErrorKind.Value(f"ERROR_KIND_{kind.upper()}")


def error_name(kind: "pb.ErrorKind.ValueType") -> str:
    known = kind in pb.ErrorKind.values()
    return pb.ErrorKind.Name(kind).removeprefix("ERROR_KIND_").lower() if known else "unspecified"


def checkpoint(value: Checkpoint) -> pb.Checkpoint:
    problem = value.problem
    return pb.Checkpoint(
        id=value.id,
        step=value.step,
        status=value.status,
        tags=value.tags,
        metrics=value.metrics,
        world_size=value.world_size,
        nbytes=value.nbytes,
        stored_bytes=value.stored_bytes,
        missing_ranks=value.missing_ranks,
        replicated=value.replicated,
        aliases=value.aliases,
        paths=value.paths,
        abandoned=value.abandoned,
        health=value.health,
        findings=value.findings,
        notes=value.notes,
        metadata=json.dumps(value.metadata) if value.metadata else "",
        error=pb.Error(kind=error_kind(problem.error), message=problem.message) if problem else None,
    )


def progress(value: News) -> pb.Progress:
    duplicate = value.duplicate
    return pb.Progress(
        checkpoints=map(checkpoint, value.checkpoints),
        store_error=value.store_error,
        store_refusals=value.store_refusals,
        notice=value.notice,
        replicating=value.replicating,
        pruning=value.pruning,
        prune_error=value.prune_error,
        differing=value.differing,
        duplicate=pb.Duplicate(checkpoint=duplicate[0], offset=duplicate[1]) if duplicate else None,
    )


def index(value: Index) -> pb.IndexReply:
    tree, located = value.tree, value.chunks
    files = {file: number for number, file in enumerate(dict.fromkeys(c.file for c in located if c.file), 1)}
    return pb.IndexReply(
        tree=pb.Range(offset=tree[0], size=tree[1]),
        files=[pb.File(path=path, source=SOURCES[source]) for path, source in files],
        chunks=[
            pb.Chunk(
                size=c.size, digest=bytes.fromhex(c.digest), file=files[c.file] if c.file else 0, file_offset=c.offset
            )
            for c in located
        ],
    )
