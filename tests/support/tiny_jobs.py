"""The smallest job for each adapter. Each resumes its run, trains up to a step, and saves at every second one.

They need only what that adapter's extra installs. As a script, `tiny_jobs.py ADAPTER` checks that a job resumes.
"""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import ckptd

BATCH = torch.linspace(-1, 1, 8).reshape(2, 4)


class Net(torch.nn.Linear):
    """If `diverges_at` is set, its weights are NaN from that step of this launch on. `ballast` makes it larger."""

    def __init__(self, diverges_at=None, ballast=0):
        super().__init__(4, 4)
        if ballast:
            self.register_buffer("ballast", torch.rand(ballast))
        self.steps, self.diverges_at = 0, diverges_at

    def forward(self, x):
        self.steps += 1
        if self.diverges_at and self.steps >= self.diverges_at:
            self.weight.data.fill_(float("nan"))
        return {"loss": super().forward(x).square().mean()}


def _train(net, optimizer, first, last):
    """Yields the steps to save at."""
    for step in range(first + 1, last + 1):
        net(BATCH)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0:
            yield step


def with_torch(net, steps, options):
    state = {"model": net, "optimizer": torch.optim.AdamW(net.parameters())}
    with ckptd.Checkpointer(**options) as ckpt:
        found = ckpt.restore(state)
        for step in _train(net, state["optimizer"], found.step if found else 0, steps):
            ckpt.save(step, state)


def with_dcp(net, steps, options):
    import torch.distributed.checkpoint as dcp

    with ckptd.Checkpointer(**options) as ckpt:
        state = {"model": net.state_dict(), "step": 0}
        if ckpt.checkpoints():
            dcp.load(state, storage_reader=ckptd.dcp.StorageReader(ckpt))
        for step in _train(net, torch.optim.SGD(net.parameters()), state["step"], steps):
            dcp.save(state | {"step": step}, storage_writer=ckptd.dcp.StorageWriter(ckpt, step))


def with_accelerate(net, steps, options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, project_dir=".")
    net, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
    with ckptd.Checkpointer(**options) as ckpt:
        if found := ckptd.accelerate.attach(accelerator, ckpt):
            accelerator.load_state(f"step_{found.step}")
        for step in _train(net, optimizer, found.step if found else 0, steps):
            accelerator.save_state(f"step_{step}")


def with_huggingface(net, steps, options):
    import transformers

    settings = {"save_steps": 2, "lr_scheduler_type": "constant", "per_device_train_batch_size": 2}
    args = transformers.TrainingArguments("out", max_steps=steps, use_cpu=True, report_to=[], **settings)
    with ckptd.Checkpointer(**options) as ckpt:
        ckptd.huggingface.Trainer(net, args, train_dataset=[{"x": BATCH[0]}] * 4, checkpointer=ckpt).train(True)


def with_lightning(net, steps, options):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    (module := Module()).net = net
    with ckptd.Checkpointer(**options) as ckpt:
        ours = {"plugins": ckptd.lightning.CheckpointIO(ckpt), "callbacks": ckptd.lightning.ModelCheckpoint("out")}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=steps // 2, logger=False, **ours)
        trainer.fit(module, torch.utils.data.DataLoader([BATCH] * 2, batch_size=None), ckpt_path="last")


def with_deepspeed(net, steps, options):
    import deepspeed

    # That kernel takes over a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 1000}
    engine = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=config)[0]
    with ckptd.Checkpointer(**options) as ckpt:
        ckptd.deepspeed.attach(engine, ckpt)
        engine.load_checkpoint("out")
        while engine.global_steps < steps:
            engine.backward(engine(BATCH)["loss"])
            engine.step()
            if engine.global_steps % 2 == 0:
                engine.save_checkpoint("out")


def with_megatron(net, steps, options):
    from megatron.core.dist_checkpointing import ShardedTensor

    def sharded():
        return {key: ShardedTensor.from_rank_offsets(key, value) for key, value in net.state_dict().items()}

    with ckptd.Checkpointer(**options) as ckpt:
        loaded = ckptd.megatron.load(ckpt, sharded()) or {"step": 0}
        for step in _train(net, torch.optim.SGD(net.parameters()), loaded["step"], steps):
            ckptd.megatron.save(ckpt, step, sharded() | {"step": step})


class _Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def with_torchtitan(net, steps, options):
    from torchtitan.components.optimizer import OptimizersContainer, ParamGroupConfig

    group = ParamGroupConfig(pattern=".*", optimizer_name="AdamW", optimizer_kwargs={"lr": 1e-3})
    optimizers = OptimizersContainer.Config(param_groups=[group], implementation="for-loop").build(model_parts=[net])
    unused, progress = dict.fromkeys(["dataloader", "lr_schedulers", "sd_adapter"]), _Progress()
    config = ckptd.torchtitan.CheckpointManager.Config(enable=True, interval=2, **options)
    manager = config.build(model_parts=[net], optimizers=optimizers, states={"progress": progress}, **unused)
    try:
        manager.load()
        for step in _train(net, optimizers, progress.step, steps):
            progress.step = step
            manager.save(step)
    finally:
        manager.close()


def train(adapter, steps, options, *, seed=0, diverges_at=None, ballast=0):
    """Returns how many steps this launch took, and the weights. `options` are the Checkpointer's."""
    if adapter in ("deepspeed", "megatron", "torchtitan") and not torch.distributed.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.manual_seed(seed)
    globals()[f"with_{adapter}"](net := Net(diverges_at, ballast), steps, options)
    return net.steps, net.weight.tolist() + ([net.ballast.sum().item()] if ballast else [])


def main(adapter):
    assert ckptd.__file__.startswith(sys.prefix), ckptd.__file__
    # Once for all launches, which are forked.
    importlib.import_module("torch._dynamo")
    if adapter != "torch":
        getattr(ckptd, adapter)

    def launch(run, steps, seed):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(train, adapter, steps, {"run": run}, seed=seed).result()

    _, expected = launch("unbroken", 4, seed=0)
    launch("run", 2, seed=0)
    # From another seed, only the checkpoint leads to the same weights.
    assert launch("run", 4, seed=1) == (2, expected)


if __name__ == "__main__":
    main(sys.argv[1])
