"""Tries everything that ckptd asks of a store, under a name that no run can have, and measures its speed."""

import contextlib
import os
import secrets
from collections.abc import Iterator

from ckptd_proto import places

from ..core.models import Finding
from ..errors import NotFound, StoreError
from ..stores import Body, Operation, Store, open_store
from . import speed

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


def check(url: str, goal: speed.Goal) -> Iterator[Finding]:
    try:
        store, prefix = open_store(url), f".doctor/{secrets.token_hex(8)}/"
    except ValueError as error:
        yield Finding(check="store", verdict="failed", message=str(error))
        return
    tried: list[Operation] = []
    has_measured, is_new = False, places.is_missing_folder(url)
    try:
        for action in _permissions(store, prefix):
            tried.append(action)
        note = " It did not exist yet, so check its spelling." if is_new else ""
        yield Finding(
            check="store", verdict="ok", message=f"{url} can be listed, written, read and deleted from.{note}"
        )
        has_measured = True
        yield speed.check(store, prefix.rstrip("/"), goal)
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
                store.delete([prefix + name for name in (store.list(prefix) if has_measured else ["probe"])])
                store.discard_partial(prefix)
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(url)
