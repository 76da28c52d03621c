"""One suite for a folder, moto, MinIO, SeaweedFS, Azurite and an emulator of Google Cloud Storage."""

import collections
import contextlib
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

import ckptd
from ckptd_service.errors import Corrupt, NotFound, StoreError
from ckptd_service.stores import Body, open_store
from support.processes import cli_json
from support.s3 import CREDENTIALS, Proxy
from support.states import assert_same, weights


def opened(url, env, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    return open_store(url)


@pytest.fixture
def store(any_store, monkeypatch):
    return opened(*any_store, monkeypatch)


def test_put_replaces_and_get_returns(store):
    parts = [os.urandom(100_000), memoryview(os.urandom(7))]
    store.put("a/é <b> +%20?#", Body.of(b"old"))
    store.put("a/é <b> +%20?#", Body(100_007, lambda: iter(parts)))
    assert store.get("a/é <b> +%20?#") == b"".join(parts)
    assert store.list("a/") == {"é <b> +%20?#": 100_007}


def test_names_that_some_stores_dislike_stay_apart(store):
    names = ["v1", "v1.", "v1..", "v1%2E", "%.", "\ue000", "\ufdd0 ", "a+b", "A+B", "a b", "🙂"]
    for name in names:
        store.put(f"{name}/{name}", Body.of(name.encode()))
    assert list(store.folders("")) == sorted(names)
    for name in names:
        assert (store.list(f"{name}/"), store.get(f"{name}/{name}")) == ({name: len(name.encode())}, name.encode())
    store.delete([f"{name}/{name}" for name in names])
    assert store.list("") == {}


def test_ranges_are_short_at_the_end(store):
    store.put("key", Body.of(b"0123456789"))
    into = memoryview(bytearray(4))
    assert (store.read_into("key", 2, into), bytes(into)) == (4, b"2345")
    assert (store.read_into("key", 8, into), bytes(into[:2])) == (2, b"89")
    assert store.read_into("key", 20, into) == store.read_into("key", 10, into) == 0
    store.put("key", Body.of(b""))
    assert (store.get("key"), store.read_into("key", 0, into)) == (b"", 0)


def test_a_listing_may_start_late(store):
    for key in ("a/1", "a/2", "a/20", "a/c/3", "b"):
        store.put(key, Body.of(b""))
    assert {"2", "20", "c/3"} <= store.list("a/", "19").keys() <= {"1", "2", "20", "c/3"}
    assert "1" not in store.list("a/", "19") or not store.url.startswith("s3:")


def test_missing_objects(store):
    with pytest.raises(NotFound):
        store.get("a/b")
    with pytest.raises(NotFound):
        store.read_into("a/b", 0, memoryview(bytearray(1)))
    assert (store.list("a/"), list(store.folders(""))) == ({}, [])
    store.delete(["a/b"])


@pytest.mark.slow
def test_listing_and_deleting_go_past_one_page(store):
    keys = [f"run/{number % 3}/{number}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.put(key, Body.of(b"x")), [*keys, "run-2/other"]))
    assert sorted(f"run/{key}" for key in store.list("run/")) == sorted(keys)
    assert list(store.folders("")) == ["run", "run-2"]
    store.delete(keys[1:])
    assert (store.list("run/"), store.list("run-2/")) == ({"0/0": 1}, {"other": 1})


def test_a_put_that_fails_midway_leaves_the_old_object(store):
    def parts():
        yield b"new"
        raise Corrupt("the slot is damaged")

    store.put("a/key", Body.of(b"old"))
    with pytest.raises(Corrupt):
        store.put("a/key", Body(6, parts))
    assert (store.get("a/key"), store.list("a/")) == (b"old", {"key": 3})


def test_the_store_alone_restores(any_store, serve):
    url, env = any_store
    sidecar = serve(store=url, env=env)
    with sidecar.client() as ckpt:
        ckpt.save(1, weights(1))
        ckpt.save(2, weights(2, 9), tags=["big"], metrics={"loss": 0.25})
    sidecar.restart(wipe=True)
    state = weights(0, 9)
    found = sidecar.client().restore(state)
    assert (found.step, found.source, found.tags, found.metrics) == (2, "store", ("big",), {"loss": 0.25})
    assert_same(state, weights(2, 9))
    assert [c["step"] for c in cli_json("ls", "run", "--store", url + "/", env=env)] == [1, 2]


def corrupt_body(request):
    request.body = bytes([request.body[0] ^ 1]) + request.body[1:]


def ignore_crc(request):
    del request.headers["x-amz-checksum-crc32"]


def test_the_server_rejects_bytes_that_changed_on_the_way(minio, monkeypatch):
    with contextlib.closing(Proxy(minio)) as proxy:
        store = opened(f"s3://{minio.bucket()}", proxy.env | {"AWS_MAX_ATTEMPTS": "1"}, monkeypatch)
        fault = proxy.inject("^PUT", rewrite=corrupt_body)
        with pytest.raises(StoreError):
            store.put("key", Body.of(b"data"))
        fault.lift()
        assert store.list("") == {}


@pytest.mark.parametrize(
    "how", [{"rewrite": ignore_crc}, {"error": (501, "NotImplemented")}], ids=["ignored", "refused"]
)
def test_a_server_without_crc32_gets_md5(moto, monkeypatch, how):
    with contextlib.closing(Proxy(moto)) as proxy:
        store = opened(f"s3://{moto.bucket()}", proxy.env, monkeypatch)
        crc = proxy.inject("^PUT", when=lambda request: "x-amz-checksum-crc32" in request.headers, **how)
        md5 = proxy.inject("^PUT", when=lambda request: "Content-MD5" in request.headers, rewrite=lambda request: None)
        for key in ("first", "second"):
            store.put(key, Body.of(b"data"))
        assert (crc.fired, md5.fired, store.get("first")) == (1, 2, b"data")


def test_the_same_bytes_arrive_through_a_flaky_store(serve_s3, proxy):
    chance, refusals = random.Random(0), collections.Counter()

    def is_busy(request):
        # A flush is tried again for ever, but a read rightly fails after its three tries.
        key = request.line, request.headers["Range"]
        if chance.random() >= 0.3 or (request.command == "GET" and refusals[key] >= 2):
            return False
        refusals[key] += 1
        return True

    busy = proxy.inject("", (503, "SlowDown"), when=is_busy)
    expired = proxy.inject("^PUT .*pack", (400, "ExpiredToken"), when=lambda request: not expired.fired)
    sidecar = serve_s3(env={"AWS_MAX_ATTEMPTS": "3"})
    with sidecar.client(timeout=120) as ckpt:
        for step in (1, 2):
            ckpt.save(step, weights(step, 20))
    sidecar.restart(wipe=True)
    assert_same(sidecar.client(timeout=120).load(), weights(2, 20))
    assert busy.fired > 3
    assert expired.fired


@pytest.mark.slow
def test_an_upload_outlasts_a_slow_link(minio, monkeypatch):
    with contextlib.closing(Proxy(minio)) as proxy:
        store = opened(f"s3://{minio.bucket()}", proxy.env | {"AWS_MAX_ATTEMPTS": "1"}, monkeypatch)
        proxy.rate, data = 1 << 20, os.urandom(20 << 20)
        store.put("key", Body.of(data))
        assert store.get("key") == data


def test_credentials_that_are_late_are_no_refusal(minio, monkeypatch, tmp_path):
    keys, config = tmp_path / "keys.json", tmp_path / "config"
    config.write_text(f"[default]\ncredential_process = cat {keys}\n")
    env = {"AWS_ENDPOINT_URL": minio.env["AWS_ENDPOINT_URL"], "AWS_CONFIG_FILE": str(config), "AWS_MAX_ATTEMPTS": "1"}
    store = opened(f"s3://{minio.bucket()}", env, monkeypatch)
    # So close to their end that each call renews them.
    expiry = datetime.now(timezone.utc) + timedelta(minutes=5)
    given = dict(zip(("AccessKeyId", "SecretAccessKey"), CREDENTIALS.values(), strict=True))
    for cause in ("refused", "busy"):
        with pytest.raises(StoreError, match="credentials") as raised:
            store.list("")
        assert raised.value.cause == cause
        keys.write_text(json.dumps(given | {"Version": 1, "Expiration": expiry.isoformat()}))
        assert store.list("") == {}
        keys.unlink()


def test_one_refusal_after_an_outage_raises_nothing(serve_s3, proxy):
    outage = proxy.inject("^PUT .*pack", (400, "Throttling"), when=lambda request: outage.fired < 5)
    refusal = proxy.inject("^PUT .*pack", (403, "AccessDenied"), when=lambda request: not refusal.fired)
    ckpt = serve_s3(env={"AWS_MAX_ATTEMPTS": "1"}).client(timeout=120)
    assert ckpt.save(1, weights(1)).wait().status == "durable"
    assert (outage.fired, refusal.fired) == (5, 1)


def test_a_folder_that_another_sweeper_removes_is_no_error(tmp_path, monkeypatch):
    folder, real_scandir = tmp_path / "run" / "data", os.scandir
    folder.mkdir(parents=True)

    def scandir(path):
        if os.fspath(path).rstrip("/") == str(folder) and folder.exists():
            folder.rmdir()
            removed.append(path)
        return real_scandir(path)

    removed = []
    monkeypatch.setattr(os, "scandir", scandir)
    open_store(str(tmp_path)).discard_partial("run/data/")
    assert removed


def test_a_store_that_was_emptied_is_a_new_run(serve, tmp_path):
    sidecar = serve()
    with sidecar.client() as ckpt:
        ckpt.save(5, weights(1))
    shutil.rmtree(tmp_path / "store")
    (tmp_path / "store").mkdir()
    with sidecar.client() as ckpt:
        assert ckpt.restore({}) is None
        ckpt.save(1, weights(2))
    assert [checkpoint.step for checkpoint in sidecar.client().checkpoints()] == [1]


def test_a_folder_that_cannot_be_written(serve, tmp_path):
    sidecar = serve()
    ckpt = sidecar.client()
    ckpt.restore({})
    (tmp_path / "store").write_text("a file in the folder's place")
    save = ckpt.save(1, weights(1))
    with pytest.raises(ckptd.Unavailable, match=r"step 1 is buffered, but not durable: can't write .*Not a directory"):
        save.wait()
    (tmp_path / "store").unlink()
    sidecar.restart()
    assert_same(sidecar.client().load(), weights(1))
