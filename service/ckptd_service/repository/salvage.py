"""Finds the checkpoints that have no commit although every shard is in some buffer or in the store."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from ..core.messages import Holding, Layout, Summary
from ..core.models import Checkpoint
from ..core.records import CommitRecord
from ..core.tally import STORE, Tally
from ..errors import Corrupt
from ..stores.parallel import each
from . import download, layouts, upload
from .commits import Commits, drop_older_tags
from .history import History
from .run import DataObject, StoredRun


@dataclass(frozen=True)
class Salvaged:
    tally: Tally
    checkpoint: Checkpoint
    layout: bytes


def indexes(run: StoredRun, id: str) -> dict[int, DataObject]:
    """An index for each rank that has one. Any will do, as an index is written after its packs."""
    return {item.rank: item for item in run.data(id) if item.rank is not None}


def stored_shard(run: StoredRun, id: str, rank: int, item: DataObject) -> Holding:
    index = run.index_named(id, rank, item.digest)
    piece_list = download.read_range(run, index, *index.shard.pieces)
    summary = Summary.of(index.shard, sum(chunk.size for chunk in index.chunks), piece_list)
    uploaded = replace(summary, upload=upload.upload_of(index, item.digest, item.size))
    return Holding(index.shard.attempt, (uploaded,), {summary.pieces: piece_list})


def stored_shards(run: StoredRun, id: str, ranks: Collection[int]) -> tuple[Holding, ...]:
    """Those of these ranks' shards that the store has, or none if one of them is damaged."""
    found = indexes(run, id) if ranks else {}
    try:
        return tuple(each(lambda rank: stored_shard(run, id, rank, found[rank]), found.keys() & ranks))
    except Corrupt:
        return ()


def _fill_from_store(run: StoredRun, id: str, tally: Tally | None) -> Tally | None:
    found = indexes(run, id)
    if tally is None:
        if 0 not in found:
            return None
        tally = Tally(id, run.index_named(id, 0, found[0].digest).shard.attempt)
    missing = [rank for rank in range(tally.attempt.world_size) if rank not in tally.copies]
    if all(rank in found for rank in missing):
        for holding in each(lambda rank: stored_shard(run, id, rank, found[rank]), missing):
            tally.add(STORE, holding.shards[0], holding.piece_lists)
    return tally


def find(history: History, begun: Collection[str], holdings: Iterable[tuple[str, Holding]]) -> dict[str, Salvaged]:
    """`begun` are the ids with a flush's hold, and `holdings` come with their nodes. Both are older than `history`."""
    tallies: dict[str, Tally] = {}
    for node, holding in holdings:
        for shard in holding.shards:
            if shard.checkpoint not in tallies:
                tallies[shard.checkpoint] = Tally(shard.checkpoint, holding.attempt)
            tallies[shard.checkpoint].add(node, shard, holding.piece_lists)
    found = {}
    uncommitted = {*begun, *tallies} - history.durable
    for id in uncommitted - history.listing.deleted.among(uncommitted):
        tally = tallies.get(id)
        try:
            if id in begun and not (tally and tally.whole):
                tally = _fill_from_store(history.run, id, tally)
            if tally and tally.whole:
                merged = layouts.merge([tally.piece_lists[shard.pieces] for shard in tally.shards()])
                found[id] = Salvaged(tally, tally.describe("buffered"), merged)
        except (Corrupt, ValueError):
            # It was never reported durable, so passing it over hides nothing.
            continue
    return found


def commit(run: StoredRun, salvaged: Salvaged, *, is_latest: bool) -> CommitRecord:
    """Finish a flush whose shards are all in the store. Raises `Deleted`."""
    commits, id = Commits(run, salvaged.tally.attempt, adopted=True), salvaged.tally.id
    plan = salvaged.tally.commit(Layout.of(salvaged.layout))
    record = commits.found(id) or commits.commit(plan)
    commits.confirm(id, is_latest=is_latest)
    drop_older_tags(run, id, plan.tags)
    return record
