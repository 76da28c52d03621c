"""Tiny saves: to a store that is far away, and after a backlog."""

import statistics
import time
from pathlib import Path

import httpx
import torch

import ckptd
from ckptd_service.buffer.budget import IDLE_SLOTS_KEPT

from . import harness, serving
from .relay import relay

DELAY = 0.05
PER_SECOND = 4
BACKLOG = 120


def _state() -> dict:
    return {"weights": torch.rand(256)}


def _round_trips(near: str, far: str, count: int) -> None:
    frozen = torch.rand(1 << 20)
    cases = {
        "a tiny save": lambda ckpt, step: ckpt.save(step, _state()),
        "with a tag": lambda ckpt, step: ckpt.save(step, _state(), tags=["last"]),
        "with 4 MB that never change": lambda ckpt, step: ckpt.save(step, _state() | {"frozen": frozen}),
    }
    rows = []
    for number, (name, save) in enumerate(cases.items()):
        medians = []
        for place, address in enumerate((near, far)):
            with ckptd.Checkpointer(f"trips-{number}-{place}", address=address) as ckpt:
                seconds = []
                for step in range(2 + count):
                    seconds.append(harness.timed(lambda save=save, step=step: save(ckpt, step).wait()))
                    harness.settle()
            medians.append(statistics.median(seconds[2:]))
        rows.append([name, *map(harness.milliseconds, medians), f"{(medians[1] - medians[0]) / DELAY:.1f}"])
    headings = ["", "store nearby, ms", f"{DELAY * 1e3:.0f} ms away, ms", "round trips in a row"]
    harness.table("From `save()` to durable", headings, rows)


def _keeping_up(address: str, seconds: int) -> None:
    saves, behind = [], []
    with ckptd.Checkpointer("steady", address=address, keep_last=3) as ckpt:
        began = time.monotonic()
        for step in range(seconds * PER_SECOND):
            time.sleep(max(0.0, began + step / PER_SECOND - time.monotonic()))
            behind.append(sum(save.checkpoint.status != "durable" for save in saves))
            saves.append(ckpt.save(step, _state()))
    quarter = len(behind) // 4
    most = ", ".join(str(max(behind[at * quarter :][:quarter])) for at in range(4))
    harness.say(
        f"At {PER_SECOND} saves a second for {seconds} s with `keep_last=3`, the most earlier saves that a save found "
        f"not yet durable were, by quarter: {most}."
    )


def _after_backlog(sidecar: serving.Sidecar, count: int) -> None:
    steps, rows = iter(range(10**9)), []

    def slots() -> int:
        return httpx.get(sidecar.url + "/v1/status").json()["buffer"]["slots"]

    def measure(when: str) -> None:
        before, cpu = slots(), sidecar.cpu_seconds()
        for _ in range(count):
            ckpt.save(next(steps), _state()).wait()
        rows.append([when, before, harness.milliseconds((sidecar.cpu_seconds() - cpu) / count)])

    with ckptd.Checkpointer("backlog", address=sidecar.address) as ckpt:
        for _ in range(10):
            ckpt.save(next(steps), _state()).wait()
        measure("before")
        for _ in range(BACKLOG):
            ckpt.save(next(steps), _state())
        ckpt.flush()
        measure("just after")
        while harness.Results.matter and slots() > IDLE_SLOTS_KEPT:
            time.sleep(1)
        measure("once the slots are given back")
    harness.table(f"A tiny save around a backlog of {BACKLOG}", ["", "slots", "sidecar's CPU, ms"], rows)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    with (
        harness.minio(folder) as minio,
        relay(minio.port) as near_port,
        relay(minio.port, delay=DELAY) as far_port,
        serving.sidecar(minio.store, minio.through(near_port)) as near,
        serving.sidecar(minio.store, minio.through(far_port)) as far,
    ):
        _round_trips(near.address, far.address, 1 if tiny else 4 * repeats)
        _keeping_up(far.address, 1 if tiny else 120)
        with serving.sidecar(minio.store, minio.env) as new:
            _after_backlog(new, 1 if tiny else 6 * repeats)
