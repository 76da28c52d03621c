"""Finds out what the buffers of a job's nodes hold, for a restore, and adopts the flushes that are still owed."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..core.messages import Inventory, Report
from ..core.records import Contact
from ..core.tally import STORE
from ..errors import PeerError, ServiceError
from ..logs import about
from ..repository import salvage
from ..repository.history import History, Unflushed
from ..repository.salvage import Salvaged
from .node import Node
from .peers import Outline, Place, Question, parse
from .runs import Runs

log = logging.getLogger(__name__)

T = TypeVar("T")

# A node of the job must answer. One that an earlier job had may well be gone.
_AWAIT_MEMBER = 20.0
_AWAIT_STRANGER = 2.0
_AWAIT_COMMIT = 5.0
_FRESH_FOR = 60.0


@dataclass(frozen=True)
class Survey:
    taken_at: float
    contacts: Mapping[str, Contact]
    # The nodes that have each shard, by checkpoint and rank.
    holders: Mapping[str, Mapping[int, Sequence[str]]]
    salvaged: Mapping[str, Salvaged]
    complete: frozenset[str]

    def place(self, id: str, rank: int) -> Place:
        stored = self.salvaged[id].tally.copies.get(rank, {}).get(STORE) if id in self.salvaged else None
        holders = tuple(self.contacts[node] for node in self.holders.get(id, {}).get(rank, ()))
        return Place(holders, stored.upload.index if stored and stored.upload else None)

    def outline(self, id: str) -> Outline | None:
        """Of a checkpoint that has no commit to tell."""
        if (found := self.salvaged.get(id)) is None:
            return None
        return Outline(found.checkpoint.world_size, found.layout.model_dump_json().encode() if found.layout else b"")


def assemble(
    history: History, begun: set[str], inventories: Mapping[str, Inventory], contacts: Mapping[str, Contact]
) -> tuple[History, Survey]:
    """The run with what the buffers add to it. `begun` are the ids that have a flush's hold."""
    holdings = [(node, holding) for node, inventory in inventories.items() for holding in inventory.holdings]
    found = salvage.find(history, begun, holdings)
    holders: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, inventory in inventories.items():
        unsettled = ((s.checkpoint, s.rank) for holding in inventory.holdings for s in holding.shards)
        for id, rank in (*unsettled, *inventory.cached):
            holders[id][rank].append(node)
    rival = max((inventory.newest_attempt for inventory in inventories.values()), default="")
    history = history.with_buffered(
        Unflushed(salvage.attempts_of(found), {id: s.checkpoint for id, s in found.items()}, rival)
    )
    return history, Survey(time.monotonic(), contacts, dict(holders), found, frozenset(history.complete))


class Surveys:
    def __init__(self, node: Node, runs: Runs) -> None:
        self._node = node
        self._runs = runs
        self._last: dict[str, Survey] = {}
        self._background: set[asyncio.Task[None]] = set()

    def inventory(self, run: str) -> Inventory:
        seals = (slot.seal for slot in self._node.buffer.slots.values() if slot.durable)
        return Inventory(
            tuple(attempt.holding() for attempt in self._node.of_run(run) if attempt.summaries),
            tuple((seal.shard.checkpoint, seal.shard.rank) for seal in seals if seal and seal.run == run),
            tuple(self._node.contacts(run)),
            max((attempt.record.id for attempt in self._node.of_run(run) if attempt.started), default=""),
        )

    async def _ask(self, contact: Contact, run: str, *, is_member: bool) -> Inventory | None:
        deadline = time.monotonic() + (_AWAIT_MEMBER if is_member else _AWAIT_STRANGER)
        while True:
            try:
                left = max(0.1, deadline - time.monotonic())
                return parse(Inventory, await self._node.peers.ask(contact, "Inventory", Question(run), left))
            except PeerError:
                if not is_member:
                    return None
                if time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(0.25)

    async def _take(self, run: str, members: Sequence[Contact]) -> tuple[History, Survey]:
        own = self._node.peers.own
        contacts, inventories = {own.node: own}, {own.node: self.inventory(run)}
        required = {contact.node for contact in members}
        heard_of = [*inventories[own.node].contacts, *members]
        while new := {contact.node: contact for contact in heard_of if contact.node not in contacts}:
            contacts |= new
            replies = await asyncio.gather(*(self._ask(c, run, is_member=node in required) for node, c in new.items()))
            inventories |= {node: reply for node, reply in zip(new, replies, strict=True) if reply}
            heard_of = [contact for reply in replies if reply for contact in reply.contacts]
        # In the order that a shard moves: from a buffer, under a hold, to a commit.
        holds = await self._runs.ask_store(self._node.catalog.run(run).holds)
        begun = {hold.holder for hold in holds.flushes}
        history, survey = await self._runs.read(run, lambda history: assemble(history, begun, inventories, contacts))
        self._last = {name: last for name, last in self._last.items() if survey.taken_at - last.taken_at < _FRESH_FOR}
        self._last[run] = survey
        return history, survey

    async def of(self, run: str, id: str) -> Survey:
        """A survey that knows of `id`, unless there is no such checkpoint."""
        last = self._last.get(run)
        if last and id in last.complete and time.monotonic() - last.taken_at < _FRESH_FOR:
            return last
        return (await self._take(run, ()))[1]

    def knows_peers(self, run: str, id: str) -> bool:
        """Whether the last survey found anything of the checkpoint that its commit and this node can't tell."""
        last = self._last.get(run)
        return last is not None and (id in last.salvaged or len(last.contacts) > 1)

    async def for_restore(self, run: str, members: Sequence[Contact], question: Callable[[History], T]) -> T:
        """Ask about a run with all that any buffer or unfinished flush adds to it, and see that this gets flushed."""
        history, survey = await self._take(run, members)
        in_thread = self._node.pools.records.insist
        if survey.salvaged:
            owed = [survey.salvaged[id] for id in await in_thread(lambda: list(history.line(survey.salvaged)))]
            latest = await in_thread(history.latest) if owed else None
            self._adopt(run, history.next_attempt(), survey, [found for found in owed if not found.is_uploaded])
            uploaded = [found for found in owed if found.is_uploaded and not self._is_in_hand(run, found)]
            if tasks := {asyncio.create_task(self._commit(run, found, latest)) for found in uploaded}:
                self._background = {task for task in self._background | tasks if not task.done()}
                await asyncio.wait(tasks, timeout=_AWAIT_COMMIT)
                history, _ = await self._take(run, members)
        return await in_thread(lambda: question(history))

    def _is_in_hand(self, run: str, found: Salvaged) -> bool:
        attempt = self._node.attempts.get((run, found.tally.attempt.id))
        if attempt is None or attempt.is_stuck(found.tally.id):
            return False
        # A leader goes on counting a node's shards for a while after it has gone.
        return attempt.team is None or (bool(attempt.watchers) and not attempt.notice)

    async def _commit(self, run: str, found: Salvaged, latest: str | None) -> None:
        work = functools.partial(salvage.commit, self._node.catalog.run(run), found, is_latest=found.tally.id == latest)
        # It can be read without its commit, so credentials that only read are enough.
        with contextlib.suppress(ServiceError):
            await self._node.pools.records.insist(work)
            step = found.checkpoint.step
            log.info("committed step %d, whose shards were all in the store", step, extra=about(run, step))

    def _adopt(self, run: str, term: str, survey: Survey, owed: Sequence[Salvaged]) -> None:
        for record in {found.tally.attempt for found in owed if not self._is_in_hand(run, found)}:
            tallies = [found.tally for found in survey.salvaged.values() if found.tally.attempt == record]
            copies = [by_node for tally in tallies for by_node in tally.copies.values()]
            holders = {node for by_node in copies for node in by_node} - {STORE}
            stored = Report(
                STORE,
                shards=tuple(by_node[STORE] for by_node in copies if STORE in by_node),
                piece_lists={name: data for tally in tallies for name, data in tally.piece_lists.items()},
            )
            attempt = self._node.attempt(run, record)
            attempt.last_seen = time.monotonic()
            self._node.start(attempt)
            attempt.adopt(term, [survey.contacts[node] for node in holders], stored)
