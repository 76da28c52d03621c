"""The Lightning adapter, with the real Trainer and Fabric."""

import copy
import importlib
import logging
import os
import pickle
import shutil
import sys
import uuid
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks, loggers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckptd
import ckptd.lightning as adapter
from ckptd._adapting.files import load_noted
from support.processes import FRAMEWORKS, die, error_of, eventually, flip, paths_in
from support.states import assert_same, raw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
# By epoch. The best is neither the first nor the last.
SCORES = [5.0, 1.0, 3.0, 2.0, 4.0, 6.0]


class Model(L.LightningModule):
    def __init__(self, seed=0, dies_in=None):
        super().__init__()
        self.save_hyperparameters(ignore=["dies_in"])
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.dies_in = dies_in

    def configure_model(self):
        if (mesh := self.device_mesh) is not None:
            if mesh["tensor_parallel"].size() > 1:
                parallelize_module(self.net, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(self.net, mesh=mesh["data_parallel"])

    def on_train_epoch_start(self):
        if self.dies_in and self.current_epoch == self.dies_in[0]:
            eventually(lambda: self.dies_in[1].get().step == self.global_step)
            die()

    def training_step(self, batch):
        self.log("val/score", SCORES[self.current_epoch], on_epoch=True, on_step=False)
        return (self.net(batch) - batch).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


def data():
    return torch.utils.data.DataLoader(torch.randn(8, 8, generator=torch.Generator().manual_seed(0)), batch_size=4)


def trainer(folder, epochs=6, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return L.Trainer(default_root_dir=folder, max_epochs=epochs, accelerator="cpu", devices=ranks, **quiet | options)


def through(ckpt, folder, epochs=6, **options):
    callback = adapter.ModelCheckpoint(monitor="val/score", save_top_k=2, save_last=True)
    return trainer(folder, epochs, plugins=[adapter.CheckpointIO(ckpt)], callbacks=[callback], **options)


def whole(tensor):
    return raw(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).hex()


def weights(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def unbroken_then_killed(address, folder, report):
    trainer(folder, enable_checkpointing=False).fit(model := Model(), data())
    torch.save(weights(model), f"{report}-{os.environ.get('RANK', '0')}")
    ckpt = ckptd.Checkpointer("run", address=address)
    # A query before the plug-in is made must not leave rank 0 waiting for the others.
    assert ckpt.checkpoints() == []
    through(ckpt, folder).fit(Model(dies_in=(3, ckpt)), data(), ckpt_path="last")


def resumed(address, folder, run_on):
    ckpt = ckptd.Checkpointer("run", address=address)
    # Without a save, the next try resumes from the same place.
    job = (
        through(ckpt, folder)
        if run_on
        else trainer(folder, plugins=[adapter.CheckpointIO(ckpt)], enable_checkpointing=False)
    )
    job.fit(model := Model(seed=1), data(), ckpt_path="last")
    return weights(model)


def test_a_killed_job_resumes_on_a_fresh_node(serve, launch, tmp_path):
    sidecar, ranks = serve(), 2
    first = launch(unbroken_then_killed, sidecar.address, tmp_path / "old", tmp_path / "report", ranks=ranks)
    assert first.wait() != 0
    assert "SIGKILL" in first.output, first.output[-6000:]
    expected = torch.load(tmp_path / "report-0")
    assert max(path.stat().st_size for path in paths_in(tmp_path) if path.suffix == ".ckpt") < 500
    for source, run_on in (("memory", False), ("store", True)):
        shutil.rmtree(tmp_path / "old")
        job = launch(resumed, sidecar.address, tmp_path / "old", run_on, ranks=ranks)
        assert job.results() == [expected] * ranks
        assert f"of run 'run' from {source}" in job.output
        eventually(lambda: not sidecar.get("/v1/status")["queue"])
        sidecar.restart(wipe=True)
    left = sidecar.client().checkpoints()
    assert [(c.metrics["val/score"], c.tags, c.id[-4:]) for c in left] == [
        (1.0, ("best-val|score",), "0000"),
        (2.0, (), "0000"),
    ]


def test_best_and_names_on_a_fresh_node(connect, tmp_path):
    job = through(connect(), tmp_path / "first")
    job.fit(Model(), data())
    trainer(tmp_path, 2, enable_checkpointing=False).fit(expected := Model(), data())
    assert connect().checkpoints()[0].aliases == ("epoch=1-step=4.ckpt", "last.ckpt", "resumable")
    shutil.rmtree(tmp_path / "first")
    for path in ("best", "epoch=1-step=4.ckpt", job.checkpoint_callback.best_model_path):
        through(connect(), tmp_path / "second").test(model := Model(seed=1), data(), ckpt_path=path, verbose=False)
        assert weights(model) == weights(expected)
    with pytest.raises(FileNotFoundError, match="typo"):
        through(connect(), tmp_path).fit(Model(), data(), ckpt_path="typo.ckpt")


class Diverging(Model):
    def training_step(self, batch):
        return super().training_step(batch) * (torch.nan if self.current_epoch >= 3 else 1)


@pytest.mark.parametrize("path", ["last", "last.ckpt"])
def test_the_last_healthy_checkpoint_outlasts_top_k_and_is_resumed_from(connect, tmp_path, path):
    def job(**options):
        callback = adapter.ModelCheckpoint(save_last=True)
        return trainer(tmp_path, plugins=[adapter.CheckpointIO(connect(**options))], callbacks=[callback])

    trainer(tmp_path, enable_checkpointing=False).fit(expected := Model(), data())
    job().fit(Diverging(), data())
    assert [(c.step, c.health) for c in connect().checkpoints()] == [(6, "ok"), (12, "suspect")]
    job(skip_unhealthy=True).fit(model := Model(seed=1), data(), ckpt_path=path)
    assert (weights(model), connect().get().health) == (weights(expected), "ok")


def test_two_folders_and_saves_by_hand_leave_best_and_last_alone(connect, tmp_path):
    def job():
        best = adapter.ModelCheckpoint(tmp_path / "best", "model", monitor="val/score")
        recent = adapter.ModelCheckpoint(tmp_path / "recent", "model")
        return trainer(tmp_path, plugins=[adapter.CheckpointIO(connect())], callbacks=[best, recent])

    (first := job()).fit(model := Model(), data())
    final = weights(model)
    first.test(model, data(), ckpt_path=first.checkpoint_callback.best_model_path, verbose=False)
    trainer(tmp_path, 2, enable_checkpointing=False).fit(expected := Model(), data())
    assert weights(model) == weights(expected) != final
    first.save_checkpoint(tmp_path / "deploy.ckpt", weights_only=True)
    assert torch.load(tmp_path / "deploy.ckpt")["state_dict"].keys() == model.state_dict().keys()
    first.strategy.checkpoint_io.teardown()
    assert not any(checkpoint.abandoned for checkpoint in connect().checkpoints())
    job().fit(model := Model(seed=1), data(), ckpt_path="last")
    assert weights(model) == final


def test_a_save_by_hand_outlasts_further_training_but_not_going_back(connect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def job(epochs):
        callback = adapter.ModelCheckpoint(tmp_path / "all", "{epoch}", save_top_k=-1)
        plugin = adapter.CheckpointIO(connect(), write_files=False)
        return trainer(tmp_path, epochs, plugins=[plugin], callbacks=[callback])

    (first := job(2)).fit(model := Model(), data())
    first.save_checkpoint(path := "all/final.ckpt")
    first.strategy.checkpoint_io.teardown()
    final = weights(model)
    job(3).fit(Model(), data(), ckpt_path="last")
    job(3).test(model := Model(seed=1), data(), ckpt_path=path, verbose=False)
    assert weights(model) == final
    with pytest.raises(FileNotFoundError, match="typo"):
        job(3).test(Model(), data(), ckpt_path="typo/final.ckpt")

    job(3).fit(Model(), data(), ckpt_path="epoch=0.ckpt")
    with pytest.raises(FileNotFoundError, match="saved at step 4, and abandoned") as raised:
        job(3).test(Model(), data(), ckpt_path=path)
    job(3).test(model := Model(seed=1), data(), ckpt_path=str(raised.value).split("'")[3], verbose=False)
    assert weights(model) == final


def test_an_old_checkpoint_goes_only_when_its_successor_is_durable(serve_s3, proxy, tmp_path):
    sidecar, seen = serve_s3(), []
    looker = sidecar.client()

    class Watch(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                eventually(lambda: [c.status for c in looker.checkpoints()] == ["durable"])
                self.hold = proxy.hold()

        def on_train_end(self, trainer, model):
            eventually(lambda: looker.get().step == 12)
            seen.extend((c.step, c.status) for c in sidecar.client().checkpoints())
            self.hold.lift()

    plugin = adapter.CheckpointIO(sidecar.client(persist_every=0))
    trainer(tmp_path, plugins=[plugin], callbacks=[Watch(), adapter.ModelCheckpoint(save_last=True)]).fit(
        Model(), data()
    )
    assert seen == [(2, "durable"), (4, "buffered"), (12, "buffered")]
    assert [(c.step, c.status) for c in sidecar.client().checkpoints()] == [(12, "durable")]


@pytest.mark.parametrize(("top_k", "left"), [(2, [4, 8, 12]), (-1, [4, 12, 12])])
def test_the_checkpointers_retention_adds_to_a_top_k(connect, tmp_path, top_k, left):
    # The second launch must know what the first has removed, though the run still had it.
    for epochs, keep_last in ((4, 6), (6, 1)):
        some = [adapter.ModelCheckpoint(monitor="val/score", save_top_k=top_k), adapter.ModelCheckpoint(None, "new")]
        plugin = adapter.CheckpointIO(connect(keep_last=keep_last))
        trainer(tmp_path, epochs, plugins=[plugin], callbacks=some).fit(Model(), data(), ckpt_path="last")
    assert [c.step for c in connect().checkpoints()] == left


def test_fabric_obeys_keep_last_and_a_load_that_fails_abandons_nothing(serve, tmp_path):
    def start():
        ckpt = sidecar.client(keep_last=4)
        return ckpt, L.Fabric(accelerator="cpu", plugins=[adapter.CheckpointIO(ckpt)])

    sidecar = serve()
    ckpt, fabric = start()
    for step in range(5):
        fabric.save(tmp_path / f"{step}.ckpt", {"w": torch.full((2**18,), step), "step": step})
    ckpt.close()
    sidecar.restart(wipe=True)
    flip(max(tmp_path.glob("store/run/data/*-000000000002-*/*.pack"), key=lambda path: path.stat().st_size))
    ckpt, fabric = start()
    fabric.load(tmp_path / "4.ckpt")
    with pytest.raises(ckptd.Corrupt):
        fabric.load(tmp_path / "2.ckpt")
    fabric.save(tmp_path / "5.ckpt", {"step": 5})
    ckpt.close()
    assert [(c.step, c.abandoned) for c in sidecar.client().checkpoints()] == [(step, False) for step in (2, 3, 4, 5)]


def test_set_ups_that_would_train_from_nothing_are_errors(shared_sidecar, connect, run, tmp_path):
    through(connect(), tmp_path, 1).fit(Model(), data())
    with pytest.raises(ckptd.RunExists, match='Pass ckpt_path="last"'):
        through(shared_sidecar.client(run), tmp_path).fit(Model(), data())
    with pytest.raises(ckptd.CkptdError, match="no last checkpoint for this Trainer to evaluate"):
        through(connect(), tmp_path / "elsewhere").test(Model(), data(), ckpt_path="last")
    with pytest.raises(ckptd.CkptdError, match=r"needs Trainer\(plugins="):
        trainer(tmp_path, callbacks=[adapter.ModelCheckpoint()]).fit(Model(), data(), ckpt_path="last")


def test_a_job_that_saved_to_files_goes_on(connect, tmp_path):
    trainer(tmp_path, 3, callbacks=[L.pytorch.callbacks.ModelCheckpoint(save_last=True)]).fit(Model(), data())
    through(connect(), tmp_path).fit(model := Model(seed=1), data(), ckpt_path="last")
    trainer(tmp_path, enable_checkpointing=False).fit(expected := Model(), data())
    assert weights(model) == weights(expected)


def test_files_that_are_further_on_than_the_run_are_not_passed_over(connect, tmp_path):
    through(connect(), tmp_path, 1).fit(Model(), data())
    trainer(tmp_path, 3, callbacks=[callbacks.ModelCheckpoint(save_last=True)]).fit(Model(), data())
    with pytest.raises(ckptd.CkptdError, match=r"last-v1.ckpt is further on than the run's last checkpoint, of step 2"):
        through(connect(), tmp_path).fit(Model(), data(), ckpt_path="last")
    moved = (tmp_path / "checkpoints/last-v1.ckpt").rename(tmp_path / "moved.ckpt")
    assert launched(connect(), tmp_path, 4, moved)[0] == 6


def without_a_hook():
    del L.pytorch.trainer.connectors.checkpoint_connector._CheckpointConnector._select_ckpt_path
    for name in [name for name in sys.modules if name.startswith(("ckptd.lightning", "ckptd._adapters.lightning"))]:
        del sys.modules[name]
    return error_of(lambda: importlib.import_module("ckptd.lightning"))


def test_a_version_without_a_hook_is_refused_at_import(launch):
    assert "lacks _CheckpointConnector._select_ckpt_path, which" in launch(without_a_hook).results()[0]


def launched(ckpt, folder, epochs, path="last", dirpath=None, **options):
    """With Lightning's default logger. Returns the step that it began at, and its callback."""
    began, callback = [], adapter.ModelCheckpoint(dirpath, monitor="val/score", save_top_k=2, save_last=True)
    note = callbacks.LambdaCallback(on_train_start=lambda job, _: began.append(job.global_step))
    ours = {"plugins": [adapter.CheckpointIO(ckpt)], "callbacks": [note, callback]}
    trainer(folder, epochs, **ours, **{"logger": True} | options).fit(Model(), data(), ckpt_path=path)
    return began[0], callback


def test_a_callback_without_a_dirpath_goes_on_in_its_first_launchs_folder(connect, tmp_path):
    (tmp_path / "node/lightning_logs/version_3").mkdir(parents=True)
    assert [launched(connect(), tmp_path / "node", epochs)[0] for epochs in (2, 3)] == [0, 4]
    shutil.rmtree(tmp_path / "node")
    began, callback = launched(connect(), tmp_path / "node", 4)
    assert (began, [c.step for c in connect().checkpoints()]) == (6, [4, 8])
    assert callback.best_model_path.endswith("version_4/checkpoints/epoch=1-step=4.ckpt")
    # A logger of another name is another fold.
    assert launched(connect(), tmp_path / "node", 1, logger=loggers.CSVLogger(tmp_path / "node", "other"))[0] == 0


def test_folds_without_a_dirpath_train_and_are_not_guessed_at_later(connect, tmp_path):
    ckpt = connect()
    assert [launched(ckpt, tmp_path, 1)[0] for _ in range(2)] == [0, 0]
    with pytest.raises(ckptd.CkptdError, match="Give each fold a dirpath"):
        launched(connect(), tmp_path, 2)


def test_a_fold_with_a_version_of_its_own_never_resumes_another(connect, tmp_path):
    def fold(version, epochs):
        return launched(connect(), tmp_path, epochs, logger=loggers.CSVLogger(tmp_path, version=version))[0]

    assert (fold(0, 1), fold(0, 2)) == (0, 2)
    with pytest.raises(ckptd.CkptdError, match="Give each fold a dirpath"):
        fold(1, 2)
    assert fold("second", 2) == 0


@pytest.mark.parametrize("ref", ["ckptd:last", "ckptd:latest"])
def test_a_job_whose_dirpath_changes_names_a_ref(connect, tmp_path, caplog, ref):
    caplog.set_level(logging.INFO, "ckptd")
    assert [launched(connect(), tmp_path, n, ref, tmp_path / f"launch-{n}")[0] for n in (1, 2)] == [0, 2]
    assert "other folders" not in caplog.text
    assert launched(connect(), tmp_path, 1, "last", tmp_path / "launch-3")[0] == 0
    assert "starts from nothing. It has some from other folders" in caplog.text
    assert "pass ckpt_path='ckptd:last'" in caplog.text


def test_a_new_run_in_an_old_runs_folder_starts_from_nothing(shared_sidecar, connect, run, tmp_path):
    launched(connect(), tmp_path, 1, dirpath=tmp_path)
    for epochs, began in ((2, 0), (3, 4)):
        with shared_sidecar.client(run + "-new") as ckpt:
            assert launched(ckpt, tmp_path, epochs, dirpath=tmp_path)[0] == began
    assert Model.load_from_checkpoint(tmp_path / "last.ckpt")


def test_the_tuner_runs_before_a_resume(connect, tmp_path):
    through(connect(), tmp_path, 1).fit(Model(), data())
    (model := Model()).lr = 0.01
    L.pytorch.tuner.Tuner(job := through(connect(), tmp_path, 2)).lr_find(model, data(), num_training=2)
    job.fit(model, data(), ckpt_path="last")
    assert connect().get().step == 4


class Composed(Model):
    def __init__(self, seed=0, head=None):
        super().__init__(seed)
        self.save_hyperparameters()
        self.head = head


def test_a_note_never_passes_for_a_checkpoint(connect, run, tmp_path):
    with connect() as ckpt:
        (job := through(ckpt, tmp_path, 3)).fit(Composed(3, nn.Linear(1, 1)), data())
    trainer(tmp_path, 2, enable_checkpointing=False).fit(expected := Model(3), data())
    best = Path(job.checkpoint_callback.best_model_path)
    loaded = Composed.load_from_checkpoint(best, "cpu", head=nn.Linear(1, 1))
    assert (loaded.hparams.seed, weights(loaded.net)) == (3, weights(expected.net))
    with pytest.raises(ckptd.CkptdError, match=r"load_from_checkpoint\(path, head=\.\.\.\)"):
        Composed.load_from_checkpoint(best)
    for weights_only in (True, False):
        with pytest.raises((pickle.UnpicklingError, ImportError), match="ckptd export RUN ID FILE"):
            torch.load(best, weights_only=weights_only)
    best.write_text(best.read_text().replace(run, "unknown"))
    with pytest.raises(ckptd.NotFound, match=r"ckptd export unknown \S+ model.ckpt"):
        Model.load_from_checkpoint(best)


class Uploading(loggers.CSVLogger):
    def after_save_checkpoint(self, callback):
        torch.load(callback.best_model_path)


class OwnCallback(adapter.ModelCheckpoint):
    def on_train_end(self, trainer, model):
        torch.load(self.best_model_path)


class Renaming(adapter.ModelCheckpoint):
    CHECKPOINT_JOIN_CHAR = "_"

    def __init__(self):
        super().__init__()


class OwnPlugin(adapter.CheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path, storage_options)
        torch.load(path)


class OwnStrategy(L.pytorch.strategies.SingleDeviceStrategy):
    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        super().save_checkpoint(checkpoint, filepath, storage_options)
        torch.load(filepath)


def test_whatever_may_read_the_file_gets_it(shared_sidecar, run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ckptd")
    by_hand = callbacks.LambdaCallback(on_train_epoch_end=lambda job, _: job.save_checkpoint(f"{job.log_dir}/own.ckpt"))
    for number, (options, plugin, write_files, reader, is_real) in enumerate(
        [
            ({"logger": Uploading(tmp_path / "0")}, adapter.CheckpointIO, None, "the logger Uploading", True),
            ({"callbacks": OwnCallback()}, adapter.CheckpointIO, None, "the callback OwnCallback", True),
            ({}, OwnPlugin, None, "OwnPlugin.save_checkpoint", True),
            ({"strategy": OwnStrategy()}, adapter.CheckpointIO, None, "OwnStrategy.save_checkpoint", True),
            (
                {"callbacks": by_hand, "enable_checkpointing": False},
                adapter.CheckpointIO,
                None,
                "code that calls",
                True,
            ),
            ({"callbacks": copy.copy(by_hand)}, adapter.CheckpointIO, False, "", False),
            ({"callbacks": Renaming()}, adapter.CheckpointIO, None, "", False),
            ({}, adapter.CheckpointIO, True, "", True),
        ]
    ):
        caplog.clear()
        with shared_sidecar.client(f"{run}-{number}") as ckpt:
            job = trainer(tmp_path / str(number), 2, plugins=[plugin(ckpt, write_files=write_files)], **options)
            job.fit(Model(), data())
            assert {load_noted(file) is None for file in (tmp_path / str(number)).rglob("*.ckpt")} == {is_real}, number
            assert ckpt.get().step == 4
        said = [line for line in caplog.messages if "real files are written too" in line]
        assert [reader in line for line in said] == [True] * bool(reader), number


def test_a_new_node_gets_the_real_files_though_it_saves_nothing(connect, tmp_path):
    for seed in (0, 1):
        shutil.rmtree(tmp_path / "node", ignore_errors=True)
        plugin, callback = adapter.CheckpointIO(connect(), write_files=True), adapter.ModelCheckpoint()
        trainer(tmp_path / "node", 1, plugins=[plugin], callbacks=[callback]).fit(
            model := Model(seed), data(), ckpt_path="last"
        )
        assert_same(dict(torch.load(callback.best_model_path)["state_dict"]), dict(model.state_dict()))
    assert len(connect().checkpoints()) == 1


def test_a_url_gets_real_files_and_its_run_resumes(connect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"memory://{uuid.uuid4().hex}/saved"
    assert launched(connect(), tmp_path, 3, dirpath=url)[0] == 0
    shutil.rmtree(".ckptd-notes")
    began, callback = launched(connect(), tmp_path, 4, dirpath=url)
    assert (began, [c.step for c in connect().checkpoints()]) == (6, [4, 8, 8])
    names = sorted(os.path.basename(path) for path in fsspec.filesystem("memory").ls(url, detail=False))
    assert names == ["epoch=1-step=4.ckpt", "epoch=3-step=8.ckpt", "last.ckpt"]
    assert Model.load_from_checkpoint(callback.best_model_path)


def with_forked_ranks(address, folder):
    for name in ("RANK", "LOCAL_RANK"):
        os.environ.pop(name, None)
    plugin = adapter.CheckpointIO(ckpt := ckptd.Checkpointer("run", address=address))
    options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "devices": 2, "max_epochs": 2}
    job = L.Trainer(default_root_dir=folder, strategy="ddp_fork", plugins=[plugin], **options)
    job.fit(model := Model(), data())
    job.save_checkpoint(f"{folder}/final.ckpt")
    for path in (job.checkpoint_callback.best_model_path, f"{folder}/final.ckpt"):
        assert weights(Model.load_from_checkpoint(path)) == weights(model)
    ckpt.flush()
    return [c.world_size for c in ckpt.checkpoints()]


def test_the_process_that_has_started_the_ranks_goes_on_from_them(serve, launch, tmp_path):
    assert launch(with_forked_ranks, serve().address, tmp_path).results() == [[2, 1]]


def with_fabric(address, folder):
    def start(seed):
        ckpt = ckptd.Checkpointer("run", address=address)
        # It is in use before the plug-in makes it rank 0's alone.
        ckpt.checkpoints()
        fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[adapter.CheckpointIO(ckpt)])
        fabric.launch()
        torch.manual_seed(seed)
        model, optimizer = fabric.setup(net := nn.Linear(4, 4), torch.optim.Adam(net.parameters()))
        return ckpt, fabric, {"model": model, "optimizer": optimizer, "step": 0}

    (ckpt, fabric, state), expected = start(0), {}
    for state["step"] in (1, 2, 3):
        fabric.backward(state["model"](torch.randn(2, 4)).sum())
        state["optimizer"].step()
        expected[state["step"]] = state["model"].weight.detach().clone()
        fabric.save(f"{folder}/step-{state['step']}/model.ckpt", state)
    if fabric.is_global_zero:
        fabric.strategy.checkpoint_io.remove_checkpoint(f"{folder}/step-1/model.ckpt")
    ckpt.close()
    fabric.barrier()

    ckpt, fabric, state = start(1)
    fabric.load(f"{folder}/step-2/model.ckpt", state)
    assert_same(state["model"].weight.detach(), expected[2])
    with pytest.raises(FileNotFoundError):
        fabric.load(f"{folder}/step-1/model.ckpt", state)
    fabric.save(f"{folder}/final.ckpt", state)
    ckpt.flush()
    fabric.load(f"{folder}/step-3/model.ckpt", state)
    return state["step"], [c.step for c in ckpt.checkpoints()]


def test_fabric(serve, launch, tmp_path):
    assert launch(with_fabric, serve().address, tmp_path, ranks=2).results() == [[3, [2, 3, 3]]] * 2


def everything(model, optimizer):
    moments = {f"{n}/{k}": whole(v) for n, p in model.named_parameters() for k, v in optimizer.state[p].items()}
    return weights(model) | moments


def on_meshes(address, folder, single_file):
    class Look(L.Callback):
        def on_train_start(self, trainer, model):
            self.first = everything(model, trainer.optimizers[0])

        def on_train_end(self, trainer, model):
            self.last = everything(model, trainer.optimizers[0])

    def fit(run, mesh, epochs, path):
        with ckptd.Checkpointer(run, address=address, overlap=True) as ckpt:
            strategy = adapter.ModelParallelStrategy(ckpt, data_parallel_size=mesh[0], tensor_parallel_size=mesh[1])
            some = [look := Look(), adapter.ModelCheckpoint(save_last=True)]
            trainer(folder, epochs, strategy=strategy, callbacks=some).fit(Model(epochs), data(), ckpt_path=path)
        return look

    first, second = fit("2d", (2, 2), 2, "last"), fit("2d", (4, 1), 3, "last")
    assert second.first == first.last
    return fit("file", (2, 2), 3, single_file).first, fit("run", (2, 2), 3, "last").first, second.last


def test_2d_parallelism_under_other_meshes_and_from_single_files(serve, launch, tmp_path):
    sidecar = serve()
    job = through(sidecar.client(), tmp_path, 2)
    job.fit(model := Model(), data())
    expected = everything(model, job.optimizers[0])
    torch.save(sidecar.client().load(), tmp_path / "single.ckpt")
    from_file, from_run, final = launch(
        on_meshes, sidecar.address, tmp_path, tmp_path / "single.ckpt", ranks=4
    ).results()[0]
    assert from_file == from_run == expected
    assert len(sidecar.client("2d").checkpoints()) == 1

    job = trainer(tmp_path, 3, plugins=[adapter.CheckpointIO(sidecar.client("2d"))], enable_checkpointing=False)
    job.fit(model := Model(seed=1), data(), ckpt_path="last")
    assert everything(model, job.optimizers[0]) == final
