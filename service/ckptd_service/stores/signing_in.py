"""Lets one thread fetch credentials while the others wait."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class OneAtATime:
    """A look for credentials can take many seconds to fail. Those who waited for it share its error."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def run(self, work: Callable[[], T]) -> T:
        before = self._error
        with self._lock:
            if self._error is not None and self._error is not before:
                raise self._error
            try:
                return work()
            except Exception as error:
                self._error = error
                raise
