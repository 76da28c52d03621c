import types
from unittest import mock

import pytest

from ckptd_service.errors import NotFound, StoreError
from ckptd_service.stores import remote


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1.0, pauses=[])
    monkeypatch.setattr(remote, "time", types.SimpleNamespace(monotonic=lambda: clock.now, sleep=clock.pauses.append))
    return clock


@pytest.mark.parametrize(
    ("error", "tries", "calls"),
    [
        (StoreError("", "busy"), None, remote.TRIES),
        (StoreError("", "unreachable"), 3, 3),
        (StoreError("", "busy"), 1, 1),
        (StoreError("", "refused"), None, 1),
        (NotFound(""), None, 1),
    ],
)
def test_only_what_may_pass_is_tried_again(clock, error, tries, calls):
    call = mock.Mock(side_effect=error)
    with pytest.raises(type(error)):
        remote.repeat(call, tries, None)
    assert (call.call_count, len(clock.pauses)) == (calls, calls - 1)
    assert all(pause <= 5 for pause in clock.pauses)


def test_tries_that_each_time_out_do_not_add_up(clock):
    def hang():
        clock.now += 61
        raise StoreError("", "unreachable")

    with pytest.raises(StoreError):
        remote.repeat(hang, None, None)
    assert clock.now == 1 + 3 * 61
