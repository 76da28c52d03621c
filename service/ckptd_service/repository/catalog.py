"""Lists a store's runs, and reads their records, each at most once."""

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, TypeVar

from ckptd_common import names

from ..core import health, jobs
from ..core.compaction import CompactionName, DeletedIds
from ..core.job_records import JobEndRecord, JobStartRecord
from ..core.models import Checkpoint, Problem
from ..core.records import AttemptRecord, CommitRecord, CompactionRecord, MetricsRecord, ScoresRecord
from ..core.tags import TagEntry
from ..errors import Corrupt, NotFound, StoreError
from ..stores import Store
from ..stores.offline import OfflineStore
from ..stores.parallel import each
from .run import StoredRun

K = TypeVar("K")
J = TypeVar("J", JobStartRecord, JobEndRecord)

_CACHED_RECORDS = 50_000
_CACHED_METADATA_BYTES = 16 << 20
# With this many records to read, the stored cache of scores is worth its own request.
_MANY = 20


@dataclass(frozen=True)
class Listing:
    # The attempts that have records of their own.
    attempt_files: frozenset[str] = frozenset()
    # Without the deleted ones.
    commits: frozenset[str] = frozenset()
    tags: frozenset[TagEntry] = frozenset()
    metrics: frozenset[str] = frozenset()
    deleted: DeletedIds = field(default_factory=DeletedIds)
    # Deleted checkpoints whose commit is still there.
    unswept: frozenset[str] = frozenset()
    jobs: frozenset[str] = frozenset()
    is_format_2: bool = False

    @functools.cached_property
    def attempts(self) -> frozenset[str]:
        compacted = self.deleted.compacted
        return frozenset(itertools.filterfalse(compacted.has_dropped, self.attempt_files)).union(compacted.attempts)


@dataclass
class _Cache:
    """One run's records, each by the name that a listing has for it."""

    attempts: dict[str, AttemptRecord] = field(default_factory=dict)
    described: dict[str, Checkpoint] = field(default_factory=dict)
    late: dict[str, MetricsRecord] = field(default_factory=dict)
    jobs: dict[str, Any] = field(default_factory=dict)
    compactions: dict[CompactionName, CompactionRecord] = field(default_factory=dict)
    # The scores that were last asked for, and how many of them the stored cache lacks.
    scores: tuple[ScoresRecord | None, int] = None, 0


def _keep_only(cached: dict[K, Any], listed: Container[K], known_before: Iterable[K]) -> None:
    for name in known_before:
        if name not in listed:
            cached.pop(name, None)


def _could_name_run(name: str) -> bool:
    try:
        return names.run_name(name) == name
    except ValueError:
        return False


def describe(commit: CommitRecord) -> Checkpoint:
    same = "id", "metrics", "nbytes", "stored_bytes", "health", "findings", "notes", "baseline", "metadata"
    return Checkpoint(
        step=names.step_of(commit.id),
        status="durable",
        aliases=tuple(alias for alias in commit.aliases if not names.is_path(alias)),
        paths=tuple(filter(names.is_path, commit.aliases)),
        world_size=len(commit.indexes),
        saved_at=datetime.fromtimestamp(commit.saved_at, timezone.utc),
        mixed=health.is_mixed(commit),
        **{name: getattr(commit, name) for name in same},
    )


class Catalog:
    """Thread-safe. It caches only what never changes once written, and only for as long as the store has it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._caches: dict[str, _Cache] = {}
        # Most saves of a job have the same metadata, which is then kept once.
        self._last_metadata: dict[str, Any] = {}
        # What has been cached since all was last cleared.
        self._records = self._metadata_bytes = 0

    def _cache(self, name: str, *, adding: int = 0) -> _Cache:
        self._records += adding
        if self._records > _CACHED_RECORDS or self._metadata_bytes > _CACHED_METADATA_BYTES:
            self._caches, self._records, self._metadata_bytes = {}, 0, 0
        return (self._caches.setdefault if adding else self._caches.get)(name, _Cache())

    def offline(self, name: str, error: StoreError) -> "Catalog":
        """For an outage: one that has the run's cached records, and raises `error` at once for any other."""
        other = Catalog(OfflineStore(self.store.url, error))
        other._caches[name] = self._cache(name)
        return other

    def run(self, name: str) -> StoredRun:
        return StoredRun(self.store, name)

    def folders(self) -> list[str]:
        """The names at the top of the store that a run could have."""
        return list(filter(_could_name_run, self.store.folders("")))

    def run_names(self, wanted: Callable[[str], bool] = bool, limit: int = sys.maxsize) -> list[str]:
        """The first `limit`, in order."""
        folders = list(filter(wanted, self.folders()))
        found: list[str] = []
        while folders and (room := limit - len(found)):
            some, folders = folders[:room], folders[room:]
            found += itertools.compress(some, each(self.is_run, some))
        return found

    def is_run(self, name: str) -> bool:
        """A job that crashed before its first save has made one too."""
        run = self.run(name)
        try:
            return bool(run.attempts() or run.commits() or jobs.starts(run.jobs()))
        except StoreError as error:
            # A volume's root has folders such as lost+found that are nobody's run.
            if error.cause == "refused":
                return False
            raise

    def deleted(self, name: str) -> DeletedIds:
        run = self.run(name)

        def read(which: CompactionName) -> CompactionRecord:
            if (found := self._cache(name).compactions.get(which)) is None:
                found = self._cache(name, adding=1).compactions[which] = run.compaction(which)
            return found

        return run.deleted(read=read)

    def listing(self, name: str, *, with_jobs: bool = True) -> Listing:
        run, cache = self.run(name), self._cache(name)
        # What is cached during the listing may be newer than it.
        described, late, attempts = list(cache.described), list(cache.late), list(cache.attempts)
        # In this order, a checkpoint that is deleted meanwhile is never dropped without its successor being seen.
        deleted, commits = self.deleted(name), run.commits()
        # Attempts and tags are written before the commits that need them, so they are listed after.
        (files, is_format_2), tags, metrics = run.attempts_and_format(), run.tag_entries(), run.metrics_entries()
        job_keys, unswept = run.jobs() if with_jobs else frozenset(), deleted.among(commits)
        listing = Listing(files, commits - unswept, tags, metrics, deleted, unswept, job_keys, is_format_2)
        _keep_only(cache.described, listing.commits, described)
        _keep_only(cache.late, metrics, late)
        _keep_only(cache.attempts, files, attempts)
        _keep_only(cache.compactions, deleted.names, list(cache.compactions))
        if with_jobs:
            _keep_only(cache.jobs, job_keys, list(cache.jobs))
        return listing

    def remember(self, name: str, commit: CommitRecord) -> Checkpoint:
        checkpoint, last = describe(commit), self._last_metadata
        # As text, since 1, 1.0 and True are equal.
        if (spelt := json.dumps(commit.metadata)) == json.dumps(last):
            checkpoint = checkpoint.model_copy(update={"metadata": last})
        else:
            self._last_metadata, self._metadata_bytes = checkpoint.metadata, self._metadata_bytes + len(spelt)
        cache = self._cache(name, adding=1)
        cache.attempts[commit.attempt.id], cache.described[commit.id] = commit.attempt, checkpoint
        return checkpoint

    def cached(self, name: str, id: str) -> Checkpoint | None:
        return self._cache(name).described.get(id)

    def described(self, name: str, id: str) -> Checkpoint:
        try:
            return self.cached(name, id) or self.remember(name, self.run(name).commit(id))
        except (Corrupt, NotFound) as error:
            problem = Problem(error=error.kind, message=str(error))
            return Checkpoint(id=id, step=names.step_of(id), status="failed", problem=problem)

    def late_record(self, name: str, entry: str) -> MetricsRecord:
        """Raises `Corrupt` or `NotFound`."""
        if (found := self._cache(name).late.get(entry)) is None:
            found = self._cache(name, adding=1).late[entry] = self.run(name).late_record(entry)
        return found

    def late_or_later(self, name: str, entry: str) -> MetricsRecord:
        """For a record that has gone since the listing, what the checkpoint's later ones say. Raises `Corrupt`."""
        with contextlib.suppress(NotFound):
            return self.late_record(name, entry)
        id, merged = entry.partition(".")[0], MetricsRecord(metrics={})
        for later in sorted(
            other for other in self.run(name).metrics_entries() if other > entry and other.startswith(id)
        ):
            late = self.late_or_later(name, later)
            merged = MetricsRecord(
                metrics=merged.metrics | late.metrics, mark=late.mark or merged.mark, files=merged.files | late.files
            )
        return merged

    def of_job(self, name: str, kind: type[J], entry: object, *, afresh: bool = False) -> J | None:
        """`None` if it is damaged or gone. A job's start changes until the job has ended, so read that `afresh`."""
        run = self.run(name)
        if (found := self._cache(name).jobs.get(str(entry))) is None or afresh:
            with contextlib.suppress(NotFound, Corrupt):
                found = self._cache(name, adding=1).jobs[str(entry)] = run.read(kind, run.job_key(entry))
        return found

    def attempt(self, name: str, attempt: str, commits: Collection[str]) -> AttemptRecord:
        if cached := self._cache(name).attempts.get(attempt):
            return cached
        try:
            self._cache(name, adding=1).attempts[attempt] = record = self.run(name).attempt(attempt)
            return record
        except (Corrupt, NotFound) as error:
            for id in (id for id in commits if names.attempt_of(id) == attempt):
                with contextlib.suppress(Corrupt, NotFound):
                    self.remember(name, commit := self.run(name).commit(id))
                    return commit.attempt
            raise Corrupt(
                f"the lineage of run {name!r} is broken: {error} Restore or roll back to a checkpoint by its id."
            ) from None

    def scores(self, name: str, metric: str, sources: Collection[str]) -> dict[str, float | None]:
        """A metric in each of these commits and metrics records. Those that are damaged are left out."""
        last, unsaved = self._cache(name).scores
        known = dict(last.values) if last and last.metric == metric else {}
        run = self.run(name)
        if sum(source not in known for source in sources) >= _MANY:
            with contextlib.suppress(NotFound, Corrupt):
                stored = run.read(ScoresRecord, run.scores_key)
                known |= stored.values if stored.metric == metric else {}

        def read(source: str) -> None:
            if names.is_checkpoint_id(source):
                if not (checkpoint := self.described(name, source)).problem:
                    known[source] = checkpoint.metrics.get(metric)
            else:
                with contextlib.suppress(Corrupt):
                    known[source] = self.late_or_later(name, source).metrics.get(metric)

        unsaved += len(each(read, [source for source in sources if source not in known]))
        values = {source: known[source] for source in sources if source in known}
        self._cache(name, adding=1).scores = ScoresRecord.model_construct(metric=metric, values=values), unsaved
        return values

    def save_scores(self, name: str) -> None:
        """Spare the next process the reading that `scores` has done, if that was much."""
        record, unsaved = self._cache(name).scores
        if record and min(unsaved, len(record.values)) >= _MANY:
            self.run(name).write(self.run(name).scores_key, record)
            self._cache(name).scores = record, 0
