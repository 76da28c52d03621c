"""Sends this node's shards to the nodes that keep copies of them."""

import asyncio
import contextlib
import functools
import logging

from ckptd_common.names import step_of

from ...buffer.slot import Slot
from ...core import records
from ...core.attempt import due
from ...core.attempt.shards import Replica
from ...core.records import Contact
from ...errors import BufferFull, Corrupt, ServiceError
from ...logs import about
from ...transfer.kinds import Send
from ...typed_json import parse
from ..peers.calls import BROKEN_CALL
from ..peers.protocol import COPY, Wanted
from .chores import Chore, Scope

log = logging.getLogger(__name__)


class Replicator:
    """Has a chore for each route: a rank, and a node that keeps copies of its shards."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._attempt, self._context = scope, scope.attempt, scope.context
        self._routes: set[tuple[int, Contact]] = set()

    def add_routes(self) -> None:
        for route in due.replicas(self._attempt).keys() - self._routes:
            self._routes.add(route)
            Chore(self._scope, "replicating", functools.partial(self._next, route), self._try)

    def _next(self, route: tuple[int, Contact]) -> Replica | None:
        return due.replicas(self._attempt).get(route)

    async def _try(self, replica: Replica) -> None:
        try:
            await self._replicate(replica.checkpoint, replica.rank, replica.target)
            self._attempt.note_replica(replica)
        except BufferFull:
            # That node has no place for it, so the store stands in for the copy.
            self._attempt.note_replica(replica)
            self._attempt.want(replica.checkpoint)
        except ServiceError as error:
            step, is_hopeless = step_of(replica.checkpoint), isinstance(error, Corrupt)
            message = f"step {step} was not copied to {replica.target.host}: {error}"
            if message != self._attempt.shards.replica_errors.get(replica.rank):
                log.warning("a shard was not replicated: %s", error, extra=about(self._attempt.run, step))
            self._attempt.note_replica(replica, message, is_done=is_hopeless)
            if not is_hopeless:
                await asyncio.sleep(2 * self._context.waits.redial)

    async def _replicate(self, id: str, rank: int, target: Contact) -> None:
        attempt, changed = self._attempt, self._scope.changed
        if (slot := self._context.buffer.holding(attempt.run, id).get(rank)) is None:
            return
        with slot.pinned():
            sending = asyncio.create_task(self._send(slot, target))
            sending.add_done_callback(lambda _: changed.fire())
            try:
                # The target may be waiting for room, and must not keep the slot pinned once it is settled.
                await changed.until(lambda: sending.done() or not attempt.needs_slot(id, rank))
            finally:
                sending.cancel()
                (error,) = await asyncio.gather(sending, return_exceptions=True)
        if isinstance(error, Exception):
            raise error

    async def _send(self, slot: Slot, target: Contact) -> None:
        if (seal := slot.seal) is None:
            return
        with self._context.peers.call(target, COPY) as call, slot.reading() as file:
            # The call may be refused before this is written. The read then says why.
            with contextlib.suppress(*BROKEN_CALL):
                await call.write(records.encode(seal))
            if answer := await call.read():
                wanted = parse(Wanted, answer)
                await self._context.bulk.carry(target, wanted.ticket, Send, file, slot.spans(wanted.positions))
                await call.done_writing()
                await call.read()
