"""What history leaves behind is compacted, and nothing that was deleted comes back."""

import os
import shutil
from pathlib import Path

import pytest

import ckptd
from fixtures import format_1, format_2
from support import forge
from support.processes import cli, cli_json, eventually, flip
from support.states import assert_same, weights

KEPT = [5, 47, 95, 139, 140]


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def steps(store, run="run"):
    return sorted(checkpoint["step"] for checkpoint in cli_json("ls", run, "--store", store))


def job(sidecar, count, **options):
    with sidecar.client(**options) as ckpt:
        first = found.step + 1 if (found := ckpt.restore({})) else 1
        for step in range(first, first + count):
            ckpt.save(step, weights(step, 0.001))


@pytest.fixture
def compacted(tmp_path):
    return Path(shutil.copytree(format_2.FOLDER, tmp_path / "store"))


@pytest.mark.slow
def test_a_run_that_saves_and_restarts_keeps_few_objects(serve, fast_folder):
    sidecar, run = serve(store=fast_folder), fast_folder / "run"
    job(sidecar, 30, keep_last=2)
    assert not (run / "deleted" / "compacted").exists(), "a young run is not compacted"
    counts = []
    for _ in range(30):
        job(sidecar, 3, keep_last=2)
        counts.append(len(files(run)))
    # Two checkpoints, 20 jobs, and what piles up between two compactions.
    assert max(counts[20:]) <= 7 + 42 + 32 + 16 + 3
    assert len(list(run.glob("deleted/compacted/[!.]*"))) == 2
    assert [(c.step, c.abandoned) for c in sidecar.restart(wipe=True).client().checkpoints()] == [
        (119, False),
        (120, False),
    ]
    assert_same(sidecar.client().load(), weights(120, 0.001))
    assert cli_json("verify", "run", "--store", fast_folder)["damage"] == []


@pytest.mark.slow
def test_a_run_that_keeps_everything_is_compacted_too_and_keeps_its_line(serve, fast_folder):
    sidecar = serve(store=fast_folder)
    for number in range(1, 19):
        job(sidecar, 1)
        if number == 4:
            sidecar.client().rollback(2)
    assert len(list(fast_folder.glob("run/attempts/[!.]*"))) < 16
    ckpt = sidecar.restart(wipe=True).client()
    listed = [(c.step, c.abandoned) for c in ckpt.checkpoints()]
    assert listed == [(1, False), (2, False), (3, True), (4, True), *((step, False) for step in range(3, 17))]
    assert ckpt.get("latest~15").step == 1


def test_prune_compacts_a_run_of_format_1(serve, tmp_path):
    store = Path(shutil.copytree(format_1.FOLDER, tmp_path / "store"))
    before = cli_json("ls", "run", "--store", store)
    for repeat in range(1, 200):
        (store / "run" / "deleted" / f"{before[0]['id'][:15]}-{7:012d}-{repeat:04d}").touch()
    untouched = files(store)
    assert cli("prune", "run", "--dry-run", "--store", store).returncode == 0
    assert files(store) == untouched
    assert (
        "Compacted the run's history, which removed 201 small objects"
        in cli("prune", "run", "--yes", "--store", store).stdout
    )
    assert [path.name for path in store.glob("run/deleted/*")] == ["compacted"]
    assert cli_json("ls", "run", "--store", store) == before
    assert cli_json("verify", "run", "--store", store)["damage"] == []
    assert_same(serve().client().load(20, keys=["frozen"]), {"frozen": format_1.common_at(20)["frozen"]})


def test_late_metrics_marks_and_tags_do_not_pile_up(shared_sidecar, connect, run):
    ckpt = connect()
    ckpt.save(1, {}).wait()
    ckpt.record(1, {"accuracy": 0.5})
    for number in range(10):
        ckpt.record(1, {"loss": number})
        ckpt.mark(1, "suspect" if number % 2 else "ok", str(number))
        ckpt.tag(f"passing-{number}", 1)
        ckpt.untag(f"passing-{number}")
    for step in (2, 3):
        ckpt.save(step, {}, tags=["last"]).wait()
    ckpt.delete(2)
    assert cli("prune", run, "--yes", "--store", shared_sidecar.store).returncode == 0
    folder = shared_sidecar.run_folder(run)
    assert (len(files(folder / "metrics")), len(files(folder / "tags"))) == (3, 1)
    assert (ckpt.get(1).metrics, ckpt.get(1).health) == ({"accuracy": 0.5, "loss": 9}, "suspect")


@pytest.mark.parametrize("which", ["in a range", "of a dropped attempt"])
def test_a_commit_that_lands_late_brings_nothing_back(serve, compacted, which):
    commit = forge.record_in(next(compacted.glob("run/commits/*139-0000.json")))
    dropped = min(forge.record_in(next(compacted.glob("run/deleted/compacted/[!.]*")))["skips"])
    attempt = commit["attempt"] | ({} if which == "in a range" else {"id": dropped, "parent": None})
    id = f"{attempt['id']}-{135:012d}-0000"
    (late := compacted / "run" / "commits" / f"{id}.json").write_bytes(
        forge.envelope(commit | {"id": id, "attempt": attempt})
    )
    assert steps(compacted) == KEPT
    with pytest.raises(ckptd.NotFound):
        serve().client().load(id)
    assert cli("prune", "run", "--yes", "--store", compacted).returncode == 0
    assert not late.exists()
    assert cli_json("verify", "run", "--store", compacted)["damage"] == []


@pytest.mark.slow
def test_a_zombies_upload_that_is_deleted_and_compacted_meanwhile_stays_deleted(serve_s3, proxy):
    first, second = serve_s3(), serve_s3()
    zombie = first.client()
    zombie.save(1, weights(1, 0.001)).wait()
    hold = proxy.hold("^PUT .*/commits/000001-")
    late = zombie.save(2, {"by": "zombie"})
    eventually(lambda: hold.fired)
    with second.client(keep_last=1) as ckpt:
        ckpt.restore({}, 1)
        for step in range(2, 110):
            ckpt.save(step, {"by": "successor"})
    env = proxy.env
    assert cli("prune", "run", "--abandoned", "--yes", "--store", first.store, env=env).returncode == 0
    for _ in range(34):
        job(second, 1, keep_last=1)
    assert any("/deleted/compacted/" in line for line in proxy.requests)
    hold.lift()
    with pytest.raises(ckptd.CkptdError, match="deleted"):
        late.wait()
    assert [c["step"] for c in cli_json("ls", "run", "--store", first.store, env=env)] == [143]


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_damage_to_the_compaction_record_costs_no_checkpoint(serve, compacted, copies, damage):
    for path in sorted(compacted.glob("run/deleted/compacted/[!.]*"), reverse=True)[:copies]:
        damage(path)
    ckpt = (sidecar := serve()).client()
    assert ckpt.restore({}).step == 139
    assert steps(compacted) == KEPT
    for found in ckpt.checkpoints():
        assert_same(ckpt.load(found, keys=["own"]), {"own": format_2.state_at(found.step)["own"]})
    said = cli("verify", "run", "--store", compacted).stdout
    assert ("deleted/compacted" in said) == (copies == 2 or damage is flip)
    with sidecar.client(keep_last=2, keep_best="loss") as ckpt:
        ckpt.restore({})
        for step in range(140, 180):
            ckpt.save(step, {}, metrics={"loss": 2})
    assert {5, 47, 95, 178, 179} <= set(steps(compacted))


def test_a_broken_lineage_is_not_called_sound(compacted):
    shutil.rmtree(compacted / "run" / "deleted")
    (compacted / "run" / "attempts" / "999999-ffffffff.json").unlink()
    for commit in compacted.glob("run/commits/00000[15]-*"):
        attempt = forge.record_in(commit)["attempt"]
        (compacted / "run" / "attempts" / f"{attempt['id']}.json").write_bytes(forge.envelope(attempt))
    assert "lineage of run 'run' is broken" in cli("verify", "run", "--store", compacted).stdout
    assert "The table may be wrong, as the lineage" in cli("ls", "run", "--store", compacted).stdout


def test_prune_removes_what_a_killed_writer_has_left_long_ago(compacted):
    old, new = (compacted / "run" / "commits" / f".ckptd-partial-{name}" for name in ("old", "new"))
    for path in (old, new):
        path.touch()
    os.utime(old, (0, 0))
    assert cli("prune", "run", "--yes", "--store", compacted).returncode == 0
    assert (old.exists(), new.exists()) == (False, True)


def test_a_compacted_run_whose_commits_are_gone_is_not_new(serve, compacted):
    for name in ("commits", "data"):
        shutil.rmtree(compacted / "run" / name)
    (compacted / "run" / "latest").unlink()
    with pytest.raises(ckptd.Corrupt, match="had newer checkpoints"):
        serve().client().restore({})


@pytest.mark.slow
def test_a_compacted_run_is_copied_copied_again_and_removed(serve, compacted, tmp_path):
    backup = tmp_path / "backup"

    def copy():
        done = cli("cp", "run", "--to", backup, "--store", compacted)
        assert done.returncode == 0, done.stderr
        assert cli_json("verify", "run", "--store", backup)["damage"] == []
        assert cli("show", "run", 5, "--store", backup).returncode == 0
        assert "may be wrong" not in cli("ls", "run", "--store", backup).stdout
        return [(c["step"], c["abandoned"], c["tags"]) for c in cli_json("ls", "run", "--store", backup)]

    assert copy() == [(c["step"], c["abandoned"], c["tags"]) for c in cli_json("ls", "run", "--store", compacted)]
    assert cli("cp", "run", 95, "--to", tmp_path / "one", "--store", compacted).returncode == 0
    assert cli("cp", "run", 5, "--to", tmp_path / "one", "--store", compacted).returncode == 0
    assert cli_json("verify", "run", "--store", tmp_path / "one")["damage"] == []
    sidecar = serve()
    for _ in range(20):
        job(sidecar, 1, keep_last=1)
    assert (159, False, []) in copy()
    assert serve(store=backup).client().restore({}).step == 159
    assert cli("rm", "run", "--yes", "--force", "--store", compacted).returncode == 0
    assert files(compacted) == []
