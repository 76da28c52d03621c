"""REST, `ckptd status` and the metrics agree on what is at risk, and with a restore on where a job would resume."""

import contextlib
import math
import os
import shutil
import time

import pytest

import ckptd
from support import forge
from support.cluster import Ranks, restore
from support.processes import Dashboard, cli, cli_json, eventually, flip
from support.states import weights


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """A slow listing must not pass for an outage."""
    monkeypatch.setenv("CKPTD_WAITS", os.environ["CKPTD_WAITS"] + ",dashboard=8s")


def outlook(sidecar, run="run"):
    return sidecar.get(f"/v1/runs/{run}/outlook")


def steps(found):
    return [found[name] and found[name]["step"] for name in ("resume", "durable")]


def unsaved_everywhere(sidecar):
    (attempt,) = cli_json("status", "--address", sidecar.address)["attempts"]
    in_metrics = sidecar.metrics()["ckptd_run_unsaved_seconds", "run"]
    return [attempt["unsaved_seconds"], in_metrics, outlook(sidecar)["unsaved_seconds"]]


@pytest.fixture
def saved(serve):
    """A sidecar whose run has steps 1 to 3."""
    sidecar = serve()
    with sidecar.client() as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, weights(step))
    eventually(lambda: not sidecar.get("/v1/status")["attempts"])
    return sidecar


def test_the_time_that_a_job_was_stopped_is_not_at_risk(saved):
    saved.kill(wipe=True)
    forge.backdate(saved.run_folder("run"), 18 * 60)
    began = time.time()
    saved.start().client().restore(weights(0))
    eventually(lambda: saved.get("/v1/status")["attempts"])
    assert saved.metrics()["ckptd_run_durable_step", "run"] == 3
    figures = unsaved_everywhere(saved)
    assert 0 < figures[0] <= figures[1] <= figures[2] <= time.time() - began
    assert "a restart would resume from step 3" in cli("status", "--address", saved.address).stdout


def test_a_restarted_sidecar_still_knows_what_is_at_risk(serve):
    sidecar = serve()
    ckpt = sidecar.client()
    for step in (1, 2):
        ckpt.save(step, weights(step)).wait()
    eventually(lambda: list(sidecar.run_folder("run").glob("jobs/[!.]*")))
    sidecar.kill(wipe=True)
    forge.backdate(sidecar.run_folder("run"), 50 * 60)
    sidecar.start()
    eventually(lambda: sidecar.metrics().get(("ckptd_run_durable_step", "run")) == 2)
    assert all(figure > 50 * 60 for figure in unsaved_everywhere(sidecar))


@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()], ids=["flipped", "removed"])
@pytest.mark.parametrize("in_memory", [True, False], ids=["in memory", "only stored"])
def test_after_damage_it_names_what_a_restore_then_gives(saved, serve, harm, in_memory):
    sidecar = saved if in_memory else saved.restart(wipe=True)
    assert steps(outlook(sidecar)) == [3, 3]
    harm(max(sidecar.run_folder("run").glob("commits/[!.]*")))
    found = outlook(sidecar)
    assert (outlook(sidecar)["problem"], sidecar.metrics()["ckptd_damaged_reads_total",]) == (found["problem"], 1)
    assert found["problem"].startswith("Step 3 is damaged, so a restore from the store would give step 2")
    assert steps(found) == [node.client().read(weights(0)).step for node in (sidecar, serve())]


def test_when_every_commit_is_damaged_a_restore_would_fail(saved):
    saved.restart(wipe=True)
    for commit in saved.run_folder("run").glob("commits/[!.]*"):
        flip(commit)
    found = outlook(saved)
    assert steps(found) == [None, None]
    assert "would fail" in found["problem"]
    with pytest.raises(ckptd.Corrupt):
        saved.client().restore(weights(0))


def test_a_run_that_is_removed_under_its_job(serve):
    sidecar = serve()
    sidecar.client().save(1, weights(1)).wait()
    eventually(lambda: list(sidecar.run_folder("run").glob("jobs/[!.]*")))
    sidecar.run_folder("run").rename(sidecar.run_folder(".elsewhere"))
    assert "The run is no longer in" in " ".join(cli("status", "--address", sidecar.address).stdout.split())
    assert steps(outlook(sidecar)) == [None, None]
    metrics = sidecar.metrics()
    assert (metrics["ckptd_run_failing", "run"], ("ckptd_run_durable_step", "run") in metrics) == (1, False)


def test_a_job_that_saves_on_after_its_run_was_removed(serve):
    sidecar = serve()
    ckpt = sidecar.client()
    ckpt.save(1, weights(1)).wait()
    assert outlook(sidecar)["warnings"] == []
    sidecar.run_folder("run").rename(sidecar.run_folder(".elsewhere"))
    ckpt.save(2, weights(2)).wait()
    assert "probably removed while its job was saving" in outlook(sidecar)["warnings"][0]
    ckpt.save(3, weights(3)).wait()
    assert sidecar.get("/v1/status")["attempts"][0]["outlook"]["warnings"]


def test_the_way_back_is_named_between_looks_at_the_store_too(serve):
    sidecar = serve()
    ckpt = sidecar.client(keep_last=2)
    ckpt.save(1, {"weight": weights(1)["w"]}).wait()
    for step in (2, 3, 4):
        ckpt.save(step, {"weight": weights(1)["w"] * math.nan}).wait()
        for found in (sidecar.get("/v1/status")["attempts"][0]["outlook"], outlook(sidecar)):
            assert (found["resume"]["step"], found["healthy"]["step"]) == (step, 1)
            assert "weight has NaN" in found["resume"]["findings"][0]
    assert "the newest healthy one is step 1" in cli("status", "--address", sidecar.address).stdout


def test_a_lineage_that_the_store_fails_to_give_is_an_error_and_not_a_guess(serve_s3, proxy):
    sidecar = serve_s3()
    with sidecar.client() as ckpt:
        left_behind = [ckpt.save(step, {}).wait() for step in (1, 2)][-1]
        ckpt.rollback(1)
    path = f"/v1/runs/run/checkpoints/{left_behind.id}"
    outage = proxy.outage("^GET [^?]*/attempts/")
    assert sidecar.restart(wipe=True).request("GET", path).status_code == 503
    outage.lift()
    assert sidecar.get(path)["abandoned"]


def test_a_store_whose_folder_is_renamed_is_not_healthy_until_it_is_back(saved, tmp_path):
    shutil.move(saved.store, tmp_path / "moved")
    assert saved.request("GET", "/dashboard/runs").status_code == 503
    assert "folder" in saved.get("/v1/status")["store"]["error"]
    shutil.move(tmp_path / "moved", saved.store)
    eventually(lambda: saved.get("/v1/status")["store"]["healthy"])


def test_a_store_that_hangs_is_not_healthy(serve_s3, proxy):
    sidecar = serve_s3("--waits", "listing=200ms")
    ckpt = sidecar.client()
    ckpt.save(1, weights(1)).wait()
    hang = proxy.hold("")
    ckpt.save(2, weights(2)).wait("buffered")
    eventually(lambda: sidecar.metrics()["ckptd_store_healthy",] == 0)
    (attempt,) = sidecar.get("/v1/status")["attempts"]
    assert (steps(attempt["outlook"]), attempt["outlook"]["unsaved_steps"]) == ([2, 1], 1)
    hang.lift()
    eventually(lambda: sidecar.metrics()["ckptd_store_healthy",] == 1)


@pytest.mark.slow
def test_every_node_of_a_job_says_the_same_also_after_a_restart(serve_s3, proxy, cleanup):
    nodes = [serve_s3() for _ in range(2)]
    with contextlib.closing(Ranks(nodes, replicas=1)) as ranks:
        ranks.reach(1)
        hold = proxy.hold()
        ranks.reach(2, "buffered")
        for node in nodes:
            eventually(lambda node=node: outlook(node)["replicated"])
            assert (steps(outlook(node)), outlook(node)["state"]) == ([2, 1], "training")
    eventually(lambda: outlook(nodes[0])["state"] == "vanished")
    ranks = cleanup.enter_context(contextlib.closing(Ranks(nodes, replicas=1)))
    assert ranks(restore) == [(2, "memory")] * 2
    eventually(lambda: [steps(outlook(node)) for node in nodes] == [[2, 1]] * 2)
    hold.lift()
    eventually(lambda: [steps(outlook(node)) for node in nodes] == [[2, 2]] * 2)


def test_runs_that_need_a_look_come_first_wherever_their_names_sort(serve, cleanup):
    sidecar = serve()
    with sidecar.client("suspect") as ckpt:
        ckpt.save(1, {"weight": weights(1)["w"] * math.nan})
    with contextlib.suppress(KeyError), sidecar.client("zz-crashed") as ckpt:
        ckpt.save(1, {})
        raise KeyError("labels")
    for number in range(5):
        with sidecar.client(f"done-{number}") as ckpt:
            ckpt.save(1, {})
    sidecar.client("zzz-training").save(1, {}).wait()
    eventually(lambda: list(sidecar.run_folder("zzz-training").glob("jobs/[!.]*")))
    sidecar.run_folder("no-run").mkdir()
    expected = [("zzz-training", "training"), ("zz-crashed", "crashed"), ("suspect", "closed"), ("done-4", "closed")]

    def states(server):
        listed = server.get("/dashboard/runs?limit=4")
        return not listed["unread"] and [(run["run"], run["state"]) for run in listed["runs"]]

    for server in (sidecar, cleanup.enter_context(contextlib.closing(Dashboard(sidecar.store))).start()):
        eventually(lambda server=server: states(server) == expected)
        listed = server.get("/dashboard/runs?limit=4")
        assert (listed["total"], listed["runs"][1]["job"]["error"]) == (8, "KeyError: 'labels'")


def test_a_forbidden_folder_and_an_unreadable_run_hide_no_other(serve_s3, s3, proxy):
    sidecar = serve_s3()
    for name in ("a", "newer", "z"):
        with sidecar.client(name) as ckpt:
            id = ckpt.save(1, {}).wait().id
        if name == "newer":
            key = f"runs/newer/commits/{id}.json"
    bucket = sidecar.store.split("/")[2]
    s3.put_all(bucket, {"runs/private/file": b"", key: forge.envelope({"format": 99})})
    refusal = proxy.refuse("runs/private")
    sidecar.restart()
    eventually(lambda: not sidecar.get("/dashboard/runs")["unread"])
    listed = sidecar.get("/dashboard/runs")
    assert [(run["run"], bool(run["problem"])) for run in listed["runs"]] == [("newer", 1), ("z", 0), ("a", 0)]
    assert sidecar.get("/v1/status")["store"]["healthy"]
    refusal.lift()


@pytest.mark.slow
def test_a_job_whose_sidecar_has_gone_falls_silent(serve):
    sidecar = serve("--waits", "heartbeat=200ms")
    sidecar.client().save(1, {}).wait()
    eventually(lambda: list(sidecar.run_folder("run").glob("jobs/[!.]*")))
    sidecar.kill()
    eventually(lambda: cli_json("ls", "--store", sidecar.store)[0]["state"] == "silent")
