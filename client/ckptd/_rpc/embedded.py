"""Starts a store's own sidecar on this host, unless it is running."""

import atexit
import os
import select
import socket
import subprocess
import time

import grpc

from ckptd_common import python, schemes
from ckptd_common.spelling import unquoted
from ckptd_proto import PROTOCOL, places, wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .._exceptions import Unavailable

_START_SECONDS = 120
# At exit: for the sidecar to notice that this process's calls have ended, and for it to finish its work and go.
_HANG_UP_SECONDS, _LEAVE_SECONDS = 1.0, 10.0
# Set by Slurm, PBS and LSF, which kill what a job leaves running.
_JOB_VARIABLES = "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"
# Linux gives the host's own namespaces these numbers.
_HOSTS_PIDS, _HOSTS_IPC = "pid:[4026531836]", "ipc:[4026531839]"
_BUFFER_VARIABLES = "CKPTD_BUFFER_DIR", "CKPTD_BUFFER_SIZE", "CKPTD_SPILL_DIR", "CKPTD_SPILL_SIZE"
_PATH_VARIABLES = (
    *("CKPTD_BUFFER_DIR", "CKPTD_SPILL_DIR", "CKPTD_TLS_CERT", "CKPTD_TLS_KEY", "CKPTD_TLS_CA"),
    *(name for scheme in schemes.ALL for name in scheme.path_variables),
)


def _answers(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(address.removeprefix("unix:")) == 0


def _would_leak() -> bool:
    """Whether the end of this job kills the sidecar, while its buffer stays in the host's memory."""
    if any(name in os.environ for name in _JOB_VARIABLES):
        return True
    try:
        # A container that was started with --ipc=host.
        return os.readlink("/proc/self/ns/pid") != _HOSTS_PIDS and os.readlink("/proc/self/ns/ipc") == _HOSTS_IPC
    except OSError:
        return False


def _dismiss(address: str, token: str | None) -> None:
    """Have the sidecar exit now and free its memory, unless it has other clients or more to flush."""
    request, began = pb.HelloRequest(protocol=PROTOCOL, leaving=True), time.monotonic()
    with wire.channel(address) as channel:
        # It removes its socket last.
        while _answers(address):
            try:
                reply = SidecarStub(channel).Hello(request, timeout=_LEAVE_SECONDS, metadata=wire.credentials(token))
                will_go = reply.occupied == pb.HelloReply.OCCUPIED_BY_FLUSHES
            except grpc.RpcError:
                # It is stopping.
                will_go = True
            if time.monotonic() - began > (_LEAVE_SECONDS if will_go else _HANG_UP_SECONDS):
                return
            time.sleep(0.05)


# The sidecars that would leak: the process that has used each, its address and its token.
_to_dismiss: set[tuple[int, str, str | None]] = set()


# Registered before any Checkpointer's hook, so it runs after all have flushed and closed.
@atexit.register
def _dismiss_all() -> None:
    for pid, address, token in _to_dismiss:
        if pid == os.getpid():
            _dismiss(address, token)


class Embedded:
    """A store's sidecar with this process's settings as they are now, whatever it changes of them later."""

    def __init__(self, store: str) -> None:
        self.store = store
        self.digest = places.environment_digest(store)
        self._places = [(one, places.home(store, one), places.log_file(store, one)) for one in ("", self.digest)]
        self.choose(second=bool(places.own_variant(store)))
        self._environment = environment = dict(os.environ, CKPTD_STARTED_WITH=self.digest)
        # The sidecar runs in "/", so that it keeps no folder busy and imports nothing from the user's.
        for name in _PATH_VARIABLES:
            if (value := unquoted(environment.get(name, ""))) and "://" not in value:
                environment[name] = os.path.abspath(os.path.expanduser(value))
        given = (f"{name}={value}" for name in _BUFFER_VARIABLES if (value := unquoted(environment.get(name, ""))))
        self.buffer_settings = environment["CKPTD_STARTED_FOR"] = ascii(", ".join(given))[1:-1]
        if paths := environment.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))

    def choose(self, *, second: bool) -> None:
        """The second sidecar is for while the usual one has other credentials."""
        self._variant, self._home, self.log_file = self._places[second]
        self.address = places.address(self._home / "grpc.sock")

    def ensure(self) -> bool:
        """Returns whether a sidecar listens now. If not, another process is starting or stopping one."""
        try:
            places.check_private(self._home)
        except ValueError as error:
            raise Unavailable(str(error)) from None
        if _would_leak():
            _to_dismiss.add((os.getpid(), self.address, self._environment.get("CKPTD_TOKEN")))
        if _answers(self.address):
            return True
        with subprocess.Popen(
            python.command("ckptd_service.embedded", self.store, *filter(None, [self._variant])),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._environment,
            cwd="/",
            start_new_session=True,
            text=True,
            errors="replace",
        ) as process:
            said = ""
            if process.stdout and select.select([process.stdout], [], [], _START_SECONDS)[0]:
                said = process.stdout.readline()
                # Anything else is a warning of Python's, or the start of a traceback.
                while said and not said.startswith("ckptd: ") and (more := process.stdout.readline()):
                    said = more
        answer = said.removeprefix("ckptd: ").strip()
        if answer not in ("ready", "in use"):
            raise Unavailable(f"the embedded sidecar did not start: {answer or f'see {self.log_file}.'}")
        return answer == "ready"
