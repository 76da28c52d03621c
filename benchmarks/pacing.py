"""Whether a store that is far slower than the saves holds training up under `persist_every=0`."""

import time
from pathlib import Path

import torch

import ckptd

from . import harness, serving
from .relay import relay

SLOWER = 10


def _saves(ckpt: ckptd.Checkpointer, state: dict, steps: range, interval: float, wait: bool) -> list[float]:
    stalls = []
    for step in steps:
        began = time.monotonic()
        with torch.no_grad():
            for parameter in state["model"].parameters():
                parameter.mul_(1.001)
        stalls.append(harness.timed(lambda step=step: ckpt.save(step, state)))
        if wait:
            ckpt.flush()
        time.sleep(max(0.0, began + interval - time.monotonic()))
    return stalls


def run(folder: Path, repeats: int, tiny: bool) -> None:
    state = {"model": harness.gpt2(tiny)}
    size, interval = sum(parameter.nbytes for parameter in state["model"].parameters()), 0.05 if tiny else 1.5
    with harness.minio(folder) as minio, relay(minio.port, all_uploads=size / (SLOWER * interval)) as slow_port:
        slow = minio.through(slow_port)
        three_slots = ["--buffer-size", str(int(3.2 * size))]
        with (
            serving.sidecar(minio.store, minio.env) as quick_sidecar,
            serving.sidecar(minio.store, slow, flags=three_slots) as slow_sidecar,
            ckptd.Checkpointer("usual", address=quick_sidecar.address, keep_last=1) as usual,
            ckptd.Checkpointer("paced", address=slow_sidecar.address, persist_every=0) as paced,
        ):
            usual.prepare(state)
            paced.prepare(state)
            before = _saves(usual, state, range(2 + repeats), interval, wait=True)[2:]
            during = _saves(paced, state, range(4 * SLOWER), interval, wait=False)[3:]
            durable = [checkpoint.step for checkpoint in paced.checkpoints() if checkpoint.status == "durable"]
            paced.flush()
            after = _saves(usual, state, range(100, 100 + repeats), interval, wait=True)
    title = f"A save of {size / 1e6:.0f} MB every {interval} s, with three slots and a store {SLOWER} times slower"
    harness.timings(title, {"idle store": before + after, "slow store": during}, "idle store")
    harness.say(f"Durable by the end of the {4 * SLOWER} saves: steps {durable}.")
