"""Describes a sidecar without asking the store, so that it answers in an outage too."""

import functools
import importlib.metadata
import os
import time
from datetime import datetime, timezone
from typing import Literal

from ckptd_common import text
from ckptd_common.names import is_rollback

from ... import host
from ...buffer import sharing
from ...buffer.budget import Use
from ...buffer.pool import Pool
from ...core.models import (
    AtRisk,
    AttemptStatus,
    BufferStatus,
    Checkpoint,
    Job,
    Owed,
    ShardCounts,
    SidecarStatus,
    StoreStatus,
    TransferStatus,
)
from ...errors import NotFound, ServiceError
from ..attempt.runner import AttemptRunner
from ..node import Node
from ..peers.protocol import JOB, Question
from .outlook import Outlooks

# Read at the start, as the package may be upgraded under a running sidecar.
VERSION = importlib.metadata.version("ckptd")
_memory_limit = functools.cache(host.memory_limit)
_FENCED = {
    "rollback": "the run was rolled back, so this job may save no more.",
    "newer_job": "a newer job has taken the run over, so this one may save no more.",
    None: None,
}


def _unfinished(attempt: AttemptRunner) -> tuple[Checkpoint, ...]:
    return tuple(c for _, c in sorted(attempt.checkpoints.items()) if not (c.complete or c.superseded))


def _attempt(attempt: AttemptRunner, outlooks: Outlooks) -> AttemptStatus:
    fenced: Literal["rollback", "newer_job"] | None = None
    if attempt.fenced_by:
        fenced = "rollback" if is_rollback(attempt.fenced_by) else "newer_job"
    outlook, is_current = outlooks.of(attempt.run, attempt), outlooks.job_here(attempt.run) is attempt
    error = attempt.trouble.message if attempt.trouble else attempt.silent_nodes
    return AttemptStatus(
        run=attempt.run,
        id=attempt.record.id,
        world_size=attempt.record.world_size,
        role="leader" if attempt.leading else "follower",
        connected_ranks=tuple(sorted(attempt.ranks.connected)),
        deserted=is_current and outlook.state == "vanished",
        durable_step=outlook.durable.step if outlook.durable else None,
        unsaved_seconds=outlook.unsaved_seconds or 0.0,
        unfinished=_unfinished(attempt),
        error=error or attempt.announcement.prune_error or _FENCED[fenced],
        fenced=fenced,
        findings=newest.findings if (newest := attempt.checkpoints.newest_complete) else (),
        followed_steps=attempt.pruner.followed_steps if attempt.pruner else (),
        outlook=outlook if is_current else None,
    )


def _buffer(node: Node, buffer: Pool) -> BufferStatus:
    busy = (slot for slot in buffer.slots.values() if node.use(slot) is Use.BUSY)
    return BufferStatus(
        folder=str(buffer.folder),
        budget_bytes=buffer.size,
        used_bytes=buffer.used,
        busy_bytes=sum(slot.cost for slot in busy),
        cache_bytes=buffer.cache.size,
        slots=len(buffer.slots),
        waiting_saves=sum(attempt.ranks.starved for attempt in node.attempts.values()),
        in_memory=buffer.in_memory,
        volume_free_bytes=buffer.volume_free,
        memory_limit_bytes=_memory_limit(),
    )


def _crowding(node: Node) -> list[str]:
    # With a spill folder, the saves that find no room go there.
    pool = node.buffer.spill or node.buffer.memory
    demands = {run: demand for run, demand in node.demands(pool).items() if demand.total}
    if len(demands) < 2 or (needed := sharing.together(demands)) <= pool.size:
        return []
    name, flag = ("spill folder", "--spill-size") if pool.is_spill else ("buffer", "--buffer-size")
    return [
        f"one checkpoint each of the runs {text.listing(sorted(map(repr, demands)))} takes {text.size(needed)}, and "
        f"the {name} has {text.size(pool.size)}. Their saves take turns, and wait for each other's flushes. "
        f"Raise {flag} to {text.size(2.1 * needed)}."
    ]


def _transfers(node: Node) -> TransferStatus:
    engine, allowance = node.engine, node.engine.allowance
    return TransferStatus(
        workers=len(engine.workers.ready),
        max_workers=allowance.workers,
        upload_connections=min(engine.uploads.limit, allowance.connections),
        download_connections=min(engine.downloads.limit, allowance.connections),
        max_connections=allowance.connections,
        max_bandwidth=allowance.bandwidth,
        drain_timeout=node.settings.drain_timeout,
    )


def status(node: Node, store: StoreStatus, outlooks: Outlooks) -> SidecarStatus:
    owed = node.owed()
    oldest = min((c.saved_at.timestamp() for _, c in owed if c.saved_at), default=None)
    runs = outlooks.here()
    deserted = [outlooks.job_here(outlook.run) for outlook in runs if outlook.state == "vanished"]
    shown = [a for a in node.attempts.values() if a.is_live or a in deserted or _unfinished(a)]
    return SidecarStatus(
        version=VERSION,
        host=node.peers.host,
        pid=os.getpid(),
        time=datetime.now(timezone.utc),
        state="draining" if node.draining else "serving",
        embedded=node.settings.idle_exit is not None,
        store_only=node.settings.store_only,
        buffer=_buffer(node, node.buffer.memory),
        spill=_buffer(node, node.buffer.spill) if node.buffer.spill else None,
        shards=ShardCounts.model_validate(node.shards_by_tier),
        store=store,
        transfers=_transfers(node),
        queue=tuple(Owed(run=run, id=c.id, step=c.step, nbytes=c.nbytes, replicated=c.replicated) for run, c in owed),
        at_risk=AtRisk(
            checkpoints=len(owed),
            nbytes=sum(c.nbytes for _, c in owed),
            oldest_seconds=None if oldest is None else max(0.0, time.time() - oldest),
        ),
        attempts=tuple(_attempt(attempt, outlooks) for attempt in shown),
        runs=tuple(runs),
        warnings=(*node.warnings, *_crowding(node), *filter(None, [node.buffer.spill_error]), *node.tasks.warnings),
        addresses=node.addresses,
    )


def job_as_known_here(node: Node, attempt: AttemptRunner, error: str | None = None) -> Job:
    leader = attempt.team.leader if attempt.team else None
    return Job(
        run=attempt.run,
        attempt=attempt.record.id,
        world_size=attempt.record.world_size,
        leader=leader.host if leader else node.peers.host,
        ranks=attempt.rank_statuses(),
        error=error,
    )


async def job(node: Node, outlooks: Outlooks, run: str) -> Job:
    """The ranks of the run's job here. A member asks its leader, which hears from all."""
    if (attempt := outlooks.job_here(run)) is None:
        raise NotFound(f"no job of run {run!r} has used this sidecar. Ask one of its own nodes.")
    if attempt.team is None or attempt.team.leader is None:
        return job_as_known_here(node, attempt)
    try:
        question = Question(run, attempt=attempt.record.id)
        return await node.peers.ask(attempt.team.leader, JOB, question, node.settings.waits.stranger)
    except ServiceError as error:
        return job_as_known_here(node, attempt, str(error))
