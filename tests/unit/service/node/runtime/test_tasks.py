import asyncio

import pytest

from ckptd_service.errors import NotFound
from ckptd_service.node.runtime.tasks import RestartingTask, Supervisor
from ckptd_service.waits import Waits


@pytest.fixture
def tasks():
    return Supervisor(Waits(first_retry=0.001))


def test_a_worker_that_fails_is_logged_shown_and_run_again(tasks, caplog):
    tries = []

    async def main():
        done = asyncio.Event()

        async def work():
            tries.append(len(tries))
            if len(tries) < 3:
                raise KeyError("injected")
            done.set()

        worker = RestartingTask(tasks, "flushing", "gpt2", work)
        worker.start()
        worker.start()
        await done.wait()
        assert not worker.is_running

    asyncio.run(main())
    assert tries == [0, 1, 2]
    assert tasks.warnings == [
        "flushing for run 'gpt2' has failed 2 times, last with KeyError('injected'). See the log."
    ]
    assert [type(record.exc_info[1]) for record in caplog.records] == [KeyError] * 2


def test_a_worker_that_is_stopped_has_not_failed(tasks):
    async def main():
        began, ended = asyncio.Event(), asyncio.Event()

        async def work():
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

        (worker := RestartingTask(tasks, "leading", None, work)).start()
        await began.wait()
        worker.stop()
        await ended.wait()

    asyncio.run(main())
    assert tasks.warnings == []


@pytest.mark.parametrize(("error", "shown"), [(NotFound("no"), 0), (ValueError("no"), 0), (OSError("no"), 1)])
def test_a_detached_task_gives_its_caller_any_error_and_shows_an_unexpected_one(tasks, error, shown):
    async def fail():
        raise error

    async def main():
        with pytest.raises(type(error)):
            await tasks.detach("sealing", None, fail())

    asyncio.run(main())
    assert len(tasks.warnings) == shown
