"""On another number of ranks, generators go on without repeating, and stay as alike as the script has seeded them."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ckptd


def seeded(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    own = {"torch": torch.Generator().manual_seed(seed), "python": random.Random(seed)}
    own |= {"numpy": np.random.Generator(np.random.Philox(seed)), "legacy": np.random.RandomState(seed)}
    return {"rng": ckptd.RNG(), "own": own}


def draw(state):
    """Three numbers from each of seven generators."""
    own = state["own"]
    sources = [lambda generator=one: torch.rand(1, generator=generator).item() for one in (None, own["torch"])]
    sources += [one.random for one in (random, np.random, own["python"], own["numpy"], own["legacy"])]
    return [[float(source()) for _ in range(3)] for source in sources]


def job(address, run, ranks_alike):
    """Each so many ranks get one seed, as under tensor parallelism. Returns its draws before and after its save."""
    state = seeded(dist.get_rank() // ranks_alike)
    with ckptd.Checkpointer(run, address=address) as ckpt:
        found = ckpt.restore(state)
        before = draw(state)
        ckpt.save(found.step + 1 if found else 1, state)
    return before, draw(state)


@pytest.fixture
def train(launch, shared_sidecar, run):
    return lambda ranks, alike: launch(job, shared_sidecar.address, run, alike, ranks=ranks).results()


def test_groups_stay_alike_within_and_apart_from_each_other_and_from_the_past(train):
    past = []
    for ranks, alike in ((2, 1), (1, 1), (2, 2), (4, 2), (3, 1)):
        drawn = [before for before, _ in train(ranks, alike)]
        assert all(drawn[rank] == drawn[rank - rank % alike] for rank in range(ranks))
        past += drawn[::alike]
        for generator in zip(*past, strict=True):
            assert len({number for some in generator for number in some}) == 3 * len(past)


def test_what_all_ranks_had_in_common_goes_on_exactly(train):
    (_, next_numbers), _ = train(2, 2)
    assert [before for before, _ in train(3, 3)] == [next_numbers] * 3


def test_the_same_checkpoint_gives_the_same_numbers(train, ckpt):
    train(2, 1)
    ckpt.read(first := seeded(0))
    expected = draw(first)
    ckpt.read(second := seeded(0))
    assert draw(second) == expected != draw(seeded(0))
