"""Train with FSDP2 and tensor parallelism, and resume under any other layout. It runs on CPUs too.

torchrun --standalone --nproc-per-node 4 examples/train_2d.py --tensor-parallel 2 --steps 20
torchrun --standalone --nproc-per-node 3 examples/train_2d.py --steps 40
python examples/train_2d.py --steps 60
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckptd

CONTEXT, WIDTH, BATCH = 8, 256, 240


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(nn.functional.gelu(self.up(self.norm(hidden))))


def parallelize(model: nn.Module, device: str, tensor_parallel: int) -> tuple[int, int]:
    """Returns this rank's place among the data-parallel groups, and their number."""
    shape = dist.get_world_size() // tensor_parallel, tensor_parallel
    mesh = init_device_mesh(device, shape, mesh_dim_names=("data", "tensor"))
    for block in model.children():
        if isinstance(block, Block):
            if tensor_parallel > 1:
                parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    return mesh["data"].get_local_rank(), shape[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--name", default="2d", help="the run's name")
    parser.add_argument("--store", help="a folder or s3://bucket/prefix (default: CKPTD_STORE, then ./checkpoints)")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if args.tensor_parallel < 1 or int(os.environ.get("WORLD_SIZE", "1")) % args.tensor_parallel:
        parser.error("--tensor-parallel must divide the number of ranks")

    device = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
    torch.manual_seed(0)
    blocks = [Block() for _ in range(3)]
    model = nn.Sequential(nn.Embedding(256, WIDTH // CONTEXT), nn.Flatten(), *blocks, nn.Linear(WIDTH, 256))
    part, parts = 0, 1
    if "RANK" in os.environ:
        if device != "cpu":
            torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device(device))
        part, parts = parallelize(model.to(device), device, args.tensor_parallel)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-3)
    corpus = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()

    with ckptd.Checkpointer(args.name, store=args.store) as ckpt:
        # Each batch follows from its step, so there is no per-rank state to tie the run to one layout.
        state = {"model": model, "optimizer": optimizer}
        found = ckpt.restore(state)
        for step in range(found.step + 1 if found else 1, args.steps + 1):
            starts = torch.randint(len(corpus) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step))
            batch = corpus[starts[part::parts] + torch.arange(CONTEXT + 1)].to(device)
            loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step == args.steps:
                loss = loss.detach()
                if dist.is_initialized():
                    dist.all_reduce(loss)
                    loss /= dist.get_world_size()
                ckpt.save(step, state, metrics={"loss": loss})
                if os.environ.get("RANK", "0") == "0":
                    print(f"step {step}  loss {loss.item():.4f}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
