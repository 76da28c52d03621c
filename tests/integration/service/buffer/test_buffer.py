"""Snapshots are not torn, and host memory stays within its bounds."""

import contextlib
import gc
import os
import resource
import signal
import threading

import numpy as np
import psutil
import pytest
import torch

import ckptd
from support.processes import die, eventually
from support.states import AtCopy, assert_same, train, training, weights


def used(sidecar):
    total = 0
    for file in set(sidecar.buffer.iterdir()) - set(sidecar.buffer.glob("*.job")):
        # The sidecar renames a slot's records while it seals and flushes.
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_blocks * 512
    return total


def test_a_checkpoint_holds_the_values_of_the_call(serve_s3, proxy, transport):
    def fresh():
        return weights(1, 20) | {"list": [1, {"a": 2}], "array": np.arange(5), "raw": bytearray(b"abc")}

    sidecar = serve_s3()
    ckpt = sidecar.client(transport=transport)
    hold = proxy.hold()
    state, metrics, tags = fresh(), {"loss": torch.tensor(1.0)}, ["kept"]
    save = ckpt.save(1, state, metrics=metrics, tags=tags)
    state["w"].zero_()
    state["list"][1]["a"] = state["array"][0] = state["raw"][0] = 9
    metrics["loss"].zero_()
    tags[0] = "changed"
    ckpt.save(2, state)
    eventually(lambda: hold.fired)
    hold.lift()
    done = save.wait()
    assert (done.metrics, done.tags) == ({"loss": 1.0}, ("kept",))
    assert_same(ckpt.load(1), fresh())


def test_a_buffer_too_small_for_a_window(serve):
    ckpt = serve("--buffer-size", "1Mi").client()
    # It takes no memory until it is copied.
    huge = {"w": torch.zeros(1).expand(2**32)}
    for call in (ckpt.prepare, lambda state: ckpt.save(1, state)):
        with pytest.raises(ckptd.BufferFull, match=r"16\.0 GiB can never fit.* 1\.0 MiB.*--buffer-size .* 2\.\d MiB"):
            call(huge)
    assert ckpt.save(2, weights(2)).wait().status == "durable"


@pytest.mark.slow
def test_a_state_that_triples_and_shrinks(serve, transport):
    sidecar = serve("--buffer-size", "64Mi")
    ckpt = sidecar.client(transport=transport)
    ckpt.prepare(weights(0, 20))
    for step, megabytes in enumerate([20, 60, 60, 1, 20]):
        ckpt.save(step, weights(step, megabytes))
        assert used(sidecar) <= 64 * 2**20
    ckpt.flush()
    assert_same(ckpt.load(2), weights(2, 60))


def test_prepare_makes_all_the_slots_that_training_needs(serve, transport):
    sidecar = serve()
    ckpt = sidecar.client(transport=transport)
    state = training()
    state["model"].register_parameter("large", torch.nn.Parameter(torch.zeros(2**20)))
    state["optimizer"].add_param_group({"params": [state["model"].large]})
    ckpt.prepare(state)
    slots = sidecar.slots()
    state["model"].large.grad = torch.ones(2**20)
    for step in range(4):
        state["optimizer"].step()
        ckpt.save(step, state).wait()
    assert len(slots) == 2
    assert sidecar.slots() == slots


@pytest.mark.slow
def test_save_waits_for_room_and_then_names_the_store(serve_s3, proxy):
    sidecar = serve_s3("--buffer-size", "25Mi")
    ckpt = sidecar.client(timeout=3)
    outage = proxy.outage()
    for step in (1, 2):
        ckpt.save(step, weights(step, 10))
    with pytest.raises(ckptd.BufferFull, match=r"step 3 .* no room .* step 1 is not flushed yet: .*503") as caught:
        ckpt.save(3, weights(3, 10))
    assert isinstance(caught.value, ckptd.Timeout)
    assert used(sidecar) <= 25 * 2**20

    patient = sidecar.client()
    patient.restore({})
    threading.Timer(0.5, outage.lift).start()
    patient.save(3, weights(3, 10))
    assert outage.lifted.is_set()
    patient.flush()
    assert [(c.step, c.status) for c in patient.checkpoints()] == [(1, "durable"), (2, "durable"), (3, "durable")]


def test_the_slots_of_a_backlog_are_given_back(serve_s3, proxy):
    sidecar = serve_s3("--waits", "spare=50ms,tick=50ms")
    ckpt, hold = sidecar.client(), proxy.hold()
    for step in range(1, 13):
        last = ckpt.save(step, weights(step, 0.1))
    last.wait("buffered")
    eventually(lambda: hold.fired)
    assert len(sidecar.slots()) == 12
    hold.lift()
    ckpt.flush()
    eventually(lambda: len(sidecar.slots()) == 3)
    kept = sidecar.slots()
    state = weights(0, 0.1)
    assert ckpt.read(state).source == "memory"
    assert_same(state, weights(12, 0.1))
    for step in range(13, 17):
        ckpt.save(step, weights(step, 0.1)).wait()
    assert sidecar.slots() == kept
    assert_same(ckpt.load(), weights(16, 0.1))


@pytest.mark.slow
def test_a_run_that_is_held_up_does_not_starve_another(serve_s3, proxy):
    sidecar = serve_s3("--buffer-size", "50Mi")
    stuck, other = sidecar.client("stuck", timeout=2), sidecar.client("other")
    other.restore({})
    outage = proxy.outage("^PUT .*/stuck/data/")
    with pytest.raises(ckptd.BufferFull):
        for step in range(5):
            stuck.save(step, weights(step, 10))
    for step in range(3):
        other.save(step, weights(step, 10)).wait()
    outage.lift()


def test_a_volume_with_less_room_than_the_budget(serve, transport):
    sidecar = serve()
    # A limit on file size makes the allocation fail as a full volume would.
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
    ckpt = sidecar.client(transport=transport)
    with pytest.raises(ckptd.BufferFull, match=r"10\.0 MiB does not fit in .*--buffer-dir"):
        ckpt.save(1, weights(1, 10))
    assert ckpt.save(2, weights(2)).wait().status == "durable"


def die_while_copying(address, transport):
    with AtCopy(die):
        ckptd.Checkpointer("run", address=address, transport=transport).save(1, weights(1, 40))


@pytest.mark.slow
def test_the_slot_of_a_writer_that_vanished_is_freed(serve, launch, transport):
    sidecar = serve("--buffer-size", "64Mi")
    assert launch(die_while_copying, sidecar.address, transport).wait() == -signal.SIGKILL
    ckpt = sidecar.client(transport=transport)
    assert ckpt.restore({}) is None
    assert ckpt.save(1, weights(2, 40)).wait().status == "durable"
    assert len(sidecar.slots()) == 1


def save_60_times(address, sidecar_pid):
    gc.disable()
    state = training() | weights(0, 8)
    usage = []
    with ckptd.Checkpointer("run", address=address, transport="stream") as ckpt:
        for step in range(1, 61):
            train(state)
            ckpt.save(step, state).wait()
            if step in (20, 60):
                both = [psutil.Process(pid) for pid in (os.getpid(), sidecar_pid)]
                usage.append([[p.memory_info().rss, p.num_fds(), p.num_threads()] for p in both])
    return usage


@pytest.mark.slow
def test_memory_and_open_files_level_off(serve, launch):
    """Over the stream. The soak does the same with shared memory."""
    sidecar = serve()
    ((early, late),) = launch(save_60_times, sidecar.address, sidecar.process.pid).results()
    for (memory, files, threads), (later_memory, later_files, later_threads) in zip(early, late, strict=True):
        # Keeping even one save in ten would add more.
        assert later_memory - memory < 30 * 2**20
        assert later_files <= files + 2
        assert later_threads <= threads + 8
    assert len(sidecar.slots()) == 2


@pytest.mark.slow
def test_a_tensor_over_2_gib(serve, transport, tmp_path):
    sidecar = serve("--buffer-size", "3Gi")
    count = 2**28 + 12345
    state = {"w": torch.arange(count)}
    with sidecar.client(transport=transport, timeout=200) as ckpt:
        ckpt.save(1, state)
    sidecar.restart(wipe=True)
    state["w"].zero_()
    sidecar.client(transport=transport, timeout=200).restore(state)
    assert torch.equal(state["w"], torch.arange(count))
    for pack in tmp_path.rglob("*.pack"):
        pack.unlink()


@pytest.mark.slow
def test_a_tree_of_100_000_keys(ckpt):
    state = {f"key {number}": torch.tensor([number]) if number % 2 else number for number in range(100_000)}
    ckpt.save(1, state).wait()
    assert_same(ckpt.load(), state)
    target = {key: value * 0 for key, value in state.items()}
    ckpt.restore(target)
    assert_same(target, state)


@pytest.mark.slow
def test_the_records_of_many_metrics_count_against_the_budget(serve_s3, proxy):
    sidecar = serve_s3("--buffer-size", "2Mi")
    ckpt = sidecar.client(timeout=5)
    metrics = {f"{number:03}" + "é" * 98: number / 7 for number in range(1000)}
    ckpt.prepare(weights(0, 0.1))
    hold = proxy.hold()

    def check():
        assert used(sidecar) <= sidecar.get("/v1/status")["buffer"]["used_bytes"] <= 2 * 2**20

    def fill():
        for step in range(100):
            ckpt.save(step, weights(step, 0.1), metrics=metrics).wait("buffered", 60)
            check()

    with pytest.raises(ckptd.CkptdError, match=r"step [1-9].*no room"):
        fill()
    sidecar.restart()
    check()
    hold.lift()
    ckpt.flush(60)
    assert ckpt.get().metrics == metrics


TELL_NUMA_NODES = """
from ckptd_service.buffer import memory
allocate = memory.allocate
memory.allocate = lambda *args, **options: (print("NUMA", options["numa_node"], flush=True), allocate(*args, **options))
"""


def test_slots_are_taken_on_the_numa_node_of_their_rank(serve, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(TELL_NUMA_NODES)
    sidecar = serve(env={"PYTHONPATH": str(tmp_path)}, fresh=True)
    for node in (0, 1, None):
        monkeypatch.setattr("ckptd._capture.cuda.nearest_numa_node", lambda device, node=node: node)
        ckpt, before = sidecar.client(str(node), transport="shm"), sidecar.log.count("NUMA")
        ckpt.prepare(weights(1, 1))
        prepared = sidecar.log.count("NUMA") - before
        ckpt.save(1, weights(1, 8)).wait()
        assert sidecar.log.count(f"NUMA {node}") == sidecar.log.count("NUMA") - before > prepared > 0
