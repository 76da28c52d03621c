"""Time per byte, and the sidecar's memory beyond its buffer, as the checkpoint grows."""

import itertools
import shutil
import statistics
from pathlib import Path

import torch

import ckptd
from ckptd_service import host

from . import confined, harness, serving


def _peaks(store: str, env: dict[str, str] | None, state: dict) -> list[int]:
    """While saving, and then in a new sidecar while restoring. The stream costs the sidecar the most."""
    peaks = []
    for use in (lambda ckpt: ckpt.save(1, state).wait(), lambda ckpt: ckpt.restore(state)):
        with serving.sidecar(store, env) as sidecar:
            with ckptd.Checkpointer("run", address=sidecar.address, transport="stream") as ckpt:
                use(ckpt)
            own, *workers = (harness.peak_memory(process.pid) for process in harness.family(sidecar.pid))
            peaks += [own, max(workers, default=0)]
    return peaks


def _confined(folder: Path, size: int, tiny: bool) -> None:
    """With a full buffer, and the settings that take the most memory."""
    state, buffer = harness.tensors(size), int(2.05 * size) + 10**6
    with confined.cgroup(buffer + host.OWN_MEMORY) as group, harness.minio(folder, tls=True) as minio:
        if group is None:
            return
        how, most = {"launcher": group.launcher, "flags": ["--buffer-size", str(buffer)]}, 0
        ways = [("stream", True)] if tiny else itertools.product(("shm", "stream"), (False, True))
        for restores, (transport, compress) in itertools.product((False, True), ways):
            options = {"transport": transport, "compress": compress, "keep_last": 1}
            with (
                serving.sidecar(minio.store, minio.env, **how) as sidecar,
                ckptd.Checkpointer(f"{transport}-{compress}", address=sidecar.address, **options) as ckpt,
            ):
                if restores and ckpt.restore(state).source != "store":
                    raise RuntimeError("the restore did not read from the store")
                for step in range(3 * restores, 3 * restores + 2):
                    harness.change(state)
                    ckpt.save(step, state)
                ckpt.flush()
                most = max(most, len(harness.family(sidecar.pid)) - 1)
        peak, kills = group.peak, group.kills
    harness.say(
        f"Under a cgroup limit of its buffer of {buffer / 1e6:,.0f} MB plus {host.OWN_MEMORY / 1e6:.0f} MB, a sidecar "
        f"saved and restored {size / 1e6:,.0f} MB over TLS, by both transports, with and without compression. "
        f"Its peak was {(peak - buffer) / 1e6:.0f} MB beyond the buffer, with {most} worker. Processes killed: {kills}."
    )


def _times(folder: Path, state: dict, repeats: int) -> list[float]:
    """The stall, the time to buffered, and a restore from memory."""
    rounds = []
    with (
        serving.sidecar(folder) as sidecar,
        ckptd.Checkpointer("times", address=sidecar.address, persist_every=86400) as ckpt,
    ):
        ckpt.prepare(state)
        ckpt.save(0, state).wait()
        harness.settle()
        for step in range(1, 1 + repeats):
            saves = []
            stall = harness.timed(lambda step=step, saves=saves: saves.append(ckpt.save(step, state)))
            rest = harness.timed(lambda saves=saves: saves[0].wait("buffered"))
            with ckptd.Checkpointer("times", address=sidecar.address) as other:
                rounds.append([stall, stall + rest, harness.timed(lambda other=other: other.restore(state))])
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def run(folder: Path, repeats: int, tiny: bool) -> None:
    rows = []
    for gigabytes in (0.01,) if tiny else (0.4, 4.0):
        state = {str(number): torch.rand(int(gigabytes * 1e9 / 400)) for number in range(100)}
        times = _times(folder / "store", state, repeats)
        with harness.minio(folder / "store") as minio:
            peaks = _peaks(minio.store, minio.env, state)
        shutil.rmtree(folder / "store")
        rows.append(
            [f"{gigabytes} GB", *(f"{t / gigabytes * 1e3:.0f}" for t in times), *(f"{p / 1e6:.0f}" for p in peaks)]
        )
    times = ["stall, ms/GB", "to buffered, ms/GB", "restore from memory, ms/GB"]
    harness.table("By size", ["", *times, "saving, MB", "its worker's", "restoring, MB", "its worker's"], rows)
    _confined(folder, 4 * 10**6 if tiny else 10**9, tiny)
