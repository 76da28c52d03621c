"""Finds out how many transfers at once move the most bytes. Pure.

While more connections bring more throughput, each stays as quick as it was among few. Once they only share the link or
the CPU, each gets slower. So after each round of transfers the limit doubles if they kept their speed, and otherwise
becomes a little more than the number of full-speed connections that they were worth.
"""

from collections import defaultdict
from dataclasses import dataclass

FEW = 4
# Connections that keep this share of their best speed are not yet in each other's way.
_UNHINDERED = 0.75
_HEADROOM = 1.5
# After the store has asked for less, the limit does not grow for this many rounds.
_ROUNDS_AT_REST = 8
# A shorter transfer's time is mostly the round trip.
_TELLING_BYTES = 1 << 20

# If none of the first few transfers has ended by then, rounds would take long, and the limit grows without them.
# A new sidecar hardly waits, as a job is waiting for it.
_SLOW_SECONDS, _FIRST_SLOW_SECONDS = 0.3, 0.05
# It may be the link that is slow. So it grows only while transfers are seen to move their first bytes this soon.
_SOON_SECONDS = 0.5
# A limit that was found in that way is a guess. It is checked when work next begins, and then this often.
_GUESS_SECONDS = 300.0


@dataclass
class _Sum:
    count: int = 0
    size: int = 0
    seconds: float = 0.0


class Concurrency:
    """For one direction. A transfer is judged in the `round` in which it began, or not at all."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.limit = min(FEW, most)
        self.round = 0
        # Of one connection lately, in bytes a second.
        self.speed: float | None = None
        # Until the first round that does not raise the limit.
        self.is_growing = True
        # By the order of magnitude of their size: the quickest transfers, as the mean size and time of a round.
        self._best: dict[int, tuple[float, float]] = {}
        self._sums: dict[int, _Sum] = defaultdict(_Sum)
        self._running = self._throttled = self._flowing = self._rounds_to_rest = 0
        # While no transfer has ended among few: when they began, and the last guess.
        self._trial: tuple[float, int] | None = None
        # When the next trial is due. There is none once a limit has been measured.
        self._next_trial: float | None = 0.0

    def _next_round(self, limit: int) -> None:
        self.is_growing &= self.limit < limit
        self.limit = max(1, min(limit, self.most))
        self.round += 1
        self._sums.clear()
        self._running = self._throttled = 0

    def note_start(self, now: float) -> None:
        """Work begins after a pause."""
        if self._trial or (self._next_trial is not None and now >= self._next_trial):
            guess = max(self.limit, self._trial[1] if self._trial else 0)
            self._trial, self._flowing, self.speed = (now, guess), 0, None
            self._best.clear()
            self._next_round(FEW)
            self.is_growing = True

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    def note_flowing(self, seconds: float) -> None:
        """A transfer has moved its first bytes, this long after it began."""
        self._flowing += seconds < _SOON_SECONDS

    def hurry(self, now: float) -> None:
        """All connections are in use, and more work is waiting."""
        if self._trial and 3 * self._flowing > self.limit:
            began, guess = self._trial
            if now - began >= (_SLOW_SECONDS if guess > FEW else _FIRST_SLOW_SECONDS):
                self.limit = min(max(8 * self.limit, guess), self.most)

    def note_done(self, round: int, size: int, seconds: float, running: int, now: float) -> None:
        """`running` counts the transfers that were under way at its end, itself included."""
        if size < _TELLING_BYTES or seconds <= 0:
            return
        if self._trial:
            was_checked, self._trial = self._trial[1] > FEW, None
            self._next_trial = now + was_checked * _GUESS_SECONDS if self.limit > FEW else None
        self.speed = size / seconds if self.speed is None else 0.75 * self.speed + 0.25 * size / seconds
        # With too little work to fill the connections, their number is not what limits it.
        if round != self.round or 4 * running < 3 * self.limit:
            return
        alike = self._sums[size.bit_length() // 2]
        alike.count, alike.size, alike.seconds = alike.count + 1, alike.size + size, alike.seconds + seconds
        self._running += running
        if (count := sum(each.count for each in self._sums.values())) >= (self.limit + 1) // 2:
            self._judge(self._running / count)

    def _least_seconds(self, size: float) -> float:
        """A larger transfer has at least the speed of a smaller, and a smaller takes no longer."""
        return min(seconds * max(1, size / known) for known, seconds in self._best.values())

    def _judge(self, running: float) -> None:
        if self.limit <= FEW:
            # These are the new measure, or a store that has become slower would look crowded for ever.
            self._best.clear()
        for magnitude, alike in self._sums.items():
            size, seconds = alike.size / alike.count, alike.seconds / alike.count
            if magnitude not in self._best or size / seconds > self._best[magnitude][0] / self._best[magnitude][1]:
                self._best[magnitude] = size, seconds
        sums = self._sums.values()
        kept = sum(s.count * self._least_seconds(s.size / s.count) for s in sums) / sum(s.seconds for s in sums)
        limit = 2 * self.limit if kept >= _UNHINDERED else max(FEW, int(_HEADROOM * kept * running))
        if self._rounds_to_rest:
            self._rounds_to_rest, limit = self._rounds_to_rest - 1, min(limit, self.limit)
        self._next_round(min(limit, self.most))

    def note_throttled(self, round: int) -> None:
        """The store turned a request away. A stray error among many connections is normal, and changes nothing."""
        if round == self.round:
            self._throttled += 1
            if self._throttled >= max(2, self.limit // 16):
                self._trial, self._next_trial, self._rounds_to_rest = None, None, _ROUNDS_AT_REST
                self._next_round(max(2, self.limit // 2))
