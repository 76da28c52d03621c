"""`ckptd status`."""

import contextlib
import os
from collections.abc import Iterator

from ckptd_common import cloud_urls, store_names, text
from ckptd_proto import places

from ..core.models import Outlook, SidecarStatus, StoreStatus
from ..errors import ServiceError
from ..repository import jobs
from . import options, output


def status(address: options.Address = None, store: options.Store = None, json: options.Json = False) -> None:
    """Describe a running sidecar: the one at --address, or else the store's own."""
    # The commands on runs start faster without gRPC.
    from ..doctor.sidecar import ask

    url = "" if address else store_names.store_to_read(store)
    hint = f"That is the default for {url}; name any other with --address." if url else "Is `ckptd serve` running?"
    found = ask(places.sidecar_address(address, url), hint, check_store=True)
    if json:
        output.as_json(found)
    else:
        output.fields(_lines(found))


def sidecars_view(url: str) -> dict[str, Outlook]:
    """By run, what this host's sidecar knows of its jobs, if there is one. The store may have refused those records."""
    with contextlib.suppress(ServiceError, ValueError):
        where = places.sidecar_address(os.environ.get("CKPTD_ADDRESS"), url)
        if not where.startswith("unix:") or os.path.exists(where.removeprefix("unix:")):
            from ..doctor.sidecar import ask

            if cloud_urls.is_same_store(url, (found := ask(where, "", check_store=True)).store.url):
                return {outlook.run: outlook for outlook in found.runs}
    return {}


def _outlook(outlook: Outlook, store: StoreStatus) -> Iterator[str | None]:
    yield f"state: {jobs.outcome(outlook.job) if outlook.job else outlook.state}"
    resume, durable = (f"step {at.step}" if at else "nothing" for at in (outlook.resume, outlook.durable))
    if not outlook.is_known:
        yield "where a restart would resume is unknown until the store answers"
    elif outlook.resume and outlook.resume.health == "suspect":
        way_back = f"; the newest healthy one is step {outlook.healthy.step}" if outlook.healthy else ""
        yield f"a restart would refuse {resume}, which is suspect{way_back}"
    else:
        when = "" if store.healthy or store.fault == "unwritable" else ", once the store is back"
        yield f"a restart would resume from {resume}{when}"
    if outlook.unsaved_seconds is not None:
        yield f"losing its nodes would cost {outlook.unsaved_seconds:.0f} s of work, and it would resume from {durable}"
    if outlook.replicated:
        yield f"with one node lost, it would resume from step {outlook.replicated.step}"
    yield outlook.problem
    yield from outlook.warnings


def _tiers(found: SidecarStatus) -> Iterator[tuple[str, object]]:
    for name, pool in (("buffer", found.buffer), ("spill", found.spill)):
        if pool:
            used = f"{text.size(pool.used_bytes)} of {text.size(pool.budget_bytes)}"
            yield name, f"{used} in {pool.folder}, {text.size(pool.busy_bytes)} of it busy"
    if found.buffer.cache_bytes:
        yield "cache", f"{text.size(found.buffer.cache_bytes)} that reads have fetched, in the buffer's free room"
    if (shards := found.shards).spill or shards.through:
        yield "shards", f"{shards.memory} to memory, {shards.spill} spilled, {shards.through} written through"
    for one in found.writing_through:
        done = f"{text.size(one.done_bytes)} of {text.size(one.nbytes)}"
        yield "through", f"{one.run} step {one.step}, rank {one.rank}: the store has {done}"


def _lines(found: SidecarStatus) -> Iterator[tuple[str, object]]:
    store, risk = found.store, found.at_risk
    yield "sidecar", f"{found.state}, {'embedded, ' * found.embedded}pid {found.pid}, version {found.version}"
    yield "store", f"{store.url} ({'failing' if store.error else 'healthy' if store.has_answered else 'unknown'})"
    yield "error", store.error
    yield "", store.consequence
    yield from _tiers(found)
    if (moving := found.transfers).workers or moving.max_bandwidth:
        ways = f"up to {moving.upload_connections} uploads and {moving.download_connections} downloads at once"
        cap = f", capped at {text.size(moving.max_bandwidth)}/s" if moving.max_bandwidth else ""
        yield "transfers", f"{text.count(moving.workers, 'worker')}, {ways}{cap}"
    if found.queue:
        steps = text.listing([f"{one.run} step {one.step}{' (replicated)' * one.replicated}" for one in found.queue])
        yield ("at risk", f"{text.size(risk.nbytes)} not yet durable, for up to {risk.oldest_seconds:.0f} s: {steps}")
    else:
        yield "at risk", "nothing"
    for attempt in found.attempts:
        yield "run", f"{attempt.run}: {len(attempt.connected_ranks)} of {attempt.world_size} ranks connected"
        if attempt.outlook:
            yield from (("", line) for line in _outlook(attempt.outlook, store))
        yield "", "another node's sidecar leads this job" if attempt.role == "follower" else ""
        yield "", attempt.error if attempt.error != store.error else ""
        if attempt.findings:
            yield "", f"its newest checkpoint is suspect: {'; '.join(attempt.findings)}"
        if attempt.followed_steps:
            yield "", f"retention spares step {text.listing(attempt.followed_steps)} for a follower"
        for c in attempt.unfinished[-5:]:
            awaited = text.ranks(c.missing_ranks) if c.missing_ranks else "the store"
            yield "", c.problem.message if c.problem else f"step {c.step} waits for {awaited}"
    for outlook in found.runs:
        if not any(attempt.outlook and attempt.run == outlook.run for attempt in found.attempts):
            yield "run", outlook.run
            yield from (("", line) for line in _outlook(outlook, store))
    for follower in found.followers:
        holds = f"holds step {text.listing(follower.held_steps)}" if follower.held_steps else "holds nothing"
        yield "follower", f"{follower.run}: pid {follower.pid} {holds}"
    for warning in found.warnings:
        yield "warning", warning
