import os

import pytest

from ckptd_common import pages
from ckptd_service.buffer import memory


@pytest.mark.parametrize("size", [4096, pages.HUGE_PAGE, 19 * pages.HUGE_PAGE + 4096])
def test_all_of_a_slot_is_taken_at_once_and_is_blank(fast_folder, size):
    with open(fast_folder / "slot", "w+b") as file:
        memory.allocate(file.fileno(), size, in_memory=True)
        assert os.fstat(file.fileno()).st_blocks * 512 >= size
        assert file.read() == bytes(size)


@pytest.mark.parametrize("node", [0, 1, 2, 7, None])
def test_it_is_taken_on_the_cores_of_the_node_that_was_asked_for(fast_folder, monkeypatch, node):
    usual, seen = os.sched_getaffinity(0), []
    # This process may not run on node 2, and there is no node 7.
    nodes = {0: {min(usual)}, 1: {max(usual)}, 2: {100_000}}
    monkeypatch.setattr(pages, "numa_nodes", lambda: nodes)
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: seen.append(os.sched_getaffinity(0)))
    with open(fast_folder / "slot", "w+b") as file:
        memory.allocate(file.fileno(), 4096, in_memory=True, numa_node=node)
    assert seen == [nodes[node] if node in (0, 1) else usual]
    assert os.sched_getaffinity(0) == usual
