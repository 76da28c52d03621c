"""The calls between sidecars, and their messages, which are JSON. Shards take the bulk port.

A job's sidecars have one `PROTOCOL`, so any change here raises that number.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from ...core.messages import Inventory, Report
from ...core.models import Job
from ...core.records import AttemptRecord, CheckpointId, Chunk, Contact, Count, Digest, PackName, RunName
from ...core.roster import Roster

SERVICE = "ckptd.peer.v1.Peer"
# Names the node and the store that the caller expects, so that a reused address can't pass for it.
ADDRESSEE_KEY = "ckptd-addressee"

# What a node has found of another's probe. On a network file system, a file that is not there yet is unknown.
Sighting = Literal["seen", "absent", "unknown"]

T = TypeVar("T")


@dataclass(frozen=True)
class Appointment:
    """The first message from a leader."""

    run: RunName
    attempt: AttemptRecord
    term: str
    leader: Contact
    member: Contact


@dataclass(frozen=True)
class Question:
    """Each call uses only the fields that it needs."""

    run: RunName
    checkpoint: CheckpointId | Literal[""] = ""
    attempt: str = ""
    rank: int = 0
    positions: tuple[int, ...] = ()
    # Names a probe in the store.
    token: Digest | Literal[""] = ""
    # Names a restore, and the calling node by its number in that.
    restore: str = ""
    node: Count = 0
    # Records, by their names: the digest of each rank's index, and a layout.
    indexes: Mapping[Count, Digest] = field(default_factory=dict)
    layout: PackName | Literal[""] = ""
    # Chunks, and the nodes from which the caller can't have them.
    digests: tuple[Digest, ...] = ()
    failed: tuple[int, ...] = ()


@dataclass(frozen=True)
class ShardIndex:
    tree: tuple[int, int]
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class Ticket:
    """Lets the caller use the bulk port for the chunks of one call, for as long as that is open."""

    # On the host that was called.
    port: int
    name: str
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Wanted:
    """The positions of the chunks that a node lacks for its copy of a shard."""

    ticket: Ticket
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Places:
    """Where a checkpoint's shards are, other than in committed indexes."""

    nodes: tuple[Contact, ...] = ()
    # By rank: which of `nodes` have it in a slot, and the digest of an index that no commit names yet.
    holders: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    indexes: Mapping[int, Digest] = field(default_factory=dict)
    # The names of the nodes that have some of it in their caches.
    caches: tuple[str, ...] = ()


@dataclass(frozen=True)
class Records:
    """As the store has them, so that the caller can verify them."""

    indexes: dict[int, bytes]
    layout: bytes


@dataclass(frozen=True)
class Claims:
    # For each chunk, the number of its owner.
    owners: tuple[Count, ...]


@dataclass(frozen=True)
class Loan:
    """Those of the chunks asked for that lie in one window of the cache."""

    ticket: Ticket
    digests: tuple[Digest, ...]
    # Whether they were read from the store for this restore, and not for an earlier one.
    is_new: bool


@dataclass(frozen=True)
class Loans:
    # `None` while the chunks are on their way from the store.
    loans: tuple[Loan, ...] | None


@dataclass(frozen=True)
class Header:
    """What a reader needs before it can ask for any shard."""

    world_size: int
    # The body of the layout record, or nothing.
    layout: bytes


@dataclass(frozen=True)
class Query(Generic[T]):
    """A call that takes a `Question` and gives one answer."""

    name: str
    # The type `T`.
    answer: Any
    kind = "unary_unary"


@dataclass(frozen=True)
class Stream:
    name: str
    kind: Literal["unary_stream", "stream_stream"]


# The leader sends an `Appointment` and then `Announcement`s. The member sends `Report`s.
LEAD = Stream("Lead", "stream_stream")
# The sender gives a seal record and, if the answer is a `Wanted`, ends its side once it has sent those chunks.
COPY = Stream("Copy", "stream_stream")
# Takes a `Question`, gives a `Ticket`, and lasts until it is cancelled.
LEND = Stream("Lend", "unary_stream")
# Takes a `Question`, gives `Loans` until one has its tickets, and lasts until it is cancelled.
SHARE = Stream("Share", "unary_stream")
INVENTORY = Query[Inventory]("Inventory", Inventory)
HEADER = Query[Header | None]("Header", Header | None)
PLACES = Query[Places]("Places", Places)
ROSTER = Query[Roster]("Roster", Roster)
RECORDS = Query[Records]("Records", Records)
CLAIM = Query[Claims]("Claim", Claims)
INDEX = Query[ShardIndex]("Index", ShardIndex)
# Is refused if any of these chunks is damaged in its slot.
VERIFY = Query[None]("Verify", None)
PROBE = Query[Sighting]("Probe", Sighting)
JOB = Query[Job]("Job", Job)


class PieceLists:
    """Sends a rank's list of pieces only when it changes. Each end of a link keeps one, and they stay alike."""

    def __init__(self) -> None:
        self._by_rank: dict[int, Mapping[str, bytes]] = {}

    def _remember(self, report: Report) -> None:
        new: dict[int, dict[str, bytes]] = {}
        for shard in report.shards:
            new.setdefault(shard.rank, {})[shard.pieces] = report.piece_lists[shard.pieces]
        self._by_rank |= new

    def _known(self) -> dict[str, bytes]:
        return {name: data for lists in self._by_rank.values() for name, data in lists.items()}

    def strip(self, report: Report) -> Report:
        known = self._known()
        self._remember(report)
        return replace(report, piece_lists={n: data for n, data in report.piece_lists.items() if n not in known})

    def fill(self, report: Report) -> Report:
        report = replace(report, piece_lists={**self._known(), **report.piece_lists})
        self._remember(report)
        return report
