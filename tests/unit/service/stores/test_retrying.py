import types
from unittest import mock

import pytest

from ckptd_service.errors import NotFound, StoreError
from ckptd_service.stores import retrying


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1.0, pauses=[])
    monkeypatch.setattr(retrying, "time", types.SimpleNamespace(monotonic=lambda: clock.now, sleep=clock.pauses.append))
    return clock


@pytest.mark.parametrize(
    ("error", "tries", "calls"),
    [
        (StoreError("", "busy"), None, retrying.TRIES),
        (StoreError("", "unreachable"), 3, 3),
        (StoreError("", "busy"), 1, 1),
        (StoreError("", "refused"), None, 1),
        (NotFound(""), None, 1),
    ],
)
def test_only_what_may_pass_is_tried_again(clock, error, tries, calls):
    inner = mock.Mock(**{"get.side_effect": error})
    with pytest.raises(type(error)):
        retrying.RetryingStore(inner, tries).get("key")
    assert (inner.get.call_count, len(clock.pauses)) == (calls, calls - 1)
    assert all(pause <= 5 for pause in clock.pauses)


def test_tries_that_each_time_out_do_not_add_up(clock):
    def hang(key):
        clock.now += 61
        raise StoreError("", "unreachable")

    with pytest.raises(StoreError):
        retrying.RetryingStore(mock.Mock(get=hang), None).get("key")
    assert clock.now == 1 + 3 * 61
