"""How the ranks agree: by a proposal that nobody waits for, or by a vote."""

import collections
import contextlib
import itertools
import json
import os
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.distributed as dist

from ckptd_common import text

from .._exceptions import CkptdError, Timeout, from_wire, to_wire
from .exchange import Roll, peek, poll
from .group import Group, Store, store_errors

_PARTING_SECONDS = 10.0
_CLOCK_SLACK = 1.0
# An earlier launch that lacked one of the ranks can have left ballots for the first round only.
_ROUNDS_IN_DOUBT = 2
# In those rounds, every so many looks also ask whether the launch is still this one.
_LOOKS_IN_DOUBT = 4

# Every rank comes to each rendezvous in the same order, so counting them gives all the same keys.
# Each process group has a count of its own, as it may join this process with new ones.
_held: "weakref.WeakKeyDictionary[Store, collections.Counter[str]]" = weakref.WeakKeyDictionary()

Ballot = TypeVar("Ballot")
Verdict = TypeVar("Verdict")


def _started_at() -> float:
    """When this process began, by the wall clock."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _launch(store: Store, key: str, rank: int, *, by_clock: bool) -> str:
    """A name that the ranks of this launch agree on, without waiting for each other.

    torchrun's store outlives the workers that it restarts, and its nodes count restarts differently. So a
    name that is there is an earlier launch's if this rank has used it already, or if it is older than this process.
    """
    own, stale = f"{secrets.token_hex(8)}-{time.time():.3f}", ""
    by_clock &= os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    while True:
        found = store.compare_set(key, stale, own).decode()
        too_old = by_clock and found != own and float(found.partition("-")[2]) < _started_at() - _CLOCK_SLACK
        if store.add(f"{key}/{found}/{rank}", 1) == 1 and not too_old:
            return found
        stale = found


class Moved(Exception):
    """The rendezvous was an earlier launch's, which another rank has noticed. It begins again."""


class Rendezvous:
    """One agreement among the ranks. Values travel as JSON.

    One with `votes` needs no clock to tell launches apart, as a rank that waits in the wrong place finds out.
    """

    def __init__(self, group: Group, topic: str, timeout: float, *, votes: bool = False) -> None:
        held = _held.setdefault(group.store, collections.Counter()) if group.store else collections.Counter()
        held[topic] += 1
        self.group = group
        self._place = f"ckptd/{topic}/{group.size}/{held[topic]}/"
        self._timeout = timeout
        self._votes = votes
        self._launch: str | None = None
        self._round = 0
        self._progress_told = time.monotonic()
        self._progress_seen = 0

    @property
    def prefix(self) -> str:
        """What its keys in the store begin with."""
        if self._launch is None and (store := self.group.store):
            with store_errors():
                self._launch = _launch(store, self._place + "launch", self.group.rank, by_clock=not self._votes)
        return f"{self._place}{self._launch}/"

    def _await(self, store: Store, roll: Roll, is_there: Callable[[], bool], lookers: int) -> None:
        looks = itertools.count(1)

        def is_done() -> bool:
            if is_there():
                return True
            in_doubt = self._round <= _ROUNDS_IN_DOUBT and next(looks) % _LOOKS_IN_DOUBT == 0
            if in_doubt and peek(store, self._place + "launch").decode() != self._launch:
                self._launch, self._round, self._progress_seen = None, 0, 0
                raise Moved
            return False

        while not poll(is_done, self._timeout, lookers):
            # The deadline is on progress: a rank that reads from a slow store has not stayed away.
            before, self._progress_seen = self._progress_seen, store.add(self.prefix + "progress", 0)
            if self._progress_seen == before:
                # Each rank finds out by itself. A verdict would still be there for the next launch.
                absent = text.ranks(roll.absent() or [0])
                if self._round > _ROUNDS_IN_DOUBT:
                    raise Timeout(
                        f"{absent} began the restore, but then made no progress for {self._timeout:g} s. "
                        "See that rank's log: it may have died."
                    )
                raise Timeout(
                    f"{absent} did not take part in the restore within {self._timeout:g} s. "
                    "Every rank must call restore() with the same run name; to restore in one process alone, pass "
                    'process_group="local".'
                )

    def note_progress(self) -> None:
        """Have the ranks that wait for this one go on waiting. Any thread may call it, as often as it likes."""
        if (store := self.group.store) and time.monotonic() - self._progress_told > self._timeout / 4:
            self._progress_told = time.monotonic()
            with contextlib.suppress(dist.DistError):
                store.add(self.prefix + "progress", 1)

    def propose(self, value: Any) -> Any:
        """The first proposal of any rank wins. Nobody waits."""
        if (store := self.group.store) is None:
            return value
        with store_errors():
            return json.loads(store.compare_set(self.prefix + "first", "", json.dumps(value)))

    def await_proposal(self, seconds: float) -> None:
        if store := self.group.store:
            with store_errors():
                poll(lambda: store.check([self.prefix + "first"]), min(seconds, self._timeout), self.group.size)

    def vote(self, work: Callable[[], Ballot], decide: Callable[[Sequence[Ballot]], Verdict]) -> Verdict:
        """Every rank does `work`, then rank 0 decides from the results. All return the decision, or all raise."""
        if (store := self.group.store) is None:
            return decide([work()])
        self._round += 1
        key = f"{self.prefix}{self._round}/"
        own: Exception | None = None
        try:
            ballot: dict[str, Any] = {"result": work()}
        except Exception as error:
            own, ballot = error, {"error": to_wire(error)}
        with store_errors():
            roll = Roll(store, key + "ballots", self.group.size)
            roll.sign(self.group.rank, ballot)
            verdict = self._count(store, key, roll, decide) if self.group.rank == 0 else self._hear(store, key, roll)
        if "error" not in verdict:
            return cast(Verdict, verdict["result"])
        kind, message = verdict["error"]
        if own and to_wire(own)[0] == kind:
            raise own
        raise from_wire(kind, message) from own

    def _count(self, store: Store, key: str, roll: Roll, decide: Callable[[Sequence[Any]], Any]) -> dict[str, Any]:
        self._await(store, roll, roll.is_full, roll.lookers)
        verdict: dict[str, Any]
        try:
            ballots = [roll.values[rank] for rank in range(self.group.size)]
            errors = [(b["error"][0], f"on rank {r}: {b['error'][1]}") for r, b in enumerate(ballots) if "error" in b]
            # Damage can be got round by falling back, and other errors can't, so they come first.
            errors.sort(key=lambda error: (error[0] != "deleted", error[0] == "corrupt"))
            verdict = {"error": errors[0]} if errors else {"result": decide([b["result"] for b in ballots])}
        except (CkptdError, ValueError) as error:
            verdict = {"error": to_wire(error)}
        store.set(key + "verdict", json.dumps(verdict))
        # This process may host the store, and may exit as soon as it returns.
        poll(lambda: store.add(key + "heard", 0) == self.group.size - 1, _PARTING_SECONDS, roll.lookers)
        return verdict

    def _hear(self, store: Store, key: str, roll: Roll) -> dict[str, Any]:
        verdict: dict[str, Any] = {}

        def is_there() -> bool:
            verdict.update(json.loads(peek(store, key + "verdict") or "{}"))
            return bool(verdict)

        self._await(store, roll, is_there, self.group.size)
        with contextlib.suppress(dist.DistError):
            store.add(key + "heard", 1)
        return verdict
