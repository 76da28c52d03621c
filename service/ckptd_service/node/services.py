"""A node and what it offers, put together."""

from .edits import Edits
from .node import Node
from .reads import Reads
from .runs import Runs
from .saves import Saves
from .surveys import Surveys


class Services:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.runs = Runs(node)
        self.saves = Saves(node)
        self.edits = Edits(node, self.runs)
        self.surveys = Surveys(node, self.runs)
        self.reads = Reads(node, self.surveys)
