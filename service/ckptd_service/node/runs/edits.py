"""Changes to a run's history through a sidecar, which also knows of checkpoints that are only buffered."""

import functools
import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from ckptd_common.names import AWAITS_FILES, attempt_of, step_of

from ...core.models import Checkpoint
from ...core.records import Mark, MetricsRecord
from ...errors import NotFound, Timeout
from ...repository import edits, prune, refs
from ...repository.history import History
from ..attempt.pruner import Pruner
from ..node import Node
from .queries import Runs

T = TypeVar("T")
# Raises if a change must not be made. It is given the run as it is just before the write, after any wait.
Check = Callable[[History], None] | None


class Edits:
    """Changes runs. `patience` is how long a call may wait for a buffered checkpoint to become durable."""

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

    async def _write(self, run: str, change: Callable[[History], T], check: Check = None) -> T:
        def checked(history: History) -> T:
            if check:
                check(history)
            return change(history)

        return await self._runs.read(run, checked)

    async def _described(self, run: str, id: str) -> Checkpoint:
        return await self._runs.read(run, lambda history: history.checkpoint(refs.resolve(history, id)))

    async def resolve_for_good(self, run: str, ref: str, patience: float, *, durable: bool = False) -> str:
        """Wait until no later save can supersede the checkpoint, or until it is `durable`. Returns its id."""
        id = await self._runs.read(run, lambda history: refs.resolve_complete(history, ref))
        attempt = self._node.attempts.get((run, attempt_of(id)))
        if durable or (attempt and attempt.record.persist_every is not None):
            await self._durable(run, id, patience)
        return id

    async def tag(self, run: str, name: str, ref: str, patience: float, check: Check = None) -> Checkpoint:
        id = await self.resolve_for_good(run, ref, patience)
        await self._write(run, lambda history: edits.tag(history, name, id), check)
        for pruner in self._all_pruners(run):
            pruner.note_stored(id, [name])
        return await self._described(run, id)

    async def untag(self, run: str, name: str, check: Check = None) -> Checkpoint:
        """Returns the checkpoint that had the tag."""

        def change(history: History) -> Checkpoint:
            had = history.checkpoint(refs.tagged(history, name))
            edits.untag(history, name)
            return had.model_copy(update={"tags": tuple(tag for tag in had.tags if tag != name)})

        return await self._write(run, change, check)

    async def record(self, run: str, ref: str, metrics: Mapping[str, float]) -> Checkpoint:
        id = await self._runs.read(run, lambda history: refs.resolve_complete(history, ref))
        own = self._node.attempts.get((run, attempt_of(id)))
        if own and id in own.checkpoints and (best := own.record.retention.keep_best) and best.metric in metrics:
            # It may be the best, which persist_every would otherwise pass over.
            own.want(id)
        await self._runs.read(run, lambda history: edits.record(history, id, metrics))
        done = await self._described(run, id)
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
        return [attempt.pruner for attempt in self._node.of_run(run) if attempt.pruner]

    async def put_part(self, run: str, id: str, digest: str, data: bytes) -> None:
        await self._node.pools.transfers.run(lambda: edits.put_part(self._node.catalog.run(run), id, digest, data))

    async def part(self, run: str, id: str, digest: str) -> bytes:
        return await self._node.pools.transfers.run(lambda: self._node.catalog.run(run).part(id, digest))

    async def mark(self, run: str, ref: str, verdict: Mark, patience: float, check: Check = None) -> Checkpoint:
        id = await self.resolve_for_good(run, ref, patience)
        await self._write(run, lambda history: edits.mark(history, id, verdict), check)
        done = await self._described(run, id)
        if attempt := self._node.attempts.get((run, attempt_of(id))):
            attempt.note_mark(done)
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

    async def rollback(self, run: str, ref: str, patience: float, check: Check = None) -> Checkpoint:
        id = await self.resolve_for_good(run, ref, patience, durable=True)
        written = await self._write(run, lambda history: edits.rollback(history, id), check)
        self._node.fence(run, written.id)
        return await self._described(run, id)

    async def flush(self, patience: float) -> None:
        """Wait until the checkpoints that are buffered now are durable, or superseded by one that is."""
        deadline = time.monotonic() + patience
        owed = [(a, c.id) for a in self._node.attempts.values() for c in a.checkpoints.unsettled if c.complete]
        for attempt, newest in dict(owed).items():
            attempt.want(newest)
        for attempt, id in owed:
            is_settled = functools.partial(attempt.checkpoints.is_settled, id)
            await attempt.changed.until(is_settled, deadline - time.monotonic())
        for attempt, id in owed:
            if not (attempt.checkpoints.is_settled(id) and attempt.checkpoints[id].superseded):
                await self._durable(attempt.run, id, 0)
