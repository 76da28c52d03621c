import asyncio

import pytest

from ckptd_service.transfer.allowance import Allowance
from ckptd_service.transfer.gate import Connections, Gate, Pace

MB = 10**6


async def settle():
    for _ in range(200):
        await asyncio.sleep(0)


def ask(gate, count, memory=0):
    return [asyncio.ensure_future(gate.enter(1, memory, Pace(None))) for _ in range(count)]


def test_a_restore_gets_half_of_the_connections_from_a_flush():
    async def scenario():
        shared = Connections(8)
        uploads, downloads = Gate(shared, 0), Gate(shared, 0)
        flush = ask(uploads, 30)
        await settle()
        restore = ask(downloads, 30)
        assert uploads.running == 8
        for turn in flush[:8]:
            await settle()
            turn.result().end()
        await settle()
        assert (uploads.running, downloads.running) == (4, 4)
        assert [turn.done() for turn in restore[:5]] == [True] * 4 + [False]

    asyncio.run(scenario())


def test_memory_bounds_the_transfers_but_lets_one_large_one_through():
    async def scenario():
        gate = Gate(Connections(8), 100)
        small, large = ask(gate, 3, memory=40), ask(gate, 1, memory=500)
        await settle()
        assert gate.running == 2
        for turn in small:
            assert not large[0].done()
            turn.result().end()
            await settle()
        assert large[0].done()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("cores", "spare", "workers"),
    [(64, 200 * MB, 0), (64, 300 * MB, 1), (64, 299 * MB, 1), (64, 1100 * MB, 5), (64, 10**12, 16), (2, 10**12, 2)],
)
def test_workers_follow_the_cores_and_the_memory_beside_the_buffer(cores, spare, workers):
    assert Allowance.within(cores, spare, None, None).workers == workers
