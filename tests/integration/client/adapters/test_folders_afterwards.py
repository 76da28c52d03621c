"""What a script does to a folder after the save call: it adds files, links to it, and moves it."""

import os
import shutil
import threading
from pathlib import Path

import pytest

import ckptd
from ckptd._checkpointer import session_of
from ckptd._rpc.added import Added
from ckptd._saving import attempt
from support.folders import NOTE, Framework, files, kept
from support.processes import cli, cli_json, die, eventually

LARGE = os.urandom(9 << 20)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")


def wipe(job):
    job.ckpt.close()
    for path in Path().iterdir():
        path.unlink() if path.is_symlink() else shutil.rmtree(path)


def packs(sidecar):
    return sorted(sidecar.run_folder("run").glob("data/*/*.pack"))


def test_what_lands_before_training_goes_on_is_added(serve, embedded, tmp_path):
    job = Framework((sidecar := serve()).client(keep_last=1))
    job.save("last", files={"gone": b"", "epoch": b"0"})
    late = {"epoch": b"1", "sub/large": LARGE, "empty": b"", "weights.pt": b"the script's own"}
    for folder in ("last/sub", "last/no/files"):
        os.makedirs(folder)
    for name, data in late.items():
        Path("last", name).write_bytes(data)
    Path("last/gone").unlink()
    job.train()
    for name in ("epoch", "sub/large"):
        Path("last", name).write_text("for the next save")
    wipe(job)

    assert cli_json("cp", "run", "--to", tmp_path / "copy", "--store", sidecar.store)["written_bytes"] > len(LARGE)
    assert cli_json("verify", "run", "--store", sidecar.store)["nbytes"] > len(LARGE)
    copy = ckptd.Checkpointer("run", store=embedded(tmp_path / "copy"))
    for ckpt in (copy, sidecar.client(keep_last=1)):
        shutil.rmtree("last", ignore_errors=True)
        job = Framework(ckpt)
        assert job.load("last") == 0
        assert {name: data for name, data in files("last").items() if name not in ("rank-0.pt", NOTE)} == late
        assert os.listdir("last/no/files") == []
    copy.close()
    before = packs(sidecar)
    job.run("last").ckpt.close()
    assert len(before) > 4 and not any(map(Path.exists, before))


def test_a_folder_with_a_number_gets_what_lands_until_the_next_save(connect):
    job = Framework(connect()).run("step_1")
    job.train()
    Path("step_1/scores").write_text("late")
    wipe(job.run("step_2"))
    assert Framework(connect()).load("step_1") == 1
    assert Path("step_1/scores").read_text() == "late"


@pytest.mark.parametrize("harm", [lambda pack: pack.write_bytes(b"other"), Path.unlink], ids=["changed", "missing"])
def test_damage_to_an_added_file_is_found_and_fallen_back_from(serve, harm):
    job = Framework((sidecar := serve()).client()).run("step_1", "step_2")
    before = packs(sidecar)
    Path("step_2/ema").write_bytes(LARGE)
    wipe(job)
    harm(min(set(packs(sidecar)).difference(before)))
    assert cli("verify", "run", "--store", sidecar.store).returncode != 0
    with pytest.raises(ckptd.Corrupt):
        Framework(sidecar.client()).load("step_2")
    assert Framework(sidecar.client()).load("ckptd:latest") == 1


def test_an_added_file_waits_out_an_outage_and_flush_says_so(serve):
    job = Framework((sidecar := serve()).client()).run("last")
    (in_the_way := sidecar.run_folder("run") / "metrics").touch()
    Path("last/ema").write_bytes(LARGE)
    job.train()
    with pytest.raises(ckptd.Unavailable, match="not stored yet"):
        job.ckpt.flush(timeout=1)
    in_the_way.unlink()
    wipe(job)
    Framework(sidecar.client()).load("last")
    assert Path("last/ema").read_bytes() == LARGE


def killed_before_its_files_are_stored(address, folder, pattern, trains_on):
    os.chdir(folder)
    job = Framework(ckptd.Checkpointer("run", address=address))
    for step in (1, 2):
        job.train()
        job.ckpt.flush()
        save = job.save(path := pattern.format(step), step)
        Path(path, "ema").write_text(str(step))
        shutil.rmtree(f"step_{step - 1}", ignore_errors=True)
    save.wait()
    if trains_on:
        uploading = threading.Event()
        Added.put = lambda *_: uploading.set() or threading.Event().wait()
        job.train()
        uploading.wait()
    session_of(job.ckpt).writer().attempts.current.await_retention(60)
    die()


@pytest.mark.parametrize(
    ("pattern", "trains_on"),
    [("step_{}", True), *(pytest.param("last", on, marks=pytest.mark.slow) for on in (True, False))],
)
def test_a_new_node_resumes_from_the_last_checkpoint_that_has_all_its_files(serve, launch, pattern, trains_on):
    sidecar = serve()
    assert launch(killed_before_its_files_are_stored, sidecar.address, os.getcwd(), pattern, trains_on).wait() == -9
    first, second = map(pattern.format, (1, 2))
    job = Framework(sidecar.client())
    assert (job.load(second), Path(second, "ema").read_text()) == (2, "2")
    wipe(job)
    job = Framework(sidecar.client())
    assert os.listdir() == [first]
    if first != second:
        with pytest.raises(FileNotFoundError, match="lacks the files that were written after its save"):
            job.load(second)
    for path in ("ckptd:latest", first):
        assert (job.load(path), Path(first, "ema").read_text()) == (1, "1")
    job.train()
    job.save(second, 2)
    Path(second, "ema").write_text("2 again")
    shutil.rmtree("step_1", ignore_errors=True)
    wipe(job)
    job = Framework(sidecar.client())
    assert (job.load("ckptd:latest"), Path(second, "ema").read_text(), kept(job.ckpt)) == (2, "2 again", [second])


def test_folders_come_back_in_the_order_of_both_their_times(connect):
    wipe(Framework(connect()).run(*(names := [f"out/{name}" for name in "ebdac"])))
    for removed in ((), ("out/e", "out/a")):
        for name in removed:
            shutil.rmtree(name)
        Framework(connect())
        for time in (os.path.getctime, os.path.getmtime):
            assert sorted(names, key=time) == names and len(set(map(time, names))) == 5


def test_the_files_of_a_save_that_was_passed_over_leave_the_store(serve):
    job = Framework((sidecar := serve()).client(persist_every=3600))
    for step in (1, 2, 3):
        job.save(f"step_{step}").wait("durable" if step == 1 else "buffered")
        Path(f"step_{step}/ema").write_bytes(LARGE)
        job.ckpt.checkpoints()
    job.ckpt.close()
    stored = {one["id"] for one in cli_json("ls", "run", "--store", sidecar.store)}
    assert len(stored) == 2 and {pack.parent.name for pack in packs(sidecar)} == stored


@pytest.mark.parametrize("to", ["out", "elsewhere/below"])
def test_a_folder_that_is_filled_and_then_moved_comes_back_whole(connect, to):
    job = Framework(connect())
    os.makedirs(to)
    for step in (1, 2, 3):
        job.train()
        job.save("out/tmp")
        Path("out/tmp/epoch").write_text(str(step))
        os.rename("out/tmp", f"{to}/step_{step}")
    assert not job.folders.has_files(f"{to}/step_3")
    wipe(job)
    job = Framework(connect())
    assert not os.path.exists("out/tmp") and job.ckpt.get("step_2").step == 2
    assert [(job.load(f"{to}/step_{n}"), Path(f"{to}/step_{n}/epoch").read_text()) for n in (1, 2, 3)] == [
        (n, str(n)) for n in (1, 2, 3)
    ]


def test_a_moved_folders_checkpoint_stays_while_its_new_path_is_on_its_way(connect, monkeypatch):
    add, held, may_go = Added.add, [], threading.Event()
    monkeypatch.setattr(Added, "add", lambda *args: held.append(args) or (may_go.wait() and add(*args)))
    job = Framework(connect()).run("tmp")
    try:
        os.rename("tmp", "step_1")
        job.train()
        job.save("tmp").wait()
        session_of(job.ckpt).writer().attempts.current.await_retention(60)
    finally:
        may_go.set()
    assert kept(job.ckpt) == ["step_1", "tmp"] and held


def test_an_older_folder_that_is_moved_to_an_archive_stays(connect):
    job = Framework(connect()).run("out/1", "out/2")
    os.renames("out/1", "archive/1")
    wipe(job.run("out/3", "out/4"))
    assert kept(Framework(connect()).ckpt) == ["archive/1", "out/2", "out/3", "out/4"]


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_script_that_ships_each_folder_gets_real_files_and_keeps_its_first(connect, caplog, is_removed):
    if not is_removed and os.statvfs(".").f_flag & os.ST_NOATIME:
        pytest.skip("this file system keeps no access times")
    job = Framework(connect())
    for step in (1, 2, 3):
        job.train()
        job.save("tmp")
        shutil.copytree("tmp", f"far/away/{step}")
        if is_removed:
            shutil.rmtree("tmp")
    job.ckpt.close()
    assert caplog.text.count("real files are written too") == caplog.text.count("ckptd export") == 1
    assert [job.folders.has_files(f"far/away/{step}") for step in (1, 2, 3)] == [False, True, True]
    assert Framework(connect()).load("far/away/1") == 1


def test_an_older_folder_that_goes_to_another_disk_outlasts_any_limit(connect):
    if os.statvfs(".").f_flag & os.ST_NOATIME:
        pytest.skip("this file system keeps no access times")
    job = Framework(connect(keep_last=2)).run("out/1", "out/2")
    shutil.copytree("out/1", "far/away/1")
    shutil.rmtree("out/1")
    assert next(one.tags for one in job.run("out/3", "out/4").ckpt.checkpoints()) == ("shipped-1",)
    assert job.load("far/away/1") == 1


def test_a_first_checkpoint_whose_files_were_not_stored_is_loaded_only_by_its_id(
    connect, shared_sidecar, embedded, run, monkeypatch
):
    monkeypatch.setattr(Added, "put", lambda *_: int("no part"))
    job = Framework(connect())
    id = job.save("last").wait().id
    Path("last/ema").write_text("1")
    with pytest.raises(ckptd.CkptdError, match="was not stored"):
        job.ckpt.flush()
    wipe(job)
    job = Framework(connect())
    for path in ("last", "ckptd:latest"):
        with pytest.raises(FileNotFoundError, match="lacks the files"):
            job.load(path)
    assert job.load(f"ckptd:{id}") == 0
    store = embedded()
    assert cli("cp", run, "--to", store, "--store", shared_sidecar.store).returncode == 0
    assert "lacks the files" in cli("export", run, "latest", "out", "--format", "files", "--store", store).stderr


def test_a_load_or_a_copy_that_is_followed_ships_nothing(connect, caplog):
    job = Framework(connect())
    for step in (1, 2, 3):
        job.train()
        job.save(f"step_{step}")
        job.load("step_1") if step == 1 else shutil.copytree(f"step_{step}", "best", dirs_exist_ok=True)
        job.ckpt.flush()
    assert not job.run("step_4").folders.has_files("step_4") and "ckptd export" not in caplog.text


@pytest.mark.slow
def test_a_job_whose_saves_are_durable_does_not_wait_for_a_sidecar_that_has_gone(serve, monkeypatch, caplog):
    monkeypatch.setattr(attempt, "_AWAIT_RETURN", 0)
    job = Framework((sidecar := serve()).client(timeout=3600)).run("out/1", "out/2")
    sidecar.kill()
    eventually(lambda: session_of(job.ckpt).writer().attempts.current.tracker.silence)
    shutil.rmtree("out/1")
    job.ckpt.close()
    assert "retention is unfinished" in caplog.text


def test_a_job_closes_after_its_working_folder_has_gone(connect, tmp_path):
    job = Framework(connect()).run(tmp_path / "out/1")
    os.rmdir(tmp_path / "job")
    job.ckpt.close()
    assert connect().get().status == "durable"


def link(name, target):
    Path(name).unlink(missing_ok=True)
    os.symlink(target, name)


def test_persist_every_spares_what_a_link_is_turned_to_and_no_more(connect):
    job = Framework(connect(persist_every=3600)).run("out/step_1")
    link("current", "out")
    job.train()
    for step in (2, 3, 4, 5):
        job.save(f"out/step_{step}").wait("buffered")
        link("out/best", f"step_{min(step, 3)}") if step > 2 else None
        job.train()
    assert kept(job.run().ckpt) == ["out/step_1", "out/step_3", "out/step_5"]


def test_retention_spares_what_a_link_leads_to(connect):
    job = Framework(connect(keep_last=1)).run("step_1")
    link("best", "step_1")
    assert kept(job.run("step_2", "step_3").ckpt) == ["step_1", "step_3"]


def test_links_come_back_and_keep_nothing_that_was_removed(connect):
    job = Framework(connect())
    for step in (1, 2, 3, 4):
        job.train()
        job.save(f"out/step_{step}")
        link("out/latest", f"step_{step}")
        link("out/best", f"step_{step if step < 4 else 2}")
        link("current", os.path.abspath("out"))
    shutil.rmtree("out/step_1")
    wipe(job)
    job = Framework(connect())
    assert kept(job.ckpt) == ["out/step_2", "out/step_3", "out/step_4"]
    assert [os.readlink(name) for name in ("out/latest", "out/best", "current")] == ["step_4", "step_2", "out"]
    assert (job.load("current/best"), job.load("out/latest")) == (2, 4)

    # One that somebody has turned stays, unless this disk is behind the run.
    link("out/latest", "step_3")
    assert Framework(connect()).load("out/latest") == 3
    shutil.rmtree("out/step_4")
    assert Framework(connect()).load("out/latest") == 4
    job.ckpt.rollback(3)
    assert Framework(connect()).load("out/latest") == 3
