"""Keeps Python's cycle collector from holding up the leader of a large job."""

import gc
import sys

# A thousand nodes make some 200,000 objects. A full collection takes 150 ms to go through them, and finds nothing.
_MANY_NODES = 128
# Some 300 MB. Should the heap grow by that much, there is garbage after all.
_GROWTH_IN_BLOCKS = 3_000_000
_NEVER = 1 << 30


class Collector:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        # The size of the heap after the last full collection, while those are put off.
        self._blocks: int | None = None

    def suit(self, nodes: int) -> None:
        """`nodes` is how many others this one is in touch with. Call it several times a second."""
        if nodes < _MANY_NODES:
            if self._blocks is not None:
                gc.set_threshold(*self._usual)
            self._blocks = None
        elif self._blocks is None:
            gc.set_threshold(*self._usual[:2], _NEVER)
            self._blocks = sys.getallocatedblocks()
        elif sys.getallocatedblocks() > self._blocks + _GROWTH_IN_BLOCKS:
            gc.collect()
            self._blocks = sys.getallocatedblocks()
        else:
            # Each report replaces another, so by Python's own count there is long no need, and then much to do.
            gc.collect(1)
