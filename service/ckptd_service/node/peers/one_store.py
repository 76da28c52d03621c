"""Whether two nodes have one store. An equal URL does not prove it, so one node must see what the other has written."""

from pathlib import Path

from ... import host
from ...errors import NotFound
from ...stores import Store


def probe_key(token: str) -> str:
    """No run's name starts with a dot."""
    return f".probe/{token}"


def has_index(store: Store, key: str) -> bool:
    """It reads one byte, as an index may be large."""
    try:
        store.read_into(key, 0, memoryview(bytearray(1)))
    except NotFound:
        return False
    return True


def may_lag(store: Store) -> bool:
    """Whether it is on a network file system, whose caches can hide another host's new file for a minute."""
    folder = store.local_path("")
    return folder is not None and not host.is_local(Path(folder))


def refusal(store: Store, writer: str, reader: str) -> str:
    remedy = "Give the sidecars on all nodes the same endpoint and account."
    if store.local_path("") is not None:
        remedy = "Set `store` (or CKPTD_STORE) to a bucket, or to a folder that all nodes have mounted."
    return (
        f"the job's nodes do not share one store: what the sidecar on {writer} wrote to {store.url} "
        f"is not there for the one on {reader}. {remedy}"
    )
