"""Uploads this node's shards of an attempt. It never gives up on the store: a failure only queues the work again."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ckptd_common.names import step_of

from ...buffer.slot import Slot
from ...core.attempt import due
from ...core.messages import Flush
from ...core.records import SealRecord
from ...errors import Corrupt, Deleted, StoreError, Unreadable
from ...logs import about
from ...repository import commits, salvage, upload
from ...repository.upload import Placed
from ...transfer.engine import MAX_CHUNKS
from ...transfer.gate import Turn
from ...transfer.kinds import PutPack
from ...transfer.together import cancel_all, wait_for_all
from .chores import Chore, Scope, StoreChore
from .reuse import still_sound

log = logging.getLogger(__name__)

# Once the trainers have gone nobody is waiting for a verdict, so the store is asked less often.
_UNWATCHED_FACTOR = 15


def _pack(slot: Slot, seal: SealRecord, positions: Sequence[int]) -> PutPack:
    parts = [(seal.chunks[at], slot.offsets[at]) for at in positions]
    crcs = [seal.crcs[at] for at in positions] if seal.crcs else []
    return PutPack.of(seal.run, seal.shard.checkpoint, str(slot.path), parts, crcs, seal.shard.attempt.compress)


class Flusher:
    """Owns the knowledge of where this node has put each chunk. Only the event loop may touch it."""

    def __init__(self, scope: Scope) -> None:
        self._attempt, self._context, self._changed = scope.attempt, scope.context, scope.changed
        self._run = scope.context.catalog.run(scope.attempt.run)
        # Where the store has each shard's chunks, by checkpoint and rank: for a retry, and as the next base.
        self._placed: dict[tuple[str, int], dict[str, Placed]] = {}
        self._indexes: dict[tuple[str, int], str] = {}
        # By rank: how many of its flushes have built on another.
        self._built: Counter[int] = Counter()
        self._try_has_failed = False
        self._unreadable_since: dict[str, float] = {}
        StoreChore(scope, "flush", lambda: due.flush(self._attempt), self._flush)
        Chore(scope, "flushing", lambda: due.look_ups(self._attempt), self._ask_store)

    async def _ask_store(self, ids: list[str]) -> None:
        """Look for commits, as the leader may have written some just before it went."""
        attempt = self._attempt
        with contextlib.suppress(StoreError):
            for id in ids:
                if attempt.is_leaderless:
                    await self._look_for_commit(id)
        pause = self._context.waits.commits * (1 if attempt.ranks.watchers else _UNWATCHED_FACTOR)
        await self._changed.until(lambda: not due.look_ups(attempt), pause)

    async def _look_for_commit(self, id: str) -> bool:
        if commit := await self._context.pools.records.run(lambda: commits.find_commit(self._run, id)):
            self._attempt.settle(self._context.catalog.remember(self._attempt.run, commit))
        return commit is not None

    async def _begin_unasked(self, flush: Flush) -> None:
        """Do what a leader would have: write the flush's hold, and see what the store has already."""
        id, in_thread = flush.checkpoint, self._context.pools.records.run
        if await self._look_for_commit(id):
            return
        try:
            await in_thread(lambda: commits.hold_for_upload(self._run, id))
        except Deleted:
            self._attempt.note_deleted(id)
            return
        there = await in_thread(lambda: salvage.indexes(self._run, id))
        for rank in there.keys() & flush.ranks:
            with contextlib.suppress(Corrupt):
                found = await in_thread(functools.partial(salvage.stored_shard, self._run, id, rank, there[rank]))
                if done := found.shards[0].upload:
                    self._attempt.note_upload(id, rank, done)

    async def _flush(self, flush: Flush) -> None:
        """Upload the shards of `flush`, for as long as its checkpoint is the one that is due."""
        attempt, id = self._attempt, flush.checkpoint
        self._try_has_failed = False
        if (current := due.ordered_flush if due.ordered_flush(attempt) else due.unasked_flush) is due.unasked_flush:
            await self._begin_unasked(flush)

        def due_ranks() -> tuple[int, ...]:
            # A drain changes the order, and one failure stops the rest of this try.
            now = None if self._try_has_failed else current(attempt)
            return now.ranks if now and now.checkpoint == id else ()

        kept = {flush.base, *attempt.shards.ids}
        self._placed = {key: at for key, at in self._placed.items() if key[0] in kept or key[0] > id}
        self._indexes = {key: index for key, index in self._indexes.items() if key in self._placed}
        slots = self._context.buffer.holding(attempt.run, id)
        await wait_for_all(
            self._upload_or_fail(flush, rank, slots[rank], due_ranks) for rank in due_ranks() if rank in flush.ranks
        )

    async def _upload_or_fail(self, flush: Flush, rank: int, slot: Slot, still_due: Callable[[], object]) -> None:
        try:
            with slot.pinned():
                await self._upload(flush, slot, still_due)
            self._unreadable_since.pop(slot.id, None)
        except Corrupt as error:
            since = self._unreadable_since.setdefault(slot.id, time.monotonic())
            if isinstance(error, Unreadable) and time.monotonic() - since < self._context.waits.buffer_error:
                raise StoreError(str(error), "busy") from None
            if self._attempt.note_damage(flush.checkpoint, rank, str(error)):
                step = step_of(flush.checkpoint)
                log.error("step %d needs another node's copy, as %s", step, error, extra=about(self._attempt.run, step))

    async def _upload(self, flush: Flush, slot: Slot, still_due: Callable[[], object]) -> None:
        """Upload the chunks that the store lacks, in packs, and then the shard's index."""
        if (seal := slot.seal) is None:
            return
        shard, pools = seal.shard, self._context.pools
        earlier = flush.base or "", shard.rank
        base = self._placed[earlier] if self._indexes.get(earlier, "") == flush.base_indexes.get(shard.rank) else {}
        if (shard.checkpoint, shard.rank) not in self._placed:
            self._placed[shard.checkpoint, shard.rank] = await self._reuse(seal, base) if base else {}
        placed = self._placed[shard.checkpoint, shard.rank]
        plan = upload.PackPlan.of(seal.chunks, placed, base, compress=shard.attempt.compress)
        await self._upload_packs(slot, seal, plan, placed, still_due)
        if all(chunk.digest in placed for chunk in seal.chunks):
            done = await pools.records.run(lambda: upload.put_index(self._run, shard, seal.chunks, placed))
            self._indexes[shard.checkpoint, shard.rank] = done.index
            self._attempt.note_upload(shard.checkpoint, shard.rank, done)

    async def _reuse(self, seal: SealRecord, base: Mapping[str, Placed]) -> dict[str, Placed]:
        shard, chunks = seal.shard, seal.chunks
        reused = await self._context.pools.cpu.run(lambda: upload.reusable(chunks, base))
        sound = await still_sound(self._context, self._run, shard.checkpoint, chunks, reused, self._built[shard.rank])
        self._built[shard.rank] += 1
        return sound

    async def _upload_packs(
        self,
        slot: Slot,
        seal: SealRecord,
        plan: upload.PackPlan,
        placed: dict[str, Placed],
        still_due: Callable[[], object],
    ) -> None:
        """Each pack is cut just before its turn, to the size that suits the connections by then."""
        engine, uploads = self._context.engine, list[asyncio.Task[None]]()

        async def put(transfer: PutPack, turn: Turn) -> None:
            try:
                with slot.reading() as file:
                    placed.update(await engine.upload(transfer, file.fd, turn))
            except Exception:
                self._try_has_failed = True
                raise

        await engine.workers.await_ready(plan.left * self._attempt.seats)
        try:
            while positions := plan.take(engine.pack_bytes(plan.left), MAX_CHUNKS):
                turn = await engine.turn(transfer := _pack(slot, seal, positions))
                if not still_due():
                    turn.end()
                    break
                uploads.append(turn.last_for(put(transfer, turn)))
        except asyncio.CancelledError:
            await cancel_all(uploads)
            raise
        await wait_for_all(uploads)
