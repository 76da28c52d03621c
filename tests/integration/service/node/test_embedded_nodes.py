"""Two nodes under the real torchrun, each with an embedded sidecar."""

import os
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import ckptd
from support.processes import die, embedded_sidecars, eventually, free_port
from support.states import assert_same, weights

pytestmark = pytest.mark.slow

# A /dev/shm of its own makes each launcher a host of its own, and goes with its last process.
OWN_MEMORY = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2g none /dev/shm && exec "$@"', "-"]


@pytest.fixture
def on_two_nodes(embedded, launch, tmp_path):
    """Runs a function to its end, with the store as its first argument, and returns each rank's result."""
    if subprocess.run([*OWN_MEMORY, "true"], check=False).returncode:
        pytest.skip("this user can't make mount namespaces")
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    flags += ["--rdzv-id=job", "--local-addr=127.0.0.1"]

    def run(function, *args, restarts=0):
        agents = [
            launch(
                function,
                embedded(),
                *args,
                ranks=1,
                launcher=[*flags, f"--max-restarts={restarts}", f"--rdzv-conf=is_host={int(node == 0)}"],
                prefix=OWN_MEMORY,
                env={"CKPTD_BUFFER_DIR": str(tmp_path / f"buffer-{node}")},
            )
            for node in range(2)
        ]
        return [result for agent in agents for result in agent.results()]

    return run


def assert_both_leave(tmp_path):
    eventually(lambda: not embedded_sidecars(tmp_path))
    assert not list(tmp_path.glob("buffer-*/*/*"))


def elastic_training(store, survivor):
    """Rank 1 dies once."""
    rank = dist.get_rank()
    with ckptd.Checkpointer("run", store=store, replicas=1, persist_every=3600) as ckpt:
        state = {"w": ckptd.Replicated(torch.zeros(2**19)), "own": weights(0)}
        found = ckpt.restore(state)
        for step in range(found.step + 1 if found else 1, 7):
            state["w"].value.add_(step)
            state["own"] = weights(10 * step + rank)
            ckpt.save(step, state).wait("buffered")
            dist.barrier()
            if step == 3 and not found:
                if rank == 1:
                    die()
                if survivor == "is stopped":
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    signal.pause()
            dist.barrier()
            ckpt.should_stop(step)
        assert_same(ckpt.load(rank=1)["own"], weights(61))
    return found.step, found.source, state["w"].value.unique().tolist(), os.environ["TORCHELASTIC_RESTART_COUNT"]


@pytest.mark.parametrize("survivor", ["fails too", "is stopped"])
def test_they_outlive_an_elastic_restart(on_two_nodes, tmp_path, survivor):
    results = on_two_nodes(elastic_training, survivor, restarts=2)
    assert [result[:3] for result in results] == [[3, "memory", [21.0]]] * 2
    if survivor == "is stopped":
        # The nodes disagree about which launch this is.
        assert sorted(result[3] for result in results) == ["0", "1"]
    first, second = embedded_sidecars(tmp_path)
    os.kill(first, signal.SIGTERM)
    os.kill(second, signal.SIGTERM)
    assert_both_leave(tmp_path)


def arrive_apart(store):
    if dist.get_rank() == 1:
        eventually(lambda: embedded_sidecars(os.environ["TMPDIR"]))
        time.sleep(5)
    with ckptd.Checkpointer("run", store=store, replicas=1, timeout=200) as ckpt:
        ckpt.restore({})
        saved = ckpt.save(1, weights(dist.get_rank())).wait("buffered")
        running = len(embedded_sidecars(os.environ["TMPDIR"]))
        dist.barrier()
    return saved.world_size, running


def test_they_are_idle_once_the_job_ends_and_not_while_a_node_is_late(on_two_nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTD_IDLE_EXIT", "1s")
    assert on_two_nodes(arrive_apart) == [[2, 2]] * 2
    assert_both_leave(tmp_path)
