"""The leader's writes: the attempt's record, and the hold and the commit around each flush."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ckptd_common.names import attempt_after, attempt_of

from ..core.holds import FlushHold
from ..core.lineage import earlier_twin
from ..core.messages import Commit, Layout
from ..core.records import AttemptRecord, CommitRecord
from ..core.tags import TagEntry
from ..errors import Corrupt, Deleted, NotFound, StoreError
from ..stores import Body
from ..stores.parallel import both, each
from . import holds
from .run import StoredRun, owner_of


def successor(stored: Iterable[str], attempt: str) -> str | None:
    """The attempt that fences this one, if there is one."""
    return max((other for other in stored if other > attempt), default=None)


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


def hold_base(run: StoredRun, id: str, base: str, *, is_committed: bool) -> bool:
    """Keep prunes away from what such an upload builds on. Returns whether it may build on it."""
    run.touch(run.hold_key(FlushHold(base, id)))
    try:
        holds.check(run, base, patient=False)
    except (Deleted, holds.Contested):
        return False
    # The base's commit protects what it uses.
    return not is_committed or find_commit(run, base) is not None


def drop_older_tags(run: StoredRun, id: str, tags: tuple[str, ...]) -> None:
    """Once the checkpoint is durable, remove the entries that its tags override. A failure here is harmless."""
    if tags:
        older = (e for e in run.tag_entries() if e.name in tags and e < TagEntry.of_save(e.name, id))
        run.store.delete([run.tag_key(entry) for entry in older])


@dataclass
class _Flush:
    holds: set[FlushHold] = field(default_factory=set)
    # As OWNER/DIGEST, once the store has it.
    layout: str | None = None
    # Whether no later flush can use an earlier object without this one using it too.
    in_order: bool = False
    is_committed: bool = False


@dataclass
class Confirmed:
    """What a leader learns as it makes sure of a commit."""

    # The attempt that fences this one.
    successor: str | None = None
    # A failure of the steps that the checkpoint does not depend on.
    trouble: StoreError | None = None


class Commits:
    """One leader's commits to one attempt. An `adopted` attempt had another leader.

    One thread may begin flushes while another commits earlier ones.
    """

    def __init__(self, run: StoredRun, attempt: AttemptRecord, *, adopted: bool = False) -> None:
        self._run = run
        self._attempt = attempt.model_copy(update={"home": run.place})
        self._adopted = adopted
        self._registered = False
        # The newest flush that an earlier leader began, and the newest that this one did.
        self._inherited: str | None = None
        self._newest = ""
        # The newest commit that is marked as in order. No flush may build on an earlier one.
        self._floor = ""
        # The flushes that are not committed, and that one.
        self._flushes: dict[str, _Flush] = {}
        self._hinted_at = -math.inf
        self._lock = threading.Lock()

    def register(self) -> str | None:
        """Write the attempt's record, which from then on keeps its parent from deletion.

        If another job from the same place has come first, this writes nothing, and returns that one's attempt.
        It likewise returns an id that fences this one if the run has been removed since it began.
        """
        id = self._attempt.id
        try:
            stored, was_removed = both(self._run.attempts, lambda: self._run.was_removed(id))
        except StoreError as error:
            raise StoreError(f"can't write to the run: {error}", error.cause, error.code) from error
        twin = attempt_after(id) if was_removed and id not in stored else earlier_twin(id, stored)
        # Its own record may be missing by damage.
        if twin and id not in map(attempt_of, self._run.commits()):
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

    def _flush(self, id: str) -> _Flush:
        with self._lock:
            return self._flushes.setdefault(id, _Flush())

    def _is_redone(self, id: str) -> bool:
        if self._inherited is None:
            found = [hold for hold in self._run.holds().flushes if attempt_of(hold.holder) == self._attempt.id]
            for hold in found:
                self._flush(hold.holder).holds.add(hold)
            committed = (id for id in self._run.commits() if attempt_of(id) == self._attempt.id)
            self._inherited = max([*(hold.holder for hold in found), *committed], default="")
        return self._adopted or id <= self._inherited

    def found(self, id: str) -> CommitRecord | None:
        """The checkpoint's commit, if an earlier leader has already written it. Raises `Deleted`."""
        if not self._is_redone(id):
            return None
        commit = find_commit(self._run, id)
        holds.check(self._run, id)
        return commit

    def take_over_holds(self, id: str) -> None:
        """Have the holds that nodes have written for this checkpoint removed with the flush's own."""
        self._flush(id).holds.update(hold for hold in self._run.holds().flushes if hold.holder == id)

    def begin(self, id: str, base: str | None, layout: Layout | None) -> str | None:
        """Start a flush, and place its layout. Returns `base` if it may build on that, which need not be committed."""
        run, flush, is_redone = self._run, self._flush(id), self._is_redone(id)
        with self._lock:
            flush.in_order, self._newest = not is_redone and id >= self._newest, max(id, self._newest)
            earlier = self._flushes.get(base or "")
            if not (base and earlier and earlier.in_order and self._floor <= base < id):
                base = earlier = None
            for other, passed_over in self._flushes.items():
                passed_over.in_order &= not (base and base < other < id)
        flush.holds.add(hold := FlushHold(base or id, id))
        if base is None or earlier is None:
            _, flush.layout = both(lambda: run.touch(run.hold_key(hold)), lambda: self._put_layout(id, layout))
            return None
        run.touch(run.hold_key(hold))
        try:
            check = functools.partial(holds.check, run, base, patient=False)
            _, flush.layout = both(check, functools.partial(self._inherit_layout, base, earlier, layout))
        except (NotFound, Corrupt, holds.Contested):
            base = flush.layout = None
        flush.layout = flush.layout or self._put_layout(id, layout)
        return base

    def _put_layout(self, id: str, layout: Layout | None) -> str | None:
        if layout is None:
            return None
        self._run.store.put(self._run.layout_key(name := f"{id}/{layout.digest}"), Body.of(layout.data))
        return name

    def _inherit_layout(self, base: str, earlier: _Flush, layout: Layout | None) -> str | None:
        """The base's layout, if it will do. Raises if the base's commit is damaged, as that protects what it uses."""
        if earlier.is_committed:
            self._run.commit(base)
        if layout and earlier.layout and earlier.layout.endswith(layout.digest):
            # Reading it back keeps a damaged layout from passing to every later checkpoint.
            with contextlib.suppress(Corrupt):
                self._run.layout_bytes(earlier.layout)
                return earlier.layout
        return None

    def _used_by_rivals(self, record: CommitRecord, layout: Layout | None) -> set[str]:
        """What an earlier leader's version of this commit would use, as its write may still land."""
        run, used = self._run, set()

        def packs(rank_and_digest: tuple[int, str]) -> list[str]:
            with contextlib.suppress(Corrupt):
                return [pack.name for pack in run.index_named(record.id, *rank_and_digest).packs]
            return []

        indexes = {(found.rank, found.digest) for found in run.data(record.id) if found.rank is not None}
        for names in each(packs, indexes.difference(enumerate(record.indexes))):
            used.update(names)
        return used | self._layouts_below(record.id, layout.digest) if layout else used

    def _layouts_below(self, id: str, digest: str) -> set[str]:
        """The names under which a flush may have had this layout from its bases."""
        names = set()
        for base in {hold.base for hold in self._flush(id).holds} - {id}:
            commit = find_commit(self._run, base)
            names |= {f"{base}/{digest}", *(commit.older_packs if commit else self._layouts_below(base, digest))}
        return {name for name in names if name.endswith(digest)}

    def commit(self, commit: Commit) -> CommitRecord:
        """Write the tags and then the commit. It is durable only once `confirm` has returned."""
        run, record, id = self._run, commit.record, commit.record.id
        flush, rivals = self._flush(id), self._used_by_rivals(record, commit.layout) if self._is_redone(id) else ()
        layout = flush.layout or self._put_layout(id, commit.layout)
        used = {*record.older_packs, *filter(None, [layout]), *rivals}
        older = tuple(sorted(name for name in used if owner_of(name) != id))
        with self._lock:
            self._floor = max(self._floor, id) if flush.in_order else self._floor
            changes = {"layout": layout, "older_packs": older, "in_order": flush.in_order}
        attempt = record.attempt.model_copy(update={"home": run.place})
        record = record.model_copy(update=changes | {"attempt": attempt})
        each(lambda name: run.stamp(run.tag_key(TagEntry.of_save(name, id))), commit.tags)
        run.write(run.commit_key(id), record)
        self._write_attempt()
        return record

    def _set_hint(self, id: str) -> None:
        self._run.set_hint(id)
        self._hinted_at = time.monotonic()

    def confirm(self, id: str, *, is_latest: bool) -> Confirmed:
        """Make sure that no prune has deleted the upload, and meanwhile tidy up after it. Raises `Deleted`."""
        run, flush, done = self._run, self._flush(id), Confirmed()

        def unless_it_fails(step: Callable[[], None]) -> None:
            try:
                step()
            except StoreError as error:
                done.trouble = error

        def look_for_successor() -> None:
            done.successor = successor(attempts := run.attempts(), self._attempt.id)
            # The run may have been removed under its job.
            if not (done.successor or self._attempt.id in attempts):
                run.write(run.attempt_key(self._attempt.id), self._attempt)

        def tidy() -> None:
            steps = [lambda: run.store.delete([run.hold_key(hold) for hold in flush.holds])]
            # Where the hint would be throttled, and so hold up a backlog, a later flush that has begun writes it.
            can_wait = id < self._newest and time.monotonic() < self._hinted_at + run.store.rewrite_seconds
            if is_latest and not (done.successor or done.trouble or can_wait):
                steps.append(lambda: self._set_hint(id))
            each(unless_it_fails, steps)

        # These are the two steps of `holds.check`.
        is_contested, _ = both(lambda: holds.contested_until(run, id), lambda: unless_it_fails(look_for_successor))
        if is_contested:
            holds.check(run, id)
        if both(lambda: run.is_deleted(id), tidy)[0]:
            raise holds.deleted(run, id)
        with self._lock:
            flush.is_committed = True
            self._flushes = {at: one for at, one in self._flushes.items() if not one.is_committed or at == self._floor}
        return done
