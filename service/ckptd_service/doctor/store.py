"""Tries everything that ckptd asks of a store, under a name that no run can have, and measures its speed."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator

from ckptd_proto import places, text

from .. import flags
from ..core.models import Finding
from ..errors import NotFound, StoreError
from ..repository.parallel import each
from ..stores import TRANSFERS, Body, Operation, Store, open_store

_OBJECT_BYTES = 8 << 20
_INCONSISTENT = "ckptd needs a strongly consistent store. Take out any cache or proxy in front of it."


class _Wrong(Exception):
    """The store answered, but not as it must."""


def _permissions(store: Store, prefix: str) -> Iterator[Operation]:
    """Yields each operation that it is about to need the permission for."""
    key, data = f"{prefix}probe", secrets.token_bytes(64)
    yield "list"
    store.folders("")
    yield "put"
    store.put(key, Body.of(data))
    yield "list"
    if store.list(prefix) != {"probe": len(data)}:
        raise _Wrong("an object that was just written is not listed.")
    yield "get"
    part = memoryview(bytearray(8))
    if store.get(key) != data or store.read_into(key, 8, part) != 8 or part != data[8:16]:
        raise _Wrong("an object came back with other bytes.")
    yield "delete"
    store.delete([key])
    # A store may refuse to say that an object is missing to one who may not list its key.
    yield "list"
    with contextlib.suppress(NotFound):
        store.get(key)
        raise _Wrong("an object that was just deleted is still there.")


def _speed(store: Store, keys: list[str], checkpoint_size: int | None) -> Finding:
    data, began = os.urandom(_OBJECT_BYTES), time.monotonic()
    each(lambda key: store.put(key, Body.of(data)), keys, TRANSFERS)
    up, began = len(keys) * len(data) / (time.monotonic() - began), time.monotonic()
    each(lambda key: store.read_into(key, 0, memoryview(bytearray(len(data)))), keys, TRANSFERS)
    down = len(keys) * len(data) / (time.monotonic() - began)
    said = f"{text.size(up)}/s up and {text.size(down)}/s down, over {text.size(len(keys) * len(data))}."
    if checkpoint_size:
        said += f" A flush of {text.size(checkpoint_size)} would take about {checkpoint_size / up:.0f} s."
        if checkpoint_size / up > flags.DRAIN_TIMEOUT:
            remedy = "Raise --drain-timeout and the grace period to cover that, and set persist_every."
            return Finding(check="store speed", verdict="warning", message=said, remedy=remedy)
    return Finding(check="store speed", verdict="ok", message=said)


def check(url: str, checkpoint_size: int | None) -> Iterator[Finding]:
    try:
        store, prefix = open_store(url), f".doctor/{secrets.token_hex(8)}/"
    except ValueError as error:
        yield Finding(check="store", verdict="failed", message=str(error))
        return
    tried: list[Operation] = []
    keys = [f"{prefix}{number}" for number in range(TRANSFERS)]
    is_new = places.is_missing_folder(url)
    try:
        for action in _permissions(store, prefix):
            tried.append(action)
        note = " It did not exist yet, so check its spelling." if is_new else ""
        yield Finding(
            check="store", verdict="ok", message=f"{url} can be listed, written, read and deleted from.{note}"
        )
        yield _speed(store, keys, checkpoint_size)
    except (_Wrong, NotFound) as error:
        yield Finding(check="store", verdict="failed", message=str(error), remedy=_INCONSISTENT)
    except StoreError as error:
        message, found, advice = str(error).rpartition(" Check ")
        remedy = f"Check {advice}" if found else "Try again, and see the store's own log."
        remedy = store.permission_remedy(tried[-1], error) or remedy
        yield Finding(check="store", verdict="failed", message=message or advice, remedy=remedy)
    finally:
        if "put" in tried:
            with contextlib.suppress(StoreError):
                store.delete([f"{prefix}probe", *keys])
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(url)
