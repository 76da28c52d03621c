"""A node and what it offers, put together."""

from ..core.models import SidecarStatus
from .node import Node
from .restore.keys import KeyLister
from .restore.lending import Lending
from .restore.locator import ShardLocator
from .restore.reads import Reads
from .restore.recovery import Recovery
from .runs import status
from .runs.edits import Edits
from .runs.followers import Followers
from .runs.job_notes import JobNotes
from .runs.outlook import Outlooks
from .runs.overview import Overview
from .runs.queries import Runs
from .runs.requests import Requests
from .runs.store_health import StoreHealth
from .save.replicas import Replicas
from .save.reserve import Reservations
from .save.seal import Sealer
from .save.through.shards import ThroughShards


class Services:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.through = ThroughShards(node)
        self.reservations = Reservations(node, self.through)
        self.sealer = Sealer(node, self.reservations, self.through)
        self.replicas = Replicas(node, self.reservations, self.sealer)
        self.job_notes = JobNotes(node)
        self.runs = Runs(node, ledger := self.job_notes.ledger)
        self.store_health = StoreHealth(node, self.runs, ledger)
        self.outlooks = Outlooks(node, self.runs, ledger)
        self.overview = Overview(node, self.runs, self.outlooks)
        self.edits = Edits(node, self.runs)
        self.requests = Requests(node, self.runs)
        self.locator = ShardLocator(node, self.runs)
        self.recovery = Recovery(node, self.locator)
        self.reads = Reads(node, self.locator)
        self.lending = Lending(node, self.reads)
        self.key_lister = KeyLister(self.reads, node.pools)
        self.followers = Followers(node, self.runs)

    @property
    def has_clients(self) -> bool:
        node = self.node
        return bool(node.has_trainers or node.open_stays or self.reads.active or self.job_notes.ledger.has_connections)

    @property
    def has_work(self) -> bool:
        return self.node.has_work or self.job_notes.busy or self.followers.busy

    def tick(self) -> None:
        self.node.tick()
        with self.node.tasks.guarding("housekeeping"):
            self.reads.tidy()
            self.through.tidy({attempt.run for attempt in self.node.attempts.values() if attempt.ranks.watchers})
        with self.node.tasks.guarding("watching jobs and followers"):
            self.job_notes.tick()
            self.followers.tick()

    def status(self) -> SidecarStatus:
        store, through = self.store_health.status(), self.through.statuses()
        if store.consequence and through:
            waits = f"{store.consequence} Training waits, as a save is being written through."
            store = store.model_copy(update={"consequence": waits})
        found = status.status(self.node, store, self.outlooks)
        warnings = (*found.warnings, *self.job_notes.warnings)
        more = {"followers": self.followers.statuses(), "writing_through": through, "warnings": warnings}
        return found.model_copy(update=more)
