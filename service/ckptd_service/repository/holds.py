"""How a user of a checkpoint keeps deleters off it: write a hold first, then look for them.

A deleter does the same from the other side, so at least one of the two sees the other.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Iterator

from ckptd_common.names import step_of

from ..core.compaction import Compacted
from ..core.holds import DeleteIntent, ReadHold
from ..core.records import CompactionRecord
from ..errors import Corrupt, Deleted, NotFound, StoreError
from .run import StoredRun

HOLD_SECONDS = 900
# For a deleter. It is far below the life of an intent, so that clocks may differ and requests be slow.
DECIDE_WITHIN = 120.0
# A deleter decides within a few requests. One whose intent stays longer has probably crashed.
_LOOKS = 8
_FIRST_PAUSE = 0.025


class Contested(StoreError):
    def __init__(self, run: StoredRun, id: str, until: float) -> None:
        minutes = max(1, round((until - time.time()) / 60))
        super().__init__(
            f"step {step_of(id)} of run {run.name!r} is about to be deleted, or its deleter has "
            f"crashed. In that case try again in {minutes} min.",
            "unreachable",
        )


def deleted(run: StoredRun, id: str) -> Deleted:
    return Deleted(f"step {step_of(id)} of run {run.name!r} has been deleted. `ckptd ls {run.name}` lists the rest.")


def expiry() -> int:
    return int(time.time()) + HOLD_SECONDS


def new_hold(checkpoint: str) -> ReadHold:
    return ReadHold(checkpoint, expiry(), secrets.token_hex(4))


def contested_until(run: StoredRun, id: str) -> float | None:
    """When the intent lapses, if a deleter or a compactor is considering this checkpoint."""
    for intent in (intent for intent in run.intents() if intent.expiry > time.time()):
        if isinstance(intent, DeleteIntent):
            if intent.checkpoint == id:
                return intent.expiry
        elif intent.checkpoint >= id:
            try:
                if Compacted([run.read(CompactionRecord, run.intent_key(intent))]).covers(id):
                    return intent.expiry
            except NotFound:
                continue
            except Corrupt:
                return intent.expiry
    return None


def check(run: StoredRun, id: str, *, patient: bool = True) -> None:
    """Wait until no deleter is considering it. Raises `Deleted`, or `Contested` if one never decides."""
    for look in itertools.count():
        until = contested_until(run, id)
        # The tombstone is written before the intent goes, so it is looked for after.
        if run.is_deleted(id):
            raise deleted(run, id)
        if until is None:
            return
        if not patient or look + 1 == _LOOKS:
            raise Contested(run, id, until)
        time.sleep(_FIRST_PAUSE * (2 ** (look + 1) - 1))


def release(run: StoredRun, hold: ReadHold) -> None:
    # It lapses in any case.
    with contextlib.suppress(StoreError):
        run.store.delete([run.hold_key(hold)])


@contextlib.contextmanager
def held(run: StoredRun, id: str) -> Iterator[None]:
    """Keeps a checkpoint while something that will protect it for good is written."""
    hold = new_hold(id)
    run.touch(run.hold_key(hold))
    try:
        check(run, id)
        yield
    finally:
        release(run, hold)


def hold_for_reading(run: StoredRun, id: str) -> ReadHold | None:
    """A reader that can't write, or can't get a deleter's answer, goes on without protection."""
    hold = new_hold(id)
    try:
        run.touch(run.hold_key(hold))
    except StoreError:
        if run.is_deleted(id):
            raise deleted(run, id) from None
        return None
    try:
        with contextlib.suppress(Contested):
            check(run, id)
    except BaseException:
        release(run, hold)
        raise
    return hold


def renew(run: StoredRun, hold: ReadHold) -> ReadHold:
    # The new key sorts after the old one, so a listing that is under way sees at least one of them.
    new = new_hold(hold.checkpoint)
    run.touch(run.hold_key(new))
    release(run, hold)
    return new


@contextlib.contextmanager
def reading(run: StoredRun, id: str) -> Iterator[None]:
    """For a command that reads a checkpoint, however long that takes. Raises `Deleted`."""
    if (first := hold_for_reading(run, id)) is None:
        yield
        return
    ended = threading.Event()

    def keep(hold: ReadHold) -> None:
        while not ended.wait(HOLD_SECONDS / 4):
            with contextlib.suppress(StoreError):
                hold = renew(run, hold)
        release(run, hold)

    keeper = threading.Thread(target=keep, args=(first,), name="hold", daemon=True)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()
