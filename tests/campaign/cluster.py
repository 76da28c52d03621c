"""Two nodes and a store, each on a small volume that can be filled, and a job that is launched again and again."""

import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import time

import psutil

from support.cluster import Remote
from support.processes import Sidecar, cli, eventually, free_port, is_listening
from support.s3 import Proxy

from . import company, trainer
from .ledger import Ledger


@contextlib.contextmanager
def volume(folder, size):
    """Only this process and its children see the mount."""
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "campaign", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def filled(folder):
    """It takes up whatever comes free each time that `fill` is called."""
    ballast = folder / "ballast"
    with open(ballast, "wb", buffering=0) as file:

        def fill():
            space = os.statvfs(folder)
            with contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), ballast.stat().st_size, space.f_bavail * space.f_frsize)

        try:
            fill()
            yield fill
        finally:
            ballast.unlink()


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


# By how a job saves: each node's buffer, and whether it has a spill folder. A rank's shard has 1.1 to 1.7 MiB.
WAYS = {
    "in memory": (["48Mi", "48Mi"], False),
    "writing through": (["1Mi", "1Mi"], False),
    "spilling": (["1Mi", "4Mi"], True),
    "writing through on one node": (["48Mi", "1Mi"], False),
}


class Cluster:
    def __init__(self, folder, s3, nodes_of_ranks, options, way):
        """With `s3`, any cloud's emulator, the store is a bucket behind a proxy, and otherwise a folder."""
        self._stack = stack = contextlib.ExitStack()
        self.folder, self.launches, self.ranks = folder, 0, []
        self.nodes_of_ranks, self._options = nodes_of_ranks, options
        self.disk = stack.enter_context(volume(folder / "disk", "400m"))
        self.proxy = s3 and stack.enter_context(contextlib.closing(Proxy(s3)))
        self.store = s3.store() if s3 else str(self.disk / "runs")
        self._env = self.proxy.env | {"CKPTD_STORE_TRIES": "1"} if s3 else {}
        self.nodes, (sizes, spills) = [], WAYS[way]
        for number, size in enumerate(sizes):
            buffer = stack.enter_context(volume(folder / f"node-{number}", "80m")) / "buffer"
            spill = stack.enter_context(volume(folder / f"spill-{number}", "80m")) / "spill" if spills else None
            flags = ["--buffer-dir", buffer, "--buffer-size", size]
            flags += ["--spill-dir", spill, "--spill-size", "48Mi"] if spills else []
            node = Sidecar(self.store, *flags, env=self._env)
            node.buffer, node.spill = buffer, spill
            node.expect_traceback("PermissionError")
            self.nodes.append(stack.enter_context(contextlib.closing(node)).start())
        self.ledger = Ledger(folder / "journal", options["replicas"])
        stack.callback(lambda: [self._keep_log(node) for node in self.nodes])
        self._stragglers = []
        stack.callback(lambda: send(self._stragglers, signal.SIGKILL))
        stack.callback(self.kill_job)

    @contextlib.contextmanager
    def company(self, tally):
        journal, others = self.folder / "company", Remote()
        journal.touch()
        try:
            others(company.keep_company, [node.address for node in self.nodes], str(journal))
            with company.watching(self.nodes):
                yield
        finally:
            others.kill()
        notes = list(map(json.loads, journal.read_text().splitlines()))
        assert not (wrong := [note for note in notes if note["what"] == "wrong"]), wrong
        tally.update(note["what"] for note in notes)

    def close(self):
        self._stack.close()

    def _keep_log(self, node):
        with open(self.folder / f"node-{self.nodes.index(node)}.log", "a") as log:
            log.write(node.log)

    def start_job(self, **extra):
        self.kill_job()
        self.ledger.note_launch()
        self.launches += 1
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port := free_port())}
        for rank, node in enumerate(self.nodes_of_ranks):
            options = self._options | extra | {"run": "run", "address": self.nodes[node].address, "timeout": 60}
            remote = Remote(env)
            remote.send(
                trainer.run, str(self.folder / "journal"), self.launches, rank, len(self.nodes_of_ranks), options
            )
            self.ranks.append(remote.process)
            # A rank that finds no store yet sleeps for a second.
            eventually(lambda: is_listening(self.ranks[0].pid, port))

    def await_all(self, kind):
        def arrived():
            refused = self.ledger.of("refused", self.launches)
            assert not refused, refused
            assert all(rank.poll() is None for rank in self.ranks), "a rank has died by itself"
            return len(self.ledger.of(kind, self.launches)) == len(self.ranks)

        eventually(arrived, 90)

    def resume(self, **extra):
        """Launch the job, and check what it restores. Returns the farthest place that it read from."""
        self.start_job(**extra)
        self.await_all("restored")
        self.ledger.check(self.launches)
        assert "is damaged" not in (self.folder / "journal.log").read_text(), "no fault here damages anything"
        sources = {event["source"] for event in self.ledger.of("restored", self.launches)}
        return next(source for source in ("store", "peer", "memory", None) if source in sources)

    def await_progress(self):
        """Until a save that begins from now on is durable."""
        now = time.monotonic()
        eventually(lambda: any(event["began"] > now for event in self.ledger.of("durable", self.launches)), 90)

    def processes(self):
        """The ranks, and their DataLoader workers."""
        found = []
        for rank in self.ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process := psutil.Process(rank.pid), *process.children()]
        return found

    def kill_job(self):
        # Their workers outlive them for some seconds, as in a real job, and keep their connections open.
        self._stragglers = [process for process in self._stragglers + self.processes() if process.is_running()]
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.wait()
        self.ranks = []

    def kill_nodes(self, nodes, *, wipe=False):
        for node in nodes:
            node.kill(wipe=wipe)
            if wipe and node.spill:
                shutil.rmtree(node.spill)
            self._keep_log(node)

    def count_shards(self):
        """Of the running sidecars, by tier."""
        return sum(
            (collections.Counter(node.get("/v1/status")["shards"]) for node in self.nodes), collections.Counter()
        )

    def start_nodes(self, nodes):
        for node in nodes:
            node.spawn()
        for node in nodes:
            node.await_ready()

    def check_store_alone(self):
        self.kill_job()
        self.kill_nodes(self.nodes, wipe=True)
        self.ledger.lose_buffers(2)
        done = cli("verify", "run", "--store", self.store, env=self._env)
        assert done.returncode == 0 or "there is no run" in done.stderr, done.stdout + done.stderr
        self.start_nodes(self.nodes)
        assert self.resume() in ("store", None)
