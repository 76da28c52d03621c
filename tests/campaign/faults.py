"""Each fault strikes a running job, and returns only once it has been seen to fire and has been lifted."""

import signal
import time

from support.processes import eventually

from .cluster import filled


def _linger(cluster, chance):
    """The job runs on under the fault for a moment, and may die of something else meanwhile."""
    time.sleep(chance.uniform(0, 0.5))
    if chance.random() < 0.3:
        cluster.kill_job()


def _kill(rank):
    rank.kill()
    assert rank.wait() == -signal.SIGKILL, "the rank had died by itself"


def one_trainer_killed(cluster, chance):
    _kill(chance.choice(cluster.ranks))
    time.sleep(chance.uniform(0, 0.2))
    cluster.kill_job()


def sidecar_killed(cluster, chance):
    nodes = chance.sample(cluster.nodes, chance.choice([1, 1, 2]))
    cluster.kill_nodes(nodes)
    _linger(cluster, chance)
    cluster.start_nodes(nodes)


def trainers_and_sidecars_killed(cluster, chance):
    _kill(chance.choice(cluster.ranks))
    cluster.kill_nodes(cluster.nodes)
    cluster.kill_job()
    cluster.start_nodes(cluster.nodes)


def killed_during_a_restore(cluster, chance):
    cluster.start_job()
    cluster.await_all("restoring")
    time.sleep(chance.uniform(0, 0.15))
    nodes = chance.sample(cluster.nodes, chance.choice([0, 1]))
    cluster.kill_nodes(nodes)
    _kill(chance.choice(cluster.ranks))
    cluster.kill_job()
    cluster.start_nodes(nodes)


def buffer_lost(cluster, chance):
    nodes = chance.sample(cluster.nodes, chance.choice([1, 1, 1, 2]))
    cluster.kill_nodes(nodes, wipe=True)
    if chance.random() < 0.6:
        cluster.kill_job()
    cluster.ledger.lose_buffers(len(nodes))
    cluster.start_nodes(nodes)


def store_outage(cluster, chance):
    pattern = chance.choice(["", "", "^PUT", "^PUT .*/commits/", r"^PUT .*\.pack"])
    how = chance.choice([{"error": (503, "ServiceUnavailable")}, {"error": (500, "InternalError"), "after": True}, {}])
    fault = cluster.proxy.inject(pattern, **how)
    eventually(lambda: fault.fired)
    _linger(cluster, chance)
    fault.lift()


def store_disk_full(cluster, chance):
    if cluster.proxy:
        fault = cluster.proxy.inject("^PUT", (507, "XMinioStorageFull"))
        eventually(lambda: fault.fired)
        _linger(cluster, chance)
        fault.lift()
        return

    def refused():
        return any("No space left" in (node.get("/v1/status")["store"]["error"] or "") for node in cluster.nodes)

    with filled(cluster.disk) as fill:
        eventually(lambda: fill() or refused())
        _linger(cluster, chance)


def buffer_disk_full(cluster, chance):
    before = len(cluster.ledger.of("error", cluster.launches))
    with filled(chance.choice(cluster.nodes).buffer.parent) as fill:

        def felt():
            waiting = any(node.get("/v1/status")["buffer"]["waiting_saves"] for node in cluster.nodes)
            return waiting or len(cluster.ledger.of("error", cluster.launches)) > before

        # A save frees the pages of its slot's last record just before it needs them, so the ballast must be quick.
        eventually(lambda: [(fill(), time.sleep(0.002)) for _ in range(50)] and felt())
        _linger(cluster, chance)


ALL = [
    one_trainer_killed,
    sidecar_killed,
    trainers_and_sidecars_killed,
    killed_during_a_restore,
    buffer_lost,
    store_outage,
    store_disk_full,
    buffer_disk_full,
]
