"""What an attempt asks of its node. Work that takes time is not among it: `due.py` says what is due."""

from dataclasses import dataclass

from ..models import Checkpoint
from ..records import TeamRecord


@dataclass(frozen=True)
class Wake:
    """Start any work that is due, and wake all that wait for news. It ends each event that may have changed either."""


@dataclass(frozen=True)
class Announce:
    """Keep a call open to each member, and send each its view."""


@dataclass(frozen=True)
class KeepTeam:
    """Have this team in the buffer's folder for a restarted sidecar, or none."""

    team: TeamRecord | None


@dataclass(frozen=True)
class ReleaseSlot:
    """Note in a shard's slot that the store has it, or else remove its seal, so that no later sidecar flushes it."""

    checkpoint: str
    rank: int
    is_durable: bool = False


@dataclass(frozen=True)
class Learned:
    """A checkpoint has changed. Tell the ranks, and count and log it."""

    checkpoint: Checkpoint
    has_just_settled: bool
    # Whether it has become the newest complete one, and whether the one before was suspect.
    is_newest: bool
    was_suspect: bool


AttemptAction = Wake | Announce | KeepTeam | ReleaseSlot | Learned
