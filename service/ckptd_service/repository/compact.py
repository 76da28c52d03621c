"""Replaces what a run's history leaves behind with one record. docs/format.md gives the order and its reasons."""

import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Set

from ckptd_common.names import attempt_of

from ..core import compaction, tags
from ..core.compaction import RECENT_ATTEMPTS, Compacted, CompactionName
from ..core.holds import CompactionIntent
from ..core.records import AttemptRecord, CompactionRecord, Record
from ..errors import Corrupt, StoreError
from ..stores.parallel import each
from . import copies, edits, holds, jobs
from .history import History
from .view import View

# A run is compacted once it has so many tombstones, or so many attempts.
TOMBSTONES, ATTEMPTS = 32, 2 * RECENT_ATTEMPTS
# A half-written file that is this old is a killed writer's.
_PARTIAL_SECONDS = 3600


def _is_due(history: History) -> bool:
    listing = history.listing
    return len(listing.deleted.tombstones) >= TOMBSTONES or len(listing.attempt_files) >= ATTEMPTS


def _plan(view: View, owed: Set[str]) -> CompactionRecord:
    history, deleted = view.history, view.history.listing.deleted
    records: dict[str, AttemptRecord] = {}

    def read(attempt: str) -> None:
        with contextlib.suppress(Corrupt):
            records[attempt] = history.attempt(attempt)

    each(read, history.attempts - deleted.compacted.attempts.keys())
    records |= deleted.compacted.attempts
    line: list[tuple[str, str]] = []
    with contextlib.suppress(Corrupt):
        line.extend(history.stretches())
    # A parent that is neither committed nor deleted is still in some buffer.
    parents = {record.parent for record in records.values() if record.parent}
    mentioned = view.mentioned | owed | parents
    present = mentioned - deleted.among(mentioned)
    # What an attempt without a readable record continues is unknown, so nothing from there on is dropped.
    unread = {*history.attempts, *map(attempt_of, present | parents)} - records.keys()
    unknown = [attempt for attempt in unread if not deleted.compacted.has_dropped(attempt)]
    recent = sorted(history.attempts)[-RECENT_ATTEMPTS:]
    horizon = max(deleted.compacted.horizon, min([*recent, *unknown, *(attempt for attempt, _ in line[:1])]))
    return compaction.plan(deleted, present, records, horizon, [position for _, position in line[1:]])


def _is_still_true(record: CompactionRecord, before: View) -> bool:
    """Whether nothing has turned up that the record would delete."""
    now = View.of(before.history.catalog, before.history.name)
    old, new = before.history.listing, now.history.listing
    if new.attempt_files - old.attempt_files or new.deleted.names != old.deleted.names:
        return False
    return not any(map(Compacted([record]).covers, now.mentioned - new.deleted.among(now.mentioned)))


def _publish(record: CompactionRecord, view: View) -> bool:
    run, deleted = view.history.run, view.history.listing.deleted
    sequence = max((name.sequence for name in deleted.names | deleted.damaged), default=0) + 1
    name = CompactionName(sequence, compaction.reach(record), secrets.token_hex(4))
    began, intent = time.monotonic(), CompactionIntent(name.reach, holds.expiry(), name.token)
    is_doubtful = False
    try:
        run.write(run.intent_key(intent), record)
        if not _is_still_true(record, view) or time.monotonic() - began > holds.DECIDE_WITHIN:
            return False
        is_doubtful = True
        each(lambda key: run.write(key, record), run.compaction_keys(name))
        is_doubtful = False
        return True
    finally:
        # A record whose write failed may still land, so its intent stays until it lapses.
        if not is_doubtful:
            with contextlib.suppress(StoreError):
                run.store.delete([run.intent_key(intent)])


def _fold(view: View, owed: Set[str]) -> int:
    run, listing = view.history.run, view.history.listing
    record = _plan(view, owed)
    if not _publish(record, view):
        return 0
    if not listing.is_format_2:
        run.write(run.format_2_key, Record(format=2))
    keys = [run.tombstone_key(id) for id in listing.deleted.tombstones]
    keys += [key for attempt in listing.attempt_files if attempt < record.horizon for key in run.attempt_keys(attempt)]
    run.store.delete(keys + [key for name in listing.deleted.names for key in run.compaction_keys(name)])
    return len(keys)


def _void_tags(view: View) -> list[str]:
    """Tag entries that a crash or `untag` has left, and that decide nothing."""
    history, deleted = view.history, view.history.listing.deleted
    by_name = defaultdict(list)
    for entry in history.listing.tags:
        by_name[entry.name].append(entry)
    # A removal also overrides the tags of earlier saves, so it stays until those can't come any more.
    settled = min([max(deleted.named, default=""), *view.unfinished])
    void = tags.overridden(history.listing.tags, history.durable)
    void += [e for e, *others in by_name.values() if not others and e.target == tags.REMOVED and e.stamp < settled]
    return [history.run.tag_key(entry) for entry in void]


def compact(view: View, owed: Set[str], *, thorough: bool) -> int:
    """Do what is due, and return how many objects that has removed. `owed` may yet be flushed."""
    history, run = view.history, view.history.run
    # In a copy, the record would also cover checkpoints that a later `ckptd cp` is to bring.
    if not ((is_due := _is_due(history) and not copies.is_copy(history)) or thorough):
        return 0
    keys = [run.intent_key(intent) for intent in run.intents() if intent.expiry < time.time()]
    keys += _void_tags(view)
    if thorough:
        several = [id for id, entries in history.late_entries.items() if len(entries) > 1]
        keys += [key for some in each(lambda id: edits.overridden_late(history, id), several) for key in some]
        keys += jobs.outdated(history.catalog, history.name)
    run.store.delete(keys)
    run.store.discard_partial(f"{run.name}/", _PARTIAL_SECONDS)
    return len(keys) + (_fold(view, owed) if is_due else 0)
