"""Each of Lightning's callbacks and loggers ends as it does with files, after a kill and a resume on a wiped node."""

import csv
import importlib
import inspect
import os
import pkgutil
import shutil
import sys
import traceback
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks, loggers
from torch import nn

import ckptd
import ckptd.lightning as adapter
from ckptd._adapting.files import load_noted
from support.processes import FRAMEWORKS, die
from support.states import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
# By epoch, of two steps each. The best comes before the kill.
SCORES, KILLED_AT = [5.0, 1.0, 3.0, 2.0, 4.0], 7
NOT_RUN = {
    **dict.fromkeys(["Callback", "Checkpoint", "BaseFinetuning", "ProgressBar", "Logger"], "a base of those that run"),
    **dict.fromkeys(["CometLogger", "LitLogger", "WandbLogger"], "needs a service's own package"),
    "SpikeDetection": "it can't load its own state, from files either",
}
ONE_RANK_ONLY = {
    "batch size": "Lightning refuses BatchSizeFinder on several ranks",
    "learning rate": "the tuner's hidden files are Lightning's own on any number of ranks",
    "stochastic averaging": "the other case of averaging swaps the weights in the same way",
    "MLflow at each save": "the other case has that logger",
}


class Model(L.LightningModule):
    def __init__(self, seed, batch_size=4):
        super().__init__()
        self.save_hyperparameters(ignore=["seed"])
        torch.manual_seed(seed)
        self.backbone, self.head = nn.Linear(8, 8), nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8))
        self.lr, self.flops_per_batch = 0.01, 1

    def train_dataloader(self):
        rows = torch.randn(8, 8, generator=torch.Generator().manual_seed(self.global_rank))
        return torch.utils.data.DataLoader(rows, batch_size=self.hparams.batch_size)

    predict_dataloader = train_dataloader

    def forward(self, batch):
        return self.head(self.backbone(batch))

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch % len(SCORES)])
        self.log("loss", loss := (self(batch) - batch).square().mean())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, model, prediction, indices, batch, number, _):
        Path(trainer.default_root_dir, f"{trainer.global_rank}-{number}.txt").write_text(str(prediction.tolist()))


def mlflow(folder, **options):
    """Its store is no part of the node."""
    # Each rank makes the store if it is not there, so they must not share one.
    return loggers.MLFlowLogger(save_dir=f"{folder}-mlruns-{os.environ.get('RANK', '0')}", **options)


# For each, the Trainer's other callbacks and its loggers. Those that can share a Trainer do, to save time.
CASES = {
    "watchers": lambda folder: (
        [
            callbacks.DeviceStatsMonitor(),
            callbacks.EarlyStopping("score", patience=2),
            callbacks.LambdaCallback(
                on_save_checkpoint=lambda trainer, _, saved: saved.update(own=trainer.global_step)
            ),
            callbacks.LearningRateMonitor(),
            callbacks.ModelSummary(),
            callbacks.ThroughputMonitor(len),
            callbacks.Timer("01:00:00:00"),
            callbacks.TQDMProgressBar(),
            Writer(),
        ],
        [loggers.CSVLogger(folder, "csv"), loggers.TensorBoardLogger(folder, "board")],
    ),
    "Lightning's own": lambda folder: (
        [
            callbacks.ModelCheckpoint(folder / "own", every_n_train_steps=3, save_last="link"),
            callbacks.OnExceptionCheckpoint(folder),
            callbacks.BackboneFinetuning(2),
            callbacks.RichModelSummary(),
            callbacks.RichProgressBar(),
        ],
        [loggers.logger.DummyLogger()],
    ),
    "stochastic averaging": lambda _: ([callbacks.StochasticWeightAveraging(0.01, 2, 2, device=None)], []),
    "averaging": lambda _: (
        [callbacks.WeightAveraging(), callbacks.EMAWeightAveraging(), callbacks.GradientAccumulationScheduler({4: 2})],
        [],
    ),
    "pruning": lambda _: ([callbacks.ModelPruning("l1_unstructured", amount=0.1)], []),
    "learning rate": lambda _: ([callbacks.LearningRateFinder(num_training_steps=2, update_attr=False)], []),
    "batch size": lambda _: ([callbacks.BatchSizeFinder(steps_per_trial=1, max_trials=1)], []),
    "MLflow": lambda folder: ([], [mlflow(folder, log_model=True)]),
    "MLflow at each save": lambda folder: ([], [mlflow(folder, log_model="all")]),
}


def test_every_callback_and_logger_is_run_or_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    found = {
        cls.__name__
        for package in (callbacks, loggers)
        for module in pkgutil.walk_packages(package.__path__, package.__name__ + ".")
        for _, cls in inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
        if issubclass(cls, L.Callback | L.fabric.loggers.Logger) and not cls.__name__.startswith("_")
    }
    made = [one for make in CASES.values() for some in make(tmp_path / "node") for one in some]
    run = {next(cls for cls in type(one).__mro__ if cls.__module__ != __name__).__name__ for one in made}
    assert found - run == set(NOT_RUN)


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def start(name, folder, ckpt, *more):
    others, some_loggers = CASES[name](folder)
    if not any(isinstance(one, callbacks.ModelCheckpoint) for one in others):
        kind = adapter.ModelCheckpoint if ckpt else callbacks.ModelCheckpoint
        others += [kind(folder / "best", monitor="score", save_top_k=2), kind(folder / "recent", save_last=True)]
    return L.Trainer(
        default_root_dir=folder,
        max_epochs=len(SCORES),
        accelerator="cpu",
        devices=ranks(),
        plugins=[adapter.CheckpointIO(ckpt)] if ckpt else [],
        callbacks=[*more, *others],
        logger=some_loggers or False,
        log_every_n_steps=1,
        use_distributed_sampler=False,
        enable_progress_bar=any(isinstance(one, callbacks.ProgressBar) for one in others),
        enable_model_summary=False,
    )


def launches(address, folder):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    for name in (name for name in CASES if ranks() == 1 or name not in ONE_RANK_ONLY):
        yield name, Path(folder, "files", name), None
        yield name, Path(folder, "run", name), ckptd.Checkpointer(name, address=address)


def until_killed(address, folder):
    """Each Trainer starts the next in the middle of an epoch, so that one kill ends them all there."""
    left = launches(address, folder)
    sys.setrecursionlimit(10_000)

    def begin_next():
        if (found := next(left, None)) is None:
            Path(folder, "all have begun").touch()
            if dist.is_initialized():
                dist.barrier()
            die()

        def halt(trainer, *_):
            if trainer.global_step == KILLED_AT:
                if ckpt := found[2]:
                    ckpt.flush()
                begin_next()

        try:
            start(*found, callbacks.LambdaCallback(on_train_batch_start=halt)).fit(Model(0), ckpt_path="last")
        finally:
            # On its way up through the other Trainers, an error would have one wait for all ranks.
            print(found[0], "ended before the kill", traceback.format_exc(), flush=True)
            os._exit(1)

    begin_next()


def comparable(value, folder):
    """Without the folder's own name, and without what the clock decides."""
    if isinstance(value, dict):
        return {comparable(key, folder): comparable(one, folder) for key, one in value.items() if key != "time_elapsed"}
    return value.replace(str(folder), "") if isinstance(value, str) else value


def contents(file, folder, is_real):
    if file.suffix == ".ckpt":
        assert (load_noted(file) is None) == is_real, file
        saved = comparable(torch.load(file) if is_real else load_noted(file), folder)
        if file.name != "last.ckpt":
            for state in saved["callbacks"].values():
                state.pop("last_model_path", None)
        return dict(sorted(saved.items())), file.is_symlink()
    if file.suffix == ".csv":
        return [(row["step"], row["loss"], row["lr-AdamW"]) for row in csv.DictReader(file.read_text().splitlines())]
    return file.read_bytes()


def resumed(address, folder):
    """Returns the step at which each case went on."""
    began, ends = {}, {}
    for name, place, ckpt in launches(address, folder):
        note = callbacks.LambdaCallback(on_train_start=lambda job, _, name=name: began.update({name: job.global_step}))
        (trainer := start(name, place, ckpt, note)).fit(model := Model(1), ckpt_path="last")
        end = {"weights": dict(model.state_dict()), "optimizer": trainer.optimizers[0].state_dict()}
        end["trainer"] = trainer.global_step, trainer.current_epoch, began[name], trainer.fit_loop.state_dict()
        end["callbacks"] = comparable({one.state_key: one.state_dict() for one in trainer.callbacks}, place)
        if name == "watchers":
            trainer.predict(model, ckpt_path="best")
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            # TensorBoard names its files by the time.
            files = [one for one in place.rglob("*") if one.is_file() and not one.name.startswith("events.")]
            is_real = ckpt is None or "MLflow" in name
            end["files"] = {str(one.relative_to(place)): contents(one, place, is_real) for one in sorted(files)}
            if "MLflow" in name:
                uploaded = sorted(Path(f"{place}-mlruns-0").glob(f"*/{trainer.logger.run_id}/artifacts/*/*.ckpt"))
                end["uploaded"] = {one.name: dict(torch.load(one)["state_dict"]) for one in uploaded}
                assert "last.ckpt" in end["uploaded"]
        if ckpt:
            assert_same(end, ends[name], name)
            ckpt.close()
        ends[name] = end
    return began


@pytest.mark.parametrize("size", [None, 2])
def test_a_kill_and_a_wiped_node_change_nothing(serve, launch, tmp_path, size):
    sidecar = serve()
    first = launch(until_killed, sidecar.address, tmp_path, ranks=size)
    assert first.wait() != 0
    assert (tmp_path / "all have begun").exists(), first.output[-6000:]
    assert first.output.count("real files are written too") == (1 if size else 2)
    sidecar.restart(wipe=True)
    for name in CASES:
        shutil.rmtree(tmp_path / "run" / name, ignore_errors=True)
        # Lightning's own checkpoints would be on a shared disk.
        for path in (tmp_path / "files" / name).glob("*"):
            if path.name in ("csv", "board"):
                shutil.rmtree(path)
    for began in launch(resumed, sidecar.address, tmp_path, ranks=size).results():
        # With files too, the tuner's callbacks have Lightning forget how far it had come.
        assert began == {
            name: 0 if name in ("batch size", "learning rate") else 6
            for name in CASES
            if not size or name not in ONE_RANK_ONLY
        }
