"""Shards between nodes, over the bulk port."""

import contextlib
import re
import socket

import psutil
import pytest
import torch

from ckptd_service.transfer.lines import GREETING
from support.cluster import Network, Ranks
from support.processes import Sidecar, certificate, free_port, is_listening
from support.states import assert_same, weights

PARTS, MEGABYTES = 10, 4
TOKEN = {"CKPTD_TOKEN": "secret"}
SLOWER = "take gRPC"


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
    assert not any(SLOWER in node.log for node in nodes)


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


def test_a_port_that_is_taken_is_named_and_copies_still_arrive(serve, job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        nodes = [serve("--bulk-port", str(taken.getsockname()[1])) for _ in range(2)]
        ranks = job(nodes)
        ranks(save, 1, 0, "durable")
        assert all(checkpoint.replicated for checkpoint in ranks(save, 2, PARTS))
        assert re.search("--bulk-port: can't listen on .*Address already in use", nodes[0].log)
        assert lose_a_node_and_restore(nodes, ranks, job, PARTS)[1] == (2, "peer")


@pytest.fixture
def nodes(hosts, cleanup, tmp_path):
    def start(host):
        sidecar = Sidecar(tmp_path / "store", "--bulk-port", "8479", env=TOKEN, namespace=host)
        return cleanup.enter_context(contextlib.closing(sidecar)).start()

    return list(map(start, hosts))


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


def test_a_firewall_before_the_port_costs_only_speed(nodes, hosts, job):
    for host in hosts:
        host.ip("rule add dport 8479 prohibit")
    ranks = job(nodes)
    ranks(save, 1, 0, "durable")
    assert all(checkpoint.replicated for checkpoint in ranks(save, 2, PARTS))
    assert re.search(f"{SLOWER}.*set --bulk-port and let that through", nodes[0].log)
    ranks.close()
    assert job(nodes[::-1])(restore, PARTS) == [(2, "memory")] * 2
