"""The limit on connections, against made-up links and a made-up clock."""

import heapq
import random

import pytest

from ckptd_service.transfer.concurrency import FEW, Concurrency

MB = 10**6


def simulate(concurrency, each, total, *, count=4000, size=16 * MB, allowed=None, now=0.0):
    """Connections of `each` bytes a second share a link of `total`. Returns the limits and the time at the end.

    The store turns away any transfer that begins beyond `allowed`.
    """
    noise, running, limits = random.Random(0), [], []
    concurrency.note_start(now)
    while count or running:
        while count and len(running) < concurrency.limit:
            if allowed and len(running) >= allowed:
                concurrency.note_throttled(concurrency.round)
            seconds = size / min(each, total / min(concurrency.limit, count + len(running))) * noise.uniform(0.9, 1.1)
            heapq.heappush(running, (now + seconds, seconds, concurrency.round))
            count -= 1
        now, seconds, round = running[0]
        concurrency.note_done(round, size, seconds, len(running), now)
        heapq.heappop(running)
        limits += [concurrency.limit] * bool(count)
    return limits, now


@pytest.mark.parametrize(
    ("each", "total"),
    [(90 * MB, 12_500 * MB), (90 * MB, 1250 * MB), (3 * MB, 125 * MB), (2000 * MB, 2000 * MB)],
    ids=["100 Gbit", "10 Gbit", "slow connections", "one fills it"],
)
def test_it_fills_the_link_with_not_many_more_than_that_takes(each, total):
    limits, seconds = simulate(Concurrency(1024), each, total)
    assert 4000 * 16 * MB / seconds > 0.75 * total
    assert max(limits[len(limits) // 2 :]) <= max(4 * FEW, 3 * total / each)


def test_it_stays_within_its_cap():
    for most in (1, 3, 50):
        assert max(simulate(Concurrency(most), 90 * MB, 12_500 * MB)[0]) == most


def test_it_backs_off_from_a_store_that_throttles_and_grows_again_afterwards():
    concurrency = Concurrency(256)
    limits, now = simulate(concurrency, 90 * MB, 12_500 * MB, allowed=20)
    assert sum(limit > 20 for limit in limits) < len(limits) / 10
    assert simulate(concurrency, 90 * MB, 12_500 * MB, now=now)[0][-1] > 100


def test_a_stray_error_among_many_connections_changes_nothing():
    concurrency = Concurrency(128)
    simulate(concurrency, 90 * MB, 12_500 * MB)
    concurrency.note_throttled(concurrency.round)
    assert concurrency.limit == 128


def test_a_link_that_has_become_narrower_gets_fewer():
    concurrency = Concurrency(256)
    _, now = simulate(concurrency, 90 * MB, 12_500 * MB)
    assert simulate(concurrency, 90 * MB, 900 * MB, now=now)[0][-1] <= 30


def test_small_transfers_teach_it_nothing():
    assert set(simulate(Concurrency(256), 90 * MB, 12_500 * MB, size=10_000)[0]) == {FEW}


@pytest.mark.parametrize(("first_bytes_after", "grows"), [(0.1, True), (2.0, False)])
def test_long_transfers_raise_it_early_unless_the_link_is_choked(first_bytes_after, grows):
    concurrency = Concurrency(256)
    concurrency.note_start(0)
    for _ in range(FEW):
        concurrency.note_flowing(first_bytes_after)
    # A shard's small last pack says nothing about the others.
    concurrency.note_done(concurrency.round, 5000, 0.04, FEW, 0.04)
    concurrency.hurry(0.04)
    assert concurrency.limit == FEW
    concurrency.hurry(3)
    assert (concurrency.limit > FEW) == grows


def test_a_new_sidecar_guesses_sooner_and_checks_its_guess_at_its_next_work():
    concurrency = Concurrency(256)
    for now, is_raised in ((0, True), (10, False)):
        concurrency.note_start(now)
        for _ in range(FEW):
            concurrency.note_flowing(0.05)
        concurrency.hurry(now + 0.1)
        assert (concurrency.limit > FEW) == is_raised
        concurrency.note_done(concurrency.round, 4 * MB, 0.2, FEW, now + 0.2)
