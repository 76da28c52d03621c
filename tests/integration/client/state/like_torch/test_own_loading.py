"""Objects with code of their own for loading get what `torch.load` would give them, and have the last word."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ckptd
from ckptd.adapter import Verbatim
from support.differential import assert_resumes_like_torch, descend, state_dicts, through_a_file, with_optimizer
from support.states import assert_same


def vectors(state):
    return descend(state, torch.rand(8, 4))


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
