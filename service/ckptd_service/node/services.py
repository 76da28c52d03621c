"""A node and what it offers, put together."""

from .node import Node
from .restore.locator import ShardLocator
from .restore.reads import Reads
from .restore.recovery import Recovery
from .runs.edits import Edits
from .runs.queries import Runs
from .save.receive import Receiver
from .save.replicas import Replicas
from .save.reserve import Reservations
from .save.seal import Sealer


class Services:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.reservations = Reservations(node)
        self.sealer = Sealer(node, self.reservations)
        self.receiver = Receiver(node, self.reservations)
        self.replicas = Replicas(node, self.reservations, self.sealer, self.receiver)
        self.runs = Runs(node)
        self.edits = Edits(node, self.runs)
        self.locator = ShardLocator(node, self.runs)
        self.recovery = Recovery(node, self.locator)
        self.reads = Reads(node, self.locator)
