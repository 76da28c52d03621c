"""All that is particular to accelerators: side streams, events and pinned memory."""

import contextlib
import functools
import gc
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

import torch

from .._log import log
from .._transports.area import Area

_PORTABLE = 1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.005
_GRAPHS = ("cuda", "CUDAGraph"), ("xpu", "XPUGraph"), ("accelerator", "Graph")

# Events are reused and never destroyed: in a new thread, that would cost a context on device 0.
_spare_events: dict[torch.device, list[torch.Event]] = defaultdict(list)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Mark:
    """The point behind all that a stream has queued so far. Any thread may wait for it, or drop it."""

    def __init__(self, stream: torch.Stream) -> None:
        self._spare = _spare_events[stream.device]
        try:
            self.event = self._spare.pop()
        except IndexError:
            self.event = torch.Event(device=stream.device)
        self.event.record(stream)

    def __del__(self) -> None:
        if hasattr(self, "event"):
            self._spare.append(self.event)

    def synchronize(self) -> None:
        if _in_main_thread():
            self.event.synchronize()
            return
        # The event's own wait spins, which would take a core from training.
        pause = _FIRST_PAUSE
        while not self.event.query():
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


class Lane:
    """A side stream of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device=device)

    def mark(self) -> Mark:
        """Behind all that this thread has queued on the device."""
        return Mark(torch.accelerator.current_stream(self._device))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        # Choosing a stream chooses its device too. A new thread must do so before it touches an event, and
        # never go back: that would cost a context on device 0.
        before = torch.accelerator.current_stream() if _in_main_thread() else None
        own = torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(self._stream)
        try:
            yield
        finally:
            for stream in filter(None, (own, before)):
                torch.accelerator.set_stream(stream)

    def copy(self, pairs: Iterator[tuple[torch.Tensor, torch.Tensor]], after: Mark) -> Mark:
        """Queue copies into the first of each pair, to start after a mark. Returns one for their end."""
        with self._current():
            after.event.wait(self._stream)
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            return Mark(self._stream)

    def drain(self) -> None:
        """Wait for every copy that was queued. A device that has failed runs no more of them."""
        with contextlib.suppress(RuntimeError), self._current():
            self._stream.synchronize()

    def hold_back(self, mark: Mark) -> None:
        """Have what this thread queues from now on wait for `mark`. The thread itself goes on."""
        mark.event.wait(torch.accelerator.current_stream(self._device))

    def is_capturing(self) -> bool:
        ask = getattr(torch.get_device_module(self._device), "is_current_stream_capturing", None)
        return bool(ask and ask())


def graphs_exist() -> bool:
    """Whether this process has a CUDA graph or the like. It looks at every object, so ask seldom."""
    if not torch.accelerator.is_available():
        return False
    kinds = tuple(kind for module, name in _GRAPHS if (kind := getattr(getattr(torch, module), name, None)))
    return any(issubclass(kind, kinds) for kind in set(map(type, gc.get_objects())))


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
