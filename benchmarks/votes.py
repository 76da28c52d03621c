"""The ranks' real agreements against a real TCPStore. Each rank is a thread with a connection of its own."""

import contextlib
import itertools
import json
import math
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

import ckptd
from ckptd._loading import restore
from ckptd._ranks import discovery as discovering
from ckptd._ranks import rendezvous
from ckptd._ranks.cues import Cue, Cues
from ckptd._ranks.discovery import PeerDiscovery
from ckptd._ranks.group import Group
from ckptd_proto.v1 import sidecar_pb2 as pb

from . import harness, serving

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
        assert len(meeting.vote(lambda: (others, {}), restore._join_checks)[0]) == len(keys)
        meeting.vote(lambda: (own, others), restore._check_claims)
        for _ in ("read", "apply"):
            meeting.vote(lambda: None, lambda _: None)


class _OneRound(Cues):
    def _agree(self, *args: object) -> None:
        super()._agree(*args)
        self._alone_after = self._passed


def _agree(wish: Cue, group: Group, meeting: rendezvous.Rendezvous, await_start: Callable[[], None]) -> None:
    wishes = SimpleNamespace(take=lambda _: Cue(), seconds_left=lambda: math.inf, note_cue=lambda: None)
    cues = _OneRound(meeting, TIMEOUT, wishes)
    await_start()
    wishes.take = lambda _: wish
    cues._thread.join()
    assert any(cues.reach(1, takes=True, looks=False))


def _stop(group: Group, *args: object) -> None:
    """One rank is signalled."""
    _agree(Cue(stops=group.rank == group.size - 1), group, *args)


def _request(group: Group, *args: object) -> None:
    _agree(Cue(requests=(("0123456789abcdef", "tag"),) * (group.rank == 0)), group, *args)


def _time_up(*args: object) -> None:
    """On all ranks at once."""
    _agree(Cue(is_time=True), *args)


AGREEMENTS = {
    "a restore's six votes, and discovery": _restore,
    "agreeing to stop": _stop,
    "agreeing to save, on request": _request,
    "agreeing to save, by the clock": _time_up,
}


def _be_ranks(ranks: range, size: int, port: int, pipe: Connection) -> None:
    # Thousands of threads would spend their time asking for Python's lock.
    sys.setswitchinterval(5)
    # torch asks DNS for each connection's name, and warns if it gets none.
    os.environ["RES_OPTIONS"] = "attempts:0"
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    discovering.HeldCall = lambda *_: SimpleNamespace(end=lambda: None)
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
        for name, work in AGREEMENTS.items():
            tell_all(work)
            before = spent()
            tell_all("go")
            yield [f"{size:,}", name, *(f"{now - then:.2f}" for now, then in zip(spent(), before, strict=True))]


def _time_calls(rank: int, folder: Path, address: str, repeats: int, calls: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    with ckptd.Checkpointer("run", address=address) as ckpt:
        ways = {"should_stop(step)": ckpt.should_stop, "should_save(step)": ckpt.should_save}
        ways['should_save(step, every="20m")'] = lambda step: ckpt.should_save(step, every="20m")
        steps, seconds = itertools.count(), {name: [] for name in ways}
        for _, (name, ask) in itertools.product(range(1 + repeats), ways.items()):
            dist.barrier()
            seconds[name].append(harness.timed(lambda ask=ask: any(map(ask, itertools.islice(steps, calls)))))
    if rank == 0:
        (folder / "calls.json").write_text(json.dumps({name: some[1:] for name, some in seconds.items()}))


def _calls(folder: Path, repeats: int, calls: int) -> None:
    with serving.sidecar(folder / "store") as sidecar:
        harness.on_ranks(2, _time_calls, folder, sidecar.address, repeats, calls)
    seconds = json.loads((folder / "calls.json").read_text())
    rows = [
        [f"`{name}`", harness.spread([one / calls * 1e6 for one in some], "{:.1f}".format)]
        for name, some in seconds.items()
    ]
    harness.table("One call, on two real ranks", ["", "µs, with the range"], rows)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rows = [row for size in ((16,) if tiny else (64, 1024, 8192)) for row in _measure(size)]
    harness.table("Simulated ranks", ["ranks", "", "the store's CPU, s", "rank 0's CPU, s", "start to end, s"], rows)
    _calls(folder, repeats, 100 if tiny else 100_000)
