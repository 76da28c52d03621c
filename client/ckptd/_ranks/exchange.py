"""Passes values among the ranks through torch's store, whose one thread must serve thousands of them."""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any

from .group import Store

# For all ranks together: as a wait begins, and once it has been long. A look costs the store some 20 µs.
_MOST_LOOKS_PER_SECOND, _FEWEST_LOOKS_PER_SECOND = 12_000, 2000
_SHORTEST_PAUSE, _LONG_PAUSE = 0.0005, 0.02
# Looking seldom adds at most this share to a wait.
_LATENESS = 0.2
# A look at a roll fetches all of it, and costs as much as one plain look for each so many ranks.
_RANKS_PER_LOOK = 16
_LONGEST_ENTRY = 400
_NOTHING = "?"


def poll(done: Callable[[], bool], seconds: float, lookers: int, closed: threading.Event | None = None) -> bool:
    """Whether `done` came true in time. `lookers` is how many ranks wait in the same way.

    A blocking wait would hold the connection that the process shares with NCCL, and would ignore Ctrl-C.
    """
    shortest = max(_SHORTEST_PAUSE, lookers / _MOST_LOOKS_PER_SECOND)
    longest = max(_LONG_PAUSE, lookers / _FEWEST_LOOKS_PER_SECOND)
    began, closed = time.monotonic(), closed or threading.Event()
    while not done():
        waited = time.monotonic() - began
        if waited >= seconds or closed.wait(min(longest, max(shortest, waited * _LATENESS), seconds - waited)):
            return False
    return True


def peek(store: Store, key: str) -> bytes:
    """The key's value, or nothing if it is not set. It takes one request, where `check` and `get` take three."""
    found = store.compare_set(key, _NOTHING, "")
    return b"" if found == _NOTHING.encode() else found


class Roll:
    """One value from each rank, as JSON. All are appended to one key, so that one request reads them."""

    def __init__(self, store: Store, key: str, size: int) -> None:
        self._store, self._key, self._size = store, key, size
        # By rank, as far as they have been read. Equal values are one object.
        self.values: dict[int, Any] = {}
        self._parsed: dict[bytes, Any] = {}
        self._read_to = 0

    def sign(self, rank: int, value: Any) -> None:
        entry = json.dumps(value)
        if len(entry) > _LONGEST_ENTRY:
            # Long values are lists of keys, which many ranks have in common.
            digest = hashlib.sha256(entry.encode()).hexdigest()[:32]
            if not self._store.check([f"{self._key}/{digest}"]):
                self._store.set(f"{self._key}/{digest}", entry)
            entry = f"#{digest}"
        # A FileStore would lose one of two equal lines, but no two ranks' are. torch's type stubs lack the call.
        self._store.append(self._key, f"{rank} {entry}\n")  # type: ignore[attr-defined]

    def read(self) -> list[int]:
        """Take in what has been added. Returns the ranks that are new."""
        data, new = peek(self._store, self._key), []
        for line in data[self._read_to :].splitlines():
            number, _, entry = line.partition(b" ")
            if entry not in self._parsed:
                is_apart = entry.startswith(b"#")
                whole = self._store.get(f"{self._key}/{entry[1:].decode()}") if is_apart else entry
                self._parsed[entry] = json.loads(whole)
            if (rank := int(number)) not in self.values:
                self.values[rank] = self._parsed[entry]
                new.append(rank)
        self._read_to = len(data)
        return new

    def is_full(self) -> bool:
        self.read()
        return len(self.values) == self._size

    @property
    def lookers(self) -> int:
        """What to tell `poll` where one rank waits for the roll."""
        return self._size // _RANKS_PER_LOOK

    def absent(self) -> list[int]:
        signed = {int(line.partition(b" ")[0]) for line in peek(self._store, self._key).splitlines()}
        return [rank for rank in range(self._size) if rank not in signed]
