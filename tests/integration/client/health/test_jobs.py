"""Resumes, how each job ended, and crash loops."""

import os
import re
import signal
import sys

import pytest
import torch.distributed as dist

import ckptd
from support.processes import cli, die, eventually
from support.states import weights


def job(address, ending, save=None):
    with ckptd.Checkpointer("run", address=address) as ckpt:
        ckpt.restore(weights(0))
        if save:
            ckpt.save(save, weights(save)).wait()
        if ending == "sigterm":
            ckpt.should_stop(1)
            os.kill(os.getpid(), signal.SIGTERM)
            assert ckpt.should_stop(2)
        elif ending == "killed":
            die()
        elif ending == "exit":
            sys.exit(3)
        elif ending == "raises":
            raise RuntimeError("out of\nmemory \x1b[31m at s3://me:secret@host")


def left_open(address):
    ckptd.Checkpointer("run", address=address).restore(weights(0))
    raise KeyError("lr")


def exits_with_a_message(address):
    ckptd.Checkpointer("run", address=address).save(1, {})
    sys.exit("diverged")


def past_jobs(sidecar):
    return sidecar.get("/v1/runs/run/jobs")


def test_how_each_job_ended_is_recorded_and_shown(serve, launch):
    sidecar = serve()
    for ending, step in (("closes", 1), ("sigterm", 2), ("raises", 3), ("killed", 4), ("exit", None)):
        launch(job, sidecar.address, ending, step).wait()
    launch(left_open, sidecar.address).wait()
    error = "RuntimeError: out of memory \\x1b[31m at s3://***@host"
    eventually(lambda: sum(bool(j["ended_at"]) for j in past_jobs(sidecar)) == 6)
    jobs = past_jobs(sidecar.restart(wipe=True))
    assert [(j["resumed_step"], j["last_step"], j["ending"], j["error"]) for j in jobs] == [
        (None, 1, "closed", None),
        (1, 2, "stopped", None),
        (2, 3, "crashed", error),
        (3, None, "vanished", None),
        (4, None, "crashed", "SystemExit: 3"),
        (4, None, "crashed", "KeyError: 'lr'"),
    ]
    assert sidecar.get("/v1/runs")[0]["last_job"] == jobs[-1]
    page = sidecar.request("GET", "/v1/runs/run/jobs?order=desc&limit=4")
    assert sidecar.get(f"/v1/runs/run/jobs{page.links['next']['url']}") == jobs[1::-1]
    env = {"CKPTD_STORE": sidecar.store}
    assert f"resumed step 2, saved up to step 3, crashed with {error}" in cli("ls", "run", env=env).stdout
    assert "crashed with KeyError: 'lr'" in cli("ls", env=env).stdout
    assert re.search(r"job .*step 3, vanished\nresumed +2 times\n .*KeyError", cli("show", "run", env=env).stdout)
    assert cli("rm", "run", "--yes", env=env).returncode == 0
    assert not sidecar.run_folder("run").exists()


@pytest.mark.slow
def test_an_exit_with_a_message_is_a_crash_also_without_a_with_block(serve, launch):
    sidecar = serve()
    assert launch(exits_with_a_message, sidecar.address, fresh=True).wait() == 1
    assert [(j["state"], j["error"]) for j in past_jobs(sidecar)] == [("crashed", "SystemExit: diverged")]


@pytest.mark.slow
def test_a_job_that_died_with_its_node_has_vanished_once_another_has_come(serve, launch):
    first = serve("--waits", "heartbeat=200ms")
    (trainer := first.client()).save(1, weights(1)).wait()
    eventually(lambda: past_jobs(first))
    # An evaluator that restores does not make a job that goes on saving look dead.
    launch(job, first.address, "closes").wait()
    eventually(lambda: past_jobs(first)[-1]["ending"])
    trainer.save(2, weights(2)).wait()
    assert [j["state"] for j in past_jobs(first)] == ["training", "closed"]
    first.kill()
    launch(job, (second := serve()).address, "closes").wait()
    eventually(lambda: [j["ending"] for j in past_jobs(second)] == ["vanished", "closed", "closed"])


def test_a_close_in_a_finally_knows_of_the_error_and_a_second_try_is_not_blamed_for_it(serve):
    sidecar = serve()
    try:
        try:
            (ckpt := sidecar.client()).save(1, weights(1))
            raise MemoryError
        finally:
            ckpt.close()
    except MemoryError:
        with sidecar.client() as ckpt:
            ckpt.restore(weights(0))
    eventually(lambda: [j["ending"] for j in past_jobs(sidecar)] == ["crashed", "closed"])


def one_rank_crashes(address):
    with ckptd.Checkpointer("run", address=address) as ckpt:
        ckpt.save(1, weights(1)).wait()
        dist.barrier()
        if dist.get_rank() == 1:
            raise FloatingPointError("the loss is NaN")
        dist.barrier()


def test_the_error_is_that_of_the_rank_that_crashed_first(serve, launch):
    sidecar = serve()
    assert launch(one_rank_crashes, sidecar.address, ranks=2).wait() != 0
    (ended,) = eventually(lambda: [j for j in past_jobs(sidecar) if j["error"]])
    assert (ended["rank"], ended["world_size"], ended["error"]) == (1, 2, "FloatingPointError: the loss is NaN")


@pytest.fixture
def resume(connect, shared_sidecar, run):
    """A job that restores, saves some steps, and then crashes or not. Returns the step that it has resumed from."""
    with connect(keep_last=3) as ckpt:
        for step in (10, 20, 30):
            ckpt.save(step, weights(step))

    def all_have_ended():
        return all(job["ended_at"] for job in shared_sidecar.get(f"/v1/runs/{run}/jobs"))

    def one_job(*saves, error=RuntimeError, **options):
        with pytest.raises(error), connect(keep_last=3, **options) as ckpt:
            found = ckpt.restore(state := weights(0))
            assert state["seed"] == found.step
            for step in saves:
                ckpt.save(step, weights(step)).wait()
            eventually(lambda: not all_have_ended())
            raise error("no luck")
        eventually(all_have_ended)
        return found.step

    return one_job


def test_a_crash_loop_is_named(resume, caplog, shared_sidecar, run):
    # Saving the same step again, as a handler does, is no progress.
    assert [resume(30), resume(), resume(30)] == [30] * 3
    assert "resumed from" not in caplog.text
    assert resume() == 30
    said = r"resumed from step 30 3 times, and no later step was saved. The last job crashed with RuntimeError: no luck"
    assert re.search(rf"{said}.*`ckptd rollback {run} 20 --store \S+` ", caplog.text)
    assert "Step 30 has been resumed 4 times" in cli("ls", run, "--store", shared_sidecar.store).stdout
    resume(40)
    caplog.clear()
    assert (resume(), "resumed from" in caplog.text) == (40, False)


def test_skip_unhealthy_leaves_a_crash_loop_by_one_checkpoint_and_only_once(resume, connect, caplog):
    assert [resume(skip_unhealthy=True) for _ in range(8)] == [30, 30, 30, 20, 30, 30, 30, 30]
    assert caplog.text.count("this job tries step 20, once") == 1
    assert "Going back a checkpoint did not help" in caplog.text
    assert [(c.step, c.abandoned) for c in connect().checkpoints()] == [(10, False), (20, False), (30, False)]


def test_a_job_that_has_gone_back_deletes_nothing_of_what_it_has_left(resume, connect):
    assert [resume(skip_unhealthy=True) for _ in range(3)] == [30] * 3
    # One that is stopped before it has saved has not used the one try up.
    assert resume(skip_unhealthy=True, error=KeyboardInterrupt) == 20
    assert resume(25, 30, skip_unhealthy=True) == 20
    assert [resume(skip_unhealthy=True) for _ in range(5)] == [30] * 5
    resume(40, 50, 60)
    assert [c.step for c in connect().checkpoints() if c.abandoned] == [30]


def test_jobs_that_close_or_are_stopped_make_no_loop(resume, connect, caplog):
    for _ in range(3):
        resume(error=KeyboardInterrupt)
        with connect() as evaluator:
            evaluator.restore(weights(0))
    assert (resume(skip_unhealthy=True), "resumed from" in caplog.text) == (30, False)


def test_a_store_that_takes_no_writes_does_not_hold_up_a_restore(serve_s3, proxy):
    sidecar = serve_s3()
    with sidecar.client() as ckpt:
        ckpt.save(1, weights(1))
    eventually(lambda: past_jobs(sidecar)[0]["ending"])
    refusal = proxy.refuse("^PUT .*/jobs/")
    with sidecar.client() as ckpt:
        assert ckpt.restore(weights(0)).step == 1
        eventually(lambda: refusal.fired and len(past_jobs(sidecar)) == 2)
    # The sidecar gives the reader up once the store has refused its end too.
    eventually(lambda: len(past_jobs(sidecar)) == 1)
    assert sidecar.get("/v1/status")["store"]["healthy"]
