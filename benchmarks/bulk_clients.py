"""`python -m benchmarks.bulk_clients NAME SIZE` moves a file in memory to S3 and back, and prints what that cost.

Each client verifies the bytes as it uploads them, and has the store check them too. It imports no torch.
"""

import asyncio
import io
import json
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import xxhash
from zlib_ng import zlib_ng

from ckptd_common import memory_file
from ckptd_common.limits import MAX_CHUNK
from ckptd_service.buffer import memory

PACK, THREADS = 16 << 20, 8
CHECKPOINT = "000001-00000000-000000000001-0000"


class Workers:
    """The sidecar's own engine."""

    def __init__(self, fd: int, view: memoryview) -> None:
        from ckptd_service.core.records import Chunk
        from ckptd_service.stores import open_store
        from ckptd_service.stores.metered import Meter
        from ckptd_service.transfer.allowance import Allowance
        from ckptd_service.transfer.bulk_socket import Contexts
        from ckptd_service.transfer.engine import Engine

        self.fd, self.loop, self.placed = fd, asyncio.new_event_loop(), {}
        allowance = Allowance.within(len(os.sched_getaffinity(0)), 1 << 34, THREADS, None)
        self.engine = Engine(open_store("s3://bucket"), Meter(), allowance, Contexts())
        parts = {at: view[at : at + MAX_CHUNK] for at in range(0, len(view), MAX_CHUNK)}
        # The seal takes these.
        self.chunks = {at: Chunk(len(part), xxhash.xxh3_128_hexdigest(part), 0) for at, part in parts.items()}
        self.crcs = {at: zlib_ng.crc32(part) for at, part in parts.items()}
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self._run(self.engine.workers.await_ready(1 << 40))
        while len(self.engine.workers.ready) < allowance.workers:
            time.sleep(0.05)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    async def _move(self, how, transfer):
        with await self.engine.turn(transfer) as turn:
            return await how(transfer, self.fd, turn)

    def put(self, offset: int, part: memoryview) -> None:
        from ckptd_service.transfer.kinds import PutPack

        starts = range(offset, offset + len(part), MAX_CHUNK)
        parts, crcs = [(self.chunks[at], at) for at in starts], [self.crcs[at] for at in starts]
        pack = PutPack.of("run", CHECKPOINT, "slot", parts, crcs, compress=False)
        self.placed[offset] = self._run(self._move(self.engine.upload, pack))

    def get(self, offset: int, part: memoryview) -> None:
        from ckptd_service.core.records import StoredChunk
        from ckptd_service.transfer.kinds import GetRange

        placed = self.placed[offset].items()
        chunks = tuple(StoredChunk(p.stored_size, digest, 0, p.offset, p.stored_size, p.codec) for digest, p in placed)
        pack = next(iter(placed))[1].pack.name
        self._run(self._move(self.engine.download, GetRange("run", pack, chunks, "window", offset)))


class Obstore:
    def __init__(self, fd: int, view: memoryview) -> None:
        from obstore.store import S3Store

        os.environ["SSL_CERT_FILE"] = os.environ["AWS_CA_BUNDLE"]
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        self.store = S3Store("bucket", endpoint=endpoint, unsigned_payload=True, checksum_algorithm="CRC64NVME")

    def put(self, offset: int, part: memoryview) -> None:
        xxhash.xxh3_128_digest(part)
        self.store.put(f"obstore/{offset}", part, use_multipart=False)

    def get(self, offset: int, part: memoryview) -> None:
        done = 0
        for block in self.store.get(f"obstore/{offset}").stream(1 << 20):
            part[done : (done := done + len(block))] = memoryview(block)


class Awscrt:
    def __init__(self, fd: int, view: memoryview) -> None:
        from awscrt import auth, http, s3
        from awscrt import io as crt_io

        self.http, self.s3, self.host = http, s3, urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc
        options = crt_io.TlsContextOptions()
        options.override_default_trust_store_from_path(None, os.environ["AWS_CA_BUNDLE"])
        keys = auth.AwsCredentialsProvider.new_environment()
        self.client = s3.S3Client(
            region="us-east-1",
            signing_config=s3.create_default_s3_signing_config(region="us-east-1", credential_provider=keys),
            tls_connection_options=crt_io.ClientTlsContext(options).new_connection_options(),
            part_size=PACK,
        )

    def _request(self, method: str, offset: int, headers: list, body: object = None, **more: object) -> None:
        headers = self.http.HttpHeaders([("Host", self.host), *headers])
        request = self.http.HttpRequest(method, f"/bucket/awscrt/{offset}", headers, body)
        kind = getattr(self.s3.S3RequestType, f"{method}_OBJECT")
        self.client.make_request(type=kind, request=request, **more).finished_future.result()

    def put(self, offset: int, part: memoryview) -> None:
        xxhash.xxh3_128_digest(part)
        checksum = self.s3.S3ChecksumConfig(self.s3.S3ChecksumAlgorithm.CRC32, self.s3.S3ChecksumLocation.HEADER)
        self._request("PUT", offset, [("Content-Length", str(len(part)))], _Body(part), checksum_config=checksum)

    def get(self, offset: int, part: memoryview) -> None:
        def take(chunk: bytes, offset: int, **_: object) -> None:
            part[offset : offset + len(chunk)] = chunk

        self._request("GET", offset, [], on_body=take)


class _Body(io.RawIOBase):
    """A view as a file, without the copy that `BytesIO` would make."""

    def __init__(self, view: memoryview) -> None:
        self._left = view

    def readinto(self, into: memoryview) -> int:
        part, self._left = self._left[: len(into)], self._left[len(into) :]
        into[: len(part)] = part
        return len(part)


CLIENTS = {"workers": Workers, "obstore": Obstore, "awscrt": Awscrt}


def _own_memory(process: psutil.Process) -> int:
    """Without the file's pages."""
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2].split()[0]) << 10


def _measured(move: Callable[[int, memoryview], None], view: memoryview) -> dict[str, float]:
    family = [psutil.Process(), *psutil.Process().children()]
    cpu, began, peak = sum(sum(p.cpu_times()[:2]) for p in family), time.perf_counter(), 0
    with ThreadPoolExecutor(THREADS) as pool:
        for moving in [pool.submit(move, at, view[at : at + PACK]) for at in range(0, len(view), PACK)]:
            moving.result()
            peak = max(peak, sum(map(_own_memory, family)))
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "cpu": sum(sum(p.cpu_times()[:2]) for p in family) - cpu, "memory": peak}


def main(name: str, size: int) -> None:
    memory.allocate(fd := memory_file.create("slot"), size, in_memory=True)
    view, noise = memoryview(mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)), os.urandom(1 << 20)
    for at in range(0, size, len(noise)):
        view[at : at + len(noise)] = at.to_bytes(8, "big") + noise[8:]
    client, digest = CLIENTS[name](fd, view), xxhash.xxh3_128_digest(view)
    costs = {"upload": _measured(client.put, view)}
    for at in range(0, size, len(noise)):
        view[at : at + len(noise)] = noise
    costs["download"] = _measured(client.get, view)
    if xxhash.xxh3_128_digest(view) != digest:
        raise RuntimeError(f"{name} has brought other bytes back")
    print(json.dumps(costs), flush=True)
    # Some of them hang as they are taken down.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
