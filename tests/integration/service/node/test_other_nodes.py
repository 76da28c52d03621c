"""A job restarts on some of its nodes or on new ones, a sidecar restarts under a restore, and two jobs share nodes."""

import contextlib

import pytest

import ckptd
from support.cluster import Ranks, read_back, restore, save_large, state_of
from support.processes import eventually
from support.states import assert_same, weights


@pytest.fixture
def job(cleanup):
    return lambda sidecars, **options: cleanup.enter_context(contextlib.closing(Ranks(sidecars, **options)))


def lose_the_leader(job, nodes, **options):
    """Step 1 is durable, and step 20 is only in memory."""
    ranks = job(nodes, persist_every=3600, **options)
    ranks.reach(1)
    ranks.reach(20, "buffered")
    nodes[0].kill(wipe=True)
    ranks.close()


def resumed_step(sidecar):
    shared = weights(0, 4)
    with sidecar.client() as ckpt:
        found = ckpt.restore({"shared": ckptd.Replicated(shared)})
    assert_same(shared, state_of(found.step, 0)["shared"].value)
    return found.step


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
def test_a_restart_on_the_leaders_neighbour_finds_the_third_node(serve_s3, proxy, job, restarts):
    nodes = [serve_s3(), serve_s3(), serve_s3()]
    hold = proxy.hold(r"^PUT .*/data/.*0020-")
    lose_the_leader(job, nodes, replicas=1)
    if restarts:
        nodes[2].restart()
    eventually(lambda: nodes[2].get("/v1/runs/run/ranks")["error"])
    assert nodes[2].client().load(keys=["shared"])["shared"]["seed"] == 20
    assert resumed_step(nodes[2]) == 20
    eventually(lambda: hold.fired)
    hold.lift()


@pytest.mark.slow
def test_a_restart_on_a_new_node_waits_for_the_survivors_uploads(serve_s3, proxy, job, cleanup):
    nodes, new = [serve_s3(), serve_s3(), serve_s3()], serve_s3("--waits", "other_flush=30s")
    hold = proxy.hold(r"^PUT .*/data/.*0020-")
    lose_the_leader(job, nodes, replicas=1)
    eventually(lambda: hold.fired)
    before, again = len(proxy.requests), job([new], timeout=280)
    again[0].send(restore, skip=["own"])
    eventually(lambda: len([line for line in proxy.requests[before:] if "prefix=" in line and "0020-" in line]) > 1)
    hold.lift()
    assert again[0].result() == (20, "store")


def test_a_step_that_is_lost_with_its_node_is_named(serve, job, caplog):
    nodes = [serve(), serve()]
    lose_the_leader(job, nodes)
    eventually(lambda: list(nodes[1].run_folder("run").glob("holds/*0020-*")))
    for sidecar in (nodes[1], serve("--waits", "other_flush=100ms")):
        caplog.clear()
        assert resumed_step(sidecar) == 1
        assert "step 20 of run 'run' was never made durable" in caplog.text


def test_a_sidecar_restarts_while_the_ranks_wait_for_a_late_one(serve, job):
    nodes = [serve(), serve()]
    ranks = job([*nodes, nodes[0]])
    for rank in ranks[:2]:
        rank.send(restore)
    for node in nodes:
        eventually(lambda node=node: "other nodes" in node.log)
    for node in nodes:
        node.restart()
    assert [ranks[2](restore), ranks[0].result(), ranks[1].result()] == [None] * 3
    assert ranks.reach(1)[0].status == "durable"


def begin(me, run, addresses):
    me.ckpt = ckptd.Checkpointer(run, address=addresses[me.rank], timeout=60)
    me.ckpt.restore({})


@pytest.mark.slow
def test_two_jobs_that_each_get_one_of_two_nodes_both_go_on(serve, job):
    nodes = [serve("--buffer-size", "16Mi", "--waits", "starved=100ms") for _ in range(2)]
    first, second = jobs = [job(nodes), job(nodes)]
    for name, ranks in zip("ab", jobs, strict=True):
        ranks(begin, name, [node.address for node in nodes])
    for step in (1, 2):
        first[0](save_large, step)
        second[1](save_large, step)
        first[1].send(save_large, step)
        second[0](save_large, step)
        first[1].result()
    for ranks in jobs:
        ranks(read_back)


def test_a_save_whose_turn_does_not_come_names_the_other_run(serve_s3, proxy):
    sidecar, hold = serve_s3("--buffer-size", "16Mi"), proxy.hold()
    sidecar.client("first").save(1, weights(1, 12)).wait("buffered")
    with pytest.raises(ckptd.BufferFull, match=r"beside one of run 'first'.*--buffer-size"):
        sidecar.client("second", timeout=2).save(1, weights(2, 12))
    hold.lift()
