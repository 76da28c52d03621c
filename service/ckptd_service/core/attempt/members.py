"""What a leader knows of the attempt's nodes: whose calls are up, and who keeps whose replicas."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ckptd_common import text

from ..events import Team
from ..messages import Report
from ..models import RankStatus
from ..records import AttemptRecord, Contact, Member

_NEIGHBOURS = 8
# In one tick, so that losing a thousand nodes does not hold this node's ranks up.
GONE_AT_ONCE = 64


def _acquaintances(ring: Sequence[Contact], at: int) -> tuple[Contact, ...]:
    """The nodes that one is told of: the next few, and then ever farther ones.

    A restore asks each node whom it knows. From any one it reaches all in a few rounds, even if many are gone.
    """
    steps = {*range(1, _NEIGHBOURS), *(1 << power for power in range(len(ring).bit_length()))}
    return tuple(ring[(at + step) % len(ring)] for step in sorted(steps) if step < len(ring))


@dataclass
class LinkStatus:
    """How the leader's call to one member stands."""

    contact: Contact
    is_up: bool = False
    # Why it last broke, until the member reports again.
    error: str = ""
    ranks: tuple[RankStatus, ...] = ()


class Members:
    """Each mapping is by node."""

    def __init__(self, record: AttemptRecord, own_node: str) -> None:
        self.links: dict[str, LinkStatus] = {}
        self.replica_targets: dict[str, tuple[Contact, ...]] = {}
        self.seats: dict[str, int] = {}
        self.acquaintances: dict[str, tuple[Contact, ...]] = {}
        # How often a member has come back. It may have lost its replicas, so all nodes then offer theirs again.
        self.returns = 0
        self._record = record
        self._own_node = own_node
        self._members: dict[str, Member] = {}
        # When each broken call broke, until its node counts as gone.
        self._broke_at: dict[str, float] = {}

    def set(self, members: Sequence[Member], *, with_replicas: bool) -> Team:
        self._members = {member.contact.node: member for member in members}
        ring = [member.contact for member in members]
        for at, contact in enumerate(ring):
            node = contact.node
            self.acquaintances[node] = _acquaintances(ring, at)
            if node != self._own_node and (node not in self.links or self.links[node].contact != contact):
                self.links[node] = LinkStatus(contact)
                self._broke_at.pop(node, None)
        replicas = self._place_replicas(members) if with_replicas else 0
        return Team(frozenset(self._members.keys() - {self._own_node}), replicas)

    def _place_replicas(self, members: Sequence[Member]) -> int:
        """Once all ranks are known, have each node send copies to the next ones in a ring. Returns to how many."""
        if sum(len(member.ranks) for member in members) != self._record.world_size:
            return 0
        replicas = min(self._record.replicas, len(members) - 1)
        ring, steps = sorted(members, key=lambda member: member.ranks), range(1, replicas + 1)
        for at, member in enumerate(ring):
            node = member.contact.node
            self.replica_targets[node] = tuple(ring[(at + step) % len(ring)].contact for step in steps)
            self.seats[node] = len(member.ranks) + sum(len(ring[at - step].ranks) for step in steps)
        return replicas

    def hang_up(self) -> None:
        self.links, self._broke_at = {}, {}

    def note_report(self, report: Report) -> bool:
        """Returns whether the member has come back."""
        link = self.links.get(report.node)
        is_back = link is not None and link.error != ""
        if link:
            link.is_up, link.error, link.ranks = True, "", report.ranks
        self._broke_at.pop(report.node, None)
        self.returns += is_back
        return is_back

    def note_break(self, node: str, error: str, now: float) -> None:
        if link := self.links.get(node):
            if not link.error:
                self._broke_at[node] = now
            link.is_up, link.error = False, error

    def take_gone(self, broken_before: float) -> list[LinkStatus]:
        """The calls that have been broken for too long. Each is returned once."""
        gone = [node for node, at in self._broke_at.items() if at <= broken_before][:GONE_AT_ONCE]
        for node in gone:
            del self._broke_at[node]
        return [self.links[node] for node in gone]

    def host_of(self, node: str) -> str:
        return self._members[node].contact.host if node in self._members else node

    def notice(self, away: Collection[str]) -> str:
        """A sentence that names these nodes, if there are any."""
        contacts = (self._members[node].contact for node in away if node in self._members)
        hosts = text.listing(sorted(f"{contact.host} ({contact.address})" for contact in contacts))
        return hosts and f"the sidecar on {hosts} does not answer."

    def rank_statuses(self) -> Collection[RankStatus]:
        """The ranks on the other nodes."""
        known = {status.rank: status for link in self.links.values() for status in link.ranks}
        for node, member in self._members.items():
            if (link := self.links.get(node)) and not link.is_up:
                gone = {"connected": False, "stage": "unreachable", "last_error": link.error or None}
                for rank in member.ranks:
                    last = known.get(rank) or RankStatus(rank=rank, host=member.contact.host)
                    known[rank] = last.model_copy(update=gone)
        return known.values()
