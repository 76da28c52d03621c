"""Removes a whole run: every object that ckptd wrote for it, and nothing else."""

import time

from ..core.models import Removal
from ..errors import Protected
from ..stores.parallel import each
from .catalog import Catalog
from .view import View


def erase(catalog: Catalog, name: str, *, dry_run: bool, force: bool) -> Removal:
    view = View.of(catalog, name, thorough=True)
    run, listing = view.history.require().run, view.history.listing
    is_read = any(hold.expiry > time.time() for hold in view.holds.expiring)
    if not force and (is_read or view.unfinished & {h.holder for h in view.holds.flushes}):
        raise Protected(
            f"run {name!r} is being read, followed or flushed, or a flush of it was cut off. "
            "Make sure that no job uses it, then add --force."
        )
    objects = [item for found in each(run.data, view.strays) for item in found]
    if not dry_run:
        latest, deleted = next(view.history.line(listing.commits), None), listing.deleted
        # If this is cut off, what is still listed restores, and `latest` has not gone back.
        for keys in (
            [run.hint_key, run.scores_key],
            [run.commit_key(id) for id in (listing.commits | listing.unswept) - {latest}],
            [run.commit_key(latest)] if latest else [],
            [item.key for item in objects],
            [*map(run.tag_key, listing.tags), *map(run.metrics_key, listing.metrics)],
            [*map(run.hold_key, view.holds.expiring), *map(run.hold_key, view.holds.flushes)],
            [*map(run.intent_key, run.intents()), *map(run.job_key, run.jobs())],
            [run.format_2_key],
            [run.tombstone_key(id) for id in deleted.tombstones],
            [key for name in deleted.names | deleted.damaged for key in run.compaction_keys(name)],
            [key for attempt in listing.attempt_files for key in run.attempt_keys(attempt)],
        ):
            run.store.delete(keys)
        run.store.discard_partial(f"{name}/")
    freed = sum(item.size for item in objects)
    return Removal(run=name, deleted=tuple(sorted(listing.commits)), freed_bytes=freed, dry_run=dry_run)
