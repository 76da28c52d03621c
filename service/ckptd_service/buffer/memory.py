"""Gives a slot its memory: in huge pages if there are any, and near the rank that will fill it."""

import contextlib
import os
from collections.abc import Iterator

from ckptd_common import pages
from ckptd_common.pages import HUGE_PAGE

_MADV_COLLAPSE = 25
_MADV_DONTNEED = 4
_STEP = 8 * HUGE_PAGE


@contextlib.contextmanager
def _running_on(numa_node: int | None) -> Iterator[None]:
    """A page lands on the node of the thread that takes it. Containers forbid the call that would say so directly."""
    usual = os.sched_getaffinity(0)
    near = usual & pages.numa_nodes().get(numa_node, set()) if numa_node is not None else None
    if not near or near == usual:
        yield
        return
    os.sched_setaffinity(0, near)
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)


def _take_huge_pages(fd: int, size: int) -> None:
    """From Linux 6.1 on, this works even where tmpfs is set to have none. It stops at the first refusal."""
    address = pages.map_aligned(size, fd)
    try:
        for start in range(0, size, _STEP):
            length = min(_STEP, size - start)
            # The kernel only makes a huge page around a small one.
            for offset in range(start, start + length, HUGE_PAGE):
                os.posix_fallocate(fd, offset, 1)
            if pages.libc.madvise(address + start, length, _MADV_COLLAPSE):
                return
            # The file keeps them. They only leave this process's resident size.
            pages.libc.madvise(address + start, length, _MADV_DONTNEED)
    finally:
        pages.libc.munmap(address, size)


def allocate(fd: int, size: int, *, in_memory: bool, numa_node: int | None = None) -> None:
    """Huge pages are several times quicker to take, to map, to read and to pin."""
    with _running_on(numa_node):
        if in_memory and size >= HUGE_PAGE:
            os.ftruncate(fd, size)
            _take_huge_pages(fd, size // HUGE_PAGE * HUGE_PAGE)
        os.posix_fallocate(fd, 0, size)
