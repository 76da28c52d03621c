"""One run's objects in a store: their keys, and reading and writing its records."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ckptd_common import names

from ..core import jobs, records
from ..core.compaction import Compacted, CompactionName, DeletedIds
from ..core.holds import CompactionIntent, DeleteIntent, FlushHold, FollowHold, Holds, Intent, ReadHold
from ..core.records import (
    AttemptRecord,
    CommitRecord,
    CompactionRecord,
    IndexRecord,
    MetricsRecord,
    Record,
    StampRecord,
)
from ..core.tags import TagEntry
from ..errors import Corrupt, NotFound, StoreError
from ..stores import Body, Store
from . import layouts

R = TypeVar("R", bound=Record)

_COPY = ".copy"
# The first release reads the highest attempt's record before it judges a run, so that is where it is turned away.
_FORMAT_2 = "999999-ffffffff"
# Within `deleted/`. It sorts after the tombstones, so a listing that misses one finds the record that has replaced it.
_COMPACTED = "compacted/"
_TRIES = 10
_DATA = re.compile(r"(?:([0-9]+)-|layout-)?([0-9a-f]{32})\.(?:json|pack)")
_METRICS = re.compile(rf"{names.CHECKPOINT_PATTERN}\.[0-9]{{6}}\.[0-9a-f]{{8}}")


class DataObject(NamedTuple):
    """A pack, an index or a layout."""

    key: str
    size: int
    digest: str
    # Set for an index.
    rank: int | None


def data_object(prefix: str, name: str, size: int) -> DataObject | None:
    """`None` for a file that ckptd did not write."""
    match = _DATA.fullmatch(name)
    return DataObject(prefix + name, size, match[2], int(match[1]) if match[1] else None) if match else None


def owner_of(pack: str) -> str:
    return pack.partition("/")[0]


@dataclass(frozen=True)
class StoredRun:
    store: Store
    name: str

    @property
    def place(self) -> str:
        """Stands for the store and the name together."""
        return records.digest(f"{self.store.url}/{self.name}".encode(errors="surrogateescape"))

    def attempt_key(self, attempt: str) -> str:
        return f"{self.name}/attempts/{attempt}.json"

    def attempt_keys(self, attempt: str) -> list[str]:
        """A rollback has no commits to keep a copy of its record, so it is written twice."""
        return [self.attempt_key(attempt), *[self.attempt_key(attempt + _COPY)] * names.is_rollback(attempt)]

    def removed_key(self, attempt: str) -> str:
        """It lies beside the runs, as it must outlast this one."""
        return f".removed/{self.name}/{attempt}"

    def commit_key(self, checkpoint: str) -> str:
        return f"{self.name}/commits/{checkpoint}.json"

    def index_key(self, checkpoint: str, rank: int, digest: str) -> str:
        return f"{self.name}/data/{checkpoint}/{rank}-{digest}.json"

    def pack_key(self, pack: str) -> str:
        return f"{self.name}/data/{pack}.pack"

    def layout_key(self, name: str) -> str:
        return f"{self.name}/data/{name.replace('/', '/layout-')}.json"

    def metrics_key(self, entry: str) -> str:
        return f"{self.name}/metrics/{entry}.json"

    def job_key(self, name: object) -> str:
        return f"{self.name}/jobs/{name}.json"

    def hold_key(self, hold: ReadHold | FlushHold | FollowHold) -> str:
        return f"{self.name}/holds/{hold}"

    def intent_key(self, intent: Intent) -> str:
        return f"{self.name}/deleting/{intent}"

    def tombstone_key(self, checkpoint: str) -> str:
        return f"{self.name}/deleted/{checkpoint}"

    def compaction_keys(self, name: CompactionName) -> list[str]:
        """Nothing else has what it holds, so it is written twice."""
        return [f"{self.name}/deleted/{_COMPACTED}{name}{copy}.json" for copy in ("", _COPY)]

    @property
    def format_2_key(self) -> str:
        return self.attempt_key(_FORMAT_2)

    @property
    def scores_key(self) -> str:
        return f"{self.name}/scores.json"

    @property
    def copy_key(self) -> str:
        return f"{self.name}/copy.json"

    def tag_key(self, entry: TagEntry) -> str:
        return f"{self.name}/tags/{entry}"

    @property
    def hint_key(self) -> str:
        return f"{self.name}/latest"

    def write(self, key: str, record: Record) -> None:
        self.store.put(key, Body.of(records.encode(record)))

    def stamp(self, key: str) -> None:
        self.write(key, StampRecord(written_at=time.time()))

    def touch(self, key: str) -> None:
        self.store.put(key, Body.of(b""))

    def was_removed(self, attempt: str) -> bool:
        return self.exists(self.removed_key(attempt))

    def exists(self, key: str) -> bool:
        try:
            self.store.get(key)
        except NotFound:
            return False
        return True

    def read(self, kind: type[R], key: str) -> R:
        return records.decode(kind, self.store.get(key), self.store.name(key))

    def bytes_named(self, key: str, digest: str) -> bytes:
        """Read an object that a record names by its digest."""
        try:
            data = self.store.get(key)
        except NotFound as error:
            raise Corrupt(str(error)) from None
        if records.digest(data) != digest:
            raise Corrupt(f"{self.store.name(key)} is damaged: it does not match its checksum.")
        return data

    def attempt_at(self, key: str, attempt: str) -> AttemptRecord:
        record = self.read(AttemptRecord, key)
        if record.id != attempt:
            raise Corrupt(f"{self.store.name(key)} holds the record of {record.id}.")
        return record

    def attempt(self, attempt: str) -> AttemptRecord:
        first, *copies = self.attempt_keys(attempt)
        try:
            return self.attempt_at(first, attempt)
        except (Corrupt, NotFound):
            for key in copies:
                with contextlib.suppress(Corrupt, NotFound):
                    return self.attempt_at(key, attempt)
            raise

    def commit(self, checkpoint: str) -> CommitRecord:
        record = self.read(CommitRecord, self.commit_key(checkpoint))
        if record.id != checkpoint:
            raise Corrupt(f"{self.store.name(self.commit_key(checkpoint))} holds the commit of {record.id}.")
        return record

    def index(self, commit: CommitRecord, rank: int) -> IndexRecord:
        return self.index_named(commit.id, rank, commit.index_of(rank), commit)

    def index_named(
        self, checkpoint: str, rank: int, digest: str, commit: CommitRecord | None = None, data: bytes = b""
    ) -> IndexRecord:
        """`data` spares the read, if the caller has its bytes and has verified them."""
        key = self.index_key(checkpoint, rank, digest)
        index = records.decode(IndexRecord, data or self.bytes_named(key, digest), self.store.name(key))
        if (index.shard.checkpoint, index.shard.rank) != (checkpoint, rank):
            raise Corrupt(f"{self.store.name(key)} holds the index of another shard.")
        if commit and sum(chunk.size for chunk in index.chunks) > commit.nbytes:
            raise Corrupt(f"{self.store.name(self.commit_key(commit.id))} has a smaller size than rank {rank}'s shard.")
        return index

    def layout_bytes(self, name: str) -> bytes:
        """Raises `Corrupt`. It parses nothing, which for a large job would take seconds."""
        return self.bytes_named(self.layout_key(name), name.partition("/")[2])

    def checked_layout(self, name: str, world_size: int, data: bytes = b"") -> bytes:
        """The record's body. `data` is as in `index_named`."""
        return layouts.checked(data or self.layout_bytes(name), self.store.name(self.layout_key(name)), world_size)

    def part_key(self, checkpoint: str, digest: str) -> str:
        """A part of a file that was added to a checkpoint. It is a pack, so it goes when the checkpoint does."""
        return self.pack_key(f"{checkpoint}/{digest}")

    def part(self, checkpoint: str, digest: str) -> bytes:
        return self.bytes_named(self.part_key(checkpoint, digest), digest)

    def late_record(self, entry: str) -> MetricsRecord:
        return self.read(MetricsRecord, self.metrics_key(entry))

    def compaction(self, name: CompactionName) -> CompactionRecord:
        """Raises `NotFound` if a newer one has replaced it."""
        first, copy = self.compaction_keys(name)
        try:
            return self.read(CompactionRecord, first)
        except Corrupt:
            with contextlib.suppress(Corrupt, NotFound):
                return self.read(CompactionRecord, copy)
            raise
        except NotFound:
            return self.read(CompactionRecord, copy)

    def is_deleted(self, checkpoint: str) -> bool:
        return checkpoint in self.deleted(since=checkpoint)

    def set_hint(self, checkpoint: str) -> None:
        self.store.put(self.hint_key, Body.of(f"{checkpoint}\n".encode()))

    def hint(self) -> str | None:
        """The id in `latest`. It only ever serves as evidence that the run had a checkpoint."""
        try:
            text = self.store.get(self.hint_key).decode(errors="replace").strip()
        except (NotFound, Corrupt):
            return None
        return text if names.is_checkpoint_id(text) else None

    def _stems(self, folder: str) -> Iterator[str]:
        return (key.removesuffix(".json") for key in self.store.list(f"{self.name}/{folder}/") if key.endswith(".json"))

    def attempts_and_format(self) -> tuple[frozenset[str], bool]:
        """The attempts that have records of their own, and whether the run is marked as format 2."""
        found = frozenset(filter(names.is_attempt_id, (stem.removesuffix(_COPY) for stem in self._stems("attempts"))))
        return found - {_FORMAT_2}, _FORMAT_2 in found

    def attempts(self) -> frozenset[str]:
        """Those that have records of their own, which the newest always do."""
        return self.attempts_and_format()[0]

    def commits(self) -> frozenset[str]:
        return frozenset(filter(names.is_checkpoint_id, self._stems("commits")))

    def tag_entries(self) -> frozenset[TagEntry]:
        return frozenset(filter(None, map(TagEntry.parse, self.store.list(f"{self.name}/tags/"))))

    def deleted(self, since: str = "", read: Callable[[CompactionName], CompactionRecord] | None = None) -> DeletedIds:
        """It may lack what comes before the id `since`. `read` takes the place of `compaction`, as a cache."""
        for _ in range(_TRIES):
            keys = self.store.list(f"{self.name}/deleted/", since[:-1])
            stems = (key.removesuffix(".json").removesuffix(_COPY) for key in keys if key.startswith(_COMPACTED))
            listed = filter(None, (CompactionName.parse(stem.removeprefix(_COMPACTED)) for stem in stems))
            wanted, found = frozenset(name for name in listed if name.reach >= since), {}
            try:
                for name in sorted(wanted):
                    # Without it, commits still tell which checkpoints exist. `ckptd verify` names the damage.
                    with contextlib.suppress(Corrupt):
                        found[name] = (read or self.compaction)(name)
            except NotFound:
                continue
            tombstones = frozenset(filter(names.is_checkpoint_id, keys))
            return DeletedIds(tombstones, Compacted(list(found.values())), frozenset(found), wanted.difference(found))
        raise StoreError(f"run {self.name!r} keeps changing. Try again.", "busy")

    def metrics_entries(self) -> frozenset[str]:
        """Each is "ID.SEQUENCE.TOKEN"."""
        return frozenset(filter(_METRICS.fullmatch, self._stems("metrics")))

    def jobs(self) -> frozenset[str]:
        return frozenset(filter(jobs.is_job_key, self._stems("jobs")))

    def holds(self) -> Holds:
        keys = self.store.list(f"{self.name}/holds/")
        return Holds(
            frozenset(filter(None, map(ReadHold.parse, keys))),
            frozenset(filter(None, map(FlushHold.parse, keys))),
            frozenset(filter(None, map(FollowHold.parse, keys))),
        )

    def intents(self) -> list[Intent]:
        found = (
            DeleteIntent.parse(key) or CompactionIntent.parse(key) for key in self.store.list(f"{self.name}/deleting/")
        )
        return [intent for intent in found if intent]

    def data_owners(self) -> frozenset[str]:
        return frozenset(filter(names.is_checkpoint_id, self.store.folders(f"{self.name}/data/")))

    def data_prefix(self, checkpoint: str) -> str:
        return f"{self.name}/data/{checkpoint}/"

    def data(self, checkpoint: str) -> list[DataObject]:
        """The objects that ckptd wrote for a checkpoint. Other files among them are not its business."""
        prefix = self.data_prefix(checkpoint)
        return list(filter(None, (data_object(prefix, name, size) for name, size in self.store.list(prefix).items())))
