"""Finds out what the buffers of a job's nodes hold, so that a restore knows where each shard is."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...core.messages import Inventory
from ...core.records import Contact, body_of
from ...core.tally import STORE
from ...errors import PeerError
from ...repository import salvage
from ...repository.history import History, Unflushed
from ...repository.salvage import Salvaged
from ..node import Node
from ..peers.protocol import INVENTORY, Header, Places, Question
from ..runs.queries import Runs

_FRESH_FOR = 60.0


@dataclass(frozen=True)
class Survey:
    """Where a run's buffered shards were at one moment."""

    taken_at: float
    contacts: Mapping[str, Contact]
    # The nodes that have each shard, by checkpoint and rank.
    holders: Mapping[str, Mapping[int, Sequence[str]]]
    salvaged: Mapping[str, Salvaged]
    complete: frozenset[str]
    # The checkpoints that have a flush's hold.
    begun: frozenset[str]
    # The attempts that any of the nodes has taken part in.
    attempts: frozenset[str]
    # Whether some node did not answer.
    has_gaps: bool
    # By node: the checkpoints of which its cache has chunks.
    fetched: Mapping[str, Sequence[str]]
    # Every node of a restore asks for them.
    _places: dict[str, Places] = field(default_factory=dict)

    def places(self, id: str) -> Places:
        if id not in self._places:
            held = self.holders.get(id, {})
            numbers = {node: at for at, node in enumerate({node for nodes in held.values() for node in nodes})}
            copies = self.salvaged[id].tally.copies if id in self.salvaged else {}
            uploads = {rank: by_node[STORE].upload for rank, by_node in copies.items() if STORE in by_node}
            self._places[id] = Places(
                tuple(self.contacts[node] for node in numbers),
                {rank: tuple(numbers[node] for node in nodes) for rank, nodes in held.items()},
                {rank: upload.index for rank, upload in uploads.items() if upload},
                tuple(node for node, ids in self.fetched.items() if id in ids),
            )
        return self._places[id]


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
    records = {s.tally.attempt.id: s.tally.attempt for s in found.values()}
    history = history.with_buffered(Unflushed(records, {id: s.checkpoint for id, s in found.items()}, rival))
    attempts = {holding.attempt.id for _, holding in holdings} | {one.newest_attempt for one in inventories.values()}
    return history, Survey(
        taken_at=time.monotonic(),
        contacts=contacts,
        holders=dict(holders),
        salvaged=found,
        complete=frozenset(history.complete),
        begun=frozenset(begun),
        attempts=frozenset(attempts),
        has_gaps=len(inventories) < len(contacts),
        fetched={node: inventory.fetched for node, inventory in inventories.items()},
    )


class ShardLocator:
    def __init__(self, node: Node, runs: Runs) -> None:
        self._node = node
        self._runs = runs
        self._last: dict[str, Survey] = {}

    async def inventory(self, run: str) -> Inventory:
        seals = (slot.seal for slot in self._node.buffer.slots.values() if slot.durable)
        return Inventory(
            tuple(attempt.holding() for attempt in self._node.of_run(run) if attempt.shards.summaries),
            tuple((seal.shard.checkpoint, seal.shard.rank) for seal in seals if seal and seal.run == run),
            tuple(self._node.contacts(run)),
            max((attempt.record.id for attempt in self._node.of_run(run) if attempt.started), default=""),
            tuple({window.checkpoint for window in self._node.buffer.cache.windows if window.run == run}),
        )

    async def _ask(self, contact: Contact, run: str, *, is_member: bool) -> Inventory | None:
        """A member of the job must answer. A node that an earlier job had may well be gone."""
        waits = self._node.settings.waits
        deadline = time.monotonic() + (waits.member if is_member else waits.stranger)
        while True:
            try:
                left = max(0.1, deadline - time.monotonic())
                return await self._node.peers.ask(contact, INVENTORY, Question(run), left)
            except PeerError:
                if not is_member:
                    return None
                if time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(waits.redial)

    async def survey(self, run: str, members: Sequence[Contact]) -> tuple[History, Survey]:
        """Ask the job's `members`, and every node that any of them has worked with, what they hold of the run."""
        own = self._node.peers.own
        contacts, inventories = {own.node: own}, {own.node: await self.inventory(run)}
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

    async def _knowing(self, run: str, id: str) -> Survey:
        """A survey that knows of `id`, unless there is no such checkpoint."""
        last = self._last.get(run)
        if last and id in last.complete and time.monotonic() - last.taken_at < _FRESH_FOR:
            return last
        return (await self.survey(run, ()))[1]

    async def header(self, run: str, id: str) -> Header | None:
        """The header of a checkpoint that has no commit yet, if all its shards are somewhere."""
        if (found := (await self._knowing(run, id)).salvaged.get(id)) is None:
            return None
        return Header(found.checkpoint.world_size, body_of(found.layout))

    async def places(self, run: str, id: str) -> Places:
        return (await self._knowing(run, id)).places(id)

    def knows_peers(self, run: str, id: str) -> bool:
        """Whether the last survey found anything of the checkpoint that its commit and this node can't tell."""
        last = self._last.get(run)
        return last is not None and (id in last.salvaged or len(last.contacts) > 1)
