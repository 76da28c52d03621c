"""Changes to a run's history, other than saving and deleting."""

import contextlib
import math
import secrets
from collections.abc import Mapping

from ckptd_common import names
from ckptd_common.limits import MAX_CHUNK

from ..core import lineage, records
from ..core.records import AttemptRecord, Mark, MetricsRecord
from ..core.tags import REMOVED, TagEntry
from ..errors import Corrupt, Fenced, NotFound, StoreError
from ..stores import Body
from . import holds, refs
from .history import History
from .run import StoredRun

_ROLLBACK_TRIES = 10


def _set_tag(history: History, name: str, target: str) -> None:
    run = history.run
    entry = TagEntry.by_hand(name, target, history.tag_entries, history.known)
    run.stamp(run.tag_key(entry))
    # While the target is only buffered, the store must keep what the tag named before.
    if target == REMOVED or target in history.durable:
        with contextlib.suppress(StoreError):
            run.store.delete([run.tag_key(old) for old in history.listing.tags if old.name == name])


def tag(history: History, name: str, id: str) -> None:
    with holds.held(history.run, id):
        _set_tag(history, name, id)


def untag(history: History, name: str) -> None:
    refs.tagged(history, name)
    _set_tag(history, name, REMOVED)


def record(history: History, id: str, metrics: Mapping[str, float]) -> None:
    names.check_metric_names({**history.checkpoint(id).metrics, **metrics})
    if nans := [name for name, value in metrics.items() if math.isnan(value)]:
        raise ValueError(f"the metric {nans[0]!r} is NaN, so nothing was recorded. Leave it out.")
    add_late(history, id, MetricsRecord(metrics=dict(metrics)))


def mark(history: History, id: str, verdict: Mark) -> None:
    add_late(history, id, MetricsRecord(metrics={}, mark=verdict))


def put_part(run: StoredRun, id: str, digest: str, data: bytes) -> None:
    if len(data) > MAX_CHUNK or records.digest(data) != digest:
        raise ValueError(f"a file's part must have at most {MAX_CHUNK} bytes, and match its digest.")
    with holds.held(run, id):
        run.store.put(run.part_key(id, digest), Body.of(data))


def add_late(history: History, id: str, late: MetricsRecord) -> None:
    earlier = history.late_entries.get(id)
    sequence = int(earlier[-1].split(".")[1]) + 1 if earlier else 0
    with holds.held(history.run, id):
        key = history.run.metrics_key(f"{id}.{sequence:06d}.{secrets.token_hex(4)}")
        history.run.write(key, late)
    with contextlib.suppress(StoreError):
        history.run.store.delete(overridden_late(history, id, late))


def overridden_late(history: History, id: str, newest: MetricsRecord | None = None) -> list[str]:
    """The keys of a checkpoint's metrics records of which later ones, and `newest`, leave nothing in force."""
    given = newest.subjects if newest else set()
    keys = []
    for entry in reversed(history.late_entries.get(id, ())):
        with contextlib.suppress(Corrupt, NotFound):
            late = history.catalog.late_record(history.name, entry)
            if given >= late.subjects:
                keys.append(history.run.metrics_key(entry))
            given |= late.subjects
    return keys


def rollback(history: History, id: str) -> AttemptRecord:
    """Make a durable checkpoint the latest, by writing an attempt that continues it and saves nothing."""
    run = history.run
    with holds.held(run, id):
        try:
            saved_by = run.commit(id).attempt
        except NotFound:
            raise holds.deleted(run, id) from None
        known, retention, start_over = history.attempts, saved_by.retention, saved_by.start_over
        # A rollback is also the way out of a broken lineage.
        with contextlib.suppress(Corrupt):
            retention = history.retention()
            # The job that is started again still has its `start_over`, and must resume from here all the same.
            if head := next(history.stretches(), None):
                start_over = history.attempt(head[0]).start_over
        for _ in range(_ROLLBACK_TRIES):
            attempt = AttemptRecord(
                id=lineage.next_attempt(known, "r" + secrets.token_hex(4)[1:]),
                parent=id,
                world_size=saved_by.world_size,
                deliberate=True,
                retention=retention,
                start_over=start_over,
            )
            for key in run.attempt_keys(attempt.id):
                run.write(key, attempt)
            known = run.attempts()
            if max(known) == attempt.id:
                with contextlib.suppress(StoreError):
                    run.set_hint(id)
                return attempt
    raise Fenced(f"new attempts of run {run.name!r} keep overtaking the rollback. Stop the job, and try again.")
