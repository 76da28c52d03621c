import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptd_common.names import step_of
from ckptd_service.core.records import Best, KeepNamed, KeepNewest, Retention
from ckptd_service.core.retention import LineLabels, kept, ranked
from support.records import id_at
from support.seeded import SEEDED

LINE = [id_at(step) for step in range(10, 0, -1)]
NUMBERED = {id: [f"checkpoint-{step_of(id)}"] for id in LINE}


def by_id(by_step):
    return {id_at(step): value for step, value in by_step.items()}


def steps(labels=None, line=LINE, **rules):
    return sorted(map(step_of, kept(Retention(**rules), line, labels or LineLabels())))


def newest(count):
    return KeepNewest(count=count, prefix="checkpoint-", counting="best")


def test_the_users_rules_add_up_and_the_latest_always_stays():
    scores = LineLabels(by_id({step: abs(step - 3) for step in range(1, 11)}))
    assert steps() == list(range(1, 11))
    assert steps(keep_last=2) == [9, 10]
    assert steps(keep_every=4) == [4, 8, 10]
    assert steps(scores, keep_best=Best(metric="m", mode="max", count=2)) == [9, 10]
    assert steps(scores, keep_last=2, keep_every=4, keep_best=Best(metric="m")) == [3, 4, 8, 9, 10]


def test_of_a_step_that_was_saved_twice_the_later_stays():
    line = [id_at(5), id_at(4, repeat=1), id_at(4)]
    assert kept(Retention(keep_every=4), line, LineLabels()) == set(line[:2])


def test_the_newest_unscored_checkpoints_wait_for_their_metric():
    assert steps(LineLabels(by_id({2: 1.0, 9: 2.0})), keep_best=Best(metric="m", pending=3)) == [2, 7, 8, 10]


def test_nan_never_ranks_and_the_earlier_of_equals_wins():
    scores = by_id({1: math.nan, 2: 5.0, 3: 5.0, 4: math.inf})
    assert ranked(Best(metric="m"), scores) == [id_at(2), id_at(3), id_at(4)]
    assert ranked(Best(metric="m", mode="max"), scores) == [id_at(4), id_at(2), id_at(3)]


@pytest.mark.parametrize(
    ("count", "best", "expected"),
    [(3, None, [8, 9, 10]), (3, 2, [2, 9, 10]), (3, 9, [8, 9, 10]), (1, 2, [2, 10]), (20, 2, list(range(1, 11)))],
)
def test_a_frameworks_count_includes_its_best(count, best, expected):
    labels = LineLabels(aliases=NUMBERED, tags={"best": id_at(best)} if best else {})
    assert steps(labels, keep_newest=newest(count)) == expected


def test_a_frameworks_count_leaves_other_saves_to_the_users_rules():
    labels = LineLabels(aliases=NUMBERED | by_id({1: [], 5: ["by hand"]}))
    assert steps(labels, keep_newest=newest(2)) == [1, 5, 9, 10]
    assert steps(labels, keep_newest=newest(2), keep_every=4) == [4, 8, 9, 10]


def test_a_frameworks_count_does_not_delete_the_users_best():
    labels = LineLabels(by_id({step: abs(step - 3) for step in range(1, 11)}), NUMBERED)
    assert steps(labels, keep_newest=newest(2), keep_best=Best(metric="m")) == [3, 9, 10]


@pytest.mark.parametrize(
    ("released", "expected"),
    [
        ({}, [1, 2, 4, 5]),
        ({"a": 4}, [2, 4, 5]),
        # The save that came before the removal is not durable yet.
        ({"a": 6}, [1, 2, 4, 5]),
        # The alias has been used again since.
        ({"b": 3}, [1, 2, 4, 5]),
        ({"b": 5, "last": 5}, [1, 2, 5]),
    ],
)
def test_a_named_checkpoint_goes_with_its_last_alias(released, expected):
    aliases = by_id({1: ["a", "last"], 2: [], 3: ["b", "last"], 4: ["b"], 5: ["last"]})
    labels = LineLabels(aliases=aliases, released={alias: id_at(step) for alias, step in released.items()})
    assert steps(labels, LINE[5:], keep_named=KeepNamed()) == expected


def test_beside_the_users_rules_only_marked_checkpoints_are_kept_for_their_names():
    aliases = by_id({1: ["a", "top"], 2: ["b"], 3: ["c", "top"], 4: ["d"], 5: ["e"]})
    labels = LineLabels(aliases=aliases, released={"c": id_at(4)})
    assert steps(labels, LINE[5:], keep_named=KeepNamed(marker="top"), keep_last=2) == [1, 4, 5]


@SEEDED
@given(
    st.dictionaries(st.sampled_from(LINE), st.lists(st.sampled_from(["checkpoint-1", "a", "b", "top"]))),
    st.dictionaries(st.sampled_from("ab"), st.sampled_from(LINE)),
    st.sampled_from([{"keep_newest": newest(2)}, {"keep_named": KeepNamed(marker="top")}]),
    st.sampled_from([{"keep_last": 3}, {"keep_every": 4}]),
)
def test_a_frameworks_rule_never_costs_the_latest_or_what_the_user_keeps(aliases, released, limit, own):
    labels = LineLabels(aliases=aliases, released=released)
    assert 10 in steps(labels, **limit)
    assert set(steps(labels, **own)) <= set(steps(labels, **limit | own))


def test_repeats_of_a_step_push_no_other_step_out():
    line = [id_at(5, attempt=2, repeat=1), id_at(5, attempt=2), id_at(5), id_at(4, repeat=1), id_at(4), id_at(3)]
    labels = LineLabels(aliases={id: [f"checkpoint-{step_of(id)}"] for id in line})
    for rule in ({"keep_last": 2}, {"keep_newest": newest(2)}):
        assert kept(Retention(**rule), line, labels) == {*line[:2], line[3]}


def test_a_checkpoint_with_paths_stays_for_its_whole_paths_and_as_the_newest_of_its_family():
    paths = {1: "best_0.9", 2: "best_0.7", **{step: f"step_{step}" for step in range(3, 11)}}
    aliases = by_id(
        {step: [f"name-{step}", f"./{path}", f"/launch-{'ab'[step > 5]}/{path}"] for step, path in paths.items()}
    )
    assert steps(LineLabels(aliases=aliases), keep_named=KeepNamed(), keep_last=2) == [2, 9, 10]
    released = {"/launch-a/best_0.7": id_at(10), "/launch-a/step_3": id_at(10), "./step_4": id_at(10)}
    assert steps(LineLabels(aliases=aliases, released=released), keep_named=KeepNamed()) == [1, *range(4, 11)]
    assert steps(LineLabels(aliases=aliases, released=released), keep_named=KeepNamed(), keep_last=2) == [1, 9, 10]


def test_among_paths_an_alias_that_is_used_again_drops_nothing():
    aliases = by_id({8: ["ckpt|tag"], 9: ["ckpt|tag"], 10: ["ckpt|tag", "/fold2/ckpt/tag"]})
    assert steps(LineLabels(aliases=aliases), LINE[:3], keep_named=KeepNamed()) == [8, 9, 10]
    labels = LineLabels(aliases=aliases, released={"ckpt|tag": id_at(10)})
    assert steps(labels, LINE[:3], keep_named=KeepNamed()) == [10]
