"""The places where checkpoints become durable."""

from collections.abc import Callable

from ckptd_proto import schemes

from .base import RECORD_CALLS, TRANSFERS, Body, Operation, Store
from .folder import FolderStore
from .retrying import RetryingStore

__all__ = ["RECORD_CALLS", "TRANSFERS", "Body", "Operation", "Store", "open_store"]


def _open_s3(url: str, on_trouble: Callable[[], None], for_bulk: bool) -> Store:
    # Importing boto3 is slow, and no other store needs it.
    from .s3 import S3Store, tries_from_environment

    return RetryingStore(S3Store(url, for_bulk=for_bulk), tries_from_environment(), on_trouble)


_OPENERS: dict[schemes.Scheme | None, Callable[[str, Callable[[], None], bool], Store]] = {
    None: lambda url, *_: FolderStore(url),
    schemes.S3: _open_s3,
}


def open_store(url: str, on_trouble: Callable[[], None] = lambda: None, *, for_bulk: bool = False) -> Store:
    """`url` is as `places.store_url` returns it. Nothing is contacted yet.

    `for_bulk` is for a transfer worker: it has many connections, each maybe slow, to a store that is known to work.
    """
    return _OPENERS[schemes.of(url)](url, on_trouble, for_bulk)
