"""Copies a run, or one checkpoint, to another store or another name. It only ever adds to the target.

Ids stay as they are, so a second copy finds what the first has done. A checkpoint's commit comes after all else of it.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from ckptd_proto.names import attempt_of

from ..core import lineage, records
from ..core.models import Copied
from ..core.records import AttemptRecord, CommitRecord, IndexRecord, Pack, StoredChunk
from ..errors import Corrupt, Deleted, NotFound, Protected
from ..stores import TRANSFERS, Body
from ..stores.parallel import each
from . import edits, holds
from .commits import find_commit
from .copy_packs import PackCopier
from .history import History
from .run import owner_of

# Is told the bytes done and the bytes in all.
OnProgress = Callable[[int, int], None]


def _check_target(source: History, target: History) -> None:
    """Two histories under one name would mix: a launch of either could become the latest."""
    is_related, compacted = bool(target.attempts & source.attempts), source.listing.deleted.compacted
    if foreign := [a for a in target.attempts - source.attempts if not (is_related and compacted.has_dropped(a))]:
        what = f"has gone on by itself, in attempt {max(foreign)}" if is_related else "is another run"
        raise Protected(
            f"run {target.name!r} in {target.catalog.store.url} {what}, so nothing was copied. "
            "Give the copy another name with --as."
        )


class _Copy:
    def __init__(self, source: History, target: History, only: str | None, on_progress: OnProgress) -> None:
        self._source, self._from = source, source.run
        self._target, self._to = target, target.run
        self._only = only
        self._on_progress = on_progress
        self._packs = PackCopier(self._from, self._to, self._advance)
        self._lock = threading.Lock()
        self._done = self._total = 0
        self.copied: list[str] = []
        self.left_out: dict[str, str] = {}
        self.damaged: dict[str, str] = {}
        # The checkpoints whose objects the copied ones use.
        self._owners: set[str] = set()
        # By attempt: its parent, as it has been written there.
        self._parents: dict[str, str | None] = {}

    @property
    def written_bytes(self) -> int:
        return self._packs.written_bytes

    def _advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            self._on_progress(self._done, max(self._done, self._total))

    def _name(self, name: str, id: str) -> str:
        """A checkpoint that is copied alone owns all that it uses, so that deleting it there frees all of it."""
        return f"{id}/{name.partition('/')[2]}" if self._only else name

    def _put(self, key: str, data: bytes) -> None:
        self._to.store.put(key, Body.of(data))
        if self._to.store.get(key) != data:
            raise Corrupt(f"{self._to.store.name(key)} differs from what was just written. Check that store.")

    def _copy_record(self, key: str) -> None:
        """Byte for byte, with any fields that a later release has added."""
        data = self._from.store.get(key)
        records.decode(records.Record, data, self._from.store.name(key))
        self._put(self._to.name + key.removeprefix(self._from.name), data)

    def _indexes(self, commit: CommitRecord) -> list[IndexRecord]:
        return each(functools.partial(self._from.index, commit), range(len(commit.indexes)))

    def measure(self, ids: Iterable[str]) -> None:
        packs: set[Pack] = set()
        for id in ids:
            with contextlib.suppress(Corrupt, NotFound):
                packs.update(pack for index in self._indexes(self._from.commit(id)) for pack in index.packs)
        self._total = sum(pack.size for pack in packs)
        self._on_progress(0, self._total)

    def attempts(self) -> None:
        """Those that a checkpoint descends from say where it is on the line, and hold the run's settings."""
        source = self._source
        wanted = {a for a, _ in lineage.ancestry(self._only, source.parent)} if self._only else source.attempts

        def copy(attempt: str) -> None:
            # A commit has a copy of a record that is damaged.
            record = source.attempt(attempt)
            if record.parent and attempt_of(record.parent) not in self._target.attempts:
                # The source may have dropped that attempt, and then neither store has its record.
                record = record.model_copy(update={"parent": source.parent(attempt)})
            self._parents[attempt] = record.parent
            data = records.encode(record)
            for key in self._to.attempt_keys(attempt):
                self._put(key, data)

        there = self._target.listing
        each(copy, [attempt for attempt in wanted - there.attempts if not there.deleted.compacted.has_dropped(attempt)])

    def checkpoint(self, id: str) -> None:
        try:
            with holds.reading(self._from, id):
                self._copy_checkpoint(self._from.commit(id))
        except (Corrupt, NotFound) as error:
            if isinstance(error, Deleted) or self._from.is_deleted(id):
                self.left_out[id] = "it was deleted during the copy"
            else:
                self.damaged[id] = str(error)
        else:
            self.copied.append(id)

    def _as_there(self, attempt: AttemptRecord) -> AttemptRecord:
        """A commit's copy of the record must have the parent that the record has, as readers take either."""
        parent = self._parents.get(attempt.id, attempt.parent)
        if attempt.id in self._target.attempts:
            with contextlib.suppress(Corrupt):
                parent = self._target.attempt(attempt.id).parent
        return attempt.model_copy(update={"parent": parent})

    def _copy_checkpoint(self, original: CommitRecord) -> None:
        commit = original.model_copy(update={"attempt": self._as_there(original.attempt)})
        id, indexes = commit.id, self._indexes(commit)
        chunks: dict[Pack, set[StoredChunk]] = defaultdict(set)
        for index in indexes:
            for chunk in index.chunks:
                chunks[index.packs[chunk.pack]].add(chunk._replace(pack=0))
        # Two packs of one name have the same bytes.
        by_name = {self._name(pack.name, id): pack for pack in chunks}
        each(lambda name: self._packs.copy(by_name[name], name, chunks[by_name[name]]), by_name, TRANSFERS)
        if commit.layout:
            data = self._from.layout_bytes(commit.layout)
            self._put(self._to.layout_key(self._name(commit.layout, id)), data)
        self.late_records(id)
        if self._only and commit.older_packs:
            self._commit_alone(commit, indexes, sum(pack.size for pack in by_name.values()))
        else:
            each(self._copy_record, [self._from.index_key(id, *entry) for entry in enumerate(commit.indexes)])
            if commit.attempt.parent == original.attempt.parent:
                self._copy_record(self._from.commit_key(id))
            else:
                self._put(self._to.commit_key(id), records.encode(commit))
            self._owners.update(map(owner_of, commit.older_packs))
        # A prune there may have taken the unfinished copy for what a crash left.
        holds.check(self._to, id)

    def _commit_alone(self, commit: CommitRecord, indexes: Collection[IndexRecord], size: int) -> None:
        def put(index: IndexRecord) -> str:
            packs = tuple(Pack(self._name(pack.name, commit.id), pack.size) for pack in index.packs)
            digest = records.digest(data := records.encode(index.model_copy(update={"packs": packs})))
            self._put(self._to.index_key(commit.id, index.shard.rank, digest), data)
            return digest

        changes = {
            "indexes": tuple(each(put, indexes)),
            "layout": commit.layout and self._name(commit.layout, commit.id),
            "older_packs": (),
            # Later ones, if they follow, still use what it had from earlier ones.
            "in_order": False,
            "stored_bytes": size,
        }
        self._put(self._to.commit_key(commit.id), records.encode(commit.model_copy(update=changes)))

    def late_records(self, id: str) -> None:
        entries: Iterable[str] = self._source.late_entries.get(id, ())
        try:
            self._copy_late(entries)
        except NotFound:
            # A newer record has replaced it since the listing.
            self._copy_late(entry for entry in self._from.metrics_entries() if entry.startswith(id))

    def _copy_late(self, entries: Iterable[str]) -> None:
        for entry in entries:
            if entry not in self._target.listing.metrics:
                self._copy_record(self._from.metrics_key(entry))

    def finish(self, ids: Collection[str]) -> None:
        """Write what refers to the checkpoints `ids`, which are in the target now."""
        source = self._source
        if not self._only:
            # Without its tombstone, the objects of a deleted checkpoint would stay for ever.
            before = self._target.listing.commits
            for commit in filter(None, each(functools.partial(find_commit, self._to), before)):
                self._owners.update(map(owner_of, commit.older_packs))
            gone = self._from.deleted().among(self._owners) - before - set(ids)
            gone -= self._target.listing.deleted.among(gone)
            each(lambda id: self._to.touch(self._to.tombstone_key(id)), gone)
            for name in source.listing.jobs - self._target.listing.jobs:
                with contextlib.suppress(Corrupt, NotFound):
                    self._copy_record(self._from.job_key(name))
        now = History.stored(self._target.catalog, self._target.name)
        for name, id in source.tags.items():
            if id in ids and now.tags.get(name) != id:
                edits.tag(now, name, id)
        if latest := next(now.line(now.durable), None):
            self._to.set_hint(latest)


def copy(source: History, target: History, only: str | None, on_progress: OnProgress) -> Copied:
    """Copy the checkpoint `only`, or all. One that is damaged does not keep the others from being copied."""
    _check_target(source, target)
    work = _Copy(source, target, only, on_progress)
    ids = {only} if only else set(source.durable)
    if not ids:
        raise NotFound(f"run {source.name!r} has no durable checkpoints yet, so there is nothing to copy.")
    work.left_out = dict.fromkeys(sorted(target.listing.deleted.among(ids)), "it has been deleted there")
    there = sorted(ids & target.durable)
    present = [commit.id for commit in each(functools.partial(find_commit, target.run), there) if commit]
    # The line's newest first, so that a copy that is cut off never has an older one as its latest.
    line = [only] if only else list(source.line(ids))
    wanted = ids.difference(present, work.left_out)
    todo = [id for id in dict.fromkeys([*line, *sorted(ids, reverse=True)]) if id in wanted]
    work.measure(todo)
    if todo and not target.durable:
        # Until its commit is there, a job that is started on the copy then refuses to begin from nothing.
        target.run.set_hint(todo[0])
    work.attempts()
    for id in todo:
        work.checkpoint(id)
    for id in present:
        with contextlib.suppress(NotFound):
            work.late_records(id)
    work.finish({*present, *work.copied})
    return Copied(
        run=target.name,
        store=target.catalog.store.url,
        copied=tuple(sorted(work.copied)),
        present=tuple(present),
        left_out=work.left_out,
        damaged=work.damaged,
        written_bytes=work.written_bytes,
    )
