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
        self.seen, self.drawn = [], []

    def forward(self, labels):
        self.seen += labels.tolist()
        self.drawn.append(torch.rand(1).item())
        return {"loss": super().forward(labels[:, None].float()).mean()}


def everyones(seen):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), seen)
    return sorted(sample for part in parts for sample in part)


def stateful_loader(workers=0):
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    order = sampler.StatefulDistributedSampler(range(SAMPLES))
    return StatefulDataLoader(range(SAMPLES), BATCH, sampler=order, num_workers=workers)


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
        return everyones(model.seen), model.drawn

    ranks = dist.get_world_size()
    if saves:
        return train(BATCH // ranks, save_strategy="no")
    # As much on each rank as before.
    same = BATCH // (3 - ranks)
    refusal = error_of(lambda: train(same, save_strategy="no"))
    assert train(same, save_strategy="no", ignore_data_skip=True)
    return refusal, train(1, gradient_accumulation_steps=BATCH // ranks, save_strategy="no")


def test_the_trainer_goes_on_with_as_many_samples_in_a_step(shared_sidecar, launch, run, tmp_path):
    ((first, drawn),) = launch(trainer, shared_sidecar.address, run, tmp_path, True, ranks=1).results()
    later = launch(trainer, shared_sidecar.address, run, tmp_path, False, ranks=2).results()
    # The Trainer seeds all ranks alike.
    assert later[0][1][1] == later[1][1][1] and set(drawn).isdisjoint(later[0][1][1])
    for refusal, (rest, _) in later:
        assert "4 samples in each step" in refusal and "ignore_data_skip=True" in refusal
        assert (len(first), sorted(first + rest)) == (CUT, list(range(SAMPLES)))


def accelerated(address, run, folder, saves):
    import accelerate

    import ckptd.accelerate

    def start(name):
        torch.manual_seed(dist.get_rank() if name == "in order" else 0)
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=name == "seeded")
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        given = torch.utils.data.DataLoader(range(SAMPLES), BATCH, shuffle=name != "in order")
        _, loader = accelerator.prepare(Noting(), given)
        if name == "registered":
            accelerator._dataloaders.clear()
            accelerator.register_for_checkpointing(loader := stateful_loader())
        ckptd.accelerate.attach(accelerator, ckpt := ckptd.Checkpointer(f"{run} {name}", address=address))
        return accelerator, loader, ckpt

    said = {}
    for name in ("in order", "seeded", "registered", "unseeded"):
        accelerator, loader, ckpt = start(name)
        if not saves and name == "unseeded":
            said["refusal"] = error_of(accelerator.load_state)
        if not saves:
            accelerator.load_state(restart_loaders=name == "unseeded")
        said.setdefault("drawn", torch.rand(1).item())
        batches = list(itertools.islice(loader, CUT // BATCH // dist.get_world_size() if saves else None))
        said[name] = everyones(torch.cat(batches).tolist())
        if saves:
            accelerator.save_state(f"{folder}/{name}")
        ckpt.close()
    return said


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_accelerate_goes_on_if_the_order_is_known(shared_sidecar, launch, run, tmp_path, before, after):
    first = launch(accelerated, shared_sidecar.address, run, tmp_path, True, ranks=before).results()
    later = launch(accelerated, shared_sidecar.address, run, tmp_path, False, ranks=after).results()
    for said in later:
        for name in ("in order", "seeded", "registered"):
            assert (len(first[0][name]), sorted(first[0][name] + said[name])) == (CUT, list(range(SAMPLES))), name
        assert "restart_loaders=True" in said["refusal"] and said["unseeded"] == list(range(SAMPLES))
    assert len({said["drawn"] for said in first + later}) == 3


def lightning(address, run, folder, cases):
    """Each case is a name, the steps to reach or else the epochs, and options. Returns the samples of each epoch."""
    import lightning as L
    from torchdata.stateful_dataloader import StatefulDataLoader

    import ckptd.lightning

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.epochs = Noting(), [[], [], []]

        def training_step(self, batch):
            self.epochs[self.current_epoch] += batch.tolist()
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    def fit(name, limit, every=None, sampler="own", workers=0, **options):
        ranks, module = dist.get_world_size(), Module()
        # Lightning adds one with the same order, but not on one device.
        is_own = sampler == "own" or (sampler == "added" and ranks == 1)
        loader = stateful_loader(workers) if is_own else StatefulDataLoader(range(SAMPLES), BATCH, sampler == "random")
        with ckptd.Checkpointer(f"{run} {name}", address=address) as ckpt:
            L.Trainer(
                accelerator="cpu",
                devices=ranks,
                strategy="ddp" if ranks > 1 else "auto",
                logger=False,
                enable_progress_bar=False,
                plugins=[ckptd.lightning.CheckpointIO(ckpt, **options)],
                callbacks=[ckptd.lightning.ModelCheckpoint(f"{folder}/{name}", every_n_train_steps=every)],
                **limit,
            ).fit(module, loader, ckpt_path="last")
        return [everyones(seen) for seen in module.epochs]

    said = {}
    for name, limit, options in cases:
        try:
            said[name] = fit(name, limit, **options)
        except ckptd.StateMismatch as error:
            said[name] = str(error)
    return said


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 2)])
def test_lightning_takes_each_sample_once_in_each_epoch(shared_sidecar, launch, run, tmp_path, before, after):
    epoch = SAMPLES // BATCH // before
    cuts = {
        "within": (epoch + CUT // BATCH // before, {"every": 1}),
        "with a worker": (epoch + CUT // BATCH // before, {"every": 1, "workers": 1}),
        "with Lightning's sampler": (epoch + CUT // BATCH // before, {"every": 1, "sampler": "added"}),
        "at the last batch": (epoch, {"every": epoch}),
        "after the epoch": (epoch, {}),
    }
    cases = [(name, {"max_steps": steps}, options) for name, (steps, options) in cuts.items()]
    first, *_ = launch(lightning, shared_sidecar.address, run, tmp_path, cases, ranks=before).results()
    cases = [(name, {"max_epochs": 3}, options | {"every": 99}) for name, (_, options) in cuts.items()]
    rest, *_ = launch(lightning, shared_sidecar.address, run, tmp_path, cases, ranks=after).results()
    for name in cuts:
        assert [sorted(a + b) for a, b in zip(first[name], rest[name], strict=True)] == [list(range(SAMPLES))] * 3, name


def test_lightning_refuses_a_loader_that_shuffles_by_itself(shared_sidecar, launch, run, tmp_path):
    shuffled = {"every": 2, "sampler": "random"}
    cases = [(name, {"max_steps": 2}, shuffled) for name in ("refused", "restarted")]
    launch(lightning, shared_sidecar.address, run, tmp_path, cases, ranks=2).results()
    restarting = shuffled | {"restart_loaders": True}
    cases = [("refused", {"max_steps": 4}, shuffled), ("restarted", {"max_steps": 4}, restarting)]
    (said,) = launch(lightning, shared_sidecar.address, run, tmp_path, cases, ranks=1).results()
    assert "restart_loaders=True" in said["refused"] and len(said["restarted"][0]) == 2 * BATCH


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
