"""A real limit on the memory of a sidecar and its workers."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Cgroup(NamedTuple):
    folder: Path

    def _read(self, *names: str) -> str:
        """The first that exists, as the two versions of cgroups name their files differently."""
        return next(path for name in names if (path := self.folder / name).exists()).read_text()

    @property
    def launcher(self) -> list[str]:
        return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(self.folder)]

    @property
    def peak(self) -> int:
        return int(self._read("memory.peak", "memory.max_usage_in_bytes"))

    @property
    def kills(self) -> int:
        return int(re.search(r"oom_kill (\d+)", self._read("memory.events", "memory.oom_control"))[1])


def _remove(group: Path) -> None:
    # A sidecar's workers end a moment after it.
    while (group / "cgroup.procs").read_text():
        time.sleep(0.05)
    group.rmdir()


@contextlib.contextmanager
def cgroup(limit: int) -> Iterator[Cgroup | None]:
    """A new one below this process's own, if this user may make one."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path("/sys/fs/cgroup", controllers, path.lstrip("/"), f"ckptd-benchmark-{os.getpid()}")
        with contextlib.ExitStack() as stack:
            try:
                if controllers not in ("memory", "") or not (group.parent / "cgroup.procs").exists():
                    continue
                group.mkdir()
                stack.callback(_remove, group)
                (group / ("memory.limit_in_bytes" if controllers else "memory.max")).write_text(str(limit))
            except OSError:
                continue
            yield Cgroup(group)
            return
    print("\nThe runs under a memory limit are left out, as this user can't make a cgroup.")
    yield None
