"""The accelerator path: against a stand-in for torch's streams. `make gpu-check` tries it on a real device."""

import gc
import os
import threading
from unittest import mock

import pytest
import torch

import ckptd
from ckptd._capture import cuda, device
from support.device import Device, Graph
from support.processes import eventually
from support.states import assert_same
from support.stepping import advance, check, setup, values


@pytest.fixture
def stand_in(monkeypatch, cleanup):
    gc.collect()
    made = Device(monkeypatch)
    yield made
    made.held.clear()
    made.hangs = False
    # While the stand-in is still there to unpin their slots.
    cleanup.close()
    gc.collect()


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
@pytest.mark.parametrize("current", [1, 0], ids=["after set_device", "without set_device"])
def test_a_save_makes_no_context_on_another_device(connect, stand_in, overlap, current):
    state, ckpt, stand_in.local.device = setup(), connect(overlap=overlap), current
    for step in (1, 2, 3):
        advance(state)
        assert ckpt.save(step, state, metrics={"loss": torch.tensor(0.5)}).wait().metrics == {"loss": 0.5}
    ckpt.close()
    assert (stand_in.contexts, stand_in.current) == ({1}, current)


def test_a_restore_makes_no_context_on_another_device(connect, stand_in, transport, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    state, ckpt = {"large": torch.ones(12, 1 << 20)}, connect(transport=transport)
    ckpt.save(1, state).wait("buffered")
    ckpt.restore(state)
    assert stand_in.pinners - {threading.main_thread()}, "no thread but the main one has read"
    assert stand_in.contexts == {1}


@pytest.mark.parametrize("overlap", [False, True])
def test_a_lazy_sign_is_saved(connect, stand_in, overlap):
    numbers, state, ckpt = torch.randn(5, 3, dtype=torch.complex64), setup(), connect(overlap=overlap)
    lazy = {"conj": numbers.conj(), "neg": numbers.conj().imag, "both": torch._neg_view(numbers.conj()).T}
    assert [(t.is_conj(), t.is_neg()) for t in lazy.values()] == [(True, False), (False, True), (True, True)]
    advance(state)
    ckpt.save(1, state | lazy).wait()
    assert_same(ckpt.load(keys=list(lazy)), lazy)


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


@pytest.mark.parametrize("overlap", [False, True])
def test_no_background_call_breaks_the_capture_of_a_graph(connect, stand_in, transport, overlap):
    state, ckpt = setup(), connect(overlap=overlap, transport=transport)
    for step in (1, 2, 3):
        advance(state)
        assert ckpt.save(step, state, metrics={"loss": torch.tensor(0.5)}).wait().metrics == {"loss": 0.5}
    assert stand_in.bystanders == {"ckptd-sender", *["ckptd-copy"] * overlap}
    assert not stand_in.breakers


def test_the_runtime_is_looked_for_among_the_libraries_that_torch_links():
    # This build has no CUDA, but links OpenMP in the same way.
    assert cuda._runtime().omp_get_max_threads() > 0


def test_slots_are_pinned_once_and_unpinned_at_the_end(connect, stand_in, transport):
    state, ckpt = setup(), connect(transport=transport)
    advance(state)
    ckpt.prepare(state)
    pinned = dict(stand_in.runtime.pinned)
    assert len(pinned) == (2 if transport == "shm" else 1)
    for step in (1, 2, 3):
        ckpt.save(step, state).wait()
    assert stand_in.runtime.pinned == pinned
    ckpt.close()
    eventually(lambda: not stand_in.runtime.pinned)


@pytest.mark.parametrize(
    ("call", "code", "said"),
    [
        ("register", 1, "could not be pinned (CUDA error 1: invalid argument)"),
        ("unregister", 713, "could not be unpinned (CUDA error 713: not registered)"),
    ],
)
def test_an_error_of_pinning_is_named_and_does_no_harm(connect, stand_in, caplog, call, code, said):
    stand_in.runtime.results[call] = code
    state, ckpt = setup(), connect()
    for step in (1, 2):
        ckpt.save(step, state).wait()
    ckpt.close()
    eventually(lambda: said in caplog.text)
    assert caplog.text.count(said) == 1
    assert not stand_in.runtime.pending_error
    check(connect(), {2: values(state)})


@pytest.mark.parametrize("frozen", [False, True])
def test_a_pinned_slot_is_let_go_before_its_memory_is_used_again(serve, stand_in, frozen):
    sidecar = serve("--buffer-size", "64Mi", "--waits", f"unpin={'50ms' if frozen else '10m'}")
    thawed, runtime = threading.Event(), stand_in.runtime
    runtime.before_unpinning = thawed.wait if frozen else lambda: None
    idle = sidecar.client("idle")
    idle.prepare({"w": torch.zeros(5 << 20)})
    assert len(runtime.pinned) == 2
    # The first trainer makes no call, and so hears nothing of it.
    sidecar.client("other").save(1, {"w": torch.zeros(7 << 20)})
    assert bool(runtime.unpinned) != frozen
    assert ("kept a removed slot pinned" in sidecar.log) == frozen
    thawed.set()
    eventually(lambda: sum(runtime.pinned.values()) <= 64 << 20)
    idle.save(1, {"w": torch.ones(5 << 20)}).wait()
    assert idle.load()["w"].all()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_device_that_hangs_fails_the_save_and_spoils_no_later_one(connect, stand_in, transport, overlap):
    state, ckpt = setup(), connect(overlap=overlap, transport=transport)
    ckpt.prepare(state)
    advance(state)
    stand_in.hangs = True
    # Only the wait for the device is short.
    impatient = mock.patch.object(device.Lane, "mark", lambda lane, _, real=device.Lane.mark: real(lane, 0.05))
    with impatient, pytest.raises(ckptd.Timeout, match="collective"):
        ckpt.save(1, state).wait()
    late = [pair for stream in stand_in.streams for pair in stream.queue]
    for stream in stand_in.streams:
        stream.queue.clear()
    stand_in.hangs = False
    doomed = {target.data_ptr() for target, _ in late}
    assert doomed
    targets = set()
    stand_in.on_copy = lambda: targets.update(t.data_ptr() for stream in stand_in.streams for t, _ in stream.queue)
    for step in (2, 3, 4):
        ckpt.save(step, state).wait()
    assert targets and targets.isdisjoint(doomed)
    with torch.inference_mode():
        for target, _ in late:
            target.fill_(7)
    check(connect(), {4: values(state)})


def test_prepare_does_not_warn_of_what_the_first_step_will_settle(connect, stand_in, caplog):
    state, ckpt = setup(), connect(overlap=True)
    ckpt.prepare(state)
    advance(state)
    ckpt.save(1, state).wait()
    assert "overlap=True, but" not in caplog.text


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("tier", ["spill", "through"])
def test_a_state_that_memory_has_no_room_for_comes_from_the_device_in_chunks(serve, stand_in, tmp_path, tier, overlap):
    sidecar = serve("--buffer-size", "1Mi", *["--spill-dir", tmp_path / "spill"] * (tier == "spill"))
    state, ckpt = setup(), sidecar.client(overlap=overlap)
    lazy = {"conj": torch.randn(400, 301, dtype=torch.complex64).conj().T}
    advance(state)
    expected = values(state)
    save = ckpt.save(1, state | lazy)
    advance(state)
    save.wait()
    assert stand_in.queued and stand_in.contexts == {1}
    assert sidecar.get("/v1/status")["shards"][tier] == 1
    assert_same(ckpt.load(keys=["conj"]), lazy)
    for key in ("model", "ema"):
        assert_same(dict(ckpt.load()[key]), dict(expected[key]))
