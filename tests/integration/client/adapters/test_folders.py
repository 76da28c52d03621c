"""The rules that all adapters share for a framework's folders, with a framework that has only those."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptd
from ckptd._checkpointer import session_of
from ckptd.adapter import Connector, NoSuchPlace
from support.folders import NOTE, Framework, files, kept
from support.processes import cli, paths_in


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")


def test_all_but_the_bulk_is_real_and_comes_back(connect):
    job, extra = Framework(connect(), write_files=False), {"empty": b"", "sub/é x": b"1", "large": os.urandom(65 << 20)}
    job.train()
    job.save("out/a", files=extra)
    before = files("out/a")
    assert before.keys() == {*extra, "rank-0.pt", NOTE}
    job.ckpt.flush()
    assert job.save("out/a", files=extra).wait().stored_bytes < 1 << 20
    before = files("out/a")
    job.ckpt.close()
    shutil.rmtree("out")
    assert Framework(connect()).load("out/a") == 1
    assert files("out/a") == before


def test_a_path_gets_its_own_checkpoint_or_its_files_or_nothing(connect, tmp_path, monkeypatch):
    os.mkdir("sft")
    torch.save(torch.tensor([9.0]), "sft/weights.pt")
    Framework(connect()).run("fold0/ckpt", "fold1/ckpt")
    job = Framework(connect())
    assert [job.load(path) for path in ("fold0/ckpt", "sft", "critic", "ckptd:latest")] == [1, 9, None, 2]
    assert job.ckpt.get(os.path.abspath("fold0/ckpt")).step == 1
    with pytest.raises(NoSuchPlace, match="stands for a checkpoint of run"):
        Framework(ckptd.Checkpointer("other", address=session_of(job.ckpt).settings.address)).load("fold0/ckpt")
    # Another launch, from another folder.
    monkeypatch.chdir(tmp_path)
    assert Framework(connect()).load("fold0/ckpt") == 1


def test_folds_with_their_own_working_folders_stay_apart(connect, monkeypatch):
    job = Framework(connect()).run("ckpt")
    os.mkdir("second")
    monkeypatch.chdir("second")
    assert job.load("ckpt") is None


def test_only_redone_steps_of_one_folder_are_abandoned(connect):
    job = Framework(connect())
    for path, step in (("a/10", 10), ("a/20", 20), ("a/30", 30)):
        job.save(path, step)
    job.load("a/10")
    job.save("a/20", 20)
    assert kept(job.ckpt) == ["a/10", "a/20"]
    job.save("b/5", 5)
    job.load("a/10")
    job.save("a/15", 15)
    assert kept(job.ckpt) == ["a/10", "a/20", "b/5", "a/15"]
    with pytest.raises(NoSuchPlace, match="abandoned"):
        job.load("a/30")
    job.ckpt.close()
    Framework(connect())
    assert sorted(name[:9] for name in os.listdir("a")) == [".lost-30-", "10", "15", "20"]


def test_a_removed_folder_releases_its_checkpoint_but_a_wiped_disk_does_not(connect):
    job = Framework(connect())
    job.run("out/1", "out/2", "out/last", "out/last")
    shutil.rmtree("out/1")
    assert kept(job.run().ckpt) == ["out/2", "out/last"]
    shutil.rmtree("out")
    assert kept(job.run("out/3").ckpt) == ["out/2", "out/last", "out/3"]
    job.ckpt.close()

    job = Framework(connect())
    job.load("out/3")
    shutil.rmtree("out/2")
    assert kept(job.run("out/4").ckpt) == ["out/last", "out/3", "out/4"]


def test_a_copy_stands_for_whatever_was_copied_last(connect):
    job = Framework(connect()).run("out/step_1", "out/step_2", "out/last")
    for step in (1, 2, 1):
        shutil.copytree(f"out/step_{step}", "out/top1", dirs_exist_ok=True)
        job.ckpt.flush()
        assert job.ckpt.get(os.path.abspath("out/top1")).step == step
    job.ckpt.close()
    shutil.copytree("out/last", "out/backup")
    (job := Framework(connect())).load("out/last")
    assert job.run("out/last").load("out/backup") == 3


@pytest.mark.parametrize("limit", [None, 2])
def test_a_copy_outlasts_its_original_which_does_not_come_back(connect, limit):
    def start():
        job = Framework(connect())
        job.folders.connector.keep_newest(limit, "step_") if limit else None
        return job

    job = start()
    for step in (1, 2, 3, 4):
        job.folders.save(job.folders.begin(f"out/step_{step}"), step, {}, aliases=[f"step_{step}"])
        if step == 1:
            shutil.copytree("out/step_1", "out/keep")
        shutil.rmtree(f"out/step_{step - 2}", ignore_errors=True)
        job.train()
    job.ckpt.close()
    shutil.rmtree("out")
    assert kept(start().ckpt) == ["out/keep", "out/step_3", "out/step_4"]
    assert sorted(os.listdir("out")) == ["keep", "step_3", "step_4"]


@pytest.mark.slow
def test_a_wrong_store_does_not_pass_for_a_new_run(connect, serve, run, embedded):
    Framework(connect()).run("out/step_1")
    with pytest.raises(NoSuchPlace, match="Correct the store"):
        Framework(serve().client(run)).folders.put_back(["out"])
    assert os.listdir("out") == ["step_1"]
    assert "lacks its weights" in cli("import", "new", "out/step_1", "--step", 1, "--store", embedded()).stderr


def test_a_save_of_another_family_is_not_abandoned(connect):
    job = Framework(connect())
    for path, step in (("epoch_2", 2), ("best", None)):
        job.save(path, step)
    job.load("epoch_2")
    job.save("epoch_3", 3)
    assert kept(job.ckpt) == ["epoch_2", "best", "epoch_3"]


def test_a_job_that_starts_beside_the_trainer_costs_it_nothing(serve):
    with serve().client(persist_every=3600) as ckpt:
        job = Framework(ckpt)
        job.save("out/1").wait()
        job.save("out/best")
        with serve().client() as evaluator:
            Framework(evaluator)
        assert not os.path.exists("out/best")
        assert kept(job.run("out/2").ckpt) == ["out/1", "out/best", "out/2"]


def test_a_renamed_or_copied_folder_is_still_its_checkpoint(connect):
    job = Framework(connect())
    for step in (1, 2, 3):
        job.train()
        job.save("out/tmp")
        os.rename("out/tmp", f"out/step_{step}")
        if step == 1:
            shutil.copytree("out/step_1", "out/best")
    shutil.rmtree("out/step_1")
    job.ckpt.close()
    shutil.rmtree("out")
    assert [Framework(connect()).load(f"out/{name}") for name in ("best", "step_2", "step_3")] == [1, 2, 3]


@pytest.mark.parametrize("options", [{"keep_last": 2}, {"persist_every": 3600}])
def test_the_newest_of_each_family_is_spared(connect, options):
    job = Framework(connect(**options)).run(
        "epoch0", "best_loss=0.5", "best_loss=-1e-05", *(f"epoch{n}" for n in (1, 2, 3))
    )
    expected = {
        "keep_last": ["best_loss=-1e-05", "epoch2", "epoch3"],
        "persist_every": ["epoch0", "best_loss=-1e-05", "epoch3"],
    }
    assert kept(job.ckpt) == expected[next(iter(options))]


def test_files_from_before_stay_true_until_the_run_can_stand_in(connect, caplog):
    os.mkdir("last")
    torch.save(torch.tensor([9.0]), "last/weights.pt")
    job = Framework(connect()).run("last")
    assert torch.load("last/weights.pt")[0] == 1
    assert not job.run("last").folders.has_files("last")
    for _ in range(2):
        job.save("last", reader="the uploader")
    assert torch.load("last/weights.pt")[0] == 2
    assert caplog.text.count("as the uploader may read them") == 1
    assert "weights.pt" not in job.ckpt.load()["folder"]


def test_a_lost_saves_files_are_moved_aside(connect):
    job = Framework(connect())
    job.ckpt.tag("kept", job.save("last", files={"epoch": b"1"}).wait())
    job.save("last", reader="a reader", files={"epoch": b"2"}).wait()
    job.ckpt.rollback(1)
    Framework(connect()).load("last")
    found = {Path(name).name: data for name, data in files("last/.replaced-by-ckptd").items()}
    assert (found.keys(), found["epoch"]) == ({"epoch", "weights.pt"}, b"2")
    assert (Path("last/epoch").read_text(), Path("last/weights.pt").exists()) == ("1", False)


def test_damage_to_any_part_has_all_parts_come_from_the_checkpoint_before(serve, tmp_path):
    sidecar = serve()
    with sidecar.client() as ckpt:
        job = Framework(ckpt)
        for step in (1, 2):
            job.train()
            job.save(f"step_{step}", files={"epoch": bytes([step]) * (5 << 20)})
    pack = max((path for path in paths_in(sidecar.store) if path.suffix == ".pack"), key=lambda path: path.parent.name)
    data = bytearray(pack.read_bytes())
    data[data.index(bytes([2]) * 1024) + (1 << 20)] = 0
    pack.write_bytes(data)
    sidecar.restart(wipe=True)
    with sidecar.client() as ckpt:
        assert Framework(ckpt).load("ckptd:latest") == 1
        assert ckpt.save(2, {}).wait() and [one.abandoned for one in ckpt.checkpoints()] == [False, True, False]


def test_the_working_folder_is_no_part_of_a_checkpoint(connect):
    Path("train.py").write_text("code")
    assert Framework(connect()).run(".").ckpt.load()["folder"].keys() == {"rank-0.pt"}


def gathers(address):
    connector, rank = Connector(ckptd.Checkpointer("run", address=address)), dist.get_rank()
    return [[len(one) for one in connector.gather("x" * (size * rank))] for size in (1, 1009, 1010, 5000)]


@pytest.mark.slow
def test_values_of_any_size_are_gathered(shared_sidecar, launch):
    assert launch(gathers, shared_sidecar.address, ranks=2).results() == [[[0, 1], [0, 1009], [0, 1010], [0, 5000]]] * 2


def on_two_nodes(address, folder, shared):
    (own := Path(folder, "shared" if shared else str(dist.get_rank()))).mkdir(exist_ok=True)
    os.chdir(own)
    with ckptd.Checkpointer("run", address=address) as ckpt:
        Framework(ckpt).save("out", files={f"node-{(rank := dist.get_rank())}": b""})
        Path(f"out/late-{rank}").write_text("late")
        dist.barrier()
    dist.barrier()
    shutil.rmtree("out", ignore_errors=True)
    dist.barrier()
    with ckptd.Checkpointer("run", address=address) as ckpt:
        Framework(ckpt).load("out")
    return sorted(os.listdir("out")), torch.load(f"out/rank-{rank}.pt")


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_node_gets_every_ranks_files(serve, launch, tmp_path, shared):
    names = ["late-0", "late-1", "node-0", "node-1", "rank-0.pt", "rank-1.pt", NOTE]
    results = launch(on_two_nodes, (sidecar := serve()).address, tmp_path, shared, ranks=2).results()
    # On a shared disk, one node adds both.
    records = [record.read_text() for record in sidecar.run_folder("run").glob("metrics/*.json")]
    assert sum('"late-0":[' in text or '"late-1":[' in text for text in records) == (1 if shared else 2)
    assert [list(result) for result in results] == [[names, 0], [names, 1]]
