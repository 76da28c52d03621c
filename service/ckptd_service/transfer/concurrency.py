"""Finds out how many transfers at once move the most bytes. Pure.

It measures in rounds. After each it tries more connections, or fewer, and keeps the change only if that paid.
"""

FIRST = 8
_FEWEST = 2
# While no transfer has ended there is nothing to measure, but the wait itself shows that connections are slow.
HURRY_SECONDS = 0.1
_MOST_UNMEASURED = 64
# More connections must gain this much, and fewer may lose this much.
_GAIN, _LOSS = 1.15, 0.95
_ROUNDS_AT_REST = 8
# A shorter transfer's time is mostly the round trip.
_TELLING_BYTES = 1 << 20


class Concurrency:
    """For one direction. A transfer is judged in the `round` in which it began, or not at all."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.limit = min(FIRST, most)
        self.round = 0
        # Of one connection lately, in bytes a second.
        self.speed: float | None = None
        # While a change is on trial: the limit before it, and that limit's throughput.
        self._before: tuple[int, float] | None = None
        self._is_rising = True
        self._rounds_to_rest = 0
        self._forget_round()

    def _forget_round(self) -> None:
        self._count = self._throttled = 0
        self._moved = self._seconds = 0.0

    def _next_round(self, limit: int) -> None:
        self.limit = max(min(_FEWEST, self.most), min(limit, self.most))
        self.round += 1
        self._forget_round()

    @property
    def may_hurry(self) -> bool:
        return self.speed is None and self.round == 0 and self.limit < min(self.most, _MOST_UNMEASURED)

    def hurry(self) -> None:
        """All connections have been in use for `HURRY_SECONDS`, and no transfer has ended."""
        if self.may_hurry:
            self.limit = min(2 * self.limit, self.most)

    def note_done(self, round: int, size: int, seconds: float, running: int) -> None:
        """`running` counts the transfers that were under way at its end, itself included."""
        if size < _TELLING_BYTES or seconds <= 0:
            return
        self.speed = size / seconds if self.speed is None else 0.75 * self.speed + 0.25 * size / seconds
        # With too little work to fill the connections, their number is not what limits it.
        if round != self.round or 4 * running < 3 * self.limit:
            return
        self._count += 1
        self._moved += size * running
        self._seconds += seconds
        if self._count >= max(4, self.limit // 2):
            self._judge(self._moved / self._seconds)

    def _judge(self, throughput: float) -> None:
        before, self._before = self._before, None
        if before and throughput < before[1] * (_GAIN if self._is_rising else _LOSS):
            self._rest(before[0], then_rise=not self._is_rising)
        elif self._rounds_to_rest:
            self._rounds_to_rest -= 1
            self._next_round(self.limit)
        elif self.limit == (self.most if self._is_rising else min(_FEWEST, self.most)):
            self._rest(self.limit, then_rise=not self._is_rising)
        else:
            self._before = self.limit, throughput
            self._next_round(2 * self.limit if self._is_rising else 3 * self.limit // 4)

    def _rest(self, limit: int, *, then_rise: bool) -> None:
        self._before, self._is_rising, self._rounds_to_rest = None, then_rise, _ROUNDS_AT_REST
        self._next_round(limit)

    def note_throttled(self, round: int) -> None:
        """The store turned a request away. A stray error among many connections is normal, and changes nothing."""
        if round == self.round:
            self._throttled += 1
            if self._throttled >= max(2, self.limit // 16):
                self._rest(self.limit // 2, then_rise=True)
