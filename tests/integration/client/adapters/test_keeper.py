"""A checkpoint lasts as long as its pointer, whatever the run's own settings. A set stands for Ray's folder."""

import contextlib
import functools

import pytest

import ckptd
from ckptd._adapting.keeper import Keeper
from support.processes import cli
from support.states import assert_same, weights


@pytest.fixture
def pointers():
    return set()


@pytest.fixture
def reporter(pointers):
    def make(ckpt, place="results"):
        keeper = Keeper(ckpt, "ray", place, pointers.copy)

        def report(step, removes=()):
            save = ckpt.save(step, weights(step))
            with contextlib.suppress(ckptd.Timeout):
                save.wait(timeout=0)
            secured = keeper.secure(id := save.checkpoint.id, save.wait, {"loss": step})
            # Saves that are not reported, and would push it out.
            for later in (step + 1, step + 2):
                ckpt.save(later, weights(later)).wait()
            secured.result()
            pointers.difference_update(removes)
            pointers.add(id)
            keeper.tidy(id).result()
            return id

        return report

    return make


def steps_left(ckpt):
    return [found.step for found in ckpt.checkpoints()]


def test_the_users_rules_apply_only_once_the_pointer_is_gone(connect, reporter, shared_sidecar, run):
    report = reporter(ckpt := connect(keep_last=1, keep_every=20, persist_every="1h"))
    ids = [report(10), report(20), report(30)]
    report(40, removes=ids[:2])
    ckpt.save(50, {})
    ckpt.close()
    reader = connect()
    assert steps_left(reader) == [20, 30, 40, 50]
    assert cli("prune", run, "--keep-last", "1", "--yes", "--store", shared_sidecar.store).returncode == 0
    assert (steps_left(reader), reader.get(30).metrics) == ([30, 40, 50], {"loss": 30})
    assert_same(reader.load(ids[2]), weights(30))


def test_without_rules_it_goes_with_its_pointer_unless_it_has_another_tag(connect, reporter):
    report = reporter(ckpt := connect())
    ids = [report(10), report(20)]
    ckpt.tag("release", 20)
    report(30, removes=ids)
    assert [step for step in steps_left(ckpt) if step % 10 == 0] == [20, 30]


def test_a_restart_after_a_rollback_releases_what_was_removed_meanwhile(connect, reporter, pointers):
    report = reporter(ckpt := connect())
    ids = [report(10), report(20), report(30)]
    ckpt.rollback(20)
    pointers.discard(ids[0])
    (ckpt := connect()).restore({})
    reporter(ckpt)(30)
    assert {found.id for found in ckpt.checkpoints() if found.step % 10 == 0} == pointers


def test_what_an_earlier_job_left_in_memory_is_flushed_before_it_is_reported(connect, pointers):
    first = connect(persist_every="1h")
    first.save(1, weights(1)).wait()
    left = first.save(2, weights(2)).wait("buffered")
    keeper = Keeper(later := connect(), "ray", "results", pointers.copy)
    assert later.get(left.id).status == "buffered"
    keeper.secure(left.id, functools.partial(keeper.wait_for, left.id), {"loss": 2}).result()
    assert (later.get(left.id).status, later.get(left.id).metrics) == ("durable", {"loss": 2})


def test_one_that_is_yet_to_be_reported_again_is_not_released(connect, reporter, pointers):
    report = reporter(connect())
    _, first, second = report(10), report(20), report(30)
    pointers.discard(second)
    keeper = Keeper(ckpt := connect(), "ray", "results", pointers.copy)
    keeper.expect(second)
    keeper.tidy(first).result()
    assert ckpt.get(second).tags


@pytest.mark.parametrize("place", ["results", "another experiment"])
def test_nothing_goes_if_all_pointers_have_vanished(connect, reporter, pointers, place):
    reporter(connect())(10)
    pointers.clear()
    (ckpt := connect()).restore({})
    reporter(ckpt, place)(20)
    assert ckpt.get(10).tags
