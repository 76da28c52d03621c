import contextlib
import threading

import pytest

from ckptd._transports import pipeline


@pytest.mark.parametrize("count", [0, 1, 50])
def test_each_batch_is_taken_once_while_its_answer_lasts(count):
    lasting, taken = set(), []

    @contextlib.contextmanager
    def ask(batch):
        lasting.add(batch)
        yield -batch
        lasting.remove(batch)

    pipeline.run(range(count), ask, 8, lambda batch, answer: taken.append((batch, answer, batch in lasting)), 2)
    assert (sorted(taken), lasting) == ([(batch, -batch, True) for batch in range(count)], set())


def test_a_failure_waits_for_no_asker_and_nothing_is_taken_after_it():
    asking, answered, ended, taken = threading.Event(), threading.Event(), threading.Event(), []

    @contextlib.contextmanager
    def ask(batch):
        if batch == "failing":
            asking.wait()
            raise KeyError(batch)
        asking.set()
        answered.wait()
        try:
            yield
        finally:
            ended.set()

    with pytest.raises(KeyError):
        pipeline.run(["slow", "failing", "later"], ask, 2, lambda batch, _: taken.append(batch), 2)
    answered.set()
    assert ended.wait(60)
    assert not taken
