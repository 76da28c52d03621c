"""Before a restore: waits for flushes on nodes that the job knows nothing of, as when it restarts on new nodes."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence

from ckptd_common.names import attempt_of, step_of

from ...core import lineage
from ...core.records import Contact
from ...errors import Corrupt
from ...repository.history import History
from ..node import Node
from .locator import ShardLocator, Survey

_LOOKS_PER_WAIT = 20


def _ahead(history: History, begun: frozenset[str]) -> list[str]:
    """The flushes that have begun, and would be newer than `latest` if they ended. The newest comes first."""
    unfinished = begun - history.complete - history.listing.deleted.among(begun)
    ids = {id for id in unfinished if attempt_of(id) in history.attempts}
    # The restore itself says what is wrong with a damaged lineage.
    with contextlib.suppress(Corrupt):
        known = history.complete | ids
        line = lineage.on_line(lineage.stretches(history.attempts, known, history.parent), known) if ids else ()
        return list(itertools.takewhile(ids.__contains__, line))
    return []


class OtherFlushes:
    """A flush's hold shows that it has begun, and its growing list of objects that it is still going on."""

    def __init__(self, node: Node, locator: ShardLocator) -> None:
        self._node = node
        self._locator = locator
        self._in_thread = node.pools.records.run
        # By run: the flush that the last restore gave up on. An adapter reads a checkpoint in several restores.
        self._given_up: dict[str, str] = {}

    async def survey(self, run: str, members: Sequence[Contact], patience: float) -> tuple[History, Survey, list[str]]:
        """As `ShardLocator.survey`, once those flushes have ended or fallen silent. It also returns warnings."""
        deadline = time.monotonic() + patience
        history, survey = await self._locator.survey(run, members)
        ahead = await self._in_thread(lambda: _ahead(history, survey.begun))
        if not ahead:
            return history, survey, []
        newest = ahead[0]
        if attempt_of(newest) in survey.attempts:
            # Its nodes are known, and have been asked. If all have answered, the save was never whole.
            return history, survey, [_warning(run, newest)] if survey.has_gaps else []
        quiet, objects, moved_at = self._node.settings.waits.other_flush, set[str](), time.monotonic()
        while not any(id >= newest for id in history.complete):
            if self._given_up.get(run) == newest or time.monotonic() >= min(deadline, moved_at + quiet):
                self._given_up[run] = newest
                return history, survey, [_warning(run, newest)]
            if (found := await self._objects(history, survey)) != objects:
                objects, moved_at = found, time.monotonic()
            await asyncio.sleep(quiet / _LOOKS_PER_WAIT)
            history, survey = await self._locator.survey(run, members)
        return history, survey, []

    async def _objects(self, history: History, survey: Survey) -> set[str]:
        """What the flushes have uploaded so far."""
        return await self._in_thread(
            lambda: {item.key for id in _ahead(history, survey.begun) for item in history.run.data(id)}
        )


def _warning(run: str, id: str) -> str:
    return (
        f"step {step_of(id)} of run {run!r} was never made durable. Its save was cut off, or some of its shards are on "
        "no node that answers. The restore goes on without it."
    )
