"""Thousands of saves, by several runs that share one sidecar."""

import gc
import json
import os
import time
from pathlib import Path

import psutil
import pytest

import ckptd
from support.processes import eventually
from support.states import assert_same, weights

SAVES = 2500
SAMPLES = 5
MIB = 2**20


def state_at(step):
    return {"frozen": weights(0, 0.5), "own": weights(step, 0.25)}


def loss_at(step):
    return step * 7919 % 5003


def measure(pid):
    """The least of many looks. A leak shows in all of them, unlike the threads of a pass of retention."""
    process, looks = psutil.Process(pid), []
    for _ in range(20):
        looks.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
        time.sleep(0.05)
    return dict(zip(("memory", "threads", "files"), map(min, zip(*looks, strict=True)), strict=True))


def stored_bytes(folder):
    """Of the checkpoints. The empty files by which deleters take turns may still come and go."""
    return sum(
        path.stat().st_size
        for part in ("data", "commits")
        for path in folder.glob(f"*/{part}/**/[!.]*")
        if path.is_file()
    )


def soak(address, store, sidecar_pid):
    gc.disable()
    samples, others = [], []
    options = {"address": address, "keep_last": 3, "keep_best": ckptd.Best("loss", count=2)}
    with ckptd.Checkpointer("long", **options) as ckpt:
        for step in range(1, SAVES + 1):
            save = ckpt.save(step, state_at(step), metrics={"loss": loss_at(step)}, tags=["moving"] * (step % 50 == 0))
            if step % 100 == 0:
                save.wait()
                others.append(restart_another_run(address, step))
            if step % (SAVES // SAMPLES) == 0:
                samples.append(
                    {
                        "saves": step,
                        "stored": settled_bytes(Path(store), step),
                        "trainer": measure(os.getpid()),
                        "sidecar": measure(sidecar_pid),
                        "objects": sum(len(files) for _, _, files in os.walk(Path(store, "long"))),
                    }
                )
    return samples, others


def kept_at(step):
    return sorted({*sorted(range(1, step + 1), key=loss_at)[:2], step - 2, step - 1, step})


def settled_bytes(store, step):
    """Retention runs behind the saves. A checkpoint's commit is the last of its objects to go."""
    commits = store / "long" / "commits"
    eventually(lambda: sorted(int(path.name.split("-")[2]) for path in commits.glob("[!.]*")) == kept_at(step))
    return stored_bytes(store)


def restart_another_run(address, step):
    """A short job of one of three other runs. Returns the step that it found."""
    number = step // 100 % 3
    options = [{"transport": "stream"}, {"compress": True}, {"persist_every": 0}][number]
    with ckptd.Checkpointer(f"short-{number}", address=address, keep_last=1, **options) as ckpt:
        state = state_at(0)
        if found := ckpt.restore(state):
            assert_same(state, state_at(found.step))
        ckpt.save(step, state_at(step))
    return found and found.step


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_memory_threads_files_and_stored_bytes_level_off(serve, launch, fast_folder):
    sidecar = serve("--buffer-size", "16Mi", store=fast_folder)
    job = launch(soak, sidecar.address, fast_folder, sidecar.process.pid)
    job.process.wait()
    ((samples, others),) = job.results()
    print(*map(json.dumps, samples), sep="\n")
    assert others == [None] * 3 + list(range(100, SAVES - 200, 100))
    early, last = samples[1], samples[-1]
    for side in ("trainer", "sidecar"):
        assert last[side]["memory"] - early[side]["memory"] < 12 * MIB, side
        # Pools start their threads as they need them.
        assert last[side]["threads"] - early[side]["threads"] <= 8, side
        assert last[side]["files"] - early[side]["files"] <= 8, side
    assert last["stored"] < 1.2 * early["stored"]
    assert max(sample["objects"] for sample in samples) < 200

    with sidecar.restart(wipe=True).client("long") as ckpt:
        assert [c.step for c in ckpt.checkpoints()] == kept_at(SAVES)
        for checkpoint in ckpt.checkpoints():
            assert_same(ckpt.load(checkpoint), state_at(checkpoint.step))
