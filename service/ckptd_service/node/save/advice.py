"""Tells users why a save waits for room or for the store, and what would end that."""

from ckptd_common import text

from ...buffer import budget, sharing
from ...buffer.tiers import Room
from ..attempt.runner import AttemptRunner
from ..node import Node


def places(room: Room) -> str:
    return f"the buffer of {text.size(room.memory)}" + f" or the spill folder of {text.size(room.spill)}" * bool(
        room.spill
    )


def never_fits(size: int, memory: int, needed: int) -> str:
    return (
        f"a shard of {text.size(size)} can never fit: the buffer has {text.size(memory)}. "
        f"Raise --buffer-size (CKPTD_BUFFER_SIZE) to at least {text.size(budget.needed(needed))}."
    )


def on_writing_through(node: Node, attempt: AttemptRunner) -> str:
    """Nothing until the size of each of the node's shards is known, as they may yet turn out to fit."""
    record, needs = attempt.record, attempt.needs
    if len(needs.own) < attempt.own_seats:
        return ""
    one = budget.needed(needs.of_all(attempt.own_seats, attempt.seats).total)
    own = text.size(needs.of_own(attempt.own_seats).total) + " and their replicas" * (attempt.seats > attempt.own_seats)
    room, disk = node.buffer.room, "give --spill-dir (CKPTD_SPILL_DIR) that much of a local disk"
    where = places(room)
    if error := node.buffer.spill_error:
        where, disk = f"{places(Room(room.memory))}, and {error.rstrip('.')}", "mend the spill folder"
    elif room.spill:
        disk = "raise --spill-size (CKPTD_SPILL_SIZE) to that"
    said = (
        f"saves now wait for the store, as this node's shards of {own} do not fit in {where}. To end that, raise "
        f"--buffer-size (CKPTD_BUFFER_SIZE) to {text.size(one)}, or {disk}. With twice as much, a save need not wait "
        "for the last flush."
    )
    return said + " Until then each save is flushed, whatever persist_every says." * (record.persist_every is not None)


def why_no_room(node: Node, own: AttemptRunner) -> str:
    demands = node.demands(node.buffer.memory)
    if (others := sorted(demands.keys() - {own.run})) and sharing.together(demands) > node.buffer.memory.size:
        names = text.listing([repr(run) for run in others])
        return (
            f"it can't hold a checkpoint of this job beside one of run {names}, and this job's turn has not come. "
            f"Raise --buffer-size to {text.size(budget.needed(sharing.together(demands)))}, or the timeout."
        )
    for attempt in (own, *node.attempts.values()):
        for checkpoint in attempt.checkpoints.unsettled:
            what = f"step {checkpoint.step}" + ("" if attempt.run == own.run else f" of run {attempt.run!r}")
            if attempt.silent_nodes:
                return f"{what} is held up, as {attempt.silent_nodes}"
            if checkpoint.missing_ranks:
                return f"{what} is still incomplete, as {text.silent(checkpoint.missing_ranks)}"
            if attempt.trouble:
                return f"{what} is not flushed yet: {attempt.trouble.message}"
            return (
                f"{what} is still being flushed to {node.settings.store}. "
                "Save less often, or raise --buffer-size or the timeout."
            )
    return "its slots are being read or written. Raise --buffer-size."
