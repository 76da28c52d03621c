"""The part of a save that runs in the trainer's thread."""

import zlib
from collections.abc import Mapping
from typing import Any

from .. import _collector
from .._capture import cuda
from .._capture.capture import Capture, CopyPlan
from .._capture.overlap import Overlap
from .._capture.samples import Samples, rota_of
from .._log import Once
from .._state.flatten.walk import flatten
from .._state.objects.memo import Memo
from .._state.tree import layout
from .._state.tree.paths import show
from .._transports.base import Filler
from . import provenance
from .arguments import Labels
from .attempt import Attempt
from .checks import Checks
from .handle import Save
from .pending import PendingSave


class Saver:
    """Copies states for one attempt, and keeps what one save can reuse from the last."""

    def __init__(self, attempt: Attempt, allow_pickle: bool, checks: Checks, overlap: Overlap | None = None) -> None:
        self.attempt = attempt
        self._overlap = overlap
        self._ranks = layout.Ranks(attempt.group.rank, attempt.group.members)
        self._memo = Memo()
        self._allow_pickle = allow_pickle
        self._plan: CopyPlan | None = None
        self._once = Once()
        self._checks = checks
        # A job that is restarted often must not always sample the same tensors first.
        self._turn = zlib.crc32(attempt.writer.attempt.encode())
        if attempt.group.rank == 0:
            provenance.find_out()

    def _capture(self, state: Mapping[Any, Any], *, is_trial: bool = False) -> Capture:
        if not self._ranks.have_drifted and (self._checks.have_drifted or self.attempt.tracker.news.differing):
            # From now on the first rank saves its replicas whole, so what was worked out before no longer holds.
            self._ranks.have_drifted, self._memo = True, Memo()
        # Only here: while a save waits for room, other threads' garbage must still be collected.
        with _collector.paused():
            flat = flatten(state, self._ranks, self._memo, allow_pickle=self._allow_pickle, is_trial=is_trial)
            capture = Capture(flat, self._plan)
        self._plan, numa_node = capture.plan, cuda.nearest_numa_node(next(iter(capture.lanes), None))
        self.attempt.transport.filler = Filler(any(map(cuda.can_pin, capture.lanes)), numa_node)
        for path in capture.flat.bulky:
            self._once.say(
                f"{show(path) or 'the state'} has so many plain values or bytes that it slows each save down. "
                "A tensor or a NumPy array is saved many times faster."
            )
        return capture

    def prepare(self, state: Mapping[Any, Any]) -> None:
        capture = self._capture(state, is_trial=True)
        # The optimizer's entries lengthen the tree as well.
        growth = capture.flat.growth and capture.flat.growth + 4 * len(capture.tree)
        for area in self.attempt.transport.warm(capture.size, growth):
            capture.plan.views(area)
            for device in capture.lanes:
                cuda.pin(area, device)
        rota_of(capture)
        if self._overlap:
            self._overlap.prepare(capture)

    def save(self, id: str, state: Mapping[Any, Any], **given: Any) -> Save:
        """Copy `state`, and leave the rest to the sender. `given` are the arguments of `Labels`."""
        attempt, pending = self.attempt, None
        # Failures count too, so that the ranks go on taking the same samples.
        self._turn += 1
        try:
            labels = Labels(**given)
            capture = self._capture(state)
            samples = Samples(capture, self._turn, attempt.tracker.news.differing)
            pending = PendingSave(attempt.writer, attempt.transport, id, labels, capture, self._checks, samples)
            pending.copy(capture, self._overlap)
        except BaseException as error:
            had_slot = pending is not None and pending.destination.has_had_slot
            if pending:
                pending.release()
            # An interruption may have come just as the sidecar handed a slot out.
            if had_slot or attempt.group.size > 1 or not isinstance(error, Exception):
                attempt.sender.abandon(id, error)
            raise
        attempt.track(pending.progress)
        attempt.sender.send(pending)
        if not pending.progress.copying:
            pending.destination.await_seal(attempt.writer.timeout)
        return Save(pending.progress, attempt)
