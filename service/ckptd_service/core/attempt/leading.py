"""The part of an attempt's state that only its leader has."""

import dataclasses

from ..events import Event, Settled
from ..leader import Leader
from ..messages import Announcement
from ..records import AttemptRecord
from .members import Members


class Leading:
    """Owns `Leader`, which judges the checkpoints, what is known of the members, and the passes of retention.

    `term` is the attempt that made this node the leader. If that is a later one, a restore has adopted this attempt.
    One that `is_old` has had so many attempts before it that it may be time to compact the run.
    """

    def __init__(self, record: AttemptRecord, own_node: str, term: str, *, is_old: bool) -> None:
        self.term = term
        self.adopted = term != record.id
        self.leader = Leader(record)
        self.members = Members(record, own_node)
        # Whether the store has answered for the attempt's record, and whether another job had come first.
        self.is_registered, self.is_refused = self.adopted, False
        # How many passes of retention have been asked for and how many of those are served, and the last one's error.
        self._passes_asked = self._passes_served = 0
        self._prune_error = ""
        self._keeps_all, self._is_old = record.retention.keeps_all, is_old
        self._notice = ""

    @property
    def prune_request(self) -> int | None:
        """The number of the newest request for a pass of retention, until a pass has served it."""
        return self._passes_asked if self._passes_asked > self._passes_served else None

    @property
    def busy(self) -> bool:
        """Whether there is work left that no slot shows, such as verdicts that members have yet to hear."""
        unheard = any(link.is_up and self.leader.verdicts_for(node) for node, link in self.members.links.items())
        return bool(unheard or self.prune_request or self.leader.next_commit or self.leader.merge)

    def view(self, node: str, fenced_by: str | None) -> Announcement:
        """What that node is to hear."""
        return dataclasses.replace(
            self.leader.view(node),
            replicate_to=self.members.replica_targets.get(node, ()),
            acquaintances=self.members.acquaintances.get(node, ()),
            epoch=self.members.returns,
            seats=self.members.seats.get(node, 0),
            fenced_by=fenced_by,
            notice=self._notice,
            pruning=self.prune_request is not None,
            prune_error=self._prune_error,
        )

    def handle(self, event: Event, now: float, *, is_fenced: bool) -> bool:
        """Give `Leader` an event. Returns whether there is news to announce, or new work."""
        if isinstance(event, Settled) and event.checkpoint.status == "durable" and not is_fenced:
            self.ask_for_pass()
        if has_news := self.leader.handle(event, now):
            self._notice = self.members.notice(self.leader.away)
        return has_news

    def ask_for_pass(self) -> None:
        """A run that keeps everything still piles up attempts, so an old one gets one pass to compact them."""
        if not self.adopted and (not self._keeps_all or (self._is_old and not self._passes_asked)):
            self._passes_asked += 1

    def note_pass(self, served: int, error: str) -> None:
        self._passes_served, self._prune_error = served, error
