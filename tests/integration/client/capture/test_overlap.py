"""With `overlap`, a checkpoint still holds the values of the moment of `save`."""

import ctypes
import threading
import types

import pytest
import torch
from torch import nn

import ckptd
from ckptd._capture import copy as copying
from ckptd._capture.background import gate
from ckptd._threads import QueueThread
from support.processes import eventually
from support.states import assert_same
from support.stepping import WIDTH, advance, check, setup, values


@pytest.fixture
def brake(monkeypatch):
    """Holds each background copy until an optimizer's step, or a wait, has been kept waiting by it."""
    brake = types.SimpleNamespace(held=0, go=threading.Semaphore(0))
    real_wait = threading.Event.wait

    def beside_training(*arguments, real=copying._beside_training):
        brake.is_new = True
        real(*arguments)

    def memmove(*arguments):
        if brake.is_new:
            brake.is_new, brake.held = False, brake.held + 1
            assert brake.go.acquire(timeout=60)
        return ctypes.memmove(*arguments)

    def wait(event, timeout=None):
        if threading.current_thread() is threading.main_thread() and timeout and not event.is_set():
            brake.go.release()
        return real_wait(event, timeout)

    monkeypatch.setattr(copying, "ctypes", types.SimpleNamespace(memmove=memmove))
    monkeypatch.setattr(copying, "_beside_training", beside_training)
    monkeypatch.setattr(threading.Event, "wait", wait)
    yield brake
    brake.go.release(100)


KINDS = "accumulation", "foreach", "fused", "scaler", "sgd", "compiled"


@pytest.mark.parametrize(("kind", "transport"), [("plain", "stream"), *((kind, "shm") for kind in KINDS)])
def test_training_goes_on_beside_the_copy(connect, transport, brake, kind):
    options = {
        "foreach": {"foreach": True},
        "fused": {"fused": True},
        "scaler": {"fused": True},
        "sgd": {"make": torch.optim.SGD, "momentum": 0.9},
    }.get(kind, {})
    state, expected = setup(**options), {}
    how = {
        "step": torch.compile(state["optimizer"].step, backend="eager") if kind == "compiled" else None,
        "micro_batches": 3 if kind == "accumulation" else 1,
        "scaler": torch.amp.GradScaler("cpu") if kind == "scaler" else None,
    }
    # Before the Checkpointer exists, so that a compiled step has been traced without its hook.
    for _ in range(2):
        advance(state, **how)
    ckpt = connect(overlap=True, transport=transport)
    for step in (1, 2, 3):
        expected[step] = values(state)
        ckpt.save(step, state)
        advance(state, **how)
    ckpt.flush()
    assert brake.held == 3
    check(connect(), expected, **options)


def test_saves_back_to_back_and_a_restore_right_after(connect, transport):
    state, ckpt = setup(), connect(overlap=True, transport=transport)
    advance(state)
    first = values(state)
    ckpt.save(1, state)
    advance(state)
    second = values(state)
    for step in (2, 2, 3):
        ckpt.save(step, state)
    ckpt.restore(state, 1)
    check(connect(), {1: first, 2: second, 3: second})


def test_a_write_behind_the_optimizers_back_fails_the_checkpoint(connect, brake):
    state, ckpt = setup(), connect(overlap=True)
    advance(state)
    save = ckpt.save(1, state)
    with torch.no_grad():
        state["model"][2].weight.clamp_(-0.01, 0.01)
    brake.go.release()
    with pytest.raises(ckptd.CkptdError, match=r'model/2\.weight changed while .* wait\("copied"\)'):
        save.wait()

    expected = values(state)
    ckpt.save(2, state).wait("copied")
    with torch.no_grad():
        state["model"][2].weight.zero_()
    ckpt.flush()
    assert [c.status for c in ckpt.checkpoints()] == ["failed", "durable"]
    check(connect(), {2: expected})


def test_an_optimizer_outside_the_state_waits_too(connect, brake):
    state, ckpt = setup(), connect(overlap=True)
    advance(state)
    expected = values(state)
    ckpt.save(1, state)
    torch.optim.SGD(state["model"][2].parameters(), lr=1, fused=True).step()
    ckpt.flush()
    assert brake.held == 1
    check(connect(), {1: expected})


def test_what_can_not_be_safe_is_copied_at_once(connect, brake, caplog):
    ckpt, table = connect(overlap=True), nn.Embedding(WIDTH, WIDTH, max_norm=1.0)
    before = table.weight.detach().clone()
    ckpt.save(1, {"table": table})
    ckpt.save(2, {"table": table, "optimizer": torch.optim.SGD(table.parameters())})
    table(torch.arange(WIDTH))
    ckpt.save(3, setup(capturable=True))
    ckpt.flush()
    assert brake.held == 0
    assert_same(ckpt.load(2)["table"]["weight"], before)
    for reason in ("has no optimizer", "max_norm", "it is capturable"):
        assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("begun", [False, True])
def test_a_save_that_is_interrupted_leaves_no_thread_copying(connect, transport, brake, monkeypatch, begun):
    state, ckpt, real_start, threads = setup(), connect(overlap=True, transport=transport), QueueThread.start, []
    advance(state)

    def start(thread, work):
        if threads:
            return real_start(thread, work)
        threads.append(thread)
        if begun:
            real_start(thread, work)
            eventually(lambda: brake.held)
        raise KeyboardInterrupt

    monkeypatch.setattr(QueueThread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        ckpt.save(1, state)
    assert threads and not gate.pending
    advance(state)
    expected = values(state)
    ckpt.save(2, state)
    advance(state)
    ckpt.flush()
    check(connect(), {2: expected})


def sharded(address, run):
    from torch.distributed.fsdp import fully_shard

    def whole(state):
        return [p.full_tensor() for p in state["model"].parameters()] + [
            entry["exp_avg"].full_tensor() for entry in state["optimizer"].state.values()
        ]

    def make():
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(fully_shard(nn.Linear(1024, 1025)), nn.Linear(1025, 1024)))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    state, expected, overlapped = make(), {}, 0
    with ckptd.Checkpointer(run, address=address, overlap=True) as ckpt:
        for step in (1, 2, 3):
            state["model"](torch.randn(2, 1024)).sum().backward()
            state["optimizer"].step()
            expected[step] = whole(state)
            overlapped += ckpt.save(step, state)._progress.copying is not None
        for step, wanted in expected.items():
            ckpt.restore(fresh := make(), step)
            assert_same(whole(fresh), wanted)
    return overlapped


@pytest.mark.slow
def test_fsdp2(shared_sidecar, launch, run):
    assert launch(sharded, shared_sidecar.address, run, ranks=2).results() == [3, 3]
