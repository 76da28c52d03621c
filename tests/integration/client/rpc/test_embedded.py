"""The sidecar that a client starts for itself."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import ckptd
from support.processes import cli_json, die, eventually, is_running
from support.states import assert_same, weights


def save_and_die(store):
    ckptd.Checkpointer("run", store=store).save(1, weights(1)).wait("buffered")
    die()


def test_it_outlives_a_killed_trainer(embedded, launch):
    store = embedded()
    assert launch(save_and_die, store).wait() == -signal.SIGKILL
    state = weights(0)
    with ckptd.Checkpointer("run", store=store + "/") as ckpt:
        assert ckpt.restore(state).source == "memory"
    assert_same(state, weights(1))


def test_it_exits_when_idle_and_leaves_no_memory(embedded, monkeypatch, tmp_path):
    monkeypatch.setenv("CKPTD_IDLE_EXIT", "1s")
    monkeypatch.chdir(tmp_path)
    embedded(tmp_path / "checkpoints")
    with ckptd.Checkpointer("run") as ckpt:
        ckpt.save(1, weights(1))
        status = cli_json("status")
    eventually(lambda: not is_running(status["pid"]))
    assert status["embedded"]
    assert not Path(status["buffer"]["folder"]).parent.exists()
    assert cli_json("show", "run")["step"] == 1


def test_the_client_restarts_it(embedded, transport):
    store = embedded()
    with ckptd.Checkpointer("run", store=store, transport=transport) as ckpt:
        first = ckpt.save(1, weights(1))
        pid = cli_json("status", "--store", store)["pid"]
        os.kill(pid, signal.SIGKILL)
        second = ckpt.save(2, weights(2))
        assert (first.wait().step, second.wait().step) == (1, 2)
        assert cli_json("status", "--store", store)["pid"] != pid


def save_together(store):
    with ckptd.Checkpointer("run", store=store) as ckpt:
        return ckpt.save(1, weights(dist.get_rank())).wait().world_size


@pytest.mark.slow
def test_ranks_that_start_at_once_share_one(embedded, launch):
    assert launch(save_together, embedded(), ranks=3, fresh=True).results() == [3, 3, 3]


def test_a_bad_setting_is_named(embedded, monkeypatch):
    monkeypatch.setenv("CKPTD_BUFFER_SIZE", "lots")
    with pytest.raises(ckptd.Unavailable, match="did not start: --buffer-size: 'lots' is not a size"):
        ckptd.Checkpointer("run", store=embedded()).restore({})


def test_corrected_credentials_take_effect(embedded, minio, monkeypatch):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    store = embedded(f"s3://{minio.bucket()}")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(ckptd.Unavailable, match="403"), ckptd.Checkpointer("run", store=store) as ckpt:
        ckpt.restore({})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.env["AWS_SECRET_ACCESS_KEY"])
    with ckptd.Checkpointer("run", store=store) as ckpt:
        assert ckpt.restore({}) is None


def test_it_buffers_on_disk_where_shared_memory_is_tiny(embedded):
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*isolated, mount], check=False).returncode:
        pytest.skip("needs a mount namespace")
    script = (
        "import sys, ckptd, torch; "
        "print(ckptd.Checkpointer('run', store=sys.argv[1]).save(1, {'w': torch.ones(2**25)}).wait().status)"
    )
    # The sidecar removes its socket as it exits.
    shell = f'{mount} && "$@" && while ls /dev/shm/ckptd-* >/dev/null 2>&1; do sleep 0.1; done'
    command = [*isolated, shell, "sh", sys.executable, "-c", script, embedded()]
    env = os.environ | {"CKPTD_IDLE_EXIT": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=True)
    assert done.stdout == "durable\n"
    assert "buffered on disk" in done.stderr
