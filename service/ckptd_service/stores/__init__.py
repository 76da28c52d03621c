"""The places where checkpoints become durable."""

from collections.abc import Callable

from ckptd_proto import schemes

from .base import RECORD_CALLS, TRANSFERS, Body, Operation, Store
from .folder import FolderStore
from .retrying import RetryingStore

__all__ = ["RECORD_CALLS", "TRANSFERS", "Body", "Operation", "Store", "open_store"]


def _open_s3(url: str) -> Store:
    # Importing boto3 is slow, and no other store needs it.
    from .s3 import S3Store, tries_from_environment

    return RetryingStore(S3Store(url), tries_from_environment())


_OPENERS: dict[schemes.Scheme | None, Callable[[str], Store]] = {None: FolderStore, schemes.S3: _open_s3}


def open_store(url: str) -> Store:
    """`url` is as `places.store_url` returns it. Nothing is contacted yet."""
    return _OPENERS[schemes.of(url)](url)
