"""Time per byte, and the sidecar's memory beyond its buffer, as the checkpoint grows."""

import shutil
import statistics
from pathlib import Path

import torch

import ckptd

from . import harness, serving


def _peaks(store: str, env: dict[str, str] | None, state: dict) -> list[int]:
    """While saving, and then in a new sidecar while restoring. The stream costs the sidecar the most."""
    peaks = []
    for use in (lambda ckpt: ckpt.save(1, state).wait(), lambda ckpt: ckpt.restore(state)):
        with serving.sidecar(store, env) as sidecar:
            with ckptd.Checkpointer("run", address=sidecar.address, transport="stream") as ckpt:
                use(ckpt)
            peaks.append(harness.peak_memory(sidecar.pid))
    return peaks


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
    harness.table("By size", ["", *times, "sidecar's MB, saving to MinIO", "and restoring"], rows)
