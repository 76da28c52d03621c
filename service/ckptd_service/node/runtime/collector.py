"""Keeps Python's cycle collector from holding up the leader of a large job."""

import gc
import sys

# A thousand nodes make some 200,000 objects. A full collection takes up to 400 ms for those, and finds nothing.
_MANY_NODES = 128
# Some 300 MB. Should the heap grow by that much, there is garbage after all.
_GROWTH_IN_BLOCKS = 3_000_000
_NEVER = 1 << 30


class Collector:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        # The size of the heap after the last full collection.
        self._blocks = sys.getallocatedblocks()

    def suit(self, nodes: int) -> None:
        """`nodes` is how many others this one is in touch with. Call it several times a second."""
        gc.set_threshold(*self._usual[:2], _NEVER if nodes >= _MANY_NODES else self._usual[2])
        if nodes >= _MANY_NODES and sys.getallocatedblocks() > self._blocks + _GROWTH_IN_BLOCKS:
            gc.collect()
            self._blocks = sys.getallocatedblocks()
        elif nodes >= _MANY_NODES:
            # Each report replaces another, so Python's own count would let the young objects pile up.
            gc.collect(1)
