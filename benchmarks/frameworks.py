"""How long each framework's own save call blocks, with its stock writer and through ckptd."""

import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import ckptd

from . import harness, peers, serving

# Makes a trainer that has taken a step, and returns its save call. It is given a Checkpointer, or none for stock.
Framework = Callable[[torch.nn.Module, Path, ckptd.Checkpointer | None], Callable[[int], object]]
TOKENS = torch.arange(8)[None]


def deepspeed(model: torch.nn.Module, folder: Path, ckpt: ckptd.Checkpointer | None) -> Callable[[int], object]:
    import deepspeed

    # One rank reduces nothing, and this kernel takes over a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e7},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    engine.backward(engine(TOKENS.to(engine.device), labels=TOKENS.to(engine.device)).loss)
    engine.step()
    if ckpt:
        ckptd.deepspeed.attach(engine, ckpt)
    return lambda step: engine.save_checkpoint(folder)


def lightning(model: torch.nn.Module, folder: Path, ckpt: ckptd.Checkpointer | None) -> Callable[[int], object]:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    # As for a callback's save. A script's own call would get the real file too.
    plugins = [ckptd.lightning.CheckpointIO(ckpt, write_files=False)] if ckpt else []
    trainer = lightning.Trainer(max_steps=1, devices=1, enable_checkpointing=False, plugins=plugins, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS))
    return lambda step: trainer.save_checkpoint(folder / "model.ckpt", weights_only=False)


def huggingface(model: torch.nn.Module, folder: Path, ckpt: ckptd.Checkpointer | None) -> Callable[[int], object]:
    import transformers

    args = transformers.TrainingArguments(
        str(folder), max_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, logging_strategy="no"
    )
    options = {"model": model, "args": args, "train_dataset": [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]}
    trainer = ckptd.huggingface.Trainer(**options, checkpointer=ckpt) if ckpt else transformers.Trainer(**options)
    trainer.train()
    return lambda step: trainer._save_checkpoint(trainer.model, None)


def _compare(title: str, framework: Framework, folder: Path, address: str, repeats: int, tiny: bool) -> None:
    seconds = defaultdict(list)
    with ckptd.Checkpointer(framework.__name__, address=address, keep_last=1) as ckpt:
        models = [harness.gpt2(True) if tiny else GPT2LMHeadModel(GPT2Config(n_layer=6)) for _ in range(2)]
        saves = {"stock": framework(models[0], folder, None), "ckptd": framework(models[1], folder, ckpt)}
        for step in range(2 + repeats):
            for name, save in saves.items():
                took = harness.timed(lambda save=save, step=step: save(step))
                seconds[name] += [took] if step >= 2 else []
                ckpt.flush()
                shutil.rmtree(folder, ignore_errors=True)
                harness.settle()
        harness.timings(f"{title}, {ckpt.get().nbytes / 1e9:.2f} GB", seconds, "stock")


def run(folder: Path, repeats: int, tiny: bool) -> None:
    warnings.simplefilter("ignore")
    with serving.sidecar(folder / "store") as sidecar:
        for title, framework in (("Lightning", lightning), ("Hugging Face Trainer", huggingface)):
            _compare(title, framework, folder / "files", sidecar.address, repeats, tiny)
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        with peers.one_rank(folder):
            _compare("DeepSpeed ZeRO-2", deepspeed, folder / "files", sidecar.address, repeats, tiny)
