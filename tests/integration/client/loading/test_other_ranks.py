"""What can't be carried to another rank or number of ranks is refused, and named."""

import ast
import itertools
import re

import pytest
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ckptd
from support.processes import error_of

PRELOAD = ("torchdata.stateful_dataloader",)
SAMPLES, CUT, BATCH = 40, 16, 4


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def new_loader(data=range(SAMPLES), kind=StatefulDistributedSampler, seed=0):
    rank, ranks = place()
    return StatefulDataLoader(data, BATCH, sampler=kind(data, ranks, rank, seed=seed), generator=torch.Generator())


class Holder:
    """Nothing but its state dict shows what it is."""

    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, values):
        self.values = values


def job_wide():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    state = {"model": ckptd.Replicated(model), "optimizer": optimizer, "scaler": torch.amp.GradScaler("cpu")}
    average = Holder(shadow=[torch.ones(2)], updates=3)
    return state | {"schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1), "average": average, "epoch": 0}


class Counting(list):
    """A dataset with a state of its own."""

    def state_dict(self):
        return {"read": 1}

    def load_state_dict(self, state):
        pass


class Reversed(StatefulDistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def places():
    rank, ranks = place()
    loaders = {
        "random": StatefulDataLoader(range(SAMPLES), BATCH, shuffle=True),
        "own share": StatefulDataLoader(range(rank, SAMPLES, ranks), BATCH),
        "other seed": new_loader(seed=ranks),
        "other data": new_loader(range(SAMPLES * ranks)),
        "stateful data": new_loader(Counting(range(SAMPLES))),
        "own order": new_loader(kind=Reversed),
    }
    return loaders | {"own": Holder(position=CUT), "app": Holder(weights=torch.ones(2), data=new_loader().state_dict())}


def save_in_the_middle(address, run):
    state = places()
    for one in state.values():
        if isinstance(one, StatefulDataLoader):
            list(itertools.islice(one, CUT // BATCH // place()[1]))
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.save(1, job_wide() | state | {"plain": new_loader().state_dict(), "epoch": 3})


def resume(address, run):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        held = places() | {"plain": None}
        refusals = {key: error_of(lambda one={key: value}: ckpt.restore(one)) for key, value in held.items()}
        state = job_wide() | held
        # One message has all that must be skipped.
        skip = ast.literal_eval(re.search(r"in all: skip=(\[.*\])", error_of(lambda: ckpt.restore(state)))[1])
        assert skip == ["app/data" if key == "app" else key for key in held]
        ckpt.restore(state, skip=skip)
        vouched = ckptd.Replicated(Holder())
        ckpt.restore({"own": vouched})
    assert (state["epoch"], vouched.value.values) == (3, {"position": CUT})
    return refusals, torch.cat(list(state["own share"])).tolist()


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_any_other_place_in_the_data_is_refused_on_another_number_of_ranks(shared_sidecar, run, launch, before, after):
    launch(save_in_the_middle, shared_sidecar.address, run, ranks=before).results()
    results = launch(resume, shared_sidecar.address, run, ranks=after).results()
    for refusals, _ in results:
        for key, refusal in refusals.items():
            where = "app/data" if key == "app" else key
            assert refusal.startswith(f"StateMismatch: {where} "), refusal
            assert f"Pass skip=[{where!r}]" in refusal
    assert sorted(sample for _, epoch in results for sample in epoch) == list(range(SAMPLES))


def private():
    return {"rng": ckptd.RNG(), "generator": torch.Generator(), "loader": new_loader(kind=Reversed)}


def save_alone_and_restore_on_all(address, run):
    rank, state = dist.get_rank(), job_wide() | {"counter": Holder(count=1)}
    torch.manual_seed(rank)
    with ckptd.Checkpointer(f"{run} {rank}", address=address, process_group="local") as own:
        next(iter((mine := private())["loader"]))
        own.save(1, state | mine)
        own.restore(state | private())
    dist.barrier()
    said, before = {}, torch.get_rng_state()
    with ckptd.Checkpointer(f"{run} 0", address=address, process_group="local") as first:
        first.restore(state | private(), skip=list(private()))
        said["all"] = rank and error_of(lambda: first.restore(private()))
        for key, value in private().items():
            said[key] = (
                error_of(lambda one={key: value}: first.restore(one)) if rank else first.restore({key: value}).step
            )
    assert torch.equal(torch.get_rng_state(), before)
    with ckptd.Checkpointer(f"{run} 0", address=address) as together:
        together.restore({"rng": ckptd.RNG()})
        said["drawn"] = torch.rand(1).item()
    return said


def test_what_rank_0_saved_alone_is_refused_on_the_others(shared_sidecar, run, launch):
    first, second = launch(save_alone_and_restore_on_all, shared_sidecar.address, run, ranks=2).results()
    assert "skip=['rng', 'generator', 'loader']" in second["all"]
    for key in private():
        assert first[key] == 1
        assert second[key].startswith(f"StateMismatch: {key} was saved by rank 0 alone, and this is rank 1 of 2")
    assert first["drawn"] != second["drawn"]
    # One process has nobody to draw the same numbers as.
    assert shared_sidecar.client(f"{run} 1").read({"rng": ckptd.RNG()}).step == 1


def differing(rank):
    norms = torch.nn.Sequential(*(torch.nn.BatchNorm1d(2, affine=False) for _ in range(2)))
    for norm in norms:
        norm.running_mean += rank
    return {"model": norms, "more": {"seen": rank, "next": torch.full([2], rank), "same": 1}}


def save_differing(address, run):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.save(1, differing(dist.get_rank()))


def test_values_that_differ_are_all_named_however_deep_they_lie(shared_sidecar, run, launch, ckpt):
    launch(save_differing, shared_sidecar.address, run, ranks=2).results()
    skip = ["model/0.running_mean", "model/1.running_mean", "more/seen", "more/next"]
    assert f"in all: skip={skip}" in error_of(lambda: ckpt.restore(differing(5)))
    assert ckpt.restore(differing(5), skip=skip).step == 1
