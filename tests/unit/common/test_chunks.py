import pytest

from ckptd_common import chunks


@pytest.mark.parametrize(
    ("start", "size", "expected"), [(0, 4, [0]), (3, 2, [0, 1]), (4, 6, [1, 2]), (5, 0, []), (10, 0, [])]
)
def test_the_chunks_that_some_bytes_touch(start, size, expected):
    assert list(chunks.touched(chunks.offsets([4, 2, 4]), start, size)) == expected


def test_groups_keep_within_both_limits_unless_one_chunk_is_larger():
    sizes = [9, 2, 2, 1, 1, 1, 1, 1]
    assert [sizes[group] for group in chunks.groups(sizes, 4, 3)] == [[9], [2, 2], [1, 1, 1], [1, 1]]
    assert not list(chunks.groups([], 4))
