"""Reads every byte that a run's checkpoints need, and finds which of them any damage affects."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from ckptd_common.names import attempt_of

from ..core.models import Damage, Verification
from ..core.records import CompactionRecord, IndexRecord, MetricsRecord, Record, StoredChunk
from ..errors import Corrupt, NotFound
from ..stores import TRANSFERS
from ..stores.parallel import each
from . import download
from .history import History

T = TypeVar("T")
R = TypeVar("R", bound=Record)


class _Check:
    def __init__(self, history: History) -> None:
        self._history = history
        self._run = history.run
        self._lock = threading.Lock()
        self.objects: set[str] = set()
        # By key: what is wrong, and the checkpoints that it affects.
        self.damage: dict[str, tuple[str, set[str]]] = {}
        self.chunks: dict[str, set[StoredChunk]] = defaultdict(set)
        self.part_sizes: dict[str, int] = {}
        self._users: dict[str, list[tuple[str, int, str]]] = defaultdict(list)
        self._layouts: dict[tuple[str, int], list[str]] = defaultdict(list)

    def note(self, key: str, error: Exception, ids: Iterable[str]) -> None:
        self.damage.setdefault(key, (str(error), set()))[1].update(ids)

    def record(self, key: str, read: Callable[[], T], ids: Iterable[str]) -> T | None:
        self.objects.add(key)
        try:
            return read()
        except (Corrupt, NotFound) as error:
            self.note(key, error, ids)
            return None

    def _unless_gone(self, kind: type[R], key: str) -> R | None:
        """Read a record that a newer one may have replaced since the listing."""
        with contextlib.suppress(NotFound):
            return self._run.read(kind, key)
        return None

    def compactions(self) -> None:
        run, listing = self._run, self._history.listing
        names = listing.deleted.names | listing.deleted.damaged
        for key in (key for name in names for key in run.compaction_keys(name)):
            self.record(key, functools.partial(self._unless_gone, CompactionRecord, key), [])
        if listing.is_format_2 and not (names or run.deleted().names):
            folder = f"{run.name}/deleted/compacted"
            self.note(folder, Corrupt(f"{run.store.name(folder)} is empty, though the run has been compacted."), [])

    def checkpoint(self, id: str) -> None:
        run = self._run
        for entry in self._history.late_entries.get(id, ()):
            key = run.metrics_key(entry)
            late = self.record(key, functools.partial(self._unless_gone, MetricsRecord, key), [id])
            for part in late.parts if late else ():
                data = self.record(run.part_key(id, part), functools.partial(run.part, id, part), [id])
                self.part_sizes[run.part_key(id, part)] = len(data or b"")
        if (commit := self.record(run.commit_key(id), lambda: run.commit(id), [id])) is None:
            return
        self._history.catalog.remember(run.name, commit)
        if commit.layout:
            with self._lock:
                self._layouts[commit.layout, len(commit.indexes)].append(id)
        for rank, digest in enumerate(commit.indexes):
            if index := self.record(run.index_key(id, rank, digest), functools.partial(run.index, commit, rank), [id]):
                with self._lock:
                    for pack in index.packs:
                        self._users[pack.name].append((id, rank, digest))
                    for chunk in index.chunks:
                        self.chunks[index.packs[chunk.pack].name].add(chunk._replace(pack=0))

    def layouts(self) -> None:
        for (name, ranks), ids in self._layouts.items():
            self.record(self._run.layout_key(name), functools.partial(self._run.checked_layout, name, ranks), ids)

    def attempt(self, attempt: str) -> None:
        run = self._run

        def read() -> None:
            try:
                run.attempt(attempt)
            except NotFound:
                # A compaction may have replaced it since the listing.
                if not run.deleted().compacted.record_of(attempt):
                    raise

        if attempt < self._history.listing.deleted.compacted.horizon:
            return
        self.record(run.attempt_key(attempt), read, [])
        if len(keys := run.attempt_keys(attempt)) > 1:
            # One that is missing is no damage: a crash may have come between the two writes.
            for key in filter(run.exists, keys):
                self.record(key, functools.partial(run.attempt_at, key, attempt), [])

    def pack(self, name: str, advance: Callable[[int], None]) -> None:
        bad: dict[int, Corrupt] = {}
        for chunk, damage in download.check_pack(self._run, name, self.chunks[name]):
            if damage:
                bad[chunk.offset] = damage
            advance(chunk.stored_size)
        self.objects.add(self._run.pack_key(name))
        if bad:
            affected = [user[0] for user in self._users[name] if self._uses(user, name, bad)]
            self.note(self._run.pack_key(name), bad[min(bad)], affected)

    def _uses(self, user: tuple[str, int, str], pack: str, offsets: Collection[int]) -> bool:
        index: IndexRecord | None = self.record(
            self._run.index_key(*user), lambda: self._run.index_named(*user), user[:1]
        )
        return not index or any(c.offset in offsets and index.packs[c.pack].name == pack for c in index.chunks)


def verify(history: History, only: str | None, on_progress: Callable[[int, int], None]) -> Verification:
    """Check one checkpoint, or all. `on_progress` is told the bytes just read and the bytes in all."""
    run, check = history.run, _Check(history)
    ids = {only} if only else set(history.durable)
    # The hint follows the commit, so it shows one that has gone missing.
    if not only and (hint := run.hint()):
        ids.add(hint)
    each(check.checkpoint, ids)
    check.layouts()
    with contextlib.suppress(Corrupt):
        missing = ids - history.listing.deleted.among(ids) - history.durable
        if not only and (lost := history.lost(missing)) and lost.problem:
            check.note(history.witness(lost.id), Corrupt(lost.problem.message), [])
    check.compactions()
    for attempt in {attempt_of(only)} if only else history.attempts:
        check.attempt(attempt)
    if not (only or check.damage):
        check.record(f"{run.name}/attempts", lambda: list(history.line(history.durable)), [])
    total = sum(chunk.stored_size for chunks in check.chunks.values() for chunk in chunks)
    each(lambda name: check.pack(name, lambda size: on_progress(size, total)), list(check.chunks), TRANSFERS)
    # It takes no holds, so retention may have been at work meanwhile.
    deleted = run.deleted().among(ids) if check.damage else frozenset()
    damage = [
        Damage(object=run.store.name(key), message=message, checkpoints=tuple(sorted(affected - deleted)))
        for key, (message, affected) in sorted(check.damage.items())
        if not affected or affected - deleted
    ]
    described = history.checkpoints((ids & history.durable) - deleted)
    return Verification(
        run=history.name,
        checkpoints=len(ids - deleted),
        objects=len(check.objects),
        nbytes=total + sum(check.part_sizes.values()),
        damage=tuple(damage),
        suspect={c.id: c.findings for c in described if c.health == "suspect"},
    )
