"""When a node gives up a checkpoint that no leader will flush as things stand, and when it uploads its shards anyway.

These rules are for ranks and leaders that are gone. While they are there, `Leader` sees a rank go past a checkpoint.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..lineage import are_twins
from ..messages import LEFT
from .state import AttemptState


class Surroundings(NamedTuple):
    """How things stand on the node."""

    attempts: Collection[AttemptState] = ()
    # The runs with a save that has long been waiting for room, and whether the buffer is too small for all jobs.
    starving_runs: Collection[str] = ()
    is_crowded: bool = False
    # Those of the starving runs whose own shards do not fit in memory together.
    cramped_runs: Collection[str] = ()


class Fate(NamedTuple):
    give_up: list[str]
    # Whether to upload the shards of the others, in case a restore finds the rest.
    upload: bool = False


def _stuck(state: AttemptState) -> list[str]:
    return [checkpoint.id for checkpoint in state.checkpoints.unsettled if state.is_stuck(checkpoint.id)]


def fate(state: AttemptState, around: Surroundings, *, is_deserted: bool, may_return: bool) -> Fate:
    """An attempt `is_deserted` once its ranks have been gone for long. They `may_return` if one may be suspended."""
    # A rank took a slot before the others were known. Once its shard is uploaded, they can have the room.
    is_cramped = state.run in around.cramped_runs
    if state.team is None:
        # The missing shards can only come from its own ranks. If they are suspended, it waits while there is room.
        is_spared = may_return and not around.starving_runs
        return Fate(_stuck(state) if state.fenced_by or (is_deserted and not is_spared) else [], upload=is_cramped)
    deleted = sorted(state.shards.deleted)
    if newer := [other.record for other in around.attempts if _has_replaced(other, state)]:
        # The other shards may be anywhere, so only a restore that has looked for them shows that these are useless.
        resumed_from = max(newer, key=lambda record: record.id).parent or ""
        return Fate(deleted + [id for id in _stuck(state) if id > resumed_from], upload=True)
    is_last_chance = state.draining and (not state.ranks.watchers or state.silent_nodes != "")
    # The job may restart on other nodes at any moment, and those can only learn of these shards from the store.
    is_orphan = state.is_leaderless and state.ranks.have_gone
    # On another node, this job may be waiting for the one that waits here. An uploaded shard frees its slot.
    is_in_the_way = around.is_crowded and any(run != state.run for run in around.starving_runs)
    return Fate(deleted, upload=is_deserted or is_last_chance or is_orphan or is_in_the_way or is_cramped)


def outlives_sidecar(state: AttemptState, id: str, rank: int) -> bool:
    """Whether to keep a shard at exit, as a later sidecar could still make it durable."""
    return state.needs_slot(id, rank) and bool(state.ranks.watchers or state.team or not state.is_stuck(id))


def awaited_processes(state: AttemptState, now: float) -> list[str]:
    """Those of the silent ranks that would still complete a stuck checkpoint, if they were only suspended."""
    ranks = state.ranks
    if ranks.watchers or state.fenced_by or not _stuck(state):
        return []
    calls = (rank.last_call for number, rank in ranks.known.items() if ranks.reached.get(number) != LEFT)
    return [call.process for call in calls if now - ranks.last_seen < call.timeout]


def _has_replaced(newer: AttemptState, older: AttemptState) -> bool:
    """Whether the run has gone on from `older` in `newer`."""
    if not (newer.run == older.run and newer.started and newer.record.id > older.record.id):
        return False
    if not are_twins(newer.record.id, older.record.id):
        return True
    # It may be a job that was started twice, and is about to be refused.
    is_alive = bool(older.ranks.watchers) or any(c.complete for c in older.checkpoints.values())
    has_won = older.fenced_by is not None or newer.checkpoints.newest_durable is not None
    return not newer.fenced_by and (has_won or (bool(newer.ranks.watchers) and not is_alive))
