"""What this host and container can really give a sidecar."""

import contextlib
import ctypes
import itertools
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckptd_common import containers

# What the sidecar needs beside its buffer.
OWN_MEMORY = 300 * 10**6

_IN_MEMORY = "tmpfs", "ramfs"
_ON_DISK = "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay"


class Volume(NamedTuple):
    total: int
    free: int


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of those above them, in either version of cgroups."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            if not controllers or controller in controllers.split(","):
                yield from (Path("/sys/fs/cgroup", controllers, part) for part in (group, *group.parents))


def memory_limit() -> int:
    """The least of the host's memory and this process's cgroups' limits."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder, name in itertools.product(_cgroups("memory"), ("memory.max", "memory.limit_in_bytes")):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((folder / name).read_text()))
    return min(limits)


def _figures(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}


def memory_available() -> int:
    """How much more could be taken, on the host and within each cgroup's limit. The kernel's file cache makes way."""
    left = [_figures(Path("/proc/meminfo"))["MemAvailable:"] << 10]
    versions = ("memory.max", "anon", "shmem"), ("memory.limit_in_bytes", "total_rss", "total_shmem")
    for folder, (limit, *kinds) in itertools.product(_cgroups("memory"), versions):
        with contextlib.suppress(OSError, ValueError, KeyError):
            left.append(
                int((folder / limit).read_text()) - sum(map(_figures(folder / "memory.stat").__getitem__, kinds))
            )
    return min(left)


def cores() -> int:
    """The least of the cores that this process may run on and its cgroups' quotas, rounded up."""
    limits = [len(os.sched_getaffinity(0))]
    for folder, names in itertools.product(_cgroups("cpu"), (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits)


def keep_freed_memory() -> None:
    """Have glibc reuse large messages' pages. Fetching new ones costs a third of a transfer's CPU."""
    mmap_threshold, trim_threshold, arenas = -3, -1, -8
    with contextlib.suppress(AttributeError):
        for option, value in ((mmap_threshold, 6 << 20), (trim_threshold, 32 << 20), (arenas, 2)):
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Streaming chunks leaves tens of megabytes of holes in the heap, which a flush's memory would come on top of."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def nearest(folder: Path) -> Path:
    """The folder, or else the one in which it would be made."""
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def volume(folder: Path) -> Volume:
    usage = shutil.disk_usage(nearest(folder))
    return Volume(usage.total, usage.free)


def _file_system(folder: Path) -> str:
    return containers.mount_of(os.path.realpath(folder), containers.mounts()).kind


def is_memory(folder: Path) -> bool:
    return _file_system(folder) in _IN_MEMORY


def is_local(folder: Path) -> bool:
    """Whether it is in memory or on a disk of this host. Without a table of mounts, it counts as local."""
    return _file_system(folder) in (*_IN_MEMORY, *_ON_DISK, "")
