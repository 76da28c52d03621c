"""Empties a shard's window into the store. A chunk that the rank's last shard had is not uploaded again."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ....core.records import Checked
from ....errors import StoreError
from ....repository import commits, upload
from ....repository.upload import Placed
from ....transfer.engine import MAX_CHUNKS
from ....transfer.gate import Turn
from ....transfer.kinds import PutPack
from ....transfer.together import outlast
from ...attempt.chores import Scope
from ...attempt.reuse import still_sound
from .window import SaveWindow

# The node's windows hold a pack for each connection and this many more, which the clients fill meanwhile.
_PACKS_AHEAD = 2


@dataclass(frozen=True)
class Base:
    """A shard that has been written through, for the rank's next one to build on."""

    checkpoint: str
    # By digest: all its chunks, and those that lie in packs of which it uses at least half.
    placed: Mapping[str, Placed]
    reusable: Mapping[str, Placed]
    # How many shards before it have built on each other.
    depth: int
    checked: Checked | None


class Uploader:
    """Owns the knowledge of where the store has the shard's chunks. Only the event loop may touch it."""

    def __init__(self, scope: Scope, id: str, window: SaveWindow, base: Base | None) -> None:
        self.placed: dict[str, Placed] = {}
        self._attempt, self._context, self._changed = scope.attempt, scope.context, scope.changed
        self._run = scope.context.catalog.run(scope.attempt.run)
        self._id, self._window, self._base = id, window, base
        self._plan = upload.PackPlan(window.chunks, window.size, compress=scope.attempt.record.compress)
        self._chunk_bytes = max(chunk.size for chunk in window.chunks)
        self._seen: set[str] = set()
        self._has_begun = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None

    @property
    def is_done(self) -> bool:
        return self._window.summed == len(self._window.chunks) and not self._window.places

    def as_base(self, checked: Checked | None) -> Base:
        # Which packs are mostly dead is known only at a shard's end, so their chunks move one save later than a slot's.
        reusable = upload.reusable(self._window.chunks, self.placed)
        return Base(self._id, self.placed, reusable, self._base.depth + 1 if self._base else 0, checked)

    async def run(self, is_wanted: Callable[[], bool]) -> None:
        """Upload until it `is_done`, or is no longer wanted. After a `StoreError` it may be run again."""
        await self._begin()
        self._failure = None
        try:
            while is_wanted() and not (self._failure or self.is_done):
                if self._window.fresh:
                    self._sort()
                elif positions := self._next_pack():
                    turn = await self._context.engine.turn(transfer := self._pack(positions))
                    self._note(turn.last_for(self._put(positions, transfer, turn)))
                else:
                    await self._changed.wait()
        finally:
            await outlast(list(self._tasks))
        if self._failure:
            raise self._failure

    async def _begin(self) -> None:
        """Write the holds that a leader writes for a flush. Raises `Deleted`."""
        context, run, id = self._context, self._run, self._id
        if not self._has_begun:
            await context.pools.records.run(lambda: commits.hold_for_upload(run, id))
            if base := self._base:
                known = self._attempt.checkpoints.get(base.checkpoint)
                is_committed = known is not None and known.status == "durable"
                if not await context.pools.records.run(
                    lambda: commits.hold_base(run, id, base.checkpoint, is_committed=is_committed)
                ):
                    self._base = None
            self._has_begun = True
        await context.engine.workers.await_ready(self._window.size * self._attempt.own_seats)

    def _note(self, task: asyncio.Task[None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._failure = (None if task.cancelled() else task.exception()) or self._failure
            self._changed.fire()

        self._tasks.add(task)
        task.add_done_callback(ended)

    def _sort(self) -> None:
        """Decide for each fresh chunk whether to drop it, to take it from the base, or to upload it."""
        window, offered = self._window, []
        while window.fresh:
            digest = window.chunks[position := window.fresh.popleft()].digest
            if digest in self._seen:
                window.release(position)
            elif self._base and digest in self._base.reusable:
                offered.append(position)
            else:
                self._queue(position)
            self._seen.add(digest)
        if offered and self._base:
            self._note(asyncio.create_task(self._reuse(offered, self._base)))

    def _queue(self, position: int) -> None:
        is_lasting = self._base is not None and self._window.chunks[position].digest in self._base.placed
        self._plan.add(position, is_lasting=is_lasting)

    async def _reuse(self, positions: Sequence[int], base: Base) -> None:
        """A chunk stays in the window until the store is known to have it, as nobody could send it again."""
        chunks, sound = [self._window.chunks[position] for position in positions], dict[str, Placed]()
        with contextlib.suppress(StoreError):
            offered = {chunk.digest: base.reusable[chunk.digest] for chunk in chunks}
            sound = await still_sound(self._context, self._run, self._id, chunks, offered, base.depth)
        self.placed |= sound
        for position, chunk in zip(positions, chunks, strict=True):
            (self._window.release if chunk.digest in sound else self._queue)(position)

    def _next_pack(self) -> list[int]:
        """No chunks if it is better to wait for more."""
        window, engine = self._window, self._context.engine
        part = window.slot.capacity * self._attempt.own_seats // (engine.uploads.limit + _PACKS_AHEAD)
        # Rounded down to whole chunks, small packs would leave much of the window idle.
        part += -part % self._chunk_bytes
        size = min(
            engine.pack_bytes(window.size - window.bytes_passed),
            self._plan.largest,
            part,
            window.slot.capacity // _PACKS_AHEAD,
        )
        is_all_here = window.summed == len(window.chunks)
        is_stalled = window.is_full and window.summed == window.filled and not self._tasks
        return self._plan.take(size, MAX_CHUNKS) if self._plan.left >= size or is_all_here or is_stalled else []

    def _pack(self, positions: Sequence[int]) -> PutPack:
        window = self._window
        parts = [(window.chunks[at], window.places[at]) for at in positions]
        crcs = [window.crcs[at] for at in positions] if self._context.store.wants_crc32 else []
        return PutPack.of(self._run.name, self._id, str(window.slot.path), parts, crcs, self._attempt.record.compress)

    async def _put(self, positions: Sequence[int], transfer: PutPack, turn: Turn) -> None:
        try:
            with self._window.slot.reading() as file:
                self.placed |= await self._context.engine.upload(transfer, file.fd, turn)
        except Exception:
            for position in positions:
                self._queue(position)
            raise
        for position in positions:
            self._window.release(position)
        if self._attempt.troubles.get("through") and not self._failure:
            # The rest of the shard may take minutes, and the store is back already.
            self._attempt.note_trouble("through", None)
