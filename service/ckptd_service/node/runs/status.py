"""Describes a sidecar without asking the store, so that it answers in an outage too."""

import functools
import importlib.metadata
import os
import time
from datetime import datetime, timezone

from ckptd_proto import text

from ... import host
from ...buffer import sharing
from ...buffer.budget import Use
from ...core.models import (
    AtRisk,
    AttemptStatus,
    BufferStatus,
    Checkpoint,
    Job,
    Owed,
    RankStatus,
    SidecarStatus,
    StoreStatus,
    TransferStatus,
)
from ...errors import NotFound, ServiceError
from ..attempt.runner import AttemptRunner
from ..node import Node
from ..runtime.peer_protocol import JOB, Question
from .outlook import Outlooks
from .queries import Runs

_memory_limit = functools.cache(host.memory_limit)

_DESERTED_SHOWN = 3600.0


@functools.cache
def version() -> str:
    return importlib.metadata.version("ckptd")


def _deserted(node: Node) -> set[AttemptRunner]:
    """The runs' last attempts whose trainers have died lately. In time the job may have moved to other nodes."""
    by_id = sorted((a for a in node.attempts.values() if a.started or a.ranks.watchers), key=lambda a: a.record.id)
    last = {attempt.run: attempt for attempt in by_id}.values()
    return {
        a for a in last if a.started and a.ranks.have_died and time.monotonic() - a.ranks.last_seen < _DESERTED_SHOWN
    }


def _unfinished(attempt: AttemptRunner) -> tuple[Checkpoint, ...]:
    return tuple(c for _, c in sorted(attempt.checkpoints.items()) if not (c.complete or c.superseded))


def _attempt(attempt: AttemptRunner, deserted: bool, outlooks: Outlooks) -> AttemptStatus:
    fenced = attempt.fenced_by and f"fenced by attempt {attempt.fenced_by}"
    outlook = outlooks.of(attempt.run, attempt)
    return AttemptStatus(
        run=attempt.run,
        id=attempt.record.id,
        world_size=attempt.record.world_size,
        role="leader" if attempt.leading else "follower",
        connected_ranks=tuple(sorted(attempt.ranks.connected)),
        deserted=deserted,
        durable_step=outlook.durable.step if outlook.durable else None,
        unsaved_seconds=outlook.unsaved_seconds or 0.0,
        unfinished=_unfinished(attempt),
        error=attempt.trouble.message
        if attempt.trouble
        else attempt.silent_nodes or attempt.announcement.prune_error or fenced,
        findings=newest.findings if (newest := attempt.checkpoints.newest_complete) else (),
        followed_steps=attempt.leading.pruner.followed_steps if attempt.leading else (),
        outlook=outlook if outlooks.job_here(attempt.run) is attempt else None,
    )


def _buffer(node: Node) -> BufferStatus:
    buffer = node.buffer
    busy = (slot for slot in buffer.slots.values() if node.use(slot) is Use.BUSY)
    return BufferStatus(
        folder=str(buffer.folder),
        budget_bytes=buffer.size,
        used_bytes=buffer.used,
        busy_bytes=sum(slot.cost for slot in busy),
        slots=len(buffer.slots),
        waiting_saves=sum(attempt.ranks.starved for attempt in node.attempts.values()),
        in_memory=buffer.in_memory,
        volume_free_bytes=buffer.volume_free,
        memory_limit_bytes=_memory_limit(),
    )


def _silence(node: Node) -> tuple[str, float] | None:
    """A store that hangs raises no error until the calls time out, which takes minutes."""
    since = node.meter.silent_since
    if since is None or time.time() - since < node.settings.waits.listing:
        return None
    return f"no call to {node.settings.store} has succeeded for {time.time() - since:.0f} s.", since


def _crowding(node: Node) -> list[str]:
    demands = {run: demand for run, demand in node.demands().items() if demand.total}
    if len(demands) < 2 or (needed := sharing.together(demands)) <= node.buffer.size:
        return []
    return [
        f"one checkpoint each of the runs {text.listing(sorted(map(repr, demands)))} takes {text.size(needed)}, and "
        f"the buffer has {text.size(node.buffer.size)}. Their saves take turns, and wait for each other's flushes. "
        f"Raise --buffer-size to {text.size(2.1 * needed)}."
    ]


def _store(node: Node, runs: Runs) -> StoreStatus:
    troubles = ((a.trouble.message, a.trouble.since) for a in node.attempts.values() if a.trouble)
    trouble, last = next(troubles, runs.read_trouble or _silence(node)), node.meter.last_error
    return StoreStatus(
        url=node.settings.store,
        healthy=trouble is None,
        error=str(trouble[0]) if trouble else None,
        failing_since=datetime.fromtimestamp(trouble[1], timezone.utc) if trouble else None,
        last_error=last[0] if last else None,
        last_error_at=datetime.fromtimestamp(last[1], timezone.utc) if last else None,
        uploaded_bytes=node.meter.uploaded_bytes,
        # The meter leaves out the pauses that a cap makes.
        upload_bytes_per_second=(rate := node.meter.upload_rate) and min(rate, node.settings.max_bandwidth or rate),
    )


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


def status(node: Node, runs: Runs, outlooks: Outlooks) -> SidecarStatus:
    owed = node.owed()
    oldest = min((c.saved_at.timestamp() for _, c in owed if c.saved_at), default=None)
    deserted = _deserted(node)
    shown = [a for a in node.attempts.values() if a.is_live or a in deserted or _unfinished(a)]
    return SidecarStatus(
        version=version(),
        host=node.peers.host,
        pid=os.getpid(),
        time=datetime.now(timezone.utc),
        state="draining" if node.draining else "serving",
        embedded=node.settings.idle_exit is not None,
        store_only=node.settings.store_only,
        buffer=_buffer(node),
        store=_store(node, runs),
        transfers=_transfers(node),
        queue=tuple(Owed(run=run, id=c.id, step=c.step, nbytes=c.nbytes, replicated=c.replicated) for run, c in owed),
        at_risk=AtRisk(
            checkpoints=len(owed),
            nbytes=sum(c.nbytes for _, c in owed),
            oldest_seconds=None if oldest is None else max(0.0, time.time() - oldest),
        ),
        attempts=tuple(_attempt(attempt, attempt in deserted, outlooks) for attempt in shown),
        warnings=(*node.warnings, *_crowding(node), *node.context.tasks.warnings),
        addresses=node.addresses,
    )


def job_as_known_here(node: Node, attempt: AttemptRunner, error: str | None = None) -> Job:
    own = {status.rank: status for status in attempt.rank_statuses()}
    ranks = [own.get(rank) or RankStatus(rank=rank) for rank in range(attempt.record.world_size)]
    leader = attempt.team.leader if attempt.team else None
    return Job(
        run=attempt.run,
        attempt=attempt.record.id,
        world_size=attempt.record.world_size,
        leader=leader.host if leader else node.peers.host,
        ranks=tuple(attempt.leading.ranks() if attempt.leading else ranks),
        error=error,
    )


async def job(node: Node, run: str) -> Job:
    """The ranks of the run's newest attempt here. A follower asks its leader, which hears from all."""
    attempts = [attempt for attempt in node.of_run(run) if attempt.ranks.watchers or attempt.started]
    if not attempts:
        raise NotFound(f"no job of run {run!r} has used this sidecar. Ask one of its own nodes.")
    attempt = max(attempts, key=lambda attempt: (attempt.started, attempt.record.id))
    if attempt.team is None or attempt.team.leader is None:
        return job_as_known_here(node, attempt)
    try:
        question = Question(run, attempt=attempt.record.id)
        return await node.peers.ask(attempt.team.leader, JOB, question, node.settings.waits.stranger)
    except ServiceError as error:
        return job_as_known_here(node, attempt, str(error))
