"""The places where checkpoints become durable."""

from collections.abc import Callable

from ckptd_proto import schemes

from .base import RECORD_CALLS, TRANSFERS, Body, FileRanges, Listener, News, Operation, Store
from .folder import FolderStore
from .retrying import RetryingStore

__all__ = ["RECORD_CALLS", "TRANSFERS", "Body", "FileRanges", "Listener", "News", "Operation", "Store", "open_store"]


def _open_s3(url: str, listener: Listener | None) -> Store:
    # Importing boto3 is slow, and no other store needs it.
    from .s3 import S3Store, tries_from_environment

    return RetryingStore(S3Store(url, listener), tries_from_environment(), listener)


_OPENERS: dict[schemes.Scheme | None, Callable[[str, Listener | None], Store]] = {
    None: FolderStore,
    schemes.S3: _open_s3,
}


def open_store(url: str, listener: Listener | None = None) -> Store:
    """`url` is as `places.store_url` returns it. Nothing is contacted yet.

    Only a transfer worker has a `listener`. It has many connections, each maybe slow, to a store that is known to work.
    """
    return _OPENERS[schemes.of(url)](url, listener)
