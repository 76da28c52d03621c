"""How long a save blocks the Trainer and Accelerate on two ranks, with their stock writers and through ckptd."""

import contextlib
import functools
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import shutil
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import ckptd

from . import harness, serving

RANKS = 2
TOKENS = torch.arange(8)
# Is given a save call, to make and to time.
Timer = Callable[[Callable[[], object]], None]


def _zero(layout: str) -> dict:
    zero = {"stage": int(layout[5]), "reduce_bucket_size": 5e7, "stage3_gather_16bit_weights_on_model_save": True}
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "bf16": {"enabled": True}}


def _kind(layout: str) -> str:
    return "SHARDED_STATE_DICT" if "sharded" in layout else "FULL_STATE_DICT"


def trainer(layout: str, model, folder: Path, ckpt: ckptd.Checkpointer | None, steps: int, timer: Timer) -> None:
    import transformers

    class Timed(ckptd.huggingface.Trainer if ckpt else transformers.Trainer):
        # It only saves here. An override of the save itself would have ckptd write real files too.
        def _maybe_log_save_evaluate(self, *args: object, **kwargs: object) -> None:
            call = functools.partial(super()._maybe_log_save_evaluate, *args, **kwargs)
            timer(call) if self.control.should_save else call()

    options = {"deepspeed": _zero(layout), "bf16": True} if "ZeRO" in layout else {}
    if "FSDP2" in layout:
        options = {"fsdp": True, "fsdp_config": {"state_dict_type": _kind(layout), "cpu_ram_efficient_loading": False}}
    options |= {"max_steps": steps, "save_steps": 1, "per_device_train_batch_size": 1, "disable_tqdm": True}
    args = transformers.TrainingArguments(str(folder), use_cpu=True, ddp_backend="gloo", report_to=[], **options)
    data = [{"input_ids": TOKENS, "labels": TOKENS}] * RANKS
    Timed(model, args, train_dataset=data, **{"checkpointer": ckpt} if ckpt else {}).train()


def accelerator(layout: str, model, folder: Path, ckpt: ckptd.Checkpointer | None, steps: int, timer: Timer) -> None:
    import accelerate

    options = {"cpu": True}
    if "ZeRO" in layout:
        options = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(_zero(layout) | {"gradient_accumulation_steps": 1})}
    elif "FSDP2" in layout:
        options = {"fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(2, state_dict_type=_kind(layout))}
    accelerate.PartialState(cpu=True, backend="gloo")
    made = accelerate.Accelerator(**options)
    model, optimizer = made.prepare(model, torch.optim.AdamW(model.parameters()))
    if ckpt:
        ckptd.accelerate.attach(made, ckpt)
    for step in range(steps):
        made.backward(model(TOKENS[None], labels=TOKENS[None]).loss)
        optimizer.step()
        optimizer.zero_grad()
        timer(lambda step=step: made.save_state(folder / f"step_{step}"))


CASES = [
    *((trainer, layout) for layout in ("FSDP2, full files", "FSDP2, sharded files", "ZeRO-2", "ZeRO-3")),
    *((accelerator, layout) for layout in ("DDP", "FSDP2, sharded files", "ZeRO-2", "ZeRO-3")),
]


def _rank(rank: int, case: int, method: str, folder: Path, address: str, repeats: int, tiny: bool) -> None:
    from tests.support import on_cpu

    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS), "DS_ACCELERATOR": "cpu"}
    os.environ |= {"LOCAL_WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store-{case}-{method}", rank=rank, world_size=RANKS)
    on_cpu.accelerate_shards()
    options = {"address": address, "keep_last": 1, "overlap": "overlap" in method}
    ckpt, seconds = None if method == "stock" else ckptd.Checkpointer(f"{case}-{method}", **options), []

    def timer(save: Callable[[], object]) -> None:
        dist.barrier()
        began = time.perf_counter()
        save()
        dist.all_reduce(slowest := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MAX)
        seconds.append(float(slowest))
        if ckpt:
            ckpt.flush()
        dist.barrier()
        if rank == 0:
            shutil.rmtree(folder / "files", ignore_errors=True)
            harness.settle()

    torch.manual_seed(0)
    model, (framework, layout) = harness.gpt2(True) if tiny else GPT2LMHeadModel(GPT2Config(n_layer=6)), CASES[case]
    with contextlib.redirect_stdout(None), ckpt or contextlib.nullcontext():
        framework(layout, model, folder / "files", ckpt, 2 + repeats, timer)
        if rank == 0:
            (folder / "result").write_text(json.dumps([seconds[2:], ckpt and ckpt.get().nbytes]))


def _measure(*arguments: object) -> None:
    ranks = [multiprocessing.get_context("fork").Process(target=_rank, args=(n, *arguments)) for n in range(RANKS)]
    for process in ranks:
        process.start()
    try:
        multiprocessing.connection.wait([process.sentinel for process in ranks])
        for process in ranks:
            process.join(None if not any(other.exitcode for other in ranks) else 0)
        if any(process.exitcode != 0 for process in ranks):
            raise RuntimeError("a rank failed")
    finally:
        for process in ranks:
            process.kill()


def run(folder: Path, repeats: int, tiny: bool) -> None:
    # Once, for all the ranks that are forked.
    import tests.support.plain_deepspeed  # noqa: F401
    import transformers

    import ckptd.accelerate
    import ckptd.huggingface  # noqa: F401

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    rows = []
    with serving.sidecar(folder / "store") as sidecar:
        # The first and the last have both trainers, and both ways to shard.
        for case in (0, len(CASES) - 1) if tiny else range(len(CASES)):
            (framework, layout), times, size = CASES[case], {}, 0
            for method in ("stock", "ckptd", *["ckptd, overlap"] * ("ZeRO" not in layout)):
                _measure(case, method, folder, sidecar.address, repeats, tiny)
                times[method], size = json.loads((folder / "result").read_text())
            stock = statistics.median(times["stock"])
            cells = [harness.spread(some, harness.milliseconds) for some in times.values()]
            ratios = [f"{statistics.median(some) / stock:.3f}" for some in list(times.values())[1:]]
            name = f"{'Trainer' if framework is trainer else 'Accelerate'}, {layout}"
            rows.append([name, f"{size / 1e9:.2f}", cells[0], cells[1], ratios[0], ratios[1] if ratios[1:] else ""])
    columns = ["", "GB", "stock, ms", "ckptd, ms", "ratio to stock", "ratio with overlap"]
    harness.table("Median and range of the slower rank", columns, rows)
