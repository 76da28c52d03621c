"""Stands in for a store that does not answer, so that a reader gets only what is cached, and never waits."""

from collections.abc import Sequence

from ..errors import StoreError
from .base import Body, Store


class OfflineStore(Store):
    def __init__(self, url: str, error: StoreError) -> None:
        self.url = url
        self._error = error

    def _failure(self) -> StoreError:
        return StoreError(str(self._error), self._error.cause)

    def put(self, key: str, body: Body) -> None:
        raise self._failure()

    def get(self, key: str) -> bytes:
        raise self._failure()

    def read_into(self, key: str, offset: int, into: memoryview) -> int:
        raise self._failure()

    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        raise self._failure()

    def folders(self, prefix: str) -> Sequence[str]:
        raise self._failure()

    def delete(self, keys: Sequence[str]) -> None:
        raise self._failure()
