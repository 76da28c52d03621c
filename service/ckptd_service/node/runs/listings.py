"""The last listing of some runs: for an outage of the store, and so that REST need not list a long run each time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from ...core.tags import TagEntry
from ...repository.catalog import Listing
from ...repository.history import Unflushed
from ..runtime.tasks import Supervisor

# One page of a store's listing.
_LONG = 1000
_RECENT = 30.0
# A long run is listed for at most this part of the time, as that takes the CPU from flushes.
_DUTY = 1 / 5


@dataclass(frozen=True)
class _Taken:
    listing: Listing
    began: float
    took: float
    # The checkpoints that this node knew to be durable beforehand.
    durable: frozenset[str]

    @property
    def is_reusable(self) -> bool:
        listing = self.listing
        objects = len(listing.commits) + len(listing.metrics) + len(listing.tags)
        return objects > _LONG and time.monotonic() - self.began - self.took < _RECENT


def _durable(unflushed: Unflushed) -> frozenset[str]:
    return frozenset(id for id, checkpoint in unflushed.checkpoints.items() if checkpoint.status == "durable")


class Listings:
    """`is_here` tells whether a run is saved through this sidecar."""

    def __init__(
        self, tasks: Supervisor, fetch: Callable[[str], Awaitable[Listing]], is_here: Callable[[str], object]
    ) -> None:
        self._tasks = tasks
        self._fetch = fetch
        self._is_here = is_here
        self._taken: dict[str, _Taken] = {}
        self._refreshing: dict[str, asyncio.Task[Listing]] = {}

    def last(self, run: str) -> Listing:
        return self._taken[run].listing if run in self._taken else Listing()

    async def fresh(self, run: str, unflushed: Unflushed) -> Listing:
        began = time.monotonic()
        listing = await self._fetch(run)
        if run not in self._taken or self._taken[run].began < began:
            self._taken[run] = _Taken(listing, began, time.monotonic() - began, _durable(unflushed))
        self._taken = {name: t for name, t in self._taken.items() if self._is_here(name) or t.is_reusable}
        return listing

    def recent(self, run: str, unflushed: Unflushed) -> Listing | None:
        """A long run's last listing, with what this node has committed since. It is renewed in the background."""
        if (taken := self._taken.get(run)) is None or not taken.is_reusable:
            return None
        if run not in self._refreshing and (time.monotonic() - taken.began) * _DUTY > taken.took:
            self._refreshing[run] = task = self._tasks.detach("listing", run, self.fresh(run, unflushed))
            task.add_done_callback(lambda _: self._refreshing.pop(run))
        listing = taken.listing
        new = _durable(unflushed) - taken.durable - listing.commits
        if not (new := new - listing.deleted.among(new)):
            return listing
        tags = {TagEntry.of_save(tag, id) for id in new for tag in unflushed.checkpoints[id].tags}
        return replace(listing, commits=listing.commits | new, tags=listing.tags | tags)
