"""`persist_every` and `should_stop` on one node."""

import multiprocessing
import os
import re
import signal
import threading
import time

import pytest

import ckptd
from ckptd._saving.pending import PendingSave
from support.processes import PATIENCE, die, eventually
from support.states import assert_same, weights


def statuses(ckpt):
    return [(checkpoint.step, checkpoint.status) for checkpoint in ckpt.checkpoints()]


def test_only_the_first_the_marked_and_the_last_are_flushed(connect, transport, caplog):
    with connect(persist_every=3600, transport=transport) as ckpt:
        for step in range(1, 11):
            save = ckpt.save(step, weights(step), persist=step == 3, tags=["good"] * (step == 5))
            save.wait("durable" if step == 7 else "buffered")
            if step == 8:
                ckpt.tag("late")
        assert statuses(ckpt)[-1] == (10, "buffered")
    assert statuses(connect()) == [(step, "durable") for step in (1, 3, 5, 7, 8, 10)]
    assert [line.partition(" of run")[0] for line in caplog.messages] == ["saving step 1"]


def test_what_retention_is_to_keep_is_flushed(connect):
    with connect(persist_every=3600, keep_every=4, keep_best=ckptd.Best("loss", pending=0)) as ckpt:
        for step in range(1, 11):
            ckpt.save(step, {})
            if step == 6:
                ckpt.record(6, {"loss": 0.1})
        with pytest.raises(ckptd.NotFound, match="only a save with persist=True is sure to stay"):
            ckpt.record(9, {"loss": 0.2})
    assert [step for step, _ in statuses(connect())] == [4, 6, 8, 10]


def test_a_flush_comes_when_its_time_has(connect):
    ckpt = connect(persist_every=0.5)
    ckpt.save(1, {}).wait()
    ckpt.save(2, {})
    eventually(lambda: statuses(ckpt) == [(1, "durable"), (2, "durable")])


def test_a_buffer_of_one_slot_does_not_wait_for_the_clock(serve):
    with serve("--buffer-size", "6Mi").client(persist_every=3600) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, weights(step, 4))
        assert ckpt.save(4, weights(4, 4)).wait().status == "durable"


def save_and_die(address, run):
    ckpt = ckptd.Checkpointer(run, address=address, persist_every=3600)
    for step in (1, 2, 3):
        ckpt.save(step, weights(step)).wait("buffered")
    die()


def test_the_newest_save_of_a_dead_trainer_is_flushed(shared_sidecar, connect, launch, run):
    assert launch(save_and_die, shared_sidecar.address, run).wait() == -signal.SIGKILL
    eventually(lambda: statuses(connect()) == [(1, "durable"), (3, "durable")])
    assert_same(connect().load(), weights(3))


def test_should_stop_shares_the_signals_and_gives_them_back(connect):
    heard = []
    before = signal.signal(signal.SIGUSR1, own := lambda *_: heard.append(1))
    try:
        with connect() as ckpt:
            assert not ckpt.should_stop(1)
            os.kill(os.getpid(), signal.SIGUSR1)
            assert (ckpt.should_stop(2), ckpt.should_stop(3), heard) == (True, True, [1])
            with pytest.raises(TypeError, match="step must be an integer"):
                ckpt.should_stop(None)
        assert (signal.getsignal(signal.SIGUSR1), signal.getsignal(signal.SIGTERM)) == (own, signal.SIG_DFL)
    finally:
        signal.signal(signal.SIGUSR1, before)


def terminate_a_forked_child(address, run):
    ckpt = ckptd.Checkpointer(run, address=address)
    ckpt.should_stop(1)
    context = multiprocessing.get_context("fork")
    running = context.Event()
    child = context.Process(target=lambda: (running.set(), time.sleep(100)))
    child.start()
    running.wait()
    child.terminate()
    child.join()
    return child.exitcode, ckpt.should_stop(2)


def test_a_forked_child_still_dies_of_sigterm(shared_sidecar, launch, run):
    assert launch(terminate_a_forked_child, shared_sidecar.address, run).results() == [[-signal.SIGTERM, False]]


def test_the_loss_of_a_save_that_had_to_be_flushed_is_reported(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client(persist_every=3600)
    ckpt.save(1, {}).wait()
    outage = proxy.outage()
    ckpt.save(2, {}, persist=True).wait("buffered")
    eventually(lambda: outage.fired)
    sidecar.restart(wipe=True)
    outage.lift()
    with pytest.raises(ckptd.Unavailable, match="step 2 was lost"):
        ckpt.flush()


def test_a_wait_for_a_save_that_is_not_sealed_outlasts_the_sidecar(serve, monkeypatch):
    sidecar, may_seal, deliver = serve(), threading.Event(), PendingSave.deliver
    ckpt = sidecar.client(persist_every="1h")
    ckpt.save(1, {}).wait()
    ckpt.save(2, {}).wait("buffered")
    monkeypatch.setattr(PendingSave, "deliver", lambda pending: may_seal.wait() and deliver(pending))
    save = ckpt.save(3, weights(3))
    with pytest.raises(ckptd.Timeout):
        save.wait(timeout=0)
    sidecar.restart()
    eventually(lambda: sidecar.get("/v1/runs/run/ranks")["ranks"][0]["connected"])
    may_seal.set()
    assert save.wait().status == "durable"


def test_the_next_flush_is_uploaded_while_a_commit_waits_and_commits_keep_their_order(serve_s3, proxy):
    ckpt = serve_s3().client()
    ckpt.save(1, {}).wait()
    hold = proxy.hold("^PUT .*/commits/.*-000000000002-")
    saves = [ckpt.save(step, {"step": step}) for step in (2, 3, 4)]
    eventually(lambda: hold.fired and any(re.search(r"^PUT .*/data/.*3-0000/0-", line) for line in proxy.requests))
    assert [save.checkpoint.status == "durable" for save in saves] == [False] * 3
    hold.lift()
    ckpt.flush()
    commits = [re.search(r"^PUT .*/commits/.*-(\d{12})-", line) for line in proxy.requests]
    assert [int(match[1]) for match in commits if match] == [1, 2, 3, 4]


def test_a_tiny_save_takes_six_round_trips_in_a_row(serve_s3, proxy):
    """A round's requests are answered only once all of them have come, so none of them may wait for another."""
    ckpt = serve_s3("--waits", "successor=1h").client()
    ckpt.save(1, {}).wait()
    rounds = [
        ["PUT holds", "PUT data"],
        ["PUT data"],
        ["PUT data"],
        ["PUT commits"],
        ["GET deleting", "GET attempts"],
        ["GET deleted", "PUT latest", "POST delete"],
    ]
    waiting = []

    def wait_for_its_round(request):
        kind = re.search(r"/run/(\w+)|\?(delete)", request.line)
        waiting.append((f"{request.command} {kind[1] or kind[2]}", answer := threading.Event()))
        answer.wait(PATIENCE)

    proxy.inject(r"/run/(?!jobs)|\?delete", rewrite=wait_for_its_round)
    save = ckpt.save(2, {"shared": ckptd.Replicated(weights(2, 0.001))})
    for expected in rounds:
        eventually(lambda expected=expected: len(waiting) >= len(expected))
        answers, waiting[:] = waiting[:], []
        assert sorted(name for name, _ in answers) == sorted(expected)
        for _, answer in answers:
            answer.set()
    save.wait()
    assert not waiting
