"""Applies an attempt's retention policy after its commits, without holding up the next flush."""

import functools
import logging
import time
from collections.abc import Callable

from ckptd_proto import text
from ckptd_proto.names import step_of

from ..errors import ServiceError
from ..logs import about
from ..repository import prune
from .means import Means

log = logging.getLogger(__name__)

# A pass lists the whole run, so in a long one passes are spaced out.
_REST_FACTOR = 4
_LONGEST_REST = 30.0


class Pruner:
    def __init__(
        self,
        run: str,
        means: Means,
        rules: Callable[[], prune.Rules],
        hurried: Callable[[], bool],
        done: Callable[[], None],
    ) -> None:
        self.error = ""
        self._run = run
        self._means = means
        self._rules = rules
        self._hurried = hurried
        self._done = done
        self._due = self._running = False

    @property
    def busy(self) -> bool:
        return self._due or self._running

    def ask(self) -> None:
        self._due = True
        self._means.changed.fire()

    async def run(self) -> None:
        changed = self._means.changed
        while True:
            await changed.until(lambda: self._due)
            self._due, self._running, began = False, True, time.monotonic()
            await self._prune()
            self._running = False
            self._done()
            await changed.until(self._hurried, min(_LONGEST_REST, _REST_FACTOR * (time.monotonic() - began)))

    async def _prune(self) -> None:
        work = functools.partial(prune.prune, self._means.catalog, self._run, self._rules())
        try:
            done = await self._means.pools.records.insist(work)
        except Exception as error:
            self.error = f"retention was not applied: {error}"
            log.error("%s", self.error, exc_info=not isinstance(error, ServiceError), extra=about(self._run))
            return
        self.error = ""
        if done.deleted:
            steps = text.listing([step_of(id) for id in done.deleted])
            log.info("deleted step %s, which freed %s", steps, text.size(done.freed_bytes), extra=about(self._run))
