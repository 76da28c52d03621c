"""Which node is the home of which part of a checkpoint."""

from collections import Counter

import pytest

from ckptd_service.core.records import Contact, Member
from ckptd_service.core.roster import Roster


def roster(*ranks_of_nodes):
    return Roster.of(Member(contact=Contact(node=str(r), host="h", address="h:1"), ranks=r) for r in ranks_of_nodes)


def test_with_the_layout_that_was_saved_each_shard_is_at_home_on_its_ranks_node():
    found = roster((3, 4), (1,), (0, 2))
    assert [node.node for node in found.nodes] == ["(0, 2)", "(1,)", "(3, 4)"]
    for share in (0, 0.5, 0.999999):
        assert [found.home(5, rank, share) for rank in range(5)] == [0, 1, 0, 2, 2]


@pytest.mark.parametrize("saved_by", [1, 3, 8, 100])
def test_any_number_of_shards_is_shared_out_evenly(saved_by):
    found = roster(*[(rank,) for rank in range(8)])
    homes = Counter(found.home(saved_by, rank, (at + 0.5) / 800) for rank in range(saved_by) for at in range(800))
    assert homes == dict.fromkeys(range(8), 100 * saved_by)


def test_a_failed_home_has_one_stand_in():
    found = roster((0,), (1,), (2,))
    assert [found.stand_in(1, failed) for failed in ((), {1}, {0, 1}, {0, 1, 2})] == [1, 0, 2, None]


def test_the_layout_reaches_a_thousand_nodes_in_four_steps_and_none_serves_more_than_eight():
    numbers = range(1, 1024)
    assert max(Counter(map(Roster.parent, numbers)).values()) == 8
    assert {Roster.parent(Roster.parent(Roster.parent(Roster.parent(number)))) for number in numbers} == {0}


def test_a_node_without_a_rank_is_refused():
    with pytest.raises(ValueError, match="must have a rank"):
        roster((0,), ())
