"""Sees that the store still has the chunks that a flush takes from the one before.

Otherwise one lost or damaged pack would spoil every later checkpoint, each of them reported durable.
"""

import functools
import logging
import shlex
from collections.abc import Mapping, Sequence

from ckptd_common.names import step_of

from ...core.records import Chunk, Pack
from ...logs import about
from ...repository import download, upload
from ...repository.run import StoredRun
from ...repository.upload import Placed
from ...transfer.engine import MAX_CHUNKS
from ...transfer.kinds import CheckRange
from ...transfer.together import wait_for_all
from ..context import NodeContext

log = logging.getLogger(__name__)


async def still_sound(
    context: NodeContext, run: StoredRun, id: str, chunks: Sequence[Chunk], reused: Mapping[str, Placed], flush: int
) -> dict[str, Placed]:
    """Those of `reused` that checkpoint `id` may use. `flush` counts the rank's flushes that have built on another.

    Every pack is looked for, and a share of the chunks is read back. A pack that fails is not used again.
    """
    damage: dict[str, str] = {}

    def plan() -> tuple[set[Pack], list[CheckRange]]:
        checks = [
            CheckRange(run.name, pack.name, tuple(due[at] for at in group))
            for pack, due in upload.due_for_check(chunks, reused, flush).items()
            for group in download.plan_ranges(due, range(len(due)), count=MAX_CHUNKS)
        ]
        return {at.pack for at in reused.values()}, checks

    async def look_for(packs: set[Pack]) -> None:
        for pack in await context.pools.records.run(functools.partial(download.lacking, run, packs)):
            damage[pack.name] = f"{run.store.name(run.pack_key(pack.name))} is missing or too short."

    async def check(transfer: CheckRange) -> None:
        if found := await context.engine.check(transfer):
            damage[transfer.pack] = found

    packs, checks = await context.pools.cpu.run(plan)
    await wait_for_all([look_for(packs), *map(check, checks)])
    if damage:
        log.error(
            "%s Step %d stores those bytes again. `ckptd verify %s` lists the earlier checkpoints that are damaged.",
            damage[min(damage)],
            step_of(id),
            shlex.quote(run.name),
            extra=about(run.name, step_of(id)),
        )
    return {digest: at for digest, at in reused.items() if at.pack.name not in damage}
