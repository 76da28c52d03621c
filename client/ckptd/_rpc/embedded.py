"""Starts a store's own sidecar on this host, unless it is running."""

import os
import select
import socket
import subprocess
import sys
from pathlib import Path

from ckptd_proto import places, schemes
from ckptd_proto.spelling import unquoted

from .._exceptions import Unavailable

_START_SECONDS = 120
_PATH_VARIABLES = (
    *("CKPTD_BUFFER_DIR", "CKPTD_TLS_CERT", "CKPTD_TLS_KEY", "CKPTD_TLS_CA"),
    *(name for scheme in schemes.ALL for name in scheme.path_variables),
)


def _answers(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(address.removeprefix("unix:")) == 0


class Embedded:
    """A store's sidecar with this process's settings as they are now, whatever it changes of them later."""

    def __init__(self, store: str) -> None:
        self.store = store
        self.digest = places.environment_digest(store)
        # Whether it is the second one, for while the usual one has other credentials.
        self.is_second = bool(places.own_variant(store))
        self._places = {
            variant: (places.home(store, variant), places.log_file(store, variant)) for variant in ("", self.digest)
        }
        self._environment = environment = dict(os.environ, CKPTD_STARTED_WITH=self.digest)
        # The sidecar runs in "/", so that it keeps no folder busy and imports nothing from the user's.
        for name in _PATH_VARIABLES:
            if value := unquoted(environment.get(name, "")):
                environment[name] = os.path.abspath(os.path.expanduser(value))
        if paths := environment.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))

    @property
    def _variant(self) -> str:
        return self.digest if self.is_second else ""

    @property
    def address(self) -> str:
        return places.address(self._places[self._variant][0] / "grpc.sock")

    @property
    def log_file(self) -> Path:
        return self._places[self._variant][1]

    def ensure(self) -> bool:
        """Returns whether a sidecar listens now. If not, another process is starting or stopping one."""
        try:
            places.check_private(self._places[self._variant][0])
        except ValueError as error:
            raise Unavailable(str(error)) from None
        if _answers(self.address):
            return True
        with subprocess.Popen(
            [sys.executable, "-m", "ckptd_service.embedded", self.store, *filter(None, [self._variant])],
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
