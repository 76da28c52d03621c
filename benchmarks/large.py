"""A state far larger than the buffer, under a real limit on the sidecar's memory: written through, and spilled."""

import contextlib
import importlib.util
import logging
import os
import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from unittest import mock

import torch
import xxhash

import ckptd
from ckptd_service import host

from . import confined, harness, s3, serving
from .relay import relay

LARGE = "ckptd with a large buffer, until durable"
FLOOR = "writing the same bytes there"


def _sizes(tiny: bool) -> tuple[float, int]:
    """The state's and the buffer's."""
    return (4e6, 2 * 10**6) if tiny else (8e9, 512 * 10**6)


def _state(size: float) -> dict[str, torch.Tensor]:
    """One of its tensors is larger than the buffer."""
    return harness.tensors(size * 7 / 8) | {"embedding": torch.rand(int(size / 8 / 4))}


def _digest(state: Mapping[str, torch.Tensor]) -> list[bytes]:
    return [xxhash.xxh3_128_digest(tensor.numpy()) for tensor in state.values()]


def _growth(work: Callable[[], object]) -> int:
    """How far this process's resident memory rises meanwhile, shared memory included."""
    Path("/proc/self/clear_refs").write_text("5")
    before = harness.peak_memory("self")
    work()
    return harness.peak_memory("self") - before


def _check_restore(address: str, run: str, state: dict, transport: str) -> None:
    expected = _digest(state)
    for tensor in state.values():
        tensor.zero_()
    with ckptd.Checkpointer(run, address=address, transport=transport) as reader:
        reader.read(state)
    if _digest(state) != expected:
        raise RuntimeError("the restore has changed the state")


@contextlib.contextmanager
def _small(
    buffer: int, store: object, env: dict[str, str] | None, *flags: str
) -> Iterator[tuple[str, confined.Cgroup]]:
    with confined.cgroup(buffer + host.OWN_MEMORY) as group:
        if group is None:
            # The part ends, and the others go on.
            raise SystemExit
        flags = "--buffer-size", str(buffer), *flags
        with serving.sidecar(store, env, flags=flags, launcher=group.launcher) as sidecar:
            yield sidecar.address, group
            if group.kills:
                raise RuntimeError("the kernel has killed a process of the sidecar's")


def _memory(folder: Path, state: dict, buffer: int) -> None:
    rows = []
    for transport in ("shm", "stream"):
        with harness.minio(folder) as minio, _small(buffer, minio.store, minio.env) as (address, group):
            with ckptd.Checkpointer("run", address=address, transport=transport) as ckpt:
                grown = _growth(lambda ckpt=ckpt: ckpt.save(1, state).wait())
            saving = group.peak
            _check_restore(address, "run", state, transport)
            rows.append([transport, *(f"{n / 1e6:.0f}" for n in (grown, saving - buffer, group.peak - buffer))])
        shutil.rmtree(folder / "minio")
    title = f"{harness.describe(state)}, through {buffer / 1e6:.0f} MB to MinIO, and restored bit for bit. In MB"
    harness.table(title, ["", "the trainer grew by", "the sidecar's peak beyond its buffer", "with the restore"], rows)


def _rounds(state: dict, works: Mapping[str, s3.Work], repeats: int, folder: Path) -> dict[str, list[float]]:
    """The first round only warms up."""
    seconds = defaultdict(list)
    for step in range(1 + min(repeats, 3)):
        for name, work in works.items():
            harness.change(state)
            harness.empty_trash(folder)
            harness.settle()
            seconds[name].append(work(step))
    return {name: some[1:] for name, some in seconds.items()}


def _stalls(folder: Path, state: dict, buffer: int, env: dict[str, str], where: str, peer: dict, repeats: int) -> None:
    size = sum(tensor.nbytes for tensor in state.values())
    # The large buffer is there throughout, so that both have the same memory for the kernel's cache.
    with (
        _small(buffer, "s3://bucket", env) as (address, _),
        serving.sidecar("s3://bucket", env, flags=["--buffer-size", str(int(size * 1.02) + 10**6)]) as roomy,
        ckptd.Checkpointer("large", address=roomy.address, keep_last=1) as large,
        ckptd.Checkpointer("through", address=address, keep_last=1) as through,
    ):

        def stall(step: int) -> float:
            seconds = harness.timed(lambda: through.save(step, state))
            through.flush()
            return seconds

        large.prepare(state)
        works = {LARGE: lambda step: harness.timed(lambda: large.save(step, state).wait())}
        seconds = _rounds(state, works | {"ckptd writing through, the stall": stall}, repeats, folder)
    # It comes last, as it needs the large buffer's memory for its parts.
    if importlib.util.find_spec("s3torchconnector"):
        with mock.patch.dict(os.environ, env, clear=True), warnings.catch_warnings(action="ignore"):
            save, _ = s3.connector(state, env["AWS_ENDPOINT_URL"], "", **peer)["s3torchconnector, DCP"]
            seconds |= _rounds(state, {"`dcp.save` through s3torchconnector": save}, repeats, folder)
    harness.timings(f"{where}: {harness.describe(state)}", seconds, LARGE)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    logging.getLogger("ckptd").setLevel(logging.ERROR)
    size, buffer = _sizes(tiny)
    state = _state(size)
    _memory(folder, state, buffer)
    with harness.minio(folder) as minio:
        _stalls(folder, state, buffer, minio.env, "On loopback", s3.ON_LOOPBACK, repeats)
    shutil.rmtree(folder / "minio")
    with harness.minio(folder) as minio, relay(minio.port, each=s3.CONNECTION_RATE, delay=s3.DELAY) as port:
        _stalls(folder, state, buffer, minio.through(port), "Over slow connections", s3.SMALL_PARTS, repeats)


def _write(path: Path, state: dict) -> None:
    """Over what the file has, if it exists."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        for tensor in state.values():
            file.write(tensor.numpy())


def _time_spilling(
    ckpt: ckptd.Checkpointer, step: int, state: dict, name: str, seconds: dict[str, list[float]]
) -> None:
    began, save = time.perf_counter(), ckpt.save(step, state)
    seconds[f"{name}, the stall"].append(time.perf_counter() - began)
    save.wait("buffered")
    seconds[f"{name}, until buffered"].append(time.perf_counter() - began)
    if step == 0:
        save.wait()


def run_spill(folder: Path, repeats: int, tiny: bool) -> None:
    size, buffer = _sizes(tiny)
    # The slots and the floor's file then all stay in the kernel's cache, and none is at a disadvantage.
    size = min(size, 3e9)
    state, first, later, spill = _state(size), defaultdict(list), defaultdict(list), folder / "spill"
    flags = "--spill-dir", str(spill), "--spill-size", str(int(2.1 * size))
    for number, transport in enumerate(["shm", "stream"] if tiny else ["shm"] * 2 * min(repeats, 3) + ["stream"]):
        # Only the first save and the last are flushed, so that no flush shares the disk with what is timed.
        options = {"transport": transport, "keep_last": 1, "persist_every": 86400}
        with (
            _small(buffer, folder / "store", None, *flags) as (address, _),
            ckptd.Checkpointer("run", address=address, **options) as ckpt,
        ):
            ckpt.restore({})
            for step in range(2 if tiny else 4):
                # The first two saves each get a new slot.
                seconds = first if step == 0 else later if step > 1 or tiny else defaultdict(list)
                harness.change(state)
                # Who goes first gets the pages that were freed last, which a virtual machine has sooner.
                for is_floor in (True, False) if number % 2 else (False, True):
                    harness.settle()
                    if is_floor:
                        seconds[FLOOR].append(harness.timed(lambda: _write(spill / "floor", state)))
                    else:
                        _time_spilling(ckpt, step, state, f"ckptd by {transport}", seconds)
            if number == 0 or transport == "stream":
                _check_restore(address, "run", state, transport)
        for used in (spill, folder / "store"):
            shutil.rmtree(used)
    harness.timings(f"Spilled to a new file: {harness.describe(state)}", first, FLOOR)
    harness.timings("Spilled over an earlier one", later, FLOOR)
