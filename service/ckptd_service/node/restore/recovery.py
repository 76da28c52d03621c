"""Before a restore: finishes the flushes and commits that the run's last job left undone."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from ...core.messages import Report
from ...core.records import Contact
from ...core.tally import STORE
from ...errors import ServiceError
from ...logs import about
from ...repository import salvage
from ...repository.history import History
from ...repository.salvage import Salvaged
from ..node import Node
from .locator import ShardLocator, Survey
from .other_flushes import OtherFlushes
from .store_probe import StoreProbe

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, node: Node, locator: ShardLocator) -> None:
        self._node = node
        self._locator = locator
        self._other_flushes = OtherFlushes(node, locator)
        self.probe = StoreProbe(node)

    async def gather(self, run: str, members: Sequence[Contact], patience: float) -> tuple[History, list[str]]:
        """Return the run with all that any buffer or unfinished flush adds to it, and warnings of what is lost.

        `patience` is how long the caller waits for the answer.
        """
        await self.probe.check(run, members)
        history, survey, warnings = await self._other_flushes.survey(run, members, patience / 2)
        return await self._finish_flushes(run, members, history, survey) if survey.salvaged else history, warnings

    def is_in_doubt(self, run: str) -> bool:
        """Whether this node has shards whose job and leader have gone, and can't tell alone if they are whole."""
        return any(a.is_leaderless and a.shards.summaries and not a.ranks.watchers for a in self._node.of_run(run))

    async def look_around(self, run: str) -> History:
        """For a process that reads alone: the run with what the known nodes add to it. It changes nothing."""
        return (await self._locator.survey(run, ()))[0]

    async def _finish_flushes(self, run: str, members: Sequence[Contact], history: History, survey: Survey) -> History:
        """Commit each checkpoint whose shards are all in the store. For any other, this node adopts its attempt."""
        in_thread = self._node.pools.records.run
        owed = [survey.salvaged[id] for id in await in_thread(lambda: list(history.line(survey.salvaged)))]
        latest = await in_thread(history.latest) if owed else None
        orphans = [found for found in owed if not self._is_in_hand(run, found)]
        self._adopt(run, history.next_attempt(), survey, [found for found in orphans if not found.tally.is_uploaded])
        commits = [
            self._node.tasks.detach("recovery", run, self._commit(run, found, latest))
            for found in orphans
            if found.tally.is_uploaded and not self._is_in_hand(run, found)
        ]
        if commits:
            await asyncio.wait(commits, timeout=self._node.settings.waits.hold)
            history, _ = await self._locator.survey(run, members)
        return history

    def _is_in_hand(self, run: str, found: Salvaged) -> bool:
        """Whether a leader is going to commit it without help."""
        attempt = self._node.attempts.get((run, found.tally.attempt.id))
        if attempt is None or attempt.is_stuck(found.tally.id):
            return False
        # A leader goes on counting a node's shards for a while after it has gone.
        return attempt.team is None or (bool(attempt.ranks.watchers) and not attempt.silent_nodes)

    async def _commit(self, run: str, found: Salvaged, latest: str | None) -> None:
        stored, in_thread = self._node.catalog.run(run), self._node.pools.records.run
        # It can be read without its commit, so credentials that only read are enough.
        with contextlib.suppress(ServiceError):
            # Other nodes may have uploaded their shards to another store of the same name.
            if len(await in_thread(lambda: salvage.indexes(stored, found.tally.id))) < found.tally.attempt.world_size:
                return
            await in_thread(lambda: salvage.commit(stored, found, is_latest=found.tally.id == latest))
            step = found.checkpoint.step
            log.info("committed step %d, whose shards were all in the store", step, extra=about(run, step))

    def _adopt(self, run: str, term: str, survey: Survey, orphans: Sequence[Salvaged]) -> None:
        for id, record in {found.tally.attempt.id: found.tally.attempt for found in orphans}.items():
            tallies = [found.tally for found in survey.salvaged.values() if found.tally.attempt.id == id]
            copies = [by_node for tally in tallies for by_node in tally.copies.values()]
            holders = {node for by_node in copies for node in by_node} - {STORE}
            stored = Report(
                STORE,
                shards=tuple(by_node[STORE] for by_node in copies if STORE in by_node),
                piece_lists={name: data for tally in tallies for name, data in tally.piece_lists.items()},
            )
            attempt = self._node.attempt(run, record)
            self._node.start(attempt)
            if attempt.adopt(term, self._node.peers.own, [survey.contacts[node] for node in holders], stored):
                log.info("finishing the flushes of attempt %s", id, extra=about(run))
