"""To and from MinIO on loopback. s3torchconnector takes part if it is installed."""

import importlib.util
import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

import ckptd

from . import harness

Work = Callable[[int], object]


def _connector(state: dict, endpoint: str) -> dict[str, tuple[Work, Work]]:
    from s3torchconnector import S3Checkpoint, S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    config = S3ClientConfig(force_path_style=True, part_size=16 << 20)
    files = S3Checkpoint("us-east-1", endpoint, config)

    def save(step: int) -> None:
        with files.writer("s3://bucket/torch.pt") as writer:
            torch.save(harness.plain(state), writer)

    def load(step: int) -> None:
        with files.reader("s3://bucket/torch.pt") as reader:
            torch.load(reader)

    def dcp_save(step: int) -> None:
        writer = S3StorageWriter("us-east-1", "s3://bucket/dcp", config, thread_count=4, overwrite=True)
        dcp.save(harness.plain(state), storage_writer=writer)

    def dcp_load(step: int) -> None:
        dcp.load(harness.plain(state), storage_reader=S3StorageReader("us-east-1", "s3://bucket/dcp", config))

    return {"s3torchconnector, torch file": (save, load), "s3torchconnector, DCP": (dcp_save, dcp_load)}


def run(folder: Path, repeats: int, tiny: bool) -> None:
    state, saves, loads = harness.training_state(tiny), defaultdict(list), defaultdict(list)
    with (
        harness.minio(folder) as minio,
        mock.patch.dict(os.environ, minio.env, clear=True),
        warnings.catch_warnings(action="ignore"),
        harness.sidecar(minio.store, minio.env) as writer,
        harness.sidecar(minio.store, minio.env) as reader,
        ckptd.Checkpointer("run", address=writer.address, keep_last=1) as ckpt,
    ):

        def restore(step: int) -> None:
            with ckptd.Checkpointer("run", address=reader.address) as other:
                if other.restore(state).source != "store":
                    raise RuntimeError("the restore did not read from the store")

        ckpt.prepare(state)
        methods = {"ckptd": (lambda step: ckpt.save(step, state).wait(), restore)}
        if importlib.util.find_spec("s3torchconnector"):
            methods |= _connector(state, minio.env["AWS_ENDPOINT_URL"])
        for step in range(1 + min(repeats, 3)):
            for name, works in methods.items():
                harness.change(state)
                for work, seconds in zip(works, (saves, loads), strict=True):
                    harness.settle()
                    took = harness.timed(lambda work=work, step=step: work(step))
                    seconds[name] += [took] if step else []
    for title, seconds in (("Time to durable on MinIO", saves), ("Restore from MinIO", loads)):
        harness.timings(
            f"{title}: {harness.describe(state)}", seconds, harness.best(seconds, list(methods)[1:] or methods)
        )
