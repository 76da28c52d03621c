"""Jobs come and go on one sidecar, as on a node of a cluster."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptd
from support.cluster import Ranks, read_back, save_large
from support.processes import eventually
from support.states import assert_same, weights


def buffer_of(sidecar):
    return sidecar.get("/v1/status")["buffer"]


@pytest.mark.slow
def test_a_small_job_that_is_stuck_leaves_room_for_a_large_one(serve_s3, proxy):
    sidecar = serve_s3("--buffer-size", "64Mi")
    large, small = sidecar.client("large"), sidecar.client("small")
    large.save(0, weights(0, 40)).wait()
    hold = proxy.hold("^PUT .*/small/data/")
    with ThreadPoolExecutor() as threads:
        backlog = threads.submit(lambda: [small.save(step, weights(step, 4)) for step in range(12)])
        eventually(lambda: buffer_of(sidecar)["waiting_saves"])
        for step in (1, 2):
            large.save(step, weights(step, 40)).wait()
        hold.lift()
        assert backlog.result()[-1].wait().step == 11


@pytest.mark.slow
def test_many_small_ranks_do_not_take_a_large_jobs_second_slot(serve_s3, proxy, cleanup):
    sidecar = serve_s3("--buffer-size", "96Mi")
    small = cleanup.enter_context(contextlib.closing(Ranks([sidecar] * 2)))
    small.reach(1)
    large, hold = sidecar.client("large"), proxy.hold("^PUT .*/large/")
    saves = [large.save(step, weights(step, 30)) for step in (1, 2)]
    assert [save.wait("buffered").status for save in saves] == ["buffered"] * 2
    eventually(lambda: hold.fired)
    small.reach(2)
    hold.lift()


def begin(me, run, address):
    me.ckpt = ckptd.Checkpointer(run, address=address, timeout=60)
    me.ckpt.restore({})


@pytest.mark.slow
def test_jobs_that_do_not_fit_together_take_turns(serve, cleanup):
    sidecar = serve("--buffer-size", "32Mi")
    first, second = jobs = [cleanup.enter_context(contextlib.closing(Ranks([sidecar] * 2))) for _ in range(2)]
    for name, job in zip("ab", jobs, strict=True):
        job(begin, name, sidecar.address)
    # Were each to get one slot, neither could finish.
    first[0](save_large, 1)
    second[0].send(save_large, 1)
    eventually(lambda: buffer_of(sidecar)["waiting_saves"])
    eventually(lambda: "Their saves take turns" in "".join(sidecar.get("/v1/status")["warnings"]))
    first[1](save_large, 1)
    second[0].result()
    second[1](save_large, 1)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda job: [job(save_large, step) for step in range(2, 8)], jobs))
    for job in jobs:
        job(read_back)


def test_a_finished_jobs_memory_is_given_back_and_a_running_jobs_is_not(serve):
    sidecar = serve("--waits", "tick=50ms,deserted=100ms,cache=200ms")
    running = sidecar.client("running")
    for step in (1, 2):
        running.save(step, weights(step)).wait()
    its_slots = sidecar.slots()
    with sidecar.client("finished") as ckpt:
        ckpt.prepare(weights(0, 8))
        ckpt.save(1, weights(1, 8)).wait()
        assert len(sidecar.slots()) > len(its_slots)
    eventually(lambda: sidecar.slots() == its_slots)
    assert running.read(weights(0)).source == "memory"
    state = weights(0, 8)
    assert sidecar.client("finished").read(state).source == "store"
    assert_same(state, weights(1, 8))


def test_a_killed_jobs_newest_checkpoint_outlasts_its_other_slots(serve, cleanup):
    sidecar = serve("--waits", "tick=50ms,deserted=100ms")
    with contextlib.closing(Ranks([sidecar])) as ranks:
        for step in (1, 2, 3):
            ranks.reach(step)
        assert len(sidecar.slots()) > 1
    eventually(lambda: len(sidecar.slots()) == 1)
    found = sidecar.client().restore({"own": weights(0, 0.5)})
    assert (found.step, found.source) == (3, "memory")


def test_what_a_finished_job_has_left_makes_way_for_the_next(serve):
    sidecar = serve("--buffer-size", "64Mi")
    with sidecar.client("finished") as ckpt:
        ckpt.save(1, weights(1, 28))
    eventually(lambda: not sidecar.get("/v1/status")["attempts"])
    left = sidecar.slots()
    sidecar.client("next").prepare(weights(0, 28))
    assert len(set(sidecar.slots()) - set(left)) == 2
