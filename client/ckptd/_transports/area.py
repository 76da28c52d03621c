"""Mapped memory that a shard is copied into."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

# Not Python's mmap: a forked child would unmap the range when it exits, whatever lies there by then.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_WRITE = 23
_HUGE_PAGE = 2 << 20


def _unmap(pid: int, address: int, size: int, first: list[Callable[[], object]]) -> None:
    if os.getpid() == pid:
        for call in first:
            call()
        _libc.munmap(address, size)


def prefer_huge_pages(address: int, size: int) -> None:
    """For memory that is about to be filled for the first time, where page faults would take most of the time."""
    start = -(-address // _HUGE_PAGE) * _HUGE_PAGE
    if (length := (address + size) // _HUGE_PAGE * _HUGE_PAGE - start) > 0:
        _libc.madvise(start, length, mmap.MADV_HUGEPAGE)


class Area:
    """The file `fd`, or private memory. It stays mapped for as long as any view of `bytes` lives."""

    def __init__(self, size: int, fd: int = -1) -> None:
        flags = mmap.MAP_SHARED if fd >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # DataLoader workers would keep the pages alive, and make the next copy fault on each of them.
        _libc.madvise(address, size, mmap.MADV_DONTFORK)
        _libc.madvise(address, size, mmap.MADV_HUGEPAGE)
        interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
        owner = _Mapping(interface)
        self._first: list[Callable[[], object]] = []
        self.pinning_tried = False
        weakref.finalize(owner, _unmap, os.getpid(), address, size, self._first).atexit = False
        self.bytes: npt.NDArray[np.uint8] = np.asarray(owner)
        # Whoever copies into the area may keep its views of it here.
        self.views: object = None
        # One call costs far less than a fault for each page. Before Linux 5.14 reading has to do.
        if _libc.madvise(address, size, _MADV_POPULATE_WRITE) != 0:
            if fd >= 0:
                self.bytes[:: mmap.PAGESIZE].max()
            else:
                self.bytes[:: mmap.PAGESIZE] = 0

    def before_unmapping(self, call: Callable[[], object]) -> None:
        self._first.append(call)


class _Mapping:
    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface
