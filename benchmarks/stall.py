"""How long a save that copies at once stalls its caller."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from . import harness, peers, serving

WARM_UP = 2


def _take_turns(savers: Mapping[str, peers.Saver], state: dict, steps: range) -> tuple[dict, dict]:
    """Each one's stalls, and this process's CPU time up to the end of each save. Turns spread the machine's drift."""
    stalls, cpu = defaultdict(list), defaultdict(list)
    for step in steps:
        for name, save in savers.items():
            harness.change(state)
            harness.settle()
            began, spent = time.perf_counter(), time.process_time()
            pending = save(step)
            stalls[name].append(time.perf_counter() - began)
            pending.wait()
            cpu[name].append(time.process_time() - spent)
    return stalls, cpu


def _steady(seconds: Mapping[str, list[float]]) -> dict[str, list[float]]:
    return {name: some[WARM_UP:] for name, some in seconds.items()}


def _compare(folder: Path, state: dict, repeats: int, *, in_full: bool) -> None:
    with serving.sidecar(folder / "store") as sidecar, contextlib.ExitStack() as stack:
        savers = {"warm copy": peers.warm_copy(state), **peers.asynchronous(stack, folder, state)}
        if not in_full:
            # It keeps a file open for each tensor, and runs out.
            del savers[peers.DCP_PROCESS]
        savers["dcp.async_save, thread"] = peers.dcp_async(folder, state, in_process=False)
        savers["torch.save"] = peers.torch_save(folder, state)
        for transport in ("shm", "stream"):
            savers[f"ckptd, {transport}"] = peers.ours(stack, sidecar.address, state, transport=transport)
        stalls, cpu = _take_turns(savers, state, range(WARM_UP + repeats))
    steady = _steady(stalls)
    if in_full:
        steady |= {f"{name}, first save after prepare": stalls[name][:1] for name in stalls if "ckptd" in name}
    harness.timings(f"Stall of a save that copies at once: {harness.describe(state)}", steady, "warm copy")
    if in_full:
        own = {name: cpu[name] for name in cpu if name == "warm copy" or "ckptd" in name}
        harness.timings("The trainer's CPU time per save, all threads, until it is durable", _steady(own), "warm copy")


def run(folder: Path, repeats: int, tiny: bool) -> None:
    with peers.one_rank(folder):
        _compare(folder, harness.training_state(tiny), repeats, in_full=True)


def run_small(folder: Path, repeats: int, tiny: bool) -> None:
    state = {"tensors": {f"t{number}": torch.rand(256) for number in range(200 if tiny else 20_000)}}
    with peers.one_rank(folder):
        _compare(folder, state, min(repeats, 3), in_full=False)
