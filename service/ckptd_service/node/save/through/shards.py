"""The shards that a node is writing through."""

import logging
import time
from collections.abc import Collection

from ckptd_common.names import step_of

from ....buffer.slot import Claim, Slot
from ....core.models import ThroughStatus
from ....core.records import Checked
from ....errors import SlotGone
from ....logs import about
from ...attempt.runner import AttemptRunner
from ...context import NodeContext
from ..writer import Writer
from .shard import Batch, ThroughShard
from .uploader import Base

log = logging.getLogger(__name__)


class ThroughShards:
    """Owns them, and what each rank's next one may build on. Only the event loop may touch it."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        # By the id of the window's slot.
        self._shards: dict[str, ThroughShard] = {}
        self._bases: dict[tuple[AttemptRunner, int], Base] = {}
        # The runs whose running jobs have been told that their saves wait for the store.
        self._told: set[str] = set()

    def begin(self, writer: Writer, slot: Slot, claim: Claim) -> None:
        base = self._bases.get((writer.attempt, writer.rank))
        # A commit vouches that later ones use no older object that it does not. So only the very last save will do.
        if base and base.checkpoint != writer.attempt.ranks.known[writer.rank].previous:
            base = None
        self._shards[slot.id] = ThroughShard(self._context, writer, slot, claim, base, self._note_end)

    def _note_end(self, shard: ThroughShard, base: Base | None) -> None:
        del self._shards[shard.slot.id]
        if base:
            self._bases[shard.writer.attempt, shard.writer.rank] = base

    def checked(self, writer: Writer, id: str) -> Checked | None:
        """What the checks have found in the rank's last shard, if that is this one."""
        base = self._bases.get((writer.attempt, writer.rank))
        return base.checked if base and base.checkpoint == id else None

    def find(self, writer: Writer, slot_id: str, id: str | None = None) -> ThroughShard | None:
        shard = self._shards.get(slot_id)
        return shard if shard and shard.claim.client == writer.client and id in (None, shard.id) else None

    async def advance(self, writer: Writer, slot_id: str, id: str, batch: Batch, patience: float) -> list[int]:
        """Answer the call Advance."""
        if shard := self.find(writer, slot_id, id):
            return await shard.advance(batch, patience)
        if writer.attempt.has_failed(id):
            return []
        raise SlotGone(f"slot {slot_id[:40]!r} is not this client's window. Reserve one first.")

    def notice(self, attempt: AttemptRunner, message: str) -> str:
        """The message, unless the job has heard one on this node."""
        if not message or attempt.run in self._told:
            return ""
        self._told.add(attempt.run)
        log.warning("%s", message, extra=about(attempt.run))
        return message

    def of_save(self, writer: Writer, id: str) -> list[ThroughShard]:
        return [shard for shard in self._shards.values() if (shard.id, shard.claim.client) == (id, writer.client)]

    def tidy(self, running: Collection[str]) -> None:
        """Stop those whose checkpoints have failed, and those whose ranks have gone before the seal."""
        for shard in self._shards.values():
            is_present = shard.writer.rank in shard.writer.attempt.ranks.connected
            is_new = time.monotonic() - shard.claim.since < self._context.waits.claim
            if not (shard.is_wanted and (shard.is_sealed or is_present or is_new)):
                shard.stop()
        self._bases = {key: base for key, base in self._bases.items() if key[1] in key[0].ranks.connected}
        self._told.intersection_update(running)

    def statuses(self) -> tuple[ThroughStatus, ...]:
        return tuple(
            ThroughStatus(
                run=shard.writer.attempt.run,
                step=step_of(shard.id),
                rank=shard.writer.rank,
                nbytes=shard.claim.size,
                done_bytes=shard.window.bytes_passed if shard.window else 0,
                window_bytes=shard.slot.capacity,
            )
            for shard in self._shards.values()
        )
