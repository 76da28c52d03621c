"""A stand-in for torch's streams and events, under which ckptd takes all tensors to be on device 1 of several."""

import contextlib
import functools
import threading
import types

import torch

from ckptd._capture import copy, cuda, device
from ckptd._capture.capture import CopyPlan
from ckptd._loading import reader
from ckptd._state.objects import devices
from ckptd._state.restore import build
from ckptd._state.restore.build import Builder

_COPY = torch.Tensor.copy_


class Graph:
    pass


class Stream:
    """Its copies run as late as the events allow: when the host waits, or when the trainer's work must follow."""

    def __init__(self, owner, device=None, number=1):
        self.owner, self.device, self.queue, self.number = owner, device, [], number
        owner.streams.append(self)

    def synchronize(self):
        with self.owner.lock, torch.inference_mode():
            while self.queue:
                _COPY(*self.queue.pop(0))


class Event:
    """As in CUDA 12, each call makes a context on the thread's current device, which in a new thread is device 0."""

    def __init__(self, owner, device):
        self.owner = owner

    def record(self, stream):
        self.owner.visit()
        self.stream = stream

    def wait(self, stream):
        self.owner.visit()
        if stream is self.owner.main:
            self.owner.waits.append("device")
            self.stream.synchronize()

    def query(self):
        self.owner.visit()
        self.owner.risk_capture()
        name = threading.current_thread().name
        if self.owner.hangs or (self.owner.held.is_set() and name.startswith("ckptd-copy")):
            return False
        self.owner.waits += [name] * (name == "MainThread")
        self.stream.synchronize()
        return True

    def __del__(self):
        self.owner.visit()


class Runtime:
    """CUDA's own calls. `results` has the error that each is to return."""

    def __init__(self, owner):
        self.owner, self.pinned, self.unpinned, self.results, self.pending_error = owner, {}, [], {}, 0
        self.before_unpinning = lambda: None

    def _result(self, name):
        self.owner.visit()
        self.owner.risk_capture()
        self.pending_error = self.results.get(name, 0) or self.pending_error
        return self.results.get(name, 0)

    def cudaHostRegister(self, address, size, flags):
        if not (error := self._result("register")):
            self.pinned[address] = size
        return error

    def cudaHostUnregister(self, address):
        self.before_unpinning()
        if not (error := self._result("unregister")):
            self.unpinned.append(self.pinned.pop(address))
        return error

    def cudaGetErrorString(self, error):
        return {1: "invalid argument", 713: "not registered"}[error]

    def cudaGetLastError(self):
        self.pending_error = 0

    def cudaThreadExchangeStreamCaptureMode(self, mode):
        self.owner.visit()
        self.owner.local.is_relaxed = mode._obj.value == 2


class Device:
    def __init__(self, monkeypatch):
        self.streams, self.waits, self.contexts, self.lock = [], [], set(), threading.RLock()
        self.main, self.local = Stream(self), threading.local()
        self._on_device_0 = Stream(self, number=0)
        # As after set_device. Any other thread starts on device 0.
        self.local.device = 1
        # The threads that have allocated pinned memory.
        self.pinners = set()
        # While it is set, a background copy never sees its end.
        self.held = threading.Event()
        self.capturing = self.hangs = False
        # The background threads that have made a call which breaks a capture, and those whose calls were harmless.
        self.breakers, self.bystanders = set(), set()
        self.runtime = Runtime(self)
        self.queued, self.on_copy = 0, lambda: None
        accelerator = types.SimpleNamespace(
            is_available=lambda: True, current_stream=self._current_stream, set_stream=self._set_stream
        )
        module = types.SimpleNamespace(CUDAGraph=Graph, is_current_stream_capturing=lambda: self.capturing)
        module.cudart, module.device = lambda: self.runtime, self._guard
        module.set_device = lambda where: setattr(self.local, "device", 1)
        replaced = {
            "Stream": functools.partial(Stream, self),
            "Event": functools.partial(Event, self),
            "accelerator": accelerator,
            "empty": self._empty,
            "cuda": module,
            "get_device_module": lambda where: module,
        }
        for source in (device, cuda):
            monkeypatch.setattr(source, "torch", types.SimpleNamespace(**vars(torch) | replaced))
        monkeypatch.setattr(cuda, "_is_cuda", lambda where: True)
        monkeypatch.setattr(cuda, "_runtime", lambda: self.runtime)
        monkeypatch.setattr(cuda, "_warn_once", functools.cache(cuda._warn_once.__wrapped__))
        monkeypatch.setattr(device, "metrics_lane_of", functools.cache(device.Lane))
        monkeypatch.setattr(torch.Tensor, "__float__", functools.partialmethod(Device._read, owner=self))
        monkeypatch.setattr(device, "lane_of", functools.cache(device.Lane))
        monkeypatch.setattr(device, "_spare_events", type(device._spare_events)(list))
        monkeypatch.setattr(copy, "_IS_CPU", lambda tensor: False)
        monkeypatch.setattr(reader, "_host_bytes", lambda tensor: None)
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair, non_blocking=False: self._copy(*pair, non_blocking))

    def visit(self):
        self.contexts |= {1, self.current}

    @property
    def current(self):
        return getattr(self.local, "device", 0)

    @contextlib.contextmanager
    def _guard(self, where):
        """`torch.cuda.device` goes back without making a context."""
        before, self.local.device = self.current, 1
        try:
            yield
        finally:
            self.local.device = before

    def _current_stream(self, *where):
        return getattr(self.local, "stream", self.main) if where or self.current == 1 else self._on_device_0

    def _set_stream(self, stream):
        """It chooses the stream's device too."""
        self.local.device = stream.number
        self.visit()
        if stream.number == 1:
            self.local.stream = stream

    def _empty(self, *args, pin_memory=False, **options):
        if pin_memory:
            self.visit()
            self.pinners.add(threading.current_thread())
        return torch.empty(*args, **options)

    def risk_capture(self):
        if (thread := threading.current_thread()) is not threading.main_thread():
            is_harmless = getattr(self.local, "is_relaxed", False)
            (self.bystanders if is_harmless else self.breakers).add(thread.name.partition("_")[0])

    @staticmethod
    def _read(number, owner):
        owner.risk_capture()
        if threading.current_thread().name != "MainThread":
            owner.visit()
        if getattr(owner.local, "stream", owner.main) is owner.main and threading.current_thread().name != "MainThread":
            owner.breakers.add("a read on the trainer's stream")
        return float(number.item())

    def _copy(self, target, source, non_blocking):
        if not non_blocking:
            return _COPY(target, source)
        self.on_copy()
        self.risk_capture()
        # CUDA moves only the bytes. torch then applies the source's lazy sign on the host, without waiting for them.
        if source.is_conj():
            source = source.conj()
            target.conj_physical_()
        if source.is_neg():
            source = torch._neg_view(source)
            target.neg_()
        with self.lock:
            self._current_stream(1).queue.append((target, source))
            self.queued += 1
        return target

    @property
    def in_flight(self):
        return sum(len(stream.queue) for stream in self.streams)


def pretend_gpu(patch):
    """Have saves say that their tensors were on a GPU, and restores find one.

    Returns a list that gets the device and the size of each tensor that a restore asks for. All are made on the CPU.
    """
    asked, table, empty = [], CopyPlan.table, Builder.empty

    def make(builder, stored, where):
        asked.append((str(where), stored.nbytes))
        return empty(builder, stored, "cpu")

    patch.setattr(CopyPlan, "table", lambda plan, flat: table(plan, flat).replace('"cpu"', '"cuda"'))
    patch.setattr(Builder, "empty", make)
    patch.setattr(
        build, "devices", types.SimpleNamespace(**vars(devices) | {"accelerator": lambda: torch.device("cuda")})
    )
    return asked
