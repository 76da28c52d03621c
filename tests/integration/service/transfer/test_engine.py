"""Flushes and restores that are large enough for worker processes."""

import contextlib
import itertools
import os
import signal
import threading
import time

import certifi
import psutil
import pytest
import torch

import ckptd
from support.processes import cli, eventually, is_running, need
from support.s3 import Proxy, S3Server
from support.states import assert_same, weights

MEGABYTES = 36
PUTS, GETS = r"^PUT .*\.pack$", r"^GET .*\.pack$"


def workers_of(sidecar):
    return psutil.Process(sidecar.process.pid).children()


def check_restore(sidecar, seed, megabytes=MEGABYTES, **options):
    """With a sidecar that has lost its buffer."""
    state = {"w": torch.zeros(megabytes << 18), "seed": None}
    assert sidecar.restart(wipe=True).client(**options).read(state).source == "store"
    assert_same(state, weights(seed, megabytes))


class Crowd:
    """Counts the requests that wait together at a proxy. They go on once there are `enough`, and all later ones too."""

    def __init__(self, proxy, pattern, enough):
        self.most = self._now = 0
        self._enough, self._lock, self._go = enough, threading.Lock(), threading.Event()
        self.fault = proxy.inject(pattern, rewrite=self._wait, when=self._is_large)

    @staticmethod
    def _is_large(request):
        first, _, last = request.headers.get("Range", "bytes=0-0")[6:].partition("-")
        return max(len(request.body), int(last) - int(first)) > 1 << 20

    def _wait(self, request):
        with self._lock:
            self._now += 1
            self.most = max(self.most, self._now)
            if self._now >= self._enough:
                self._go.set()
        self._go.wait()
        with self._lock:
            self._now -= 1


@pytest.mark.parametrize(
    ("any_store", "transport", "compress"),
    [
        ("folder", "shm", True),
        ("folder", "stream", False),
        ("s3", "shm", False),
        pytest.param("gcs", "shm", False, marks=pytest.mark.slow),
        pytest.param("azurite", "stream", False, marks=pytest.mark.slow),
        pytest.param("seaweedfs", "shm", False, marks=pytest.mark.slow),
    ],
    indirect=["any_store"],
)
def test_workers_move_a_shard_to_any_store_and_back(serve, any_store, transport, compress):
    sidecar = serve(store=any_store[0], env=any_store[1])
    saved = sidecar.client(transport=transport, compress=compress).save(1, weights(1, MEGABYTES)).wait()
    assert sidecar.get("/v1/status")["transfers"]["workers"] == len(workers_of(sidecar)) == 1
    assert (saved.stored_bytes < 0.95 * saved.nbytes) == compress
    check_restore(sidecar, 1, transport=transport)
    assert cli("verify", "run", "--store", sidecar.store, env=sidecar.env).returncode == 0


def test_a_small_job_starts_no_worker(serve):
    sidecar = serve()
    sidecar.client().save(1, weights(1, 8)).wait()
    assert not workers_of(sidecar)


def test_a_sidecar_for_a_bucket_has_its_workers_before_any_trainer_comes(serve_s3):
    sidecar = serve_s3("--waits", "warm_up=0", "--buffer-size", "100MB")
    eventually(lambda: sidecar.get("/v1/status")["transfers"]["workers"] == 1)
    sidecar.client().save(1, weights(1)).wait()
    assert len(workers_of(sidecar)) == 1


@pytest.mark.slow
def test_over_tls_and_not_with_a_certificate_that_is_not_trusted(serve, fast_folder, cleanup):
    need("minio")
    server = cleanup.enter_context(contextlib.closing(S3Server("minio", fast_folder, tls=True)))
    sidecar = serve(store=f"s3://{server.bucket()}", env=server.env)
    sidecar.client().save(1, weights(1, MEGABYTES)).wait()
    assert workers_of(sidecar)
    check_restore(sidecar, 1)
    distrusting = {name: value for name, value in server.env.items() if name != "AWS_CA_BUNDLE"}
    refused = cli(
        "ls",
        "run",
        "--store",
        sidecar.store,
        env=distrusting | {"AWS_MAX_ATTEMPTS": "1", "AWS_CA_BUNDLE": certifi.where()},
    )
    assert "certificate is not accepted (self-signed certificate). Set AWS_CA_BUNDLE" in refused.stderr


@pytest.mark.slow
def test_slow_connections_bring_many_more_than_eight(serve_s3, proxy):
    """No upload ends until there are 16 at once."""
    crowd, sidecar = Crowd(proxy, PUTS, 16), serve_s3()
    sidecar.client().save(1, weights(1, 96)).wait()
    crowd.fault.lift()
    assert crowd.most >= 16


@pytest.mark.slow
def test_the_cap_on_connections_holds_both_ways(serve_s3, proxy):
    sidecar, hold = serve_s3("--max-connections", "3"), proxy.hold(PUTS)
    save = sidecar.client().save(1, weights(1, MEGABYTES))
    eventually(lambda: hold.fired >= 3)
    assert sidecar.get("/v1/status")["transfers"]["upload_connections"] == hold.fired == 3
    hold.lift()
    save.wait()
    crowd = Crowd(proxy, GETS, 3)
    check_restore(sidecar, 1)
    assert crowd.most == 3


@pytest.mark.slow
def test_the_cap_on_bandwidth_holds_both_ways_for_a_folder_too(serve):
    """A busy machine only makes it slower. The first 4 MiB go at once."""
    sidecar, least = serve("--max-bandwidth", "40MiB/s"), (MEGABYTES - 4) / 40
    began = time.monotonic()
    sidecar.client().save(1, weights(1, MEGABYTES)).wait()
    assert time.monotonic() - began > least
    assert sidecar.get("/v1/status")["store"]["upload_bytes_per_second"] <= 40 << 20
    ckpt, began = sidecar.restart(wipe=True).client(), time.monotonic()
    loaded = ckpt.load()
    assert time.monotonic() - began > least
    assert_same(loaded, weights(1, MEGABYTES))


@pytest.mark.slow
def test_a_store_that_asks_for_less_gets_fewer_connections(serve_s3, proxy):
    sidecar = serve_s3(env={"AWS_MAX_ATTEMPTS": "5"})
    slow_down = proxy.inject(PUTS, (503, "SlowDown"))
    save = sidecar.client().save(1, weights(1, MEGABYTES))
    eventually(lambda: slow_down.fired and sidecar.get("/v1/status")["transfers"]["upload_connections"] == 2)
    slow_down.lift()
    save.wait()
    check_restore(sidecar, 1)


@pytest.mark.slow
def test_workers_that_are_killed_again_and_again_lose_nothing(serve_s3, proxy):
    sidecar, hold, killed = serve_s3(), proxy.hold(PUTS), set()
    save = sidecar.client().save(1, weights(1, MEGABYTES))
    # At last the sidecar's own threads take over.
    while eventually(lambda: hold.fired) and (alive := {worker.pid for worker in workers_of(sidecar)} - killed):
        os.kill(pid := alive.pop(), signal.SIGKILL)
        killed.add(pid)
        eventually(lambda: sidecar.log.count("a transfer worker has ended") == len(killed))
        sidecar.get("/v1/status")
    hold.lift()
    save.wait()
    assert len(killed) >= 2
    check_restore(sidecar, 1)


@pytest.mark.slow
def test_a_worker_that_dies_in_a_restore_is_replaced(serve_s3, proxy):
    sidecar = serve_s3()
    sidecar.client().save(1, weights(1, MEGABYTES)).wait()

    def kill(request):
        if death.fired == 1:
            workers_of(sidecar)[0].kill()

    death = proxy.inject(GETS, rewrite=kill, when=Crowd._is_large)
    check_restore(sidecar, 1)
    death.lift()
    assert "a transfer worker has ended" in sidecar.log


@pytest.mark.slow
def test_a_signal_to_all_processes_leaves_the_drain_its_workers(serve_s3, proxy):
    sidecar, hold = serve_s3("--drain-grace", "0"), proxy.hold(PUTS)
    sidecar.client().save(1, weights(1, MEGABYTES)).wait("buffered")
    eventually(lambda: hold.fired)
    workers = workers_of(sidecar)
    for pid in (*(worker.pid for worker in workers), sidecar.process.pid):
        os.kill(pid, signal.SIGTERM)
    hold.lift()
    assert sidecar.process.wait() == 0
    assert "worker has ended" not in sidecar.log
    assert workers
    eventually(lambda: not any(is_running(worker.pid) for worker in workers))
    assert_same(sidecar.start().client().load(), weights(1, MEGABYTES))
    assert cli("verify", "run", "--store", sidecar.store, env=sidecar.env).returncode == 0


@pytest.mark.slow
def test_workers_end_with_a_sidecar_that_is_killed_and_the_next_one_flushes(serve_s3, proxy):
    sidecar, hold = serve_s3(), proxy.hold(PUTS)
    save = sidecar.client().save(1, weights(1, MEGABYTES))
    eventually(lambda: hold.fired)
    (worker,) = workers_of(sidecar)
    sidecar.restart()
    eventually(lambda: not is_running(worker.pid))
    hold.lift()
    save.wait()
    check_restore(sidecar, 1)


@pytest.mark.parametrize(
    ("kind", "damage"), [("folder", "cut short"), ("moto", "flipped"), ("minio", "flipped"), ("minio", "cut short")]
)
def test_a_slot_that_is_damaged_after_its_seal_never_becomes_durable(serve, request, tmp_path, kind, damage):
    """MinIO checks the checksum from the seal, and moto only repeats it."""
    server = None if kind == "folder" else request.getfixturevalue(kind)
    sidecar = serve(store=f"s3://{server.bucket()}", env=server.env) if server else serve()
    ckpt = sidecar.client(persist_every=3600)
    ckpt.save(1, weights(1)).wait()
    save = ckpt.save(2, weights(2, MEGABYTES))
    save.wait("buffered")
    with open(max(sidecar.slots(), key=os.path.getsize), "r+b") as slot:
        if damage == "flipped":
            os.pwrite(slot.fileno(), bytes([os.pread(slot.fileno(), 1, 30 << 20)[0] ^ 1]), 30 << 20)
        else:
            slot.truncate(30 << 20)
    with pytest.raises(ckptd.Corrupt, match="is damaged"):
        save.wait()
    assert workers_of(sidecar)
    assert sidecar.restart(wipe=True).client().get().step == 1


@pytest.mark.slow
def test_bytes_that_change_on_their_way_to_the_store_are_sent_again(serve, minio, cleanup):
    proxy, turns = cleanup.enter_context(contextlib.closing(Proxy(minio))), itertools.count()
    sidecar = serve(store=f"s3://{minio.bucket()}", env=proxy.env)

    def flip(request):
        request.body = bytes([request.body[0] ^ 1]) + request.body[1:]

    garbling = proxy.inject(PUTS, rewrite=flip, when=lambda request: len(request.body) > 1 << 20 and next(turns) < 2)
    sidecar.client().save(1, weights(1, MEGABYTES)).wait()
    garbling.lift()
    check_restore(sidecar, 1)


@pytest.mark.slow
@pytest.mark.parametrize("compress", [False, True])
def test_a_window_with_a_wrong_chunk_is_filled_again_and_lasting_damage_is_named(serve_s3, proxy, transport, compress):
    serve_s3().client(compress=compress).save(1, weights(1, 12)).wait()
    ckpt = serve_s3().client(transport=transport)

    def flip(request, status, headers, body):
        return status, headers, body[:-1] + bytes([body[-1] ^ 1])

    turns = itertools.count()
    once = proxy.inject(GETS, answer=flip, when=lambda request: Crowd._is_large(request) and not next(turns))
    assert_same(ckpt.load(), weights(1, 12))
    once.lift()
    always = proxy.inject(GETS, answer=flip, when=Crowd._is_large)
    with pytest.raises(ckptd.Corrupt, match=r"\.pack is damaged"):
        ckpt.load(1)
    always.lift()


@pytest.mark.slow
def test_a_restore_needs_no_room_in_the_buffer(serve_s3, transport):
    serve_s3().client().save(1, weights(1, MEGABYTES)).wait()
    for size in ("1Mi", "20Mi"):
        sidecar = serve_s3("--buffer-size", size)
        assert_same(sidecar.client(transport=transport).load(), weights(1, MEGABYTES))
        assert sum(map(os.path.getsize, sidecar.windows())) <= 1 << 20
