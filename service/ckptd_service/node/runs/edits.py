"""Changes to a run's history through a sidecar, which also knows of checkpoints that are only buffered."""

import functools
import time
from collections.abc import Callable, Collection, Mapping

from ckptd_proto.names import AWAITS_FILES, attempt_of, step_of

from ...core.models import Checkpoint
from ...core.records import Mark, MetricsRecord
from ...errors import NotFound, Timeout
from ...repository import edits, prune
from ...repository.history import History
from ..attempt.pruner import Pruner
from ..node import Node
from .queries import Runs


class Edits:
    """`patience` is how long a call may wait for a buffered checkpoint to become durable."""

    def __init__(self, node: Node, runs: Runs) -> None:
        self._node = node
        self._runs = runs

    async def _durable(self, run: str, id: str, patience: float) -> None:
        attempt = self._node.attempts.get((run, attempt_of(id)))
        if attempt is None or id not in attempt.checkpoints:
            return
        attempt.want(id)
        if not await attempt.changed.until(
            lambda: attempt.checkpoints.is_settled(id) or id not in attempt.checkpoints, patience
        ):
            why = attempt.silent_nodes or (attempt.trouble.message if attempt.trouble else "it is still being flushed.")
            raise Timeout(f"step {step_of(id)} of run {run!r} did not become durable in time: {why}")
        if (checkpoint := attempt.checkpoints.get(id)) and checkpoint.problem:
            raise NotFound(checkpoint.problem.message)

    async def _resolve(self, run: str, ref: str) -> str:
        return await self._runs.read(run, lambda history: history.resolve_complete(ref))

    async def _change(self, run: str, id: str, change: Callable[[History], object]) -> Checkpoint:
        await self._runs.read(run, change)
        return await self._runs.read(run, lambda history: history.checkpoint(history.resolve(id)))

    async def _resolve_for_good(self, run: str, ref: str, patience: float) -> str:
        id = await self._resolve(run, ref)
        attempt = self._node.attempts.get((run, attempt_of(id)))
        if attempt and attempt.record.persist_every is not None:
            # Until then the next save could supersede it.
            await self._durable(run, id, patience)
        return id

    async def tag(self, run: str, name: str, ref: str, patience: float) -> Checkpoint:
        id = await self._resolve_for_good(run, ref, patience)
        return await self._change(run, id, lambda history: edits.tag(history, name, id))

    async def untag(self, run: str, name: str) -> Checkpoint:
        """Returns the checkpoint that had the tag."""

        def change(history: History) -> Checkpoint:
            had = history.checkpoint(history.tagged(name))
            edits.untag(history, name)
            return had.model_copy(update={"tags": tuple(tag for tag in had.tags if tag != name)})

        return await self._runs.read(run, change)

    async def record(self, run: str, ref: str, metrics: Mapping[str, float]) -> Checkpoint:
        id = await self._resolve(run, ref)
        own = self._node.attempts.get((run, attempt_of(id)))
        if own and id in own.checkpoints and (best := own.record.retention.keep_best) and best.metric in metrics:
            # It may be the best, which persist_every would otherwise pass over.
            own.want(id)
        done = await self._change(run, id, lambda history: edits.record(history, id, metrics))
        for pruner in self._node.pruners(run):
            pruner.ask_again()
        return done

    def expect_paths(self, run: str, id: str, paths: Collection[str]) -> None:
        for pruner in self._all_pruners(run):
            pruner.expect(id, paths)
        if (own := self._node.attempts.get((run, attempt_of(id)))) and id in own.checkpoints:
            # It may now be the newest of another family, which persist_every would pass over.
            own.want(id)

    async def add(self, run: str, id: str, late: MetricsRecord) -> None:
        await self._runs.read(run, lambda history: edits.add_late(history, id, late))
        for pruner in self._all_pruners(run):
            pruner.note_stored(id, late.paths)
            if AWAITS_FILES in late.gone:
                pruner.ask_again()
                # So that a job which ends next leaves no stand-in behind.
                await pruner.finish()

    def _all_pruners(self, run: str) -> list[Pruner]:
        return [attempt.leading.pruner for attempt in self._node.of_run(run) if attempt.leading]

    async def put_part(self, run: str, id: str, digest: str, data: bytes) -> None:
        await self._node.pools.transfers.run(lambda: edits.put_part(self._node.catalog.run(run), id, digest, data))

    async def part(self, run: str, id: str, digest: str) -> bytes:
        return await self._node.pools.transfers.run(lambda: self._node.catalog.run(run).part(id, digest))

    async def mark(self, run: str, ref: str, verdict: Mark, patience: float) -> Checkpoint:
        id = await self._resolve_for_good(run, ref, patience)
        done = await self._change(run, id, lambda history: edits.mark(history, id, verdict))
        if attempt := self._node.attempts.get((run, attempt_of(id))):
            attempt.checkpoints.note_mark(done)
        return done

    async def delete(self, run: str, id: str, patience: float) -> None:
        """It waits for a buffered checkpoint, and for the one that follows the newest durable one."""
        await self._durable(run, id, patience)

        def successor(history: History) -> str | None:
            is_newest_durable = next(history.line(history.durable), None) == id
            return history.latest() if is_newest_durable else None

        if later := await self._runs.read(run, successor):
            await self._durable(run, later, patience)
        await self._runs.ask_store(lambda: prune.delete(self._node.catalog, run, id))

    async def rollback(self, run: str, ref: str, patience: float) -> Checkpoint:
        id = await self._resolve(run, ref)
        await self._durable(run, id, patience)
        written = await self._runs.read(run, lambda history: edits.rollback(history, id))
        self._node.fence(run, written.id)
        return await self._runs.read(run, lambda history: history.checkpoint(history.resolve(id)))

    async def flush(self, patience: float) -> None:
        """Wait until the checkpoints that are buffered now are durable, or superseded by one that is."""
        deadline = time.monotonic() + patience
        owed = {a: [c.id for c in a.checkpoints.unsettled if c.complete] for a in self._node.attempts.values()}
        for attempt, ids in owed.items():
            if ids:
                attempt.want(ids[-1])
        for attempt, ids in owed.items():
            for id in ids:
                await attempt.changed.until(
                    functools.partial(attempt.checkpoints.is_settled, id), deadline - time.monotonic()
                )
        for attempt, ids in owed.items():
            for id in ids:
                if not (attempt.checkpoints.is_settled(id) and attempt.checkpoints[id].superseded):
                    await self._durable(attempt.run, id, 0)
