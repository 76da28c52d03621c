"""Runs that the last release's Lightning adapter stored go on today."""

import os
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn

import ckptd
import ckptd.lightning as adapter
from system.test_releases import released, serve_released  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SCORES = [5.0, 1.0, 3.0, 2.0, 4.0]
TOP = {"monitor": "score", "save_top_k": 2}
# For each, its callbacks in a folder, and the steps that the run has at the end.
CASES = {
    "the docs' example": (lambda _: [adapter.ModelCheckpoint(**TOP, save_last=True)], [4, 8, 10]),
    "one name": (lambda at: [adapter.ModelCheckpoint(at / "saved", "model", **TOP)], [4, 8]),
    "two folders": (
        lambda at: [adapter.ModelCheckpoint(at / "a", **TOP), adapter.ModelCheckpoint(at / "b")],
        [4, 8, 10],
    ),
    "Lightning's own": (
        lambda at: [callbacks.ModelCheckpoint(at, save_last=True), callbacks.OnExceptionCheckpoint(at)],
        [10, 10],
    ),
}


class Model(L.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Linear(2, 2)

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch])
        return self.net(batch).square().mean()

    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def data():
    return torch.utils.data.DataLoader(torch.arange(4.0).view(2, 2))


def trainer(folder, epochs, **options):
    return L.Trainer(
        default_root_dir=folder, max_epochs=epochs, accelerator="cpu", enable_progress_bar=False, **options
    )


def fit(name, ckpt, folder, epochs, seed):
    job = trainer(folder / name, epochs, plugins=[adapter.CheckpointIO(ckpt)], callbacks=CASES[name][0](folder / name))
    job.fit(model := Model(seed), data(), ckpt_path="last")
    return job, model


def with_the_release(address, folder):
    assert not hasattr(ckptd.adapter, "Places")
    os.chdir(folder)
    for name in CASES:
        with ckptd.Checkpointer(name, address=address) as ckpt:
            fit(name, ckpt, Path(folder, "node"), 3, 0)[0].save_checkpoint("by hand.ckpt")


def test_what_the_released_adapter_stored_goes_on(released, serve_released, serve, launch, tmp_path, monkeypatch):  # noqa: F811
    old = serve_released((today := serve()).store, {})
    launch(with_the_release, old.address, tmp_path, env=released, fresh=True).results()
    monkeypatch.chdir(tmp_path)
    expected = {}
    for epochs in (2, 3, 5):
        trainer(tmp_path, epochs, enable_checkpointing=False).fit(model := Model(), data())
        expected[epochs] = model.net.weight
    for name, (_, steps) in CASES.items():
        # Twice, as the second launch still has the release's checkpoints among its top k.
        for epochs in (4, 5):
            shutil.rmtree(tmp_path / "node", ignore_errors=True)
            with today.client(name) as ckpt:
                job, model = fit(name, ckpt, tmp_path / "node", epochs, seed=1)
        assert torch.equal(model.net.weight, expected[5]), name
        left = [found.step for found in today.client(name).checkpoints() if "by hand" not in str(found.aliases)]
        assert left == steps, name
        if name != "Lightning's own":
            assert torch.equal(
                Model.load_from_checkpoint(job.checkpoint_callback.best_model_path).net.weight, expected[2]
            )
        with today.client(name) as ckpt:
            job = trainer(tmp_path, 1, plugins=[adapter.CheckpointIO(ckpt)])
            job.test(model, data(), ckpt_path="by hand.ckpt", verbose=False)
        assert torch.equal(model.net.weight, expected[3]), name
