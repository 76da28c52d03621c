"""Lightning's own strategies with ckptd's plug-in: all ranks take part in a save."""

import collections
import functools
import json
import shutil
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks, strategies
from torch import nn
from torch.distributed.fsdp import fully_shard

import ckptd
import ckptd.lightning as adapter
from ckptd._capture.background import Background
from support import on_cpu
from support.processes import FRAMEWORKS, cli, die, error_of, eventually
from support.states import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
BATCHES = 2


class Model(L.LightningModule):
    def __init__(self, seed=0, width=33, norm=False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width) if norm else nn.Tanh(), nn.Linear(width, 8))

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return (self.net(batch) - batch).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        named = list(self.named_parameters())
        groups = [{"params": [p for name, p in named if name.endswith(end)]} for end in ("weight", "bias")]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


def data():
    rows = torch.randn(4 * BATCHES, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    return torch.utils.data.DataLoader(rows, batch_size=4)


def strategy(name):
    if name.startswith("zero"):
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        return strategies.DeepSpeedStrategy(stage=int(name[4]), **sizes, overlap_comm=False)
    if name == "fsdp":
        return strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type="sharded")
    return strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if name == "fsdp2" else name


def trainer(name, folder, ckpt=None, *more, epochs=4, saving=(), write_files=None, **options):
    kind = adapter.ModelCheckpoint if ckpt else callbacks.ModelCheckpoint
    return L.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        devices=dist.get_world_size(),
        plugins=[adapter.CheckpointIO(ckpt, write_files=write_files)] if ckpt else [],
        callbacks=[kind(folder, **{"save_last": True} | dict(saving)), *more],
        use_distributed_sampler=False,
        enable_model_summary=False,
        **{"strategy": strategy(name), "logger": False, "enable_progress_bar": False} | options,
    )


def fitted(job, model, path=None, loader=None):
    """The weights as the last epoch leaves them."""
    found = {}

    def look(job, model):
        found.update(on_cpu.whole_weights(job.strategy.model))
        shards = isinstance(job.strategy, strategies.FSDPStrategy | strategies.ModelParallelStrategy)
        assert on_cpu.is_sharded(job.strategy.model) == (shards or getattr(job.strategy, "zero_stage_3", False))

    job.callbacks.insert(0, callbacks.LambdaCallback(on_train_end=look))
    job.fit(model, loader or data(), ckpt_path=path)
    return found


def unbroken_then_killed(address, folder, name):
    on_cpu.lightning_shards()
    expected = fitted(trainer(name, f"{folder}/whole"), Model())
    Path(folder, f"report-{dist.get_rank()}").write_text(json.dumps(expected))
    trainer(name, f"{folder}/stock", epochs=2).fit(Model(), data())
    ckpt = ckptd.Checkpointer("run", address=address, overlap=True)

    def kill(job, *_):
        if job.current_epoch == 2:
            ckpt.flush()
            # The replaced checkpoint is deleted in the background, and would stay for good if the kill came first.
            eventually(lambda: len(ckpt.checkpoints()) == 1)
            dist.barrier()
            die()

    killer = callbacks.LambdaCallback(on_train_batch_end=kill)
    trainer(name, f"{folder}/old", ckpt, killer).fit(Model(), data(), ckpt_path="last")


def every_way_on(address, folder, name):
    on_cpu.lightning_shards()
    ours, moved = (ckptd.Checkpointer(run, address=address) for run in ("run", "moved"))
    # One epoch with real files, and the last without them again.
    trainer(name, f"{folder}/old", ours, epochs=3, write_files=True).fit(Model(1), data(), ckpt_path="last")
    return {
        "from its real files": fitted(trainer(name, f"{folder}/real"), Model(1), f"{folder}/old/last.ckpt"),
        "resumed": fitted(trainer(name, f"{folder}/old", ours), Model(1), "last"),
        "from Lightning's files": fitted(trainer(name, f"{folder}/stock", moved), Model(1), "last"),
        "from an export": fitted(
            trainer(name, f"{folder}/back"), Model(1), f"{folder}/export{'.ckpt' * (name == 'ddp')}"
        ),
    }


@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp2", "zero3"])
def test_a_job_comes_from_files_survives_a_kill_and_goes_back(serve, embedded, launch, tmp_path, name):
    sidecar = serve(store=embedded())
    first = launch(unbroken_then_killed, sidecar.address, tmp_path, name, ranks=2)
    assert first.wait() != 0
    assert "SIGKILL" in first.output, first.output[-6000:]
    expected = json.loads((tmp_path / "report-0").read_text())
    assert max(path.stat().st_size for path in (tmp_path / "old").iterdir()) < 500
    shutil.rmtree(tmp_path / "old")
    sidecar.restart(wipe=True)
    for out in (["export.ckpt"], *[["export", "--format", "files"]] * (name != "ddp")):
        done = cli("export", "run", "last.ckpt", *out, "--store", sidecar.store, cwd=tmp_path, preload=PRELOAD)
        assert done.returncode == 0, done.stderr
    assert Model.load_from_checkpoint(tmp_path / "export.ckpt").net[0].weight.shape == (33, 8)
    for results in launch(every_way_on, sidecar.address, tmp_path, name, ranks=2).results():
        assert results == dict.fromkeys(results, expected)
    for run in ("run", "moved"):
        assert {(c.step, c.world_size) for c in sidecar.client(run).checkpoints()} == {(4 * BATCHES, 2)}


class Hooked(Model):
    def __init__(self, seed=0, change=None):
        super().__init__(seed)
        self.frozen, self.strict_loading, self.change = nn.Linear(2, 2).requires_grad_(False), False, change

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["frozen.weight"]
        if self.change == "state_dict":
            checkpoint["state_dict"]["frozen.bias"] = torch.zeros(2)
        if self.change == "optimizer_states":
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 1.0


class Signing(strategies.ModelParallelStrategy):
    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        super().save_checkpoint(checkpoint | {"signed": True}, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path, weights_only=None):
        self.is_signed = (loaded := super().load_checkpoint(checkpoint_path, weights_only))["signed"]
        return loaded


def with_hooks_and_overrides(address, folder, run):
    def job(name, *more, **options):
        return trainer("fsdp2", f"{folder}/{name}", ckptd.Checkpointer(run + name, address=address), *more, **options)

    job("dropped", epochs=1).fit(first := Hooked(), data())
    (again := job("dropped", epochs=2)).fit(second := Hooked(1), data(), ckpt_path="last")
    assert torch.equal(second.frozen.bias, first.frozen.bias)
    assert torch.equal(second.frozen.weight, Hooked(1).frozen.weight)
    assert "frozen.weight" not in L.pytorch.core.saving.pl_load(again.checkpoint_callback.best_model_path)["state_dict"]
    for key in ("state_dict", "optimizer_states"):
        assert f"has changed {key!r}" in error_of(lambda key=key: job(key, epochs=1).fit(Hooked(0, key), data()))

    for epochs in (1, 2):
        own = Signing(data_parallel_size=2, tensor_parallel_size=1)
        saving = {"monitor": "step", "save_top_k": 3}
        job("own", epochs=epochs, strategy=own, saving=saving).fit(Model(), data(), ckpt_path="last")
        if dist.get_rank() == 0 and epochs == 1:
            shutil.rmtree(f"{folder}/own")
        dist.barrier()
    return own.is_signed, sorted(str(path.relative_to(f"{folder}/own")) for path in Path(folder).glob("own/*/*.*t"))


def test_hooks_and_overrides_count_under_a_sharded_strategy(shared_sidecar, launch, run, tmp_path):
    found = ["epoch=0-step=2.ckpt/saved-by-ckptd.txt", "epoch=1-step=4.ckpt/meta.pt", "last.ckpt/meta.pt"]
    for result in launch(with_hooks_and_overrides, shared_sidecar.address, tmp_path, run, ranks=2).results():
        assert result == [True, found]


class Awkward(Model):
    """One layer is frozen and left out by a hook. Another is unfrozen late, so each rank trains a copy of its own."""

    def __init__(self):
        super().__init__(width=100_000, norm=True)
        self.frozen, self.late = (
            nn.Linear(8, 100_000).requires_grad_(False),
            nn.Linear(8, 100_000).requires_grad_(False),
        )

    def on_train_start(self):
        self.late.requires_grad_(True)

    def training_step(self, batch):
        return super().training_step(batch) + self.late(batch).square().mean()

    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0:
            checkpoint["state_dict"] = {k: v for k, v in checkpoint.pop("state_dict").items() if "frozen" not in k}
            checkpoint["state_dict"]["net.2.weight"] = self.net[2].weight * 2


def both_ways(address, folder, run):
    for place, ckpt in ((f"{folder}/files", None), (f"{folder}/run", ckptd.Checkpointer(run, address=address))):
        trainer("ddp", place, ckpt, epochs=1).fit(Awkward(), data())


def test_ddp_stores_just_what_rank_0_would_have_written(shared_sidecar, launch, connect, run, tmp_path):
    launch(both_ways, shared_sidecar.address, tmp_path, run, ranks=2).results()
    ours, theirs = connect().load(), torch.load(tmp_path / "files/last.ckpt")
    for key in ("state_dict", "optimizer_states", "lr_schedulers", "loops"):
        assert_same(ours[key], theirs[key], key)
    assert connect().get().nbytes == pytest.approx((tmp_path / "files/last.ckpt").stat().st_size, rel=0.01)
    # Rank 1 has half of the first layer's weight, and of both moments of two layers.
    (index,) = shared_sidecar.run_folder(run).glob("data/*/1-*.json")
    assert int(index.read_text().partition('"tree":[')[2].partition(",")[0]) > 5 * 100_000 * 8 * 4 / 2


def overlapped(address, folder, run):
    """Each copy is held back until something waits for it. Returns what did."""
    ckpt, waiters, at_save = ckptd.Checkpointer(run, address=address, overlap=True), [], {}
    released = collections.defaultdict(threading.Event)

    def after(name, first):
        stock = getattr(Background, name)
        setattr(Background, name, lambda self, *args, **kwargs: (first(self), stock(self, *args, **kwargs))[1])

    def release(name, copy):
        if threading.current_thread() is threading.main_thread() and not released[copy].is_set():
            waiters.append(name)
            released[copy].set()

    after("__init__", lambda copy: released[copy])
    after("_run", lambda copy: released[copy].wait())
    for name in ("before_step", "wait"):
        after(name, functools.partial(release, name))
    watch = callbacks.LambdaCallback(
        on_train_batch_end=lambda job, model, *_: at_save.update({job.global_step: model.net[0].weight.clone()}),
        # As averaging does, in a way that no version counter sees.
        on_validation_start=lambda _, model: model.net[0].weight.data.add_(1),
    )
    saving = {"every_n_train_steps": 1, "save_top_k": -1, "save_last": False}
    # Wide enough for both ranks to have parts to copy.
    model = Model(width=10_000)
    trainer("ddp", folder, ckpt, watch, epochs=2, saving=saving, num_sanity_val_steps=0).fit(model, data(), data())
    for step, weight in at_save.items():
        assert torch.equal(ckpt.load(step)["state_dict"]["net.0.weight"], weight)
    return waiters


def test_ddp_overlaps_a_copy_with_the_next_batch_but_not_with_a_validation(shared_sidecar, launch, run, tmp_path):
    for waiters in launch(overlapped, shared_sidecar.address, tmp_path, run, ranks=2).results():
        assert waiters == ["before_step", "wait"] * 2


def on_two_nodes(addresses, folder, dies):
    ckpt = ckptd.Checkpointer("run", address=addresses[dist.get_rank()], replicas=1, persist_every=3600)

    def kill(job, *_):
        if dies and job.current_epoch == 2:
            eventually(lambda: any(c.step == 2 * BATCHES and c.replicated for c in ckpt.checkpoints()))
            dist.barrier()
            die()

    killer = callbacks.LambdaCallback(on_train_batch_end=kill)
    expected = fitted(trainer("ddp", f"{folder}/whole"), Model(width=100_000))
    return fitted(trainer("ddp", folder, ckpt, killer), Model(not dies, width=100_000), "last") == expected


def test_ddp_outlives_a_node_through_its_replicas(serve, launch, tmp_path):
    nodes = [serve(), serve()]
    first = launch(on_two_nodes, [node.address for node in nodes], tmp_path, True, ranks=2)
    assert first.wait() != 0
    assert "SIGKILL" in first.output, first.output[-6000:]
    nodes[0].restart(wipe=True)
    again = launch(on_two_nodes, [node.address for node in nodes], tmp_path, False, ranks=2)
    assert again.results() == [True, True]
    assert f"restored step {2 * BATCHES} of run 'run' from peer" in again.output


def rank_0_alone(address, folder, run):
    """A script from when rank 0 saved everything, and an exception that only it meets."""
    ckpt = ckptd.Checkpointer(run, address=address)

    def by_hand(job, model):
        if job.is_global_zero and job.current_epoch == 1:
            ckpt.save(job.global_step, {"note": "mine"}, tags=["mine"]).wait()

    job = trainer("ddp", folder, ckpt, callbacks.LambdaCallback(on_train_epoch_start=by_hand), epochs=2)
    job.fit(Model(), data())
    job.save_checkpoint(f"{folder}/final.ckpt")

    def fail(job, *_):
        if job.is_global_zero and job.global_step == 2 * BATCHES + 1:
            try:
                raise RuntimeError("on one rank")
            except RuntimeError:
                with mock.patch.object(job.strategy, "barrier"):
                    job.save_checkpoint(f"{folder}/crash.ckpt")

    trainer("ddp", folder, ckpt, callbacks.LambdaCallback(on_train_batch_end=fail), epochs=3).fit(
        Model(), data(), ckpt_path="last"
    )


def test_rank_0_may_still_save_alone(shared_sidecar, launch, connect, run, tmp_path):
    launch(rank_0_alone, shared_sidecar.address, tmp_path, run, ranks=2).results()
    found = [(c.step, c.world_size, c.status) for c in connect().checkpoints() if not c.abandoned]
    assert found == [(step, size, "durable") for step, size in ((2, 1), (4, 1), (5, 1), (6, 2))]


def stopped_within_an_epoch(address, run, folder, name):
    """Returns the weights of an unbroken run, the step of the stop, and the weights after the resume."""

    def stop(job, *_):
        if job.global_step == 1:
            signal.raise_signal(signal.SIGTERM)
        # However long the ranks take to agree, the epoch has steps left.
        time.sleep(0.02 * 2**job.global_step)

    def weights(ckpt, seed, *more):
        rows, model = torch.randn(64, 8, generator=torch.Generator().manual_seed(dist.get_rank())), Model()
        torch.manual_seed(seed + dist.get_rank())
        slowing = callbacks.LambdaCallback(
            on_train_epoch_start=lambda job, _: job.lr_scheduler_configs[0].scheduler.step()
        )
        job = trainer(name, f"{folder}/{bool(ckpt)}", ckpt, slowing, *more, epochs=1)
        return fitted(job, model, ckpt and "last", torch.utils.data.DataLoader(rows, 4, shuffle=True))

    on_cpu.lightning_shards()
    with ckptd.Checkpointer(run, address=address, overlap=True) as ckpt, pytest.raises(SystemExit):
        weights(ckpt, 0, callbacks.LambdaCallback(on_train_batch_end=stop))
    with ckptd.Checkpointer(run, address=address, overlap=True) as ckpt:
        return weights(None, 0), ckpt.get().step, weights(ckpt, 10)


@pytest.mark.parametrize("name", ["fsdp", "fsdp2", "zero2", "zero3"])
def test_after_sigterm_each_rank_goes_on_in_its_own_order(shared_sidecar, launch, run, tmp_path, name):
    job = launch(stopped_within_an_epoch, shared_sidecar.address, run, tmp_path, name, ranks=2)
    for unbroken, step, resumed in job.results():
        assert 0 < step < 16 and resumed == unbroken
