"""Under the adapters, a resume on another number of ranks neither skips nor repeats samples unless it is told to."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from support.processes import FRAMEWORKS, error_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
SAMPLES, CUT, BATCH = 40, 16, 4


class Noting(nn.Linear):
    """It notes the samples that it is trained on."""

    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, labels):
        self.seen += labels.tolist()
        return {"loss": super().forward(labels[:, None].float()).mean()}


def everyones(seen):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), seen)
    return sorted(sample for part in parts for sample in part)


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    return StatefulDataLoader(range(SAMPLES), BATCH, sampler=sampler.StatefulDistributedSampler(range(SAMPLES)))


def trainer(address, run, folder, saves):
    import transformers

    import ckptd.huggingface

    class Cut(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = saves and state.global_step == CUT // BATCH

    def train(batch, **options):
        options |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ddp_backend": "gloo"}
        args = transformers.TrainingArguments(folder, num_train_epochs=1, per_device_train_batch_size=batch, **options)
        rows, model = [{"labels": number} for number in range(SAMPLES)], Noting()
        with ckptd.Checkpointer(run, address=address) as ckpt:
            job = ckptd.huggingface.Trainer(model, args, train_dataset=rows, callbacks=[Cut()], checkpointer=ckpt)
            job.train(resume_from_checkpoint=True)
        return everyones(model.seen)

    ranks = dist.get_world_size()
    if saves:
        return train(BATCH // ranks, save_strategy="no")
    # As much on each rank as before.
    same = BATCH // (3 - ranks)
    refusal = error_of(lambda: train(same, save_strategy="no"))
    assert train(same, save_strategy="no", ignore_data_skip=True)
    return refusal, train(1, gradient_accumulation_steps=BATCH // ranks, save_strategy="no")


def test_the_trainer_goes_on_with_as_many_samples_in_a_step(shared_sidecar, launch, run, tmp_path):
    (first,) = launch(trainer, shared_sidecar.address, run, tmp_path, True, ranks=1).results()
    for refusal, rest in launch(trainer, shared_sidecar.address, run, tmp_path, False, ranks=2).results():
        assert "4 samples in each step" in refusal and "ignore_data_skip=True" in refusal
        assert (len(first), sorted(first + rest)) == (CUT, list(range(SAMPLES)))


def accelerated(address, run, folder, saves):
    import accelerate

    import ckptd.accelerate

    def start(name):
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        _, loader = accelerator.prepare(Noting(), torch.utils.data.DataLoader(range(SAMPLES), BATCH))
        if name == "registered":
            accelerator._dataloaders.clear()
            accelerator.register_for_checkpointing(loader := stateful_loader())
        ckptd.accelerate.attach(accelerator, ckpt := ckptd.Checkpointer(f"{run} {name}", address=address))
        return accelerator, loader, ckpt

    said = {}
    for name in ("prepared", "registered"):
        accelerator, loader, ckpt = start(name)
        if saves:
            list(itertools.islice(loader, 2))
            accelerator.save_state(f"{folder}/{name}")
        else:
            refusal = error_of(accelerator.load_state)
            accelerator.load_state(restart_loaders=True)
            said[name] = refusal, everyones(torch.cat(list(loader)).tolist())
        ckpt.close()
    return said


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_accelerate_refuses_a_place_in_the_data(shared_sidecar, launch, run, tmp_path, before, after):
    launch(accelerated, shared_sidecar.address, run, tmp_path, True, ranks=before).results()
    for said in launch(accelerated, shared_sidecar.address, run, tmp_path, False, ranks=after).results():
        assert [seen for _, seen in said.values()] == [list(range(SAMPLES))] * 2
        assert all("restart_loaders=True" in said[name][0] for name in ("prepared", "registered"))


def lightning(address, run, folder, saves):
    import lightning as L

    import ckptd.lightning

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Noting()

        def training_step(self, batch):
            return self.net(batch)

        test_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    def start(steps, **options):
        ranks, ckpt = dist.get_world_size(), ckptd.Checkpointer(run, address=address)
        return L.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            max_steps=steps,
            logger=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
            plugins=[ckptd.lightning.CheckpointIO(ckpt, **options)],
            callbacks=[
                ckptd.lightning.ModelCheckpoint(folder, every_n_train_steps=2 if saves else 99, save_last=saves)
            ],
        )

    if saves:
        start(2).fit(Module(), stateful_loader())
        return None
    start(4).test(Module(), stateful_loader(), ckpt_path="ckptd:latest", verbose=False)
    refusal = error_of(lambda: start(4).fit(Module(), stateful_loader(), ckpt_path="last"))
    (job := start(4, restart_loaders=True)).fit(module := Module(), stateful_loader(), ckpt_path="last")
    assert module.net.seen == torch.cat(list(stateful_loader())[:2]).tolist()
    return refusal, job.global_step


def test_lightning_refuses_a_place_in_the_data(shared_sidecar, launch, run, tmp_path):
    launch(lightning, shared_sidecar.address, run, tmp_path, True, ranks=2).results()
    for refusal, step in launch(lightning, shared_sidecar.address, run, tmp_path, False, ranks=1).results():
        assert ("restart_loaders=True" in refusal, step) == (True, 4)


def through_dcp(address, run, saves):
    import ckptd.dcp

    next(iter(loader := stateful_loader()))
    with ckptd.Checkpointer(run, address=address) as ckpt:
        if saves:
            return bool(
                dcp.save({"loader": loader, "w": torch.ones(2)}, storage_writer=ckptd.dcp.StorageWriter(ckpt, 1))
            )
        dcp.load({"w": torch.zeros(2)}, storage_reader=ckptd.dcp.StorageReader(ckpt))
        with pytest.raises(dcp.CheckpointException) as caught:
            dcp.load({"loader": loader}, storage_reader=ckptd.dcp.StorageReader(ckpt))
        return str(caught.value)


def test_dcp_refuses_a_place_in_the_data(shared_sidecar, launch, run):
    launch(through_dcp, shared_sidecar.address, run, True, ranks=2).results()
    (refusal,) = launch(through_dcp, shared_sidecar.address, run, False, ranks=1).results()
    assert "skip or repeat samples. Leave it out of the state dict" in refusal
