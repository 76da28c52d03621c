"""To and from the emulators of Google's and Azure's stores, over slow connections, beside the vendors' own SDKs."""

import contextlib
import io
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import requests

import ckptd

from . import harness, serving
from .relay import relay
from .s3 import CONNECTION_RATE, DELAY, timed_from_store

# Threads, and the size of a part. The last has as many connections as ckptd may.
SETTINGS = [(32, 8 << 20), (256, 4 << 20)]

# An upload and a download.
Peer = tuple[Callable[[], object], Callable[[], object]]


def _session(threads: int) -> requests.Session:
    """The SDKs keep only ten connections by themselves."""
    (session := requests.Session()).mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=threads))
    return session


def _google(bucket_name: str, file: Path, threads: int, part: int) -> Peer:
    """The emulator lacks the multipart upload of `upload_chunks_concurrently`, so the parts go as objects."""
    from google.cloud import storage
    from google.cloud.storage import transfer_manager

    bucket, data = storage.Client(_http=_session(threads)).bucket(bucket_name), file.read_bytes()
    pool = {"worker_type": transfer_manager.THREAD, "max_workers": threads}
    parts = [data[at : at + part] for at in range(0, len(data), part)]
    if not (whole := bucket.blob("whole")).exists():
        # In one piece, so not over the slow connection.
        direct = {"api_endpoint": os.environ["DIRECT"]}
        storage.Client(client_options=direct).bucket(bucket_name).blob("whole").upload_from_filename(file)

    def upload() -> None:
        pairs = [(io.BytesIO(some), bucket.blob(f"parts/{number}")) for number, some in enumerate(parts)]
        transfer_manager.upload_many(pairs, raise_exception=True, **pool)

    return upload, lambda: transfer_manager.download_chunks_concurrently(whole, f"{file}.back", part, **pool)


def _azure(container: str, file: Path, threads: int, part: int) -> Peer:
    from azure.storage.blob import BlobClient

    sizes = {"max_block_size": part, "max_single_put_size": part, "max_chunk_get_size": part}
    # Its first request comes alone, so a small one is quickest.
    sizes |= {"max_single_get_size": 1024, "session": _session(threads)}
    blob = BlobClient.from_connection_string(os.environ["AZURE_STORAGE_CONNECTION_STRING"], container, "all", **sizes)
    data, back = file.read_bytes(), io.BytesIO(file.read_bytes())

    def download() -> None:
        back.seek(0)
        blob.download_blob(max_concurrency=threads).readinto(back)

    return lambda: blob.upload_blob(data, overwrite=True, max_concurrency=threads, validate_content=True), download


def _compare(name: str, store: str, state: dict, peers: dict[str, Peer], repeats: int) -> None:
    saves, loads = defaultdict(list), defaultdict(list)

    def restore(sidecar: serving.Sidecar) -> float:
        with ckptd.Checkpointer("run", address=sidecar.address) as reader:
            return timed_from_store(lambda: reader.read(state))

    with (
        serving.sidecar(store) as writer,
        serving.sidecar(store) as used,
        ckptd.Checkpointer("run", address=writer.address, keep_last=1) as ckpt,
    ):
        ckpt.prepare(state)
        for step in range(1 + min(repeats, 3)):
            harness.change(state)
            harness.settle()
            began = time.perf_counter()
            (save := ckpt.save(step, state)).wait("buffered")
            saves["ckptd, the flush"].append(harness.timed(save.wait))
            saves["ckptd, with the copy and the seal"].append(time.perf_counter() - began)
            loads["ckptd"].append(restore(used))
            with serving.sidecar(store) as new:
                loads["ckptd, a new sidecar"].append(restore(new))
            for label, works in peers.items():
                for work, seconds in zip(works, (saves, loads), strict=True):
                    harness.settle()
                    seconds[label].append(harness.timed(work))
    first = {"ckptd, a sidecar's first save": saves["ckptd, with the copy and the seal"][:1]}
    for title, seconds, more in ((f"Time to durable on {name}", saves, first), (f"Restore from {name}", loads, {})):
        steady = {label: some[1:] for label, some in seconds.items()}
        harness.timings(f"{title}: {harness.describe(state)}", steady | more, harness.best(steady, peers))


def run(folder: Path, repeats: int, tiny: bool) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import clouds

    state = harness.tensors(1e6 if tiny else 800e6)
    for name, emulator, peer in (("Google's emulator", clouds.Gcs, _google), ("Azurite", clouds.Azurite, _azure)):
        with (
            serving.in_memory() as memory,
            contextlib.closing(emulator()) as server,
            relay(server.port, each=CONNECTION_RATE, delay=DELAY) as port,
            mock.patch.dict(
                os.environ, server.env_at(f"http://127.0.0.1:{port}"), DIRECT=f"http://127.0.0.1:{server.port}"
            ),
        ):
            bucket, file = server.bucket(), Path(memory, "bytes")
            file.write_bytes(b"".join(tensor.numpy() for tensor in state.values()))
            peers = {f"SDK, {n} threads, {part >> 20} MiB parts": peer(bucket, file, n, part) for n, part in SETTINGS}
            _compare(name, f"{server.scheme}://{bucket}/runs", state, peers, repeats)
