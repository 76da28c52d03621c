"""`ckptd status`, `ckptd ls`, REST, the page's routes and the metrics give one true answer on a job's state."""

import contextlib
import math
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import pytest

import ckptd
from support.cluster import Remote
from support.processes import cli, cli_json, eventually
from support.states import weights

# For a longer run: so many seeds, each with more events.
HISTORIES = int(os.environ.get("CKPTD_TEST_JOB_HISTORIES", "0"))


def begin(me, address):
    me.ckpt = ckptd.Checkpointer("run", address=address, timeout=60)
    me.step = found.step if (found := me.ckpt.restore({})) else 0


def save(me, until="durable"):
    me.step += 1
    me.ckpt.save(me.step, {}).wait(until)


def own_pid(me):
    return os.getpid()


def close(me):
    me.ckpt.close()


def crash(me):
    try:
        raise KeyError("labels")
    except KeyError:
        with contextlib.suppress(ckptd.CkptdError):
            me.ckpt.close(timeout=0)


@pytest.fixture
def start(cleanup):
    """Starts a job that restores and saves once."""

    def start(sidecar):
        cleanup.callback((job := Remote()).kill)
        job(begin, sidecar.address)
        job(save)
        return job

    return start


def outlook(sidecar):
    return sidecar.get("/v1/runs/run/outlook")


def answers(sidecar, *, store_answers=True):
    """The run's state as each place gives it. The status and the metrics leave out a run that is over."""
    found = [sidecar.request("GET", "/v1/runs/run/outlook").json().get("state", "unknown")]
    found += [run["state"] for run in sidecar.get("/v1/status")["runs"]]
    found += [key[2] for key in sidecar.metrics() if key[0] == "ckptd_run_state"]
    if store_answers:
        found += [sidecar.get("/v1/runs/run")["state"], sidecar.get("/dashboard/runs/run")["outlook"]["state"]]
    return found


def await_state(sidecar, state, *, store_answers=True):
    def agree():
        found = set(answers(sidecar, store_answers=store_answers))
        assert state == "closed" or "closed" not in found
        # After a restart in an outage, nothing is left that tells of a job whose end the store has.
        return found == {state} or (found == {"unknown"} and not store_answers and state != "training")

    eventually(agree)
    if store_answers:
        eventually(lambda: cli_json("ls", "--store", sidecar.store, env=sidecar.env)[0]["state"] == state)


def listed(sidecar):
    """What the commands say on the sidecar's host: the state among all runs, and the pages of the run and its save."""
    env = sidecar.env | {"CKPTD_ADDRESS": sidecar.address, "CKPTD_STORE": sidecar.store}
    return cli_json("ls", env=env)[0]["state"], [cli(name, "run", env=env).stdout for name in ("ls", "show")]


@pytest.mark.parametrize("end", ["crashed", pytest.param("vanished", marks=pytest.mark.slow)])
def test_an_end_that_the_store_refuses_outlives_the_sidecar(serve_s3, proxy, start, end):
    sidecar = serve_s3()
    job = start(sidecar)
    await_state(sidecar, "training")
    refusal = proxy.refuse("^PUT")
    job(save, "buffered")
    store = eventually(lambda: outlook(sidecar) and (s := sidecar.get("/v1/status")["store"])["fault"] and s)
    assert (store["fault"], "A job can still resume" in store["consequence"]) == ("unwritable", True)
    if end == "crashed":
        job(crash)
    job.kill()
    eventually(lambda: "is not stored yet" in str(sidecar.get("/v1/status")["warnings"]))
    assert answers(sidecar.restart()) == [end] * 5
    said = "crashed with KeyError: 'labels'" if end == "crashed" else end
    assert f"state: {said}" in cli("status", "--address", sidecar.address).stdout
    state, pages = listed(sidecar)
    assert (state, [said in page for page in pages]) == (end, [True, True])
    refusal.lift()
    eventually(lambda: not list(sidecar.buffer.glob("*.job")))
    await_state(sidecar.restart(wipe=True), end)
    assert said in cli("ls", "--store", sidecar.store, env=sidecar.env).stdout


def test_a_close_that_the_store_refuses_is_not_listed_as_vanished(serve_s3, proxy, start):
    job = start(sidecar := serve_s3())
    refusal = proxy.refuse("^PUT")
    job(close)
    job.kill()
    state, pages = listed(sidecar)
    assert (state, "vanished" in str(pages), set(answers(sidecar))) == ("closed", False, {"closed"})
    refusal.lift()


def test_what_a_frozen_job_has_at_risk_is_unknown_to_a_new_sidecar(serve_s3, proxy, start):
    job = start(sidecar := serve_s3())
    hold = proxy.hold("^PUT .*/commits/")
    job(save, "buffered")
    eventually(lambda: hold.fired)
    os.kill(job(own_pid), signal.SIGSTOP)
    await_state(sidecar.restart(), "unknown")
    assert outlook(sidecar)["unsaved_seconds"] is None
    assert ("ckptd_run_unsaved_seconds", "run") not in sidecar.metrics()
    hold.lift()


def test_a_kill_between_two_restarts_of_the_sidecar_stays_vanished(serve, start):
    job = start(sidecar := serve())
    await_state(sidecar.restart(), "training")
    job.kill()
    await_state(sidecar, "vanished")
    assert set(answers(sidecar.restart())) == {"vanished"}
    await_state(sidecar, "vanished")


def test_a_reader_does_not_hide_a_crash_and_the_ranks_are_those_of_the_live_job(serve, start):
    job = start(sidecar := serve())
    with sidecar.client() as reader:
        reader.restore({})
    await_state(sidecar, "training")
    # This one stays open.
    sidecar.client().restore({})
    job(save)
    job(crash)
    assert [run["resume"]["step"] for run in sidecar.get("/v1/status")["runs"]] == [2]
    await_state(sidecar, "crashed")
    dead = sidecar.get("/v1/runs/run/ranks")["attempt"]
    assert outlook(sidecar)["job"]["id"] == dead
    sidecar.client().restore({})
    await_state(sidecar, "training")
    eventually(lambda: (job := sidecar.get("/v1/runs/run/ranks"))["attempt"] > dead and job["ranks"][0]["connected"])
    assert sidecar.get("/v1/runs/run/ranks")["attempt"] == outlook(sidecar)["job"]["id"]


def test_a_crash_before_the_first_save_and_one_inside_restore(serve, tmp_path):
    sidecar = serve()
    with contextlib.suppress(KeyError), sidecar.client() as ckpt:
        ckpt.restore({})
        raise KeyError("labels")
    await_state(sidecar, "crashed")
    assert "began the run, crashed with KeyError" in cli("ls", "run", "--store", sidecar.store).stdout
    for verb, *rest in (["show"], ["verify"], ["du"], ["prune", "--keep-last=1"], ["cp", "--to", tmp_path / "copy"]):
        done = cli(verb, "run", *rest, "--store", sidecar.store)
        assert done.returncode == 0 or "has no " in done.stderr
    with sidecar.client() as ckpt:
        ckpt.save(1, weights(1))
    await_state(sidecar, "closed")
    with pytest.raises(ckptd.StateMismatch), sidecar.client() as ckpt:
        ckpt.restore({"other": weights(1)})
    await_state(sidecar, "crashed")
    assert "StateMismatch" in outlook(sidecar)["job"]["error"]
    assert cli("rm", "run", "--yes", "--store", sidecar.store).returncode == 0
    assert cli_json("status", "--address", sidecar.address)["runs"] == []


def test_an_exception_is_not_kept_waiting_by_a_store_that_begins_to_fail(serve_s3, proxy, caplog):
    sidecar = serve_s3()
    hold, outage = proxy.hold(), proxy.outage()
    with pytest.raises(KeyError), sidecar.client(timeout=3600) as ckpt:
        ckpt.save(1, weights(1)).wait("buffered")
        eventually(lambda: hold.fired)
        # The job's end is told just before it waits for its saves.
        waiting = threading.Thread(target=lambda: (eventually(lambda: "crashed" in answers(sidecar)), hold.lift()))
        waiting.start()
        raise KeyError("labels")
    waiting.join()
    assert "the sidecar keeps trying" in caplog.text
    outage.lift()
    eventually(lambda: sidecar.get("/v1/runs/run")["latest_durable"])


def test_in_an_outage_no_part_of_the_runs_passes_for_all(serve_s3, proxy, start):
    sidecar = serve_s3()
    with sidecar.client("finished") as ckpt:
        ckpt.save(1, {})
    start(sidecar)
    assert [run["name"] for run in sidecar.get("/v1/runs")] == ["finished", "run"]
    refusal = proxy.refuse()
    assert sidecar.request("GET", "/v1/runs").status_code == 503
    assert sidecar.get("/v1/runs/run")["stale"]
    refusal.lift()


def test_a_folder_that_is_moved_under_a_job_is_not_made_again(serve, tmp_path):
    ckpt = (sidecar := serve()).client()
    ckpt.save(1, {}).wait()
    await_state(sidecar, "training")
    shutil.move(sidecar.store, tmp_path / "moved")
    (second := ckpt.save(2, {})).wait("buffered")
    for _ in range(2):
        eventually(lambda: any(a["error"] for a in sidecar.get("/v1/status")["attempts"]))
        eventually(lambda: sidecar.get("/v1/status")["store"]["fault"] == "missing")
        assert "would begin from nothing" in sidecar.get("/v1/status")["store"]["consequence"]
        assert (sidecar.metrics()["ckptd_store_healthy",], Path(sidecar.store).exists()) == (0, False)
        sidecar.restart()
    shutil.move(tmp_path / "moved", sidecar.store)
    second.wait()
    eventually(lambda: sidecar.get("/v1/status")["store"]["healthy"])


def test_to_an_idle_embedded_sidecar_a_removed_folder_is_a_new_store(embedded):
    store = embedded()
    for _ in range(2):
        with ckptd.Checkpointer("run", store=store) as ckpt:
            assert ckpt.restore({}) is None
            ckpt.save(1, {})
        shutil.rmtree(store)


def test_after_a_restart_in_an_outage_it_is_unknown_where_a_job_would_resume(serve_s3, proxy):
    sidecar = serve_s3()
    with sidecar.client() as ckpt:
        ckpt.save(1, {})
    (ckpt := sidecar.client()).restore({})
    ckpt.save(2, {}).wait()
    outage = proxy.refuse()
    sidecar.restart(wipe=True)
    eventually(lambda: sidecar.get("/v1/status")["attempts"])
    await_state(sidecar, "training", store_answers=False)
    assert [outlook(sidecar)[name] for name in ("is_known", "durable", "unsaved_seconds")] == [False, None, None]
    assert ("ckptd_run_durable_step", "run") not in sidecar.metrics()
    assert "would resume is unknown" in cli("status", "--address", sidecar.address).stdout
    outage.lift()
    assert outlook(sidecar)["durable"]["step"] == 2


def test_a_healthy_checkpoint_that_was_deleted_is_not_offered(serve):
    ckpt = (sidecar := serve()).client()
    for step, factor in ((1, 1.0), (2, math.nan)):
        ckpt.save(step, {"weight": weights(1)["w"] * factor}).wait()
    assert outlook(sidecar)["healthy"]["step"] == 1
    ckpt.delete(1)
    assert outlook(sidecar)["healthy"] is None
    ckpt.save(3, {"weight": weights(1)["w"] * math.nan}).wait()
    (found,) = sidecar.get("/v1/status")["runs"]
    assert (found["resume"]["step"], found["healthy"]) == (3, None)


def test_a_rollback_is_called_one(serve):
    ckpt = (sidecar := serve()).client()
    for step in (1, 2):
        ckpt.save(step, {}).wait()
    sidecar.client().rollback(1)
    attempt = sidecar.get("/v1/status")["attempts"][0]
    assert (attempt["fenced"], "rolled back" in attempt["error"]) == ("rollback", True)
    assert (outlook(sidecar)["rolled_back_to"], outlook(sidecar)["resume"]["step"]) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(HISTORIES or 2))
def test_in_random_histories_no_ended_job_trains_and_no_crash_is_closed(serve_s3, proxy, start, seed):
    dice, sidecar, outage = random.Random(seed), serve_s3(), None
    job, state = start(sidecar), "training"
    for _ in range(40 if HISTORIES else 12):
        await_state(sidecar, state, store_answers=not outage)
        events = ["outage", "restart", *(["save", "crash", "kill"] if state == "training" else [])]
        events += [] if outage else ["read", *(["close"] if state == "training" else ["start"] * 3)]
        print(event := dice.choice(events))
        if event == "outage":
            outage = outage.lift() if outage else proxy.refuse()
        elif event == "restart":
            sidecar.restart()
        elif event == "read":
            with sidecar.client() as reader:
                reader.restore({})
        elif event == "start":
            job, state = start(sidecar), "training"
        elif event == "save":
            job(save, "buffered")
        else:
            if event != "kill":
                job(crash if event == "crash" else close)
            job.kill()
            state = {"crash": "crashed", "kill": "vanished", "close": "closed"}[event]
    if outage:
        await_state(sidecar, state, store_answers=False)
        outage.lift()
    await_state(sidecar, state)
