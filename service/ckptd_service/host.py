"""What this host and container can really give a buffer."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

# What the sidecar needs beside its buffer.
OWN_MEMORY = 300 * 10**6


class Volume(NamedTuple):
    total: int
    free: int


def memory_limit() -> int:
    """The least of the host's memory and this process's cgroups' limits."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    files = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                files += [Path("/sys/fs/cgroup", controllers, part, name) for part in (group, *group.parents)]
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def nearest(folder: Path) -> Path:
    """The folder, or else the one in which it would be made."""
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def volume(folder: Path) -> Volume:
    usage = shutil.disk_usage(nearest(folder))
    return Volume(usage.total, usage.free)


def is_memory(folder: Path) -> bool:
    device = nearest(folder).stat().st_dev
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].startswith(("tmpfs ", "ramfs "))
    return False
