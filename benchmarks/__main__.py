import argparse
import gc
import logging
import multiprocessing
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from . import (
    age,
    clouds,
    cold,
    cpu,
    frameworks,
    harness,
    health,
    history,
    large,
    latency,
    leading,
    lock,
    memory,
    native,
    pacing,
    page,
    replicas,
    rest,
    restore,
    s3,
    scale,
    sharded,
    stall,
    stream,
    trainers,
    training,
    votes,
)

PARTS = {
    "training": training.run,
    "stall": stall.run,
    "small": stall.run_small,
    "stream": stream.run,
    "restore": restore.run,
    "s3": s3.run,
    "link": s3.run_slow,
    "cold": cold.run,
    "native": native.run,
    "clouds": clouds.run,
    "cpu": cpu.run,
    "health": health.run,
    "lock": lock.run,
    "replicas": replicas.run,
    "memory": memory.run,
    "through": large.run,
    "spill": large.run_spill,
    "sharded": sharded.run,
    "history": history.run,
    "frameworks": frameworks.run,
    "trainers": trainers.run,
    "pacing": pacing.run,
    "rest": rest.run,
    "age": age.run,
    "long": age.run_long,
    "latency": latency.run,
    "scale": scale.run,
    "leading": leading.run,
    "votes": votes.run,
}
PROGRAMS = dict.fromkeys(
    ("s3", "link", "cold", "native", "cpu", "lock", "memory", "through", "pacing", "rest", "age", "latency"), "minio"
)
PROGRAMS["clouds"] = "azurite-blob"


def run_part(name: str, args: argparse.Namespace) -> None:
    # DeepSpeed looks for ninja there, and py-spy is there too.
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    logging.getLogger("ckptd").setLevel(logging.WARNING)
    harness.Results.matter = not args.tiny
    with tempfile.TemporaryDirectory(prefix="ckptd-benchmark-", dir=args.folder) as folder:
        PARTS[name](Path(folder), args.repeats, args.tiny)
    if args.write:
        page.write(name, "\n\n".join(harness.Results.text))
        if name == "training":
            page.chart(training.TITLE, harness.Results.seconds[training.TITLE])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure ckptd beside its peers.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, only to check that it all runs")
    parser.add_argument("--write", action="store_true", help="put the results into docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if args.tiny and args.write:
        parser.error("figures from --tiny do not belong on the page")
    if args.tiny:
        # Or each part's collector goes through, and so copies, all that has been imported.
        gc.freeze()
    cores = len(os.sched_getaffinity(0))
    print(
        f"{cores} cores, {platform.machine()}, torch {torch.__version__}, Python {platform.python_version()}",
        flush=True,
    )
    for name in args.parts or PARTS:
        if name in PROGRAMS and not shutil.which(PROGRAMS[name]):
            print(f"\nPart {name} is left out, as {PROGRAMS[name]} is not on PATH.")
            continue
        # A process each, so that no part inherits another's threads, heap or process group.
        process = multiprocessing.get_context("fork").Process(target=run_part, args=(name, args))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"Part {name} failed.")


if __name__ == "__main__":
    main()
