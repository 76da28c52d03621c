"""Answers questions about a run from one listing of the store, reading as few records as it can."""

import contextlib
import functools
import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ckptd_common import names

from ..core import health, jobs, lineage, tags
from ..core.compaction import Compacted
from ..core.job_state import Evidence
from ..core.models import Checkpoint, Problem, Status
from ..core.records import AttemptRecord, Retention
from ..core.tags import TagEntry
from ..errors import Corrupt, NotFound, StoreError
from ..stores.parallel import each
from .catalog import Catalog, Listing


@dataclass(frozen=True)
class Unflushed:
    """What a sidecar knows of a run that the store may not. Take it before listing the store."""

    attempts: Mapping[str, AttemptRecord] = field(default_factory=dict)
    checkpoints: Mapping[str, Checkpoint] = field(default_factory=dict)
    # An attempt on some node of the job, which would fence any lower one there.
    rival: str = ""
    jobs: Sequence[Evidence] = ()


class History:
    """One run at one moment. Its methods may read records from the store."""

    def __init__(
        self, catalog: Catalog, name: str, listing: Listing, unflushed: Unflushed, stale: StoreError | None = None
    ) -> None:
        self.name = name
        self.listing = listing
        self.catalog = catalog.offline(name, stale) if stale else catalog
        self.run = self.catalog.run(name)
        self.unflushed = unflushed
        self.stale = stale
        # A job that was started twice, and came second, has no part in the run.
        stored = listing.attempts | {names.attempt_of(id) for id in listing.commits} if unflushed.attempts else set()
        refused = {attempt for attempt in unflushed.attempts if not stale and lineage.earlier_twin(attempt, stored)}
        # Nor has what a buffer still holds of a run that was removed.
        refused |= {a for a in unflushed.attempts.keys() - stored if not stale and self.run.was_removed(a)}
        # Only the store can vouch for a durable checkpoint: its folder may have been removed since.
        self.local = {
            id: c
            for id, c in unflushed.checkpoints.items()
            if (stale or c.status != "durable") and id not in listing.deleted and not c.superseded
            if names.attempt_of(id) not in refused
        }
        self.durable = listing.commits | {id for id, c in self.local.items() if c.status == "durable"}
        self.complete = self.durable | {id for id, c in self.local.items() if c.complete}
        self.attempts = listing.attempts | {names.attempt_of(id) for id in (*self.durable, *self.local)}
        travelling = {TagEntry.of_save(tag, id) for id, c in self.local.items() for tag in c.tags}
        self.tag_entries = listing.tags | travelling
        self.tags = tags.current(self.tag_entries, self.complete)
        self._compacted: Compacted = listing.deleted.compacted
        self._lock = threading.Lock()
        self._unwalked: Iterator[tuple[str, str]] | None = self.stretches()
        self._ends: dict[str, str] = {}

    @classmethod
    def stored(cls, catalog: Catalog, name: str, *, with_jobs: bool = True) -> "History":
        """The run as the store alone has it."""
        return cls(catalog, name, catalog.listing(name, with_jobs=with_jobs), Unflushed())

    def with_buffered(self, found: Unflushed) -> "History":
        """`found` takes the place of what was believed to be buffered, as nodes may have gone since."""
        others = {id: c for id, c in self.unflushed.checkpoints.items() if c.status != "buffered"}
        both = Unflushed({**self.unflushed.attempts, **found.attempts}, {**others, **found.checkpoints}, found.rival)
        return History(self.catalog, self.name, self.listing, both, self.stale)

    def skipping_uncached(self) -> contextlib.AbstractContextManager[None]:
        """In an outage, leaves a block that needs a record which is not cached. Otherwise the store's errors count."""
        return contextlib.suppress(StoreError) if self.stale else contextlib.nullcontext()

    @property
    def known(self) -> set[str]:
        return {*self.complete, *self.local}

    def attempt(self, attempt: str) -> AttemptRecord:
        if found := self.unflushed.attempts.get(attempt) or self._compacted.record_of(attempt):
            return found
        try:
            return self.catalog.attempt(self.name, attempt, self.listing.commits)
        except Corrupt:
            # A compaction may have replaced its record since the listing.
            self._compacted = self.catalog.deleted(self.name).compacted
            if found := self._compacted.record_of(attempt):
                return found
            raise

    def next_attempt(self) -> str:
        """An id that any attempt or rollback written after this listing can fence."""
        id = lineage.next_attempt([*self.attempts, *self.unflushed.attempts], secrets.token_hex(4))
        return lineage.above(id, self.unflushed.rival)

    def parent(self, attempt: str) -> str | None:
        """The position that the attempt continues, or the nearest before it whose attempt is still known."""
        parent = self.attempt(attempt).parent
        return self._compacted.onward(parent)

    def stretches(self) -> Iterator[tuple[str, str]]:
        return lineage.stretches(self.attempts, self.complete, self.parent)

    def line(self, among: Collection[str]) -> Iterator[str]:
        """Those of `among` that are on the current line, newest first."""
        return lineage.on_line(self.stretches(), among)

    def retention(self) -> Retention:
        """The policy of the line's newest attempt."""
        head = next(self.stretches(), None)
        return self.attempt(head[0]).retention if head else Retention()

    @functools.cached_property
    def late_entries(self) -> Mapping[str, list[str]]:
        """Each checkpoint's metrics records, oldest first."""
        entries = defaultdict(list)
        for entry in sorted(self.listing.metrics):
            entries[entry.partition(".")[0]].append(entry)
        return dict(entries)

    def scores(self, metric: str, ids: Collection[str]) -> tuple[dict[str, float], set[str]]:
        """The metric of those checkpoints that have it, and the ids for which damage hides the answer."""
        sources = {id: [id] * (id in self.listing.commits) + self.late_entries.get(id, []) for id in ids}
        values = self.catalog.scores(self.name, metric, [source for some in sources.values() for source in some])
        scores, unknown = {}, set()
        for id, some in sources.items():
            if id in self.local and metric in self.local[id].metrics:
                scores[id] = self.local[id].metrics[metric]
            for source in some:
                if source not in values:
                    unknown.add(id)
                elif (value := values[source]) is not None:
                    scores[id] = value
        return scores, unknown

    def aliases(self, ids: Collection[str]) -> tuple[dict[str, tuple[str, ...]], set[str]]:
        """The aliases of these checkpoints, and the ids for which damage hides the answer."""
        unread = [id for id in ids if self.catalog.cached(self.name, id) is None or id in self.late_entries]
        unknown = {checkpoint.id for checkpoint in each(self.named, unread) if checkpoint.problem}
        return {id: self.named(id).all_aliases for id in ids if id not in unknown}, unknown

    def latest(self, skip: Collection[str] = ()) -> str | None:
        found = next(self.line(self.complete.difference(skip)), None)
        if found is None and not skip:
            self._prove_new()
        return found

    def _prove_new(self) -> None:
        """Raise unless the run is surely new, as training will start from nothing if it is."""
        if self.stale:
            raise self.stale
        if self.complete:
            raise NotFound(
                f"run {self.name!r} has checkpoints, but none is left on its current line. "
                f"Choose one from `ckptd ls {self.name}` and restore it by its id."
            )
        # A flush's hold comes before its data and goes after its commit, so they are listed in that order.
        run, again = self.run, names.HOW_TO_START_OVER
        owners, deleted = run.data_owners(), self.listing.deleted
        owners -= deleted.among(owners)
        owners -= {hold.holder for hold in run.holds().flushes} if owners else set()
        indexed = (id for id in sorted(owners, reverse=True) if any(item.rank is not None for item in run.data(id)))
        for id in itertools.chain(filter(None, [run.hint()]), indexed):
            if problem := self._lacks_commit(id):
                raise Corrupt(f"{problem.message} If a `ckptd cp` to it was cut off, run that again. {again}")
        if deleted.named or deleted.names or self.listing.is_format_2:
            raise Corrupt(f"{self._lacks_successor(max(deleted.named, default='')).message} {again}")

    def _lacks_commit(self, id: str) -> Problem | None:
        """For a checkpoint that seems to have had one. It may have been committed or deleted since the listing."""
        run, key = self.run, self.run.commit_key(id)
        if run.exists(key) or run.is_deleted(id):
            return None
        return Problem(error=Corrupt.kind, message=f"{run.store.name(key)} is missing, though the run once had it.")

    def witness(self, id: str) -> str:
        """The key of the object that says that a checkpoint was deleted."""
        deleted = self.listing.deleted
        if id in deleted.tombstones:
            return self.run.tombstone_key(id)
        return self.run.compaction_keys(max(deleted.names))[0] if deleted.names else self.run.format_2_key

    def _lacks_successor(self, id: str) -> Problem:
        """The damage that a tombstone shows when no newer checkpoint is left, as one is deleted only for a newer."""
        message = (
            f"{self.run.store.name(self.witness(id))} shows that the run had newer checkpoints, and their "
            "commits are missing. If a backup was copied over the run, copy it into an empty folder instead."
        )
        return Problem(error=Corrupt.kind, message=message)

    def lost(self, skip: Collection[str] = ()) -> Checkpoint | None:
        """The checkpoint that would be `latest` if damage had not taken it out of the listing."""
        suspects = {id: c.problem for id, c in self.local.items() if c.problem and c.problem.error == Corrupt.kind}
        if not self.stale:
            # A reader that has passed over a damaged checkpoint has found the successor.
            deleted = max(self.listing.deleted.named, default=None) if self.complete.isdisjoint(skip) else None
            if deleted and names.attempt_of(deleted) in self.attempts:
                suspects[deleted] = self._lacks_successor(deleted)
            hint = self.run.hint()
            if hint and hint not in self.complete and (problem := self._lacks_commit(hint)):
                suspects[hint] = problem
        ids = suspects.keys() - self.complete - set(skip)
        line = lineage.stretches(self.attempts, self.complete | ids, self.parent)
        id = next(lineage.on_line(line, self.complete.difference(skip) | ids), None) if ids else None
        return Checkpoint(id=id, step=names.step_of(id), status="failed", problem=suspects[id]) if id in ids else None

    def healthy(self, among: Collection[str]) -> str | None:
        """The newest of these on the line that is not suspect."""
        return self.first_healthy(self.line(among))

    def first_healthy(self, ids: Iterable[str]) -> str | None:
        """One that can't be read is not known to be healthy."""
        found = self.in_turn(self.checkpoint, iter(ids))
        return next((c.id for c in found if c.health != "suspect" and c.status != "failed"), None)

    @staticmethod
    def in_turn(describe: Callable[[str], Checkpoint], ids: Iterator[str]) -> Iterator[Checkpoint]:
        """For a search that is likely to end early. It reads one record at first, and then more at a time."""
        count = 1
        while some := list(itertools.islice(ids, count)):
            yield from each(describe, some)
            count *= 4

    def is_abandoned(self, id: str) -> bool:
        """Whether the checkpoint is off the run's current line. False if that can't be told."""
        attempt = names.attempt_of(id)
        if id not in self.complete:
            return False
        with self._lock:
            # The line is walked only as far back as it is asked about.
            while self._unwalked and not (self._ends and next(reversed(self._ends)) <= attempt):
                unwalked, self._unwalked = self._unwalked, None
                with contextlib.suppress(Corrupt), self.skipping_uncached():
                    older, last = next(unwalked, ("", ""))
                    self._ends[older], self._unwalked = last, unwalked
            reached = bool(self._ends) and next(reversed(self._ends)) <= attempt
            return reached and id > self._ends.get(attempt, "")

    def status(self, id: str) -> Status:
        """Without reading its commit, so a damaged checkpoint counts as durable."""
        return "durable" if id in self.durable else self.local[id].status

    def as_saved(self, id: str) -> Checkpoint:
        if id not in self.listing.commits:
            return self.local[id]
        if self.stale:
            return self.catalog.cached(self.name, id) or Checkpoint(id=id, step=names.step_of(id), status="durable")
        return self.catalog.described(self.name, id)

    def checkpoint(self, id: str) -> Checkpoint:
        found = self.as_saved(id)
        changes: dict[str, object] = {"tags": tuple(self._tags_of.get(id, ())), "abandoned": self.is_abandoned(id)}
        if id in self.late_entries:
            metrics, mark, paths = dict(found.metrics), None, found.paths
            for entry in self.late_entries[id]:
                try:
                    with self.skipping_uncached():
                        late = self.catalog.late_or_later(self.name, entry)
                        metrics, mark = metrics | late.metrics, late.mark or mark
                        paths = tuple(path for path in paths + late.paths if path not in late.gone)
                except Corrupt as error:
                    changes["problem"] = found.problem or Problem(error=error.kind, message=str(error))
            changes |= {"metrics": dict(sorted(metrics.items())), "paths": tuple(dict.fromkeys(paths))}
            found = health.marked(found, mark) if mark else found
        return found.model_copy(update=changes)

    def named(self, id: str) -> Checkpoint:
        """With all its aliases and paths. It is quicker than `checkpoint`."""
        return self.checkpoint(id) if id in self.late_entries else self.as_saved(id)

    def added_files(self, id: str) -> dict[str, tuple[str, ...] | None]:
        """As `MetricsRecord.files`, for all of its records together."""
        records = (self.catalog.late_or_later(self.name, entry) for entry in self.late_entries.get(id, ()))
        return {name: parts for late in records for name, parts in late.files.items()}

    @functools.cached_property
    def _tags_of(self) -> Mapping[str, list[str]]:
        found = defaultdict(list)
        for tag, target in self.tags.items():
            found[target].append(tag)
        return dict(found)

    def checkpoints(self, ids: Collection[str] | None = None) -> Sequence[Checkpoint]:
        """These or all of them, oldest first, without any that were deleted since the listing."""
        found = each(self.checkpoint, sorted(self.known if ids is None else ids))
        return [c for c in found if not (c.problem and c.problem.error == "not_found" and self.run.is_deleted(c.id))]

    def require(self) -> "History":
        is_unstored = any(job.rank == 0 and not job.stored_at for job in self.unflushed.jobs)
        if not (self.attempts or is_unstored or jobs.starts(self.listing.jobs or self.run.jobs())):
            raise self.stale or NotFound(
                f"there is no run {self.name!r} in {self.catalog.store.url}. `ckptd ls` lists the runs."
            )
        return self
