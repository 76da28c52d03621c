"""Copies a run, or one checkpoint, to another store or another name. It deletes no checkpoint there.

Ids stay as they are, so a second copy finds what the first has done. A checkpoint's commit comes after all else of it.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from ckptd_common import names
from ckptd_common.names import step_of

from ..core import jobs, records
from ..core.models import Copied
from ..core.records import CommitRecord, IndexRecord, Pack, StoredChunk
from ..errors import Corrupt, Deleted, NotFound
from ..stores import RECORD_CALLS, TRANSFERS, Body
from ..stores.parallel import each
from . import holds
from .commits import find_commit
from .copies import CopyRecord, record_in
from .copy_labels import Labels
from .copy_lineage import Lineage, check_target, refusal
from .copy_packs import PackCopier
from .history import History
from .run import owner_of

# Is told, from any thread, the bytes just copied and the bytes in all.
OnProgress = Callable[[int, int], None]


class _Copy:
    def __init__(
        self, source: History, target: History, only: str | None, last: CopyRecord | None, on_progress: OnProgress
    ) -> None:
        self._source, self._from = source, source.run
        self._target, self._to = target, target.run
        self._only = only
        self._on_progress = on_progress
        self._packs = PackCopier(self._from, self._to, lambda size: on_progress(size, self._total))
        self._total = 0
        self.copied: list[str] = []
        self.left_out: dict[str, str] = {}
        self.damaged: dict[str, str] = {}
        # The checkpoints whose objects the copied ones use.
        self._owners: set[str] = set()
        self._record = last
        self._labels = Labels(source, target, last, self._put)
        self._lineage = Lineage(source, target)
        self._lacking = [] if only in target.listing.deleted else self._lineage.lacking(only)
        self._has_attempts = False

    @property
    def written_bytes(self) -> int:
        return self._packs.written_bytes + self._labels.written_bytes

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

    def note_copied(self) -> None:
        """Write down what has come from the source, and the attempts that are about to."""
        attempts, labels = self._target.attempts.union(self._lacking), self._labels
        record = CopyRecord(source=self._from.place, attempts=attempts, tags=labels.tags, late=labels.late)
        if record != self._record:
            self._put(self._to.copy_key, records.encode(record))
            self._record = record

    def attempts(self) -> None:
        """They move the target's line, so they come as late as can be: just before the first commit."""
        if self._has_attempts:
            return
        if foreign := self._to.attempts() - self._target.attempts - self._source.attempts:
            raise refusal(self._target, f"has just gone on by itself, in attempt {max(foreign)}")

        def copy(attempt: str) -> None:
            # A commit has a copy of a record that is damaged.
            data = records.encode(self._lineage.record(self._source.attempt(attempt)))
            for key in self._to.attempt_keys(attempt):
                self._put(key, data)

        self.note_copied()
        # A target that is in use must never have an attempt without its parent.
        each(copy, self._lacking, 1 if self._target.durable else RECORD_CALLS)
        self._has_attempts = True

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

    def _copy_checkpoint(self, original: CommitRecord) -> None:
        commit = original.model_copy(update={"attempt": self._lineage.record(original.attempt)})
        if is_branch := bool(self._only) and self._from.name != self._to.name:
            origin = names.Origin(self._from.name, commit.id, step_of(commit.id))
            own = {**commit.metadata.get(names.OWN_KEY, {}), names.ORIGIN_KEY: origin._asdict()}
            commit = commit.model_copy(update={"metadata": commit.metadata | {names.OWN_KEY: own}})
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
        self.attempts()
        self._labels.copy_late(id)
        if self._only and commit.older_packs:
            self._commit_alone(commit, indexes, sum(pack.size for pack in by_name.values()))
        else:
            each(self._copy_record, [self._from.index_key(id, *entry) for entry in enumerate(commit.indexes)])
            if commit.attempt.parent == original.attempt.parent and not is_branch:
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
        """For a checkpoint that the target has already."""
        try:
            with contextlib.suppress(NotFound):
                self._labels.copy_late(id)
        except Corrupt as error:
            self.damaged[id] = str(error)

    def _copy_deletions(self) -> None:
        """Without its tombstone, the objects of a deleted checkpoint would stay for ever."""
        before = self._target.listing.commits
        for commit in filter(None, each(functools.partial(find_commit, self._to), before)):
            self._owners.update(map(owner_of, commit.older_packs))
        gone = self._from.deleted().among(self._owners) - before - set(self.copied)
        gone -= self._target.listing.deleted.among(gone)
        each(lambda id: self._to.touch(self._to.tombstone_key(id)), gone)

    def _copy_jobs(self) -> None:
        """One that has not ended would seem to be running in the copy."""
        keys = self._source.listing.jobs
        ids = {start.id for start in jobs.starts(keys) if not jobs.ending_of(start.id, keys)}
        running = {key for key in keys if key.partition(".")[0] in ids}
        for name in sorted(keys - running - self._target.listing.jobs, reverse=True):
            with contextlib.suppress(Corrupt, NotFound):
                self._copy_record(self._from.job_key(name))

    def finish(self) -> str | None:
        """Write what refers to the checkpoints, and return the target's latest."""
        self.attempts()
        if not self._only:
            self._copy_deletions()
            self._copy_jobs()
        now = History.stored(self._target.catalog, self._target.name)
        self._labels.copy_tags(now, set(self.copied), self._only)
        self.note_copied()
        if latest := next(now.line(now.durable), None):
            self._to.set_hint(latest)
        return latest


def copy(source: History, target: History, only: str | None, on_progress: OnProgress) -> Copied:
    """Copy the checkpoint `only`, or all. One that is damaged does not keep the others from being copied.

    Raises `Deleted`, having written nothing, if retention has taken the first one since `source` was listed.
    """
    last = record if (record := record_in(target.run)) and record.source == source.run.place else None
    check_target(source, target, last.attempts if last else None)
    ids = {only} if only else set(source.durable)
    if not ids:
        raise NotFound(f"run {source.name!r} has no durable checkpoints yet, so there is nothing to copy.")
    deleted = target.listing.deleted.among(ids)
    if deleted and (latest := next(source.line(source.durable), "")) in deleted:
        raise refusal(target, f"has deleted step {step_of(latest)}, which is now the latest of {source.name!r}")
    work = _Copy(source, target, only, last, on_progress)
    work.left_out = dict.fromkeys(sorted(deleted), "it has been deleted there")
    there = sorted(ids & target.durable)
    present = [commit.id for commit in each(functools.partial(find_commit, target.run), there) if commit]
    # The line's newest first, so that a copy that is cut off never has an older one as its latest.
    line = [only] if only else list(source.line(ids))
    wanted = ids.difference(present, deleted)
    todo = [id for id in dict.fromkeys([*line, *sorted(ids, reverse=True)]) if id in wanted]
    with holds.reading(source.run, todo[0]) if todo else contextlib.nullcontext():
        work.measure(todo)
        if todo and not target.durable:
            # Until its commit is there, a job that is started on the copy then refuses to begin from nothing.
            target.run.set_hint(todo[0])
            work.attempts()
        while todo and not work.copied:
            work.checkpoint(todo.pop(0))
    # The others come in the order of saving, as a follower of the copy expects them.
    for id in sorted(todo):
        work.checkpoint(id)
    for id in sorted((source.durable & target.durable) - wanted):
        work.late_records(id)
    return Copied(
        latest=work.finish(),
        run=target.name,
        store=target.catalog.store.url,
        copied=tuple(sorted(work.copied)),
        present=tuple(present),
        left_out=work.left_out,
        damaged=work.damaged,
        written_bytes=work.written_bytes,
    )
