"""Checks of the order of work on a GPU's streams. Each safeguard is also taken out, which must show."""

import time
from unittest import mock

import torch

import ckptd
from ckptd._capture import cuda, device

from .trial import Failed, Trial, expect, holds, keep_busy, snapshot, stepped


def _overlap_is_exact(trial: Trial) -> bool:
    """The host runs a whole save and the next step ahead of the GPU."""
    state = stepped(trial.model(max(trial.size // 8, 256 << 20)))
    with trial.checkpointer(max(trial.size // 2, 1 << 30), overlap=True) as ckpt:
        ckpt.prepare(state)
        # The first rounds load kernels and take memory, for which the host would wait.
        for step in (1, 2, 3):
            busy = keep_busy(1)
            state["optimizer"].step()
            expected = snapshot(state)
            save = ckpt.save(step, state)
            state["optimizer"].step()
            ran_ahead = not busy.query()
            save.wait("durable" if step == 1 else "buffered")
        expect(ran_ahead, "the host waited for the GPU, in the save or in the next step")
        ckpt.restore(state)
    return holds(state, expected)


def overlap_behind_long_kernel(trial: Trial) -> str:
    trial.need_gpu()
    expect(_overlap_is_exact(trial), "the checkpoint is not the state at the save")
    return "exact, and the host never waited"


def overlap_without_its_waits(trial: Trial) -> str:
    trial.need_gpu()
    with mock.patch.object(device.Lane, "hold_back", lambda *_: None):
        expect(not _overlap_is_exact(trial), "it was exact although the step did not wait, so it proves nothing")
    with mock.patch.object(device.Lane, "mark", lambda lane, patience: device.Mark(lane._stream, patience)):
        expect(not _overlap_is_exact(trial), "it was exact although the copy did not wait, so it proves nothing")
    return "wrong without the step's wait, and without the copy's, as it must be"


def _capture_after_save(trial: Trial, *, overlap: bool) -> None:
    """Not `torch.cuda.graph`, which first waits for the device, and so for most of the background work."""
    state, value = stepped(trial.model(trial.size // 32)), torch.zeros(8, device=trial.device)
    value.add_(0)
    with trial.checkpointer(trial.size // 4, overlap=overlap) as ckpt:
        ckpt.prepare(state)
        state["optimizer"].step()
        expected, loss = snapshot(state), torch.full((), 0.5, device=trial.device)
        ckpt.save(1, state, metrics={"loss": loss}).wait()
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(trial.device)
        keep_busy(0.5)
        save = ckpt.save(2, state, metrics={"loss": loss})
        with torch.cuda.stream(stream):
            graph.capture_begin()
            try:
                value.add_(1)
                saved = save.wait("buffered")
            finally:
                graph.capture_end()
        graph.replay()
        expect(value.sum().item() == 8 and saved.metrics == {"loss": 0.5}, "the graph or the metric is wrong")
        state["optimizer"].step()
        ckpt.restore(state)
    expect(holds(state, expected), "the checkpoint differs from the state")


def graph_after_save(trial: Trial) -> str:
    trial.need_gpu()
    for overlap in (True, False):
        _capture_after_save(trial, overlap=overlap)
    return "captured while the save was copied and sealed, with and without overlap"


def graph_without_its_guard(trial: Trial) -> str:
    trial.need_gpu()
    try:
        with mock.patch.object(cuda, "stand_aside", lambda _: None):
            _capture_after_save(trial, overlap=True)
    except (RuntimeError, ckptd.CkptdError) as error:
        expect("captur" in str(error), f"it broke for another reason: {error}")
        return "the capture breaks, as it must"
    raise Failed("the capture held although the threads did not stand aside, so it proves nothing")


def device_that_hangs(trial: Trial) -> str:
    trial.need_gpu()
    state = {"model": trial.model(trial.size // 64)}
    with trial.checkpointer(trial.size // 4, timeout=5) as ckpt:
        ckpt.prepare(state)
        busy, began = keep_busy(12), time.monotonic()
        try:
            ckpt.save(1, state)
        except ckptd.Timeout:
            seconds = time.monotonic() - began
        else:
            raise Failed("the save waited past its timeout")
        expect(not busy.query(), "the save gave up only once the GPU had gone on")
        busy.synchronize()
        expected = snapshot(state)
        ckpt.save(2, state).wait()
        ckpt.restore(state)
    expect(holds(state, expected), "the next checkpoint differs from the state")
    return f"gave up after {seconds:.1f} s with timeout=5, and the next save is exact"
