"""Says when to save and when to stop: by the clock, on someone's request, or after a signal."""

import math
import time

from . import _interrupts, _threads
from ._log import log
from ._ranks.cues import Cue, Cues
from ._ranks.group import Group
from ._ranks.rendezvous import Rendezvous
from ._ranks.signals import StopSignals
from ._writer import RunWriter


class Timing:
    """Owns the signal handlers and the `Cues`. It is their `Wishes`, which their thread asks too.

    `only_unhandled` is that of `StopSignals`. Outside the main thread, it hears of no signal.
    """

    def __init__(self, writer: RunWriter, *, only_unhandled: bool = False) -> None:
        self._writer = writer
        self._only_unhandled = only_unhandled
        self._signals: StopSignals | None = None
        self._every = math.inf
        # When the caller was last told to save, or else when the time began to count.
        self._told_at = writer.saved_at or time.monotonic()
        self._group = writer.settings.group
        self._has_begun = self._listens = False
        self._asked_at: int | None = None
        self._cues = self._meet()
        self._catch_signals()

    def _meet(self) -> Cues:
        settings = self._writer.settings
        group, topic = Group.of(self._group), f"{settings.run}/cues{'/adapter' * self._only_unhandled}"
        self._rank = group.members[group.rank]
        return Cues(Rendezvous(group, topic, settings.timeout), settings.timeout, self)

    def _meet_anew(self) -> None:
        self._cues.close()
        self._cues = self._meet()

    def _catch_signals(self) -> None:
        if self._signals is None and _threads.in_main_thread():
            self._signals = StopSignals(only_unhandled=self._only_unhandled)

    @property
    def hears_signals(self) -> bool:
        return self._signals is not None

    @property
    def was_signalled(self) -> bool:
        return self._signals is not None and self._signals.caught

    def seconds_left(self) -> float:
        return max(self._told_at, self._writer.saved_at) + self._every - time.monotonic()

    def note_cue(self) -> None:
        self._told_at = time.monotonic()

    def take(self, pending: Cue) -> Cue:
        if stops := self.was_signalled and not pending.stops:
            log.info("rank %d was asked to stop", self._rank)
        requests = self._writer.job.take_requests() if self._listens else ()
        return Cue(stops, not any(pending) and self.seconds_left() <= 0, requests)

    def _reach(self, step: int, *, takes: bool, looks: bool = True) -> Cue:
        self._catch_signals()
        if self._cues.group.is_outdated:
            self._meet_anew()
        return self._cues.reach(step, takes=takes, looks=looks)

    def listen(self) -> None:
        """Take requests from now on. Where an adapter has rank 0 save alone, all ranks agree and that one listens."""
        if self._has_begun:
            return
        if (acts_alone := self._writer.settings.acts_alone) and self._group is not None:
            self._group = None
            self._meet_anew()
        if not (acts_alone and self._rank):
            _interrupts.run(self._writer.listen)
            self._listens = True
        self._has_begun = True

    def should_save(self, step: int, every: float) -> bool:
        self.listen()
        # With 0 there is nothing to agree on.
        self._every, self._asked_at = every or math.inf, step
        if any(cue := self._reach(step, takes=True)):
            self._writer.owe(cue.requests, persist=cue.stops)
        return any(cue) or not every

    def should_stop(self, step: int) -> bool:
        # A signal since `should_save` waits for the next step, or the job would stop without that save.
        if stops := self._reach(step, takes=False, looks=step != self._asked_at).stops:
            self._writer.job.was_stopped = True
        return stops

    def close(self) -> None:
        self._cues.close()
        if self._signals:
            self._signals.close()
        if self._listens:
            self._listens = False
            self._writer.job.stop_listening()
