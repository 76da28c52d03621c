"""Tags as entries that are only ever added, so that a late or unfinished write can't move one back."""

import re
from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

from ckptd_common.names import CHECKPOINT_PATTERN

# The target of an entry that removes its tag.
REMOVED = "none"
_KEY = re.compile(rf"([^/]+)/({CHECKPOINT_PATTERN})\.([0-9]{{6}})\.({CHECKPOINT_PATTERN}|{REMOVED})")
_MAX_MOVE = 999_999


class TagEntry(NamedTuple):
    name: str
    # Entries of one name are ordered by `stamp`, then `move`.
    stamp: str
    move: int
    target: str

    @classmethod
    def of_save(cls, name: str, checkpoint: str) -> "TagEntry":
        return cls(name, checkpoint, 0, checkpoint)

    @classmethod
    def by_hand(cls, name: str, target: str, entries: Iterable["TagEntry"], ids: Iterable[str]) -> "TagEntry":
        """An entry that beats all `entries` and any tag of the saves `ids`, but not that of a later save."""
        stamp, move = max([*((e.stamp, e.move) for e in entries if e.name == name), *((id, 0) for id in ids)])
        if move == _MAX_MOVE:
            raise ValueError(f"the tag {name!r} has been moved {move} times since the last save, which is the limit.")
        return cls(name, stamp, move + 1, target)

    @classmethod
    def parse(cls, key: str) -> "TagEntry | None":
        match = _KEY.fullmatch(key)
        return cls(match[1], match[2], int(match[3]), match[4]) if match else None

    def __str__(self) -> str:
        return f"{self.name}/{self.stamp}.{self.move:06d}.{self.target}"


def _in_force(entries: Iterable[TagEntry], complete: Container[str]) -> dict[str, TagEntry]:
    return {entry.name: entry for entry in sorted(entries) if entry.target == REMOVED or entry.target in complete}


def current(entries: Iterable[TagEntry], complete: Container[str]) -> dict[str, str]:
    """Each tag names the target of its last entry whose target is complete."""
    return {name: entry.target for name, entry in _in_force(entries, complete).items() if entry.target != REMOVED}


def overridden(entries: Collection[TagEntry], durable: Container[str]) -> list[TagEntry]:
    """The entries that come before the one in force."""
    in_force = _in_force(entries, durable)
    return [entry for entry in entries if entry < in_force.get(entry.name, entry)]


def protected(entries: Collection[TagEntry], durable: Container[str]) -> dict[str, str]:
    """The checkpoints that a tag names, or will name once they are durable, each with one such tag."""
    in_force = _in_force(entries, durable)
    return {entry.target: entry.name for entry in entries if entry >= in_force.get(entry.name, entry)}
