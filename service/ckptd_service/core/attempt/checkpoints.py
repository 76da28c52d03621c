"""What this node has heard of an attempt's checkpoints."""

from collections.abc import Iterator, Mapping

from ..models import Checkpoint
from .actions import Learned

_SETTLED_KEPT = 256


class KnownCheckpoints(Mapping[str, Checkpoint]):
    """By id. A checkpoint is settled once it is durable or has failed for good, and never becomes unsettled again."""

    def __init__(self) -> None:
        self.newest_durable: Checkpoint | None = None
        self.newest_complete: Checkpoint | None = None
        self._by_id: dict[str, Checkpoint] = {}
        self._unsettled: set[str] = set()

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

    def is_buffered(self, id: str) -> bool:
        return id in self._by_id and self._by_id[id].status == "buffered"

    def has_complete_after(self, id: str) -> bool:
        return any(later > id and checkpoint.complete for later, checkpoint in reversed(self._by_id.items()))

    @property
    def unsettled(self) -> list[Checkpoint]:
        """Oldest first."""
        return [self._by_id[id] for id in sorted(self._unsettled)]

    def learn(self, checkpoint: Checkpoint) -> Learned | None:
        """Take in a checkpoint's new state, and say what is new about it, if anything is."""
        id, before, newest = checkpoint.id, self._by_id.get(checkpoint.id), self.newest_complete
        if before is checkpoint or before == checkpoint or (before and before.settled and not checkpoint.settled):
            return None
        self._by_id[id] = checkpoint
        (self._unsettled.discard if checkpoint.settled else self._unsettled.add)(id)
        if checkpoint.status == "durable" and id > (self.newest_durable.id if self.newest_durable else ""):
            self.newest_durable = checkpoint
        if is_newest := checkpoint.complete and id > (newest.id if newest else ""):
            self.newest_complete = checkpoint
        has_just_settled = checkpoint.settled and not (before and before.settled and before.status == checkpoint.status)
        return Learned(checkpoint, has_just_settled, is_newest, newest is not None and newest.health == "suspect")

    def keep_unsettled(self, ids: set[str]) -> None:
        """Forget the unsettled ones other than `ids`, and the oldest settled ones once there are many."""
        for id in self._unsettled - ids:
            del self._by_id[id]
        self._unsettled &= ids
        if len(self._by_id) > 2 * _SETTLED_KEPT:
            for id in sorted(filter(self.is_settled, self._by_id))[:-_SETTLED_KEPT]:
                del self._by_id[id]

    def note_mark(self, marked: Checkpoint) -> None:
        if self.newest_complete and self.newest_complete.id == marked.id:
            self.newest_complete = marked
