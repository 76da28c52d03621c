"""Each fault strikes a running job, and returns only once it has been seen to fire and has been lifted."""

import signal
import subprocess
import time

import psutil

from support.cluster import Remote
from support.processes import eventually

from . import trainer
from .cluster import filled, send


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
    pattern = chance.choice(["", "", "^PUT", "^PUT .*/run/commits/", r"^PUT .*/run/.*\.pack"])
    if cluster.store.startswith("gs:"):
        # An upload to Google names its object in the body.
        pattern = pattern and "^POST"
    how = chance.choice([{"error": (503, "ServiceUnavailable")}, {"error": (500, "InternalError"), "after": True}, {}])
    fault = cluster.proxy.inject(pattern, **how)
    eventually(lambda: fault.fired)
    _linger(cluster, chance)
    fault.lift()


def store_disk_full(cluster, chance):
    if cluster.proxy:
        fault = cluster.proxy.inject("^(PUT|POST)", (507, "XMinioStorageFull"))
        eventually(lambda: fault.fired)
        _linger(cluster, chance)
        fault.lift()
        return

    def refused():
        return any("No space left" in (node.get("/v1/status")["store"]["error"] or "") for node in cluster.nodes)

    with filled(cluster.disk) as fill:
        eventually(lambda: fill() or refused())
        _linger(cluster, chance)


def _on_its_way(node):
    """Whether a shard is being written through, or has a slot in the spill folder that is not sealed."""
    if node.spill:
        kinds = ".sealed", ".durable"
        return any(not any(slot.with_suffix(kind).exists() for kind in kinds) for slot in node.spill.glob("*.slot"))
    return node.get("/v1/status")["writing_through"]


def sidecar_killed_in_the_middle_of_a_shard(cluster, chance):
    node = _await_a_shard(cluster)
    cluster.kill_nodes([node])
    _linger(cluster, chance)
    cluster.start_nodes([node])


def trainer_killed_in_the_middle_of_a_shard(cluster, chance):
    _kill(cluster.ranks[cluster.nodes_of_ranks.index(cluster.nodes.index(_await_a_shard(cluster)))])
    time.sleep(chance.uniform(0, 0.2))
    cluster.kill_job()


def _await_a_shard(cluster):
    deadline = time.monotonic() + 90
    # With no pause, as a shard takes only milliseconds.
    while not (node := next(filter(_on_its_way, cluster.nodes), None)):
        assert time.monotonic() < deadline, "no shard was seen on its way"
    return node


def spill_disk_full(cluster, chance):
    node = cluster.nodes[0]

    def written_through():
        return node.get("/v1/status")["shards"]["through"]

    before = written_through()
    with filled(node.spill.parent) as fill:
        # The sidecar frees its idle slots to make room, so the ballast must take that too.
        eventually(lambda: [(fill(), time.sleep(0.002)) for _ in range(50)] and written_through() > before)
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


def _goes_on_unharmed(cluster):
    cluster.await_progress()
    assert not (errors := cluster.ledger.of("error", cluster.launches)), errors


def sigterm_to_trainers_and_their_workers(cluster, chance):
    everyone = cluster.processes()
    send(chance.sample(everyone, len(everyone)), signal.SIGTERM)
    cluster.await_all("stopped")
    assert len({event["step"] for event in cluster.ledger.of("stopped", cluster.launches)}) == 1
    cluster.kill_job()


def ctrl_c_inside_a_save(cluster, chance):
    rank = psutil.Process(chance.choice(cluster.ranks).pid)
    eventually(lambda: send([rank], signal.SIGINT) or cluster.ledger.of("interrupted", cluster.launches))
    cluster.await_progress()


def suspended(cluster, chance):
    sidecars = [psutil.Process(node.process.pid) for node in cluster.nodes]
    ranks = [psutil.Process(rank.pid) for rank in cluster.ranks]
    chosen = chance.choice([ranks, [chance.choice(ranks)], [chance.choice(sidecars)], ranks + sidecars])
    send(chosen, signal.SIGSTOP)
    try:
        eventually(lambda: all(process.status() == psutil.STATUS_STOPPED for process in chosen))
        # The longest is past the sidecars' waits for each other and for a silent rank's slot.
        time.sleep(chance.choice([0.1, 0.5, 2.5, 6]))
    finally:
        send(chosen, signal.SIGCONT)
    _goes_on_unharmed(cluster)


def job_started_twice(cluster, chance):
    cluster.await_progress()
    cluster.kill_job()
    duplicate = Remote()
    try:
        duplicate(trainer.restore_as_a_duplicate, chance.choice(cluster.nodes).address)
        cluster.resume()
        cluster.await_progress()
        assert duplicate(trainer.save_as_a_duplicate), "the duplicate has taken the run"
    finally:
        duplicate.kill()
    _goes_on_unharmed(cluster)


def buffer_frozen_for_a_moment(cluster, chance):
    node = chance.choice(cluster.nodes)
    before = node.log.count("Operation not permitted")
    subprocess.run(["chattr", "+i", node.buffer], check=True)
    try:
        eventually(lambda: node.log.count("Operation not permitted") > before)
        time.sleep(chance.uniform(0, 1))
    finally:
        subprocess.run(["chattr", "-i", node.buffer], check=True)
    _goes_on_unharmed(cluster)


def divergence(cluster, chance):
    """The job saves NaN for longer than retention keeps checkpoints, and is then told to skip those."""
    cluster.await_progress()
    (trigger := cluster.folder / "journal.diverge").touch()
    eventually(
        lambda: len({event["step"] for event in cluster.ledger.of("suspect, durable", cluster.launches)}) > 4, 90
    )
    if chance.random() < 0.5:
        sidecar_killed(cluster, chance)
    cluster.kill_job()
    trigger.unlink()
    cluster.resume(skip_unhealthy=True)
    # Only a sound checkpoint counts as progress.
    cluster.await_progress()


def transfer_worker_killed(cluster, chance):
    sidecar = cluster.nodes[0]
    eventually(lambda: sidecar.get("/v1/status")["transfers"]["workers"], 180)
    before = sidecar.log.count("a transfer worker has ended")
    send(psutil.Process(sidecar.process.pid).children(), signal.SIGKILL)
    eventually(lambda: sidecar.log.count("a transfer worker has ended") > before)
    _goes_on_unharmed(cluster)


FOR_ANY_JOB = [
    one_trainer_killed,
    sidecar_killed,
    trainers_and_sidecars_killed,
    killed_during_a_restore,
    buffer_lost,
    store_outage,
    store_disk_full,
    sigterm_to_trainers_and_their_workers,
    ctrl_c_inside_a_save,
    suspended,
    job_started_twice,
    divergence,
]
# These need a slot's records to be written in the buffer at each save, or the neighbour's large ones.
IN_MEMORY = [buffer_disk_full, buffer_frozen_for_a_moment, transfer_worker_killed]
BEYOND_MEMORY = [sidecar_killed_in_the_middle_of_a_shard, trainer_killed_in_the_middle_of_a_shard]
SPILLING = [spill_disk_full]
