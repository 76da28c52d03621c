import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptd._pieces import Box
from ckptd_service.core.layout import tiles
from ckptd_service.core.records import Piece
from support.boxes import split
from support.seeded import SEEDED


@SEEDED
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(1, 7), st.data())
def test_the_gap_check_agrees_with_counting(shape, parts, data):
    whole = Box.whole(shape)
    boxes = [part for box in split(data.draw, whole) for part in box.split(parts)]
    assert tiles(shape, [Piece(0, 0, *box) for box in boxes])
    boxes = data.draw(st.lists(st.sampled_from(boxes + split(data.draw, whole)), max_size=len(boxes) + 1))
    counts = torch.zeros(shape)
    for box in boxes:
        counts[box.slices_in(whole)] += 1
    assert tiles(shape, [Piece(0, 0, *box) for box in boxes]) == bool((counts == 1).all())
