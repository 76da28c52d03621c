import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptd_common import names
from ckptd_service.core import lineage
from ckptd_service.errors import Corrupt
from support.records import attempt_id, id_at
from support.seeded import SEEDED

SUFFIXES = st.one_of(st.integers(0, 2**32 - 1), st.integers(2**32 - 2**17, 2**32 - 1)).map("{:08x}".format)


def line(parents, complete):
    """`parents` has each attempt's parent, by its number."""
    by_id = {attempt_id(number): parent for number, parent in parents.items()}
    return list(lineage.on_line(lineage.stretches(by_id, complete, by_id.get), complete))


def test_the_line_leaves_each_attempt_where_the_next_took_over():
    first, second = [id_at(step) for step in (10, 20, 30)], [id_at(step, 2) for step in (15, 16)]
    assert line({1: None}, first) == first[::-1]
    assert line({1: None, 2: id_at(10)}, first + second) == [*second[::-1], id_at(10)]
    # A rollback saves nothing, and its parent may have been deleted.
    assert line({1: None, 2: id_at(10), 3: id_at(25)}, first + second) == [id_at(20), id_at(10)]


def test_a_launch_from_nothing_hides_the_run_only_once_it_has_saved():
    assert line({1: None, 2: None}, [id_at(10)]) == [id_at(10)]
    assert line({1: None, 2: None}, [id_at(10), id_at(1, 2)]) == [id_at(1, 2)]
    assert line({1: None}, []) == []


def test_parents_are_read_only_as_far_back_as_needed():
    asked = []

    def parent_of(attempt):
        asked.append(attempt)
        return id_at(5, int(attempt[:6]) - 1)

    complete = [id_at(5, 49), id_at(6, 50)]
    found = lineage.on_line(lineage.stretches(map(attempt_id, range(1, 51)), complete, parent_of), complete)
    assert (list(found), asked) == (complete[::-1], [attempt_id(50)])


def test_a_circle_is_damage():
    with pytest.raises(Corrupt, match="which is not older"):
        line({1: id_at(5, 2), 2: id_at(5, 1)}, [id_at(5, 0), id_at(5, 1), id_at(5, 2)])


def test_predecessors_skip_what_was_deleted():
    parents = {attempt_id(1): None, attempt_id(2): id_at(25), attempt_id(3): id_at(26, 2)}
    ids = [id_at(10), id_at(20), id_at(30), id_at(27, 3)]
    assert lineage.predecessors(ids, parents.get) == dict(zip(ids, [None, ids[0], ids[1], ids[1]], strict=True))


def test_attempts_count_up_to_their_limit():
    assert lineage.next_attempt([], "00000000") == attempt_id(1)
    assert lineage.next_attempt([attempt_id(7), attempt_id(3)], "00000000") == attempt_id(8)
    with pytest.raises(ValueError, match="999999 attempts"):
        lineage.next_attempt([attempt_id(999_999)], "00000000")


@SEEDED
@given(SUFFIXES, SUFFIXES)
def test_an_id_can_be_raised_above_a_rival_and_a_rollback_still_beats_it(own, rival):
    raised = lineage.above(f"000005-{own}", f"000005-{rival}")
    assert names.is_attempt_id(raised)
    assert raised > f"000005-{rival}"
    assert raised < "000005-r0000000" or int(rival, 16) > 2**32 - 2**16 - 1


@SEEDED
@given(SUFFIXES, SUFFIXES)
def test_no_id_lies_between_an_attempt_and_the_one_after_it(own, other):
    after = names.attempt_after(f"000005-{own}")
    assert names.is_attempt_id(after)
    assert after > f"000005-{own}"
    assert not f"000005-{own}" < f"000005-{other}" < after


def test_a_twin_is_another_jobs_attempt_of_the_same_number():
    first, second = "000002-10000000", "000002-90000000"
    assert lineage.earlier_twin(second, ["000001-f0000000", first]) == first
    assert lineage.earlier_twin(names.attempt_after(second), [first]) == first
    # A job that has the run keeps it, also when it changes its settings.
    assert lineage.earlier_twin(names.attempt_after(first), [first]) is None
    assert lineage.earlier_twin(names.attempt_after(second), [first, second]) is None
    assert lineage.earlier_twin(second, ["000001-10000000", "000002-r0000000"]) is None
