"""What this node has heard of an attempt's checkpoints."""

import logging
import time
from collections.abc import Container, Iterator, Mapping

from ckptd_proto import text

from ... import counters
from ...core.models import Checkpoint
from ...logs import about

log = logging.getLogger(__name__)

_SETTLED_KEPT = 256


class KnownCheckpoints(Mapping[str, Checkpoint]):
    """By id. A checkpoint is settled once it is durable or has failed for good, and never becomes unsettled again."""

    def __init__(self, run: str) -> None:
        self.newest_durable: Checkpoint | None = None
        self.newest_complete: Checkpoint | None = None
        self._run = run
        self._by_id: dict[str, Checkpoint] = {}

    def __getitem__(self, id: str) -> Checkpoint:
        return self._by_id[id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return len(self._by_id)

    def is_settled(self, id: str) -> bool:
        return id in self._by_id and self._by_id[id].settled

    def is_complete(self, id: str) -> bool:
        return id in self._by_id and self._by_id[id].complete

    def has_complete_after(self, id: str) -> bool:
        return any(later > id and checkpoint.complete for later, checkpoint in reversed(self._by_id.items()))

    @property
    def unsettled(self) -> list[Checkpoint]:
        """Oldest first."""
        return [checkpoint for _, checkpoint in sorted(self._by_id.items()) if not checkpoint.settled]

    def learn(self, checkpoint: Checkpoint) -> bool:
        """Take in a checkpoint's new state, and return whether that is news."""
        id, before = checkpoint.id, self._by_id.get(checkpoint.id)
        if before is checkpoint or before == checkpoint or (before and before.settled and not checkpoint.settled):
            return False
        self._by_id[id] = checkpoint
        if checkpoint.status == "durable" and id > (self.newest_durable.id if self.newest_durable else ""):
            self.newest_durable = checkpoint
        if checkpoint.complete and id > (self.newest_complete.id if self.newest_complete else ""):
            self._note_health(checkpoint)
        if checkpoint.settled and not (before and before.settled and before.status == checkpoint.status):
            self._count_and_log(checkpoint)
        return True

    def keep_unsettled(self, ids: Container[str]) -> None:
        """Forget the unsettled ones other than `ids`, and the oldest settled ones once there are many."""
        self._by_id = {id: checkpoint for id, checkpoint in self._by_id.items() if checkpoint.settled or id in ids}
        if len(self._by_id) > 2 * _SETTLED_KEPT:
            for id in sorted(filter(self.is_settled, self._by_id))[:-_SETTLED_KEPT]:
                del self._by_id[id]

    def note_mark(self, marked: Checkpoint) -> None:
        if self.newest_complete and self.newest_complete.id == marked.id:
            self.newest_complete = marked

    def _note_health(self, newest: Checkpoint) -> None:
        before, self.newest_complete = self.newest_complete, newest
        if newest.health == "suspect":
            counters.suspect.inc()
            if not (before and before.health == "suspect"):
                extra = about(self._run, newest.step)
                log.warning("step %d is suspect: %s", newest.step, "; ".join(newest.findings), extra=extra)

    def _count_and_log(self, settled: Checkpoint) -> None:
        counters.checkpoints.labels("superseded" if settled.superseded else settled.status).inc()
        extra = about(self._run, settled.step)
        if settled.status == "durable":
            log.info("step %d is durable (%s)", settled.step, text.size(settled.nbytes), extra=extra)
            if settled.saved_at:
                counters.durable_delay.observe(max(0.0, time.time() - settled.saved_at.timestamp()))
        elif settled.problem:
            level = logging.DEBUG if settled.superseded else logging.WARNING
            log.log(level, "%s", settled.problem.message, extra=extra)
