"""The keys by which readers, writers and deleters of a checkpoint learn of each other."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from ckptd_common.names import CHECKPOINT_PATTERN

_FOLLOW = re.compile(rf"({CHECKPOINT_PATTERN})\.(after|only)\.([0-9]{{1,12}})\.([0-9a-f]{{8}})")
_FLUSH = re.compile(rf"({CHECKPOINT_PATTERN})\.flush\.({CHECKPOINT_PATTERN})")

E = TypeVar("E", bound="_Expiring")


@dataclass(frozen=True)
class _Expiring:
    """A key that stops counting after a while, as whoever wrote it may crash."""

    _KIND: ClassVar[str] = ""
    checkpoint: str
    # In seconds since 1970.
    expiry: int
    token: str

    @classmethod
    def parse(cls: type[E], key: str) -> E | None:
        match = re.fullmatch(rf"({CHECKPOINT_PATTERN}){re.escape(cls._KIND)}\.([0-9]{{1,12}})\.([0-9a-f]{{8}})", key)
        return cls(match[1], int(match[2]), match[3]) if match else None

    def __str__(self) -> str:
        return f"{self.checkpoint}{self._KIND}.{self.expiry}.{self.token}"


class ReadHold(_Expiring):
    """Says that a checkpoint is being read, and may not be deleted."""


class DeleteIntent(_Expiring):
    """Says that a deleter is about to decide on a checkpoint."""


class CompactionIntent(_Expiring):
    """Says that a compactor is about to write the record in this object, which covers no id above `checkpoint`."""

    _KIND = ".compaction"


Intent = DeleteIntent | CompactionIntent


class FlushHold(NamedTuple):
    """Keeps a base until the flush that builds on it has ended, and shows where a crash left data behind."""

    # The flush's own id if it has no base.
    base: str
    holder: str

    @classmethod
    def parse(cls, key: str) -> "FlushHold | None":
        match = _FLUSH.fullmatch(key)
        return cls(match[1], match[2]) if match else None

    def __str__(self) -> str:
        return f"{self.base}.flush.{self.holder}"


class FollowHold(NamedTuple):
    """Keeps from retention all that comes `after` a checkpoint, or `only` that one. It expires as a reader's does."""

    checkpoint: str
    reach: str
    expiry: int
    follower: str

    @classmethod
    def parse(cls, key: str) -> "FollowHold | None":
        match = _FOLLOW.fullmatch(key)
        return cls(match[1], match[2], int(match[3]), match[4]) if match else None

    def __str__(self) -> str:
        return ".".join(map(str, self))

    def covers(self, id: str) -> bool:
        return id > self.checkpoint if self.reach == "after" else id == self.checkpoint


class Holds(NamedTuple):
    readers: frozenset[ReadHold]
    flushes: frozenset[FlushHold]
    followers: frozenset[FollowHold] = frozenset()

    @property
    def expiring(self) -> list[ReadHold | FollowHold]:
        return [*self.readers, *self.followers]

    def followed(self, line: Iterable[str], now: float) -> list[str]:
        """Those of the line's checkpoints that a follower has yet to finish with."""
        live = [hold for hold in self.followers if hold.expiry > now]
        return [id for id in line if any(hold.covers(id) for hold in live)] if live else []

    def being_read(self, now: float) -> set[str]:
        return {hold.checkpoint for hold in self.readers if hold.expiry > now}

    def bases(self, unfinished: Container[str]) -> set[str]:
        """The checkpoints that these flushes build on."""
        return {hold.base for hold in self.flushes if hold.holder in unfinished and hold.base != hold.holder}
