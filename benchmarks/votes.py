"""The ranks' real agreements against a real TCPStore. Each rank is a thread with a connection of its own."""

import contextlib
import multiprocessing
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch.distributed as dist

from ckptd._loading import restore
from ckptd._ranks import discovery as discovering
from ckptd._ranks import rendezvous, stop
from ckptd._ranks.discovery import PeerDiscovery
from ckptd._ranks.group import Group
from ckptd_proto.v1 import sidecar_pb2 as pb

from . import harness

RANKS_PER_NODE = 8
STAGES, KEYS_PER_STAGE = 8, 40
PROCESSES = 4
TIMEOUT = 300.0


def _sidecar(rank: int) -> SimpleNamespace:
    node = f"{rank // RANKS_PER_NODE:032x}"
    contact = pb.Contact(node=node, host=f"worker-{node[-4:]}", address="127.0.0.1:1")
    hello = SimpleNamespace(node=node, network=node, store="s3://bucket")
    return SimpleNamespace(hello=hello, timeout=TIMEOUT, call=lambda work: contact)


def _restore(group: Group, meeting: rendezvous.Rendezvous, await_start: Callable[[], None]) -> None:
    """The votes of a pipeline's restore, which has the most of them, and the longest ballots."""
    keys = [f"model/layers.{number}.self_attn.q_proj.weight" for number in range(STAGES * KEYS_PER_STAGE)]
    own = keys[group.rank % STAGES :: STAGES]
    others = sorted(set(keys).difference(own))
    await_start()
    with contextlib.closing(PeerDiscovery(_sidecar(group.rank), meeting)) as discovery:
        meeting.vote(lambda: "latest", lambda refs: len(set(refs)))
        meeting.vote(lambda: discovery.assemble() if group.rank else None, lambda _: discovery.assemble())
        assert group.rank or len(discovery.peers) == group.size // RANKS_PER_NODE - 1
        assert len(meeting.vote(lambda: others, restore._union)) == len(keys)
        meeting.vote(lambda: (own, others), restore._check_claims)
        for _ in ("read", "apply"):
            meeting.vote(lambda: None, lambda _: None)


def _stop(group: Group, meeting: rendezvous.Rendezvous, await_start: Callable[[], None]) -> None:
    stopper = stop.Stopper(meeting, TIMEOUT)
    await_start()
    stopper._signals.caught = group.rank == group.size - 1
    stopper._thread.join()
    assert stopper.should_stop(1)


def _be_ranks(ranks: range, size: int, port: int, pipe: Connection) -> None:
    # Thousands of threads would spend their time asking for Python's lock.
    sys.setswitchinterval(5)
    # torch asks DNS for each connection's name, and warns if it gets none.
    os.environ["RES_OPTIONS"] = "attempts:0"
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    discovering.HeldCall = lambda *_: SimpleNamespace(end=lambda: None)
    stop.StopSignals = lambda: SimpleNamespace(caught=False)
    members, timeout = tuple(range(size)), timedelta(seconds=TIMEOUT)
    groups = [Group(rank, members, dist.TCPStore("127.0.0.1", port, timeout=timeout)) for rank in ranks]
    os.dup2(stderr, 2)
    while True:
        pipe.send("ready")
        _all_do(pipe.recv(), groups, pipe)


def _all_do(work: Callable[..., None], groups: list[Group], pipe: Connection) -> None:
    done, threads, arrived, go = [], [], threading.Semaphore(0), threading.Event()

    def await_start() -> None:
        arrived.release()
        go.wait()

    def be(group: Group, meeting: rendezvous.Rendezvous) -> None:
        work(group, meeting, await_start)
        done.append(group.rank)

    for group in groups:
        # It counts a process's meetings, and this one stands for many.
        rendezvous._held.clear()
        meeting = rendezvous.Rendezvous(group, work.__name__, TIMEOUT, votes=True)
        threads.append(threading.Thread(target=be, args=(group, meeting)))
        threads[-1].start()
        arrived.acquire()
    pipe.send("set")
    pipe.recv()
    go.set()
    for thread in threads:
        thread.join()
    assert len(done) == len(groups)


def _be_store(pipe: Connection) -> None:
    # Left to itself, it would listen on every address.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    pipe.send(store.port)
    pipe.recv()


@contextlib.contextmanager
def _process(work: Callable[..., None], *args: object) -> Iterator[tuple[psutil.Process, Connection]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=work, args=(*args, theirs))
    process.start()
    theirs.close()
    try:
        yield psutil.Process(process.pid), ours
    finally:
        process.kill()
        process.join()


def _measure(size: int) -> Iterator[list[object]]:
    with contextlib.ExitStack() as stack:
        store, pipe = stack.enter_context(_process(_be_store))
        port = pipe.recv()
        shares = [range(1), *(range(1 + at, size, PROCESSES) for at in range(PROCESSES))]
        hosts = [stack.enter_context(_process(_be_ranks, share, size, port)) for share in shares]

        def tell_all(message: object) -> None:
            for _, pipe in hosts:
                pipe.send(message)
            for _, pipe in hosts:
                pipe.recv()

        def spent() -> list[float]:
            return [*(sum(process.cpu_times()[:2]) for process in (store, hosts[0][0])), time.monotonic()]

        for _, pipe in hosts:
            pipe.recv()
        for name, work in (("a restore's six votes, and discovery", _restore), ("agreeing to stop", _stop)):
            tell_all(work)
            before = spent()
            tell_all("go")
            yield [f"{size:,}", name, *(f"{now - then:.2f}" for now, then in zip(spent(), before, strict=True))]


def run(folder: Path, repeats: int, tiny: bool) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rows = [row for size in ((16,) if tiny else (64, 1024, 8192)) for row in _measure(size)]
    harness.table("Simulated ranks", ["ranks", "", "the store's CPU, s", "rank 0's CPU, s", "start to end, s"], rows)
