"""The accelerator path: against a stand-in for torch's streams, and on a real device where there is one."""

import gc

import pytest
import torch

import ckptd
from ckptd._capture import device
from support.device import Device, Graph
from support.stepping import advance, check, setup, values


@pytest.fixture
def stand_in(monkeypatch):
    gc.collect()
    made = Device(monkeypatch)
    yield made
    made.held.clear()


@pytest.mark.parametrize("overlap", [False, True])
def test_the_order_of_a_devices_events(connect, stand_in, transport, overlap):
    state, ckpt = setup(), connect(overlap=overlap, transport=transport)
    ckpt.prepare(state)
    advance(state)
    expected, loss = values(state), torch.tensor(0.5)
    stand_in.held.set()
    save = ckpt.save(1, state, metrics={"loss": loss})
    loss.zero_()
    advance(state)
    stand_in.held.clear()
    assert save.wait().metrics == {"loss": 0.5}
    assert stand_in.waits == (["device"] * 2 if overlap else ["MainThread"])
    saved = stand_in.queued
    check(connect(transport=transport), {1: expected})
    assert 0 < saved < stand_in.queued


@pytest.mark.parametrize("overlap", [False, True])
def test_no_thread_makes_a_context_on_another_device(connect, stand_in, overlap):
    state, ckpt = setup() | {"large": torch.ones(8, 1 << 20)}, connect(overlap=overlap)
    for step in (1, 2, 3):
        advance(state)
        ckpt.save(step, state, metrics={"loss": torch.tensor(0.5)})
    ckpt.restore(state)
    ckpt.close()
    assert stand_in.contexts == {1}


@pytest.mark.parametrize(
    ("overlap", "nth", "error"),
    [(False, 3, KeyboardInterrupt), (True, 3, KeyboardInterrupt), (True, 20, torch.OutOfMemoryError)],
    ids=["eager", "at-once", "background"],
)
def test_a_failed_save_leaves_no_copy_to_land_in_the_next(connect, stand_in, transport, overlap, nth, error):
    state, ckpt = setup(), connect(overlap=overlap, transport=transport)
    ckpt.prepare(state)
    advance(state)

    def fail():
        if stand_in.queued == nth:
            assert stand_in.in_flight
            raise error("injected")

    stand_in.on_copy = fail
    with pytest.raises((error, ckptd.CkptdError), match="injected"):
        ckpt.save(1, state).wait()
    assert (stand_in.queued, stand_in.in_flight) == (nth, 0)
    stand_in.on_copy = lambda: None
    ckpt.save(2, state).wait()
    check(connect(), {2: values(state)})


@pytest.mark.parametrize(
    ("case", "reason"),
    [("unseen", "no step of it has been seen"), ("earlier", "made before the first"), ("later", "is captured")],
)
def test_a_step_that_may_be_in_a_graph_is_not_overlapped(connect, stand_in, caplog, case, reason):
    state, ckpt = setup(torch.optim.SGD), connect(overlap=True)
    graphs = [Graph()] * (case == "earlier")
    ckpt.prepare(state)
    if case != "unseen":
        stand_in.capturing = case == "later"
        advance(state)
        stand_in.capturing = False
        # An odd last batch, say, which runs outside the graph.
        advance(state)
    expected = values(state)
    stand_in.held.set()
    ckpt.save(1, state)
    # A replay runs no hook, and moves no version counter.
    for parameter in state["model"].parameters():
        parameter.detach().numpy().fill(7)
    stand_in.held.clear()
    ckpt.flush()
    graphs.clear()
    assert reason in caplog.text
    check(connect(), {1: expected}, make=torch.optim.SGD)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
def test_an_accelerator_that_runs_far_behind_the_host(connect, transport, monkeypatch, overlap, pinned):
    if not pinned:
        monkeypatch.setattr(device, "pin", lambda *_: None)
    where = torch.accelerator.current_accelerator()
    state, ckpt, expected = setup(where=where), connect(overlap=overlap, transport=transport), {}
    ckpt.prepare(state)
    busy = torch.rand(4096, 4096, device=where)
    for step in (1, 2, 3):
        for _ in range(20):
            busy = (busy @ busy).clamp(0, 1e-3)
        advance(state)
        expected[step] = values(state)
        ckpt.save(step, state, metrics={"busy": busy[0, 0]})
    advance(state)
    ckpt.flush()
    check(connect(transport=transport), expected, where=where)
