"""State dicts in place of their owners, modules that list their members otherwise, and collections that grow."""

import collections
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptd
from support.differential import assert_resumes_like_torch, state_dicts, vectors, with_optimizer
from support.states import assert_same


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def halving():
    def hook(module, saved, prefix, metadata):
        saved[f"{prefix}weight"] = saved[f"{prefix}weight"].half()

    (model := nn.Linear(4, 4)).register_state_dict_post_hook(hook)
    return model


def owners(steps=0):
    state = with_optimizer(Counting(4, 4))
    state["schedule"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    for _ in range(steps):
        vectors(state)
    return state | {"scaler": torch.amp.GradScaler("cpu"), "loader": StatefulDataLoader(range(4)), "cast": halving()}


@pytest.mark.parametrize("key", [*owners(), "rng"])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_restore_into_a_state_dict_is_refused_even_in_a_new_run(connect, key, steps):
    state, ckpt = owners(steps) | {"rng": ckptd.RNG()}, connect()
    nested = {"all": [state[key].state_dict()]}
    with pytest.raises(ckptd.UnsupportedValue, match=r"^all/0 is the result of state_dict\(\).* itself in the state"):
        ckpt.restore(nested)
    assert ckpt.restore(nested, skip=["all/0"]) is None


def test_none_stands_for_a_state_dict_that_the_script_loads_itself(connect):
    saved, fresh, ckpt = owners(2), owners(), connect()
    ckpt.save(2, saved)
    ckpt.restore(state := dict.fromkeys(fresh))
    for key, owner in fresh.items():
        owner.load_state_dict(state[key])
    assert_same(state_dicts(fresh), state_dicts(saved))


def test_a_state_dict_of_the_modules_own_tensors_and_a_deep_copy_of_any_are_filled(connect):
    def build():
        tied = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(0, 4))
        tied[2].weight = tied[0].weight
        return tied, copy.deepcopy(nn.Sequential(tied, Counting(4, 4)).state_dict())

    (model, best), (fresh, into), ckpt = build(), build(), connect()
    best["1._extra_state"] = 7
    ckpt.save(1, {"model": model, "best": best})
    ckpt.restore({"model": fresh.state_dict(), "best": into})
    assert_same((fresh.state_dict(), into), (model.state_dict(), best))


def overriding(method):
    """A module whose `method` takes fewer arguments than torch's, and leaves some members out."""

    def listed(self, prefix="", recurse=True):
        found = [("bias", self[0].bias)] if method == "named_parameters" else []
        return iter(found)

    own = {method: (lambda self, *args, recurse=True: listed(self)) if method == "named_modules" else listed}
    return type("Own", (nn.Sequential,), own)(nn.Linear(4, 4), nn.BatchNorm1d(4))


@pytest.mark.parametrize("method", ["named_parameters", "named_buffers", "named_modules", "parameters", "modules"])
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_module_that_lists_its_members_in_its_own_way(connect, method, is_inner):
    def build():
        model = overriding(method)
        optimizer = torch.optim.Adam([part.weight for part in model] + [part.bias for part in model])
        return {"model": nn.Sequential(model) if is_inner else model, "optimizer": optimizer}

    ckpt = connect(overlap=True)
    assert_resumes_like_torch(ckpt, build, vectors)
    assert f"{'0.' * is_inner}1.bias" in ckpt.load()["optimizer"]["state"]
    # A buffer of another dtype has the restore look for the module's buffers.
    (state := build())["model"].get_submodule(f"{'0.' * is_inner}1").running_mean = torch.zeros(4).double()
    assert ckpt.restore(state).step == 3


def frame(number):
    return torch.full([2], number)


def transition(number):
    return {"seen": torch.full([number + 1], float(number)), "reward": np.array([number]), "done": number == 2}


@pytest.mark.parametrize("kind", [list, lambda items: collections.deque(items, 8)], ids=["list", "deque"])
@pytest.mark.parametrize(
    ("item", "saved", "live"), [(frame, 3, 1), (frame, 0, 2), (transition, 1, 3), (transition, 3, 0)]
)
def test_a_replay_buffer_of_another_length(connect, kind, item, saved, live):
    ckpt, buffer = connect(), kind(map(item, range(5, 5 + live)))
    ckpt.save(1, expected := {"replay": kind(map(item, range(saved))), "w": torch.ones(2)})
    ckpt.restore(state := {"replay": buffer, "w": torch.zeros(2)})
    assert_same(state, expected)
    assert state["replay"] is buffer


@pytest.mark.parametrize("live", [[torch.zeros(2)] * 2, [torch.zeros(1), torch.zeros(3)]], ids=["one frame", "shapes"])
def test_a_deque_as_long_as_the_saved_one_whose_items_do_not_fit(connect, live):
    (ckpt := connect()).save(1, expected := {"frames": collections.deque([torch.ones(2), torch.full([2], 2.0)])})
    ckpt.restore(state := {"frames": collections.deque(live)})
    assert_same(state, expected)


@pytest.mark.parametrize("view", [lambda one: one, lambda one: one.data], ids=["parameters", "their data"])
def test_a_list_of_a_models_tensors_must_still_match(connect, view):
    (ckpt := connect()).save(1, {"all": [torch.ones(2)] * 3})
    parameter = nn.Parameter(torch.zeros(2))
    with pytest.raises(ckptd.StateMismatch, match="all/1"):
        ckpt.restore({"all": [view(parameter)]})
