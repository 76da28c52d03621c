import argparse
import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from ckptd_common import text
from ckptd_service import config

from .. import serving
from . import devices, memory, resuming, speed, streams
from .trial import Trial, report

# The slowest comes last, and has the time that is left.
CHECKS = {
    "pinned": memory.slots_are_pinned,
    "unpinned": memory.pinning_refused,
    "growth": memory.state_that_grows,
    "peak": memory.peak_across_restore,
    "overlap": streams.overlap_behind_long_kernel,
    "overlap-control": streams.overlap_without_its_waits,
    "graph": streams.graph_after_save,
    "graph-control": streams.graph_without_its_guard,
    "hang": streams.device_that_hangs,
    "context": devices.no_context_elsewhere,
    "signs": devices.lazy_signs,
    "device-map": devices.trainer_with_device_map,
    "resume": resuming.exact_resume,
    "other-gpu": resuming.resume_on_another_gpu,
    "fsdp2": resuming.fsdp2,
    "fsdp2-offload": resuming.fsdp2_with_offload,
    "speed": speed.speeds,
}
_ALL_SECONDS, _EACH_SECONDS = 570, 120


def _run(name: str, args: argparse.Namespace, seconds: float) -> tuple[str, str]:
    """In a process of its own, as an error of CUDA's lasts."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.gpu.resuming", "benchmarks.gpu.speed"])
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="ckptd-gpu-", dir=args.folder) as folder, serving.in_memory() as buffer:
        trial = Trial(torch.device(args.device), args.size, Path(folder), Path(buffer))
        (process := context.Process(target=report, args=(CHECKS[name], trial, theirs))).start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(seconds) else ("FAILED", f"it had not ended after {seconds:.0f} s")
        except EOFError:
            return "FAILED", "its process died"
        finally:
            process.join(1)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check", description="Try ckptd on this node's GPUs.")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--size", default="8GB", help="of the state whose speed is measured (default: 8GB)")
    parser.add_argument("--folder", type=Path, help="for the checkpoints (default: the temporary folder)")
    parser.add_argument("--device", default="cuda:0", choices=["cuda:0", "cpu"], help="cpu only rehearses some checks")
    args = parser.parse_args()
    try:
        args.size = config.parse_size(args.size)
    except ValueError as error:
        parser.error(f"--size: {error}")
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"unknown check {min(unknown)!r}; choose from {', '.join(CHECKS)}")
    if args.size < 16 << 20:
        parser.error(f"--size is only {text.size(args.size)}. Give 16MiB or more, with its unit.")
    if args.folder and not args.folder.is_dir():
        parser.error(f"--folder: {args.folder} is not a folder.")
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} in {sys.executable} sees no CUDA device. "
            'Name another with PYTHON=..., or rehearse with ARGS="--device cpu --size 100MB".'
        )
    for place, needed in (("/dev/shm", 2.2 * args.size), (args.folder or tempfile.gettempdir(), 2.2 * args.size)):
        if (free := shutil.disk_usage(place).free) < needed:
            sys.exit(f"{place} has {text.size(free)} free, and needs {text.size(needed)}. Give a smaller --size.")
    return args


def main() -> None:
    args, deadline = _arguments(), time.monotonic() + _ALL_SECONDS
    on = "the CPU" if args.device == "cpu" else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
    print(f"{on}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}\n")
    print("| check | result | s | what it found |\n| --- | --- | --- | --- |", flush=True)
    failed, tables, has_run = [], [], False
    for name in args.checks or CHECKS:
        began = time.monotonic()
        left = max(1.0, deadline - began)
        verdict, said = _run(name, args, left if name == "speed" else min(left, _EACH_SECONDS))
        summary, _, table = said.partition("\n")
        print(f"| {name} | {verdict} | {time.monotonic() - began:.0f} | {summary} |", flush=True)
        failed += [name] * (verdict == "FAILED")
        has_run |= verdict != "skipped"
        tables += filter(None, [table])
    for table in tables:
        print(f"\n{table}")
    if not has_run:
        sys.exit("\nNone of these checks can run here.")
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
