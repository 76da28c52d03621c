from hypothesis import given
from hypothesis import strategies as st

from ckptd_service.buffer import budget
from ckptd_service.buffer.budget import Allocate, Candidate, Reuse, Use
from support.seeded import SEEDED

MIB = 2**20


def slot(id, use, megabytes=10, mine=True, extra=0):
    return Candidate(id, megabytes * MIB, extra, use, mine)


def choose(*slots, megabytes=9, total=100, share=None, extra=0):
    return budget.choose(slots, megabytes * MIB, extra, total * MIB, (share or total) * MIB)


def test_a_spare_slot_of_its_own_is_reused():
    assert choose(slot("cache", Use.CACHE), slot("other's", Use.SPARE, mine=False), slot("own", Use.SPARE)) == Reuse(
        "own"
    )


def test_the_newest_checkpoint_stays_in_memory_while_there_is_room():
    assert choose(slot("cache", Use.CACHE)).evict == ()
    assert choose(slot("cache", Use.CACHE), total=15) == Reuse("cache")
    assert choose(slot("cache", Use.CACHE), share=15) == Reuse("cache")


def test_its_own_spare_slots_of_the_wrong_size_make_way():
    assert choose(slot("small", Use.SPARE, 1), slot("huge", Use.SPARE, 80)).evict == ("small", "huge")
    assert choose(slot("no room for records", Use.SPARE), extra=MIB).evict == ("no room for records",)


def test_other_ranks_lose_spare_slots_before_cached_ones_and_never_busy_ones():
    others = [slot(use.name, use, mine=False) for use in (Use.BUSY, Use.CACHE, Use.SPARE)]
    assert choose(*others, total=35).evict == ("SPARE",)
    assert choose(*others, total=25).evict == ("SPARE", "CACHE")
    assert choose(*others, total=15) is None


def test_a_rank_may_always_hold_one_slot_and_more_only_within_its_share():
    assert isinstance(choose(share=5), Allocate)
    assert choose(slot("busy", Use.BUSY), share=15) is None
    assert isinstance(choose(slot("busy", Use.BUSY), share=25), Allocate)
    many = [slot(str(number), Use.BUSY, 1) for number in range(budget.MAX_SLOTS_PER_RANK)]
    assert choose(*many, megabytes=1, total=1000) is None


@SEEDED
@given(st.integers(1, 2**40))
def test_the_budget_that_an_error_asks_for_is_enough(size):
    assert budget.cost(budget.largest(budget.cost(size))) <= budget.cost(size)
    assert size < MIB or budget.largest(budget.needed(size)) >= size


@SEEDED
@given(
    st.lists(st.tuples(st.sampled_from(Use), st.integers(1, 30), st.booleans()), max_size=6),
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 4),
)
def test_no_choice_passes_the_budget_or_touches_a_busy_slot(described, megabytes, free, ranks):
    slots = {str(number): slot(str(number), *fields) for number, fields in enumerate(described)}
    total = sum(each.cost for each in slots.values()) + free * MIB
    choice = budget.choose(list(slots.values()), megabytes * MIB, 0, total, total // ranks)
    if isinstance(choice, Reuse):
        taken = slots[choice.id]
        assert (taken.mine, taken.use is Use.BUSY, taken.capacity >= megabytes * MIB) == (True, False, True)
    elif choice:
        assert all(slots.pop(id).use is not Use.BUSY for id in choice.evict)
        assert choice.capacity >= megabytes * MIB
        assert sum(each.cost for each in slots.values()) + budget.cost(choice.capacity) <= total
    else:
        assert free <= megabytes + 1 or any(each.mine and each.use is Use.BUSY for each in slots.values())
