"""All that is particular to accelerators: side streams, events and pinned memory."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch

from .._log import log
from .._transports.area import Area

_PORTABLE = 1


class Lane:
    """A side stream of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device=device)

    def mark(self) -> torch.Event:
        """An event behind all that this thread has queued on the device."""
        return torch.accelerator.current_stream(self._device).record_event()

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        # Choosing a stream chooses its device too. A new thread must not even look at another: that would
        # cost a context on device 0.
        is_main = threading.current_thread() is threading.main_thread()
        before = torch.accelerator.current_stream() if is_main else None
        own = torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(self._stream)
        try:
            yield
        finally:
            for stream in filter(None, (own, before)):
                torch.accelerator.set_stream(stream)

    def copy(self, pairs: Iterator[tuple[torch.Tensor, torch.Tensor]], after: torch.Event) -> torch.Event:
        """Queue copies into the first of each pair, to start after an event. Returns one for their end."""
        self._stream.wait_event(after)
        with self._current():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event(torch.Event(device=self._device, blocking=True))

    def hold_back(self, event: torch.Event) -> None:
        """Have what this thread queues from now on wait for `event`. The thread itself goes on."""
        torch.accelerator.current_stream(self._device).wait_event(event)

    def is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator() if device.type != "cpu" else None
    # Other devices, such as XLA's, have no streams, and are copied from like the CPU.
    return accelerator is not None and accelerator.type == device.type and device.type != "mps"


@functools.cache
def lane_of(device: torch.device) -> Lane | None:
    return Lane(device) if is_accelerator(device) else None


@functools.cache
def _warn_unpinned(reason: str) -> None:
    log.warning("the buffer could not be pinned (%s), so copies from the device are slower.", reason)


def pin(area: Area, device: torch.device) -> None:
    """Let the device write straight into `area`, for as long as that is mapped. Only CUDA has a call for it."""
    if area.pinning_tried or device.type != "cuda" or torch.version.hip:
        return
    area.pinning_tried = True
    runtime, address = torch.cuda.cudart(), area.bytes.ctypes.data
    with torch.cuda.device(device):
        error = runtime.cudaHostRegister(address, len(area.bytes), _PORTABLE)
        if int(error) == 0:
            area.before_unmapping(functools.partial(_unpin, address, device))
            return
        # The error stays pending, and would surface in the user's next kernel. This one takes it instead.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=device).add_(1)
    _warn_unpinned(str(error))


def _unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


def staging(size: int) -> memoryview:
    """Host memory that a device can read without the CPU's help, if that is to be had."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data
    except RuntimeError:
        return memoryview(bytearray(size))
