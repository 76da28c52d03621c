"""An ordinary training loop, ported from torch.save. docs/tutorial.md goes through it.

python examples/port_a_loop.py
torchrun --standalone --nproc-per-node 2 examples/port_a_loop.py

Kill it at any moment and start it again: it ends with the same weights. It needs torchdata.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ckptd

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--save-every", type=int, default=100)
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
torch.manual_seed(0)
points = torch.randn(1024, 16)
dataset = TensorDataset(points, points.sum(1, keepdim=True).sin())
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
if ranks > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(1 + rank)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)


def train_on(inputs: torch.Tensor, targets: torch.Tensor) -> float:
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    return loss.item()


sampler = StatefulDistributedSampler(dataset, num_replicas=ranks, rank=rank)
loader = StatefulDataLoader(dataset, batch_size=32, sampler=sampler, generator=torch.Generator())
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
state |= {"rng": ckptd.RNG(), "epoch": 0}

with ckptd.Checkpointer("tutorial", keep_last=3) as ckpt:
    found = ckpt.restore(state)
    step = found.step if found else 0
    while step < args.steps:
        sampler.set_epoch(state["epoch"])
        for inputs, targets in loader:
            loss = train_on(inputs, targets)
            step += 1
            if step % args.save_every == 0 or step == args.steps:
                ckpt.save(step, state, metrics={"loss": loss})
            if step == args.steps:
                break
        state["epoch"] += 1

if rank == 0:
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print(f"step {step}, weights {hashlib.sha256(weights).hexdigest()[:16]}")
if ranks > 1:
    dist.destroy_process_group()
