"""How long the sidecar's main process holds Python's interpreter lock over TLS. That bounds a node's speed."""

import contextlib
import re
import shutil
import signal
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import ckptd

from . import harness, serving

SAMPLES_A_SECOND = 250


@contextlib.contextmanager
def _measured(pid: int, output: Path, lock: list[float], cpu: list[float]) -> Iterator[None]:
    command = ["py-spy", "record", "--gil", "--nonblocking", "--format", "raw", "--rate", str(SAMPLES_A_SECOND)]
    with subprocess.Popen([*command, "--pid", str(pid), "--output", output], stdout=subprocess.PIPE, text=True) as spy:
        if "Sampling" not in spy.stdout.readline():
            raise RuntimeError("py-spy can't watch the sidecar. It needs to be allowed to trace processes.")
        began = harness.cpu_seconds(pid)
        try:
            yield
        finally:
            cpu.append(harness.cpu_seconds(pid) - began)
            spy.send_signal(signal.SIGINT)
            said = spy.communicate()[0]
    # A sample that it could not read is one in which Python code was running.
    lock.append(sum(map(int, re.search(r"Samples: (\d+) Errors: (\d+)", said).groups())) / SAMPLES_A_SECOND)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    if not (shutil.which("py-spy") and shutil.which("openssl")):
        print("\nPart lock is left out, as py-spy or openssl is not on PATH.")
        return
    state, lock, cpu = harness.training_state(tiny), defaultdict(list), defaultdict(list)
    size = sum(tensor.nbytes for tensor in harness.tensors_of(state))
    with (
        serving.in_memory() as memory,
        harness.minio(Path(memory), tls=True) as minio,
        serving.sidecar(minio.store, minio.env) as writer,
        ckptd.Checkpointer("run", address=writer.address, keep_last=1) as ckpt,
    ):
        ckpt.prepare(state)
        for step in range(1 + repeats):
            harness.change(state)
            with _measured(writer.pid, folder / "samples", lock["save"], cpu["save"]):
                ckpt.save(step, state).wait()
            with (
                serving.sidecar(minio.store, minio.env) as new,
                ckptd.Checkpointer("run", address=new.address) as other,
            ):
                other.checkpoints()
                with _measured(new.pid, folder / "samples", lock["restore"], cpu["restore"]):
                    other.restore(state)
    costs = {
        f"{way}: {what}": [seconds / size * 1e9 for seconds in spent[way][1:]]
        for way in lock
        for what, spent in (("the main process holds the lock", lock), ("CPU of all its processes", cpu))
    }
    harness.costs(f"Over TLS: {harness.describe(state)}", costs)
