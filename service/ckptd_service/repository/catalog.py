"""Lists a store's runs, and reads their records, each at most once."""

import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, TypeVar

from ckptd_proto import names

from ..core.models import Checkpoint, Problem
from ..core.records import AttemptRecord, CommitRecord, JobEndRecord, JobStartRecord, MetricsRecord, ScoresRecord
from ..core.tags import TagEntry
from ..errors import Corrupt, NotFound, StoreError
from ..stores import Store
from .parallel import each
from .run import StoredRun

J = TypeVar("J", JobStartRecord, JobEndRecord)

_CACHED_RECORDS = 50_000
_CACHED_METADATA_BYTES = 16 << 20
# With this many records to read, the stored cache of scores is worth its own request.
_MANY = 20


@dataclass(frozen=True)
class Listing:
    attempts: frozenset[str] = frozenset()
    # Without the deleted ones.
    commits: frozenset[str] = frozenset()
    tags: frozenset[TagEntry] = frozenset()
    metrics: frozenset[str] = frozenset()
    deleted: frozenset[str] = frozenset()
    # Deleted checkpoints whose commit is still there.
    unswept: frozenset[str] = frozenset()
    jobs: frozenset[str] = frozenset()


def describe(commit: CommitRecord) -> Checkpoint:
    return Checkpoint(
        id=commit.id,
        step=names.step_of(commit.id),
        status="durable",
        aliases=commit.aliases,
        metrics=commit.metrics,
        world_size=len(commit.indexes),
        nbytes=commit.nbytes,
        stored_bytes=commit.stored_bytes,
        saved_at=datetime.fromtimestamp(commit.saved_at, timezone.utc),
        health=commit.health,
        findings=commit.findings,
        baseline=commit.baseline,
        metadata=commit.metadata,
    )


class Catalog:
    """Thread-safe. It caches only what never changes once written."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._attempts: dict[tuple[str, str], AttemptRecord] = {}
        self._described: dict[tuple[str, str], Checkpoint] = {}
        self._late: dict[tuple[str, str], MetricsRecord] = {}
        self._of_jobs: dict[str, Any] = {}
        # Most saves of a job have the same metadata, which is then kept once.
        self._last_metadata: dict[str, Any] = {}
        self._metadata_bytes = 0
        # By run: the scores that were last asked for, and how many of them the stored cache lacks.
        self._scores: dict[str, tuple[ScoresRecord, int]] = {}

    def run(self, name: str) -> StoredRun:
        return StoredRun(self.store, name)

    def run_names(self, wanted: Callable[[str], bool] = bool, limit: int = sys.maxsize) -> list[str]:
        """The first `limit`, in order."""
        folders = list(filter(wanted, self.store.folders("")))
        found: list[str] = []
        while folders and (room := limit - len(found)):
            some, folders = folders[:room], folders[room:]
            found += itertools.compress(some, each(self._is_run, some))
        return found

    def _is_run(self, name: str) -> bool:
        try:
            if names.run_name(name) != name:
                return False
            return bool(self.run(name).attempts() or self.run(name).commits())
        except ValueError:
            return False
        except StoreError as error:
            # A volume's root has folders such as lost+found that are nobody's run.
            if error.cause == "refused":
                return False
            raise

    def listing(self, name: str, *, with_jobs: bool = True) -> Listing:
        run = self.run(name)
        # In this order, a checkpoint that is deleted meanwhile is never dropped without its successor being seen.
        deleted, commits = run.deleted(), run.commits()
        # Attempts and tags are written before the commits that need them, so they are listed after.
        attempts, tags, metrics = run.attempts(), run.tag_entries(), run.metrics_entries()
        jobs = run.jobs() if with_jobs else frozenset()
        return Listing(attempts, commits - deleted, tags, metrics, deleted, commits & deleted, jobs)

    def remember(self, name: str, commit: CommitRecord) -> Checkpoint:
        if len(self._described) >= _CACHED_RECORDS or self._metadata_bytes > _CACHED_METADATA_BYTES:
            self.clear()
        checkpoint, last = describe(commit), self._last_metadata
        # As text, since 1, 1.0 and True are equal.
        if (spelt := json.dumps(commit.metadata)) == json.dumps(last):
            checkpoint = checkpoint.model_copy(update={"metadata": last})
        else:
            self._last_metadata, self._metadata_bytes = checkpoint.metadata, self._metadata_bytes + len(spelt)
        self._attempts[name, commit.attempt.id] = commit.attempt
        self._described[name, commit.id] = checkpoint
        return checkpoint

    def clear(self) -> None:
        self._metadata_bytes = 0
        for cache in (self._described, self._attempts, self._late, self._scores):
            cache.clear()

    def forget(self, name: str, id: str) -> None:
        self._described.pop((name, id), None)

    def cached(self, name: str, id: str) -> Checkpoint | None:
        return self._described.get((name, id))

    def described(self, name: str, id: str) -> Checkpoint:
        try:
            return self.cached(name, id) or self.remember(name, self.run(name).commit(id))
        except (Corrupt, NotFound) as error:
            problem = Problem(error=error.kind, message=str(error))
            return Checkpoint(id=id, step=names.step_of(id), status="failed", problem=problem)

    def late_record(self, name: str, entry: str) -> MetricsRecord:
        """Raises `Corrupt`. One that went with its checkpoint since the listing is empty."""
        if (found := self._late.get((name, entry))) is None:
            if len(self._late) >= _CACHED_RECORDS:
                self._late.clear()
            try:
                found = self._late[name, entry] = self.run(name).late_record(entry)
            except NotFound:
                return MetricsRecord(metrics={})
        return found

    def of_job(self, name: str, kind: type[J], entry: object) -> J | None:
        """`None` if it is damaged or gone. Nothing depends on one, and its key says the most."""
        run = self.run(name)
        if (found := self._of_jobs.get(key := run.job_key(entry))) is None:
            if len(self._of_jobs) >= _CACHED_RECORDS // 10:
                self._of_jobs.clear()
            with contextlib.suppress(NotFound, Corrupt):
                found = self._of_jobs[key] = run.read(kind, key)
        return found

    def attempt(self, name: str, attempt: str, commits: Collection[str]) -> AttemptRecord:
        if cached := self._attempts.get((name, attempt)):
            return cached
        try:
            self._attempts[name, attempt] = record = self.run(name).attempt(attempt)
            return record
        except (Corrupt, NotFound) as error:
            for id in commits:
                if names.attempt_of(id) == attempt and not self.described(name, id).problem:
                    return self.run(name).commit(id).attempt
            raise Corrupt(
                f"the lineage of run {name!r} is broken: {error} Restore or roll back to a checkpoint by its id."
            ) from None

    def scores(self, name: str, metric: str, sources: Collection[str]) -> dict[str, float | None]:
        """A metric in each of these commits and metrics records. Those that are damaged are left out."""
        last, unsaved = self._scores.get(name, (None, 0))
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
                    known[source] = self.late_record(name, source).metrics.get(metric)

        unsaved += len(each(read, [source for source in sources if source not in known]))
        values = {source: known[source] for source in sources if source in known}
        self._scores[name] = ScoresRecord.model_construct(metric=metric, values=values), unsaved
        return values

    def save_scores(self, name: str) -> None:
        """Spare the next process the reading that `scores` has done, if that was much."""
        record, unsaved = self._scores.get(name, (None, 0))
        if record and min(unsaved, len(record.values)) >= _MANY:
            self.run(name).write(self.run(name).scores_key, record)
            self._scores[name] = record, 0
