import json
import subprocess
from pathlib import Path

import pytest

from support.processes import BIN, cli


def findings(*args, env=None, prefix=()):
    if prefix:
        command = [*prefix, BIN / "ckptd", "doctor", "--json", *args]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    else:
        done = cli("doctor", "--json", *args, env=env)
    found = {f["check"]: f"{f['verdict']}: {f['message']} {f['remedy']}" for f in json.loads(done.stdout)}
    assert done.returncode == any(said.startswith("failed") for said in found.values()), done.stderr
    return found


def test_a_sound_set_up_passes_and_is_left_as_it_was(any_store, request):
    url, env = any_store
    found = findings("--store", url, "--buffer-size", "64Mi", "--checkpoint-size", "20 MB", env=env)
    assert {check: said[:2] for check, said in found.items()} == dict.fromkeys(
        ["transport", "buffer", "memory", "fit", "store", "store speed"], "ok"
    )
    assert "holds 3 checkpoints" in found["fit"]
    if url.startswith("s3://"):
        server = request.getfixturevalue(request.node.callspec.id)
        assert server.client.list_objects_v2(Bucket=url.split("/")[2])["KeyCount"] == 0
    else:
        assert not Path(url).exists()


@pytest.mark.parametrize(
    ("calls", "action"),
    [("list-type", "ListBucket"), ("^PUT", "PutObject"), ("^GET [^?]*$", "GetObject"), ("^POST", "DeleteObject")],
)
def test_a_missing_permission_is_named(s3, proxy, calls, action):
    refusal = proxy.refuse(calls)
    assert f"Allow s3:{action} on" in findings("--store", f"s3://{s3.bucket()}/runs", env=proxy.env)["store"]
    refusal.lift()


def test_a_running_sidecar_is_judged_by_its_own_buffer(serve):
    sidecar = serve("--buffer-size", "64Mi")
    found = findings("--address", sidecar.address, "--checkpoint-size", "40Mi")
    assert found["transport"].startswith("ok: shared memory")
    assert found["fit"].startswith("warning: the buffer holds 1 checkpoint")
    assert found["store"].startswith("skipped")
    (sidecar.buffer / "ckptd.probe").write_text("another host's file at the same path")
    found = findings("--address", sidecar.address, "--store", sidecar.store + "-typo", "--checkpoint-size", "1G")
    assert found["transport"].startswith("warning: the gRPC stream")
    assert (found["sidecar"][:6], found["fit"][:6]) == ("failed", "failed")
    sidecar.kill()
    assert "Fix: Start `ckptd serve` there" in cli("doctor", "--address", sidecar.address).stdout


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
