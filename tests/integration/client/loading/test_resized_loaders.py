"""A loader goes on at its global position. One process stands for all ranks here, as a sampler needs no group."""

import collections
import itertools
import random

import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = 53


def new_loader(rank, ranks, kind=StatefulDistributedSampler, batch=4, **options):
    sampler = kind(range(SAMPLES), ranks, rank, seed=5)
    return StatefulDataLoader(range(SAMPLES), batch, sampler=sampler, generator=torch.Generator(), **options)


def take(loader, epoch, batches=None):
    loader.sampler.set_epoch(epoch)
    return [
        sample for batch in itertools.islice(loader, batches) for sample in torch.as_tensor(batch).view(-1).tolist()
    ]


def go_on(ckpt, ranks, epoch, batches, **options):
    """What all ranks take from the run's latest on, in the order in which the sampler deals. Rank 0 then saves."""
    loaders = [new_loader(rank, ranks, **options) for rank in range(ranks)]
    found = [ckpt.restore({"loader": loader}) for loader in loaders][-1]
    taken = [take(loader, epoch, batches) for loader in loaders]
    ckpt.save(found.step + 1 if found else 1, {"loader": loaders[0]})
    return list(itertools.chain(*zip(*taken, strict=True)))


def order(epoch):
    return take(new_loader(0, 1), epoch)


WAYS = {
    "stateful sampler": {},
    "torch's sampler": {"kind": DistributedSampler},
    "no batches": {"batch": None},
    "no batches, torch's sampler": {"batch": None, "kind": DistributedSampler},
    "a worker": {"num_workers": 1},
    "a worker with rare snapshots": {"num_workers": 1, "snapshot_every_n_steps": 2},
}


@pytest.mark.parametrize("way", WAYS)
def test_no_sample_is_skipped_and_few_repeat(ckpt, way):
    draw, whole, at = random.Random(way), order(epoch=2), 0
    for ranks in (2, 3, 1, 4):
        taken = go_on(ckpt, ranks, 2, draw.randint(1, 2) if ranks < 4 else None, **WAYS[way])
        start = at // ranks * ranks
        at = start + len(taken)
        # The sampler fills the last round up from the start of the epoch.
        assert taken == (whole + whole)[start:at]
    assert SAMPLES <= at < SAMPLES + 4


def test_the_batch_and_the_workers_may_change_with_the_ranks(ckpt):
    first = go_on(ckpt, 2, 0, 3, num_workers=1)
    assert first + go_on(ckpt, 1, 0, 2, batch=7) + go_on(ckpt, 2, 0, 2, batch=3, num_workers=2) == order(0)[:50]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ranks", [2, 3])
class TestAtTheEndOfAnEpoch:
    def test_a_save_in_the_loop_leaves_nothing_of_it(self, ckpt, ranks, workers):
        assert set(go_on(ckpt, 2, 0, 7, num_workers=workers)) == set(range(SAMPLES))
        assert go_on(ckpt, ranks, 0, None, num_workers=workers) == []
        assert go_on(ckpt, ranks, 1, None, num_workers=workers)[:SAMPLES] == order(1)

    def test_a_save_after_the_loop_leaves_all_of_the_next(self, ckpt, ranks, workers):
        go_on(ckpt, 2, 0, None, num_workers=workers)
        assert go_on(ckpt, ranks, 1, None, num_workers=workers)[:SAMPLES] == order(1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_right_after_a_restore_keeps_the_place(ckpt, ranks, workers):
    go_on(ckpt, 1, 3, 2, num_workers=workers)
    ckpt.restore(state := {"loader": new_loader(0, ranks, num_workers=workers)})
    ckpt.save(2, state)
    assert take(state["loader"], 3, 2) == order(3)[8::ranks][:8]
    assert go_on(ckpt, ranks, 3, 2, num_workers=workers) == order(3)[8 : 8 + 8 * ranks]


def test_prepare_does_not_shuffle_before_the_script_has_set_the_epoch(ckpt):
    ckpt.prepare({"loader": (loader := new_loader(0, 1, num_workers=1))})
    assert take(loader, 1) == order(1)


def test_a_sampler_that_is_in_the_state_itself(ckpt):
    def sampler(rank, ranks):
        return StatefulDistributedSampler(range(SAMPLES), ranks, rank, seed=5)

    list(itertools.islice(first := sampler(0, 2), 9))
    ckpt.save(1, {"sampler": first})
    for rank in range(3):
        ckpt.restore({"sampler": (later := sampler(rank, 3))})
        assert next(iter(later)) == order(0)[18 + rank]


class Noise(collections.UserList):
    def __getitem__(self, index):
        return torch.rand(())


def test_workers_draw_new_numbers_after_a_resize(ckpt):
    def noisy(ranks):
        sampler = StatefulDistributedSampler(data := Noise(range(SAMPLES)), ranks, 0)
        return {"loader": StatefulDataLoader(data, 4, sampler=sampler, generator=torch.Generator(), num_workers=1)}

    before = take((state := noisy(1))["loader"], 0, 2)
    ckpt.save(1, state)
    ckpt.restore(state := noisy(2))
    assert set(before).isdisjoint(take(state["loader"], 0, 2))
