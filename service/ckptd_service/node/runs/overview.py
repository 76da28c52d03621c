"""All runs of the store, those that need a look first. It reads them in the background, as there may be thousands."""

import asyncio
import time

from ...core.models import Outlook
from ...core.records import Model
from ...errors import Corrupt, NewerFormat, NotFound, StoreError
from ..node import Node
from .outlook import Outlooks
from .queries import LOOKS_AT_ONCE, Runs

# How long a look at a run holds, in seconds. Each takes about ten requests, so the more runs, the longer.
_ACTIVE_FOR = 5.0
_RESTING_FOR = 20.0
_FOR_EACH_RUN = 0.5
_LONGEST = 1800.0


class RunList(Model):
    runs: tuple[Outlook, ...]
    # How many match, and how many of those have yet to be read for the first time.
    total: int
    unread: int
    # Why this is the last known list, if it is.
    stale: str | None


def _urgency(outlook: Outlook) -> tuple[int, float]:
    """Trouble comes second, or the crashes of past months would bury what is running."""
    is_troubled = outlook.state in ("crashed", "vanished", "silent") or outlook.problem is not None
    is_suspect = outlook.resume is not None and outlook.resume.health == "suspect"
    moments = [outlook.resume and outlook.resume.saved_at, outlook.job and outlook.job.started_at]
    newest = max((moment.timestamp() for moment in moments if moment), default=0.0)
    # Runs that are training would otherwise change places at each save.
    return (0, 0.0) if outlook.state == "training" else (1 if is_troubled or is_suspect else 2, -newest)


class Overview:
    """Only the event loop may touch it."""

    def __init__(self, node: Node, runs: Runs, outlooks: Outlooks) -> None:
        self._node = node
        self._runs = runs
        self._outlooks = outlooks
        self._folders: list[str] | None = None
        # Folders that have turned out to hold no run, and when.
        self._others: dict[str, float] = {}
        self._sweep: asyncio.Task[None] | None = None

    def _is_due(self, name: str, count: int) -> bool:
        if not self._outlooks.has_seen(name):
            return name not in self._others
        is_active = self._node.of_run(name) or self._outlooks.of(name).state == "training"
        holds_for = _ACTIVE_FOR if is_active else min(_LONGEST, max(_RESTING_FOR, _FOR_EACH_RUN * count))
        return self._outlooks.age(name) > holds_for

    async def _is_run(self, name: str) -> bool:
        """A folder that may not be listed is none, and must not make the store look as if it were failing."""
        is_known = self._outlooks.has_seen(name) or bool(self._node.of_run(name))
        return is_known or await self._runs.ask_store(lambda: self._node.catalog.is_run(name))

    async def _read(self, names: list[str]) -> None:
        """It stops when the store fails, so that calls that hang don't pile up."""
        while names:
            try:
                if not await self._is_run(name := names.pop()):
                    self._others[name] = time.monotonic()
                elif (await self._outlooks.look(name)).stale:
                    return
            except StoreError as error:
                if error.cause != "refused":
                    return
            except NotFound:
                self._others[name] = time.monotonic()
            except (Corrupt, NewerFormat):
                # Its outlook now has the problem.
                continue

    async def _read_due(self, names: list[str]) -> None:
        self._outlooks.forget_old()
        self._others = {name: at for name, at in self._others.items() if time.monotonic() - at < _RESTING_FOR}
        due = sorted((name for name in names if self._is_due(name, len(names))), key=self._outlooks.age)
        await asyncio.gather(*(self._read(due) for _ in range(LOOKS_AT_ONCE // 2)))

    async def list(self, part: str, limit: int) -> RunList:
        """Those whose names contain `part`. Raises `StoreError` only if the store has never answered."""
        stale, live = None, self._outlooks.runs_here | {a.run for a in self._node.attempts.values() if a.is_live}
        try:
            self._folders = await self._runs.folders()
        except StoreError as error:
            if self._folders is None and not live:
                raise
            stale = str(error)
        names = sorted({*(self._folders or ()), *live})
        if not stale and (self._sweep is None or self._sweep.done()):
            self._sweep = self._node.tasks.detach("reading the runs", None, self._read_due(names))
            await asyncio.wait([self._sweep], timeout=self._node.settings.waits.dashboard)
        wanted = [name for name in names if part.casefold() in name.casefold()]
        known = [self._outlooks.of(name) for name in wanted if name in live or self._outlooks.has_seen(name)]
        unread = len(set(wanted) - {outlook.run for outlook in known} - self._others.keys())
        runs = tuple(sorted(known, key=_urgency)[:limit])
        return RunList(runs=runs, total=len(known) + unread, unread=unread, stale=stale)
