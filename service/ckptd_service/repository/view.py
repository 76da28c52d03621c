"""A run as a deleter or a compactor sees it."""

from dataclasses import dataclass

from ..core.holds import Holds
from ..core.tags import REMOVED
from .catalog import Catalog
from .history import History


@dataclass(frozen=True)
class View:
    """Holds are listed first, as one goes only once its writer's record is there."""

    holds: Holds
    history: History
    # Checkpoints with data but no hold or commit, which only a thorough look finds.
    strays: frozenset[str] = frozenset()

    @classmethod
    def of(cls, catalog: Catalog, name: str, *, thorough: bool = False) -> "View":
        run = catalog.run(name)
        strays = run.data_owners() if thorough else frozenset()
        return cls(run.holds(), History.stored(catalog, name, with_jobs=False), strays)

    @property
    def begun(self) -> set[str]:
        return {hold.holder for hold in self.holds.flushes} | self.strays

    @property
    def unfinished(self) -> set[str]:
        """Flushes that have neither a commit nor a tombstone."""
        listing = self.history.listing
        return self.begun - listing.commits - listing.deleted.among(self.begun)

    @property
    def unswept(self) -> frozenset[str]:
        listing = self.history.listing
        return listing.deleted.among(self.begun | self.history.late_entries.keys()) | listing.unswept

    @property
    def mentioned(self) -> set[str]:
        """Every checkpoint that has anything in the store, other than its tombstone."""
        listing = self.history.listing
        tagged = {entry.target for entry in listing.tags} - {REMOVED}
        held = {hold.checkpoint for hold in self.holds.readers} | {hold.base for hold in self.holds.flushes}
        return self.begun | listing.commits | self.history.late_entries.keys() | tagged | held
