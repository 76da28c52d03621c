import asyncio
from collections import Counter
from types import SimpleNamespace

from ckptd_service.node.peers.calls import Peers


def test_few_nodes_have_their_turn_in_one_round_and_all_have_it():
    async def main():
        peers, rounds, served = Peers(SimpleNamespace(node_name="a", buffer_dir="b")), 0, {}

        async def work(number):
            await peers.take_turn()
            served[number] = rounds

        tasks = [asyncio.create_task(work(number)) for number in range(200)]
        await asyncio.sleep(0)
        tasks.pop(100).cancel()
        while not all(task.done() for task in tasks):
            rounds += 1
            await asyncio.sleep(0)
        return served

    served = asyncio.run(main())
    assert sorted(served) == [number for number in range(200) if number != 100]
    assert max(Counter(served.values()).values()) <= 8
