"""To and from MinIO: on loopback, and over connections that are each slow. s3torchconnector takes part if installed."""

import importlib.util
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

import ckptd

from . import harness, serving
from .relay import relay

CONNECTION_RATE, DELAY = 3e6, 0.03
# s3torchconnector's quickest settings. The smallest parts that S3 allows make for the most connections.
ON_LOOPBACK = {"threads": 4, "part_size": 16 << 20}
SMALL_PARTS = {"threads": 1, "throughput_target_gbps": 400, "part_size": 5 << 20}

# Each times itself, and is given the step.
Work = Callable[[int], float]
Methods = dict[str, tuple[Work, Work | None]]


def connector(state: dict, endpoint: str, label: str, threads: int, **settings: float) -> Methods:
    from s3torchconnector import S3Checkpoint, S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    config = S3ClientConfig(force_path_style=True, **settings)
    files = S3Checkpoint("us-east-1", endpoint, config)

    def save() -> None:
        with files.writer("s3://bucket/torch.pt") as writer:
            torch.save(harness.plain(state), writer)

    def load() -> None:
        with files.reader("s3://bucket/torch.pt") as reader:
            torch.load(reader)

    def dcp_save() -> None:
        writer = S3StorageWriter("us-east-1", "s3://bucket/dcp", config, thread_count=threads, overwrite=True)
        dcp.save(harness.plain(state), storage_writer=writer)

    def dcp_load() -> None:
        dcp.load(harness.plain(state), storage_reader=S3StorageReader("us-east-1", "s3://bucket/dcp", config))

    return {
        f"s3torchconnector, torch file{label}": (lambda _: harness.timed(save), lambda _: harness.timed(load)),
        f"s3torchconnector, DCP{label}": (lambda _: harness.timed(dcp_save), lambda _: harness.timed(dcp_load)),
    }


def timed_from_store(restore: Callable[[], ckptd.Checkpoint]) -> float:
    harness.settle()
    found = []
    seconds = harness.timed(lambda: found.append(restore()))
    if found[0].source != "store":
        raise RuntimeError("the restore did not read from the store")
    return seconds


def _compare(
    state: dict, folder: Path, env: dict[str, str], where: str, peers: Mapping[str, dict], repeats: int
) -> None:
    saves, loads = defaultdict(list), defaultdict(list)
    with (
        mock.patch.dict(os.environ, env, clear=True),
        warnings.catch_warnings(action="ignore"),
        serving.sidecar("s3://bucket", env) as writer,
        ckptd.Checkpointer("run", address=writer.address, keep_last=1) as ckpt,
    ):

        def restore(step: int) -> float:
            """With a new sidecar, which has no workers yet and knows nothing of the link."""
            with serving.sidecar("s3://bucket", env) as new, ckptd.Checkpointer("run", address=new.address) as other:
                return timed_from_store(lambda: other.restore(state))

        def first_save(step: int) -> float:
            with serving.sidecar("s3://bucket", env) as new, ckptd.Checkpointer("new", address=new.address) as other:
                other.prepare(state)
                harness.settle()
                seconds = harness.timed(lambda: other.save(step, state).wait())
            shutil.rmtree(folder / "minio/bucket/new")
            return seconds

        ckpt.prepare(state)
        methods: Methods = {
            "ckptd": (lambda step: harness.timed(lambda: ckpt.save(step, state).wait()), None),
            "ckptd, a new sidecar": (first_save, restore),
        }
        for label, settings in peers.items() if importlib.util.find_spec("s3torchconnector") else ():
            methods |= connector(state, env["AWS_ENDPOINT_URL"], label, **settings)
        for step in range(1 + repeats):
            for name, works in methods.items():
                harness.change(state)
                for work, seconds in zip(works, (saves, loads), strict=True):
                    if work:
                        harness.empty_trash(folder)
                        harness.settle()
                        seconds[name].append(work(step))
    for title, seconds in ((f"Time to durable {where}", saves), (f"Restore {where}", loads)):
        steady = {name: some[1:] for name, some in seconds.items()}
        best = harness.best(steady, list(methods)[2:] or steady)
        harness.timings(f"{title}: {harness.describe(state)}", steady, best)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    with harness.minio(folder) as minio:
        peers = {"": ON_LOOPBACK}
        _compare(harness.training_state(tiny), folder, minio.env, "on loopback", peers, repeats)


def run_slow(folder: Path, repeats: int, tiny: bool) -> None:
    # DCP reads one file sooner than several.
    peers = {", 8 MiB parts": {"threads": 1, "throughput_target_gbps": 100}, ", 5 MiB parts": SMALL_PARTS}
    with (
        serving.in_memory() as memory,
        harness.minio(Path(memory)) as minio,
        relay(minio.port, each=CONNECTION_RATE, delay=DELAY) as port,
    ):
        state = harness.tensors(1e6 if tiny else 800e6)
        _compare(state, Path(memory), minio.through(port), "over slow connections", peers, repeats)
