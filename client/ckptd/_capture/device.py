"""Side streams and events, on any kind of accelerator."""

import contextlib
import functools
import gc
import time
from collections import defaultdict
from collections.abc import Iterator

import torch

from .._exceptions import Stuck
from . import cuda

# A wait looks again after a hundredth of the time that it has taken so far, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.005
_GRAPHS = ("cuda", "CUDAGraph"), ("xpu", "XPUGraph"), ("accelerator", "Graph")

# Events are reused and never destroyed: in a new thread, that would cost a context on device 0.
_spare_events: dict[torch.device, list[torch.Event]] = defaultdict(list)


class Mark:
    """The point behind all that a stream has queued so far. Any thread may wait for it, or drop it."""

    def __init__(self, stream: torch.Stream, patience: float) -> None:
        self.patience = patience
        self._device = stream.device
        self._spare = _spare_events[stream.device]
        with cuda.on(self._device):
            try:
                self.event = self._spare.pop()
            except IndexError:
                self.event = torch.Event(device=stream.device)
            self.event.record(stream)

    def __del__(self) -> None:
        if hasattr(self, "event"):
            self._spare.append(self.event)

    def _has_passed(self) -> bool:
        with cuda.on(self._device):
            return self.event.query()

    def synchronize(self) -> None:
        """Raises `Stuck`. The event's own wait has no deadline, and spins, which would take a core from training."""
        began = time.monotonic()
        while not self._has_passed():
            if (waited := time.monotonic() - began) >= self.patience:
                raise Stuck(
                    f"{self._device} has not got through its queued work after {self.patience:g} s. "
                    "It may be in a collective that another rank never joined."
                )
            time.sleep(min(max(waited / 100, _SHORTEST_PAUSE), _LONGEST_PAUSE))


class Lane:
    """A side stream of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with cuda.on(device):
            self._stream = torch.Stream(device=device)

    def mark(self, patience: float) -> Mark:
        """Behind all that this thread has queued on the device. `patience` bounds each wait for it, in seconds."""
        return Mark(torch.accelerator.current_stream(self._device), patience)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with cuda.on(self._device):
            before = torch.accelerator.current_stream(self._device)
            torch.accelerator.set_stream(self._stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(before)

    def copy(self, pairs: Iterator[tuple[torch.Tensor, torch.Tensor]], after: Mark) -> Mark:
        """Queue copies into the first of each pair, to start after a mark. Returns one for their end."""
        with self._current():
            after.event.wait(self._stream)
            for target, source in pairs:
                # Left to the copy, a lazy sign is applied to the host's bytes at once, before they have arrived.
                target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)
            return Mark(self._stream, after.patience)

    def read(self, number: torch.Tensor) -> float:
        """For a tensor that is ready. On the default stream this would wait for all of the trainer's work."""
        with self._current():
            return float(number)

    def drain(self, patience: float) -> bool:
        """Wait for every copy that was queued, and return whether they ended. A device that has failed runs no more."""
        try:
            with contextlib.suppress(RuntimeError), self._current():
                Mark(self._stream, patience).synchronize()
        except Stuck:
            return False
        return True

    def hold_back(self, mark: Mark) -> None:
        """Have what this thread queues from now on wait for `mark`. The thread itself goes on."""
        with cuda.on(self._device):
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


@functools.cache
def lane_of(device: torch.device) -> Lane | None:
    accelerator = torch.accelerator.current_accelerator() if device.type != "cpu" else None
    # Other devices, such as XLA's, have no streams, and are copied from like the CPU.
    return Lane(device) if accelerator and accelerator.type == device.type and device.type != "mps" else None


@functools.cache
def metrics_lane_of(device: torch.device) -> Lane:
    """Another than that of the copies, where a later save may be waiting for the trainer."""
    return Lane(device)


def staging(device: torch.device, size: int) -> memoryview:
    """Host memory that a device can read without the CPU's help, if that is to be had."""
    try:
        with cuda.on(device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data
    except RuntimeError:
        return memoryview(bytearray(size))
