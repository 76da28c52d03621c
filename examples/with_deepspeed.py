"""DeepSpeed ZeRO with ckptd. Stop it at any time and start it again.

DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 examples/with_deepspeed.py
"""

import argparse

import deepspeed
import torch

import ckptd

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--stage", type=int, default=2)
args = parser.parse_args()

model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.GELU(), torch.nn.Linear(256, 32))
config = {
    "train_micro_batch_size_per_gpu": 16,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

with ckptd.Checkpointer("deepspeed-example", keep_last=2) as ckpt:
    ckptd.deepspeed.attach(engine, ckpt)
    _, client_state = engine.load_checkpoint("output")
    samples = client_state["samples"] if client_state else 0
    while engine.global_steps < args.steps:
        torch.manual_seed(samples + engine.global_rank)
        batch = torch.randn(16, 32, device=engine.device)
        engine.backward((engine(batch) - batch).square().mean())
        engine.step()
        samples += engine.train_batch_size()
        if engine.global_steps % 5 == 0:
            engine.save_checkpoint("output", client_state={"samples": samples})
print(f"done at step {engine.global_steps}, after {samples} samples")
