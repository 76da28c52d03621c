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


def is_visible(name: str) -> bool:
    """False for one on another host or in another container."""
    namespace, _, pid = name.rpartition("/")
    return bool(namespace) and namespace == _namespace() and pid.isdecimal() and 0 < int(pid) < 2**31


def has_ended(name: str) -> bool:
    """False for one that is not visible."""
    if not is_visible(name):
        return False
    pid = name.rpartition("/")[2]
    try:
        # /proc may hide other users' processes, so only this proves that there is none.
        with contextlib.suppress(PermissionError):
            os.kill(int(pid), 0)
        return Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except OSError as error:
        return isinstance(error, ProcessLookupError)
