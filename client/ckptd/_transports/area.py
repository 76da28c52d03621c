"""Mapped memory that a shard is copied into."""

import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from ckptd_common import pages
from ckptd_common.pages import HUGE_PAGE, libc

_MADV_POPULATE_WRITE = 23

# Never unmapped, as that would wait for the device.
_spoilt: list["Area"] = []


def _unmap(pid: int, address: int, size: int, first: list[Callable[[], bool]]) -> None:
    if os.getpid() == pid and all(call() for call in first):
        libc.munmap(address, size)


def prefer_huge_pages(address: int, size: int) -> None:
    """For memory that is about to be filled for the first time, where page faults would take most of the time."""
    start = -(-address // HUGE_PAGE) * HUGE_PAGE
    if (length := (address + size) // HUGE_PAGE * HUGE_PAGE - start) > 0:
        libc.madvise(start, length, mmap.MADV_HUGEPAGE)


class Area:
    """The file `fd`, or private memory. It stays mapped for as long as any view of `bytes` lives."""

    def __init__(self, size: int, fd: int = -1) -> None:
        address = pages.map_aligned(size, fd)
        # DataLoader workers would keep the pages alive, and make the next copy fault on each of them.
        libc.madvise(address, size, mmap.MADV_DONTFORK)
        libc.madvise(address, size, mmap.MADV_HUGEPAGE)
        interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
        owner = _Mapping(interface)
        self._first: list[Callable[[], bool]] = []
        self.pinning_tried = self.is_pinned = self.is_spoilt = False
        weakref.finalize(owner, _unmap, os.getpid(), address, size, self._first).atexit = False
        self.bytes: npt.NDArray[np.uint8] = np.asarray(owner)
        # Whoever copies into the area may keep its views of it here.
        self.views: object = None
        # One call costs far less than a fault for each page. Before Linux 5.14 reading has to do.
        if libc.madvise(address, size, _MADV_POPULATE_WRITE) != 0:
            if fd >= 0:
                self.bytes[:: mmap.PAGESIZE].max()
            else:
                self.bytes[:: mmap.PAGESIZE] = 0

    def before_unmapping(self, call: Callable[[], bool]) -> None:
        """If `call` returns false the area stays mapped, so that its address never passes to other memory."""
        self._first.append(call)

    def spoil(self) -> None:
        """A device that hangs may yet write to it, at any time. So it must never hold a shard again."""
        self.is_spoilt = True
        _spoilt.append(self)
        # A late write by address then harms nothing, even once the file has been cut short.
        pages.replace_with_blank(self.bytes.ctypes.data, len(self.bytes))


class _Mapping:
    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface
