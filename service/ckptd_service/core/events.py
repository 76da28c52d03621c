"""What a leader is told, and the work that it orders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ckptd_common.names import step_of

from . import layout
from .messages import Holding, Layout, Report
from .models import Checkpoint, Problem


@dataclass(frozen=True)
class Team:
    """The other nodes that hold the attempt's shards, and how many copies of each to wait for."""

    nodes: frozenset[str]
    replicas: int


@dataclass(frozen=True)
class Gone:
    """A node has stopped answering, so what only it holds no longer counts."""

    node: str


@dataclass(frozen=True)
class Began:
    checkpoint: str
    # The flush that it may build on.
    base: str | None


@dataclass(frozen=True)
class Settled:
    """What the store has made of a checkpoint: it is durable, or has a problem."""

    checkpoint: Checkpoint

    @classmethod
    def as_failed(cls, id: str, error: str, message: str) -> "Settled":
        return cls(Checkpoint(id=id, step=step_of(id), status="failed", problem=Problem(error=error, message=message)))


@dataclass(frozen=True)
class NotStored:
    """The checkpoint has no commit."""

    checkpoint: str
    # Those of the shards that were asked for that the store has.
    found: tuple[Holding, ...] = ()


@dataclass(frozen=True)
class Merged:
    """The outcome of a `Merge`."""

    digests: tuple[str, ...]
    # Unless no tensor spans ranks.
    layout: Layout | None = None
    error: str | None = None


@dataclass(frozen=True)
class Tick:
    """Time has passed. Changes too small to announce at once are announced now."""


@dataclass(frozen=True)
class Begin:
    """Prepare the store for this flush, then answer with `Began` or `Settled`."""

    checkpoint: str
    # The flush that it should build on, which may still be under way.
    base: str | None = None
    layout: Layout | None = None
    # Nodes have uploaded shards of it unasked, under holds of their own.
    is_under_way: bool = False


@dataclass(frozen=True)
class LookUp:
    """See whether an earlier leader committed this, then answer with `Settled` or `NotStored`."""

    checkpoint: str
    # The ranks whose shards were lost with a sidecar. One that was written through is still in the store.
    lost: tuple[int, ...] = ()


@dataclass(frozen=True)
class Merge:
    """Join the ranks' lists of pieces into a layout, then answer with what `work_out` returns."""

    # By rank.
    digests: tuple[str, ...]
    lists: tuple[bytes, ...]

    def work_out(self, merge: Callable[[Sequence[bytes]], bytes] = layout.merge) -> Merged:
        """It takes seconds for a large job, which is why the leader does not do it itself."""
        try:
            return Merged(self.digests, Layout.of(merge(self.lists)))
        except ValueError as error:
            return Merged(self.digests, error=str(error))


Event = Report | Team | Gone | Merged | Began | Settled | NotStored | Tick
