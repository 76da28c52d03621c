"""Removes the objects of deleted checkpoints, as far as no other checkpoint uses them. Anyone may, at any time."""

import bisect
import functools
from collections.abc import Collection, Set

from ckptd_common.names import attempt_of

from ..core.compaction import DeletedIds
from ..core.holds import Holds
from ..core.records import CommitRecord
from ..errors import Corrupt, NotFound
from ..stores.parallel import each
from .catalog import Listing
from .commits import find_commit
from .run import DataObject, StoredRun, owner_of


class Vanished(Exception):
    """A commit was deleted while it was being consulted, so the listing is out of date."""


class _Uses:
    """Finds the objects of a deleted checkpoint that are still in use, from very few commits."""

    def __init__(self, run: StoredRun, survivors: Set[str]) -> None:
        self._run = run
        self._survivors = sorted(survivors)
        self._commit = functools.cache(self._read)

    def _read(self, id: str) -> CommitRecord:
        try:
            return self._run.commit(id)
        except NotFound:
            raise Vanished from None
        except Corrupt as error:
            raise Corrupt(
                f"{error} What it uses is unknown, so its attempt's deleted checkpoints keep their data. "
                f"Remove it with `ckptd rm {self._run.name} {id}`."
            ) from None

    def of(self, owner: str) -> set[str]:
        used: set[str] = set()
        for position in range(bisect.bisect_right(self._survivors, owner), len(self._survivors)):
            if attempt_of(self._survivors[position]) != attempt_of(owner):
                break
            commit = self._commit(self._survivors[position])
            used.update(commit.older_packs)
            if commit.in_order:
                break
        return used


def unused(run: StoredRun, ids: Collection[str], deleted: DeletedIds, survivors: Set[str]) -> list[DataObject]:
    """The objects that go with `ids`: their own, and those of `deleted` checkpoints that they were last to use."""
    owners = set(ids)
    for commit in each(functools.partial(find_commit, run), ids):
        owners.update(deleted.among(set(map(owner_of, commit.older_packs))) if commit else ())
    uses, ordered = _Uses(run, survivors), sorted(owners)
    found = []
    for owner, objects in zip(ordered, each(run.data, ordered), strict=True):
        used = uses.of(owner) if objects else set()
        found += [item for item in objects if item.rank is not None or f"{owner}/{item.digest}" not in used]
    return found


def sweep(run: StoredRun, ids: Collection[str], listing: Listing, holds: Holds) -> int:
    """Clear away deleted `ids`, and return the bytes freed. `listing` was taken after their tombstones."""
    objects = unused(run, ids, listing.deleted, listing.commits)
    run.store.delete([item.key for item in objects])
    for id in ids:
        run.store.discard_partial(run.data_prefix(id))
    gone = listing.deleted
    run.store.delete(
        [run.metrics_key(entry) for entry in listing.metrics if entry.partition(".")[0] in gone]
        + [run.tag_key(entry) for entry in listing.tags if entry.target in gone]
    )
    # Last, as these are what shows that a sweep is unfinished.
    keys = [run.commit_key(id) for id in ids if id in listing.unswept]
    run.store.delete(keys + [run.hold_key(hold) for hold in holds.flushes if hold.holder in ids])
    return sum(item.size for item in objects)
