"""deploy/slurm.sbatch on one node, with stand-ins for Slurm's commands that signal as proctrack/cgroup does."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import types
from pathlib import Path

import psutil
import pytest

import ckptd
from support.processes import PATIENCE, ROOT, cli_json, eventually
from support.states import weights

# A step is a file with its name and its task's process id. Only that process gets a signal, and none of its children.
# Once it has ended, they are killed.
COMMANDS = {
    "srun": """
        while [[ $1 == --* ]]; do [[ $1 == --job-name=* ]] && name=${1#*=}; shift; done
        SLURM_NODEID=0 setsid "$@" &
        echo "$name $!" > "steps/$name"
        wait $!
        status=$?
        rm "steps/$name"
        kill -KILL -- -$! 2>/dev/null
        exit $status
    """,
    "squeue": "if mkdir was-busy 2>/dev/null; then exit 1; fi; cat steps/* 2>/dev/null; true",
    "scancel": 'kill "-${1#--signal=}" "${@:2}"',
    "scontrol": "echo 127.0.0.1",
    # The test is the trainer, and says with what status this ends.
    "torchrun": 'touch training; until [ -s status ]; do sleep 0.05; done; exit "$(cat status)"',
}


@pytest.fixture
def job(tmp_path, cleanup, monkeypatch, spills):
    """A job in training, whose last save is only in the buffer."""
    for folder in ("bin", "steps", "store"):
        (tmp_path / folder).mkdir()
    for name, text in COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    number, store = str(secrets.randbits(40)), tmp_path / "store"
    buffer = Path(f"/dev/shm/ckptd-job-{number}")
    cleanup.callback(shutil.rmtree, buffer, ignore_errors=True)
    monkeypatch.setenv("CKPTD_TOKEN", "the-secret-token")
    env = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "SLURM_JOB_ID": number}
    env |= {"SLURM_JOB_NODELIST": "node", "SLURM_CPUS_ON_NODE": "1", "SLURM_JOB_NUM_NODES": "1"}
    env |= {"CKPTD_STORE": str(store), "CKPTD_BUFFER_SIZE": "256Mi", "CKPTD_DRAIN_GRACE": "0s"}
    env |= {"CKPTD_BUFFER_SIZE": "1Mi", "CKPTD_SPILL_DIR": str(tmp_path / "local disk")} if spills else {}
    script = subprocess.Popen(["bash", ROOT / "deploy" / "slurm.sbatch", "train.py"], cwd=tmp_path, env=env)

    @cleanup.callback
    def end():
        if script.poll() is None:
            for process in [*psutil.Process(script.pid).children(recursive=True), script]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            script.wait()

    eventually(lambda: (tmp_path / "training").exists() or script.poll() is not None)
    ckpt = ckptd.Checkpointer("run", address=f"unix:{buffer}/grpc.sock", persist_every="1h")
    cleanup.enter_context(contextlib.suppress(ckptd.CkptdError))
    cleanup.callback(ckpt.close, timeout=0)
    ckpt.save(1, weights(1), persist=True).wait()
    ckpt.save(2, weights(2)).wait("buffered")
    assert cli_json("show", "run", "--store", store)["step"] == 1
    assert bool(list(tmp_path.glob(f"local disk/ckptd-job-{number}/*.slot"))) == spills

    def task(name):
        return psutil.Process(int((tmp_path / "steps" / name).read_text().split()[1]))

    return types.SimpleNamespace(script=script, folder=tmp_path, store=store, buffer=buffer, task=task)


def end_training(job):
    (job.folder / "status").write_text("0")


def warn_of_the_time_limit(job):
    job.script.send_signal(signal.SIGUSR1)


def cancel(job):
    for process in (job.task("ckptd"), job.task("train"), job.script):
        process.terminate()


def kill_the_sidecar_as_training_fails(job):
    (sidecar,) = job.task("ckptd").children()
    sidecar.kill()
    (job.folder / "status").write_text("7")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "status", "spills"),
    [
        (end_training, 0, False),
        (warn_of_the_time_limit, 143, True),
        (cancel, 143, False),
        (kill_the_sidecar_as_training_fails, 7, True),
    ],
)
def test_the_job_drains_and_ends(job, event, status):
    event(job)
    assert job.script.wait(PATIENCE) == status
    assert (job.folder / "was-busy").exists()
    assert cli_json("show", "run", "--store", job.store)["step"] == 2
    assert not job.buffer.exists()
    assert not list(job.folder.glob("local disk/*"))
