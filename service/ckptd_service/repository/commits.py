"""The leader's writes: the attempt's record, and the hold and the commit around each flush."""

import contextlib

from ckptd_proto.names import attempt_of

from ..core.holds import FlushHold
from ..core.lineage import earlier_twin
from ..core.messages import Commit
from ..core.records import AttemptRecord, CommitRecord
from ..core.tags import TagEntry
from ..errors import Corrupt, Deleted, NotFound, StoreError
from ..stores import Body
from . import holds
from .parallel import each
from .run import StoredRun, owner_of


def successor(run: StoredRun, attempt: str) -> str | None:
    """The attempt that fences this one, if there is one."""
    newest = max(run.attempts(), default=attempt)
    return newest if newest > attempt else None


def find_commit(run: StoredRun, id: str) -> CommitRecord | None:
    try:
        return run.commit(id)
    except (NotFound, Corrupt):
        return None


def hold_for_upload(run: StoredRun, id: str) -> None:
    """Keep prunes away from an upload that no leader has asked for. Raises `Deleted` if one came first."""
    run.touch(run.hold_key(FlushHold(id, id)))
    if run.is_deleted(id):
        raise holds.deleted(run, id)


class Commits:
    """One leader's commits to one attempt, made one at a time. An `adopted` attempt had another leader."""

    def __init__(self, run: StoredRun, attempt: AttemptRecord, *, adopted: bool = False) -> None:
        self._run = run
        self._attempt = attempt
        self._adopted = adopted
        self._registered = False
        # The newest flush that an earlier leader began, and the newest that this one did.
        self._inherited: str | None = None
        self._newest = ""
        self._base: CommitRecord | None = None
        self._bases: dict[str, CommitRecord | None] = {}
        self._holds: dict[str, set[FlushHold]] = {}

    def register(self) -> str | None:
        """Write the attempt's record, which from then on keeps its parent from deletion.

        If another job from the same place has come first, this writes nothing, and returns that one's attempt.
        """
        try:
            twin = earlier_twin(self._attempt.id, self._run.attempts())
        except StoreError as error:
            raise StoreError(f"can't write to the run, as it {error}", error.cause, error.code) from error
        # Its own record may be missing by damage.
        if twin and self._attempt.id not in map(attempt_of, self._run.commits()):
            return twin
        parent = self._attempt.parent
        # If the parent is gone, the record would end the line in nothing. It then waits for the first commit.
        guard = holds.held(self._run, parent) if parent else contextlib.nullcontext()
        with contextlib.suppress(Deleted, holds.Contested), guard:
            self._write_attempt()
        return None

    def _write_attempt(self) -> None:
        if not self._registered:
            self._run.write(self._run.attempt_key(self._attempt.id), self._attempt)
            self._registered = True

    def _is_redone(self, id: str) -> bool:
        if self._inherited is None:
            found = [hold for hold in self._run.holds().flushes if attempt_of(hold.holder) == self._attempt.id]
            for hold in found:
                self._holds.setdefault(hold.holder, set()).add(hold)
            committed = (id for id in self._run.commits() if attempt_of(id) == self._attempt.id)
            self._inherited = max([*(hold.holder for hold in found), *committed], default="")
        return self._adopted or id <= self._inherited

    def found(self, id: str) -> CommitRecord | None:
        """The checkpoint's commit, if an earlier leader has already written it. Raises `Deleted`."""
        if not self._is_redone(id):
            return None
        commit = find_commit(self._run, id)
        holds.check(self._run, [id])
        return commit

    def begin(self, id: str) -> CommitRecord | None:
        """Start a flush, and return its base if it has one."""
        run = self._run
        self._newest = max(id, self._newest)
        base = self._base if self._base and self._base.id < id else None
        self._hold(FlushHold(base.id if base else id, id))
        if base:
            try:
                holds.check(run, [base.id], patient=False)
                run.commit(base.id)
            except (NotFound, Corrupt, holds.Contested):
                base = None
        self._bases[id] = base
        return base

    def _hold(self, hold: FlushHold) -> None:
        self._holds.setdefault(hold.holder, set()).add(hold)
        self._run.touch(self._run.hold_key(hold))

    def _place_layout(self, id: str, digest: str, data: bytes) -> str:
        if (base := self._bases.get(id)) and base.layout and base.layout.endswith(digest):
            # Reading it back keeps a damaged layout from passing to every later checkpoint.
            with contextlib.suppress(Corrupt):
                self._run.layout(base.layout)
                return base.layout
        self._run.store.put(self._run.layout_key(f"{id}/{digest}"), Body.of(data))
        return f"{id}/{digest}"

    def _used_by_rivals(self, record: CommitRecord) -> set[str]:
        """What an earlier leader's version of this commit would use, as its write may still land."""
        run, used = self._run, set()

        def packs(rank_and_digest: tuple[int, str]) -> list[str]:
            with contextlib.suppress(Corrupt):
                return [pack.name for pack in run.index_named(record.id, *rank_and_digest).packs]
            return []

        indexes = {(found.rank, found.digest) for found in run.data(record.id) if found.rank is not None}
        for names in each(packs, indexes.difference(enumerate(record.indexes))):
            used.update(names)
        for hold in self._holds.get(record.id, ()):
            if (base := find_commit(run, hold.base)) and base.layout:
                used.add(base.layout)
        return used

    def commit(self, commit: Commit) -> CommitRecord:
        """Write the layout, the tags and, last, the commit. Raises `Deleted`."""
        run, record, id = self._run, commit.record, commit.record.id
        redone = self._is_redone(id)
        layout = self._place_layout(id, *commit.layout) if commit.layout else None
        used = {*record.older_packs, *filter(None, [layout]), *(self._used_by_rivals(record) if redone else ())}
        older = tuple(sorted(name for name in used if owner_of(name) != id))
        in_order = not redone and id == self._newest
        record = record.model_copy(update={"layout": layout, "older_packs": older, "in_order": in_order})
        for name in commit.tags:
            run.stamp(run.tag_key(TagEntry.of_save(name, id)))
        run.write(run.commit_key(id), record)
        # A flush that has lost its base may have lost the whole run, with the attempt's record.
        self._registered &= self._base is None or self._bases.get(id) is not None
        self._write_attempt()
        # A concurrent prune may have deleted this upload, so check again.
        holds.check(run, [id])
        if in_order:
            self._base = record
        return record

    def tidy(self, id: str, tags: tuple[str, ...], *, is_latest: bool) -> None:
        """Drop the flush's holds and outdated tag entries, and update the hint. A failure here is harmless."""
        run = self._run
        self._bases.pop(id, None)
        keys = [run.hold_key(hold) for hold in self._holds.pop(id, ())]
        if is_latest:
            run.set_hint(id)
        for name in tags:
            keys += [run.tag_key(entry) for entry in run.tag_entries(name) if entry < TagEntry.of_save(name, id)]
        run.store.delete(keys)
