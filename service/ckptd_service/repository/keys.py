"""Lists a durable checkpoint's keys from its ranks' trees. No tensor is read."""

from ..core import trees
from ..core.models import Key
from ..stores import RECORD_CALLS
from ..stores.parallel import each
from . import download, holds
from .run import StoredRun


def keys(run: StoredRun, id: str, rank: int | None) -> list[Key]:
    """Those of one rank, or of all."""
    found = trees.KeyList()
    with holds.reading(run, id):
        commit = run.commit(id)

        def tree(number: int) -> bytes:
            index = run.index(commit, number)
            return download.read_range(run, index, *index.shard.tree)

        ranks = trees.ranks_to_read(len(commit.indexes), rank)
        for at in range(0, len(ranks), RECORD_CALLS):
            some = ranks[at : at + RECORD_CALLS]
            for number, data in zip(some, each(tree, some), strict=True):
                found.add(number, data)
    return found.keys
