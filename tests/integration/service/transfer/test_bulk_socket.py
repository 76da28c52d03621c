"""Shards between nodes, over the bulk port."""

import contextlib
import os
import re
import socket

import psutil
import pytest
import torch

import ckptd
from ckptd_service.transfer.bulk_socket import GREETING
from support.cluster import Network, Ranks, wait
from support.cluster import save as start_saving
from support.processes import Sidecar, certificate, error_of, eventually, flip, free_port, is_listening
from support.states import assert_same, weights

PARTS, MEGABYTES = 10, 4
TOKEN = {"CKPTD_TOKEN": "secret"}


def state_of(rank, changed):
    """The first `changed` parts are new."""
    return {str(n): weights(100 * rank + n + 50 * (n < changed), MEGABYTES)["w"] for n in range(PARTS)}


def save(me, step, changed, until="buffered"):
    return me.ckpt.save(step, state_of(me.rank, changed)).wait(until)


def restore(me, changed):
    state = {name: torch.zeros_like(tensor) for name, tensor in state_of(0, 0).items()}
    found = me.ckpt.restore(state)
    assert_same(state, state_of(me.rank, changed))
    return found.step, found.source


def load(me, step):
    me.ckpt.load(step)


@pytest.fixture
def job(cleanup):
    options = {"replicas": 1, "persist_every": 3600}
    return lambda nodes: cleanup.enter_context(contextlib.closing(Ranks(nodes, **options)))


@pytest.fixture
def hosts(cleanup):
    if not Network.is_possible():
        pytest.skip("needs network namespaces")
    network = cleanup.enter_context(contextlib.closing(Network()))
    return [network.host(), network.host()]


def received(host):
    with open(f"/proc/{host.pid}/net/dev") as lines:
        return next(int(line.partition(":")[2].split()[0]) for line in lines if "eth0" in line)


def lose_a_node_and_restore(nodes, ranks, job, changed):
    ranks.close()
    nodes[1].restart(wipe=True)
    return job(nodes)(restore, changed)


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_copies_go_both_ways_through_workers(serve, job, tmp_path, tls):
    env = certificate(tmp_path, "sidecar.test") | {"CKPTD_TLS_NAME": "sidecar.test"} if tls else {}
    ports = free_port(), free_port()
    nodes = [serve("--bulk-port", str(port), env=env) for port in ports]
    ranks = job(nodes)
    ranks(save, 1, 0, "durable")
    assert all(checkpoint.replicated for checkpoint in ranks(save, 2, PARTS))
    assert all(is_listening(node.process.pid, port) for node, port in zip(nodes, ports, strict=True))
    assert all(psutil.Process(node.process.pid).children() for node in nodes)
    assert lose_a_node_and_restore(nodes, ranks, job, PARTS)[1] == (2, "peer")


@pytest.mark.slow
def test_the_port_gives_nothing_to_a_caller_without_a_ticket(serve, job):
    port = free_port()
    nodes = [serve("--bulk-port", str(port)), serve()]
    ranks = job(nodes)
    ranks(save, 1, 0, "durable")
    for opening in (GREETING.pack(b"0" * 32, 0, 1), b"GET / HTTP/1.1\r\n", b""):
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(opening)
            stranger.shutdown(socket.SHUT_WR)
            assert stranger.recv(1) == b""
    assert all(checkpoint.replicated for checkpoint in ranks(save, 2, 1))


@pytest.mark.slow
def test_a_port_that_is_taken_is_refused_at_the_start(serve, job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ranks = job([serve(), serve("--bulk-port", str(taken.getsockname()[1]))])
        with pytest.raises(ckptd.Unavailable, match=r"--bulk-port: can't listen on .* Is it in use"):
            ranks(restore, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("tls", "damage"), [(False, flip), (True, lambda slot: os.truncate(slot, 1 << 20))])
def test_another_nodes_damaged_slot_gives_way_to_the_store_or_is_named(serve, cleanup, tmp_path, tls, damage):
    """Under TLS the sender finds the damage and hangs up, which must not pass for a fault of the network."""
    env = certificate(tmp_path, "sidecar.test") | {"CKPTD_TLS_NAME": "sidecar.test"} if tls else {}
    nodes = [serve(env=env), serve(env=env)]
    with contextlib.closing(Ranks(nodes)) as ranks:
        ranks(save, 1, 0, "durable")
    for slot in nodes[1].slots():
        damage(slot)
    swapped = cleanup.enter_context(contextlib.closing(Ranks(nodes[::-1])))
    assert swapped(restore, 0) == [(1, "peer"), (1, "store")]
    assert re.search("needs another copy, as the sidecar on .* is damaged", nodes[0].log)

    for copy in (*(tmp_path / "store").rglob("1-*.json"), *nodes[0].windows()):
        copy.unlink()
    assert re.match("Corrupt: .*is damaged", error_of(lambda: swapped(restore, 0)))


@pytest.fixture
def nodes(hosts, cleanup, tmp_path):
    def start(host):
        sidecar = Sidecar(tmp_path / "store", "--bulk-port", "8479", env=TOKEN, namespace=host)
        return cleanup.enter_context(contextlib.closing(sidecar)).start()

    return list(map(start, hosts))


@pytest.mark.slow
def test_only_the_chunks_that_the_other_node_lacks_are_sent(nodes, hosts, job):
    ranks = job(nodes)
    ranks(save, 1, 0, "durable")
    ranks(save, 2, 0)
    for step, changed, new in ((3, 1, 1), (4, 3, 2), (5, PARTS, 7)):
        before = received(hosts[0])
        assert all(checkpoint.replicated for checkpoint in ranks(save, step, changed))
        assert new <= (received(hosts[0]) - before) / (MEGABYTES << 20) < new + 0.9
    ranks.close()
    nodes[1].kill(wipe=True)
    assert job([nodes[0], nodes[0]])(restore, PARTS) == [(5, "memory")] * 2


@pytest.mark.slow
def test_a_firewall_before_the_port_is_named_and_the_store_stands_in(nodes, hosts, job):
    for host in hosts:
        host.ip("rule add dport 8479 prohibit")
    remedy = "set --bulk-port and let that through"
    ranks = job(nodes)
    ranks(save, 1, 0, "durable")
    ranks.close()
    ranks = job(nodes[::-1])
    assert ranks(restore, 0) == [(1, "store")] * 2
    assert remedy in nodes[0].log

    ranks(save, 2, 1, "durable")
    ranks(start_saving, 3)
    eventually(lambda: remedy in error_of(lambda: ranks[1](wait, 3, "buffered", 0.2)))
    assert re.match(f"Unavailable: .*{remedy}", error_of(lambda: ranks[0](load, 3)))
    ranks(wait, 3)
