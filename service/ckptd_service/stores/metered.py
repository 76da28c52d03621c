"""Counts the calls to a store, and keeps its upload rate and its last error."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from .. import counters
from ..errors import StoreError
from .base import Body, Store

_UPLOADS_AVERAGED = 512


class Meter:
    """Thread-safe. The transfer engine uses it too, for calls that its workers make."""

    def __init__(self) -> None:
        self.uploaded_bytes = 0
        # With its time. It stays after the store has recovered.
        self.last_error: tuple[str, float] | None = None
        self.succeeded_at = 0.0
        self._lock = threading.Lock()
        self._uploading = 0
        # When each call for records that is under way began.
        self._open: list[float] = []
        self._accounted_until = 0.0
        # Each upload's size, and its part of the time in which any was under way.
        self._uploads: deque[tuple[int, float]] = deque(maxlen=_UPLOADS_AVERAGED)

    @property
    def upload_rate(self) -> float | None:
        """In bytes a second, of the last uploads, idle time aside."""
        with self._lock:
            seconds = sum(seconds for _, seconds in self._uploads)
            return sum(size for size, _ in self._uploads) / seconds if seconds else None

    @property
    def silent_since(self) -> float | None:
        """Since when calls for records have waited, with no success. A shard's bytes may rightly take long."""
        with self._lock:
            return max(self._open[0], self.succeeded_at) if self._open else None

    @contextlib.contextmanager
    def awaiting_record(self) -> Iterator[None]:
        with self._lock:
            self._open.append(began := time.time())
        try:
            yield
        finally:
            with self._lock:
                self._open.remove(began)

    @contextlib.contextmanager
    def call(self, operation: str) -> Iterator[None]:
        began, outcome = time.monotonic(), "ok"
        try:
            yield
            self.succeeded_at = time.time()
        except StoreError as error:
            self.last_error, outcome = (str(error), time.time()), "error"
            raise
        finally:
            counters.store_requests.labels(operation, outcome).inc()
            counters.store_duration.labels(operation).observe(time.monotonic() - began)

    @contextlib.contextmanager
    def uploading(self) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with the object's size, once it is written."""
        with self._lock:
            if not self._uploading:
                self._accounted_until = time.monotonic()
            self._uploading += 1
        sizes: list[int] = []
        try:
            with self.call("put"):
                yield sizes.append
        finally:
            counters.bytes_written.inc(size := sum(sizes))
            with self._lock:
                now = time.monotonic()
                self._uploads.append((size, now - self._accounted_until))
                self._uploading, self._accounted_until = self._uploading - 1, now
                self.uploaded_bytes += size


class MeteredStore(Store):
    def __init__(self, inner: Store, meter: Meter) -> None:
        self.url = inner.url
        self.wants_crc32 = inner.wants_crc32
        self.rewrite_seconds = inner.rewrite_seconds
        self.inner = inner
        self._meter = meter

    def put(self, key: str, body: Body) -> None:
        with self._meter.awaiting_record(), self._meter.uploading() as note_size:
            self.inner.put(key, body)
            note_size(body.size)

    def get(self, key: str) -> bytes:
        with self._meter.awaiting_record(), self._meter.call("get"):
            data = self.inner.get(key)
        counters.bytes_read.inc(len(data))
        return data

    def read_into(self, key: str, offset: int, into: memoryview) -> int:
        with self._meter.call("get"):
            size = self.inner.read_into(key, offset, into)
        counters.bytes_read.inc(size)
        return size

    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        with self._meter.awaiting_record(), self._meter.call("list"):
            return self.inner.list(prefix, after)

    def folders(self, prefix: str) -> Sequence[str]:
        with self._meter.awaiting_record(), self._meter.call("list"):
            return self.inner.folders(prefix)

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            with self._meter.call("delete"):
                self.inner.delete(keys)

    def discard_partial(self, prefix: str, older_than: float = 0) -> None:
        self.inner.discard_partial(prefix, older_than)

    def local_path(self, key: str) -> str | None:
        return self.inner.local_path(key)
