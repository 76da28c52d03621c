"""The keys by which readers, writers and deleters of a checkpoint learn of each other."""

import re
from collections.abc import Container
from typing import NamedTuple

from ckptd_proto.names import CHECKPOINT_PATTERN

_LEASE = re.compile(rf"({CHECKPOINT_PATTERN})\.([0-9]{{1,12}})\.([0-9a-f]{{8}})")
_FLUSH = re.compile(rf"({CHECKPOINT_PATTERN})\.flush\.({CHECKPOINT_PATTERN})")


class Lease(NamedTuple):
    """A reader's hold on a checkpoint, or a deleter's notice. It lapses, as its writer may crash."""

    checkpoint: str
    # In seconds since 1970.
    expiry: int
    token: str

    @classmethod
    def parse(cls, key: str) -> "Lease | None":
        match = _LEASE.fullmatch(key)
        return cls(match[1], int(match[2]), match[3]) if match else None

    def __str__(self) -> str:
        return f"{self.checkpoint}.{self.expiry}.{self.token}"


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


class Holds(NamedTuple):
    readers: frozenset[Lease]
    flushes: frozenset[FlushHold]

    def being_read(self, now: float) -> set[str]:
        return {lease.checkpoint for lease in self.readers if lease.expiry > now}

    def bases(self, ended: Container[str]) -> set[str]:
        """The checkpoints that unfinished flushes build on. `ended` are the committed and the deleted ones."""
        return {hold.base for hold in self.flushes if hold.holder not in ended and hold.base != hold.holder}
