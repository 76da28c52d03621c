"""One commit across several sidecars, and what each kind of failure costs."""

import contextlib
import os
import re
import signal
import stat

import grpc
import pytest
import torch
import torch.distributed as dist

import ckptd
from support import cluster
from support.cluster import Network, Ranks, close, restore, save, wait
from support.processes import Sidecar, cli_json, error_of, eventually
from support.s3 import S3Server
from support.states import AtCopy


@pytest.fixture
def job(cleanup):
    return lambda sidecars, **options: cleanup.enter_context(contextlib.closing(Ranks(sidecars, **options)))


def steps(results):
    return {result and result[0] for result in results}


def stored(sidecar):
    return [c["step"] for c in cli_json("ls", "run", "--store", sidecar.store, env=sidecar.env)]


def load(me, ref="latest"):
    return me.ckpt.load(ref, keys=["shared"])["shared"]["seed"]


def test_three_nodes_commit_as_one_and_restore_from_the_nearest_copy(serve_s3, proxy, job):
    a, b, c = serve_s3(), serve_s3(), serve_s3()
    ranks = job([a, b, b, c], keep_last=2)
    assert ranks(restore) == [None] * 4
    first, _, third = (ranks.reach(step)[3] for step in (1, 2, 3))
    assert third.stored_bytes < first.stored_bytes - 3 * 2**20
    hold = proxy.hold()
    ranks.reach(4, "buffered")
    assert ranks[3](load) == 4
    job_view = c.get("/v1/runs/run/ranks")
    assert [(r["rank"], r["step"], r["stage"], r["connected"]) for r in job_view["ranks"]] == [
        (rank, 4, "sealed", True) for rank in range(4)
    ]
    assert all(r["host"] and r["nbytes"] > 2**19 and r["last_activity"] for r in job_view["ranks"])
    ranks.close()

    reads = len([line for line in proxy.requests if line.startswith("GET") and ".pack" in line])
    moved = job([c, a, a, b])
    assert moved(restore) == [(4, "peer")] * 4
    assert job([b, c, c], transport="stream")(restore, skip=["own"]) == [(4, "peer"), *[(4, "memory")] * 2]
    assert len([line for line in proxy.requests if line.startswith("GET") and ".pack" in line]) == reads
    hold.lift()
    moved.reach(5)
    assert stored(a)[-2:] == [4, 5]


def test_the_ranks_of_a_node_fetch_each_chunk_once(serve_s3, proxy, job):
    with serve_s3().client() as ckpt:
        ckpt.save(1, cluster.state_of(1, 0))
    before = len(proxy.requests)
    assert job([serve_s3()] * 3)(restore, skip=["own"]) == [(1, "store")] * 3
    # The tree and the two large tensors, and the small values' chunk if there is one.
    assert 0 < len([line for line in proxy.requests[before:] if ".pack" in line]) <= 4


@pytest.mark.slow
def test_a_first_save_needs_no_restore_and_names_an_absent_rank(serve, job):
    a, b, c = serve(), serve(), serve()
    ranks = job([a, b, c], keep_last=1)
    for rank in ranks[:2]:
        rank(save, 1)
    eventually(lambda: [x["missing_ranks"] for x in b.get("/v1/runs/run/checkpoints")] == [[2]])
    with pytest.raises(ckptd.Timeout, match="rank 2 sent nothing"):
        ranks[1](wait, 1, "buffered", 0.1)
    ranks[2](save, 1)
    ranks(wait, 1)
    ranks.reach(2)
    ranks[2](close)
    assert stored(a) == [2]


@pytest.mark.slow
def test_an_attempt_that_died_on_a_member_does_not_fence_the_next(serve, job):
    """Neither the store nor rank 0's sidecar has heard of these, so all get the same number."""
    nodes, ids = [serve(), serve()], []
    for _ in range(5):
        ranks = job(nodes)
        ranks(restore)
        ranks[1](save, 1)
        ids = eventually(lambda ids=ids: (now := member_ids(nodes[1])) > ids and now)
        ranks.close()
    ranks = job(nodes)
    ranks(restore)
    assert ranks.reach(1)[0].id > ids[0]


def member_ids(node):
    """Of the attempts that have a shard there, the highest first."""
    return sorted((a["id"] for a in node.get("/v1/status")["attempts"] if a["unfinished"]), reverse=True)


def save_and_kill(me, step, victims):
    """Kills in the middle of the copy, when this rank has its slot and nothing is sealed."""
    with AtCopy(lambda: [os.kill(pid, signal.SIGKILL) for pid in victims]):
        save(me, step)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "during"), [("leader", "flush"), ("member", "save")])
def test_a_job_outlives_a_sidecar(serve_s3, proxy, job, victim, during):
    nodes = [serve_s3(), serve_s3(), serve_s3()]
    ranks, at = job(nodes, keep_last=2), 0 if victim == "leader" else 1
    ranks.reach(10)
    hold = proxy.hold()
    for number, rank in enumerate(ranks):
        rank(save_and_kill, 20, [nodes[at].process.pid] if (number, during) == (at, "save") else [])
    if during == "flush":
        eventually(lambda: hold.fired >= 3)
    nodes[at].restart()
    eventually(lambda: hold.fired >= 3)
    hold.lift()
    ranks(wait, 20)
    ranks.reach(30)
    ranks(close)
    assert stored(nodes[0]) == [20, 30]
    assert job([serve_s3()] * 3)(restore, 20) == [(20, "store")] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "during"),
    [
        ("trainer", "save"),
        ("leader", "save"),
        ("member", "flush"),
        ("leader's node", "flush"),
        ("member's node", "save"),
    ],
)
def test_all_ranks_resume_the_newest_checkpoint_that_survived(serve_s3, proxy, job, victim, during):
    nodes = [serve_s3(), serve_s3(), serve_s3()]
    ranks, at = job(nodes), 0 if "leader" in victim else 1
    ranks.reach(10)
    hold = proxy.hold()
    ranks.reach(20, "buffered")
    eventually(lambda: hold.fired >= 3)
    if during == "save":
        victims = [nodes[at].process.pid] * (victim != "trainer") + [ranks[at].process.pid]
        for number, rank in enumerate(ranks):
            rank.send(save_and_kill, 30, victims if number == at else [])
        assert ranks[at].process.wait() == -signal.SIGKILL
        ranks[2].result()
        with pytest.raises(ckptd.Timeout, match=r"step 30 is not buffered"):
            ranks[2](wait, 30, "buffered", 0.5)
    ranks.close()
    if "node" in victim:
        nodes[at].kill(wipe=True)
        nodes[at] = serve_s3()
    elif victim != "trainer":
        nodes[at].restart()

    again, survivor = job(nodes), 10 if "node" in victim else 20
    assert steps(again(restore)) == {survivor}
    hold.lift()
    again.reach(40)
    eventually(lambda: stored(nodes[0]) == sorted({10, survivor, 40}))
    eventually(lambda: not any(node.get("/v1/status")["queue"] for node in nodes))


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_with_a_replica_the_loss_of_a_node_loses_no_buffered_step(serve_s3, proxy, job, lost):
    nodes = [serve_s3(), serve_s3(), serve_s3()]
    hold, ranks = proxy.hold(), job(nodes, replicas=1)
    for step in (1, 2, 3):
        assert all(checkpoint.replicated for checkpoint in ranks.reach(step, "buffered"))
    assert [owed["replicated"] for owed in nodes[2].get("/v1/status")["queue"]] == [True] * 3
    ranks.close()
    nodes[lost].kill(wipe=True)
    nodes[lost] = serve_s3()

    again = job(nodes, replicas=1)
    assert again(restore) == [(3, "peer")] * 3
    assert stored(nodes[2]) == []
    hold.lift()
    eventually(lambda: stored(nodes[0]) == [1, 2, 3])
    assert job([serve_s3()] * 3)(restore, 1) == [(1, "store")] * 3


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_job_outlives_a_lost_buffer_through_its_replicas(serve, job, lost):
    nodes = [serve(), serve()]
    ranks = job([nodes[0], nodes[0], nodes[1]], replicas=1, persist_every=3600)
    ranks.reach(1)
    ranks.reach(2, "buffered")
    nodes[lost].restart(wipe=True)
    ranks(wait, 2)
    assert all(checkpoint.replicated for checkpoint in ranks.reach(3, "buffered"))
    ranks(close)
    assert job([serve()] * 3)(restore, 2) == [(2, "store")] * 3


@pytest.mark.slow
def test_a_shard_that_was_uploaded_outlives_its_node(serve_s3, proxy, job):
    nodes = [serve_s3(), serve_s3()]
    hold, ranks = proxy.hold(r"^PUT .*/data/.*/1-.*\.json"), job(nodes)
    ranks.reach(1, "buffered")
    eventually(lambda: [r["stage"] for r in nodes[1].get("/v1/runs/run/ranks")["ranks"]] == ["uploaded", "sealed"])
    ranks.close()
    nodes[0].kill(wipe=True)
    assert eventually(lambda: nodes[1].get("/v1/runs/run/ranks")["error"])
    assert job([serve_s3(), nodes[1]])(restore) == [(1, "store")] * 2
    hold.lift()
    eventually(lambda: stored(nodes[1]) == [1])


@pytest.mark.slow
def test_without_its_leader_a_drain_uploads_and_the_next_restore_commits(serve_s3, proxy, job):
    nodes = [serve_s3(), serve_s3(), serve_s3()]
    outage, ranks = proxy.outage(), job(nodes, replicas=1)
    ranks.reach(1, "buffered")
    ranks.reach(2, "buffered")
    ranks.close()
    nodes[0].kill(wipe=True)
    eventually(lambda: outage.fired)
    outage.lift()
    for node in nodes[1:]:
        node.process.terminate()
    assert [node.process.wait(60) for node in nodes[1:]] == [0, 0]
    assert ([node.slots() for node in nodes[1:]], stored(nodes[1])) == ([[], []], [])
    assert job([serve_s3()] * 3)(restore) == [(2, "store")] * 3
    assert stored(nodes[1]) == [1, 2]


@pytest.mark.slow
def test_a_zombie_job_cannot_move_latest(serve, job):
    old, new = [serve(), serve()], [serve(), serve()]
    zombie, successor = job(old), job(new)
    zombie.reach(1)
    successor(restore)
    successor.reach(2)
    zombie.reach(50)
    with pytest.raises(ckptd.Fenced):
        zombie[1](save, 51)
    assert steps(job(old)(restore)) == {2}


def train_until_stopped(me):
    step = 1
    while not me.ckpt.should_stop(step):
        dist.all_reduce(torch.zeros(1))
        step += 1
    save(me, step)
    close(me)
    return step


def first_look(me):
    return me.ckpt.should_stop(0)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "number"), [(2, signal.SIGTERM), (0, signal.SIGUSR1)])
def test_a_signal_to_one_rank_ends_with_a_last_checkpoint_from_all(serve, job, rank, number):
    nodes = [serve(), serve()]
    ranks = job([nodes[0], nodes[1], nodes[1]], persist_every=3600)
    assert ranks(first_look) == [False] * 3
    ranks.reach(0)
    for each in ranks:
        each.send(train_until_stopped)
    for node in nodes:
        node.process.terminate()
    os.kill(ranks[rank].process.pid, number)
    (last,) = {each.result() for each in ranks}
    assert [node.process.wait(60) for node in nodes] == [0, 0]
    assert stored(nodes[0]) == [0, last]


@pytest.mark.slow
def test_all_nodes_flush_the_same_steps_and_a_blocked_store_holds_nobody_up(serve_s3, proxy, job):
    # A shard has about 4.5 MiB.
    nodes = [serve_s3("--buffer-size", "16Mi"), serve_s3("--buffer-size", "16Mi")]
    hold, ranks = proxy.hold(), job(nodes, persist_every=0)
    for step in range(1, 21):
        ranks.reach(step, "buffered")
    assert [(c["step"], c["status"]) for c in nodes[1].get("/v1/runs/run/checkpoints")] == [
        (1, "buffered"),
        (20, "buffered"),
    ]
    with pytest.raises(ckptd.NotFound, match=r"step 7 was passed over.*persist=True"):
        ranks[1](wait, 7)
    hold.lift()
    ranks(close)
    assert stored(nodes[0]) == [1, 20]


def test_the_peer_port_opens_only_for_a_job_and_only_to_its_members(serve, job):
    nodes = [serve(), serve("--advertise", "localhost")]
    job([nodes[0]] * 2).reach(1)
    assert "other nodes" not in nodes[0].log
    ranks = job(nodes)
    ranks(restore)
    ranks.reach(2)
    address = nodes[1].log.split("other nodes' sidecars on ")[1].split()[0]
    assert address.startswith("localhost:")
    assert {stat.S_IMODE(path.stat().st_mode) for path in nodes[1].buffer.glob("*.team")} == {0o600}
    with grpc.insecure_channel(address) as channel:
        for method, code in (
            ("ckptd.peer.v1.Peer/Inventory", "UNAUTHENTICATED"),
            ("ckptd.v1.Sidecar/Hello", "UNIMPLEMENTED"),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/{method}")(b"", metadata=[("authorization", "Bearer guess")])
            assert caught.value.code().name == code


@pytest.mark.slow
def test_sidecars_that_do_not_belong_together_say_so(serve, job, tmp_path):
    with pytest.raises(AssertionError, match="Give all the same store"):
        job([serve(), serve(store=tmp_path / "other")])(restore)
    with pytest.raises(ckptd.Unavailable, match="same CKPTD_TOKEN"):
        job([serve(env={"CKPTD_TOKEN": "one"}), serve(env={"CKPTD_TOKEN": "two"})])(restore)


@pytest.mark.slow
def test_a_cut_link_between_network_namespaces(cleanup, job, minio, tmp_path):
    if not Network.is_possible():
        pytest.skip("this user can't make network namespaces")
    network = cleanup.enter_context(contextlib.closing(Network()))
    (tmp_path / "minio" / "bucket").mkdir(parents=True)
    s3 = cleanup.enter_context(contextlib.closing(S3Server("minio", tmp_path / "minio", network.switch)))

    def node():
        env = s3.env | {"CKPTD_TOKEN": "secret", "no_proxy": "*"}
        return cleanup.enter_context(
            contextlib.closing(Sidecar("s3://bucket", env=env, namespace=network.host()))
        ).start()

    nodes = [node(), node(), node()]
    ranks = job(nodes, replicas=1, persist_every=3600)
    ranks(restore)
    assert f"sidecars on {nodes[1].namespace.address}:" in nodes[1].log
    ranks.reach(10)

    # A short cut costs nothing.
    network.cut(nodes[1].namespace)
    ranks(save, 20)
    with pytest.raises(ckptd.Timeout, match="rank 1"):
        ranks[0](wait, 20, "buffered", 1)
    network.plug(nodes[1].namespace)
    ranks(wait, 20, "buffered")

    network.cut(nodes[1].namespace)
    ranks(save, 30)
    named = rf"Timeout: .*{nodes[1].namespace.address}:\d+\) does not answer. It lacks rank 1"
    eventually(lambda: re.match(named, error_of(lambda: ranks[2](wait, 30, "buffered", 0.2))))
    ranks.close()
    again = job([nodes[2], node(), nodes[0]])
    assert again(restore) == [(20, "peer")] * 3
    again.reach(40)
    network.plug(nodes[1].namespace)
    assert steps(job(nodes)(restore)) == {40}
