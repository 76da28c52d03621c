"""A save's background copy, and the hook by which optimizers wait for it."""

import contextlib
import operator
import os
import threading
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _interrupts
from .._exceptions import CkptdError, Timeout
from .._state.objects.optimizer import parameters_of
from .._state.tree.paths import show
from .._threads import QueueThread
from .._transports.destination import Destination
from . import copy, device
from .addresses import address_of, local_tensors
from .capture import Capture
from .chunks import ChunkReader
from .samples import Samples

_VERSION = operator.attrgetter("_version")


class Split(NamedTuple):
    """Which parts of a shard may be copied late."""

    # Blobs to copy before `save` returns, and after.
    now: list[int]
    later: list[int]
    # For each of `Flat.tensors`: whether it keeps its values until the copy has ended.
    waits: list[bool]
    # The sources of `now`, if they are small enough to clone.
    aside: list[int] | None
    # Which of the optimizers' tensors are not among `later`.
    unwatched: list[int]


class Background:
    """One save's background copy. `watched` are the live tensors whose version counters must stand still."""

    def __init__(
        self, capture: Capture, destination: Destination, samples: Samples, watched: list[torch.Tensor], timeout: float
    ) -> None:
        self.plan = capture.plan
        self._destination = destination
        self._samples = samples
        self._pid = os.getpid()
        self._timeout = timeout
        self._watched, self._versions = watched, list(map(_VERSION, watched))
        self._owners = watched
        self._tensors = list(capture.flat.tensors)
        self._ends: copy.Events = {}
        self._error: Exception | None = None
        # Then it takes as long as a disk or the store does, and each of its own waits has a deadline.
        self._is_chunkwise = False
        self._lock, self._claimed = threading.Lock(), threading.Lock()
        self._placed, self._queued, self._done = threading.Event(), threading.Event(), threading.Event()

    def start(self, thread: QueueThread, capture: Capture, split: Split, clone: list[int] | None) -> None:
        """Secure the tensors that may change at any moment, and leave the rest to `thread`.

        If there is a list of them to `clone`, that thread also waits for the slot in the trainer's place.
        """
        tensors, destination = capture.flat.tensors, self._destination
        self._samples.readable = split.waits
        try:
            with torch.inference_mode():
                for source in clone or ():
                    tensors[source] = tensors[source].clone()
            area = destination.area() if clone is None else None
            after = copy.mark(capture.lanes, self._timeout)
            begun = copy.start(area, *capture.pairs(area, split.now), after) if area else {}
            # Not even these hold the host up: the device's next work is put behind them.
            for lane, event in begun.items():
                lane.hold_back(event)
            gate.pending.append(self)
            thread.start(lambda: self._run(capture, split.later if clone is None else None, after, begun))
        except BaseException as error:
            self._abort()
            copy.drain(capture.lanes, destination, error, self._timeout)
            raise

    def _run(self, capture: Capture, blobs: list[int] | None, after: copy.Events, begun: copy.Events) -> None:
        """`after` marks the moment of the save, and `begun` the end of any copies that were queued at once."""
        if not self._claimed.acquire(blocking=False):
            return
        try:
            if area := self._destination.area():
                self._placed.set()
            sampled = self._samples.copy(capture, after, in_background=True)
            if area:
                self._ends = {**sampled, **copy.start(area, *capture.pairs(area, blobs), after, in_background=True)}
                self._queued.set()
                capture.write_rest(area)
            else:
                self._ends, self._is_chunkwise = sampled, True
                self._destination.send(ChunkReader(capture, after, in_background=True))
            copy.finish(begun)
            copy.finish(self._ends)
            self._check()
        except Exception as error:
            self._error = error
            copy.drain(capture.lanes, self._destination, error, self._timeout)
        finally:
            self._end()

    def _end(self) -> None:
        with self._lock:
            self._watched, self._owners, self._tensors = [], [], []
        if self in gate.pending:
            gate.pending.remove(self)
        for event in (self._placed, self._queued, self._done):
            event.set()

    def _abort(self) -> None:
        """For a save that was interrupted: return once the copy has ended, or can no longer begin."""
        if self._claimed.acquire(blocking=False):
            self._end()
        # The interruption is the error to show.
        with contextlib.suppress(Timeout):
            self._await(self._done)

    def concerns(self, parameters: list[torch.Tensor]) -> bool:
        return self._pid == os.getpid() and not set(map(id, parameters)).isdisjoint(map(id, self._owners))

    def got_its_slot(self) -> bool:
        """Wait until the copy has room for all of it in the buffer, or has ended."""
        self._await(self._placed)
        return self._error is None

    def _check(self) -> None:
        """Fail the save if a watched tensor has changed. It looks once: at the copy's end, or before a step."""
        with self._lock:
            watched, self._watched = self._watched, []
            moved = [tensor for tensor, was in zip(watched, self._versions, strict=False) if tensor._version != was]
            if moved:
                plan, address = self.plan, address_of(local_tensors(moved)[0])
                addresses = (address_of(self._tensors[source]) for source in plan.sources)
                paths = (path for path, its in zip(plan.paths, addresses, strict=True) if its == address)
                self._error = CkptdError(
                    f"{show(next(paths, ())) or 'a parameter'} changed while it was being copied in the background. "
                    'With overlap=True, call wait("copied") on the save before writing to parameters or to an '
                    "optimizer's state, other than by its step()."
                )

    def _await(self, event: threading.Event, timeout: float | None = None) -> None:
        """Without `timeout`, it gives the copy all the time that it may need."""
        seconds = 2 * self._timeout if timeout is None else timeout
        while not event.wait(min(seconds, threading.TIMEOUT_MAX / 2)):
            if timeout is not None or not self._is_chunkwise:
                raise Timeout(f"the background copy of a save has not ended after {seconds:g} s.")

    def before_step(self) -> None:
        # A device waits by itself, so there the host only needs the copies to be queued.
        self._await(self._queued)
        self._check()
        for lane, event in self._ends.items():
            lane.hold_back(event)

    def wait(self, timeout: float | None = None) -> None:
        """Raises if the copy is not what the tensors held at the save."""
        self._await(self._done, threading.TIMEOUT_MAX if timeout is None else timeout)
        if self._error:
            raise self._error


class _Gate:
    """A hook on the steps of all optimizers, as one that is not in the state may share its parameters."""

    def __init__(self) -> None:
        self.pending: list[Background] = []
        # By the id of an optimizer's first parameter: whether its steps have all been seen to come through here.
        self.seen: dict[int, bool] = {}
        # Such a graph may hold a step, and its replays run no hooks.
        self.graphs_came_first = False
        self._users = 0
        self._handle: Any = None

    def open(self) -> None:
        self._users += 1
        if self._handle is None:
            self.graphs_came_first = device.graphs_exist()
            # A compiled step must really call it each time, and not trace it once.
            self._handle = register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))

    def close(self) -> None:
        self._users -= 1
        if not self._users and not self.pending:
            self._handle.remove()
            self._handle = None
            self.seen.clear()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = parameters_of(optimizer)
        if parameters:
            capturing = any(lane.is_capturing() for lane in copy.lanes(parameters[:1]).values())
            self.seen[id(parameters[0])] = self.seen.get(id(parameters[0]), True) and not capturing
        for background in list(self.pending):
            if background.concerns(parameters):
                _interrupts.run(background.before_step)


gate = _Gate()
