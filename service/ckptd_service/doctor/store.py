"""Tries everything that ckptd asks of a store, under a name that no run can have, and measures its speed."""

import contextlib
import os
import secrets
from collections.abc import Iterator

from ckptd_common import store_names

from ..core.models import Finding
from ..errors import NotFound, StoreError
from ..stores import Body, Caution, Operation, Store, open_store
from . import speed

_INCONSISTENT = "ckptd needs a strongly consistent store. Take out any cache or proxy in front of it."


class _Wrong(Exception):
    """The store answered, but not as it must."""


def _permissions(store: Store, prefix: str, cautions: list[Caution]) -> Iterator[Operation]:
    """Yields each operation that it is about to need the permission for, and adds to `cautions`."""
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
    cautions += store.cautions(key)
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
        yield Finding.of("store", "failed", str(error))
        return
    tried: list[Operation] = []
    cautions: list[Caution] = []
    has_measured, is_new = False, store_names.is_missing_folder(url)
    try:
        for action in _permissions(store, prefix, cautions):
            tried.append(action)
        note = " It did not exist yet, so check its spelling." if is_new else ""
        yield Finding.of("store", "ok", f"{url} can be listed, written, read and deleted from.{note}")
        if any(caution.keeps_all for caution in cautions):
            message = "it was not measured, as the bucket would keep the test's data."
            yield Finding.of("store speed", "skipped", message)
        else:
            has_measured = True
            yield from speed.check(store, prefix.rstrip("/"), goal)
    except (_Wrong, NotFound) as error:
        yield Finding.of("store", "failed", str(error), _INCONSISTENT)
    except StoreError as error:
        remedy = None if has_measured else store.diagnose(tried[-1], f"{prefix}probe", error)
        remedy = remedy or error.remedy or "Try again, and see the store's own log."
        yield Finding.of("store", "failed", error.problem, remedy)
    finally:
        if "put" in tried:
            with contextlib.suppress(StoreError):
                store.delete([prefix + name for name in (store.list(prefix) if has_measured else ["probe"])])
                store.discard_partial(prefix)
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(url)
    for caution in cautions:
        yield Finding.of("bucket", "warning", caution.message, caution.remedy)
