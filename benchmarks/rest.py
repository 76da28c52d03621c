"""How quickly REST answers: during a flush to MinIO, and in a run of 10,000 checkpoints."""

import contextlib
import http.client
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import ckptd
from ckptd_common.names import CheckpointId
from ckptd_service.core import records

from . import harness, serving

_PAUSE = 0.005
_SAMPLES = 400


def _latencies(url: str, path: str, more: Callable[[int], bool]) -> list[float]:
    seconds: list[float] = []
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        while more(len(seconds)):
            began = time.perf_counter()
            connection.request("GET", path)
            reply = connection.getresponse()
            if not reply.read() or reply.status != 200:
                raise RuntimeError(f"{path} answered {reply.status}")
            seconds.append(time.perf_counter() - began)
            time.sleep(_PAUSE)
    return seconds


def _p99(seconds: list[float]) -> float:
    return sorted(seconds)[int(0.99 * len(seconds))]


def _figures(seconds: list[float]) -> list[str]:
    return [harness.milliseconds(figure(seconds)) for figure in (statistics.median, _p99)]


def _train(pipe: Connection, address: str, tiny: bool) -> None:
    state = harness.training_state(tiny)
    with ckptd.Checkpointer("run", address=address, keep_last=1) as ckpt:
        while step := pipe.recv():
            harness.change(state)
            save = ckpt.save(step, state)
            pipe.send(save.wait("buffered"))
            pipe.send(save.wait("durable"))


def _during_a_flush(folder: Path, repeats: int, tiny: bool) -> None:
    seconds = defaultdict(list)
    with harness.minio(folder) as minio, serving.sidecar(minio.store, minio.env) as sidecar:
        # The trainer has a process of its own, so that it does not delay the requests.
        context = multiprocessing.get_context("fork")
        pipe, theirs = context.Pipe()
        trainer = context.Process(target=_train, args=(theirs, sidecar.address, tiny), daemon=True)
        trainer.start()
        theirs.close()
        for step in range(1, repeats + 2):
            pipe.send(step)
            pipe.recv()
            flushing = _latencies(sidecar.url, "/v1/status", lambda count: not (count and pipe.poll()))
            saved = pipe.recv()
            harness.settle()
            idle = _latencies(sidecar.url, "/v1/status", lambda count: count < (10 if tiny else _SAMPLES))
            if step > 1:
                seconds["idle"] += idle
                seconds[f"flushing {saved.nbytes / 1e9:.2f} GB to MinIO"] += flushing
        pipe.send(None)
        trainer.join()
    unit = _p99(seconds["idle"])
    rows = [[name, f"{len(some):,}", *_figures(some), f"{_p99(some) / unit:.1f}"] for name, some in seconds.items()]
    harness.table("`/v1/status`", ["", "requests", "median, ms", "p99, ms", "p99, ratio to idle"], rows)


def _in_a_long_run(folder: Path, tiny: bool) -> None:
    count, rows = 20 if tiny else 10_000, []
    with serving.sidecar(folder / "store") as sidecar:
        with ckptd.Checkpointer("run", address=sidecar.address) as ckpt:
            last = ckpt.save(count, {}, metrics={"loss": 1.0}).wait()
        commits = folder / "store" / "run" / "commits"
        commit = records.decode(records.CommitRecord, (commits / f"{last.id}.json").read_bytes(), last.id)
        for step in range(1, count):
            id = str(CheckpointId(commit.attempt.id, step, 0))
            (commits / f"{id}.json").write_bytes(records.encode(commit.model_copy(update={"id": id})))
        paths = ("", "/checkpoints/latest", "/checkpoints?order=desc&limit=100", "/checkpoints", "/outlook")
        for path in (*(f"/v1/runs/run{path}" for path in paths), "/dashboard/runs/run"):
            first, *rest = _latencies(sidecar.url, path, lambda done: done <= (3 if tiny else 100))
            rows.append([f"`{path}`", harness.milliseconds(first), *_figures(rest)])
    harness.table(f"A run of {count:,} checkpoints in a folder", ["", "first, ms", "median, ms", "p99, ms"], rows)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    _during_a_flush(folder, repeats, tiny)
    _in_a_long_run(folder, tiny)
