"""Names a process in such a way that another can tell whether it is gone, or that it can't tell."""

import contextlib
import os
from pathlib import Path


def _namespace() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""


def own_name() -> str:
    return f"{_namespace()}/{os.getpid()}"


def has_ended(name: str) -> bool:
    """False for one on another host or in another container."""
    namespace, _, pid = name.rpartition("/")
    if not (namespace and namespace == _namespace() and pid.isdecimal()):
        return False
    try:
        return Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)
