"""The sidecar that a client starts for itself."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch.distributed as dist

import ckptd
from ckptd._rpc import connection
from ckptd._rpc.embedded import Embedded
from ckptd_common import store_names
from ckptd_proto import places
from support.processes import cli, cli_json, die, error_of, eventually, is_running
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


def test_the_time_that_it_takes_to_start_is_not_taken_from_the_first_call(embedded, monkeypatch):
    clock, ensure = types.SimpleNamespace(monotonic=lambda: 0.0, sleep=time.sleep), Embedded.ensure

    def start_slowly(self):
        clock.monotonic = lambda: 59.0
        return ensure(self)

    monkeypatch.setattr(connection, "time", clock)
    monkeypatch.setattr(Embedded, "ensure", start_slowly)
    with contextlib.closing(connection.Sidecar(None, store_names.store_url(embedded()), timeout=60)) as sidecar:
        assert sidecar.call(lambda stub, options: options["timeout"]) == 60


def save_and_end(store, error):
    ckpt = ckptd.Checkpointer("run", store=store, persist_every="1h")
    for step in (1, 2):
        ckpt.save(step, weights(step))
    if error:
        raise RuntimeError(error)


CONTAINER = "unshare", "--map-current-user", "--pid", "--fork", "--mount-proc"


@pytest.mark.slow
def test_a_container_that_takes_it_along_loses_nothing_and_leaves_no_memory(embedded, launch):
    """As under `docker run --ipc=host`: the script is process 1, and /dev/shm is the host's."""
    if not shutil.which("unshare") or subprocess.run([*CONTAINER, "true"], check=False).returncode:
        pytest.skip("needs a process namespace")
    store = embedded()
    # In a container of its own, the test's process does not have the host's /dev/shm.
    env = {} if os.readlink("/proc/self/ns/ipc") == "ipc:[4026531839]" else {"SLURM_JOB_ID": "1"}
    job = launch(save_and_end, store, "diverged", prefix=CONTAINER, env=env)
    assert job.wait() == 1, job.output
    assert not places.home(store).exists()
    assert cli_json("show", "run", "--store", store)["step"] == 2
    assert "crashed" in cli("ls", "--store", store).stdout


@pytest.mark.slow
def test_a_slurm_job_that_ends_leaves_it_to_its_other_clients(embedded, launch):
    with ckptd.Checkpointer("other", store=(store := embedded())) as ckpt:
        ckpt.save(1, weights(1)).wait()
        pid = cli_json("status", "--store", store)["pid"]
        launch(save_and_end, store, "", fresh=True, env={"SLURM_JOB_ID": "1"}).results()
        assert cli_json("status", "--store", store)["pid"] == pid
        assert ckpt.restore(weights(0)).source == "memory"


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


@pytest.mark.slow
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


def test_a_quoted_store_is_the_store_and_the_log_says_where(embedded, monkeypatch, tmp_path, caplog):
    store = embedded()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CKPTD_STORE", f'"{store}"')
    with ckptd.Checkpointer("run") as ckpt:
        for _ in range(2):
            assert ckpt.restore({}) is None
        for step in (1, 2):
            ckpt.save(step, {})
    assert [line.endswith(f"to the folder {store}") for line in caplog.messages] == [True, True]
    assert cli_json("show", "run")["step"] == 2
    assert not list(tmp_path.glob('"*'))


def on_s3(embedded, minio, proxy, monkeypatch):
    for name, value in proxy.env.items():
        monkeypatch.setenv(name, value)
    return embedded(f"s3://{minio.bucket()}")


def save_twice_and_die(store, home):
    ckpt = ckptd.Checkpointer("run", store=store)
    ckpt.save(1, weights(1)).wait("buffered")
    shutil.rmtree(home)
    ckpt.save(2, weights(2)).wait("buffered")
    die()


def test_nothing_buffered_is_lost_when_its_folder_is_removed(embedded, minio, proxy, launch, monkeypatch):
    """logind does that when the user's last session ends."""
    store = on_s3(embedded, minio, proxy, monkeypatch)
    home, hold = places.home(store), proxy.hold()
    assert launch(save_twice_and_die, store, home).wait() == -signal.SIGKILL
    eventually((home / "grpc.sock").exists)
    with ckptd.Checkpointer("run", store=store) as ckpt:
        state = weights(0)
        assert ckpt.restore(state).source == "memory"
        assert_same(state, weights(2))
        ckpt.save(3, weights(3)).wait("buffered")
        hold.lift()
        eventually(lambda: [c.status for c in ckpt.checkpoints()] == ["durable"] * 3)
        assert_same(ckpt.load(1), weights(1))


@pytest.mark.slow
def test_one_whose_place_has_been_taken_leaves_the_other_alone(embedded, minio, proxy, monkeypatch):
    store = on_s3(embedded, minio, proxy, monkeypatch)
    with ckptd.Checkpointer("run", store=store) as ckpt:
        ckpt.save(1, weights(1))
    old, hold = cli_json("status", "--store", store)["pid"], proxy.hold()
    os.kill(old, signal.SIGSTOP)
    shutil.rmtree(places.home(store))
    with ckptd.Checkpointer("run", store=store) as ckpt:
        ckpt.restore({})
        ckpt.save(2, weights(2)).wait("buffered")
        files = sorted(places.home(store).rglob("*"))
        os.kill(old, signal.SIGCONT)
        eventually(lambda: not is_running(old))
        assert sorted(places.home(store).rglob("*")) == files
        eventually(lambda: hold.fired)
        hold.lift()


@pytest.mark.slow
def test_a_restarted_one_finds_the_buffer_of_the_last(embedded, minio, proxy, launch, monkeypatch, tmp_path):
    store, hold = on_s3(embedded, minio, proxy, monkeypatch), proxy.hold()
    assert launch(save_and_die, store, env={"CKPTD_BUFFER_DIR": str(tmp_path / "job-1")}).wait() == -signal.SIGKILL
    os.kill(pid := cli_json("status", "--store", store)["pid"], signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    monkeypatch.setenv("CKPTD_BUFFER_DIR", str(tmp_path / "job-2"))
    with ckptd.Checkpointer("run", store=store) as ckpt:
        assert ckpt.restore(weights(0)).source == "memory"
        eventually(lambda: hold.fired)
        hold.lift()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["reader", "trainer"])
def test_each_client_acts_with_its_own_credentials(embedded, minio, proxy, serve, cleanup, monkeypatch, first):
    store = on_s3(embedded, minio, proxy, monkeypatch)
    with serve(store=store).client() as ckpt:
        for step in (1, 2):
            ckpt.save(step, weights(step))
    # The reader signs for another region, which is how the proxy knows whom to refuse.
    denial = proxy.inject(
        "^(PUT|POST|DELETE)", (403, "AccessDenied"), lambda r: "readers" in r.headers["Authorization"]
    )

    def reader():
        with monkeypatch.context() as patch:
            patch.setenv("AWS_DEFAULT_REGION", "readers")
            (ckpt := cleanup.enter_context(ckptd.Checkpointer("run", store=store))).restore({})
        return ckpt

    def trainer():
        (ckpt := cleanup.enter_context(ckptd.Checkpointer("run", store=store))).restore({})
        return ckpt

    reading, training = (reader(), trainer()) if first == "reader" else (trainer(), reader())[::-1]
    assert training.save(3, weights(3)).wait().status == "durable"
    assert_same(reading.load(), weights(3))
    assert "403" in error_of(lambda: reading.delete(1))
    training.delete(1)
    denial.lift()


@pytest.mark.slow
def test_a_reader_whose_sidecar_was_replaced_keeps_its_own_credentials(embedded, minio, proxy, cleanup, monkeypatch):
    store = on_s3(embedded, minio, proxy, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_DEFAULT_REGION", "readers")
        reader = cleanup.enter_context(ckptd.Checkpointer("run", store=store))
        assert reader.checkpoints() == []
    denial = proxy.inject(
        "^(PUT|POST|DELETE)", (403, "AccessDenied"), lambda r: "readers" in r.headers["Authorization"]
    )
    with ckptd.Checkpointer("run", store=store) as trainer:
        for step in (1, 2):
            trainer.save(step, {}).wait()
        assert "403" in error_of(lambda: reader.delete(1))
    denial.lift()
