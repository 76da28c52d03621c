"""A large layout is worked on in another process, with the same results."""

import json
import subprocess
from unittest import mock

import pytest

from ckptd_service.core import layout, records
from ckptd_service.errors import Corrupt
from ckptd_service.repository import layouts

RANKS = 4
LISTS = [
    json.dumps([[f"é{n}", "float32", [RANKS, 8], [[n, [rank, 0], [1, 8]]]] for n in range(3)]).encode()
    for rank in range(RANKS)
]


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    monkeypatch.setattr(layouts, "_LARGE", 0)


def test_results_and_errors_come_back():
    with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run:
        merged = layouts.merge(LISTS)
        assert merged == layout.merge(LISTS)
        assert json.loads(layouts.checked(merged, "it", RANKS)) == json.loads(merged)["record"]
        assert json.loads(records.body_of(merged)) == json.loads(merged)["record"]
        with pytest.raises(ValueError, match="leave a gap or overlap in é0"):
            layouts.merge(LISTS[1:])
        with pytest.raises(Corrupt, match="it is not valid"):
            layouts.checked(merged, "it", RANKS - 1)
    assert run.call_count == 4


def test_a_process_that_dies_is_not_taken_for_a_bad_layout(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(RuntimeError, match="ended with status 1"):
        layouts.merge(LISTS)
