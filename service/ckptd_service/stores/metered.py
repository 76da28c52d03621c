"""Wraps a store to count its calls, and to keep its upload rate and its last error."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from .. import counters
from ..errors import StoreError
from .base import Body, Store

_UPLOADS_AVERAGED = 128


class MeteredStore(Store):
    def __init__(self, inner: Store) -> None:
        self.url = inner.url
        self.uploaded_bytes = 0
        # With its time. It stays after the store has recovered.
        self.last_error: tuple[str, float] | None = None
        self._inner = inner
        self._lock = threading.Lock()
        self._uploading = 0
        self._accounted_until = 0.0
        # Each upload's size, and its part of the time in which any was under way.
        self._uploads: deque[tuple[int, float]] = deque(maxlen=_UPLOADS_AVERAGED)

    @property
    def upload_rate(self) -> float | None:
        """In bytes a second, of the last uploads, idle time aside."""
        with self._lock:
            seconds = sum(seconds for _, seconds in self._uploads)
            return sum(size for size, _ in self._uploads) / seconds if seconds else None

    @contextlib.contextmanager
    def _call(self, operation: str) -> Iterator[None]:
        began, outcome = time.monotonic(), "ok"
        try:
            yield
        except StoreError as error:
            self.last_error, outcome = (str(error), time.time()), "error"
            raise
        finally:
            counters.store_requests.labels(operation, outcome).inc()
            counters.store_duration.labels(operation).observe(time.monotonic() - began)

    def put(self, key: str, body: Body) -> None:
        with self._lock:
            if not self._uploading:
                self._accounted_until = time.monotonic()
            self._uploading += 1
        size = 0
        try:
            with self._call("put"):
                self._inner.put(key, body)
            size = body.size
        finally:
            counters.store_bytes.labels("written").inc(size)
            with self._lock:
                now = time.monotonic()
                self._uploads.append((size, now - self._accounted_until))
                self._uploading, self._accounted_until = self._uploading - 1, now
                self.uploaded_bytes += size

    def get(self, key: str) -> bytes:
        with self._call("get"):
            data = self._inner.get(key)
        counters.store_bytes.labels("read").inc(len(data))
        return data

    def read_into(self, key: str, offset: int, into: memoryview) -> int:
        with self._call("get"):
            size = self._inner.read_into(key, offset, into)
        counters.store_bytes.labels("read").inc(size)
        return size

    def list(self, prefix: str) -> dict[str, int]:
        with self._call("list"):
            return self._inner.list(prefix)

    def folders(self, prefix: str) -> Sequence[str]:
        with self._call("list"):
            return self._inner.folders(prefix)

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            with self._call("delete"):
                self._inner.delete(keys)

    def discard_partial(self, prefix: str) -> None:
        self._inner.discard_partial(prefix)

    def local_path(self, key: str) -> str | None:
        return self._inner.local_path(key)
