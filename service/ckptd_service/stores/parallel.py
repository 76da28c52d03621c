"""Many small store calls at once."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .base import RECORD_CALLS

T = TypeVar("T")
R = TypeVar("R")


def each(work: Callable[[T], R], items: Collection[T], threads: int = RECORD_CALLS) -> list[R]:
    """The results, in order. After a failure, work that has not begun is dropped."""
    if len(items) <= 1:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads, thread_name_prefix="store") as pool:
        return list(pool.map(work, items))


def both(first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """Do two things at once, which then take one round trip."""
    with ThreadPoolExecutor(1, thread_name_prefix="store") as pool:
        other = pool.submit(second)
        return first(), other.result()
