"""Carries out the copy of one shard. What may wait was decided beforehand, in `overlap.py`."""

import torch

from .._transports.destination import Destination
from . import copy
from .background import Background
from .capture import Capture
from .overlap import CopySchedule
from .samples import Samples


def at_once(capture: Capture, destination: Destination, samples: Samples, timeout: float) -> None:
    """When it returns the tensors may change, on whatever device and stream."""
    area = destination.area()
    try:
        after = copy.mark(capture.lanes, timeout)
        ends = {**samples.copy(capture, after), **copy.start(area, *capture.pairs(area), after)}
        capture.write_rest(area)
        copy.finish(ends)
    except BaseException as error:
        copy.drain(capture.lanes, destination, error, timeout)
        raise


def overlapped(capture: Capture, destination: Destination, samples: Samples, schedule: CopySchedule) -> Background:
    """Secure the tensors that may change at any moment, and leave the rest to the copying thread."""
    tensors, background = capture.flat.tensors, Background(capture, samples, schedule.watched, schedule.timeout)
    samples.readable = schedule.waits
    try:
        with torch.inference_mode():
            for source in schedule.clone:
                tensors[source] = tensors[source].clone()
        area = destination.area() if schedule.reserves_now else None
        after = copy.mark(capture.lanes, schedule.timeout)
        begun = copy.start(area, *capture.pairs(area, schedule.now), after) if area else {}
        # Not even these hold the host up: the device's next work is put behind them.
        for lane, event in begun.items():
            lane.hold_back(event)
        background.start(schedule.worker, capture, destination, schedule.later, after, begun)
    except BaseException as error:
        background.abort()
        copy.drain(capture.lanes, destination, error, schedule.timeout)
        raise
    return background
