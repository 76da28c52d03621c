"""Stands in for a store that does not answer, so that a reader gets only what is cached, and never waits."""

from typing import NoReturn

from ..errors import StoreError
from .base import Store


class OfflineStore(Store):
    def __init__(self, url: str, error: StoreError) -> None:
        self.url = url
        self._error = error

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise StoreError(str(self._error), self._error.cause)

    put = get = read_into = list = folders = delete = _fail
