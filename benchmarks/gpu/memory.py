"""Checks of pinned memory, and of the GPU's own."""

import logging
import logging.handlers
from unittest import mock

import torch

import ckptd
from ckptd._capture import cuda
from ckptd._checkpointer import session_of

from .trial import Trial, expect, holds, snapshot, stepped, tensors_of

_BAD_FLAGS = 1 << 30


def _slots(ckpt: ckptd.Checkpointer) -> list[torch.Tensor]:
    return [
        torch.from_numpy(area.bytes)
        for area in list(session_of(ckpt).writer().attempts.current.transport._areas.values())
    ]


def _huge_page_bytes() -> int:
    with open("/proc/self/smaps_rollup") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("ShmemPmdMapped"))


def slots_are_pinned(trial: Trial) -> str:
    trial.need_gpu()
    state = {"model": trial.model(trial.size // 16)}
    with trial.checkpointer(trial.size // 4) as ckpt:
        ckpt.prepare(state)
        slots = _slots(ckpt)
        expect(slots and all(slot.is_pinned() for slot in slots), "CUDA does not know the slots as pinned")
        huge, node = _huge_page_bytes() / sum(map(len, slots)), cuda.nearest_numa_node(trial.device)
    return f"{len(slots)} slots, {huge:.0%} in huge pages, asked for on NUMA node {node}"


def pinning_refused(trial: Trial) -> str:
    """CUDA itself refuses, as it is given flags that do not exist."""
    trial.need_gpu()
    logging.getLogger("ckptd").addHandler(heard := logging.handlers.BufferingHandler(1000))
    state = stepped(trial.model(trial.size // 16))
    with mock.patch.object(cuda, "_PORTABLE", _BAD_FLAGS), trial.checkpointer(trial.size // 4, overlap=True) as ckpt:
        ckpt.prepare(state)
        state["optimizer"].step()
        expect(not any(slot.is_pinned() for slot in _slots(ckpt)), "the slots were pinned all the same")
        expected = snapshot(state)
        ckpt.save(1, state)
        state["optimizer"].step()
        ckpt.restore(state)
    expect(holds(state, expected), "the checkpoint differs from the state")
    said = [record.getMessage() for record in heard.buffer if "could not be pinned" in record.getMessage()]
    expect(len(said) == 1, f"there were {len(said)} warnings, not one")
    return "exact, and one warning: " + said[0].partition("(")[2].partition(")")[0]


def state_that_grows(trial: Trial) -> str:
    """Each save needs a larger slot, and the buffer has room for few."""
    part, most, state = trial.size // 64, 0, {}
    with trial.checkpointer(14 * part, persist_every=None) as ckpt:
        for step in range(1, 7):
            state[str(step)] = torch.rand(part // 4, device=trial.device)
            expected = snapshot(state)
            ckpt.save(step, state).wait()
            most = max(most, sum(map(len, _slots(ckpt))))
            for tensor in state.values():
                tensor.zero_()
            ckpt.read(state)
            expect(holds(state, expected), f"step {step} differs from the state")
    expect(most <= 14 * part + (16 << 20), f"{most / 1e6:.0f} MB of slots were mapped, which is more than the buffer")
    return f"6 sizes exact, with at most {most / 1e6:.0f} MB of slots"


class _Average:
    """An object that ckptd knows only by its state dict."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._shadow = [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self) -> dict:
        return {"shadow": self._shadow}

    def load_state_dict(self, state: dict) -> None:
        for own, saved in zip(self._shadow, state["shadow"], strict=True):
            own.copy_(saved)


def peak_across_restore(trial: Trial) -> str:
    trial.need_gpu()
    model = trial.model(max(trial.size // 16, 64 << 20))
    state = stepped(model, torch.optim.AdamW) | {"average": _Average(model)}
    expected = snapshot(state)
    size = sum(tensor.nbytes for tensor in expected)
    with trial.checkpointer(3 * size) as ckpt:
        ckpt.save(1, state).wait("buffered")
        for tensor in tensors_of(state):
            tensor.detach().zero_()
        torch.cuda.reset_peak_memory_stats(trial.device)
        before = torch.cuda.memory_allocated(trial.device)
        ckpt.restore(state)
        extra = torch.cuda.max_memory_allocated(trial.device) - before
    expect(holds(state, expected), "the restored state differs")
    expect(extra <= size / 20, f"it took {extra / 1e6:.0f} MB more, for a state of {size / 1e6:.0f} MB")
    return f"{extra / 1e6:.1f} MB more, for a model, AdamW and an average of {size / 1e6:.0f} MB"
