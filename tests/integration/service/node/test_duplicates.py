"""One job is started twice. The one that saves first has the run."""

import contextlib

import pytest

import ckptd
from ckptd._checkpointer import session_of
from support import cluster
from support.processes import eventually


def attempt_id(ckpt):
    return session_of(ckpt).writer().attempts.current.writer.attempt


def twins(sidecars, run, second_is_higher):
    """Two jobs that have restored the same checkpoint. Which of their random ids is the higher must not matter."""
    jobs = [sidecar.client(run) for sidecar in sidecars]
    for job in jobs:
        job.restore({})
    jobs.sort(key=attempt_id, reverse=not second_is_higher)
    return jobs


@pytest.mark.parametrize(
    ("apart", "start", "second_is_higher"),
    [(False, None, False), (False, 500, True), (True, None, True), (True, 500, False)],
)
def test_the_second_to_save_is_refused(serve, apart, start, second_is_higher):
    sidecars = [first := serve(), serve() if apart else first]
    if start:
        first.client().save(start, {}).wait()
    winner, loser = twins(sidecars, "run", second_is_higher)
    winner.save(1000, {"by": "winner"}).wait()
    with pytest.raises(ckptd.Fenced, match="another job that began from the same place"):
        loser.save((start or 0) + 1, {"by": "loser"}).wait()
    assert {sidecar.client().get().step for sidecar in sidecars} == {1000}
    winner.save(1001, {"by": "winner"}).wait()
    assert loser.restore({}).step == 1001


@pytest.mark.slow
def test_it_is_refused_even_if_the_store_is_slow_to_say_so(serve_s3, proxy):
    sidecars = [serve_s3(), serve_s3()]
    winner, loser = twins(sidecars, "run", second_is_higher=True)
    winner.save(1000, {}).wait()
    hold = proxy.hold("attempts")
    save = loser.save(1, {})
    save.wait("buffered")
    hold.lift()
    with pytest.raises(ckptd.Fenced):
        save.wait()
    eventually(lambda: not any(sidecar.get("/v1/status")["queue"] for sidecar in sidecars))
    assert {sidecar.restart().client().restore({}).step for sidecar in sidecars} == {1000}


def attempt_of(me):
    return attempt_id(me.ckpt)


def test_one_on_a_members_node_costs_the_first_no_save(serve, cleanup):
    sidecars = [serve(), serve()]
    ranks = cleanup.enter_context(contextlib.closing(cluster.Ranks(sidecars)))
    loser = sidecars[1].client()
    # Until its random id is the higher one, which would otherwise count as the newer.
    while not (ranks(cluster.restore) and loser.restore({}) is None and attempt_id(loser) > ranks[0](attempt_of)):
        pass
    ranks.reach(1)
    ranks[1](cluster.save, 2)
    with pytest.raises(ckptd.Fenced):
        loser.save(1, {}).wait()
    # It has the node tidy up, as every save does.
    sidecars[1].client("other").save(1, {}).wait()
    ranks[0](cluster.save, 2)
    assert [found.status for found in ranks(cluster.wait, 2)] == ["durable"] * 2
