"""What a rank tells its sidecar of its job."""

import copy
from types import SimpleNamespace

import pytest

from ckptd import _job
from ckptd._ranks.group import Group
from ckptd_proto.v1 import sidecar_pb2 as pb
from support.records import id_at

FIRST, SECOND = Group(0, (0, 1)), Group(1, (0, 1))
ONE, TWO = "000002-aaaaaaaa", "000003-bbbbbbbb"


def during(error, handled):
    error.__context__ = handled
    return error


@pytest.mark.parametrize(
    ("error", "was_stopped", "expected"),
    [
        (None, False, ("closed", "")),
        (None, True, ("stopped", "")),
        (SystemExit(0), False, ("closed", "")),
        (SystemExit("diverged"), False, ("crashed", "SystemExit: diverged")),
        (SystemExit(143), False, ("stopped", "")),
        (SystemExit(1), True, ("stopped", "")),
        (during(SystemExit(1), KeyError("lr")), True, ("crashed", "KeyError: 'lr'")),
        (during(SystemExit("bye"), KeyboardInterrupt()), False, ("stopped", "")),
        (RuntimeError("out of\nmemory"), True, ("crashed", "RuntimeError: out of memory")),
    ],
)
def test_the_ending_follows_from_the_error(error, was_stopped, expected):
    assert _job.ending_of(error, was_stopped=was_stopped) == expected


@pytest.fixture
def told():
    return SimpleNamespace(attended=[], ended=[])


@pytest.fixture
def job(told, monkeypatch):
    stub = SimpleNamespace(Attend=lambda job, **_: told.attended.append(copy.copy(job)), JobEnded=told.ended.append)

    def held(sidecar, doing, make, on_news):
        return SimpleNamespace(renew=lambda: make(stub, {}), end=lambda: None, is_broken=False)

    monkeypatch.setattr(_job, "HeldCall", held)
    return _job.JobReports(SimpleNamespace(hello=pb.HelloReply(), notify=lambda work, *_: work(stub, {})), "run")


def endings(told):
    """Those that the store hears of."""
    kept = [end for end in told.ended if end.ending == "crashed" or not end.start.tentative]
    return [(end.start.id[:6], end.start.parent, end.ending, end.error) for end in kept]


def test_a_crash_before_the_ranks_have_an_attempt_is_rank_0s_to_tell(job, told):
    job.expect(SECOND)
    assert not told.attended
    job.expect(FIRST)
    job.end(KeyError("lr"))
    assert endings(told) == [("000000", "", "crashed", "KeyError: 'lr'")]


@pytest.mark.parametrize("parent", ["", id_at(5)])
def test_a_crash_in_a_restore_or_before_the_first_save_counts_against_what_was_chosen(job, told, parent):
    job.expect(FIRST)
    job.note_choice(FIRST, ONE, parent)
    job.note_choice(FIRST, TWO, "")
    job.end(MemoryError(), only_if_crashed=True)
    job.end(None)
    assert endings(told) == [("000002", parent, "crashed", "MemoryError")]


def test_a_job_that_closes_without_resuming_or_saving_leaves_nothing(job, told):
    job.expect(FIRST)
    job.note_choice(FIRST, ONE, "")
    job.end(None)
    assert (len(told.ended), endings(told)) == (2, [])


def test_a_script_that_only_restores_ends_its_own_job_and_names_no_step(job, told):
    job.note_resume(FIRST, ONE, id_at(5))
    job.end(None)
    assert endings(told) == [("000002", id_at(5), "closed", "")]
    assert not told.ended[0].HasField("step")


def test_a_job_keeps_its_id_through_later_attempts_until_it_resumes_from_elsewhere(job, told):
    job.note_resume(SECOND, ONE, id_at(5))
    job.note_resume(SECOND, TWO, id_at(5))
    job.note_save(SECOND, pb.Writer(attempt=TWO, parent=id_at(5)), 6)
    assert [(one.id, one.attempt, one.rank) for one in told.attended] == [(ONE, ONE, 1), (ONE, TWO, 1)]
    job.note_resume(SECOND, "000004-cccccccc", id_at(4))
    assert (job.id, [(end.start.id, end.step) for end in told.ended]) == ("000004-cccccccc", [(ONE, 6)])


def test_a_first_save_names_the_job_whatever_was_read_since_the_attempt_began(job, told):
    job.note_choice(FIRST, ONE, "")
    job.note_choice(FIRST, TWO, id_at(5))
    job.note_save(FIRST, pb.Writer(attempt=ONE), 1)
    last = told.attended[-1]
    assert (last.id, last.parent, last.tentative) == (ONE, "", False)
