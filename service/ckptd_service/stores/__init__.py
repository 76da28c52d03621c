"""The places where checkpoints become durable."""

import os
import shlex
import sys

from ckptd_common import schemes
from ckptd_common.spelling import unquoted

from .base import RECORD_CALLS, TRANSFERS, Body, Caution, Listener, News, Operation, Store
from .folder import FolderStore

__all__ = ["RECORD_CALLS", "TRANSFERS", "Body", "Caution", "Listener", "News", "Operation", "Store", "open_store"]

# As in the extras of pyproject.toml.
_PACKAGES = {
    schemes.GCS: ("gcs", "google-cloud-storage"),
    schemes.AZURE: ("azure", "azure-storage-blob azure-identity"),
}


def _tries(name: str) -> int | None:
    tries = unquoted(os.environ.get(name, ""))
    if tries and not (tries.isdecimal() and int(tries) > 0):
        raise ValueError(f"{name}: {tries!r} is not a whole number of 1 or more.")
    return int(tries) if tries else None


def open_store(url: str, listener: Listener | None = None) -> Store:
    """`url` is as `store_names.store_url` returns it. Nothing is contacted yet.

    Only a transfer worker has a `listener`. It has many connections, each maybe slow, to a store that is known to work.
    """
    if (scheme := schemes.of(url)) is None:
        return FolderStore(url, listener)
    tries = _tries("CKPTD_STORE_TRIES") or (_tries("AWS_MAX_ATTEMPTS") if scheme is schemes.S3 else None)
    try:
        # Each SDK is slow to import, and no other store needs it.
        if scheme is schemes.GCS:
            from .gcs import GcsStore

            return GcsStore(url, listener, tries)
        if scheme is schemes.AZURE:
            from .azure_blobs import AzureStore

            return AzureStore(url, listener, tries)
        from .s3 import S3Store

        return S3Store(url, listener, tries)
    except ImportError as error:
        if scheme not in _PACKAGES:
            raise
        extra, packages = _PACKAGES[scheme]
        raise ValueError(
            f"{url} needs ckptd's extra [{extra}], and this Python lacks {error.name}. "
            f"Install it: {shlex.quote(sys.executable)} -m pip install {packages}"
        ) from None
