"""What a node's tasks should be doing for an attempt. `Leader` itself names the next merge and commit."""

import dataclasses

from ..events import Begin, LookUp
from ..messages import Flush
from ..records import AttemptRecord, Contact
from .leading import Leading
from .shards import Replica
from .state import AttemptState


def _is_to_upload(state: AttemptState, id: str, rank: int) -> bool:
    shards = state.shards
    # A checkpoint that has failed here only waits for the leader's verdict, if there is a leader.
    is_doomed = id in shards.deleted or (id in shards.failures and not state.is_leaderless)
    return state.started and (id, rank) in shards.summaries and not (shards.summaries[id, rank].upload or is_doomed)


def ordered_flush(state: AttemptState) -> Flush | None:
    """What is left of the flush that the leader has ordered."""
    flush = state.announcement.flush
    ranks = tuple(rank for rank in flush.ranks if _is_to_upload(state, flush.checkpoint, rank)) if flush else ()
    return dataclasses.replace(flush, ranks=ranks) if flush and ranks else None


def unasked_flush(state: AttemptState) -> Flush | None:
    """With no leader to ask for them, shards go to the store, newest first. A restore commits them from there."""
    held = state.shards.summaries.values() if state.uploads_unasked else ()
    if not (left := [s for s in held if _is_to_upload(state, s.checkpoint, s.rank) and state.is_stuck(s.checkpoint)]):
        return None
    # Replicas come last, by when their own nodes may have uploaded them.
    first = max(left, key=lambda s: (s.checkpoint, not s.replica))
    ranks = (s.rank for s in left if (s.checkpoint, s.replica) == (first.checkpoint, first.replica))
    return Flush(first.checkpoint, tuple(ranks))


def flush(state: AttemptState) -> Flush | None:
    return ordered_flush(state) or unasked_flush(state)


def look_ups(state: AttemptState) -> list[str]:
    """The checkpoints whose commits to look for, as there is no leader to say what has become of them."""
    if not (state.is_leaderless and state.started) or flush(state):
        return []
    return sorted({id for id, _ in (*state.shards.summaries, *state.shards.lost)})


def replicas(state: AttemptState) -> dict[tuple[int, Contact], Replica]:
    """By rank and target, the oldest shard that has yet to be sent. So all nodes complete one checkpoint first."""
    news, shards = state.announcement, state.shards
    if not news.replicate_to or state.uploads_unasked:
        return {}
    return {
        (rank, target): replica
        for (id, rank), summary in sorted(shards.summaries.items(), reverse=True)
        if not (summary.replica or summary.upload)
        for target in news.replicate_to
        if (replica := Replica(id, rank, target, news.epoch)) not in shards.replicated
    }


def preparation(state: AttemptState, leading: Leading) -> AttemptRecord | Begin | LookUp | None:
    """The attempt's record is written before its first flush begins."""
    queue = leading.leader.preparations
    # Until rank 0 comes, this node may yet turn out to be a member.
    is_sure_to_lead = state.started and 0 in state.ranks.known and (state.ranks.watchers or state.shards.through)
    if not leading.is_registered and (is_sure_to_lead or any(isinstance(one, Begin) for one in queue)):
        return state.record
    return next(iter(queue), None)


def looks_for_successor(state: AttemptState, leading: Leading) -> bool:
    """Whether to look now and then if a newer attempt has taken the run over. Each commit looks anyway."""
    return leading.is_registered and bool(state.ranks.watchers) and not (leading.leader.preparations or state.fenced_by)
