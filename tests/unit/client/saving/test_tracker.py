import pytest

import ckptd
from ckptd._saving.tracker import Progress, Tracker
from ckptd_proto.v1 import sidecar_pb2 as pb
from support.records import id_at


@pytest.fixture
def tracker():
    return Tracker(rank=0, world_size=2)


def save(tracker, step):
    tracker.add(progress := Progress(ckptd.Checkpoint(id_at(step), step, "incomplete", (), {}, 2, 0, 0)))
    return progress


def news(step, status, kind=None, replicated=False, **more):
    error = pb.Error(kind=kind, message=f"step {step} failed") if kind else None
    return pb.Progress(
        checkpoints=[pb.Checkpoint(id=id_at(step), step=step, status=status, error=error, replicated=replicated)],
        **more,
    )


def test_a_failure_that_comes_before_its_save_is_kept_for_the_next_call(tracker):
    tracker.hear(news(1, "failed", "timeout"))
    assert isinstance(save(tracker, 1).error, ckptd.Timeout)
    assert tracker.take_failure(but=id_at(1)) is None
    assert str(tracker.take_failure(but=id_at(2))) == "step 1 failed"
    assert tracker.take_failure() is None


def test_a_superseded_save_has_been_buffered_and_is_no_failure(tracker):
    progress = save(tracker, 1)
    tracker.hear(news(1, "failed", "superseded"))
    assert (progress.reached("buffered"), progress.reached("durable")) == (True, False)
    assert (tracker.take_failure(), tracker.unsettled) == (None, [])


def test_with_replicas_a_save_is_buffered_only_once_it_has_them(tracker):
    progress = save(tracker, 1)
    tracker.hear(news(1, "buffered", replicating=True))
    assert not progress.reached("buffered")
    tracker.hear(news(1, "buffered", replicated=True, replicating=True))
    assert progress.reached("buffered")


def test_a_restarted_sidecar_is_told_what_is_still_open(tracker):
    saves = [save(tracker, step) for step in (1, 2, 3)]
    saves[0].sealed = saves[1].sealed = saves[1].persists = True
    tracker.hear(news(1, "durable", pruning=True))
    request = tracker.watch_request(pb.Writer())
    assert (request.sealed, request.persisting) == ([id_at(2), id_at(1)], [id_at(2)])


def test_a_store_that_keeps_refusing_is_raised_once_for_each_spell(tracker):
    raised = []
    for error, refusals in (("403", 4), ("403", 5), ("403", 6), ("", 0), ("403", 5)):
        tracker.hear(pb.Progress(store_error=error, store_refusals=refusals))
        raised.append(tracker.take_store_failure(patience=3600) is not None)
    assert raised == [False, True, False, False, True]
