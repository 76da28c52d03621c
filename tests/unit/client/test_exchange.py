from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ckptd._ranks import exchange, rendezvous
from ckptd._ranks.exchange import Roll
from ckptd._ranks.group import Group


@pytest.fixture(params=["memory", "file"])
def store(request, tmp_path):
    """The tests with real ranks have a TCPStore."""
    inner = dist.HashStore() if request.param == "memory" else dist.FileStore(str(tmp_path / "store"))
    return dist.PrefixStore("job", inner)


def test_a_roll_has_each_ranks_first_value(store):
    values = {2: "two\nlines é", 0: ["a long key"] * 100, 3: ["a long key"] * 100}
    roll = Roll(store, "roll", 4)
    assert (roll.read(), roll.absent()) == ([], [0, 1, 2, 3])
    for rank, value in [*values.items(), (2, "again")]:
        Roll(store, "roll", 4).sign(rank, value)
    assert (roll.is_full(), roll.values, roll.absent()) == (False, values, [1])
    assert roll.values[0] is roll.values[3]
    Roll(store, "roll", 4).sign(1, None)
    assert (roll.read(), roll.is_full()) == ([1], True)


class Counting:
    def __init__(self, store):
        self._store, self.calls = store, []

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self._store, name)


def test_rank_0_reads_no_ballot_by_itself(store):
    members, meetings = tuple(range(16)), []
    for rank in members:
        rendezvous._held.clear()
        meetings.append(rendezvous.Rendezvous(Group(rank, members, Counting(store)), "test", 100, votes=True))
    with ThreadPoolExecutor(len(members)) as pool:
        sums = list(pool.map(lambda meeting: meeting.vote(lambda: meeting.group.rank, sum), meetings))
    assert sums == [sum(members)] * len(members)
    # All its other calls are looks, of which there are more if the others are late.
    assert [call for call in meetings[0].group.store.calls if call not in ("compare_set", "add")] == ["append", "set"]


@pytest.mark.parametrize("ranks", [2, 8192])
def test_waiting_ranks_never_flood_the_store_and_are_not_much_late(monkeypatch, ranks):
    class Clock:
        now, looks = 0.0, []

        def monotonic(self):
            return self.now

        def wait(self, seconds):
            self.now += seconds

    monkeypatch.setattr(exchange, "time", clock := Clock())
    assert not exchange.poll(lambda: clock.looks.append(clock.now), 600, ranks, clock)
    pauses = [(then, now - then) for then, now in zip(clock.looks, clock.looks[1:-1], strict=False)]
    assert all(ranks / pause <= 12_001 and pause <= max(0.7, then / 4.9) for then, pause in pauses)
    assert len(clock.looks) * ranks / 600 < 2200
    assert clock.now == pytest.approx(600)
