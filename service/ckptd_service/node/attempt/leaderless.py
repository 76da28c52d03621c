"""The role of a follower that has lost touch with its leader."""

from typing import TYPE_CHECKING

from ...core.tally import Tally

if TYPE_CHECKING:
    from .runner import AttemptRunner


class Leaderless:
    """It keeps its shards until a leader calls. Meanwhile its flusher asks the store what has been committed."""

    def __init__(self, attempt: "AttemptRunner") -> None:
        self._attempt = attempt

    def report(self) -> None:
        """With nobody to tell, describe each new checkpoint from this node's shards alone."""
        attempt, shards = self._attempt, self._attempt.shards
        tallies = {id: Tally(id, attempt.record) for id in shards.ids}
        for (id, _), summary in shards.summaries.items():
            tallies[id].add(attempt.context.peers.node, summary, shards.piece_lists)
        for id, tally in sorted(tallies.items()):
            if not attempt.checkpoints.is_complete(id):
                attempt.learn(tally.describe("incomplete"))

    def stop(self) -> None:
        """It has no tasks."""
