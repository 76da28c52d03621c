"""The places where checkpoints become durable."""

from .base import RECORD_CALLS, TRANSFERS, Body, Store
from .folder import FolderStore

__all__ = ["RECORD_CALLS", "TRANSFERS", "Body", "Store", "open_store"]


def open_store(url: str) -> Store:
    """`url` is as `places.store_url` returns it. Nothing is contacted yet."""
    if url.startswith("s3://"):
        # Importing boto3 is slow, and a folder does not need it.
        from .s3 import S3Store

        return S3Store(url)
    return FolderStore(url)
