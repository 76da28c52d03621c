"""Every kind of stored object and buffer file is flipped, truncated and removed."""

import json
import os
import shutil
from pathlib import Path

import pytest

import ckptd
from support.processes import cli, eventually, flip
from support.states import assert_same, weights

DAMAGE = {"flip": flip, "truncate": lambda path: os.truncate(path, path.stat().st_size // 2), "remove": Path.unlink}


def state_at(step):
    return {"own": weights(step, 0.1), "shared": ckptd.Replicated(weights(step + 100, 0.1)), "frozen": weights(0, 1)}


def answer(ckpt, caplog, ref="latest"):
    """The step that a restore gives, having checked its bits, with "!" if it said that it fell back."""
    state = state_at(999)
    caplog.clear()
    try:
        found = ckpt.restore(state, ref)
    except (ckptd.Corrupt, ckptd.NotFound) as error:
        return type(error).__name__
    assert found, "a damaged run was taken for a new one"
    expected = state_at(found.step)
    assert_same(state | {"shared": state["shared"].value}, expected | {"shared": expected["shared"].value})
    return f"{found.step}{'!' * ('Falling back' in caplog.text)}"


def save_history(sidecar, compress):
    """Steps 3 and 4 are left, share a pack and a layout with deleted step 1, and step 5 is rolled back."""
    with sidecar.client("whole", compress=compress, keep_best="loss") as ckpt:
        for step in (1, 2, 3, 4, 5):
            ckpt.save(step, state_at(step), tags=["good"] * (step == 3)).wait()
        ckpt.record(3, {"loss": 0.1})
        ckpt.delete(1)
        ckpt.delete(2)
        ckpt.rollback(4)


def kind_of(path):
    """Its name without the parts that are random, such as "data/4/index"."""
    folder, *rest = path.parts
    if folder == "data":
        name = "pack" if path.suffix == ".pack" else "layout" if path.name.startswith("layout") else "index"
        return f"data/{int(rest[0].split('-')[2])}/{name}"
    if folder == "commits":
        return f"commits/{int(path.name.split('-')[2])}"
    return "rollback" if "-r" in path.name and folder == "attempts" else folder


@pytest.mark.slow
@pytest.mark.parametrize("compress", [False, True])
def test_damage_in_the_store(serve, fast_folder, caplog, compress):
    sidecar = serve(store=fast_folder)
    save_history(sidecar, compress)
    sidecar.restart(wipe=True)
    whole, answers = fast_folder / "whole", {}
    files = sorted(path.relative_to(whole) for path in whole.rglob("*") if path.is_file())
    # Compression changes nothing but the packs.
    victims = [file for file in files if file.suffix == ".pack" or not compress]
    for number, (file, how) in enumerate((file, how) for file in victims for how in DAMAGE):
        if how != "remove" and not (whole / file).stat().st_size:
            continue
        folder = Path(shutil.copytree(whole, fast_folder / f"case-{number}"))
        DAMAGE[how](folder / file)
        with sidecar.client(folder.name) as ckpt:
            found = tuple(answer(ckpt, caplog, ref) for ref in ("latest", "good", "best"))
        answers.setdefault(kind_of(file), {}).setdefault(how, set()).add(found)
        assert all((folder / other).exists() for other in files if other != file), "something was deleted"

    def always(*found):
        return {how: {found} for how in DAMAGE}

    # What `latest`, the tag and `best` give.
    sound = always("4", "3", "3")
    expected = {
        "attempts": sound,
        "rollback": sound,
        "latest": sound,
        "jobs": sound,
        "deleted": {"remove": sound["remove"]},
        "commits/3": always("4", "Corrupt", "Corrupt") | {"remove": {("4", "NotFound", "NotFound")}},
        "commits/4": always("3!", "3", "Corrupt") | {"remove": {("3!", "3", "3")}},
        "commits/5": sound,
        "data/1/pack": always("Corrupt", "Corrupt", "Corrupt"),
        "data/1/layout": always("Corrupt", "Corrupt", "Corrupt"),
        "data/3/pack": always("4", "Corrupt", "Corrupt"),
        "data/3/index": always("4", "Corrupt", "Corrupt"),
        "data/4/pack": always("3!", "3", "3"),
        "data/4/index": always("3!", "3", "3"),
        "data/5/pack": sound,
        "data/5/index": sound,
        # A tag's key says all. One that was removed can't be told from one that was never written.
        "tags": sound | {"remove": {("4", "NotFound", "3")}},
        "metrics": always("4", "3", "Corrupt") | {"remove": {("4", "3", "NotFound")}},
    }
    assert answers == {kind: found for kind, found in expected.items() if kind.endswith("pack") or not compress}


@pytest.mark.parametrize(
    "gone", [["commits"], ["commits", "data"], ["commits", "latest"], ["commits", "latest", "attempts"]], ids=str
)
def test_a_run_whose_records_are_gone_is_not_new(serve, tmp_path, caplog, gone):
    sidecar = serve()
    with sidecar.client() as ckpt:
        ckpt.save(1, state_at(1))
    for name in gone:
        path = tmp_path / "store" / "run" / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    sidecar.restart(wipe=True)
    assert answer(sidecar.client(), caplog) == "Corrupt"
    with pytest.raises(ckptd.RunExists):
        sidecar.client().save(1, {})
    assert sidecar.client(start_over=True).save(1, state_at(1)).wait().step == 1
    assert answer(sidecar.client(), caplog) == "1"


def test_readers_that_do_not_fall_back_refuse_a_lost_latest(embedded, tmp_path):
    store = embedded()
    for step in (1, 2):
        with ckptd.Checkpointer("run", store=store) as ckpt:
            ckpt.restore({})
            ckpt.save(step, weights(step))
    max(Path(store).glob("run/commits/[!.]*")).unlink()
    assert "once had it" in cli("export", "run", "latest", tmp_path / "out.pt", "--store", store).stderr
    with ckptd.Checkpointer("other", store=store) as ckpt, pytest.raises(ckptd.Corrupt, match="once had it"):
        ckpt.restore({}, run="run")
    with ckptd.Checkpointer("run", store=store) as ckpt, pytest.raises(ckptd.Corrupt, match="once had it"):
        ckptd.dcp.StorageReader(ckpt)
    assert cli("rollback", "run", 1, "--yes", "--store", store).returncode == 0
    assert cli("export", "run", "latest", tmp_path / "out.pt", "--store", store).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gone", "expected"),
    [
        (["commits/*4-0000.json", "data/*4-0000"], "3!"),
        (["commits/000002*", "data/000002*"], "1!"),
        (["commits/000002*", "attempts/000002*"], "1!"),
        (["commits/000002*", "latest"], "1!"),
        (["commits", "data", "latest"], "Corrupt"),
    ],
    ids=str,
)
def test_a_run_that_was_half_copied(serve, tmp_path, caplog, gone, expected):
    sidecar = serve()
    for steps in ([1], [2, 3, 4]):
        with sidecar.client() as ckpt:
            ckpt.restore({})
            for step in steps:
                ckpt.save(step, state_at(step)).wait()
    sidecar.client().delete(2)
    sidecar.kill(wipe=True)
    for path in [path for pattern in gone for path in (tmp_path / "store" / "run").glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert answer(sidecar.start().client(), caplog) == expected
    assert cli("verify", "run", "--store", sidecar.store).returncode == 1


def test_a_link_to_a_volume_that_is_not_mounted_is_not_a_new_run(shared_sidecar, connect, run, tmp_path):
    for link in (shared_sidecar.run_folder(run), tmp_path / "link"):
        link.symlink_to(tmp_path / "unmounted")
    with pytest.raises(ckptd.Unavailable, match=r"is a link to .*unmounted, which is missing"):
        connect().restore({})
    shared_sidecar.run_folder(run).unlink()
    with pytest.raises(ValueError, match="Mount or make it"):
        ckptd.Checkpointer("run", store=tmp_path / "link" / "store")


@pytest.mark.parametrize("how", ["truncate", "remove"])
def test_a_flush_does_not_build_on_a_pack_that_has_gone(serve, tmp_path, caplog, how):
    sidecar = serve()
    with sidecar.client(keep_last=1) as ckpt:
        assert ckpt.save(1, state_at(1)).wait().stored_bytes > 2**20 > ckpt.save(2, state_at(2)).wait().stored_bytes
        DAMAGE[how](min((tmp_path / "store").glob("run/data/*/*.pack")))
        assert ckpt.save(3, state_at(3)).wait().stored_bytes > 2**20
    assert answer(sidecar.restart(wipe=True).client(), caplog) == "3"


def test_a_damaged_commit_stops_only_its_attempts_sweep_and_can_be_removed(serve, tmp_path, caplog):
    sidecar, folder = serve(), tmp_path / "store" / "run"
    with sidecar.client() as ckpt:
        ids = [ckpt.save(step, state_at(step)).wait().id for step in (1, 2)]
    flip(folder / "commits" / f"{ids[1]}.json")
    with sidecar.restart(wipe=True).client(keep_last=1) as ckpt:
        assert answer(ckpt, caplog) == "1!"
        saved = [ckpt.save(step, weights(step)).wait().id for step in (2, 3, 4)]
    assert f"`ckptd rm run {ids[1]}`" in caplog.text
    assert sorted(path.name for path in folder.glob("data/*")) == [*ids, saved[-1]]
    assert cli("rm", "run", ids[1], "--yes", "--store", sidecar.store).returncode == 0
    assert [path.name for path in folder.glob("data/*")] == saved[-1:]


def test_prune_keeps_all_while_the_latest_lacks_data(shared_sidecar, connect, run):
    with connect() as ckpt:
        ids = [ckpt.save(step, weights(step)).wait().id for step in (1, 2)]
    next(shared_sidecar.run_folder(run).glob(f"data/{ids[1]}/*.pack")).unlink()
    done = cli("prune", run, "--keep-last", 1, "--yes", "--store", shared_sidecar.store)
    assert "is missing or too short. As that is the latest checkpoint, nothing was deleted" in done.stderr
    assert [checkpoint.id for checkpoint in connect().checkpoints()] == ids


def test_a_rollback_mends_a_broken_lineage(serve, tmp_path, caplog):
    sidecar = serve()
    with sidecar.client() as ckpt:
        ids = [ckpt.save(step, state_at(step)).wait().id for step in (1, 2)]
        ckpt.rollback(1)
    for copy in (tmp_path / "store").glob("run/attempts/*-r*"):
        flip(copy)
    assert answer(sidecar.restart(wipe=True).client(), caplog) == "Corrupt"
    assert cli("rollback", "run", ids[0], "--yes", "--store", sidecar.store).returncode == 0
    assert answer(sidecar.client(), caplog) == "1"


def test_a_damaged_cache_of_scores_is_made_anew(serve, fast_folder):
    sidecar = serve(store=fast_folder)
    with sidecar.client(keep_best=ckptd.Best("loss", count=30)) as ckpt:
        for step in range(25):
            ckpt.save(step, {}, metrics={"loss": abs(step - 7)})
    scores = fast_folder / "run" / "scores.json"
    sound = scores.read_bytes()
    for damage in DAMAGE.values():
        scores.write_bytes(sound)
        damage(scores)
        assert json.loads(cli("show", "run", "best", "--json", "--store", fast_folder).stdout)["step"] == 7


@pytest.mark.slow
@pytest.mark.parametrize("how", DAMAGE)
def test_damage_in_the_buffer(serve_s3, proxy, caplog, how):
    """Each run has a step 2 that only the buffer has, and one of its files is damaged while the sidecar is down."""
    sidecar = serve_s3()
    cases = [(suffix, older) for suffix in ("slot", "sealed", "copy") for older in ("1!", "Corrupt")]
    victims = []

    def files_of(save):
        records = (path for path in sidecar.buffer.iterdir() if path.suffix in (".sealed", ".durable"))
        return next(path for path in records if save.id in path.read_text())

    outage = proxy.outage("^PUT .*/data/.*-000000000002-")
    for suffix, older in cases:
        ckpt = sidecar.client(f"{suffix}-{older}", timeout=5)
        if older == "1!":
            ckpt.save(1, state_at(1)).wait(timeout=60)
        victims.append(files_of(ckpt.save(2, state_at(2)).wait("buffered", 60)).with_suffix(f".{suffix}"))
        with pytest.raises(ckptd.Timeout):
            ckpt.close(timeout=0)
    for suffix in ("slot", "durable"):
        with sidecar.client(f"flushed-{suffix}") as ckpt:
            victims.append(files_of(ckpt.save(3, state_at(3)).wait()).with_suffix(f".{suffix}"))
    sidecar.kill()
    others = [path for path in sidecar.buffer.iterdir() if path.stem not in {s.stem for s in sidecar.slots()}]
    for victim in victims + [path for path in others if path.stat().st_size]:
        DAMAGE[how](victim)
    outage.lift()
    sidecar.start()
    for settled in (False, True):
        eventually(lambda settled=settled: not (settled and sidecar.get("/v1/status")["queue"]))
        for suffix, older in cases:
            assert answer(sidecar.client(f"{suffix}-{older}"), caplog) == (older if suffix == "slot" else "2")
        for suffix in ("slot", "durable"):
            assert answer(sidecar.client(f"flushed-{suffix}"), caplog) == "3"


@pytest.mark.parametrize("copy", [0, 1])
def test_verify_names_a_damaged_copy_of_a_rollback(serve, copy):
    sidecar = serve()
    save_history(sidecar, compress=False)
    assert cli("verify", "whole", "--store", sidecar.store).returncode == 0
    file = sorted(sidecar.run_folder("whole").glob("attempts/*-r*"))[copy]
    DAMAGE["flip"](file)
    done = cli("verify", "whole", "--store", sidecar.store, "--json")
    assert done.returncode == 1
    assert [damage["object"] for damage in json.loads(done.stdout)["damage"]] == [str(file)]
