"""A save does without `state_dict()` while a module stays as it is, and must notice every way in which it does not."""

import sys
import types

import pytest
import torch
from torch import nn

from support.states import assert_same


class Extra(nn.Linear):
    def get_extra_state(self):
        return {"seen": 3}


class Newer(nn.Linear):
    _version = 7


def model():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False))
    block[2].weight = block[0].weight
    block[0].register_buffer("cache", torch.ones(2), persistent=False)
    block[0].add_module("absent", None)
    return nn.ModuleDict({"a": block, "b": nn.Linear(2, 2), "again": block[1], "empty": nn.Sequential()})


def add_key(module, state, prefix, metadata):
    state[prefix + "hooked"] = torch.ones(1)


def own_saving(module, state, prefix, keep_vars):
    state[prefix + "own"] = torch.ones(1)


def move(source, target, name):
    target[name] = source.pop(name)


CHANGES = {
    "new parameter": lambda m: m.b.register_parameter("scale", nn.Parameter(torch.ones(1))),
    "parameter for None": lambda m: setattr(m.a[2], "bias", nn.Parameter(torch.ones(2))),
    "None for a parameter": lambda m: setattr(m.b, "bias", None),
    "replaced parameter": lambda m: setattr(m.b, "bias", nn.Parameter(torch.ones(2))),
    "untied": lambda m: setattr(m.a[2], "weight", nn.Parameter(torch.ones(2, 2))),
    "tied": lambda m: setattr(m.b, "weight", m.a[0].weight),
    "other data": lambda m: setattr(m.b.weight, "data", torch.ones(3, 5)),
    "same memory, transposed": lambda m: setattr(m.b.weight, "data", m.b.weight.data.t()),
    "cast": lambda m: m.double(),
    "replaced buffer": lambda m: setattr(m.again, "running_mean", torch.ones(2)),
    "buffer now saved": lambda m: m.a[0].register_buffer("cache", m.a[0].cache),
    "buffer no longer saved": lambda m: m.again.register_buffer("running_var", m.again.running_var, persistent=False),
    "parameter to buffer": lambda m: move(m.b._parameters, m.b._buffers, "bias"),
    "reordered": lambda m: move(m._modules, m._modules, "a"),
    "renamed": lambda m: m.add_module("c", m.pop("b")),
    "moved down": lambda m: m.empty.add_module("b", m.pop("b")),
    "module for None": lambda m: m.a[0].add_module("absent", nn.Linear(1, 1)),
    "replaced module": lambda m: m.add_module("b", nn.Linear(2, 2)),
    "hook": lambda m: m.b.register_state_dict_post_hook(add_key),
    "hook before": lambda m: m.b.register_state_dict_pre_hook(lambda module, *_: module.bias.data.fill_(4)),
    "extra state": lambda m: setattr(m.b, "__class__", Extra),
    "version of its class": lambda m: setattr(m.b, "__class__", Newer),
    "version of its own": lambda m: setattr(m.b, "_version", 5),
    "method of its own": lambda m: setattr(m.b, "_save_to_state_dict", types.MethodType(own_saving, m.b)),
    "parametrized": lambda m: nn.utils.parametrizations.weight_norm(m.b),
    "scripted": lambda m: m.add_module("b", torch.jit.script(m.b)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_saves_is_saved_as_state_dict_has_it(connect, change):
    live, ckpt = model(), connect()
    for step in (1, 2):
        ckpt.save(step, {"model": live})
    CHANGES[change](live)
    ckpt.save(3, {"model": live})
    saved, expected = ckpt.load()["model"], live.state_dict()
    assert list(saved) == list(expected)
    assert_same(
        dict(saved), {key: value.contiguous() if torch.is_tensor(value) else value for key, value in expected.items()}
    )
    assert saved._metadata == expected._metadata


def test_a_patch_of_torchs_own_method_counts_too(connect, monkeypatch):
    live, ckpt = model(), connect()
    ckpt.save(1, {"model": live})
    monkeypatch.setattr(nn.Module, "_save_to_state_dict", own_saving)
    ckpt.save(2, {"model": live})
    assert list(ckpt.load()["model"]) == list(live.state_dict())


def test_state_dict_is_not_called_while_nothing_changes(connect):
    live, ckpt, calls = model(), connect(), []
    ckpt.save(1, {"model": live})
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name))
    try:
        ckpt.save(2, {"model": live})
    finally:
        sys.setprofile(None)
    assert "flatten" in calls
    assert "_save_to_state_dict" not in calls
