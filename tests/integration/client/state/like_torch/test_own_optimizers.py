"""Optimizers that save, load or keep their state in a way of their own."""

import pytest
import torch
from torch import nn

from ckptd.adapter import Verbatim
from support.differential import assert_resumes_like_torch, vectors, with_optimizer


class Counter:
    def __init__(self, count=0):
        self.count = count


class Rebuilding(torch.optim.SGD):
    """It keeps an object in its state, and saves that as a number."""

    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("counter", Counter()).count += 1
        self.param_groups[0]["lr"] = 0.1 / self.state[parameter]["counter"].count
        return super().step(closure)

    def state_dict(self):
        saved = super().state_dict()
        return saved | {
            "state": {n: entry | {"counter": entry["counter"].count} for n, entry in saved["state"].items()}
        }

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for entry in self.state.values():
            entry["counter"] = Counter(entry["counter"])


class Halving(torch.optim.Adam):
    def __setstate__(self, state):
        super().__setstate__(state)
        for entry in self.state.values():
            entry["exp_avg"] = entry["exp_avg"] / 2


class Migrating(torch.optim.SGD):
    """An earlier version had another name for a setting."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.defaults["inertia"] = self.param_groups[0]["inertia"] = 0.0

    def load_state_dict(self, saved):
        for group in saved["param_groups"]:
            group.setdefault("inertia", group["momentum"])
        super().load_state_dict(saved)


def shrinking(parameters, lr):
    def shrink(optimizer, saved):
        moments = "exp_avg", "exp_avg_sq"
        saved["state"] = {n: e | {k: e[k].bfloat16() for k in moments} for n, e in saved["state"].items()}

    optimizer = torch.optim.Adam(parameters, lr)
    optimizer.register_state_dict_post_hook(shrink)
    return optimizer


def flattening(parameters, lr):
    def flatten(optimizer, saved):
        saved["state"] = {n: entry | {"exp_avg": entry["exp_avg"].flatten()} for n, entry in saved["state"].items()}

    def reshape(optimizer):
        for parameter, entry in optimizer.state.items():
            entry["exp_avg"] = entry["exp_avg"].view_as(parameter)

    optimizer = torch.optim.Adam(parameters, lr)
    optimizer.register_state_dict_post_hook(flatten)
    optimizer.register_load_state_dict_post_hook(reshape)
    return optimizer


class Preconditioned(torch.optim.Optimizer):
    """Its basis is column-major, as `linalg` makes them, and one entry is a view of another."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            if not (entry := self.state[parameter]):
                entry |= {"basis": torch.linalg.qr(torch.rand(4, 4))[0], "sums": torch.zeros(2, *parameter.shape)}
                entry["first"] = entry["sums"][0]
            entry["sums"] += parameter.grad
            parameter.data -= 0.01 * entry["first"] @ entry["basis"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((same, same) for same in (Rebuilding, Halving, shrinking, flattening, Preconditioned)),
        (shrinking, torch.optim.Adam),
        (lambda parameters, lr: torch.optim.SGD(parameters, lr, 0.9), Migrating),
    ],
)
def test_an_optimizer(connect, old, new):
    builds = [lambda make=make: with_optimizer(nn.Linear(4, 4), make) for make in (old, new)]
    state = assert_resumes_like_torch(connect(), builds[0], vectors, into=builds[1])
    if new is Preconditioned:
        assert state["optimizer"].state[state["model"].weight]["basis"].stride() == (1, 4)


class Counting(torch.optim.SGD):
    """As MADGRAD does, it keeps a count beside its parameters' entries. One of those has an attribute."""

    def step(self, closure):
        self.state["k"] = self.state.get("k", 0) + 1
        loss = super().step(closure)
        momentum = self.state[self.param_groups[0]["params"][0]]["momentum_buffer"]
        momentum.uses = getattr(momentum, "uses", 0) + 1
        self.param_groups[0]["lr"] = 0.1 / (self.state["k"] + momentum.uses)
        return loss


def test_entries_that_are_no_parameters_and_a_tensors_attributes(connect):
    def build():
        return with_optimizer(nn.Linear(4, 4), Counting, momentum=0.9)

    saved, state = assert_resumes_like_torch(ckpt := connect(), build, vectors), build()
    ckpt.save(9, {"model": saved["model"], "optimizer": Verbatim(saved["optimizer"].state_dict())})
    ckpt.restore(state)
    assert vectors(state)[1] == vectors(saved)[1]
