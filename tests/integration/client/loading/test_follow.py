"""Following a run: what a follower is given, and what retention spares for it."""

import itertools
import math
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ckptd
from support.cluster import Remote
from support.processes import cli, cli_json, eventually, flip
from support.states import assert_same, weights

QUICK = "--waits", "follow=0.05"


def stored_steps(sidecar, env=None):
    return [c["step"] for c in cli_json("ls", "run", "--store", sidecar.store, env=env)]


def holds(sidecar):
    return sorted(path.name for path in sidecar.run_folder("run").glob("holds/[!.]*"))


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints]


@pytest.mark.slow
def test_an_evaluator_ten_times_slower_misses_nothing_and_its_late_scores_count(serve):
    sidecar = serve(*QUICK)
    evaluator = serve(*QUICK).client()
    # The run does not exist yet.
    following, scored = evaluator.follow(timeout=0), []

    def score(found):
        evaluator.read(state := weights(0), found)
        assert_same(state, weights(found.step))
        evaluator.record(found, {"loss": abs(found.step - 7)})
        scored.append(found.step)

    with sidecar.client(keep_last=2, keep_best=ckptd.Best("loss", pending=1)) as trainer:
        for step in range(1, 21):
            trainer.save(step, weights(step)).wait()
            if step % 10 == 0:
                score(next(following))
    assert set(stored_steps(sidecar)) >= set(range(2, 21))
    for found in following:
        score(found)
    assert scored == list(range(1, 21))
    assert (stored_steps(sidecar), evaluator.get("best").step, holds(sidecar)) == ([7, 19, 20], 7, [])


def take_one(me, address):
    me.following = getattr(me, "following", None) or ckptd.Checkpointer("run", address=address).follow()
    return next(me.following).step


@pytest.mark.slow
@pytest.mark.parametrize("trainer_is_gone", [False, True])
def test_when_a_follower_is_killed_retention_catches_up(serve, cleanup, trainer_is_gone):
    sidecar, other = serve(), serve()
    cleanup.callback((follower := Remote()).kill)
    (trainer := sidecar.client(keep_last=2)).save(1, weights(1)).wait()
    assert follower(take_one, other.address) == 1
    for step in range(2, 7):
        trainer.save(step, weights(step)).wait()
    assert follower(take_one, other.address) == 2
    trainer.save(7, weights(7)).wait()
    eventually(lambda: "retention spares step 2, 3, 4 and 5 for" in cli("status", "--address", sidecar.address).stdout)
    assert 'ckptd_run_followed_checkpoints{run="run"} 4' in sidecar.request("GET", "/metrics").text
    assert other.get("/v1/status")["followers"] == [
        {"run": "run", "pid": follower.process.pid, "step": 2, "held_steps": [2, 3, 4, 5, 6]}
    ]
    env = {"CKPTD_STORE": sidecar.store}
    assert "A follower has yet to finish with step 2, 3, 4, 5, 6 and 7." in cli("ls", "run", env=env).stdout
    assert "Step 2 stays, as a follower has yet to finish" in cli("prune", "run", "--yes", env=env).stdout
    assert "followed" in cli("rm", "run", "--yes", env=env).stderr
    if trainer_is_gone:
        trainer.close()
    follower.kill()
    eventually(lambda: stored_steps(sidecar) == [6, 7] and not holds(sidecar))


def test_the_hold_of_a_follower_that_died_with_its_sidecar_lapses(serve, cleanup):
    sidecar, other = serve(), serve()
    cleanup.callback((follower := Remote()).kill)
    with sidecar.client(keep_last=1) as trainer:
        trainer.save(1, weights(1)).wait()
        follower(take_one, other.address)
        other.kill()
        follower.kill()
        trainer.save(2, weights(2))
    assert stored_steps(sidecar) == [1, 2]
    (hold,) = sidecar.run_folder("run").glob("holds/[!.]*")
    position, reach, expiry, token = hold.name.split(".")
    assert int(expiry) <= time.time() + 900
    hold.rename(hold.with_name(f"{position}.{reach}.{int(expiry) - 901}.{token}"))
    assert cli("prune", "run", "--yes", "--store", sidecar.store).returncode == 0
    assert (stored_steps(sidecar), holds(sidecar)) == ([2], [])


def test_it_goes_on_after_restarts_and_a_rollback(serve):
    sidecar = serve()
    following = sidecar.client().follow(timeout=0)
    with sidecar.client(keep_last=1) as trainer:
        for step in (1, 2, 3, 4):
            trainer.save(step, weights(step))
    assert steps(itertools.islice(following, 2)) == [1, 2]
    sidecar.restart().client().rollback(3)
    with sidecar.client(keep_last=1) as trainer:
        trainer.restore(weights(0))
        for step in (4, 5):
            trainer.save(step, weights(step + 100))
    given = [(found.step, sidecar.client().load(found)["seed"]) for found in following]
    assert (given, holds(sidecar)) == ([(3, 3), (4, 104), (5, 105)], [])


def test_where_it_starts(connect):
    ckpt = connect()
    assert steps(ckpt.follow(after="latest", timeout=0)) == []
    saved = [ckpt.save(step, {}, tags=["warm"] * (step == 10)).wait() for step in (10, 20, 30, 40)]
    ckpt.delete(20)
    starts = None, 0, "warm", 20, saved[1], 25, "latest~1", "latest", 1000
    assert [steps(ckpt.follow(after=after, timeout=0)) for after in starts] == (
        [[10, 30, 40]] * 2 + [[30, 40]] * 4 + [[40], [], []]
    )
    with pytest.raises(ckptd.NotFound, match="no tag 'cold'"):
        ckpt.follow(after="cold")
    with pytest.raises(ValueError, match="stage must be"):
        ckpt.follow(stage="copied")


def test_it_waits_for_a_checkpoint_that_another_node_commits(serve):
    following = serve(*QUICK).client().follow(timeout="5m")
    trainer = threading.Thread(target=lambda: serve().client().save(5, weights(5)).wait())
    trainer.start()
    assert next(following).step == 5
    trainer.join()


def test_newest_only_skips_ahead_and_holds_just_the_one_in_hand(serve):
    sidecar = serve()
    trainer, reader = sidecar.client(keep_last=1), sidecar.client()
    following = reader.follow(newest_only=True, timeout=0)
    for step in range(1, 8):
        trainer.save(step, {"weight": torch.tensor([math.nan if step == 7 else step])}).wait()
        if step == 2:
            assert next(following).step == 2
    trainer.close()
    assert stored_steps(sidecar) == [2, 6, 7]
    assert steps(following) == [6]
    assert stored_steps(sidecar) == [6, 7]


def test_buffered_checkpoints_come_only_if_asked_for(serve_s3, proxy):
    sidecar, hold = serve_s3(), proxy.hold()
    (trainer := sidecar.client()).save(1, weights(1)).wait("buffered")
    reader = sidecar.client()
    assert steps(reader.follow(timeout=0)) == []
    following = reader.follow(stage="buffered", timeout=0)
    found = next(following)
    assert (found.status, reader.read(weights(0), found).source) == ("buffered", "memory")
    eventually(lambda: hold.fired)
    hold.lift()
    trainer.save(2, weights(2)).wait()
    assert steps(following) == [2]


def test_leaving_the_loop_or_closing_lets_go_and_a_named_checkpoint_may_be_deleted(serve):
    sidecar = serve()
    ckpt = sidecar.client()
    for step in (1, 2):
        ckpt.save(step, weights(step)).wait()
    for found in ckpt.follow():
        ckpt.delete(found)
        break
    eventually(lambda: not holds(sidecar))
    kept = ckpt.follow()
    assert holds(sidecar)
    ckpt.close()
    assert (holds(sidecar), list(kept), stored_steps(sidecar)) == ([], [], [2])


def test_a_damaged_checkpoint_is_left_out_with_an_error(serve, caplog):
    sidecar = serve()
    with sidecar.client() as trainer:
        for step in (1, 2):
            trainer.save(step, weights(step))
    flip(min(sidecar.run_folder("run").glob("commits/*")))
    assert steps(sidecar.restart(wipe=True).client().follow(timeout=0)) == [2]
    assert "step 1 is left out, as it can't be read" in caplog.text


def test_an_outage_is_not_the_end_and_read_only_keys_are_enough(serve_s3, proxy, caplog):
    sidecar = serve_s3()
    with sidecar.client() as trainer:
        trainer.save(1, weights(1))
    refusal = proxy.refuse("^PUT .*/holds/")
    following = sidecar.client().follow(timeout=0)
    assert refusal.fired
    assert "retention may delete checkpoints before this follower has read them" in caplog.text
    outage = proxy.outage("^GET ")
    lifting = threading.Thread(target=lambda: eventually(lambda: "keeps trying" in caplog.text) and outage.lift())
    lifting.start()
    assert steps(following) == [1]
    lifting.join()


def test_the_trainer_is_not_warned_of_missing_scores_while_a_follower_is_at_work(serve, caplog):
    sidecar = serve()
    trainer, following = sidecar.client(keep_best=ckptd.Best("loss", pending=2)), serve().client().follow()
    for step in range(1, 8):
        trainer.save(step, {}).wait()
    assert "keep_best goes by" not in caplog.text
    following.close()
    for step in range(8, 11):
        trainer.save(step, {}).wait()
    assert "keep_best goes by" in caplog.text


def test_suspect_checkpoints_are_passed_over(connect, caplog):
    ckpt = connect()
    for step in (1, 2, 3, 4):
        ckpt.save(step, {"weight": torch.tensor([math.nan if step == 2 else step])}).wait()
    ckpt.mark(4, "suspect")
    assert [steps(ckpt.follow(newest_only=newest, timeout=0)) for newest in (False, True)] == [[1, 3], [3]]
    assert "step 2 is left out, as it is suspect" in caplog.text


def test_a_copy_is_not_pruned_by_the_rules_of_its_source(serve, tmp_path):
    sidecar, store = serve(), tmp_path / "store"
    for step in (1, 2, 3):
        with sidecar.client(keep_last=1) as trainer:
            trainer.restore({})
            trainer.save(step, {})
        cli_json("cp", "run", "--as", "archive", "--store", store)
    # As any other tool would make it, with no word that it is a copy.
    shutil.copytree(store / "archive", store / "synced", ignore=shutil.ignore_patterns("copy.json"))
    assert "is a copy" in cli("prune", "archive", "--yes", "--store", store).stderr
    for name in ("archive", "synced"):
        reader = sidecar.client(name)
        assert (steps(reader.follow(timeout=0)), steps(reader.checkpoints())) == ([1, 2, 3], [1, 2, 3])
    assert len(cli_json("prune", "archive", "--keep-last", 2, "--yes", "--store", store)["deleted"]) == 1


def begin_to_follow(me, address):
    me.following = ckptd.Checkpointer("run", address=address, timeout=10).follow(timeout=40)


def wait_for_one(me):
    return next(me.following).step


@pytest.mark.slow
def test_a_follower_that_was_suspended_for_longer_than_all_its_timeouts_goes_on(serve, cleanup):
    """It takes gRPC 40 seconds to notice."""
    sidecar = serve("--waits", "silent_follower=2s")
    cleanup.callback((follower := Remote()).kill)
    follower(begin_to_follow, sidecar.address)
    follower.send(wait_for_one)
    eventually(lambda: holds(sidecar))
    os.kill(follower.process.pid, signal.SIGSTOP)
    eventually(lambda: not holds(sidecar))
    sidecar.client().save(1, {}).wait()
    os.kill(follower.process.pid, signal.SIGCONT)
    assert follower.result() == 1


@pytest.mark.parametrize("newest_only", [False, True])
def test_a_run_that_is_replaced_under_a_follower_raises(serve, newest_only):
    sidecar = serve(*QUICK)
    for step in (1, 2):
        with sidecar.client() as trainer:
            trainer.restore({})
            trainer.save(step, {})
    following = sidecar.client().follow(after=1, newest_only=newest_only)
    assert next(following).step == 2
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, following)
        eventually(lambda: sidecar.get("/v1/status")["followers"][0]["step"] is None)
        assert "followed" in cli("rm", "run", "--yes", "--store", sidecar.store).stderr
        cli_json("rm", "run", "--yes", "--force", "--store", sidecar.store)
        with serve().client() as trainer:
            trainer.save(1, {})
        with pytest.raises(ckptd.NotFound, match="removed and begun again"):
            waiting.result()


def score_one(me, address):
    me.ckpt = ckptd.Checkpointer("run", address=address)
    me.following = me.ckpt.follow()
    me.ckpt.record(next(me.following), {"loss": 5})
    next(me.following)


def leave_the_loop(me):
    me.following.close()


@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "left by an error"])
def test_what_an_evaluator_has_not_scored_waits_for_the_next(serve, cleanup, is_killed):
    sidecar = serve()
    cleanup.callback((evaluator := Remote()).kill)
    with sidecar.client(keep_last=1, keep_best=ckptd.Best("loss", pending=1)) as trainer:
        for step in (1, 2, 3):
            trainer.save(step, {}).wait()
        evaluator(score_one, sidecar.address)
        evaluator.kill() if is_killed else evaluator(leave_the_loop)
        eventually(lambda: [int(hold.split(".")[2]) < time.time() for hold in holds(sidecar)] == [True])
        for step in (4, 5):
            trainer.save(step, {})
    assert stored_steps(sidecar) == [1, 2, 3, 4, 5]
    successor = sidecar.client()
    for found in successor.follow(after=1, timeout=0):
        successor.record(found, {"loss": abs(found.step - 3)})
    assert (stored_steps(sidecar), holds(sidecar)) == ([3, 5], [])
