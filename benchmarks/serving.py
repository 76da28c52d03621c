"""Starts a sidecar. It needs nothing that ckptd itself does not, as the GPU check runs on users' own nodes."""

import contextlib
import ctypes
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptd_common import store_names
from ckptd_proto import places

_MEMORY = Path("/dev/shm")


def in_memory(within: Path = _MEMORY) -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="ckptd-benchmark-", dir=within)


class Sidecar(NamedTuple):
    address: str
    pid: int
    url: str

    def store_requests(self) -> float:
        with urllib.request.urlopen(self.url + "/metrics") as reply:
            return sum(
                map(float, re.findall(r"^ckptd_store_requests_total\S* (\S+)", reply.read().decode(), re.MULTILINE))
            )

    def cpu_seconds(self) -> float:
        """Without its workers, and far finer than /proc has it."""
        clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock))
        return time.clock_gettime(clock.value)


@contextlib.contextmanager
def sidecar(
    store: Path | str,
    env: Mapping[str, str] | None = None,
    at_home: bool = False,
    flags: Sequence[str] = (),
    within: Path = _MEMORY,
    launcher: Sequence[str] = (),
    in_place_of: Sidecar | None = None,
) -> Iterator[Sidecar]:
    """`at_home` puts it where the store's clients look for an embedded one."""
    with in_memory(within) as new:
        folder = Path(in_place_of.address.removeprefix("unix:")).parent if in_place_of else new
        address = places.home_address(store_names.store_url(store)) if at_home else f"unix:{folder}/grpc.sock"
        command = [
            *launcher,
            sys.executable,
            "-m",
            "ckptd_service",
            "serve",
            "--store",
            str(store),
            "--listen",
            address,
        ]
        command += ["--buffer-dir", f"{folder}/buffer", "--http", "127.0.0.1:0", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
            try:
                if " serving " not in (said := process.stderr.readline()):
                    raise RuntimeError(f"the sidecar did not start: {said}")
                threading.Thread(target=process.stderr.read, daemon=True).start()
                yield Sidecar(address, process.pid, re.search(r"http://[\d.:]+", said)[0])
            finally:
                process.terminate()
