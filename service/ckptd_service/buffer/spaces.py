"""The free parts of a window, whose chunks come in order but leave in any. Pure."""

import bisect


class Spaces:
    def __init__(self, size: int) -> None:
        self.free = size
        # Each is a start and a stop. They are in order, and no two touch.
        self._ranges = [(0, size)]

    def take(self, size: int) -> int | None:
        """The offset of the first place that is large enough, if there is one."""
        for at, (start, stop) in enumerate(self._ranges):
            if stop - start >= size:
                self._ranges[at : at + 1] = [(start + size, stop)] if stop - start > size else []
                self.free -= size
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        ranges, stop = self._ranges, start + size
        at = bisect.bisect_left(ranges, (start, stop))
        if at < len(ranges) and ranges[at][0] == stop:
            stop = ranges.pop(at)[1]
        if at and ranges[at - 1][1] == start:
            start = ranges.pop(at := at - 1)[0]
        ranges.insert(at, (start, stop))
        self.free += size
