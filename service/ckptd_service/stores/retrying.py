"""Repeats a call to a remote store that is busy or out of reach. No other layer repeats a single call."""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ..errors import StoreError
from .base import Body, Caution, Listener, Operation, Store
from .parallel import each

TRIES = 10
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
# From the first failure on. Tries that each end in a timeout would otherwise add up to many minutes.
_PATIENCE = 120.0

T = TypeVar("T")


class RetryingStore(Store):
    """Every call of a store is safe to repeat. A refusal is not repeated, as it would only come again."""

    def __init__(self, inner: Store, tries: int | None, listener: Listener | None = None) -> None:
        self.url = inner.url
        self.wants_crc32 = inner.wants_crc32
        self.rewrite_seconds = inner.rewrite_seconds
        self._listener = listener
        self._inner = inner
        self._tries = tries or TRIES

    def _call(self, call: Callable[[], T]) -> T:
        deadline, pause = None, _FIRST_PAUSE
        tries_left = itertools.count(self._tries - 1, -1)
        while True:
            try:
                return call()
            except StoreError as error:
                deadline = deadline or time.monotonic() + _PATIENCE
                if error.cause == "refused":
                    raise
                if self._listener:
                    self._listener("throttled")
                if not next(tries_left) or time.monotonic() > deadline:
                    raise
            # At random, so that calls that failed together do not all come back together.
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def put(self, key: str, body: Body) -> None:
        self._call(lambda: self._inner.put(key, body))

    def get(self, key: str) -> bytes:
        return self._call(lambda: self._inner.get(key))

    def read_into(self, key: str, offset: int, into: memoryview) -> int:
        return self._call(lambda: self._inner.read_into(key, offset, into))

    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        return self._call(lambda: self._inner.list(prefix, after))

    def folders(self, prefix: str) -> Sequence[str]:
        return self._call(lambda: self._inner.folders(prefix))

    def delete(self, keys: Sequence[str]) -> None:
        # A request that fails is repeated alone, or a long list might never get through a store that throttles.
        requests = [[key] for key in keys] if self._inner.deletes_one_by_one else [keys]
        each(lambda some: self._call(lambda: self._inner.delete(some)), requests)

    def discard_partial(self, prefix: str, older_than: float = 0) -> None:
        self._inner.discard_partial(prefix, older_than)

    def diagnose(self, operation: Operation, key: str, error: StoreError) -> str | None:
        return self._inner.diagnose(operation, key, error)

    def cautions(self, key: str) -> Iterator[Caution]:
        return self._inner.cautions(key)
