"""Sends this node's shards to the nodes that keep copies of them."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator

from ckptd_proto import wire
from ckptd_proto.names import step_of

from ..buffer.slot import Slot
from ..core import records
from ..core.records import Contact
from ..errors import Corrupt, ServiceError
from ..logs import about
from .attempt import Attempt
from .means import Means

log = logging.getLogger(__name__)

_PAUSE = 0.5


class Replicator:
    def __init__(self, attempt: Attempt, means: Means) -> None:
        self._attempt = attempt
        self._means = means
        # By rank and target. Each sends its shards in order, so that all nodes complete the same checkpoint first.
        self._lanes: dict[tuple[int, Contact], asyncio.Task[None]] = {}
        self._sent: set[tuple[str, int, Contact, int]] = set()

    def _due(self) -> dict[tuple[int, Contact], str]:
        attempt, news = self._attempt, self._attempt.announcement
        self._sent = {sent for sent in self._sent if sent[:2] in attempt.summaries}
        return {
            (rank, target): id
            for (id, rank), summary in sorted(attempt.summaries.items(), reverse=True)
            for target in news.replicate_to
            if not (summary.replica or summary.upload or attempt.on_its_own)
            and (id, rank, target, news.epoch) not in self._sent
        }

    async def run(self) -> None:
        try:
            while True:
                self._lanes = {lane: task for lane, task in self._lanes.items() if not task.done()}
                for lane, id in self._due().items():
                    if lane not in self._lanes:
                        self._lanes[lane] = asyncio.create_task(self._replicate(id, *lane))
                        self._lanes[lane].add_done_callback(lambda _: self._means.changed.fire())
                await self._means.changed.wait()
        finally:
            for task in self._lanes.values():
                task.cancel()

    async def _replicate(self, id: str, rank: int, target: Contact) -> None:
        attempt, epoch = self._attempt, self._attempt.announcement.epoch
        if slot := self._means.buffer.holding(attempt.run, id).get(rank):
            with slot.pinned():
                sending = asyncio.create_task(self._send(slot, target))
                sending.add_done_callback(lambda _: self._means.changed.fire())
                try:
                    # The target may be waiting for room, and must not keep the slot pinned once it is settled.
                    await self._means.changed.until(lambda: sending.done() or not attempt.needs_slot(id, rank))
                finally:
                    sending.cancel()
                    (error,) = await asyncio.gather(sending, return_exceptions=True)
            if isinstance(error, Exception):
                attempt.blame(rank, f"step {step_of(id)} was not copied to {target.host}: {error}")
                trace = None if isinstance(error, ServiceError) else error
                log.warning(
                    "a shard was not replicated: %s", error, exc_info=trace, extra=about(attempt.run, step_of(id))
                )
                if not isinstance(error, Corrupt):
                    await asyncio.sleep(_PAUSE)
                    return
        self._sent.add((id, rank, target, epoch))

    async def _send(self, slot: Slot, target: Contact) -> None:
        if (seal := slot.seal) is None:
            return
        with self._means.peers.call(target, "Replicate", "stream_stream") as call:
            await call.write(records.encode(seal))
            # An empty answer means that it has the shard, or has no more use for it.
            if await call.read():
                async for part in self._parts(slot):
                    await call.write(part)
                await call.done_writing()
                await call.read()

    async def _parts(self, slot: Slot) -> AsyncIterator[bytes]:
        for position in range(len(slot.chunks)):
            data = await self._means.pools.cpu.run(functools.partial(slot.copy_chunk, position))
            for start in range(0, len(data), wire.MESSAGE_BYTES):
                yield data[start : start + wire.MESSAGE_BYTES]
