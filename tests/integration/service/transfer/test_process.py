"""One real worker process."""

import asyncio

import pytest

from ckptd_service.transfer.bulk_socket import Contexts
from ckptd_service.transfer.kinds import GetRange
from ckptd_service.transfer.messages import Setup
from ckptd_service.transfer.process import WorkerDied, WorkerProcess


@pytest.mark.parametrize("dies", [False, True])
def test_a_job_that_nobody_waits_for_harms_no_other(tmp_path, dies):
    """A second Ctrl-C has doctor cancel every task, those that guard a running job too."""

    async def scenario():
        errors, changes = [], asyncio.Queue()
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        process = WorkerProcess(Setup(str(tmp_path), Contexts()), changes.put_nowait)
        await changes.get()
        # With no files, it fails at once.
        dropped, kept = (process.submit(GetRange("run", "pack", (), "shard", 0), [], print) for _ in range(2))
        dropped.cancel()
        while process.load and not dies:
            await asyncio.sleep(0.01)
        process.stop()
        await changes.get()
        assert kept.done()
        assert isinstance(kept.exception(), WorkerDied) == dies
        assert errors == []

    asyncio.run(scenario())
