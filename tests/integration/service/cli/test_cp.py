"""`ckptd cp`."""

import os
import pty
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptd
from fixtures import format_1
from support.processes import BIN, cli, cli_json, eventually, flip, paths_in
from support.states import assert_same, weights


def state_at(step):
    return {"base": weights(0, 4), "own": weights(step, 0.5), "shared": ckptd.Replicated(weights(step, 0.01))}


def check(ckpt, ref, step):
    assert_same(ckpt.load(ref), state_at(step) | {"shared": weights(step, 0.01)})


@pytest.fixture
def source(serve, tmp_path):
    """Steps 2 to 5 use a pack and a layout of deleted step 1, and step 5 is abandoned."""
    sidecar = serve(store=tmp_path / "source")
    with sidecar.client(keep_best=ckptd.Best("loss", count=9), compress=True) as ckpt:
        for step in range(1, 6):
            ckpt.save(
                step, state_at(step), tags=["warm"] * (step == 2), aliases=[f"e{step}"], metadata={"n": step}
            ).wait()
        ckpt.record(3, {"loss": 0.1})
        ckpt.tag("good", 3)
        ckpt.mark(2, "suspect", "a spike")
        ckpt.delete(1)
        ckpt.rollback(4)
    eventually(lambda: sidecar.get("/v1/runs/run")["last_job"]["ending"])
    return sidecar


def cp(source, *args, env=None):
    return cli_json("cp", "run", *args, "--store", source.store, env=env)


def steps(ids):
    return [int(id.split("-")[2]) for id in ids]


@pytest.mark.parametrize("any_store", ["s3"], indirect=True)
def test_a_run_is_copied_whole_and_goes_on_there(source, serve, any_store):
    url, env = any_store
    assert steps(cp(source, "--to", url, "--as", "copy", env=env)["copied"]) == [2, 3, 4, 5]
    there = serve(store=url, env=env)
    for path in ("checkpoints", "jobs", "attempts"):
        assert there.get(f"/v1/runs/copy/{path}") == source.get(f"/v1/runs/run/{path}")
    assert cli_json("verify", "copy", "--store", url, env=env)["damage"] == []
    with there.client("copy", keep_last=1) as ckpt:
        assert [ckpt.get(ref).step for ref in ("latest", "best", "e2")] == [4, 3, 2]
        assert ckpt.get(2).health == "suspect"
        check(ckpt, "good", 3)
        ckpt.restore(state_at(0))
        ckpt.untag("warm")
        ckpt.untag("good")
        ckpt.save(6, weights(6))
    assert cli("prune", "copy", "--abandoned", "--yes", "--store", url, env=env).returncode == 0
    assert cli_json("du", "copy", "--store", url, env=env)["stored_bytes"] < 1.1 * 2**20
    assert (
        "has gone on by itself"
        in cli("cp", "run", "--to", url, "--as", "copy", "--store", source.store, env=env).stderr
    )


def test_one_checkpoint_stands_alone_and_the_rest_can_follow(source, serve, tmp_path):
    to = tmp_path / "store"
    assert steps(cp(source, "good", "--to", to)["copied"]) == [3]
    ckpt = serve().client()
    (found,) = ckpt.checkpoints()
    assert (found.tags, found.metrics, found.metadata["n"], found.abandoned) == (("good",), {"loss": 0.1}, 3, False)
    check(ckpt, "latest", 3)
    assert cli_json("du", "run", "--store", to)["checkpoints"][0]["own_bytes"] > 3 * 2**20
    assert [path.name for path in to.glob("run/data/*")] == [found.id]

    again = cp(source, "--to", to)
    assert (steps(again["copied"]), steps(again["present"])) == ([2, 4, 5], [3])
    for step in (2, 3):
        ckpt.untag("warm" if step == 2 else "good")
        ckpt.delete(step)
    check(ckpt, "latest", 4)
    assert cli_json("verify", "run", "--store", to)["damage"] == []
    assert steps(cp(source, "--to", to)["left_out"]) == [2, 3]


def test_a_second_copy_adds_only_what_is_new(source, serve, tmp_path):
    cp(source, "--to", tmp_path / "store")
    with source.client() as ckpt:
        ckpt.restore(state_at(0))
        ckpt.save(7, weights(7))
        ckpt.tag("good", 7)
        ckpt.record(4, {"loss": 0.01})
    done = cp(source, "--to", tmp_path / "store")
    assert (steps(done["copied"]), done["written_bytes"] >> 20) == ([7], 1)
    assert [serve().client().get(ref).step for ref in ("latest", "good", "best")] == [7, 7, 4]


@pytest.mark.slow
@pytest.mark.parametrize("cut_at", ["commits/.*-0+4-", "data/.*-0+3-.*pack", "tags/"])
def test_a_copy_that_is_cut_off_misleads_nobody_and_goes_on(source, serve_s3, proxy, cut_at):
    there, env = serve_s3(), proxy.env | {"AWS_MAX_ATTEMPTS": "1"}
    outage = proxy.outage(f"^PUT .*/{cut_at}")
    assert cli("cp", "run", "--to", there.store, "--store", source.store, env=env).returncode == 1
    outage.lift()
    if cut_at.startswith("commits"):
        with pytest.raises(ckptd.Corrupt, match="`ckptd cp` to it was cut off, run that again"):
            there.client().read({})
    else:
        check(there.client(), "latest", 4)
    assert cp(source, "--to", there.store, env=env)["written_bytes"] < 2 * 2**20
    assert there.get("/v1/runs/run/checkpoints") == source.get("/v1/runs/run/checkpoints")


def test_damage_is_never_copied_and_spares_the_other_checkpoints(source, tmp_path):
    flip(pack := max(source.run_folder("run").glob("data/*-000000000003-*/*.pack"), key=os.path.getsize))
    done = cli("cp", "run", "--to", tmp_path / "store", "--store", source.store)
    assert (done.returncode, f"Step 3 was not copied: {pack} is damaged" in done.stdout) == (1, True)
    found = cli_json("verify", "run", "--store", tmp_path / "store")
    assert (found["checkpoints"], found["damage"]) == (3, [])


@pytest.mark.slow
def test_a_write_that_the_store_loses_is_noticed(source, serve_s3, proxy):
    there, fault = serve_s3(), proxy.inject("^GET .*pack", error=(404, "NoSuchKey"))
    done = cli("cp", "run", "latest", "--to", there.store, "--store", source.store, env=proxy.env)
    assert (done.returncode, "check that store" in done.stdout) == (1, True), done
    fault.lift()
    cp(source, "latest", "--to", there.store, env=proxy.env)
    check(there.client(), "latest", 4)


def test_what_an_unfinished_copy_has_left_is_verified_before_it_is_used(source, serve, tmp_path):
    cp(source, "latest", "--to", to := tmp_path / "store")
    next(to.glob("run/commits/[!.]*")).unlink()
    flip(pack := min(to.glob("run/data/*/*.pack"), key=os.path.getsize))
    assert cp(source, "latest", "--to", to)["written_bytes"] == pack.stat().st_size
    check(serve().client(), "latest", 4)


def test_it_never_mixes_two_runs(source, serve, tmp_path):
    with serve().client() as other:
        other.save(1, {})
    before = paths_in(tmp_path / "store" / "run" / "data")
    done = cli("cp", "run", "--to", tmp_path / "store", "--store", source.store)
    assert (done.returncode, "is another run" in done.stderr, "--as" in done.stderr) == (1, True, True)
    assert paths_in(tmp_path / "store" / "run" / "data") == before
    for args, complaint in (
        ([], "the run itself"),
        (["--to", "s3:bucket"], "--to: "),
        (["--as", "a/b"], "slash"),
        (["./backup"], "in the place of a REF"),
        (["--to", source.run_folder("run")], "inside the run itself"),
    ):
        assert complaint in cli("cp", "run", *args, "--store", source.store).stderr


def test_a_released_run_is_copied_with_a_progress_bar(tmp_path):
    store = shutil.copytree(format_1.FOLDER, tmp_path / "store")
    ours, terminal = pty.openpty()
    command = [BIN / "ckptd", "cp", "run", "--as", "twin", "--store", store]
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"copying" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(terminal)
    assert cli_json("ls", "twin", "--store", store) == cli_json("ls", "run", "--store", store)
    assert cli_json("verify", "twin", "--store", store)["damage"] == []


def job(sidecar, name="run", **options):
    with sidecar.client(name, keep_last=1, **options) as ckpt:
        found = ckpt.restore({})
        ckpt.save(found.step + 1 if found else 1, {})


def line(sidecar, name):
    return [c.step for c in sidecar.client(name).checkpoints() if not c.abandoned]


@pytest.mark.slow
def test_compaction_of_the_source_changes_nothing_for_its_copies(serve, fast_folder):
    sidecar = serve(store=fast_folder)
    for step in (1, 2, 3, 4):
        job(sidecar)
        if step == 2:
            sidecar.client().tag("kept")
        for name in ("fork", "archive"):
            cp(sidecar, "--as", name)
    job(sidecar, "fork")
    # Step 4 is deleted while it is on the line, and only the archive can show that the rollback has abandoned it.
    job(sidecar)
    sidecar.client().rollback("kept")
    for number in range(34):
        job(sidecar)
        if number == 1:
            cp(sidecar, "latest", "--as", "late")
    assert (fast_folder / "run" / "deleted" / "compacted").exists()
    refused = cli("cp", "run", "--as", "fork", "--store", fast_folder)
    assert (refused.returncode, "has gone on by itself" in refused.stderr, line(sidecar, "fork")) == (1, True, [2, 5])
    for name in ("archive", "late"):
        cp(sidecar, "--as", name)
    assert (line(sidecar, "archive"), line(sidecar, "late")) == ([1, 2, 36], [2, 4, 36])
    (fast_folder / "fork" / "copy.json").unlink()
    assert "may have gone on by itself" in cli("cp", "run", "--as", "fork", "--store", fast_folder).stderr


def test_a_copy_of_latest_follows_a_rollback(serve):
    sidecar = serve()
    with sidecar.client() as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {}).wait()
        cp(sidecar, "latest", "--as", "copy")
        assert "Its latest is step 3." in cli("cp", "run", 2, "--as", "copy", "--store", sidecar.store).stdout
        sidecar.client("copy").delete(2)
        ckpt.rollback(2)
        assert "has deleted step 2" in cli("cp", "run", "latest", "--as", "copy", "--store", sidecar.store).stderr
        ckpt.rollback(1)
    assert steps([cp(sidecar, "latest", "--as", "copy")["latest"]]) == [1]
    assert sidecar.client("copy").restore({}).step == 1


def test_what_has_changed_in_the_source_changes_in_the_copy_and_the_rest_stays(source):
    cp(source, "--as", "copy")
    here, there = source.client(), source.client("copy")
    there.tag("own", 3)
    there.tag("good", 4)
    for value in (1, 2, 3):
        there.record(3, {"loss": value, "own": value})
        there.mark(3, "ok")
    here.untag("warm")
    here.record(3, {"loss": 0.5})
    here.mark(3, "suspect")
    for _ in range(2):
        cp(source, "--as", "copy")
        assert {c.step: c.tags for c in there.checkpoints() if c.tags} == {3: ("own",), 4: ("good",)}
        assert (there.get(3).metrics, there.get(3).health) == ({"loss": 0.5, "own": 3}, "suspect")


def test_a_latest_that_retention_deletes_as_the_copy_begins_gives_way_to_the_next(serve_s3, proxy, tmp_path):
    sidecar = serve_s3()
    job(sidecar)
    slow = proxy.hold(r"^PUT .*/holds/[^.]*\.[0-9]+\.")
    with ThreadPoolExecutor(1) as pool:
        copying = pool.submit(cp, sidecar, "latest", "--to", tmp_path / "copy", env=proxy.env)
        eventually(lambda: slow.fired)
        slow.when = lambda request: False
        job(sidecar)
        slow.lift()
        assert steps(copying.result()["copied"]) == [2]
