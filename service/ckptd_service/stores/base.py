"""What ckptd needs of a store: put, ranged get, list and delete, all strongly consistent."""

import abc
import base64
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckptd_common.limits import MAX_RECORD_BYTES

from ..errors import Corrupt, StoreError

# At once, in one process. The transfer engine goes beyond that with workers.
TRANSFERS = 8
RECORD_CALLS = 16
_FIRST_BYTES = 128 << 10
WRITE_BYTES = 512 << 10

Operation = Literal["list", "put", "get", "delete"]
# Of a call under way: it has moved its first bytes, or the store has turned a try away.
News = Literal["flowing", "throttled"]
# It is called in the calling thread.
Listener = Callable[[News], None]


class Caution(NamedTuple):
    """A rule of a bucket's own that bears on checkpoints."""

    message: str
    remedy: str
    # Whether what is written there can't be deleted again.
    keeps_all: bool = False


@dataclass(frozen=True)
class Body:
    """An object's bytes, which can be gone through more than once. A part lasts until the next is asked for."""

    size: int
    parts: Callable[[], Iterator[bytes | memoryview]]
    # If it is known already, which spares the store a pass over the bytes.
    crc32: int | None = None

    @classmethod
    def of(cls, data: bytes) -> "Body":
        return cls(len(data), lambda: iter([data]))

    def md5(self) -> str:
        """As the header Content-MD5 has it. It takes a pass over the bytes."""
        md5 = hashlib.md5(usedforsecurity=False)
        for part in self.parts():
            md5.update(part)
        return base64.b64encode(md5.digest()).decode()

    def sent(self, listener: Listener | None) -> Iterator[memoryview]:
        """The pass that sends it. A slow link must take each piece within the time that a write gets."""
        for number, part in enumerate(self.parts()):
            if listener and number == 1:
                listener("flowing")
            yield from (memoryview(part)[at : at + WRITE_BYTES] for at in range(0, len(part), WRITE_BYTES))


def fill(into: memoryview, read_into: Callable[[memoryview], int], listener: Listener | None) -> int:
    """Read until `into` is full or the source ends, and return the size."""
    done = 0
    while done < len(into) and (count := read_into(into[done:] if done or not listener else into[:_FIRST_BYTES])):
        if listener and not done:
            listener("flowing")
        done += count
    return done


class Store(abc.ABC):
    """Methods are thread-safe. They raise `StoreError` when the store fails.

    Callers delete checkpoints and begin runs anew on what they are told. So only a whole answer that is the store's
    own may become a success, a `NotFound`, a short read, or a listing that lacks a key.
    """

    url: str
    # Whether `put` has a use for a body's CRC32.
    wants_crc32 = False
    # The store may turn away a write that comes sooner than this after the last to its key.
    rewrite_seconds = 0.0

    @abc.abstractmethod
    def put(self, key: str, body: Body) -> None:
        """Write a whole object, durably. Readers see the old object or the new one."""

    @abc.abstractmethod
    def get(self, key: str) -> bytes:
        """Read a record. Raises `NotFound` if there is no such object, and `Corrupt` if it is too large for one."""

    @abc.abstractmethod
    def read_into(self, key: str, offset: int, into: memoryview) -> int:
        """Read a range, and return its size, which is short at the object's end. Raises `NotFound`."""

    @abc.abstractmethod
    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        """The size of every object below `prefix`, which ends in a slash, by the rest of its key.

        A store may leave out those whose rest sorts at or before `after`.
        """

    @abc.abstractmethod
    def folders(self, prefix: str) -> Sequence[str]:
        """The names directly below `prefix` that may have objects below them."""

    @abc.abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """In any order. Missing objects are no error."""

    def discard_partial(self, prefix: str, older_than: float = 0) -> None:
        """Remove what unfinished writes have left below `prefix`, in a store where they leave anything.

        With `older_than`, only what has lain untouched for so many seconds.
        """
        return

    def sign_in(self) -> None:
        """Get credentials and a client ahead of the first call, which raises any error."""
        return

    def local_path(self, key: str) -> str | None:
        """The object's file, if it has one that a process on this host could read."""
        return None

    def diagnose(self, operation: Operation, key: str, error: StoreError) -> str | None:
        """A better remedy than the error's own, if further calls find one. They may write `key`."""
        return None

    def cautions(self, key: str) -> Iterator[Caution]:
        """Those that these credentials can see. `key` is an object that was just written."""
        return iter(())

    def _check_size(self, key: str, size: int) -> None:
        if size > MAX_RECORD_BYTES:
            raise Corrupt(f"{self.name(key)} is damaged: no record has {size} bytes.")

    def name(self, key: str) -> str:
        """How messages refer to an object."""
        return f"{self.url}/{key}"
