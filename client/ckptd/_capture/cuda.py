"""What only CUDA's own runtime can do: pin memory that exists, and keep a thread out of a graph's capture."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ckptd_common import pages

from .._log import log
from .._threads import in_main_thread, in_own_thread
from .._transports.area import Area

_PORTABLE, _RELAXED = 1, 2


@functools.cache
def _runtime() -> ctypes.CDLL:
    """A look-up in torch's extension also searches the libraries that it links, so this finds the runtime in use."""
    return ctypes.CDLL(torch._C.__file__)


def _is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def stand_aside(device: torch.device) -> None:
    """For a background thread. While a graph is captured, nearly any call of another thread would break it."""
    if _is_cuda(device) and not in_main_thread():
        name = "hipThreadExchangeStreamCaptureMode" if torch.version.hip else "cudaThreadExchangeStreamCaptureMode"
        try:
            getattr(_runtime(), name)(ctypes.byref(ctypes.c_int(_RELAXED)))
        except AttributeError:
            _warn_once('this build of torch hides %s. Capture graphs only after wait("buffered") on a save.', name)


@contextlib.contextmanager
def on(device: torch.device) -> Iterator[None]:
    """Around every call for a device. A thread starts on device 0, where nearly any call would make a context."""
    module = torch.get_device_module(device)
    if in_own_thread():
        module.set_device(device)
    # Unlike `set_device` and `set_stream`, this goes back to the thread's device without making a context there.
    with module.device(device):
        stand_aside(device)
        yield


def can_pin(device: torch.device) -> bool:
    return _is_cuda(device) and not torch.version.hip


@functools.cache
def _warn_once(message: str, detail: str) -> None:
    log.warning(message, detail)


def _call(device: torch.device, name: str, *arguments: int) -> str | None:
    """Returns the error, if there is one."""
    runtime = torch.cuda.cudart()
    with on(device):
        if int(error := getattr(runtime, name)(*arguments)) == 0:
            return None
        # It stays pending, and would surface in the user's next kernel.
        with contextlib.suppress(AttributeError):
            _runtime().cudaGetLastError()
    return f"CUDA error {int(error)}: {runtime.cudaGetErrorString(error)}"


def pin(area: Area, device: torch.device) -> None:
    """Let the device write straight into `area`, for as long as that is mapped."""
    if area.pinning_tried or not can_pin(device):
        return
    area.pinning_tried, address = True, area.bytes.ctypes.data
    if error := _call(device, "cudaHostRegister", address, len(area.bytes), _PORTABLE):
        _warn_once(
            "the buffer could not be pinned (%s), so copies from the device are slower and hold up the host. "
            "Keep it in /dev/shm or another tmpfs.",
            error,
        )
        return
    area.is_pinned = True
    area.before_unmapping(functools.partial(_unpin, address, device))


def _unpin(address: int, device: torch.device) -> bool:
    if error := _call(device, "cudaHostUnregister", address):
        _warn_once("a slot could not be unpinned (%s), so its memory stays in use until this process ends.", error)
    return error is None


def _numa_node_of(device: torch.device) -> int:
    """It is -1 if the host does not say."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        card: Any = torch.cuda.get_device_properties(device)
        slot = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        return int(Path("/sys/bus/pci/devices", slot, "numa_node").read_text())
    return -1


@functools.cache
def nearest_numa_node(device: torch.device | None) -> int | None:
    """That of a GPU, or else the one to whose cores this process is bound."""
    if device and device.type == "cuda" and (node := _numa_node_of(device)) >= 0:
        return node
    return next((node for node, cores in pages.numa_nodes().items() if os.sched_getaffinity(0) <= cores), None)
