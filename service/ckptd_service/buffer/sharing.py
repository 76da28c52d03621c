"""Divides a buffer among the jobs that use it at the same time. Pure."""

from collections.abc import Collection, Mapping
from typing import NamedTuple


class Demand(NamedTuple):
    """What one job's checkpoint takes on this node: each seat's slot has this cost on average, or 0 if unknown."""

    seats: int
    slot_cost: int

    @property
    def total(self) -> int:
        return self.seats * self.slot_cost


def together(demands: Mapping[str, Demand]) -> int:
    return sum(demand.total for demand in demands.values())


def share(demands: Mapping[str, Demand], run: str, budget: int) -> int:
    """How much an average rank of `run` may fill. Every job gets room for the same number of checkpoints.

    One that has not saved yet is taken to have shards as large as any, so that another's backlog leaves it room.
    """
    largest = max(demand.slot_cost for demand in demands.values())
    expected = sum(demand.seats * (demand.slot_cost or largest) for demand in demands.values())
    return budget * demands[run].slot_cost // expected


def may_begin(
    demands: Mapping[str, Demand], run: str, busy: Mapping[str, int], ahead: Collection[str], budget: int
) -> bool:
    """Whether `run` may take the first slot of a checkpoint, in a buffer that can't hold one of every job.

    There must be room for all of it, or two jobs could each get half of their slots and wait for ever. `busy` has
    each run's bytes in use, and `ahead` the runs that have waited longer.
    """
    begun = {other: demand.total for other, demand in demands.items() if busy.get(other) or other in ahead}
    begun.pop(run, None)
    taken = sum(max(busy.get(other, 0), begun.get(other, 0)) for other in {*busy, *begun})
    return not taken or taken + demands[run].total <= budget
