"""Several nodes on one host: a sidecar with its own buffer for each, and ranks that a test steps by hand."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import traceback
import types
from multiprocessing.connection import Connection

import torch.distributed as dist

import ckptd

from .forkserver import Forked
from .processes import TRAINER, eventually, free_port, is_listening
from .states import assert_same, weights


def state_of(step, rank):
    return {
        "own": weights(1000 * step + rank, 0.5),
        "shared": ckptd.Replicated(weights(step, 4)),
        "frozen": ckptd.Replicated(weights(0, 4)),
    }


def save(me, step, **options):
    me.saves[step] = me.ckpt.save(step, state_of(step, me.rank), **options)


def wait(me, step, until="durable", timeout=None):
    return me.saves[step].wait(until, timeout)


def restore(me, ref="latest", skip=()):
    """Returns the step and the source, having checked every bit."""
    state = state_of(999, me.rank)
    state["frozen"].value["w"].zero_()
    if (found := me.ckpt.restore(state, ref, skip=skip)) is None:
        return None
    for key, expected in state_of(found.step, me.rank).items():
        if key not in skip:
            assert_same(getattr(state[key], "value", state[key]), getattr(expected, "value", expected))
    return found.step, found.source


def close(me, timeout=None):
    me.ckpt.close(timeout)


def obey():
    """The main function of a `Remote`."""
    pipe, me = Connection(0), types.SimpleNamespace()
    while True:
        function, args, keywords = pipe.recv()
        try:
            pipe.send((function(me, *args, **keywords), None))
        except (ckptd.CkptdError, OSError) as error:
            pipe.send((None, error))
        except Exception:
            pipe.send((None, AssertionError(traceback.format_exc())))


def _join(me, rank, size, options):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    me.rank, me.saves, me.ckpt = rank, {}, ckptd.Checkpointer("run", **{"timeout": 60} | options)


class Remote:
    """A process that calls the functions that it is sent. Each is given `me`, which lasts from call to call."""

    def __init__(self, env=None, namespace=None):
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            streams, env = [theirs, sys.__stdout__, sys.__stderr__], os.environ | (env or {})
            self.process = Forked((TRAINER,), f"{__name__}:obey", ["remote"], streams, env, namespace=namespace)

    def send(self, function, *args, **keywords):
        self._pipe.send((function, args, keywords))

    def result(self):
        assert self._pipe.poll(120), "the rank hangs"
        value, error = self._pipe.recv()
        if error:
            raise error
        return value

    def __call__(self, function, *args, **keywords):
        self.send(function, *args, **keywords)
        return self.result()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Ranks(list):
    """One rank on each of `sidecars`. Calling it has all do the same at once."""

    def __init__(self, sidecars, **options):
        master, port = sidecars[0].namespace.address if sidecars[0].namespace else "127.0.0.1", free_port()
        for rank, sidecar in enumerate(sidecars):
            namespace = sidecar.namespace and sidecar.namespace.pid
            env = {"MASTER_ADDR": master, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "eth0" if namespace else "lo"}
            self.append(Remote(env | sidecar.env, namespace))
            self[rank].send(_join, rank, len(sidecars), options | {"address": sidecar.address})
            # A rank that finds no store yet sleeps for a second.
            eventually(lambda: len(sidecars) == 1 or is_listening(self[0].process.pid, port))
        for rank in self:
            rank.result()

    def __call__(self, function, *args, **keywords):
        for rank in self:
            rank.send(function, *args, **keywords)
        return [rank.result() for rank in self]

    def reach(self, step, until="durable", **options):
        self(save, step, **options)
        return self(wait, step, until)

    def close(self):
        for rank in self:
            rank.kill()


def _call_as(me, uid, groups, function, *args):
    os.setgroups(groups)
    os.setgid(uid)
    os.setuid(uid)
    return function(*args)


def as_user(uid, groups, function, *args):
    """The process changes user after its imports, as this Python may lie where that user can't read."""
    remote = Remote()
    try:
        return remote(_call_as, uid, groups, function, *args)
    finally:
        remote.kill()


class Namespace:
    """A network namespace that lasts as long as the process that holds it."""

    def __init__(self, address):
        self.address = address
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        eventually(lambda: os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self.ip("link set lo up")

    def ip(self, command):
        subprocess.run([*self.prefix, "ip", *command.split()], check=True)

    def close(self):
        self._holder.communicate()


class Network:
    """A switch, and hosts that are plugged into it. None of it touches the machine's own network."""

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self.switch = self._stack.enter_context(contextlib.closing(Namespace("10.77.0.1")))
        for command in ("link add br0 type bridge", "addr add 10.77.0.1/24 dev br0", "link set br0 up"):
            self.switch.ip(command)
        self._hosts = 0

    @staticmethod
    def is_possible():
        probe = "unshare --net ip link add br0 type bridge && unshare --net ip link add v0 type veth peer name v1"
        return subprocess.run(probe, shell=True, capture_output=True, check=False).returncode == 0

    def host(self):
        self._hosts += 1
        host = self._stack.enter_context(contextlib.closing(Namespace(f"10.77.0.{self._hosts + 1}")))
        host.port = f"port{self._hosts}"
        self.switch.ip(f"link add {host.port} type veth peer name eth0 netns {host.pid}")
        self.plug(host)
        for command in (f"addr add {host.address}/24 dev eth0", "link set eth0 up"):
            host.ip(command)
        return host

    def plug(self, host):
        self.switch.ip(f"link set {host.port} master br0 up")

    def cut(self, host):
        """Packets vanish, and neither end is told."""
        self.switch.ip(f"link set {host.port} nomaster")

    def close(self):
        self._stack.close()


def save_large(me, step):
    me.last = me.ckpt.save(step, weights(10 * step + me.rank, 12))


def read_back(me):
    me.ckpt.restore(state := weights(0, 12), me.last.wait())
    assert_same(state, weights(10 * me.last.checkpoint.step + me.rank, 12))
