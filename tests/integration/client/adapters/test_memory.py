"""The adapters take the first save's slot ahead of it, and a resume puts no second copy where there is no room."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptd
from support.device import pretend_gpu
from support.processes import FRAMEWORKS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
WIDTH = 512


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return {"loss": self.net(x).square().mean()}


def hugging_face(ckpt, folder):
    import transformers

    options = {"max_steps": 2, "save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    options |= {"ddp_backend": "gloo"} if dist.is_initialized() else {}
    args, data = transformers.TrainingArguments(folder, **options), [{"x": torch.rand(WIDTH)}] * 32
    ckptd.huggingface.Trainer(Model(), args, train_dataset=data, checkpointer=ckpt).train(True)


def lightning(ckpt, folder):
    import lightning as L

    class Module(L.LightningModule, Model):
        def training_step(self, batch):
            return Model.forward(self, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "max_epochs": 1}
    own = {"plugins": [ckptd.lightning.CheckpointIO(ckpt)], "callbacks": [ckptd.lightning.ModelCheckpoint(folder)]}
    L.Trainer(**options, **own).fit(Module(), torch.utils.data.DataLoader(torch.rand(2, WIDTH)))


def deepspeed(ckpt, folder, stage):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    engine = deepspeed.initialize(model=(model := Model()), model_parameters=model.parameters(), config=config)[0]
    ckptd.deepspeed.attach(engine, ckpt)
    engine.load_checkpoint(folder)
    for _ in range(2):
        engine.backward(engine(torch.rand(1, WIDTH))["loss"])
        engine.step()
    engine.save_checkpoint(folder)


TRAINERS = {"hugging_face": hugging_face, "lightning": lightning, "deepspeed": deepspeed}


def slots_around_the_first_save(address, buffer, train, *args):
    ckpt, seen = ckptd.Checkpointer("run", address=address), []

    def look():
        if dist.is_initialized():
            dist.barrier()
        seen.append(sorted(path.name for path in Path(buffer).glob("*.slot")))

    def save(*args, real=ckpt.save, **options):
        look()
        (made := real(*args, **options)).wait()
        look()
        return made

    ckpt.save = save
    TRAINERS[train](ckpt, *args)
    return seen


@pytest.mark.parametrize(
    ("train", "ranks", "more"),
    [("hugging_face", 1, []), ("lightning", 1, []), *(("deepspeed", 2, [stage]) for stage in (0, 3))],
)
def test_the_first_save_finds_its_slot_ready(serve, launch, tmp_path, train, ranks, more):
    sidecar, several = serve(), {"ranks": ranks} if ranks > 1 else {}
    arguments = sidecar.address, sidecar.buffer, train, str(tmp_path), *more
    before, after = launch(slots_around_the_first_save, *arguments, **several).results()[0]
    assert len(before) == 2 * ranks
    assert after == before


def devices_asked_for(address, train, *args):
    with pytest.MonkeyPatch.context() as patch:
        asked = pretend_gpu(patch)
        for _ in range(2):
            with ckptd.Checkpointer("run", address=address) as ckpt:
                TRAINERS[train](ckpt, *args)
    return sorted({where for where, size in asked if size > WIDTH * WIDTH})


@pytest.mark.parametrize(("ranks", "expected"), [(None, [["cpu"]]), (2, [["cuda"]] * 2)])
def test_the_trainers_optimizer_is_read_where_the_stock_one_reads_it(serve, launch, tmp_path, ranks, expected):
    """With device_map="auto" a lone process spans several GPUs, and none has room for the whole optimizer."""
    assert launch(devices_asked_for, serve().address, "hugging_face", str(tmp_path), ranks=ranks).results() == expected


def test_deepspeed_gets_its_files_on_the_cpu(serve, launch, tmp_path):
    assert launch(devices_asked_for, serve().address, "deepspeed", str(tmp_path), 2, ranks=2).results() == [["cpu"]] * 2
