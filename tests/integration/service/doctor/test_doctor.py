import itertools
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from ckptd_service.stores import open_store
from support.processes import BIN, cli, eventually


def findings(*args, env=None, prefix=()):
    if prefix:
        command = [*prefix, BIN / "ckptd", "doctor", "--json", *args]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    else:
        done = cli("doctor", "--json", *args, env=env)
    found = {f["check"]: f"{f['verdict']}: {f['message']} {f['remedy']}" for f in json.loads(done.stdout)}
    assert done.returncode == any(said.startswith("failed") for said in found.values()), done.stderr
    return found


@pytest.mark.parametrize("any_store", ["folder", "s3", "gcs", "azurite"], indirect=True)
def test_a_sound_set_up_passes_and_is_left_as_it_was(any_store):
    url, env = any_store
    found = findings("--store", url, "--buffer-size", "64Mi", "--checkpoint-size", "20 MB", env=env)
    assert {check: said[:2] for check, said in found.items()} == dict.fromkeys(
        ["transport", "buffer", "memory", "fit", "stall", "store", "store speed"], "ok"
    )
    assert "holds 3 checkpoints of 19.1 MiB. A save goes to memory." in found["fit"]
    os.environ.update(env)
    assert open_store(url.removesuffix("/some/prefix")).list("") == {}
    assert not Path(url).exists()


def test_the_way_of_a_large_checkpoint_and_its_stall(tmp_path):
    small = "--store", tmp_path / "store", "--buffer-size", "8Mi", "--checkpoint-size", "28Mi"
    found = findings(*small, "--spill-dir", tmp_path / "spill", "--spill-size", "100Mi")
    assert found["spill"].startswith(f"ok: 100.0 MiB in {tmp_path}/spill")
    assert "0 checkpoints of 28.0 MiB, and the spill folder 3. A save goes to the spill folder." in found["fit"]
    assert "at the disk's own" in found["stall"]
    assert not list(tmp_path.iterdir())
    found = findings(*small, "--max-bandwidth", "40MiB/s")
    assert re.match(r"warning: .* written through, and waits for the store.*--spill-dir", found["fit"])
    # The cap makes it half a second or more, on any machine.
    assert float(re.match(r"ok: about ([\d.]+) s, until the store has all but 8\.0 MiB", found["stall"])[1]) > 0.4


@pytest.mark.parametrize(
    ("calls", "action"),
    [("list-type", "ListBucket"), ("^PUT", "PutObject"), ("^GET [^?]*$", "GetObject"), ("^POST", "DeleteObject")],
)
def test_a_missing_permission_is_named(s3, proxy, calls, action):
    refusal = proxy.refuse(calls)
    assert f"Allow s3:{action} on" in findings("--store", f"s3://{s3.bucket()}/runs", env=proxy.env)["store"]
    refusal.lift()


@pytest.mark.slow
def test_a_running_sidecar_is_judged_by_its_own_buffer(serve):
    sidecar = serve("--buffer-size", "64Mi")
    found = findings("--address", sidecar.address, "--checkpoint-size", "40Mi")
    assert found["transport"].startswith("ok: shared memory")
    assert found["fit"].startswith("warning: the buffer holds 1 checkpoint")
    assert found["store"].startswith("skipped")
    (sidecar.buffer / "ckptd.probe").write_text("another host's file at the same path")
    found = findings("--address", sidecar.address, "--store", sidecar.store + "-typo", "--checkpoint-size", "70M")
    assert found["transport"].startswith("warning: the gRPC stream")
    assert (found["sidecar"][:6], found["fit"][:6]) == ("failed", "warnin")
    sidecar.kill()
    assert "Fix: Start `ckptd serve` there" in cli("doctor", "--address", sidecar.address).stdout


@pytest.mark.slow
def test_the_buffer_is_held_against_its_mount_and_its_cgroup(tmp_path):
    """In a mount namespace, with a small volume that is half full, and a cgroup's files."""
    if subprocess.run(["unshare", "--mount", "true"], check=False, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = f"""
        mount -t tmpfs -o size=600m none {tmp_path} && fallocate -l 300m {tmp_path}/other
        mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory
        echo 500000000 | tee /sys/fs/cgroup/memory.max > /sys/fs/cgroup/memory/memory.limit_in_bytes
        exec "$@"
    """
    confined = {"prefix": ["unshare", "--mount", "sh", "-ec", script, "sh"]}
    places = ["--store", tmp_path / "store", "--buffer-dir", tmp_path / "buffer"]
    found = findings(*places, "--buffer-size", "400Mi", **confined)
    assert "has room for 300.0 MiB. Enlarge the volume" in found["buffer"]
    assert found["memory"].startswith("failed: the sidecar may use 476.8 MiB")
    assert "the kernel would kill it" in findings(*places, "--buffer-size", "550Mi", **confined)["settings"]


@pytest.mark.slow
@pytest.mark.parametrize("running", [False, True])
def test_a_flush_is_held_against_the_grace_period_under_the_caps(serve, tmp_path, running):
    """At the cap the flush takes two seconds or more, on any machine."""
    store, cap = tmp_path / "store", ["--max-bandwidth", "20MiB/s"]
    where = ["--address", serve(*cap).address] if running else cap
    said = findings("--store", store, *where, "--checkpoint-size", "44Mi", "--grace-period", "1.5s")["store speed"]
    assert said.startswith("warning")
    assert "does not fit the grace period of 1.5 s" in said
    assert "with 1 worker" in said
    assert "under a cap of 20.0 MiB/s" in said
    assert "aise the grace period to" in said
    assert not list(store.rglob("*.pack"))


def test_the_speed_is_measured_within_the_cap_on_connections(s3, proxy):
    store = f"s3://{s3.bucket()}/runs"
    said = findings("--store", store, "--max-connections", "2", "--checkpoint-size", "40Mi", env=proxy.env)
    assert "on 2 connections up" in said["store speed"]
    assert "fits the drain's timeout of 300 s" in said["store speed"]


def test_a_store_that_fails_under_load_is_reported_and_left_clean(s3, proxy):
    bucket, puts = s3.bucket(), itertools.count()
    refusal = proxy.inject(r"^PUT .*\.pack$", (403, "QuotaExceeded"), when=lambda _: next(puts) >= 3)
    assert "QuotaExceeded" in findings("--store", f"s3://{bucket}/runs", env=proxy.env)["store"]
    refusal.lift()
    assert s3.client.list_objects_v2(Bucket=bucket)["KeyCount"] == 0


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--grace-period", "30s"], "needs --checkpoint-size"),
        (["--grace-period", "soon"], "'soon'"),
        (["--max-bandwidth", "10G"], "bits or bytes"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_tried(tmp_path, args, said):
    done = cli("doctor", "--store", tmp_path, *args)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr


def test_a_drain_that_ends_before_the_grace_period_is_named(tmp_path):
    limits = "--max-bandwidth", "20MiB/s", "--drain-timeout", "0.5s", "--grace-period", "1h"
    said = findings("--store", tmp_path, "--checkpoint-size", "20Mi", *limits)["store speed"]
    assert "does not fit the drain's timeout of 0.5 s" in said
    assert "aise the sidecar's --drain-timeout to" in said


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, *(n for n in (signal.SIGTERM, signal.SIGHUP))])
def test_a_signal_in_the_middle_leaves_nothing_in_the_store(s3, proxy, cleanup, number):
    bucket, puts = s3.bucket(), itertools.count()
    hold = proxy.inject(r"^PUT .*\.pack$", when=lambda _: next(puts) >= 2)
    command = [BIN / "ckptd", "doctor", "--store", f"s3://{bucket}"]
    doctor = cleanup.enter_context(subprocess.Popen(command, env=os.environ | proxy.env, stderr=subprocess.PIPE))
    cleanup.callback(doctor.kill)
    eventually(lambda: hold.fired and s3.client.list_objects_v2(Bucket=bucket)["KeyCount"])
    doctor.send_signal(number)
    hold.lift()
    assert (doctor.communicate()[1], doctor.returncode) == (b"", 130)
    assert s3.client.list_objects_v2(Bucket=bucket)["KeyCount"] == 0
