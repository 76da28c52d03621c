"""Ranks that are suspended, slow or absent."""

import contextlib
import logging
import threading
import time

import psutil
import pytest
import torch.distributed as dist

import ckptd
from ckptd._saving import attempt
from support import cluster
from support.processes import eventually
from support.states import assert_same, weights


def save_alone(address, run):
    # Over before the sidecar has answered, as it is for a large first save.
    attempt._ABSENT_AFTER = 0
    said = []
    logging.getLogger("ckptd").addFilter(lambda record: said.append(record.getMessage()) or True)
    ckpt = ckptd.Checkpointer(run, address=address, timeout=120)
    ckpt.restore({})
    if dist.get_rank() == 0:
        for step in range(12):
            ckpt.save(step, {})
        eventually(lambda: any("sent nothing" in line for line in said))
    dist.barrier()
    with contextlib.suppress(ckptd.Timeout):
        ckpt.close()
    return [line for line in said if "so far" in line]


def test_a_rank_that_saves_alone_is_soon_told(serve, run, launch):
    assert attempt._ABSENT_AFTER < 30
    # Beside a job with large shards, it would get room for only a few of its saves.
    (warning,), *others = launch(save_alone, serve().address, run, ranks=3).results()
    assert "ranks 1 and 2 sent nothing" in warning and 'process_group="local"' in warning
    assert others == [[], []]


@pytest.mark.slow
def test_a_job_that_is_suspended_between_two_ranks_saves_goes_on(serve, cleanup):
    sidecar = serve("--waits", "deserted=0.1s")
    ranks = cleanup.enter_context(contextlib.closing(cluster.Ranks([sidecar] * 2, timeout=600)))
    ranks.reach(1)
    ranks[0](cluster.save, 2)
    eventually(lambda: sidecar.get("/v1/runs/run/ranks")["ranks"][0]["stage"] == "sealed")
    for rank in ranks:
        psutil.Process(rank.process.pid).suspend()
    # Until gRPC has given their connections up, and a whole other run has come and gone.
    eventually(lambda: not any(rank["connected"] for rank in sidecar.get("/v1/runs/run/ranks")["ranks"]))
    time.sleep(0.5)
    sidecar.client("other").save(1, {}).wait()
    for rank in ranks:
        psutil.Process(rank.process.pid).resume()
    ranks[1](cluster.save, 2)
    assert [found.status for found in ranks(cluster.wait, 2)] == ["durable"] * 2


def test_ranks_that_have_died_are_not_waited_for(serve, cleanup):
    sidecar = serve("--waits", "deserted=0.1s")
    ranks = cleanup.enter_context(contextlib.closing(cluster.Ranks([sidecar] * 2, timeout=10**6)))
    ranks.reach(1)
    ranks[0](cluster.save, 2)
    eventually(lambda: sidecar.get("/v1/runs/run/ranks")["ranks"][0]["stage"] == "sealed")
    ranks.close()
    eventually(lambda: "never saved it" in str(sidecar.get("/v1/runs/run/checkpoints/2")))


def read_slowly(address, run):
    """Rank 1 takes longer than the timeout in all, but never that long for one chunk."""
    from ckptd._transports.fetch import Fetcher

    rank, accept, turn = dist.get_rank(), Fetcher._accept, threading.Lock()
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.save(1, {str(n): weights(n + rank, 0.25) for n in range(30)})

    def slowly(*args):
        with turn:
            time.sleep(0.4 * rank)
        return accept(*args)

    Fetcher._accept = slowly
    state, began = {str(n): weights(0, 0.25) for n in range(30)}, time.monotonic()
    dist.barrier()
    with ckptd.Checkpointer(run, address=address, timeout=5) as ckpt:
        ckpt.restore(state)
    assert_same(state["7"], weights(7 + rank, 0.25))
    return time.monotonic() - began > 10


@pytest.mark.slow
def test_a_rank_that_reads_for_longer_than_the_timeout_is_waited_for(shared_sidecar, run, launch):
    assert launch(read_slowly, shared_sidecar.address, run, ranks=2).results() == [True, True]
