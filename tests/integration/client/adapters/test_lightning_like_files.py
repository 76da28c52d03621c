"""Each story is told twice, with Lightning's own files and with ckptd, and must end the same."""

import functools
import re
import shutil
import signal
import sys

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn

import ckptd
import ckptd.lightning as adapter
from ckptd._adapting.files import load_noted
from support.processes import output_of
from support.states import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SCORES = [5.0, 1.0, 3.0, 2.0, 4.0, 6.0, 7.0]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Crash(Exception):
    pass


class Model(L.LightningModule):
    """Two steps an epoch. `trouble` is called before each."""

    def __init__(self, seed=0, trouble=lambda step: None):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        self.mean = torchmetrics.MeanMetric()
        self.mean.persistent(True)
        self.trouble, self.began_at = trouble, None

    def on_train_start(self):
        self.began_at = self.global_step

    def on_train_batch_start(self, *_):
        self.trouble(self.global_step)

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch] + self.global_step / 100)
        loss = (self.net(batch) - batch).square().mean()
        self.mean.update(loss.detach())
        return loss

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


def crash_at(when):
    def trouble(step):
        if step == when:
            raise Crash

    return trouble


def data():
    return torch.utils.data.DataLoader(torch.randn(8, 8, generator=torch.Generator().manual_seed(0)), batch_size=4)


class Files:
    ModelCheckpoint = callbacks.ModelCheckpoint

    def __init__(self, folder):
        self.folder = folder

    def plugins(self):
        return []

    def trainer(self, *some, epochs=6, **options):
        return L.Trainer(
            default_root_dir=self.folder,
            max_epochs=epochs,
            plugins=self.plugins(),
            callbacks=list(some),
            **QUIET | options,
        )

    def fit(self, *some, path=None, seed=0, trouble=lambda step: None, **options):
        """Returns the step that it began at, and where it ended."""
        trainer, model = self.trainer(*some, **options), Model(seed, trouble)
        try:
            trainer.fit(model, data(), ckpt_path=path)
        except Crash:
            pass
        finally:
            self.end()
        return model.began_at, trainer.global_step, dict(model.state_dict()), trainer.optimizers[0].state_dict()

    def end(self):
        pass

    def lose_node(self):
        """Files would be on a shared disk."""

    def kept(self):
        """Each file, and the weights that it stands for."""
        files = sorted(self.folder.rglob("*.ckpt"))
        return {str(path.relative_to(self.folder)): dict(self.open(path)["state_dict"]) for path in files}

    def open(self, path):
        return torch.load(path)


class Run(Files):
    ModelCheckpoint = adapter.ModelCheckpoint

    def __init__(self, folder, connect):
        self.folder, self.connect = folder, connect

    def plugins(self):
        self.ckpt = self.connect()
        return [adapter.CheckpointIO(self.ckpt)]

    def end(self):
        self.ckpt.close()

    def lose_node(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    def open(self, path):
        return load_noted(path)


@pytest.fixture
def both(connect, tmp_path):
    """Tells a story both ways. Each of Lightning's files must have its note, and the run little else."""

    def tell(story):
        files, run = Files(tmp_path / "files"), Run(tmp_path / "run", connect)
        assert_same(ours := story(run), story(files))
        kept = files.kept()
        assert_same(run.kept(), kept)
        assert len([found for found in connect().checkpoints() if not found.abandoned]) <= len(kept) + 1
        return ours

    return tell


OPTIONS = [
    {},
    {"monitor": "score", "save_top_k": 2},
    {"monitor": "score", "mode": "max", "save_top_k": 1, "filename": "{epoch}-{score:.1f}"},
    {"every_n_train_steps": 3, "save_top_k": -1},
    {"every_n_epochs": 2, "save_top_k": -1, "filename": "model"},
    {"every_n_epochs": 2, "save_top_k": -1, "filename": "model", "enable_version_counter": False},
    {"save_top_k": 0, "every_n_train_steps": 1},
    {"save_last": "link"},
    {"save_on_exception": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_callbacks_options(both, options):
    def story(way):
        def fit(**more):
            way.lose_node()
            callback = way.ModelCheckpoint(way.folder / "saved", **{"save_last": True} | options)
            return way.fit(callback, path="last", **more)

        return fit(trouble=crash_at(7)), fit(seed=1)

    assert both(story)[1][0] > 0


@pytest.mark.parametrize(
    ("kind", "is_one_process"),
    [(None, False), (None, True), (callbacks.ModelCheckpoint, False)],
    ids=["two", "one", "own"],
)
def test_folds_each_train_and_resume_their_own(connect, tmp_path, kind, is_one_process):
    def story(way):
        def fit(fold, **more):
            callback = (kind or way.ModelCheckpoint)(way.folder / f"fold{fold}", monitor="score", save_last=True)
            return way.fit(callback, path="last", **more)

        first = [fit(fold, seed=fold, epochs=3 - fold) for fold in (0, 1)]
        way.lose_node()
        return first, [fit(fold, seed=9, epochs=4) for fold in (0, 1)], way.kept()

    run = Run(tmp_path / "run", functools.cache(connect) if is_one_process else connect)
    if is_one_process:
        run.end = lambda: None
    assert_same(ours := story(run), story(Files(tmp_path / "files")))
    assert [began_at for fits in ours[:2] for began_at, *_ in fits] == [0, 0, 4, 4]
    assert not any(found.abandoned for found in connect().checkpoints())
    # The tag is the second fold's by now.
    best = run.ModelCheckpoint(run.folder / "fold0", monitor="score")
    run.trainer(best).test(model := Model(9), data(), ckpt_path="best", verbose=False)
    assert_same(dict(model.state_dict()), ours[2]["fold0/epoch=1-step=4.ckpt"])


def test_half_precision(both):
    def story(way):
        def fit(**more):
            return way.fit(way.ModelCheckpoint(save_last=True), path="last", precision="bf16-true", **more)

        return fit(trouble=crash_at(7)), fit(seed=1)

    assert both(story)[1][0] == 6


@pytest.mark.parametrize("path", ["last", None])
@pytest.mark.parametrize("callback", ["ours", "Lightning's"])
def test_a_save_on_an_exception_is_resumed(both, path, callback):
    def story(way):
        def fit(**more):
            cls = way.ModelCheckpoint if callback == "ours" else callbacks.ModelCheckpoint
            regular = cls(way.folder, every_n_train_steps=4, save_last=True, enable_version_counter=False)
            return way.fit(regular, callbacks.OnExceptionCheckpoint(way.folder), path=path, **more)

        return fit(trouble=crash_at(7)), fit(seed=1, epochs=5), fit(seed=2)

    assert [began_at for began_at, *_ in both(story)] == [0, 7, 8]


@pytest.mark.parametrize("path", ["hpc", None])
def test_slurms_requeue(both, connect, tmp_path, monkeypatch, path):
    slurm = {"JOB_ID": "7", "NTASKS": "1", "JOB_NAME": "train", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    statuses = []

    def scontrol(command):
        statuses.append([found.status for found in connect().checkpoints() if found.step == 7])
        raise Crash

    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", scontrol)

    def story(way):
        first = way.fit(way.ModelCheckpoint(), trouble=lambda step: step == 7 and signal.raise_signal(signal.SIGUSR1))
        way.lose_node()
        return first, way.fit(way.ModelCheckpoint(), seed=1, path=path)

    with pytest.raises(ValueError, match="hpc"):
        (run := Run(tmp_path / "run", connect)).fit(run.ModelCheckpoint(), path="hpc")
    assert both(story)[1][0] == 7
    assert statuses[0] == ["durable"]


def test_the_checkpoint_that_was_resumed_from_stays(both):
    def story(way):
        first = way.fit(way.ModelCheckpoint(way.folder), epochs=2)
        return first, way.fit(way.ModelCheckpoint(way.folder), path=way.folder / "epoch=1-step=4.ckpt")

    both(story)


def test_a_callback_can_copy_the_best_file_when_training_ends(connect, tmp_path):
    class CopiesBest(L.Callback):
        def on_train_end(self, trainer, _):
            shutil.copy(trainer.checkpoint_callback.best_model_path, f"{trainer.default_root_dir}/final")

    def story(way):
        way.fit(way.ModelCheckpoint(monitor="score"), CopiesBest())
        return dict(torch.load(way.folder / "final")["state_dict"])

    assert_same(story(Run(tmp_path / "run", connect)), story(Files(tmp_path / "files")))


def test_best_is_the_first_callbacks_own(both):
    def story(way):
        some = [
            way.ModelCheckpoint(way.folder / mode, mode + "-{epoch}", "score", mode=mode) for mode in ("min", "max")
        ]
        (trainer := way.trainer(*some)).fit(model := Model(), data())
        trainer.test(model, data(), ckpt_path="best", verbose=False)
        way.end()
        return dict(model.state_dict())

    both(story)


def test_no_checkpoint_stands_in_for_another_experiments(connect, tmp_path):
    run = Run(tmp_path / "ours", connect)
    run.fit(run.ModelCheckpoint(save_last=True), epochs=2)
    with pytest.raises(FileNotFoundError, match="theirs"):
        run.fit(run.ModelCheckpoint(save_last=True), path=tmp_path / "theirs" / "checkpoints" / "last.ckpt")
    # A file from before the run is not what the path has meant since.
    (stale := tmp_path / "ours" / "checkpoints" / "last.ckpt").parent.mkdir(parents=True, exist_ok=True)
    stale.write_text("stale")
    assert run.fit(run.ModelCheckpoint(save_last=True), path=stale)[0] == 4


class Remembering(L.Callback):
    def __init__(self):
        self.teacher = nn.Linear(1, 1)

    def state_dict(self):
        return {"teacher": self.teacher}

    def load_state_dict(self, saved):
        self.teacher = saved["teacher"]


def test_an_object_in_a_callbacks_state_comes_back_or_is_refused(connect, tmp_path):
    with pytest.raises(ckptd.UnsupportedValue, match="Remembering/teacher"):
        Run(tmp_path, connect).fit(adapter.ModelCheckpoint(), Remembering())
    run = Run(tmp_path, lambda: connect(allow_pickle=True))
    run.fit(adapter.ModelCheckpoint(), first := Remembering(), epochs=1)
    run.fit(adapter.ModelCheckpoint(), second := Remembering(), path="last")
    assert_same(second.teacher.weight, first.teacher.weight)


SCRIPT = """
import pickle, sys
{imports}
import torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(2, 2)
    def configure_model(self):
        pass
    def on_train_start(self):
        print("began at", self.global_step)
    def training_step(self, batch):
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

for run in ("plugin", "strategy"):
    for epochs in (1, 2):
        ckpt = ckptd.Checkpointer(run, address=sys.argv[1])
        if run == "plugin":
            way = dict(plugins=[ckptd.lightning.CheckpointIO(ckpt)])
        else:
            sizes = dict(data_parallel_size=1, tensor_parallel_size=1)
            way = dict(strategy=ckptd.lightning.ModelParallelStrategy(ckpt, **sizes))
        way, callback = pickle.loads(pickle.dumps((way, ckptd.lightning.ModelCheckpoint(save_last=True))))
        trainer = pl.Trainer(max_epochs=epochs, callbacks=[callback], devices=1, **way, **{quiet})
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(3, 2)), ckpt_path="last")
    Model.load_from_checkpoint(callback.best_model_path)
"""


@pytest.mark.parametrize(
    "imports",
    ["import pytorch_lightning as pl, ckptd.lightning", "import ckptd.lightning, pytorch_lightning as pl"],
    ids=["Lightning first", "ckptd first"],
)
def test_the_older_import_name(serve, tmp_path, imports):
    (tmp_path / "train.py").write_text(SCRIPT.format(imports=imports, quiet=QUIET))
    output = output_of(sys.executable, "train.py", serve().address, cwd=tmp_path)
    assert re.findall(r"began at (\d+)", output) == ["0", "3"] * 2
    assert {path.read_text()[:9] for path in tmp_path.rglob("*.ckpt")} == {"ckptd has"}
