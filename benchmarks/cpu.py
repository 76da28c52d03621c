"""The CPU time that a sidecar and its workers spend from the seal to durable, beside the least that it could be."""

import http.client
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import xxhash
from zlib_ng import zlib_ng

import ckptd
from ckptd._transports.area import Area
from ckptd_common import memory_file

from . import harness, serving

FLOOR = "one pass and a bare upload"
BLOCK, PACK = 512 << 10, 64 << 20


def _one_pass(memory: memoryview) -> None:
    for start in range(0, len(memory), BLOCK):
        xxhash.xxh3_128_digest(memory[start : start + BLOCK])
        zlib_ng.crc32(memory[start : start + BLOCK])


def _bare_upload(memory: memoryview, url: str) -> None:
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    for start in range(0, len(memory), PACK):
        connection.request("PUT", f"{parts.path}?{parts.query}", memory[start : start + PACK])
        with connection.getresponse() as reply:
            if (reply.read(), reply.status)[1] != 200:
                raise RuntimeError(f"the bare upload got status {reply.status}")
    connection.close()


def _floor(slot: int, size: int, url: str) -> float:
    """From a file in shared memory, as the sidecar gets its bytes. It is mapped once, for both."""
    began = time.process_time()
    memory = Area(size, slot).bytes.data
    _one_pass(memory)
    _bare_upload(memory, url)
    return time.process_time() - began


def run(folder: Path, repeats: int, tiny: bool) -> None:
    state, spent = harness.training_state(tiny), defaultdict(list)
    with (
        open(memory_file.create("slot"), "wb") as slot,
        harness.minio(folder) as minio,
        serving.sidecar(minio.store, minio.env) as sidecar,
        ckptd.Checkpointer("run", address=sidecar.address, keep_last=1) as ckpt,
    ):
        size = harness.fill_like_a_slot(slot.fileno(), harness.tensors_of(state))
        keys = {name.lower(): minio.env[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
        s3 = boto3.client("s3", endpoint_url=minio.env["AWS_ENDPOINT_URL"], **keys)
        url = s3.generate_presigned_url("put_object", {"Bucket": "bucket", "Key": "bare"})
        ckpt.prepare(state)
        for step in range(2 + repeats):
            harness.change(state)
            harness.settle()
            began = harness.cpu_seconds(sidecar.pid)
            ckpt.save(step, state).wait()
            spent["ckptd"].append(harness.cpu_seconds(sidecar.pid) - began)
            harness.settle()
            spent[FLOOR].append(_floor(slot.fileno(), size, url))
    costs = {name: [seconds / size * 1e9 for seconds in some[2:]] for name, some in spent.items()}
    harness.costs(f"CPU from seal to durable, plain HTTP: {harness.describe(state)}", costs, FLOOR)
