"""Modules with code of their own for loading get what `torch.load` would give them, and have the last word."""

import copy

import pytest
import torch
from torch import nn

import ckptd
from support.differential import assert_resumes_like_torch, vectors, with_optimizer
from support.states import assert_same


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.rand(()) + 2)

    def forward(self, x):
        return x * self.factor


class SquaredScale(Scale):
    _version = 2

    def _load_from_state_dict(self, saved, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            saved[prefix + "factor"] = saved[prefix + "factor"] ** 2
        super()._load_from_state_dict(saved, prefix, metadata, *rest)


class Renamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(()))
        self.register_load_state_dict_pre_hook(self.rename)

    @staticmethod
    def rename(module, saved, prefix, *rest):
        if prefix + "factor" in saved:
            saved[prefix + "gain"] = saved.pop(prefix + "factor")

    def forward(self, x):
        return x * self.gain


class Blending(Scale):
    """It reads its current value as it loads."""

    def _load_from_state_dict(self, saved, prefix, *rest):
        saved[prefix + "factor"] = (saved[prefix + "factor"] + self.factor) / 2
        super()._load_from_state_dict(saved, prefix, *rest)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 4))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach()[:1]])
        return x + self.seen.mean(0)

    def _load_from_state_dict(self, saved, prefix, *rest):
        self.seen = torch.empty_like(saved[prefix + "seen"])
        super()._load_from_state_dict(saved, prefix, *rest)


class Resetting(nn.Sequential):
    """Its extra state arrives before its children are loaded."""

    def get_extra_state(self):
        return {"width": 4}

    def set_extra_state(self, state):
        self[0].reset_parameters()


class Transposing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_state_dict_post_hook(lambda module, saved, prefix, _: self.flip(saved, prefix))
        self.register_load_state_dict_pre_hook(lambda module, saved, prefix, *_: self.flip(saved, prefix))

    @staticmethod
    def flip(saved, prefix):
        saved[prefix + "weight"] = saved[prefix + "weight"].T


def syncing():
    """A hook of the first layer writes to the second, whose own saved values then replace that."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def sync(module, _):
        model[1].weight.data.copy_(module.weight)

    model[0].register_load_state_dict_post_hook(sync)
    return model


def beside_a_layer(make):
    return lambda: with_optimizer(nn.Sequential(nn.Linear(4, 4), make()))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Scale, SquaredScale),
        (SquaredScale, SquaredScale),
        (Scale, Renamed),
        (Scale, Blending),
        (Growing, Growing),
        (Transposing, Transposing),
        (syncing, syncing),
        (lambda: Resetting(nn.Linear(4, 4)),) * 2,
    ],
)
def test_a_part_of_a_module(connect, old, new):
    assert_resumes_like_torch(connect(), beside_a_layer(old), vectors, into=beside_a_layer(new))


def test_versions_are_found_under_other_wrappers_and_in_plain_state_dicts(connect):
    old, ckpt = nn.Sequential(Scale(), SquaredScale()), connect()
    expected = nn.Sequential(SquaredScale(), SquaredScale())
    expected.load_state_dict(old.state_dict())
    forms = old, nn.DataParallel(old), old.state_dict()
    for step, form in enumerate(forms):
        ckpt.save(step, {"model": form})
        for wrap in (nn.DataParallel, torch.compile, lambda model: model):
            model = nn.Sequential(SquaredScale(), SquaredScale())
            ckpt.read({"model": wrap(model)})
            assert_same(model.state_dict(), expected.state_dict())


def test_a_state_dict_that_is_filled_gets_the_saved_versions(connect):
    old, model, ckpt = Scale(), SquaredScale(), connect()
    ckpt.save(1, {"model": old})
    ckpt.restore(state := {"model": model.state_dict()})
    model.load_state_dict(state["model"])
    assert model.factor == old.factor**2


class OnlyTheHead(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))

    def state_dict(self):
        return {"head": self[1].state_dict(), "format": 2}

    def load_state_dict(self, saved):
        self[1].load_state_dict(saved["head"])


class Lenient(nn.Sequential):
    def load_state_dict(self, saved):
        return super().load_state_dict(saved, strict=False)


def test_a_module_with_its_own_load_state_dict(connect):
    assert_resumes_like_torch(connect(), lambda: with_optimizer(OnlyTheHead()), vectors)
    old, new = (lambda n=n: {"model": Lenient(*(nn.Linear(4, 4) for _ in range(n)))} for n in (2, 3))
    assert_resumes_like_torch(connect(start_over=True), old, vectors, into=new)


def test_the_stock_parts_are_still_filled_in_place(connect):
    def build():
        return nn.Sequential(nn.Linear(4, 4), SquaredScale())

    model, ckpt, given = build(), connect(), {}
    ckpt.save(1, {"model": build()})
    copy_ = torch.Tensor.copy_

    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is copy_:
                given[args[0].data_ptr()] = args[1].data_ptr()
            return function(*args, **(kwargs or {}))

    with Copies():
        ckpt.restore({"model": model})
    assert given[model[0].weight.data_ptr()] == model[0].weight.data_ptr()
    assert given[model[1].factor.data_ptr()] != model[1].factor.data_ptr()


def test_what_a_module_refuses_is_a_mismatch_and_changes_nothing(connect):
    def build(last):
        return with_optimizer(nn.Sequential(nn.Linear(4, 4), Growing(), last)) | {"tokens": 0, "ema": torch.rand(3)}

    saved, state, ckpt = build(nn.BatchNorm1d(4)), build(nn.BatchNorm1d(5)), connect()
    vectors(saved)
    ckpt.save(1, saved | {"tokens": 5})
    before = copy.deepcopy([state["model"].state_dict(), state["optimizer"].state_dict(), state["ema"], 0])
    with pytest.raises(ckptd.StateMismatch, match=r"model does not fit .* size mismatch for 2.weight"):
        ckpt.restore(state)
    assert_same([state["model"].state_dict(), state["optimizer"].state_dict(), state["ema"], state["tokens"]], before)


def test_skip_holds_inside_a_module_that_converts(connect):
    model, ckpt = nn.Sequential(SquaredScale(), SquaredScale(), Blending()), connect()
    ckpt.save(1, {"model": (old := nn.Sequential(Scale(), Scale(), Scale()))})
    before = copy.deepcopy(model)
    ckpt.restore({"model": model}, skip=["model/0", "model/1.factor"])
    assert_same(model[:2].state_dict(), before[:2].state_dict())
    assert model[2].factor == (old[2].factor + before[2].factor) / 2


class Rebinding(nn.Module):
    """Its buffers start as one whole number, and a forward pass makes two fractions of them."""

    def __init__(self):
        super().__init__()
        zero = torch.tensor(0)
        self.register_buffer("low", zero)
        self.register_buffer("high", zero)

    def forward(self, x):
        self.low, self.high = self.low + 3 * x.min().detach(), self.high + 3 * x.max().detach()
        return x * self.high


def test_buffers_that_a_forward_pass_binds_anew(connect, caplog):
    assert_resumes_like_torch(connect(), beside_a_layer(Rebinding), vectors)
    assert "model/1.low was saved as a float32 [] tensor" in caplog.text
