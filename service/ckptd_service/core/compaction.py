"""What is left of a run's deleted checkpoints and old attempts once their own objects are gone. No I/O.

A compaction record only states what stays true for good, so any number of them can be read together.
"""

import bisect
import re
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptd_common.names import CHECKPOINT_PATTERN, attempt_of

from .records import AttemptRecord, CompactionRecord

# So many of the newest attempts are left as they are, as their jobs' buffers may still be flushing.
RECENT_ATTEMPTS = 8
# So many of the newest attempts that went back are kept. A copy needs them to tell what they have abandoned there.
_TURNS_KEPT = 32
_NAME = re.compile(rf"([0-9]{{12}})\.({CHECKPOINT_PATTERN})\.([0-9a-f]{{8}})")

Range = tuple[str, str]


class CompactionName(NamedTuple):
    # One more than those that it replaces, so that a listing under way sees it if it misses them.
    sequence: int
    # It covers no higher id, so a question about a newer checkpoint need not read it.
    reach: str
    token: str

    @classmethod
    def parse(cls, key: str) -> "CompactionName | None":
        match = _NAME.fullmatch(key)
        return cls(int(match[1]), match[2], match[3]) if match else None

    def __str__(self) -> str:
        return f"{self.sequence:012d}.{self.reach}.{self.token}"


def reach(record: CompactionRecord) -> str:
    return max([f"{record.horizon}-{0:012d}-0000", *(last for _, last in record.deleted)])


def _has_dropped(record: CompactionRecord, attempt: str) -> bool:
    return attempt < record.horizon and attempt not in record.attempts


def _joined(ranges: Iterable[Range], barriers: Collection[str] | None = None) -> list[Range]:
    """In order, with overlaps joined. Given `barriers`, so are neighbours in one attempt that have none between."""
    ordered = sorted(barriers or ())
    joined: list[Range] = []
    for first, last in sorted(ranges):
        start, end = joined[-1] if joined else ("", "")
        is_open = barriers is not None and bisect.bisect(ordered, end) == bisect.bisect(ordered, first)
        if first <= end or (is_open and attempt_of(end) == attempt_of(first)):
            joined[-1] = start, max(end, last)
        else:
            joined.append((first, last))
    return joined


class Compacted:
    """What some compaction records say together."""

    def __init__(self, records: Collection[CompactionRecord] = ()) -> None:
        self._records = records
        self.horizon = max((record.horizon for record in records), default="")
        self.attempts = {id: kept for r in records for id, kept in r.attempts.items() if not self.has_dropped(id)}
        self.ranges = _joined(pair for record in records for pair in record.deleted)

    def has_dropped(self, attempt: str) -> bool:
        """Whether the attempt is forgotten. All its checkpoints then count as deleted."""
        return any(_has_dropped(record, attempt) for record in self._records)

    def covers(self, id: str) -> bool:
        at = bisect.bisect(self.ranges, (id, "~"))
        return (at > 0 and id <= self.ranges[at - 1][1]) or self.has_dropped(attempt_of(id))

    def onward(self, position: str | None) -> str | None:
        """Where a line that has come to `position` goes on, past any dropped attempts."""
        while position and self.has_dropped(attempt := attempt_of(position)):
            position = self._parent_of_dropped(attempt)
        return position

    def _parent_of_dropped(self, attempt: str) -> str | None:
        if skips := [record.skips[attempt] for record in self._records if attempt in record.skips]:
            return min(skips)
        # Nothing continued it then. Whoever does now has restored from it, so it was most likely on the line.
        lines = (record.line for record in self._records if _has_dropped(record, attempt))
        return max((position for line in lines for position in line if position < attempt), default=None)

    def record_of(self, attempt: str) -> AttemptRecord | None:
        """For a dropped attempt it makes one up, which only leads on to the attempts before."""
        if not self.has_dropped(attempt):
            return self.attempts.get(attempt)
        return AttemptRecord(id=attempt, parent=self._parent_of_dropped(attempt), world_size=1, deliberate=True)


@dataclass(frozen=True)
class DeletedIds:
    """A run's deleted checkpoints. Compacted ranges also have ids that were never saved."""

    tombstones: frozenset[str] = frozenset()
    compacted: Compacted = field(default_factory=Compacted)
    # Those that `compacted` comes from, and those that could not be read.
    names: frozenset[CompactionName] = frozenset()
    damaged: frozenset[CompactionName] = frozenset()

    def __contains__(self, id: object) -> bool:
        return id in self.tombstones or (isinstance(id, str) and self.compacted.covers(id))

    def among(self, ids: Iterable[str]) -> frozenset[str]:
        return frozenset(filter(self.__contains__, ids)) if self.names else self.tombstones.intersection(ids)

    @property
    def named(self) -> frozenset[str]:
        """Those that are still known by their ids: they include the newest of each attempt that is not dropped."""
        return self.tombstones.union(*self.compacted.ranges)


def plan(
    deleted: DeletedIds, present: Set[str], attempts: Mapping[str, AttemptRecord], horizon: str, line: Iterable[str]
) -> CompactionRecord:
    """The record that replaces all of `deleted`.

    `present` are the ids that are not deleted and of which anything is known. `attempts` has every record below
    `horizon` that is not dropped yet, and `line` the positions at which the current line enters each attempt.
    """
    onward = deleted.compacted.onward
    fruitful = set(map(attempt_of, present))
    # By attempt: its parent, past the attempts that go. An attempt without one stays while another descends from it.
    parents: dict[str, str | None] = {}
    kept = {id for id in attempts if id >= horizon or id in fruitful}
    kept.update(sorted(id for id, attempt in attempts.items() if attempt.deliberate and attempt.parent)[-_TURNS_KEPT:])
    # By the first one, copies of this run are told from other runs.
    kept.update(sorted(attempts)[:1])
    for id in sorted(attempts):
        parent = onward(attempts[id].parent)
        if parent and (older := attempt_of(parent)) not in kept and older < horizon:
            parent = parents.get(older) or parent
        parents[id] = parent
    kept |= {attempt_of(parent) for id in kept if (parent := parents[id])} & attempts.keys()

    def stays(attempt: str) -> bool:
        return attempt in kept or attempt >= horizon

    ranges = [*deleted.compacted.ranges, *((id, id) for id in deleted.tombstones)]
    continued = ((attempts[id].parent, parents[id]) for id in sorted(kept))
    return CompactionRecord(
        horizon=horizon,
        deleted=tuple(pair for pair in _joined(ranges, present) if stays(attempt_of(pair[0]))),
        attempts={id: attempts[id] for id in sorted(kept)},
        skips={attempt_of(first): to for first, to in continued if first and to and not stays(attempt_of(first))},
        line=tuple(position for position in line if stays(attempt_of(position))),
    )
