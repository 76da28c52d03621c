"""One save, from its arguments to the worker's queue."""

import contextlib
import gc
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ckptd_proto import limits, names
from ckptd_proto.names import CheckpointId
from ckptd_proto.v1 import sidecar_pb2 as pb

from ._attempt import Attempt
from ._capture import copy
from ._capture.capture import Capture, Plan, copy_at_once
from ._capture.overlap import Overlap
from ._handle import Progress, Save
from ._models import Checkpoint
from ._settings import flag
from ._state import layout
from ._state.flatten import flatten
from ._state.memo import Memo
from ._transports.area import Area
from ._transports.base import Lease


def check_step(step: Any) -> int:
    try:
        number = None if isinstance(step, bool) else operator.index(step)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"step must be an integer, not a {type(step).__name__}. The call is save(step, state).")
    if not 0 <= number <= limits.MAX_STEP:
        raise ValueError(f"step must be from 0 to {limits.MAX_STEP}, not {number}.")
    return number


def _metric(name: str, value: Any) -> float | torch.Tensor:
    if layout.is_dtensor(value):
        if not all(placement.is_replicate() for placement in value.placements):
            raise ValueError(
                f"the metric {name!r} is a DTensor that takes a collective to read. Pass its full_tensor()."
            )
        value = layout.local_tensor(value)
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex() and copy.lanes([value]):
        # Reading it now would wait for all that is queued on its device.
        return value.detach().clone()
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise ValueError(f"the metric {name!r} must be one number, not {value!r:.60}. Put other values in the state.")


def check_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    return {name: float(value) for name, value in _take_metrics(metrics).items()}


def _take_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float | torch.Tensor]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict, such as {{'loss': loss}}, not a {type(metrics).__name__}.")
    names.check_metric_names(metrics or {})
    return {name: _metric(name, value) for name, value in (metrics or {}).items()}


def check_tags(tags: Iterable[str]) -> tuple[str, ...]:
    return names.tag_names([tags] if isinstance(tags, str) else tags or ())


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The walk makes thousands of short-lived objects, which would set off collections inside the stall."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Saver:
    """Saves for one attempt. `resumed` is the step that it was restored from."""

    def __init__(
        self, attempt: Attempt, resumed: int | None, allow_pickle: bool, overlap: Overlap | None = None
    ) -> None:
        self.attempt = attempt
        self._overlap = overlap
        self._ranks = layout.Ranks(attempt.group.rank, attempt.group.members)
        self._memo = Memo()
        self._allow_pickle = allow_pickle
        self._last = CheckpointId(attempt.id, resumed or 0, -1)
        self._plan: Plan | None = None

    def next_id(self, step: int) -> str:
        last = self._last
        if step < last.step:
            raise ValueError(
                f"step {step} is lower than the last one, {last.step}. To go back, call restore(state, ref) with "
                "the checkpoint to continue from."
            )
        repeat = last.repeat + 1 if step == last.step else 0
        if repeat > limits.MAX_REPEAT:
            raise ValueError(f"step {step} has been saved {repeat} times, which is the limit. Count the step up.")
        # Counted on entry, failures too, or one rank's error would pair its next shard with the others' last.
        self._last = CheckpointId(last.attempt, step, repeat)
        return str(self._last)

    def _capture(self, state: Mapping[Any, Any]) -> Capture:
        # Only here: while a save waits for room, other threads' garbage must still be collected.
        with _collector_paused():
            capture = Capture(flatten(state, self._ranks, self._memo, allow_pickle=self._allow_pickle), self._plan)
        self._plan = capture.plan
        return capture

    def prepare(self, state: Mapping[Any, Any]) -> None:
        capture = self._capture(state)
        # The optimizer's entries lengthen the tree as well.
        growth = capture.flat.growth and capture.flat.growth + 4 * len(capture.tree)
        for area in self.attempt.transport.warm(capture.size, growth):
            capture.plan.views(area)
            copy.pin(area, capture.flat.tensors)
        if self._overlap:
            self._overlap.divide(capture)

    def save(
        self,
        id: str,
        state: Mapping[Any, Any],
        metrics: Mapping[str, Any] | None,
        tags: Iterable[str],
        persist: bool,
        aliases: Iterable[str] = (),
    ) -> Save:
        attempt, step = self.attempt, names.step_of(id)
        leases: list[Lease] = []

        def place() -> Area:
            leases.append(attempt.transport.lease(id, size, label_bytes))
            return leases[0].area

        try:
            tags, aliases, persist = check_tags(tags), check_tags(aliases), flag("persist", persist)
            numbers = _take_metrics(metrics)
            # Only rank 0's are kept.
            sent = numbers if attempt.group.rank == 0 else {}
            label_bytes = names.label_bytes(sent, tags, aliases)
            ready = copy.mark([value for value in numbers.values() if isinstance(value, torch.Tensor)])
            capture = self._capture(state)
            size = capture.size
            background = self._overlap.capture(capture, place) if self._overlap else None
            if self._overlap is None:
                copy_at_once(capture, place())
        except BaseException as error:
            for lease in leases:
                attempt.transport.release(lease)
            if leases or attempt.group.size > 1 or not isinstance(error, Exception):
                attempt.abandon(id, error)
            raise
        arrangement, tree_size = capture.plan.arrangement, len(capture.tree)

        def seal() -> pb.SealRequest:
            if background:
                background.wait()
            copy.finish(ready)
            return pb.SealRequest(
                writer=attempt.writer,
                checkpoint=id,
                chunks=[pb.Chunk(size=size, float_size=width) for size, width in arrangement.chunks(tree_size)],
                tree=pb.Range(offset=arrangement.end, size=tree_size),
                pieces=pb.Range(offset=arrangement.piece_list_at, size=len(arrangement.piece_list)),
                tags=tags,
                persist=persist,
                aliases=aliases,
                metrics={name: float(value) for name, value in sent.items()},
            )

        known = {name: value for name, value in numbers.items() if isinstance(value, float)}
        progress = Progress(
            Checkpoint(id, step, "incomplete", tags, known, attempt.group.size, capture.size, 0, aliases=aliases)
        )
        progress.persists = persist or bool(tags)
        if attempt.group.rank == 0 and attempt.group.size > 1:
            progress.large = capture.plan.large
        progress.copying = background.wait if background else None
        attempt.submit(progress, leases, seal)
        return Save(progress, attempt.wait)
