"""The sidecar's workers beside native clients for S3, over TLS. Those take part if they are installed."""

import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from . import bulk_clients, harness, serving


def run(folder: Path, repeats: int, tiny: bool) -> None:
    size, found = 16 << 20 if tiny else 2 << 30, defaultdict(list)
    names = [name for name in bulk_clients.CLIENTS if name == "workers" or importlib.util.find_spec(name)]
    with serving.in_memory() as memory, harness.minio(Path(memory), tls=True) as minio:
        for _ in range(repeats):
            for name in names:
                harness.settle()
                command = [sys.executable, "-m", bulk_clients.__name__, name, str(size)]
                for way, costs in json.loads(subprocess.check_output(command, env=minio.env)).items():
                    found[way, name].append(costs)
                for stored in Path(memory, "minio/bucket").iterdir():
                    shutil.rmtree(stored)
    rows = []
    for way, name in sorted(found, key=lambda key: key[0], reverse=True):
        seconds, cpu, peaks = ([costs[what] for costs in found[way, name]] for what in ("seconds", "cpu", "memory"))
        spread = harness.spread(seconds)
        rows.append([f"{way}, {name}", spread, f"{statistics.median(cpu) / size * 1e9:.2f}", f"{max(peaks) / 1e6:.0f}"])
    harness.table(f"Over TLS: {size / 1e9:.2f} GB", ["", "time, s", "CPU, s/GB", "memory, MB"], rows)
