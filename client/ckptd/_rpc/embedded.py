"""Starts a store's own sidecar on this host, unless it is running."""

import os
import select
import socket
import subprocess
import sys

from ckptd_proto import places, schemes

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


def ensure(store: str) -> bool:
    """Returns whether a sidecar listens now. If not, another process is starting or stopping one."""
    try:
        places.check_private(places.home(store))
    except ValueError as error:
        raise Unavailable(str(error)) from None
    if _answers(places.home_address(store)):
        return True
    environment = dict(os.environ)
    # The sidecar runs in "/", so that it keeps no folder busy and imports nothing from the user's.
    for name in _PATH_VARIABLES:
        if value := environment.get(name):
            environment[name] = os.path.abspath(os.path.expanduser(value))
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    environment["CKPTD_STARTED_WITH"] = places.environment_digest(store)
    with subprocess.Popen(
        [sys.executable, "-m", "ckptd_service.embedded", store],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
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
        raise Unavailable(f"the embedded sidecar did not start: {answer or f'see {places.log_file(store)}.'}")
    return answer == "ready"
