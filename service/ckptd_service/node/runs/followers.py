"""The processes that follow runs through this sidecar: what each gets next, and its hold in the store."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckptd_common import processes
from ckptd_common.names import step_of

from ...core.holds import FollowHold
from ...core.models import Checkpoint, FollowerStatus, Removal
from ...errors import Deleted, ServiceError, StoreError
from ...logs import about
from ...repository import copies, following, holds, prune
from ...repository.catalog import Catalog
from ...repository.following import Position
from ...repository.history import History
from ..attempt.pruner import log_removal
from ..node import Node
from .queries import Runs

log = logging.getLogger(__name__)

# A long run is listed for at most this part of the time.
_DUTY = 1 / 5
_LEFT_REMEMBERED = 256
_HOLDING = "holding for a follower"


@dataclass(eq=False)
class Follower:
    run: str
    id: str
    process: str
    position: Position
    # Why its hold can't be written, if the store refuses.
    warning: str = ""
    hold: FollowHold | None = None
    waiting: list[str] = field(default_factory=list)
    # Whether the run has a policy to catch up with. It is taken to, until the run has been listed.
    has_policy: bool = True
    # It changes when the run is removed, which takes the hold with it.
    first_attempt: str | None = None
    has_left: bool = False
    calls: int = 0
    seen_at: float = field(default_factory=time.monotonic)
    renew_at: float = 0.0
    # Held while its hold is being written.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


def _prune_if_original(catalog: Catalog, run: str) -> Removal | None:
    """A copy has its source's rules too, and may have been made just to keep what they delete."""
    history = History.stored(catalog, run, with_jobs=False)
    if history.retention().keeps_all or not copies.is_original(history):
        return None
    return prune.prune(catalog, run, prune.Rules(policy_only=True))


class Followers:
    """Only the event loop may touch it."""

    def __init__(self, node: Node, runs: Runs) -> None:
        self._node = node
        self._runs = runs
        self._waits = node.settings.waits
        self._followers: dict[tuple[str, str], Follower] = {}
        # A call that was under way as its follower left must not bring that back.
        self._left: deque[tuple[str, str]] = deque(maxlen=_LEFT_REMEMBERED)
        # By run: the task that applies retention, and whether another pass is due.
        self._passes: dict[str, asyncio.Task[None]] = {}
        self._due: set[str] = set()
        self._leaving: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        """One whose call has broken is waited for, so that its hold goes with it. A drain leaves that to lapse."""
        return bool(self._passes or self._leaving or (self._followers and not self._node.draining))

    def statuses(self) -> tuple[FollowerStatus, ...]:
        return tuple(
            FollowerStatus(
                run=one.run,
                pid=int(pid) if (pid := one.process.rpartition("/")[2]).isdecimal() else None,
                step=step_of(one.position.in_hand) if one.position.in_hand else None,
                held_steps=tuple(map(step_of, one.waiting)) if one.hold else (),
            )
            for one in self._followers.values()
        )

    @contextlib.contextmanager
    def calling(self, run: str, id: str, process: str, position: Position) -> Iterator[Follower]:
        """Around each of a follower's calls. `position` counts only if it is new here."""
        follower = self._followers.get((run, id)) or Follower(run, id, process, position)
        if (run, id) in self._left:
            follower.has_left = True
        else:
            self._followers[run, id] = follower
        follower.calls += 1
        self._node.open_stays += 1
        try:
            yield follower
        finally:
            follower.calls, follower.seen_at = follower.calls - 1, time.monotonic()
            self._node.open_stays -= 1

    async def start(self, follower: Follower, ref: str) -> str:
        """Take the first hold, and return the id that it starts after."""
        after = await self._runs.read(follower.run, lambda history: following.start_after(history, ref))
        await self._move(follower, dataclasses.replace(follower.position, after=after))
        return after

    async def next(
        self, follower: Follower, position: Position, patience: float, *, buffered: bool
    ) -> Checkpoint | None:
        deadline, run = time.monotonic() + patience, follower.run

        def look(history: History) -> tuple[list[str], Checkpoint | None, bool, str]:
            ids = following.waiting(history, position, buffered=buffered)
            found = history.checkpoint(ids[0]) if ids else None
            return ids, found, not history.retention().keeps_all, min(history.attempts, default="")

        await self._move(follower, position)
        while not follower.has_left:
            news, began = self._news(run), time.monotonic()
            follower.waiting, found, follower.has_policy, first = await self._runs.read(run, look)
            if first and follower.first_attempt not in (None, first):
                follower.renew_at = 0.0
            follower.first_attempt = first
            if found and await self._take(follower, position, found.id):
                return found
            if not found:
                now = time.monotonic()
                if now >= deadline:
                    break
                pause = min(deadline - now, max(self._waits.follow, (now - began) / _DUTY))
                await self._await_news(run, news, pause)
        return None

    async def _await_news(self, run: str, known: list[str | None], timeout: float) -> None:
        await self._node.room.until(lambda: self._news(run) != known, timeout)

    def _news(self, run: str) -> list[str | None]:
        """It changes when a job on this node has a new checkpoint, which then need not wait for the next look."""
        known = (attempt.checkpoints for attempt in self._node.of_run(run))
        return [newest.id if newest else None for one in known for newest in (one.newest_complete, one.newest_durable)]

    async def _take(self, follower: Follower, position: Position, id: str) -> bool:
        """Returns false if a deleter that had not seen the hold has got there first."""
        await self._move(follower, dataclasses.replace(position, given=position.given | {id}, in_hand=id))
        stored = self._node.catalog.run(follower.run)
        try:
            with contextlib.suppress(holds.Contested):
                await self._node.pools.records.run(lambda: holds.check(stored, id))
        except Deleted:
            return False
        return True

    async def _move(self, follower: Follower, position: Position | None = None) -> None:
        """Bring its hold in line with its position, or with a new one. Even if the caller goes, the hold is known."""
        work = self._write_hold(follower, position)
        await asyncio.shield(self._node.tasks.detach(_HOLDING, follower.run, work))

    async def _write_hold(self, follower: Follower, position: Position | None) -> None:
        async with follower.lock:
            follower.position = position or follower.position
            old, held = follower.hold, None if follower.has_left else follower.position.held
            has_moved = held != (old[:2] if old else None)
            if not (has_moved or time.monotonic() >= follower.renew_at) or (follower.has_left and position):
                return
            stored = self._node.catalog.run(follower.run)
            # If the write fails, this is when it is tried again.
            follower.renew_at = time.monotonic() + self._waits.probe
            try:
                follower.hold = await self._node.pools.records.run(
                    lambda: following.move_hold(stored, follower.id, old, held)
                )
            except StoreError as error:
                if error.cause != "refused":
                    raise
                follower.warning = f"retention may delete checkpoints before this follower has read them: {error}"
                return
            follower.warning, follower.renew_at = "", time.monotonic() + holds.HOLD_SECONDS / 4
            if old and has_moved and follower.has_policy:
                self._catch_up(follower.run)

    async def leave(self, follower: Follower) -> None:
        """Remove its hold, and return once retention has caught up."""
        self._left.append((follower.run, follower.id))
        await asyncio.shield(self._begin_leaving(follower, follower.position.in_hand))

    def _begin_leaving(self, follower: Follower, in_hand: str | None = None) -> asyncio.Task[None]:
        """`in_hand` is `None` unless it leaves by itself. If it was only silent, its next call brings it back."""

        async def work() -> None:
            async with follower.lock:
                if (hold := follower.hold) and follower.has_policy and in_hand != "":
                    await self._runs.read(follower.run, lambda run: following.leave_for_successor(run, hold, in_hand))
            await self._write_hold(follower, None)
            if follower.run in self._passes:
                await asyncio.wait([self._passes[follower.run]])

        follower.has_left = True
        self._followers.pop((follower.run, follower.id), None)
        self._leaving.add(task := self._node.tasks.detach("letting a follower go", follower.run, work()))
        task.add_done_callback(self._leaving.discard)
        return task

    def tick(self) -> None:
        now = time.monotonic()
        for follower in list(self._followers.values()):
            is_silent = not follower.calls and now - follower.seen_at > self._waits.silent_follower
            # Its forked children may keep its calls open.
            if is_silent or processes.has_ended(follower.process):
                self._begin_leaving(follower)
            elif now >= follower.renew_at and follower.position.after and not follower.lock.locked():
                self._node.tasks.detach(_HOLDING, follower.run, self._write_hold(follower, None))

    def _catch_up(self, run: str) -> None:
        self._due.add(run)
        if run not in self._passes:
            self._passes[run] = self._node.tasks.detach("retention", run, self._apply_retention(run))

    async def _apply_retention(self, run: str) -> None:
        """The job may have ended long ago, and a score that has come since still counts."""
        try:
            while run in self._due:
                self._due.discard(run)
                if pruners := [pruner for pruner in self._node.pruners(run) if pruner.is_in_charge]:
                    pruners[-1].ask_again()
                    await pruners[-1].finish()
                    continue
                work = functools.partial(_prune_if_original, self._node.catalog, run)
                if (done := await self._node.pools.records.run(work)) and done.deleted:
                    log_removal(done)
        except ServiceError as error:
            log.error("retention was not applied: %s", error, extra=about(run))
        finally:
            del self._passes[run]
