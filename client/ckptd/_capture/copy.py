"""Copies tensors into a slot, from wherever they are, and keeps every bit."""

import contextlib
import ctypes
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from .._exceptions import Stuck
from .._state.tree.flat import INTEGERS
from .._threads import start_daemon
from .._transports.area import Area
from .._transports.destination import Destination
from . import cuda
from . import device as devices

_COMMON = {torch.float32, torch.bfloat16, torch.float16, torch.int64}
_DTYPE, _DEVICE, _IS_CPU = map(operator.attrgetter, ("dtype", "device", "is_cpu"))
# From this size on torch would use a team of threads.
_PARALLEL_BYTES = 64 << 10
# What one thread of a background copy takes at a time.
_MOVE_BYTES = 16 << 20
_THREADS_FOR_EACH, _MOST_THREADS = 3, 64

Tensors = Sequence[torch.Tensor]
Lanes = Mapping[torch.device, devices.Lane]
Events = Mapping[devices.Lane, devices.Mark]


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers. Those can be copied at any width and strides, and keep every bit."""
    if tensor.is_conj() or tensor.is_neg():
        return tensor
    return tensor.view(INTEGERS.get(tensor.element_size(), tensor.dtype))


def lies_as_saved(tensor: torch.Tensor) -> bool:
    """Whether the host's memory has the very bytes that a shard is to have of it."""
    is_plain = _IS_CPU(tensor) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.untyped_storage().nbytes() >= tensor.nbytes


def _exact(targets: Tensors, sources: Tensors) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for target, source in zip(targets, sources, strict=True):
        if (source.dtype in _COMMON and source.is_contiguous()) or source.is_conj() or source.is_neg():
            yield target, source
        else:
            yield as_integers(target), as_integers(source.detach())


def _with_all_cores(targets: Tensors, sources: Tensors) -> None:
    if not (_COMMON.issuperset(map(_DTYPE, sources)) and all(map(torch.Tensor.is_contiguous, sources))):
        targets, sources = zip(*_exact(targets, sources), strict=True)
    # One call, so that a small tensor costs no trip through Python.
    torch._foreach_copy_(list(targets), list(sources))


def _beside_training(targets: Tensors, sources: Tensors) -> None:
    """With several plain threads for each of torch's, so that it is soon over.

    Torch's threads wait for each other, so all of them are slow for as long as the copy has one of their cores.
    A second team of torch's own would make both teams spin.
    """
    rest, moves = [], []
    for target, source in zip(targets, sources, strict=True):
        if (size := source.nbytes) >= _PARALLEL_BYTES and lies_as_saved(source):
            to, start = target.data_ptr(), source.data_ptr()
            moves += [(to + at, start + at, min(_MOVE_BYTES, size - at)) for at in range(0, size, _MOVE_BYTES)]
        else:
            rest.append((target, source))
    left, helpers, threads = iter(moves), [], min(_MOST_THREADS, _THREADS_FOR_EACH * torch.get_num_threads())

    def move() -> None:
        for each in left:
            ctypes.memmove(*each)

    # No thread may start while Python exits.
    with contextlib.suppress(RuntimeError):
        for _ in range(min(threads, sum(size for _, _, size in moves) // _MOVE_BYTES) - 1):
            helpers.append(start_daemon("copy", move))
    move()
    for helper in helpers:
        helper.join()
    if rest:
        _with_all_cores(*zip(*rest, strict=True))


def lanes(tensors: Tensors) -> Lanes:
    if all(map(_IS_CPU, tensors)):
        return {}
    return {device: lane for device in dict.fromkeys(map(_DEVICE, tensors)) if (lane := devices.lane_of(device))}


def mark(used: Lanes, patience: float) -> Events:
    """The moment of a save on each device. Call it in the thread that queued the work on its tensors."""
    return {lane: lane.mark(patience) for lane in used.values()}


def start(area: Area, targets: Tensors, sources: Tensors, after: Events, *, in_background: bool = False) -> Events:
    """Copies on the host are done when it returns, and those from devices when the events that it returns are."""
    ends, groups = {}, defaultdict(list)
    with torch.inference_mode():
        if not all(map(_IS_CPU, sources)):
            for pair in zip(targets, sources, strict=True):
                groups[pair[1].device].append(pair)
            targets, sources = [], []
        for device, pairs in groups.items():
            some, theirs = zip(*pairs, strict=True)
            if lane := devices.lane_of(device):
                cuda.pin(area, device)
                if cuda.can_pin(device) and not area.is_pinned:
                    # The copy itself would wait for this, with no deadline.
                    after[lane].synchronize()
                ends[lane] = lane.copy(_exact(some, theirs), after[lane])
            elif device.type == "cpu":
                targets, sources = some, theirs
            else:
                for target, source in pairs:
                    target.copy_(source)
        if sources:
            (_beside_training if in_background else _with_all_cores)(targets, sources)
    return ends


def finish(ends: Events) -> None:
    for event in ends.values():
        event.synchronize()


def drain(used: Lanes, destination: Destination, error: BaseException, patience: float) -> None:
    """After a failure: a copy that is still queued would land in whatever the slot holds next."""
    is_safe = False
    try:
        is_safe = all(lane.drain(0 if isinstance(error, Stuck) else patience) for lane in used.values())
    finally:
        if not is_safe:
            destination.spoil()
