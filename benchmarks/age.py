"""Whether costs follow what a run keeps, and not how long it has gone on."""

import contextlib
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

import ckptd
from ckptd_common.names import CheckpointId
from ckptd_service.core.job_records import JobEndRecord, JobStartRecord
from ckptd_service.core.jobs import JobStart, end_name
from ckptd_service.core.records import AttemptRecord
from ckptd_service.repository import prune
from ckptd_service.repository.catalog import Catalog
from ckptd_service.repository.run import StoredRun
from ckptd_service.stores import Body, Store, open_store

from . import harness, serving
from .scale import CountingStore

KEPT = 3
# As many jobs as it takes to go through a whole round of compaction.
JOBS = 16
SAVES = 4


def _save(ckpt: ckptd.Checkpointer, step: int) -> ckptd.Save:
    return ckpt.save(step, {"weights": torch.rand(256)})


def _begin(address: str, run: str, first: int) -> None:
    with ckptd.Checkpointer(run, address=address, keep_last=KEPT) as ckpt:
        ckpt.restore({})
        for step in range(first, first + KEPT):
            _save(ckpt, step)


def _write_past(run: StoredRun, restarts: int, saves: int) -> str:
    """What so many jobs leave if nothing compacts it. Returns the last one's last id."""
    last = None
    for number in range(restarts):
        attempt = AttemptRecord(id=f"{number + 1:06d}-00000000", parent=last, world_size=1)
        run.write(run.attempt_key(attempt.id), attempt)
        run.write(run.job_key(JobStart(attempt.id, number, last)), JobStartRecord(host="node", world_size=1))
        run.write(run.job_key(end_name(attempt.id, "stopped")), JobEndRecord(time=number))
        for step in range(number * saves, (number + 1) * saves):
            run.touch(run.tombstone_key(last := str(CheckpointId(attempt.id, step, 0))))
    return last


def _make_old(store: Store, address: str, restarts: int, saves: int) -> None:
    """The past is made up and compacted in memory. The newest checkpoints are real."""
    old, real = StoredRun(memory := CountingStore(), "old"), StoredRun(store, "old")
    last = _write_past(old, restarts, saves)
    real.write(real.attempt_key(id := max(old.attempts())), AttemptRecord(id=id, parent=None, world_size=1))
    _begin(address, "old", restarts * saves)
    keys = [f"old/{key}" for key in store.list("old/")]
    memory.objects = {key: store.get(key) for key in keys} | memory.objects
    store.delete(keys)
    for commit in map(old.commit, old.commits()):
        attempt = commit.attempt.model_copy(update={"parent": last})
        old.write(old.attempt_key(attempt.id), attempt)
        old.write(old.commit_key(commit.id), commit.model_copy(update={"attempt": attempt}))
    before, requests = len(memory.objects), memory.requests
    seconds = harness.timed(lambda: prune.prune(Catalog(memory), "old", prune.Rules()))
    harness.say(
        f"The first compaction took the run from {before:,} objects to {len(memory.objects)}, with "
        f"{memory.requests - requests:,} requests and {seconds:.0f} s of its own."
    )
    for key, data in memory.objects.items():
        store.put(key, Body.of(data))


def _job(sidecar: serving.Sidecar, run: str, costs: dict[str, list[tuple[float, float]]], keep: int | None) -> None:
    def measure(name: str | None, work: Callable[[], object]) -> None:
        requests, cpu = sidecar.store_requests(), sidecar.cpu_seconds()
        work()
        # Retention follows a commit unasked, and rests in between.
        time.sleep(0.5 if harness.Results.matter else 0)
        cpu = sidecar.cpu_seconds() - cpu
        if name:
            costs[name].append((sidecar.store_requests() - requests, cpu))

    with ckptd.Checkpointer(run, address=sidecar.address, keep_last=keep) as ckpt:
        measure("a restore" if keep else None, lambda: ckpt.restore({"weights": torch.empty(256)}))
        first = ckpt.get().step + 1
        names = ["a job's first commit and retention pass", *["a commit and a retention pass"] * (SAVES - 1)]
        for step, name in enumerate(names if keep else [None, "a commit"], first):
            measure(name, lambda step=step: _save(ckpt, step).wait())


def run(folder: Path, repeats: int, tiny: bool) -> None:
    restarts, saves = (40, 5) if tiny else (1000, 1000)
    costs = {"young": defaultdict(list), "old": defaultdict(list)}
    with harness.minio(folder) as minio:
        os.environ.update(minio.env)
        with serving.sidecar(minio.store) as sidecar:
            _make_old(open_store(minio.store), sidecar.address, restarts, saves)
            for number in range(JOBS):
                _begin(sidecar.address, f"young-{number}", 0)
        for number in range(1 if tiny else JOBS):
            # A new one, which has nothing cached. Housekeeping would be most of its CPU time.
            with serving.sidecar(minio.store, flags=["--waits", "tick=5s"]) as sidecar:
                _begin(sidecar.address, f"warm-up-{number}", 0)
                for keep in (KEPT, None)[: 2 if number % 4 == 0 else 1]:
                    for age, name in (("young", f"young-{number}"), ("old", "old")):
                        _job(sidecar, name, costs[age], keep)
                psutil.Process(sidecar.pid).kill()
    rows = []
    for name in costs["young"]:
        (young_calls, young_cpu), (old_calls, old_cpu) = (
            map(statistics.mean, zip(*costs[age][name], strict=True)) for age in costs
        )
        requests = f"{young_calls:.1f}", f"{old_calls:.1f}", f"{old_calls / young_calls:.2f}"
        rows.append([name, *requests, *map(harness.milliseconds, (young_cpu, old_cpu)), f"{old_cpu / young_cpu:.2f}"])
    harness.table(
        f"A young run, and one after {restarts * saves:,} deleted checkpoints and {restarts:,} restarts",
        ["", "requests, young", "old", "ratio", "sidecar's CPU in ms, young", "old", "ratio"],
        rows,
    )


def run_long(folder: Path, repeats: int, tiny: bool) -> None:
    saves, rows = 50 if tiny else 50_000, []
    with contextlib.ExitStack() as stack:
        store = Path(stack.enter_context(serving.in_memory()))
        sidecar = stack.enter_context(serving.sidecar(store))
        ckpt = stack.enter_context(ckptd.Checkpointer("run", address=sidecar.address, keep_last=KEPT))
        counts = []
        for step in range(1, saves + 1):
            save = _save(ckpt, step)
            if step % 10 == 0:
                save.wait()
                counts.append(sum(len(files) + len(folders) for _, folders, files in os.walk(store)))
            if step % (saves // 5) == 0:
                memory = (f"{psutil.Process(pid).memory_info().rss / 1e6:.0f}" for pid in (os.getpid(), sidecar.pid))
                rows.append([f"{step:,}", f"{statistics.median(counts):.0f}", max(counts), *memory])
                counts = []
    headings = ["saves", "files and folders, median", "most", "trainer, MB", "sidecar, MB"]
    harness.table(f"Tiny saves as fast as they go, with `keep_last={KEPT}`", headings, rows)
