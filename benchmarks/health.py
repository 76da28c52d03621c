"""What the health checks add to the stall and to the seal. Saves with and without them take turns in one job."""

import contextlib
import ctypes
import logging
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import ckptd
from ckptd._capture import samples
from ckptd._saving.checks import Checks

from . import harness, serving

WARM_UP = 4


@contextlib.contextmanager
def _checking(is_on: bool) -> Iterator[None]:
    """Users can't turn the checks off, so this takes them out of the client."""
    with contextlib.ExitStack() as stack:
        if not is_on:
            stack.enter_context(mock.patch.object(Checks, "ask", lambda *_: None))
            stack.enter_context(mock.patch.object(samples, "rota_of", lambda *_: None))
        yield


def _turns(pairs: int) -> list[bool]:
    """Off, on, on, off: two slots are used in turn, and each must serve both sides."""
    return [True] * WARM_UP + [turn % 4 in (1, 2) for turn in range(2 * pairs)]


def _stalls(address: str, state: dict, pairs: int, overlap: bool) -> dict[bool, list[float]]:
    found, name = defaultdict(list), f"{dist.is_initialized()}-{overlap}"
    with ckptd.Checkpointer(name, address=address, overlap=overlap, persist_every=1e6, keep_last=1) as ckpt:
        ckpt.prepare(state)
        for step, is_on in enumerate(_turns(pairs)):
            with _checking(is_on):
                harness.change(state)
                if dist.is_initialized():
                    dist.barrier()
                began = time.perf_counter()
                save = ckpt.save(step, state)
                stall = time.perf_counter() - began
                if save.wait("buffered" if step else "durable").health != ("ok" if is_on else "unchecked"):
                    raise RuntimeError("the checks were not switched")
            found[is_on] += [stall] * (step >= WARM_UP)
    return found


def _rank(rank: int, folder: Path, address: str, pairs: int, tiny: bool, results: multiprocessing.Queue) -> None:
    logging.getLogger("ckptd").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    torch.manual_seed(0)
    state = harness.training_state(tiny)
    state["model"] = torch.nn.parallel.DistributedDataParallel(state["model"])
    found = [_stalls(address, state, pairs, overlap) for overlap in (False, True)]
    if rank == 0:
        results.put(found)
    dist.destroy_process_group()


def _stall_row(name: str, stalls: dict[bool, list[float]]) -> list[str]:
    ratios = [on / off for on, off in zip(stalls[True], stalls[False], strict=True)]
    # Of the median of the ratios, by the usual rule of thumb from their quartiles.
    low, middle, high = statistics.quantiles(ratios, n=4)
    margin = 1.57 * (high - low) / len(ratios) ** 0.5
    medians = (f"{statistics.median(stalls[is_on]) * 1e3:.2f}" for is_on in (False, True))
    return [name, *medians, f"{middle:.3f} ± {margin:.3f}"]


def _stall(folder: Path, pairs: int, tiny: bool) -> None:
    results, rows = multiprocessing.Queue(), []
    with serving.in_memory() as store, serving.sidecar(store) as sidecar:
        harness.on_ranks(2, _rank, folder, sidecar.address, pairs, tiny, results)
    with serving.in_memory() as store, serving.sidecar(store) as sidecar:
        state = harness.training_state(tiny)
        for overlap in (False, True):
            rows.append(_stall_row("one rank" + ", overlap" * overlap, _stalls(sidecar.address, state, pairs, overlap)))
        title = f"Stall with and without the checks, in {pairs} pairs of saves: {harness.describe(state)}"
    rows += map(_stall_row, ("two DDP ranks", "two DDP ranks, overlap"), results.get())
    harness.table(title, ["", "without, ms", "with, ms", "ratio, with its 95% margin"], rows)


def _seal_row(name: str, tensors: dict, transport: str, pairs: int) -> list[str]:
    spent, size = defaultdict(list), sum(tensor.nbytes for tensor in tensors.values())
    with (
        serving.in_memory() as store,
        serving.sidecar(store) as sidecar,
        ckptd.Checkpointer("run", address=sidecar.address, persist_every=1e6, transport=transport) as ckpt,
    ):
        clock = ctypes.c_int()
        assert ctypes.CDLL(None).clock_getcpuclockid(sidecar.pid, ctypes.byref(clock)) == 0

        def seconds() -> float:
            # In nanoseconds, where the usual count goes in steps of 10 ms.
            return time.clock_gettime(clock.value)

        for step, is_on in enumerate(_turns(pairs)):
            with _checking(is_on):
                began = seconds()
                ckpt.save(step, tensors).wait("buffered" if step else "durable")
            spent[is_on] += [(seconds() - began) / size * 1e9] * (step >= WARM_UP)
    added = statistics.median(on - off for on, off in zip(spent[True], spent[False], strict=True))
    off, on = (statistics.median(spent[is_on]) for is_on in (False, True))
    return [name, f"{off:.3f}", f"{on:.3f}", f"{added:.3f}", f"{on / off:.2f}"]


def _seal(pairs: int, tiny: bool) -> None:
    # Trained weights, as how large the numbers are decides the cost.
    model = harness.pretrained_gpt2(tiny)
    tokens = torch.randint(model.config.vocab_size, (1, 64))
    model(tokens, labels=tokens).loss.backward()
    (optimizer := torch.optim.AdamW(model.parameters(), lr=1e-5)).step()
    state = dict(enumerate(harness.tensors_of({"model": model, "optimizer": optimizer})))
    cases = {
        "fp32": lambda: (state, "shm"),
        "bf16": lambda: ({key: tensor.bfloat16() for key, tensor in state.items()}, "shm"),
        "fp32, over the stream": lambda: (state, "stream"),
        "fp32, with numbers beyond ±2 everywhere": lambda: (
            {key: tensor * 1e6 for key, tensor in state.items()},
            "shm",
        ),
        "fp8": lambda: ({key: (tensor * 100).to(torch.float8_e4m3fn) for key, tensor in state.items()}, "shm"),
    }
    rows = [_seal_row(name, *make(), pairs=pairs) for name, make in list(cases.items())[: 1 if tiny else None]]
    harness.table(
        "The sidecar's CPU time until a save is buffered, s/GB", ["", "without", "with", "added", "ratio"], rows
    )


def run(folder: Path, repeats: int, tiny: bool) -> None:
    _stall(folder, 2 if tiny else 20 * repeats, tiny)
    _seal(2 if tiny else 4 * repeats, tiny)
