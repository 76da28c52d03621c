import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptd._pieces import Box
from support.boxes import split
from support.seeded import SEEDED


@SEEDED
@given(st.lists(st.integers(1, 6), max_size=4), st.integers(1, 20), st.data())
def test_any_split_can_be_read_from_any_other_in_chunks(shape, chunk, data):
    whole = Box.whole(shape)
    tensor = torch.arange(1, whole.volume + 1).view(shape)
    pieces = {box: tensor[box.slices_in(whole)].flatten() for box in split(data.draw, whole)}
    for target in split(data.draw, whole):
        result = torch.zeros(target.size, dtype=torch.int64)
        for piece, stored in pieces.items():
            if wanted := piece.intersect(target):
                span = wanted.span_in(piece)
                for start in range(span.start, span.stop, chunk):
                    at = start
                    for box in piece.cover(range(start, min(start + chunk, span.stop))):
                        values, at = stored[at : at + box.volume].view(box.size), at + box.volume
                        if part := box.intersect(wanted):
                            # Added, so that an element that is read twice shows.
                            result[part.slices_in(target)] += values[part.slices_in(box)]
        assert torch.equal(result, tensor[target.slices_in(whole)])
