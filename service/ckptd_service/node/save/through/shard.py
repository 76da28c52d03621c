"""One shard on its way through a window, from its reservation until the store has its index."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptd_common.names import step_of
from ckptd_proto.wire import REFUSALS_BEFORE_RAISING

from ....buffer.slot import Claim, Slot
from ....core.attempt.shards import Stored
from ....core.records import SealRecord, Shard
from ....errors import Corrupt, Deleted, Fenced, SlotGone, Timeout, Unavailable
from ....repository import upload
from ...attempt.chores import Scope, StoreChore
from ...context import NodeContext
from ...runtime.signal import Signal
from ..examine import AskedChecks, examine_hits
from ..writer import Writer
from .uploader import Base, Uploader
from .window import Contents, SaveWindow

# A wait for a whole batch's room makes do with less after this long. It then also looks for news of the store.
_LOOK_AGAIN = 0.05


class Batch(NamedTuple):
    """sidecar.proto says what each field means."""

    contents: Contents | None
    filled: int
    digests: Sequence[str]


class ThroughShard:
    """Owns the window's slot until `on_end` is called. Only the event loop may touch it.

    The index is written last, and only after the seal. So no restore finds a shard that was cut off.
    """

    def __init__(
        self,
        context: NodeContext,
        writer: Writer,
        slot: Slot,
        claim: Claim,
        base: Base | None,
        on_end: Callable[["ThroughShard", Base | None], None],
    ) -> None:
        self.writer, self.slot, self.claim = writer, slot, claim
        self.id = claim.checkpoint
        self.window: SaveWindow | None = None
        self._context, self._attempt, self._base, self._on_end = context, writer.attempt, base, on_end
        self._uploader: Uploader | None = None
        self._seal: tuple[Shard, AskedChecks | None] | None = None
        self._is_stopped = self._has_ended = False
        self._changed = Signal()
        self._scope = Scope(self._attempt, context, self._changed)
        slot.claim, slot.is_window, slot.pins = claim, True, slot.pins + 1
        slot.keep_open()
        self._attempt.begin_through(writer.rank, self.id)
        StoreChore(self._scope, "through", lambda: None if self._has_ended else self, lambda _: self._work())
        self._scope.wake()

    @property
    def is_sealed(self) -> bool:
        return self._seal is not None

    @property
    def is_wanted(self) -> bool:
        return not (self._is_stopped or self._attempt.checkpoints.is_settled(self.id))

    def stop(self) -> None:
        """Upload no more. The slot comes free once the transfers that read it have ended."""
        self._is_stopped = True
        self._changed.fire()

    def _fail(self, kind: str, why: object) -> None:
        if self.is_wanted:
            self._attempt.fail(self.id, kind, f"step {step_of(self.id)} was not saved: {why}")
        self.stop()

    # The client's side.

    async def advance(self, batch: Batch, patience: float) -> list[int]:
        """Answer the call Advance."""
        contents, filled, digests = batch
        window = self.window or self._open(contents)
        if filled not in (window.filled, window.granted):
            raise ValueError(f"the client has places for {window.granted} chunks, and not for {filled}.")
        if filled > window.filled and self.is_wanted:
            self.slot.pins += 1
            work = self._checksum(window, window.take_filled(), digests)
            checking = self._context.tasks.detach("sealing", self._attempt.run, work)
            # A stream's chunks can be sent again only while its client still waits.
            if digests:
                await asyncio.shield(checking)
        return await self._next_places(window, patience)

    def _open(self, contents: Contents | None) -> SaveWindow:
        sizes = [chunk.size for chunk in contents.chunks] if contents else []
        if contents is None or sum(sizes) != self.claim.size or max(sizes) > self.slot.capacity:
            raise ValueError(f"the first call lists chunks that fit the window, of {self.claim.size} bytes in all.")
        if max(sum(contents.tree), sum(contents.pieces)) > self.claim.size:
            raise ValueError("the tree or the list of pieces lies outside the shard.")
        self.window = SaveWindow(self._context, self.slot, contents, self._changed)
        self._uploader = Uploader(self._scope, self.id, self.window, self._base)
        self._changed.fire()
        return self.window

    async def _checksum(self, window: SaveWindow, positions: range, digests: Sequence[str]) -> None:
        """It takes over a pin of the slot."""
        try:
            if not await window.checksum(positions, digests):
                self.stop()
        except Corrupt as error:
            self._fail(error.kind, error)
        finally:
            self.slot.pins -= 1

    async def _next_places(self, window: SaveWindow, patience: float) -> list[int]:
        began = time.monotonic()
        try:
            while self.is_wanted and window.filled < len(window.chunks):
                await self._changed.until(lambda: window.has_room_for_a_batch or not self.is_wanted, _LOOK_AGAIN)
                if self.is_wanted and (places := window.grant()):
                    return places
                trouble = self._attempt.own_trouble
                if trouble and trouble.refusals >= REFUSALS_BEFORE_RAISING:
                    raise Unavailable(f"step {step_of(self.id)} must go straight to the store: {trouble.message}")
                if time.monotonic() - began >= patience:
                    raise Timeout(f"step {step_of(self.id)} {self._why_stuck(patience)}")
                if not window.is_full:
                    window.is_full = True
                    self._changed.fire()
                await self._changed.wait(_LOOK_AGAIN)
        finally:
            window.is_full = False
        if self._is_stopped and not self._attempt.has_failed(self.id):
            raise SlotGone("the shard's window has been given up. Reserve another.")
        return []

    def _why_stuck(self, seconds: float) -> str:
        why = trouble.message if (trouble := self._attempt.own_trouble) else "Raise the timeout, or see `ckptd status`."
        return f"must go straight to {self._context.settings.store}, which took nothing for {seconds:.0f} s. {why}"

    async def seal(self, shard: Shard, checks: AskedChecks | None, patience: float) -> bool:
        """Let the index be written. Returns whether the shard has ended, for which each later call waits."""
        window = self.window
        if not self.is_wanted:
            return True
        if window is None or window.filled < len(window.chunks):
            raise ValueError("the shard can't be sealed before all its chunks have been handed over.")
        if (shard.tree, shard.pieces) != (window.contents.tree, window.contents.pieces):
            raise ValueError("the seal has another tree or list of pieces than the shard began with.")
        if self._seal is None:
            # A restore that finds it in the store must not pass it over either.
            self._seal = shard.model_copy(update={"persist": True}), checks
            self._changed.fire()
            return False
        passed = window.bytes_passed
        if await self._changed.until(lambda: self._has_ended, patience):
            return True
        if window.bytes_passed == passed:
            self._fail(Unavailable.kind, f"it {self._why_stuck(patience)}")
        return not self.is_wanted

    # The store's side.

    async def _work(self) -> None:
        """After a `StoreError` it is called again."""
        stored = None
        try:
            await self._changed.until(lambda: self.window or not self.is_wanted)
            await self._await_registration()
            if self.is_wanted and self._uploader:
                await self._uploader.run(lambda: self.is_wanted)
            await self._changed.until(lambda: self._seal or not self.is_wanted)
            if self.is_wanted and self.window and self._uploader and self._seal:
                stored = await self._write_index(self.window, self._uploader, *self._seal)
        except (Corrupt, Deleted, Fenced) as error:
            self._fail(error.kind, error)
        self._has_ended = True
        self.slot.claim, self.slot.pins = None, self.slot.pins - 1
        self.slot.set_seal(None)
        self._attempt.end_through(self.writer.rank, self.id, stored)
        self._on_end(self, self._uploader.as_base(stored.seal.shard.checked) if stored and self._uploader else None)
        self._changed.fire()

    async def _await_registration(self) -> None:
        """A job that was started twice must not leave a whole checkpoint in the store, for a restore to find."""
        attempt = self._attempt
        while self.writer.rank == 0 and self.is_wanted and (leading := attempt.leading):
            if leading.is_refused or (attempt.fenced_by and attempt.ranks.known[0].previous is None):
                raise Fenced(attempt.refusal)
            if leading.is_registered:
                return
            await attempt.changed.wait(_LOOK_AGAIN)

    async def _write_index(
        self, window: SaveWindow, uploader: Uploader, shard: Shard, checks: AskedChecks | None
    ) -> Stored:
        pools, chunks = self._context.pools, tuple(window.chunks)
        if checks and window.contents.floats is not None:
            checked = await pools.cpu.run(functools.partial(examine_hits, window.read, shard, checks, window.hits))
            shard = shard.model_copy(update={"checked": checked})
        run, store = self._context.catalog.run(self._attempt.run), self._context.settings.store
        done = await pools.records.run(lambda: upload.put_index(run, shard, chunks, uploader.placed))
        seal = SealRecord(store=store, run=run.name, client=self.writer.client, shard=shard, chunks=chunks)
        return Stored(seal, window.read(*shard.pieces), done)
