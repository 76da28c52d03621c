"""Where the next save goes on from, and whether it may."""

import dataclasses
import json
import random

import pytest

from ckptd._lineage import Lineage, Need, Refusal, Start
from ckptd_common import limits, names
from ckptd_common.names import CheckpointId

OLD, NEXT, LATER = "000001-aaaaaaaa", "000002-bbbbbbbb", "000003-cccccccc"


def id_at(step, attempt=OLD):
    return str(CheckpointId(attempt, step, 0))


def first_start(lineage, saved_with=""):
    return lineage.first_start(LATER, has_checkpoints=True, saved_with=saved_with)


def needs(lineage, new_group=False, new_settings=False):
    return lineage.needs(new_group=new_group, new_settings=new_settings)


def resumed(step=100, chosen=False):
    lineage = Lineage("")
    lineage.begin(lineage.after_restore(NEXT, id_at(step), chosen=chosen))
    return lineage


@pytest.mark.parametrize(
    ("start_over", "has_checkpoints", "deliberate", "refused"),
    [("", False, False, False), ("", True, False, True), ("True", True, True, False), ("again", False, True, False)],
)
def test_a_first_save_buries_checkpoints_only_under_start_over(start_over, has_checkpoints, deliberate, refused):
    lineage = Lineage(start_over)
    assert needs(lineage) is Need.FIRST_START
    start = lineage.first_start(NEXT, has_checkpoints=has_checkpoints, saved_with="")
    assert start == Start(NEXT, "", deliberate, refused)


def test_a_refusal_is_raised_once_and_a_load_mends_it():
    lineage = Lineage("")
    lineage.begin(first_start(lineage))
    assert (needs(lineage, new_settings=True), needs(lineage, new_group=True)) == (Need.NOTHING, Need.FIRST_START)
    assert [lineage.take_refusal(), lineage.take_refusal()] == [Refusal.NOT_RESTORED, None]
    # As `prepare` does, which raises nothing.
    lineage.begin(first_start(lineage))
    lineage.note_load(id_at(100), NEXT, chosen=False)
    assert needs(lineage) is Need.FIRST_START
    lineage.begin(first_start(lineage))
    assert (lineage.take_refusal(), lineage.next_id(100)) == (None, id_at(100, NEXT))


def test_a_load_counts_once_all_its_keys_have_been_read():
    lineage = Lineage("")
    assert not lineage.note_load(id_at(100), NEXT, chosen=True, unread=frozenset({"model"}))
    assert not lineage.note_load(id_at(200), NEXT, chosen=True, unread=frozenset({"config"}))
    lineage.begin(first_start(lineage))
    assert lineage.take_refusal() is Refusal.LOADED_IN_PART
    assert lineage.note_load(id_at(100), NEXT, chosen=True, unread=frozenset({"config"}))
    assert first_start(lineage) == Start(NEXT, id_at(100), deliberate=True)


def test_the_newest_load_counts_unless_the_run_has_moved_between_the_loads():
    lineage = Lineage("")
    lineage.note_load(id_at(200), NEXT, chosen=False)
    assert not lineage.note_load(id_at(100), NEXT, chosen=True)
    assert first_start(lineage).parent == id_at(200)
    assert lineage.note_load(id_at(100), LATER, chosen=False)
    assert first_start(lineage) == Start(LATER, id_at(100), deliberate=False)
    lineage.note_rollback()
    assert first_start(lineage).refused


@pytest.mark.parametrize(("saved_with", "parent"), [("again", id_at(100)), ("", ""), ("True", "")])
def test_under_start_over_a_load_counts_only_on_the_new_line(saved_with, parent):
    lineage = Lineage("again")
    lineage.note_load(id_at(100), NEXT, chosen=False)
    assert first_start(lineage, saved_with).parent == parent


@pytest.mark.parametrize(
    ("start_over", "parent", "chosen", "deliberate"),
    [("", "", False, False), ("True", "", False, True), ("True", id_at(5), False, False), ("", id_at(5), True, True)],
)
def test_a_restore_is_deliberate_if_it_is_not_of_the_plain_latest(start_over, parent, chosen, deliberate):
    assert Lineage(start_over).after_restore(NEXT, parent, chosen=chosen) == Start(NEXT, parent, deliberate)


def test_a_load_or_a_rollback_does_not_move_a_job_that_saves():
    lineage = resumed()
    assert not lineage.note_load(id_at(50), LATER, chosen=True)
    lineage.note_rollback()
    assert (needs(lineage), lineage.next_id(101)) == (Need.NOTHING, id_at(101, NEXT))


def test_steps_never_go_back_and_one_repeats_only_so_often():
    lineage = resumed(100)
    with pytest.raises(ValueError, match="step 99 is lower than the last one, 100"):
        lineage.next_id(99)
    ids = [lineage.next_id(100) for _ in range(limits.MAX_REPEAT + 1)]
    assert ids == sorted(set(ids))
    with pytest.raises(ValueError, match="which is the limit"):
        lineage.next_id(100)
    assert lineage.next_id(101) == id_at(101, NEXT)


def test_a_successor_goes_on_from_the_last_save_that_was_taken():
    lineage = resumed(100, chosen=True)
    assert needs(lineage, new_settings=True) is needs(lineage, new_group=True) is Need.SUCCESSOR
    assert lineage.successor() == Start(names.attempt_after(NEXT), id_at(100), deliberate=True, last_step=100)
    lineage.note_save(taken := lineage.next_id(110))
    lineage.next_id(120)
    assert lineage.successor() == Start(names.attempt_after(NEXT), taken, deliberate=False, last_step=120)


def test_a_new_process_that_has_restored_nothing_has_all_ranks_refused():
    lineage = Lineage("")
    lineage.note_load(id_at(100), NEXT, chosen=False)
    lineage.begin(first_start(lineage))
    lineage.begin(first_start(Lineage("")))
    assert lineage.take_refusal() is Refusal.NEW_PROCESS
    # What it loaded before it saved is no place to go on from.
    assert first_start(lineage).refused


@pytest.mark.parametrize("refusal", Refusal)
def test_each_refusal_names_the_run_and_a_remedy(refusal):
    assert "run 'gpt2'" in (said := refusal.value.format(run="gpt2", store="s3://bucket"))
    assert "Call restore(state)" in said


@pytest.mark.parametrize("seed", range(20))
def test_ranks_stay_on_one_line_whatever_each_loads_or_fails_to_save(seed):
    chance, ranks, step, given = random.Random(seed), [resumed(0), resumed(0)], 0, []
    for _ in range(60):
        event = chance.choice(["save", "save", "load", "settings", "group"])
        if event == "save":
            step += chance.randrange(2)
            (id,) = {rank.next_id(step) for rank in ranks}
            given.append(id)
            for rank in ranks if chance.random() < 0.8 else ():
                rank.note_save(id)
        elif event == "load":
            chance.choice(ranks).note_load(id_at(chance.randrange(9)), LATER, chosen=True)
        else:
            proposed = json.dumps(dataclasses.astuple(chance.choice(ranks).successor()))
            for rank in ranks:
                rank.begin(Start(*json.loads(proposed)) if event == "group" else rank.successor())
            assert ranks[0].successor().parent in (id_at(0), *given)
    assert given == sorted(set(given))
