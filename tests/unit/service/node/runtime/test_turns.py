import asyncio
import gc
from collections import Counter

from ckptd_service.node.runtime import collector
from ckptd_service.node.runtime.turns import Turns


def test_few_have_their_turn_in_one_round_and_all_have_it_in_order():
    async def main():
        turns, rounds, served = Turns(), 0, {}

        async def work(number):
            await turns.take()
            served[number] = rounds

        tasks = [asyncio.create_task(work(number)) for number in range(200)]
        await asyncio.sleep(0)
        tasks.pop(100).cancel()
        while not all(task.done() for task in tasks):
            rounds += 1
            await asyncio.sleep(0)
        return served

    served = asyncio.run(main())
    assert list(served) == [number for number in range(200) if number != 100]
    assert max(Counter(served.values()).values()) <= 16


def test_a_large_job_puts_full_collections_off_until_the_heap_has_grown(monkeypatch):
    monkeypatch.setattr(collector, "_GROWTH_IN_BLOCKS", 100_000)
    usual, subject = gc.get_threshold(), collector.Collector()

    def full_collections():
        return gc.get_stats()[2]["collections"]

    subject.suit(1000)
    before = full_collections()
    subject.suit(1000)
    heap = [[] for _ in range(400_000)]
    assert full_collections() == before
    subject.suit(1000)
    assert full_collections() == before + 1
    del heap
    subject.suit(2)
    assert gc.get_threshold() == usual
