"""Modules and optimizers resume exactly, and a state that does not fit is left alone."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ckptd
from support.states import assert_same, snapshot, train, training, weights


def test_three_steps_and_three_more_equal_six(connect):
    expected = training(0)
    train(expected, 6)

    first = training(0) | {"rng": ckptd.RNG()}
    train(first, 3)
    connect().save(3, first).wait("buffered")
    second = training(1) | {"rng": ckptd.RNG()}
    assert connect().restore(second).step == 3
    train(second, 3)
    assert_same(snapshot(second), snapshot(expected))


def test_restoring_in_mid_run_rewinds_it(ckpt):
    state = training() | {"rng": ckptd.RNG()}
    train(state, 2)
    ckpt.save(2, state)
    train(state, 2)
    expected = copy.deepcopy(snapshot(state))
    ckpt.save(4, state)
    ckpt.restore(state, 2)
    train(state, 2)
    assert_same(snapshot(state), expected)


def partly_trained():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("frozen", "unused", "used")})
    model["frozen"].requires_grad_(False)
    return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}


def test_no_optimizer_entry_is_invented_or_dropped(ckpt):
    saved = partly_trained()
    saved["model"]["used"](saved["model"]["frozen"](torch.ones(2))).sum().backward()
    saved["optimizer"].step()
    ckpt.save(1, saved).wait()
    assert list(ckpt.load()["optimizer"]["state"]) == ["used.weight", "used.bias"]

    state = partly_trained()
    state["model"]["unused"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    ckpt.restore(state)
    assert_same(state["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_moments_keep_their_precision_beside_bf16_parameters(ckpt):
    def start():
        model = nn.Linear(4, 4).bfloat16()
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, state = start(), start()
    entry = {"step": torch.tensor(3.0), "exp_avg": torch.rand(4, 4), "exp_avg_sq": torch.rand(4, 4), "note": "text"}
    saved["optimizer"].state[saved["model"].weight] = entry
    ckpt.save(1, saved)
    ckpt.restore(state)
    assert_same(state["optimizer"].state[state["model"].weight], entry)


def test_optimizer_state_follows_names_not_positions(ckpt):
    def start(order):
        modules = {"generator": nn.Linear(3, 3), "critic": nn.Linear(3, 3)}
        rates = {"generator": 0.1, "critic": 0.2} if order == 1 else dict.fromkeys(modules, 9.0)
        groups = [{"params": list(m.parameters())[::order], "lr": rates[name]} for name, m in modules.items()]
        return {**modules, "optimizer": torch.optim.Adam(groups[::order])}

    saved, state = start(1), start(-1)
    saved["critic"](saved["generator"](torch.rand(3))).sum().backward()
    saved["optimizer"].step()
    ckpt.save(1, saved)
    ckpt.restore(state)
    assert [group["lr"] for group in state["optimizer"].param_groups] == [0.2, 0.1]
    for name in ("generator", "critic"):
        assert_same(state["optimizer"].state[state[name].weight], saved["optimizer"].state[saved[name].weight])


def test_state_dicts_and_live_objects_are_interchangeable(ckpt):
    saved = training()
    train(saved, 2)
    ckpt.save(1, snapshot(saved))
    state = training(1)
    ckpt.restore(state)
    assert_same(snapshot(state), snapshot(saved))

    ckpt.save(2, saved).wait()
    state = training(2)
    for key, tree in ckpt.load().items():
        state[key].load_state_dict(tree)
    assert_same(snapshot(state), snapshot(saved))

    alone = {"optimizer": training(3)["optimizer"]}
    ckpt.restore(alone)
    assert_same(alone["optimizer"].state_dict(), saved["optimizer"].state_dict())


class Named(nn.Module):
    """Its children have the names that wrappers use."""

    def __init__(self):
        super().__init__()
        self.module = nn.Linear(2, 2)
        self._orig_mod = nn.Linear(2, 2)


def test_wrappers_are_removed_by_type_and_not_by_name(ckpt):
    plain, inner = nn.Sequential(Named(), Named()), nn.Sequential(Named(), Named())
    wrapped = nn.DataParallel(torch.compile(nn.Sequential(checkpoint_wrapper(inner[0]), torch.compile(inner[1]))))
    optimizer = torch.optim.SGD(wrapped.parameters())
    ckpt.save(1, {"model": wrapped, "optimizer": optimizer}).wait()
    loaded = ckpt.load()
    assert list(loaded["model"]) == loaded["optimizer"]["param_groups"][0]["params"] == list(plain.state_dict())
    ckpt.restore({"model": plain})
    assert_same(plain.state_dict(), inner.state_dict())

    other = nn.Sequential(Named(), Named())
    ckpt.save(2, {"model": other})
    ckpt.restore({"model": wrapped})
    assert_same(inner.state_dict(), other.state_dict())


class Counting(nn.Linear):
    history = ()

    def get_extra_state(self):
        return torch.tensor(self.history)

    def set_extra_state(self, state):
        self.history = state.tolist()


def test_extra_state_may_change_shape(ckpt):
    saved, model = Counting(2, 2), Counting(2, 2)
    saved.history = [1, 2, 3]
    ckpt.save(1, {"model": saved})
    ckpt.restore({"model": model})
    assert model.history == [1, 2, 3]


def with_head(state, head):
    state["model"][4] = head
    state["optimizer"] = torch.optim.AdamW(state["model"].parameters())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda s: with_head(s, nn.Linear(64, 2)), r"model/4.weight is a float32 \[2, 64\] .* float32 \[1, 64\]"),
        (lambda s: s["model"].double(), "model/0.weight is a float64"),
        (lambda s: with_head(s, nn.Linear(64, 1, bias=False)), "has model/4.bias and optimizer/state/4.bias"),
        (lambda s: s["model"].append(nn.Linear(1, 1)), "lacks model/5.weight and model/5.bias"),
        (lambda s: s.update(ema=torch.ones(1)), r"lacks ema.*skip=\['ema'\]"),
        (lambda s: s.update(tokens=torch.ones(1)), "tokens is a float32 .* the value 5 "),
        (lambda s: s.update(optimizer=torch.optim.SGD(s["model"].parameters())), "is a SGD, but was saved from AdamW"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(connect, change, complaint):
    saved = training() | {"tokens": 5}
    train(saved)
    connect().save(1, saved).wait()
    state = training(1) | {"tokens": 0}
    change(state)
    before = copy.deepcopy(snapshot(state))
    with pytest.raises(ckptd.StateMismatch, match=complaint):
        connect().restore(state)
    assert_same(snapshot(state), before)
    assert state["tokens"] != 5


def test_skip_keeps_a_new_head_and_its_moments_out(ckpt, caplog):
    saved = training() | {"info": {"tokens": 5, "host": "old"}}
    train(saved)
    ckpt.save(1, saved)
    state = training(1) | {"info": {"tokens": 0, "host": "new"}, "ema": 1}
    with_head(state, nn.Linear(64, 2))
    head = copy.deepcopy(state["model"][4].state_dict())
    ckpt.restore(state, skip=["model/4", "ema", "info/host", "schedule/last_epoch", "typo"])
    assert_same(state["model"][:4].state_dict(), saved["model"][:4].state_dict())
    assert_same(state["model"][4].state_dict(), head)
    assert list(state["optimizer"].state_dict()["state"]) == [0, 1, 2, 3]
    assert (state["info"], state["ema"], state["schedule"].last_epoch) == ({"tokens": 5, "host": "new"}, 1, 0)
    assert "skip=['typo'] matched nothing" in caplog.text


def test_likely_mistakes_are_pointed_out(connect, caplog):
    saved, state, ckpt = training(), training(1), connect()
    train(saved)
    for step in (1, 2):
        ckpt.save(step, saved).wait()
    with pytest.raises(ValueError, match="'model/4'"):
        connect().restore(state, skip=["model.4"])
    with pytest.raises(ckptd.UnsupportedValue, match="Put the optimizer itself in the state"):
        connect().restore({key: state[key].state_dict() for key in ("model", "optimizer")})
    later = connect()
    later.save(3, later.load(1))
    assert "from step 1, which was loaded, and not from its latest, step 2" in caplog.text


def test_restore_ignores_top_level_keys_that_are_not_asked_for(ckpt, run, caplog):
    ckpt.save(7, weights(1)).wait()
    state = {"seed": 0}
    caplog.clear()
    with caplog.at_level(logging.INFO, "ckptd"):
        ckpt.restore(state)
    assert state == {"seed": 1}
    (line,) = caplog.messages
    assert line.startswith(f"restored step 7 of run '{run}' from memory: 1.0 MiB in ")


def test_load_takes_key_prefixes(ckpt):
    state = training() | {"a": {"b": 1, "c": 2}, "a.b": 3}
    ckpt.save(1, state).wait()
    assert ckpt.load(keys=["a/b"]) == {"a": {"b": 1}}
    assert ckpt.load(keys="a/") == {"a": {"b": 1, "c": 2}}
    assert list(ckpt.load(keys=["model/4"])["model"]) == ["4.weight", "4.bias"]
    with pytest.raises(ckptd.NotFound, match=r"no key 'modle'.*model, optimizer"):
        ckpt.load(keys=["modle"])
    with pytest.raises(ckptd.NotFound, match="no rank 1"):
        ckpt.load(rank=1)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
def test_training_on_an_accelerator_resumes_exactly(connect, transport):
    def start(seed):
        with torch.accelerator.current_accelerator():
            return training(seed) | {"rng": ckptd.RNG()}

    def advance(state):
        with torch.accelerator.current_accelerator():
            train(state, 3)

    first = start(0)
    advance(first)
    connect(transport=transport).save(3, first).wait("buffered")
    advance(first)
    second = start(1)
    connect(transport=transport).restore(second)
    advance(second)
    assert_same(snapshot(second), snapshot(first))


def test_a_compiled_modules_state_dict_restores_into_a_plain_one(connect):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    ckpt = connect()
    ckpt.save(1, {"model": torch.compile(saved).state_dict()})
    ckpt.restore({"model": model})
    assert_same(model.state_dict(), saved.state_dict())
