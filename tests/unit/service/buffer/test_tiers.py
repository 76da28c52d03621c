"""Which way a shard goes, and the places in a window."""

import itertools
import random

import pytest

from ckptd_service.buffer import budget, tiers
from ckptd_service.buffer.spaces import Spaces
from ckptd_service.buffer.tiers import Needs, Room

GB = 10**9


@pytest.mark.parametrize(
    ("seats", "room", "in_memory", "spilled"),
    [
        (8, Room(9 * GB), 8, None),
        (8, Room(7 * GB), None, None),
        (8, Room(9 * GB, 9 * GB), 8, 8),
        (8, Room(7 * GB, 9 * GB), None, 8),
        (8, Room(7 * GB, 7 * GB), None, None),
        (16, Room(9 * GB), None, None),
        (16, Room(9 * GB, 17 * GB), 8, 16),
        (16, Room(17 * GB, 17 * GB), 16, 16),
    ],
)
def test_a_tier_takes_a_shard_only_if_it_could_take_every_seats(seats, room, in_memory, spilled):
    ways = Needs({0: GB}).ways(8, seats, room)
    assert [demand and demand.total // GB for demand in ways] == [in_memory, spilled]


def test_uneven_shards_count_as_what_they_are_once_that_is_known():
    needs, room = Needs({0: 6 * GB, 1: GB}), Room(10 * GB)
    assert needs.ways(3, 3, room).first == "through"
    needs.own[2] = GB
    assert needs.ways(3, 3, room).first == "memory"
    needs.replicas = {3: GB // 2, 4: GB // 2}
    assert [needs.ways(3, seats, room).first for seats in (5, 6)] == ["memory", "through"]


def test_a_replica_never_takes_the_memory_that_the_nodes_own_shards_need():
    assert Needs({0: GB}, {1: GB}).ways(1, 2, Room(GB, 2 * GB), for_replica=True).first == "spill"


def test_a_window_is_within_its_share_and_the_free_room_and_holds_four_chunks():
    chance, found = random.Random(0), 0
    for _ in range(2000):
        size, share, free = (int(2 ** chance.uniform(17, 40)) for _ in range(3))
        if (window := tiers.window(size, share, free)) is not None:
            found += 1
            assert budget.cost(window) <= free
            assert budget.cost(window) <= share or window == tiers.least_window(size)
            chunk = tiers.chunk_bytes(size, window, 1)
            assert window >= 4 * chunk and chunk % 64 == 0
            assert chunk == 4 << 20 or size // chunk < 1 << 16
    assert 500 < found < 2000


def test_places_never_overlap_and_all_the_room_comes_back():
    chance, spaces, taken = random.Random(0), Spaces(1000), {}
    for _ in range(5000):
        if (start := spaces.take(size := chance.randint(1, 200))) is None or (taken and chance.random() < 0.1):
            spaces.give_back(freed := chance.choice(list(taken)), taken.pop(freed))
        if start is not None:
            taken[start] = size
        ends = sorted((start, start + size) for start, size in taken.items())
        assert all(stop <= start for (_, stop), (start, _) in itertools.pairwise([*ends, (1000, 0)]))
        assert spaces.free == 1000 - sum(taken.values())
    for start, size in taken.items():
        spaces.give_back(start, size)
    assert spaces.take(1000) == 0
