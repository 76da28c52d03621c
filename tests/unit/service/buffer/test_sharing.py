import random

import pytest

from ckptd_service.buffer import sharing
from ckptd_service.buffer.sharing import Demand


def test_one_job_has_all_of_the_buffer():
    assert sharing.share({"run": Demand(8, 7)}, "run", 1000) == 125


@pytest.mark.parametrize("seed", range(20))
def test_jobs_that_fit_together_each_have_room_whatever_the_others_do(seed):
    chance = random.Random(seed)
    demands = {f"run-{n}": Demand(chance.randint(1, 8), chance.randint(1, 10**9)) for n in range(chance.randint(2, 5))}
    budget = (checkpoints := chance.randint(1, 4)) * sharing.together(demands)
    shares = {run: sharing.share(demands, run, budget) for run in demands}
    assert {shares[run] // demand.slot_cost for run, demand in demands.items()} == {checkpoints}
    assert sum(shares[run] * demand.seats for run, demand in demands.items()) <= budget


@pytest.mark.parametrize(
    ("busy", "ahead", "expected"),
    [
        ({}, [], True),
        ({"other": 30}, [], False),
        ({}, ["other"], False),
        ({"small": 10}, [], True),
        ({"run": 60}, [], False),
        ({"ended": 50}, [], False),
        ({"ended": 40}, ["run"], True),
    ],
)
def test_a_job_begins_a_checkpoint_only_if_all_of_it_will_fit(busy, ahead, expected):
    demands = {"run": Demand(2, 30), "other": Demand(2, 30), "small": Demand(1, 10)}
    assert sharing.may_begin(demands, "run", busy, ahead, 100) == expected
