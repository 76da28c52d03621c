"""Maps the buffer's files so that huge pages can serve them, and names the part of a host that memory is near to."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

HUGE_PAGE = 2 << 20
_MAP_FIXED, _MAP_FAILED = 0x10, ctypes.c_void_p(-1).value

# Python's own mmap can't choose an address, and a forked child would unmap its range on exit, whatever lay there.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _mmap(address: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = libc.mmap(address, size, protection, flags, fd, 0)
    if mapped == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def map_aligned(size: int, fd: int = -1) -> int:
    """Map the file `fd`, or private memory, at the start of a huge page. Returns the address for `libc.munmap`."""
    private, size = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    room = _mmap(None, size + HUGE_PAGE, 0, private, -1)
    before = -room % HUGE_PAGE
    libc.munmap(room, before)
    libc.munmap(room + before + size, HUGE_PAGE - before)
    try:
        flags = _MAP_FIXED | (mmap.MAP_SHARED if fd >= 0 else private)
        return _mmap(room + before, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd)
    except OSError:
        libc.munmap(room + before, size)
        raise


def replace_with_blank(address: int, size: int) -> None:
    """Put private memory in the place of a mapping."""
    _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def numa_nodes(folder: Path = Path("/sys/devices/system/node")) -> dict[int, set[int]]:
    """The cores of each NUMA node."""
    nodes = {}
    for path in folder.glob("node[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            mask = int((path / "cpumap").read_text().replace(",", ""), 16)
            nodes[int(path.name[4:])] = {core for core in range(mask.bit_length()) if mask >> core & 1}
    return nodes
