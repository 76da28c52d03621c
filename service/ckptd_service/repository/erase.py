"""Removes a whole run: every object that ckptd wrote for it, and nothing else."""

import time

from ckptd_common.names import attempt_of

from ..core import jobs
from ..core.job_records import JobStartRecord
from ..core.lineage import are_one_job
from ..core.models import Removal
from ..errors import Protected
from ..stores.parallel import each
from .catalog import Catalog
from .view import View


def _unended_job(view: View) -> jobs.JobStart | None:
    """The newest job whose end is not recorded, unless a later one has saved, and so has fenced it."""
    keys = view.history.run.jobs()
    for start in reversed(jobs.starts(keys)):
        if not jobs.ending_of(start.id, keys):
            return start
        if any(are_one_job(start.id, attempt) for attempt in view.history.attempts):
            break
    return None


def _use(view: View) -> str | None:
    """Why the run seems to be in use."""
    if any(hold.expiry > time.time() for hold in view.holds.expiring):
        return "is being read or followed"
    if view.unfinished & {hold.holder for hold in view.holds.flushes}:
        return "is being flushed, or a flush of it was cut off"
    if start := _unended_job(view):
        record = view.history.catalog.of_job(view.history.name, JobStartRecord, start)
        return f"has a job{f' on {record.host}' if record else ''} that is running, or was not seen to end"
    return None


def _may_be_buffered(view: View) -> set[str]:
    """The attempts of which a sidecar that is down just now may have checkpoints."""
    start = _unended_job(view)
    attempts = {start.id, *(a for a in view.history.attempts if are_one_job(start.id, a))} if start else set()
    return attempts | {attempt_of(id) for id in view.unfinished}


def erase(catalog: Catalog, name: str, *, dry_run: bool, force: bool) -> Removal:
    view = View.of(catalog, name, thorough=True)
    run, listing = view.history.require().run, view.history.listing
    if not force and (use := _use(view)):
        raise Protected(f"run {name!r} {use}. Make sure that nothing uses it, then add --force.")
    objects = [item for found in each(run.data, view.strays) for item in found]
    if not dry_run:
        latest, deleted = next(view.history.line(listing.commits), None), listing.deleted
        # Or that sidecar would bring the run back when it starts.
        each(run.touch, [run.removed_key(attempt) for attempt in _may_be_buffered(view)])
        # If this is cut off, what is still listed restores, and `latest` has not gone back.
        for keys in (
            [run.hint_key, run.scores_key],
            [run.commit_key(id) for id in (listing.commits | listing.unswept) - {latest}],
            [run.commit_key(latest)] if latest else [],
            [item.key for item in objects],
            [*map(run.tag_key, listing.tags), *map(run.metrics_key, listing.metrics)],
            [*map(run.hold_key, view.holds.expiring), *map(run.hold_key, view.holds.flushes)],
            [*map(run.intent_key, run.intents()), *map(run.job_key, run.jobs())],
            [run.format_2_key, run.copy_key],
            [run.tombstone_key(id) for id in deleted.tombstones],
            [key for name in deleted.names | deleted.damaged for key in run.compaction_keys(name)],
            [key for attempt in listing.attempt_files for key in run.attempt_keys(attempt)],
        ):
            run.store.delete(keys)
        run.store.discard_partial(f"{name}/")
    freed = sum(item.size for item in objects)
    return Removal(run=name, deleted=tuple(sorted(listing.commits)), freed_bytes=freed, dry_run=dry_run)
