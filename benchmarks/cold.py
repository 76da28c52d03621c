"""A cold restore of a replicated state on several nodes, from a store whose total rate is the limit."""

import contextlib
import importlib.util
import multiprocessing
import os
import secrets
import signal
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import ckptd

from . import harness, s3, serving
from .relay import Traffic, relay

TOTAL_RATE = 50e6
NODES, TIMED_NODES = (4, 8, 16), 8
SETTINGS = {"its defaults": {}, "16 MiB parts": {"part_size": 16 << 20}}
FLAGS = "--buffer-size", "500MB"

# Given the rank and its state, it returns what is to be timed.
Work = Callable[[int, dict], Callable[[], object]]


def _rank(rank: int, nodes: int, folder: Path, size: float, env: dict, work: Work, is_load: bool, seconds) -> None:
    os.environ.clear()
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}", rank=rank, world_size=nodes)
    torch.manual_seed(0)
    saved = harness.tensors(size, 25)
    state = {name: torch.zeros_like(tensor) for name, tensor in saved.items()} if is_load else saved
    call = work(rank, state)
    dist.barrier()
    took = harness.timed(lambda: (call(), dist.barrier()))
    if not all(map(torch.equal, state.values(), saved.values())):
        raise RuntimeError(f"rank {rank} has restored other values")
    if rank == 0:
        seconds.value = took
    dist.barrier()


class Cluster:
    def __init__(self, folder: Path, direct: dict[str, str], slow: dict[str, str], traffic: Traffic, size: float):
        self.folder, self.direct, self.slow, self.traffic, self.size = folder, direct, slow, traffic, size

    def run(self, nodes: int, work: Work, *, is_load: bool, meanwhile: Callable[[], None] = lambda: None) -> float:
        seconds, env = multiprocessing.Value("d"), self.slow if is_load else self.direct
        arguments = nodes, self.folder / secrets.token_hex(4), self.size, env, work, is_load, seconds
        self.traffic.clear()
        ranks = torch.multiprocessing.start_processes(_rank, arguments, nodes, join=False, start_method="fork")
        meanwhile()
        while not ranks.join():
            pass
        return seconds.value

    @contextlib.contextmanager
    def sidecars(self, nodes: int, env: dict[str, str]) -> Iterator[list[serving.Sidecar]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(serving.sidecar("s3://bucket", env, flags=FLAGS)) for _ in range(nodes)]

    def ours(self, sidecars: Sequence[serving.Sidecar], *, is_load: bool) -> Work:
        def work(rank: int, state: dict) -> Callable[[], object]:
            ckpt = ckptd.Checkpointer(f"run-{len(sidecars)}", address=sidecars[rank].address)
            whole = {"model": ckptd.Replicated(state)}
            return (lambda: ckpt.restore(whole)) if is_load else lambda: ckpt.save(1, whole).wait()

        return work

    def save(self, nodes: int) -> None:
        with self.sidecars(1, self.direct) as one:
            self.run(nodes, self.ours(one * nodes, is_load=False), is_load=False)

    def restore(self, nodes: int, *, kills: bool = False) -> tuple[float, float, int]:
        """On new sidecars. Returns the time, the bytes read as a share of the state, and the other requests."""
        with self.sidecars(nodes, self.slow) as sidecars, contextlib.ExitStack() as stack:

            def kill_one() -> None:
                while self.traffic.answered_bytes < self.size / 2:
                    time.sleep(0.005)
                os.kill((victim := sidecars[nodes // 2]).pid, signal.SIGKILL)
                stack.enter_context(serving.sidecar("s3://bucket", self.slow, flags=FLAGS, in_place_of=victim))

            harness.settle()
            work = self.ours(sidecars, is_load=True)
            seconds = self.run(nodes, work, is_load=True, meanwhile=kill_one if kills else lambda: None)
            return seconds, self.traffic.answered_bytes / self.size, self.traffic.other_requests


def _theirs(settings: dict, *, is_load: bool) -> Work:
    def work(rank: int, state: dict) -> Callable[[], object]:
        from s3torchconnector import S3ClientConfig
        from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

        place = "us-east-1", "s3://bucket/dcp", S3ClientConfig(force_path_style=True, **settings)
        if is_load:
            return lambda: dcp.load(state, storage_reader=S3StorageReader(*place))
        return lambda: dcp.save(state, storage_writer=S3StorageWriter(*place))

    return work


def run(folder: Path, repeats: int, tiny: bool) -> None:
    traffic, size, repeats = Traffic(), 1e6 if tiny else 200e6, min(repeats, 3)
    counts, timed_nodes = ((2,), 2) if tiny else (NODES, TIMED_NODES)
    peers = SETTINGS if importlib.util.find_spec("s3torchconnector") else {}
    rows, seconds = [], defaultdict(list)
    with (
        serving.in_memory() as memory,
        harness.minio(Path(memory)) as minio,
        relay(minio.port, all_downloads=TOTAL_RATE, delay=s3.DELAY, traffic=traffic) as port,
    ):
        cluster = Cluster(folder, minio.env, minio.through(port), traffic, size)
        if peers:
            cluster.run(timed_nodes, _theirs({}, is_load=False), is_load=False)
        for nodes in counts:
            cluster.save(nodes)
            whole, killed = [], []
            for _ in range(repeats):
                whole.append(cluster.restore(nodes))
                killed.append(cluster.restore(nodes, kills=True)[1])
                for name, settings in peers.items() if nodes == timed_nodes else ():
                    took = cluster.run(nodes, _theirs(settings, is_load=True), is_load=True)
                    seconds[f"dcp.load through s3torchconnector, {name}"].append(took)
            times, shares, requests = zip(*whole, strict=True)
            rows.append(
                [nodes, harness.spread(shares), harness.spread(killed), harness.spread(requests, "{:.0f}".format)]
            )
            seconds |= {"ckptd": times} if nodes == timed_nodes else {}
    headings = ["sidecars", "bytes read", "if one is killed halfway", "requests other than for packs"]
    harness.table(f"A cold restore of {size / 1e6:.0f} MB. Bytes are in multiples of that", headings, rows)
    best = harness.best(seconds, [name for name in seconds if name != "ckptd"] or seconds)
    harness.timings(f"That restore on {timed_nodes} nodes", seconds, best)
