"""Schedulers, loaders and other objects with a state dict."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ckptd
from support.differential import assert_resumes_like_torch, state_dicts, through_a_file, vectors, with_optimizer
from support.states import assert_same


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.then = lr_scheduler.CosineAnnealingLR(optimizer, 10)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]
        self.then.step()
        return self.then.get_last_lr()


def warming_up():
    state = with_optimizer(nn.Linear(4, 4))
    return state | {"schedule": WarmUp(state["optimizer"])}


@pytest.mark.filterwarnings("ignore")
def test_a_scheduler_inside_another(connect):
    with pytest.raises(ckptd.UnsupportedValue, match=r"schedule/then holds .*CosineAnnealingLR.*allow_pickle=True"):
        connect().save(1, warming_up())

    def compare(state):
        return state_dicts(state | {"schedule": state["schedule"].then})

    assert_resumes_like_torch(connect(allow_pickle=True), warming_up, vectors, compare=compare)


@pytest.mark.filterwarnings("ignore")
def test_one_that_was_saved_by_its_state_dict_fills_the_live_one(connect):
    """As `ckptd import` saves it, and as the first release did."""
    saved, state, ckpt = warming_up(), warming_up(), connect()
    for _ in range(4):
        vectors(saved)
    ckpt.save(4, saved | {"schedule": saved["schedule"].state_dict()})
    inner = state["schedule"].then
    ckpt.restore(state)
    assert state["schedule"].then is inner
    assert vectors(state)[1] == vectors(saved)[1]


class Attributes:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, saved):
        vars(self).update(saved)


def test_generators_inside_an_object_come_back_as_generators(connect):
    def build():
        seed = torch.randint(100, ()).item()
        generators = torch.Generator().manual_seed(seed), np.random.default_rng(seed), np.random.RandomState(seed)
        return {"sampler": Attributes(all=[*generators, random.Random(seed)])}

    def draw(state):
        first, *others = state["sampler"].all
        return torch.rand((), generator=first), [other.random() for other in others]

    assert_resumes_like_torch(connect(), build, draw, compare=lambda state: list(map(type, state["sampler"].all)))


def test_views_of_a_flat_buffer_stay_views(connect):
    def build():
        flat = torch.rand(10)
        return {"average": Attributes(tail=flat[4:].view(2, 3).T, flat=flat, head=flat[:4])}

    def step(state):
        state["average"].flat += torch.rand(10)
        return state["average"].head.clone(), state["average"].tail.stride()

    assert_resumes_like_torch(connect(), build, step)
    assert connect().load()["average"]["tail"].is_contiguous()


def grouped(order, schedule, rates=(0.001, 0.1)):
    model = nn.Linear(4, 4)
    groups = [{"params": [model.weight], "lr": rates[0]}, {"params": [model.bias], "lr": rates[1]}]
    optimizer = torch.optim.SGD(groups[::order])
    return {"model": model, "optimizer": optimizer, "schedule": schedule(optimizer)}


def by_lambda(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda epoch: 1.0)


class Wrapped:
    def __init__(self, optimizer):
        inner = lr_scheduler.SequentialLR(optimizer, [by_lambda(optimizer), by_lambda(optimizer)], [5])
        self.state_dict, self.load_state_dict, self.step = inner.state_dict, inner.load_state_dict, inner.step


@pytest.mark.parametrize("schedule", [by_lambda, Wrapped])
def test_groups_in_another_order_never_swap_their_rates(connect, schedule, caplog):
    ckpt, state = connect(), grouped(-1, schedule)
    ckpt.save(1, grouped(1, schedule))
    before = through_a_file(state_dicts(state))
    with pytest.raises(ckptd.StateMismatch, match=r"optimizer has its parameter groups in another order.*schedule/"):
        ckpt.restore(state)
    assert_same(state_dicts(state), before)

    ckpt.restore(state, skip=["schedule"])
    assert vectors(state)[1] == [0.1, 0.001]
    assert "would swap them" in caplog.text

    ckpt.save(2, grouped(1, schedule, rates=(0.5, 0.5)))
    ckpt.restore(state)
    assert vectors(state)[1] == [0.5, 0.5]


@pytest.mark.parametrize("form", [lambda loader: loader, iter])
def test_a_plain_data_loader_points_to_a_stateful_one(connect, form):
    with pytest.raises(ckptd.UnsupportedValue, match=r"loader holds .*StatefulDataLoader") as caught:
        connect().save(1, {"loader": form(torch.utils.data.DataLoader(range(8)))})
    assert "allow_pickle" not in str(caught.value)


def test_a_stateful_loader(connect):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def step(state):
        if not hasattr(state["loader"], "batches"):
            state["loader"].batches = iter(state["loader"])
        return next(state["loader"].batches)

    def build():
        return {"loader": stateful.StatefulDataLoader(range(100), 4, shuffle=True)}

    assert_resumes_like_torch(connect(), build, step, compare=lambda state: None)
