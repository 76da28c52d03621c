"""Random ways to cut a box, for property tests."""

from hypothesis import strategies as st

from ckptd._pieces import Box


def split(draw, box, depth=3):
    """Cuts at any place of any dimension, so that the pieces need not line up and may be empty."""
    if not box.size or not depth or draw(st.integers(0, 4)) == 0:
        return [box]
    dim = draw(st.integers(0, len(box.size) - 1))
    at = draw(st.integers(0, box.size[dim]))

    def changed(values, value):
        return (*values[:dim], value, *values[dim + 1 :])

    low = Box(box.start, changed(box.size, at))
    high = Box(changed(box.start, box.start[dim] + at), changed(box.size, box.size[dim] - at))
    return split(draw, low, depth - 1) + split(draw, high, depth - 1)
