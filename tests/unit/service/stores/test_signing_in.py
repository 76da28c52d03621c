import threading
from concurrent.futures import ThreadPoolExecutor

from ckptd_service.stores.signing_in import OneAtATime


def test_those_who_waited_for_a_failure_share_it_and_a_later_call_tries_again():
    turns, looks, arrived = OneAtATime(), [], threading.Barrier(4)
    lock = turns._lock

    class OnceAllHaveCome:
        def __enter__(self):
            arrived.wait()
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    def look():
        looks.append(OSError("no credentials"))
        raise looks[-1]

    turns._lock = OnceAllHaveCome()
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(turns.run, look) for _ in range(4)]
    assert [call.exception() for call in calls] == 4 * looks
    turns._lock = lock
    assert turns.run(lambda: "found") == "found"
