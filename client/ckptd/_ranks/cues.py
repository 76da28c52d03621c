"""Turns what any one rank wishes, such as to save or to stop, into a step at which all do it. It runs no collective."""

import contextlib
import json
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from ckptd_common import text

from .. import _threads
from .._exceptions import Timeout, Unavailable
from .exchange import Roll, peek, poll
from .group import Store, store_errors
from .rendezvous import Rendezvous

_LOOK_EVERY = 0.05
# The limit for all ranks together, so that a large job does not flood torch's store.
_LOOKS_PER_SECOND = 4000

# How often the steps have gone back, and a step. So it only ever grows.
Position = tuple[int, int]
_START = (0, -1)


class Cue(NamedTuple):
    """Why the ranks should save."""

    stops: bool = False
    is_time: bool = False
    # Each is the id of someone's request, and the tag that they want, or "".
    requests: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of_all(cls, cues: Iterable[Any]) -> "Cue":
        """They may have been through JSON."""
        stops, is_time, requests = zip(*cues, strict=True)
        return cls(any(stops), any(is_time), tuple((id, tag) for some in requests for id, tag in some))


class Wishes(Protocol):
    """What one rank wants."""

    def take(self, pending: Cue) -> Cue:
        """What is new, given what has been agreed on already."""

    def seconds_left(self) -> float:
        """Until it will be time to save."""

    def note_cue(self) -> None:
        """The rank is about to be told to save."""


class Cues:
    """Owns a thread that agrees with the other ranks' threads, in rounds. The user's thread calls the methods.

    Any rank's wish begins a round. Each thread then holds its rank at the next call, and says how far it had got. The
    cue comes at the first step that none of them had passed. A rank that is stuck in a collective behind a held one
    has already been answered for, so nobody deadlocks.
    """

    def __init__(self, rendezvous: Rendezvous, timeout: float, wishes: Wishes) -> None:
        self.group = rendezvous.group.without_store()
        self._timeout = timeout
        self._wishes = wishes
        self._lock = threading.Lock()
        self._passed: Position = _START
        # Each comes at the first step after its position.
        self._agreed: deque[tuple[Position, Cue]] = deque()
        self._due = Cue()
        # After this position there is nobody to agree with.
        self._alone_after: Position | None = _START
        self._error: Exception | None = None
        self._closed = threading.Event()
        # The first round that this rank has not answered.
        self._round = 0
        self._thread: threading.Thread | None = None
        if store := rendezvous.group.store:
            # While the store is kept alive, a new process group can't listen on its port.
            self._store, self._prefix, self._alone_after = weakref.ref(store), rendezvous.prefix, None
            self._thread = _threads.start_daemon("cues", self._run)

    def reach(self, step: int, *, takes: bool, looks: bool = True) -> Cue:
        """Return what is due at `step`. If the caller `takes` it, only a stop stays due.

        A rank that is alone has no thread, and `looks` for its wishes now.
        """
        with self._lock:
            if self._error:
                raise self._error
            went_back, before = self._passed
            self._passed = now = went_back + (step < before), step
            while self._agreed and self._agreed[0][0] < now:
                self._due = Cue.of_all([self._due, self._agreed.popleft()[1]])
            is_alone = self._alone_after is not None and now > self._alone_after
            if looks and is_alone and any(wish := self._wishes.take(self._due)):
                self._due = Cue.of_all([self._due, wish])
            due = self._due
            if takes and any(due):
                self._wishes.note_cue()
                self._due = Cue(due.stops)
            return due

    def _wish(self) -> Cue:
        with self._lock:
            return self._wishes.take(Cue.of_all([self._due, *(cue for _, cue in self._agreed)]))

    def _run(self) -> None:
        while (wish := self._await_round()) is not None and (store := self._store()):
            with self._lock:
                try:
                    with store_errors():
                        self._agree(store, wish)
                except Exception as error:
                    # The store goes with the job's normal end too, and a save is then no longer needed.
                    if wish.stops or not isinstance(error, Unavailable):
                        self._error = _threads.as_failure("agreeing on a step to save or stop at", error)
                    break
            store = None
        if self._closed.is_set() and (store := self._store()):
            # Or the ranks that have yet to get as far would wait for this one.
            with contextlib.suppress(dist.DistError):
                store.compare_set(self._key(self._round, "verdict"), "", json.dumps([self._passed, None]))

    def _key(self, round: int, name: str) -> str:
        return f"{self._prefix}{round}/{name}"

    def _await_round(self) -> Cue | None:
        """Return this rank's wish once any rank has one, or `None` once there is no more need to know."""
        pause, warned = max(_LOOK_EVERY, self.group.size / _LOOKS_PER_SECOND), False
        while self._alone_after is None and not self._closed.is_set() and (store := self._store()):
            try:
                if any(wish := self._wish()) or store.check([self._key(self._round, "passed")]):
                    return wish
            except dist.DistError:
                return None
            except Exception as error:
                if not warned:
                    _threads.as_failure("looking for a cue to save or stop", error)
                warned = True
            store = None
            # The ranks' times run out together, so none is held for long while the others notice.
            left = self._wishes.seconds_left()
            self._closed.wait(left if 0 < left < pause else pause)
        return None

    def _agree(self, store: Store, wish: Cue) -> None:
        size, round = self.group.size, self._round
        roll, key = Roll(store, self._key(round, "passed"), size), self._key(round, "verdict")
        roll.sign(self.group.rank, [self._passed, wish] if any(wish) else [self._passed])
        self._round += 1
        if store.add(self._key(round, "answers"), 1) == size and roll.is_full():
            cue = Cue.of_all(answer[1] for answer in roll.values.values() if answer[1:])
            store.set(key, json.dumps([max(answer[0] for answer in roll.values.values()), cue]))
            # All have read the round before, and a long job has thousands.
            for name in ("passed", "answers", "verdict") if round else ():
                store.delete_key(self._key(round - 1, name))
        verdict: list[Any] = []

        def is_there() -> bool:
            verdict[:] = json.loads(peek(store, key) or "[]")
            return bool(verdict)

        if not poll(is_there, self._timeout, size, self._closed):
            if self._closed.is_set():
                return
            raise Timeout(
                f"{text.ranks(roll.absent())} did not agree on a step to save or stop at. "
                "Every rank must call should_stop() or should_save()."
            )
        after, cue = tuple(verdict[0]), verdict[1]
        if cue is None:
            # A rank has closed.
            self._alone_after = after
        else:
            self._agreed.append((after, Cue.of_all([cue])))

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(1.0)
