"""How long the sidecar's main process holds Python's interpreter lock over TLS. That bounds a node's speed."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

import ckptd

from . import harness, serving

SAMPLES_A_SECOND = 250


@contextlib.contextmanager
def _first_in_line(pid: int) -> Iterator[None]:
    """As on a node with a core to spare. Otherwise the lock also counts as held while its holder waits for a core."""

    def schedule(policy: int, priority: int) -> None:
        for thread in psutil.Process(pid).threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setscheduler(thread.id, policy, os.sched_param(priority))

    # Its workers do not inherit that.
    schedule(os.SCHED_RR | os.SCHED_RESET_ON_FORK, 1)
    try:
        yield
    finally:
        schedule(os.SCHED_OTHER, 0)


@contextlib.contextmanager
def _measured(pid: int, output: Path, way: str, is_first: bool, spent: dict[str, list[float]]) -> Iterator[None]:
    command = ["py-spy", "record", "--gil", "--nonblocking", "--format", "raw", "--rate", str(SAMPLES_A_SECOND)]
    with subprocess.Popen([*command, "--pid", str(pid), "--output", output], stdout=subprocess.PIPE, text=True) as spy:
        if "Sampling" not in spy.stdout.readline():
            raise RuntimeError("py-spy can't watch the sidecar. It needs to be allowed to trace processes.")
        began = harness.cpu_seconds(pid)
        try:
            with _first_in_line(pid) if is_first else contextlib.nullcontext():
                yield
        finally:
            cpu = harness.cpu_seconds(pid) - began
            spy.send_signal(signal.SIGINT)
            said = spy.communicate()[0]
    # A sample that it could not read is one in which Python code was running.
    samples = sum(map(int, re.search(r"Samples: (\d+) Errors: (\d+)", said).groups()))
    spent[f"{way}: lock held{'' if is_first else ', with waits for a core'}"].append(samples / SAMPLES_A_SECOND)
    if is_first:
        spent[f"{way}: CPU of all its processes"].append(cpu)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    if not (shutil.which("py-spy") and shutil.which("openssl") and os.geteuid() == 0):
        print("\nPart lock is left out, as it needs root, py-spy and openssl.")
        return
    size = 10**6 if tiny else 3 * 10**9
    state, spent, output = harness.tensors(size), defaultdict(list), folder / "samples"
    with (
        harness.minio(folder, tls=True) as minio,
        serving.sidecar(minio.store, minio.env, flags=["--buffer-size", str(size + (64 << 20))]) as writer,
        ckptd.Checkpointer("run", address=writer.address, keep_last=1) as ckpt,
    ):
        ckpt.save(0, state).wait()
        for step, is_first in enumerate([True, False] * min(repeats, 3), 1):
            harness.change(state)
            with _measured(writer.pid, output, "save", is_first, spent):
                ckpt.save(step, state).wait()
            with (
                serving.sidecar(minio.store, minio.env) as new,
                ckptd.Checkpointer("run", address=new.address) as other,
            ):
                other.checkpoints()
                with _measured(new.pid, output, "restore", is_first, spent):
                    other.restore(state)
    costs = {name: [seconds / size * 1e9 for seconds in spent[name]] for name in sorted(spent, reverse=True)}
    harness.costs(f"Over TLS: {harness.describe(state)}", costs)
