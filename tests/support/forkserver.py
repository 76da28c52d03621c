"""Starts processes by forking them from a server that has already imported their modules.

Importing torch takes seconds and a fork takes milliseconds. A forked process has its own variables, folder and
standard streams, and Python joins its threads and runs its exit hooks. It then ends at once, without taking its
modules apart and without the C library's exit hooks.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_REQUEST_BYTES = 1 << 20
_starting = threading.RLock()
# What this process will end with.
_status = [1]


def _socket_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@functools.cache
def _server(preload):
    """The socket of a server that has imported `preload`. The server ends when this process does."""
    ours, theirs = _socket_pair()
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    earlier, last = preload[:-1], preload[-1]
    with theirs, open(1, closefd=False) as output, open(2, closefd=False) as errors:
        if earlier:
            process = Forked(earlier, "__main__:_import_and_serve", ["", *last], [theirs, output, errors], env)
        else:
            process = subprocess.Popen([sys.executable, "-m", __name__, *last], stdin=theirs, env=env)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


class Forked:
    """Runs `target`, written "module:function", as a program. It has the methods of `subprocess.Popen` that tests use.

    `preload` has lists of modules. The server for each list is forked from that for the one before. `streams` are the
    files for its standard input, output and error. `namespace` is the id of a process whose network it joins.
    """

    def __init__(self, preload, target, argv, streams, env, cwd=None, namespace=None):
        self.returncode = None
        self._lock = threading.Lock()
        self._channel, theirs = _socket_pair()
        request = {"target": target, "argv": argv, "env": env, "cwd": cwd or os.getcwd(), "namespace": namespace}
        with _starting, theirs:
            files = [file.fileno() for file in (theirs, *streams)]
            socket.send_fds(_server(preload), [json.dumps(request, default=str).encode()], files)
        self.pid = int(self._channel.recv(32))

    def poll(self):
        with self._lock:
            if self.returncode is None and self._has_ended(0):
                self.returncode = int(self._channel.recv(32, socket.MSG_PEEK))
        return self.returncode

    def _has_ended(self, timeout):
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        return poller.poll(None if timeout is None else 1000 * timeout)

    def wait(self, timeout=None):
        if not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._channel.close()


def _kill_when_the_test_has_gone(pid, channel):
    select.select([channel], [], [])
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _report_on(pid, channel):
    """Tell the test the process's id, and later its exit status."""
    try:
        # A thread, as some of conda's Pythons have no os.pidfd_open to wait for both at once.
        threading.Thread(target=_kill_when_the_test_has_gone, args=(pid, channel)).start()
        channel.send(str(pid).encode())
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        channel.send(str(ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status).encode())
        os.waitpid(pid, 0)
    finally:
        os._exit(0)


def _serve(requests):
    """Fork once for each request. It returns only in the new processes, with their request and streams."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, files, *_ = socket.recv_fds(requests, _REQUEST_BYTES, 4)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            with socket.socket(fileno=files[0]) as channel:
                if pid := os.fork():
                    _report_on(pid, channel)
            return json.loads(message), files[1:]
        for file in files:
            os.close(file)


def reseed():
    """Forks would otherwise all draw the same numbers, and a test could pass by that accident."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
        sys.modules["numpy"].random.seed()


def _become(request, streams):
    for number, file in enumerate(streams):
        os.dup2(file, number)
        os.close(file)
    if (pid := request["namespace"]) is not None:
        with open(f"/proc/{pid}/ns/net") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError("setns failed")
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.argv, tempfile.tempdir = request["argv"], None
    reseed()
    module, _, function = request["target"].partition(":")
    try:
        getattr(importlib.import_module(module), function)()
        _status[0] = 0
    except SystemExit as exit:
        _status[0] = exit.code or 0
        raise


def _end():
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(_status[0] if isinstance(_status[0], int) else 1)


def _import_and_serve():
    requests = socket.socket(fileno=os.dup(0))
    # Imports leave little garbage, and looking for it slows them down.
    gc.disable()
    for name in sys.argv[1:]:
        importlib.import_module(name)
    # The collector would otherwise touch, and so copy, every page in each fork.
    gc.freeze()
    gc.enable()
    _become(*_serve(requests))


if __name__ == "__main__":
    # Registered first, so it runs last.
    atexit.register(_end)
    _import_and_serve()
