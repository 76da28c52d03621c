"""Chooses the chunks that a flush takes from the one before, and sees that the store still has them.

Otherwise one lost or damaged pack would spoil every later checkpoint, each of them reported durable.
"""

import functools
import logging
import shlex
from collections import Counter
from collections.abc import Mapping

from ckptd_common.names import step_of

from ...core.records import Pack, SealRecord
from ...logs import about
from ...repository import download, upload
from ...repository.upload import Placed
from ...transfer.engine import MAX_CHUNKS
from ...transfer.kinds import CheckRange
from ...transfer.together import wait_for_all
from ..context import NodeContext

log = logging.getLogger(__name__)


class ChunkReuse:
    """For one attempt's flushes on one node. Only the event loop may touch it."""

    def __init__(self, context: NodeContext, run: str) -> None:
        self._context = context
        self._run = context.catalog.run(run)
        # By rank: how many of its flushes have built on another.
        self._flushes: Counter[int] = Counter()

    async def choose(self, seal: SealRecord, base: Mapping[str, Placed]) -> dict[str, Placed]:
        """Every pack is looked for, and a share of the chunks is read back. A pack that fails is not used again."""
        pools, engine, run, rank = self._context.pools, self._context.engine, self._run, seal.shard.rank
        damage: dict[str, str] = {}

        def plan() -> tuple[dict[str, Placed], set[Pack], list[CheckRange]]:
            reused = upload.reusable(seal.chunks, base)
            checks = [
                CheckRange(run.name, pack.name, tuple(chunks[at] for at in group))
                for pack, chunks in upload.due_for_check(seal.chunks, reused, self._flushes[rank]).items()
                for group in download.plan_ranges(chunks, range(len(chunks)), count=MAX_CHUNKS)
            ]
            return reused, {at.pack for at in reused.values()}, checks

        async def look_for(packs: set[Pack]) -> None:
            for pack in await pools.records.run(functools.partial(download.lacking, run, packs)):
                damage[pack.name] = f"{run.store.name(run.pack_key(pack.name))} is missing or too short."

        async def check(transfer: CheckRange) -> None:
            if found := await engine.check(transfer):
                damage[transfer.pack] = found

        reused, packs, checks = await pools.cpu.run(plan)
        await wait_for_all([look_for(packs), *map(check, checks)])
        self._flushes[rank] += 1
        if not damage:
            return reused
        step = step_of(seal.shard.checkpoint)
        log.error(
            "%s Step %d stores those bytes again. `ckptd verify %s` lists the earlier checkpoints that are damaged.",
            damage[min(damage)],
            step,
            shlex.quote(run.name),
            extra=about(run.name, step),
        )
        return {digest: at for digest, at in reused.items() if at.pack.name not in damage}
