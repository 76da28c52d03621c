"""The code of each release, taken from git, meets today's."""

import contextlib
import math
import os
import re
import shutil
import subprocess

import pytest
import torch

import ckptd
from fixtures import format_2
from support.cluster import Ranks, close, restore
from support.processes import BIN, ROOT, TESTS, Sidecar, cli_json, eventually, output_of
from support.states import assert_same, snapshot, train, training, weights

RELEASES = ["cdd5f90"]


@pytest.fixture(scope="session", params=RELEASES)
def released(request, tmp_path_factory):
    """The variables under which a new Python imports that release."""
    folder, parts = tmp_path_factory.mktemp("release"), ["client", "service", "proto"]
    archive = subprocess.run(["git", "archive", request.param, *parts], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"needs a git checkout that has {request.param}")
    subprocess.run(["tar", "--extract"], cwd=folder, input=archive.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join(map(str, [*(folder / part for part in parts), TESTS]))}


@pytest.fixture
def serve_released(released, cleanup):
    def start(store, env):
        sidecar = cleanup.enter_context(contextlib.closing(Sidecar(store, env=env | released))).start(fresh=True)
        # Only today's has this metric.
        assert "ckptd_task_failures" not in sidecar.request("GET", "/metrics").text
        return sidecar

    return start


def trained(steps):
    train(state := training(), steps)
    return state


def use_everything(address):
    """Written against the first release."""
    for transport in ("shm", "stream"):
        options = {"address": address, "transport": transport, "keep_last": 2, "keep_best": "loss", "overlap": True}
        state = training() | {"shared": ckptd.Replicated(weights(1))}
        with ckptd.Checkpointer(transport, **options) as ckpt:
            assert ckpt.restore(state) is None
            ckpt.prepare(state)
            for step in range(1, 7):
                train(state)
                ckpt.save(
                    step, state, metrics={"loss": abs(step - 2)}, tags=["warm"] * (step == 3), aliases=[f"s{step}"]
                )
        with ckptd.Checkpointer(transport, **options) as ckpt:
            assert [c.step for c in ckpt.checkpoints()] == [2, 3, 5, 6]
            assert ckpt.record("s5", {"accuracy": 1}).metrics == {"accuracy": 1, "loss": 3}
            ckpt.tag("good", 5)
            ckpt.delete(ckpt.untag("warm"))
            ckpt.rollback("good")
            state = training(1)
            assert ckpt.restore(state).step == 5
            assert_same(snapshot(state), snapshot(trained(5)))
            assert_same(ckpt.load("best", keys=["shared"]), {"shared": weights(1)})
    return ckptd.__file__


def test_a_released_client_works_with_todays_sidecar(released, serve, launch):
    sidecar = serve()
    (used,) = launch(use_everything, sidecar.address, env=released, fresh=True).results()
    assert used.startswith(released["PYTHONPATH"].split(os.pathsep)[0])
    state = training(1)
    assert sidecar.restart(wipe=True).client("stream").restore(state).step == 5
    assert_same(snapshot(state), snapshot(trained(5)))
    assert (sidecar.client("stream").get("healthy").step, sidecar.client("stream").get().health) == (5, "unchecked")


def test_a_released_sidecar_says_what_it_lacks_and_reads_what_todays_has_added(serve, serve_released, caplog):
    with (today := serve()).client() as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"weight": torch.tensor([math.nan])}, metadata={"note": "x"})
        ckpt.mark(1, "ok")
    with serve_released(today.store, {}).client(skip_unhealthy=True, keep_last=2) as ckpt:
        assert ckpt.restore({"weight": torch.ones(1)}).step == 2
        assert ckpt.save(3, weights(3), metadata={"note": "y"}).wait().health == "unchecked"
        for call in (ckpt.follow, lambda: ckpt.mark(2, "ok")):
            with pytest.raises(ckptd.Unavailable, match="older release"):
                call()
    assert re.findall(r"older release, which lacks (\w+)", caplog.text) == ["skip_unhealthy", "metadata"]
    assert [(c.step, c.health) for c in today.client().checkpoints()] == [(2, "suspect"), (3, "unchecked")]
    assert not list(today.run_folder("run").glob("metrics/*"))


def test_a_release_is_right_about_a_compacted_run_or_refuses_it(released, serve_released, tmp_path):
    store = shutil.copytree(format_2.FOLDER, tmp_path / "store")

    def contents():
        return {path: path.read_bytes() for path in store.rglob("*") if path.is_file() and path.parent.name != "holds"}

    before = contents()
    ckpt = serve_released(store, {}).client(keep_last=1)
    for call in (lambda: ckpt.restore({}), ckpt.get, ckpt.load, lambda: ckpt.delete(47), lambda: ckpt.rollback(47)):
        with pytest.raises(ckptd.CkptdError, match=r"has format 2.*Upgrade ckptd"):
            call()
    for options in ({}, {"start_over": True}):
        with pytest.raises((ckptd.CkptdError, ValueError)):
            serve_released(store, {}).client(**options).save(1, {}).wait()
    commands = [["ls"], ["verify"], ["prune", "--keep-last", "1", "--yes"], ["rm", "47", "--yes"], ["rm", "--yes"]]
    for verb, *rest in commands:
        command = [BIN / "ckptd", verb, "run", *rest, "--store", store]
        done = subprocess.run(command, env=os.environ | released, capture_output=True, text=True, check=False)
        assert (done.returncode != 0, "Upgrade ckptd" in done.stderr) == (True, True), (verb, done.stdout, done.stderr)
    assert contents() == before


def load_large(address):
    assert_same(ckptd.Checkpointer("run", address=address).load(), weights(1, 80))


@pytest.mark.slow
@pytest.mark.parametrize("old", ["client", "sidecar"])
def test_a_large_restore_from_s3_works_across_releases(released, serve, serve_released, launch, s3, old):
    writer = serve(store=f"s3://{s3.bucket()}", env=s3.env)
    writer.client().save(1, weights(1, 80)).wait()
    if old == "client":
        launch(load_large, writer.restart(wipe=True).address, env=released, fresh=True).results()
    else:
        load_large(serve_released(writer.store, s3.env).address)


def test_todays_sidecar_takes_over_a_released_ones_buffer(serve_released, released, s3, proxy):
    def state(step):
        return {"own": weights(step), "shared": ckptd.Replicated(weights(step + 10))}

    sidecar = serve_released(f"s3://{s3.bucket()}/runs", proxy.env)
    ckpt = sidecar.client(keep_last=2)
    ckpt.save(1, state(1)).wait()
    hold = proxy.hold()
    saves = [ckpt.save(step, state(step), tags=["kept"] * (step == 2)) for step in (2, 3)]
    saves[-1].wait("buffered")
    eventually(lambda: hold.fired)
    sidecar.env = proxy.env
    sidecar.restart()

    found = sidecar.client().read(target := state(0))
    assert (found.step, found.status, found.source) == (3, "buffered", "memory")
    assert_same(target["shared"].value, state(3)["shared"].value)
    hold.lift()
    ckpt.save(4, state(4))
    ckpt.close()
    reader = sidecar.restart(wipe=True).client()
    assert [(c.step, c.tags) for c in reader.checkpoints()] == [(2, ("kept",)), (3, ()), (4, ())]
    for step in (2, 3, 4):
        assert_same(reader.load(step), {"own": weights(step), "shared": weights(step + 10)})


@pytest.mark.slow
@pytest.mark.parametrize("leader", ["released", "today's"])
def test_a_job_spans_a_released_sidecar_and_todays(serve_released, serve, cleanup, tmp_path, leader):
    old = serve_released(tmp_path / "store", {})
    old.env = {}
    nodes = [old, serve()][:: 1 if leader == "released" else -1]
    ranks = cleanup.enter_context(contextlib.closing(Ranks(nodes, replicas=1, persist_every=3600)))
    ranks.reach(1)
    assert all(checkpoint.replicated for checkpoint in ranks.reach(2, "buffered"))
    assert [len(node.get("/v1/runs/run/ranks")["ranks"]) for node in nodes] == [2, 2]
    ranks(close)
    moved = cleanup.enter_context(contextlib.closing(Ranks([nodes[0], serve()])))
    assert moved(restore) == [(2, "memory"), (2, "peer")]


def test_a_release_passes_over_a_frameworks_limit_and_the_trainer_is_told(serve_released, released, serve, caplog):
    def save(sidecar, steps):
        with sidecar.client() as ckpt:
            ckptd.adapter.Connector(ckpt).keep_newest(2, "epoch-")
            ckpt.restore({})
            for step in steps:
                ckpt.save(step, weights(step), aliases=[f"epoch-{step}"])
        return [c["step"] for c in cli_json("ls", "run", "--store", sidecar.store)]

    today = serve()
    assert (save(today, [1, 2, 3]), "older release" in caplog.text) == ([2, 3], False)
    assert "All are sound" in output_of("ckptd", "verify", "run", "--store", today.store, env=os.environ | released)
    assert (save(serve_released(today.store, {}), [4]), "older release" in caplog.text) == ([2, 3, 4], True)


def test_a_job_with_a_frameworks_limit_outlives_its_sidecars_upgrade(serve_released, s3, proxy):
    sidecar = serve_released(f"s3://{s3.bucket()}/runs", proxy.env)
    with sidecar.client() as ckpt:
        ckptd.adapter.Connector(ckpt).keep_newest(2, "epoch-")
        ckpt.save(1, weights(1), aliases=["epoch-1"]).wait()
        hold = proxy.hold()
        ckpt.save(2, weights(2), aliases=["epoch-2"]).wait("buffered")
        eventually(lambda: hold.fired)
        sidecar.env = proxy.env
        sidecar.restart()
        hold.lift()
        ckpt.save(3, weights(3), aliases=["epoch-3"]).wait()
    reader = sidecar.restart(wipe=True).client()
    for step in (2, 3):
        assert_same(reader.load(step), weights(step))
