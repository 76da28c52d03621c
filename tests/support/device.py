"""A stand-in for torch's streams and events, under which ckptd takes all tensors to be on device 1 of several."""

import functools
import threading
import types

import torch

from ckptd._capture import copy, device
from ckptd._loading import reader

_COPY = torch.Tensor.copy_


class Graph:
    pass


class Stream:
    """Its copies run as late as the events allow: when the host waits, or when the trainer's work must follow."""

    def __init__(self, owner, device=None):
        self.owner, self.device, self.queue = owner, device, []
        owner.streams.append(self)

    def synchronize(self):
        with self.owner.lock, torch.inference_mode():
            while self.queue:
                _COPY(*self.queue.pop(0))


class Event:
    """As in CUDA 12, most calls go to the event's device and back, which makes a context on the thread's own."""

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

    def synchronize(self):
        self.owner.waits.append(threading.current_thread().name)
        self.stream.synchronize()

    def query(self):
        if self.owner.held.is_set() and threading.current_thread().name.startswith("ckptd-copy"):
            return False
        self.stream.synchronize()
        return True

    def __del__(self):
        self.owner.visit()


class Device:
    def __init__(self, monkeypatch):
        self.streams, self.waits, self.contexts, self.lock = [], [], set(), threading.RLock()
        self.main, self.local = Stream(self), threading.local()
        self.local.stream = self.main
        # While it is set, a background copy never sees its end.
        self.held = threading.Event()
        self.capturing = False
        self.queued, self.on_copy = 0, lambda: None
        accelerator = types.SimpleNamespace(
            is_available=lambda: True,
            current_stream=lambda where=None: getattr(self.local, "stream", self.main),
            set_stream=lambda stream: setattr(self.local, "stream", stream),
        )
        module = types.SimpleNamespace(CUDAGraph=Graph, is_current_stream_capturing=lambda: self.capturing)
        replaced = {
            "Stream": functools.partial(Stream, self),
            "Event": functools.partial(Event, self),
            "accelerator": accelerator,
            "cuda": module,
            "get_device_module": lambda where: module,
        }
        monkeypatch.setattr(device, "torch", types.SimpleNamespace(**vars(torch) | replaced))
        monkeypatch.setattr(device, "lane_of", functools.cache(device.Lane))
        monkeypatch.setattr(device, "_spare_events", type(device._spare_events)(list))
        monkeypatch.setattr(copy, "_IS_CPU", lambda tensor: False)
        monkeypatch.setattr(reader, "_host_bytes", lambda tensor: None)
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair, non_blocking=False: self._copy(*pair, non_blocking))

    def visit(self):
        self.contexts |= {1} if hasattr(self.local, "stream") else {0, 1}

    def _copy(self, target, source, non_blocking):
        if not non_blocking:
            return _COPY(target, source)
        self.on_copy()
        with self.lock:
            self.local.stream.queue.append((target, source))
            self.queued += 1
        return target

    @property
    def in_flight(self):
        return sum(len(stream.queue) for stream in self.streams)
