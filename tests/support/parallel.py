"""One small model under many layouts. Its sizes divide unevenly, and some shards come out empty."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 10), nn.Linear(10, 7)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({"first": Block(), "second": Block()})
        self.head = nn.Linear(7, 1)

    def forward(self, hidden):
        for block in self.blocks.values():
            hidden = block(hidden)
        return self.head(hidden) if self.head else hidden


def mesh(shape, names):
    """Over the first ranks of the job. Every rank must call it."""
    return DeviceMesh("cpu", torch.arange(torch.Size(shape).numel()).view(shape), mesh_dim_names=names)


def _shard(model, data, tensor=None):
    for block in model.blocks.values():
        if tensor:
            parallelize_module(block, tensor, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=data)
    return fully_shard(model, mesh=data)


def _stage(model, first):
    del model.blocks["second" if first else "first"]
    if first:
        model.head = None
    return model


def build(layout, seed):
    """`layout` is "plain", "DxT" for FSDP2 with tensor parallelism, or one of the names below."""
    torch.manual_seed(seed)
    model = Model()
    if layout == "ddp":
        model.blocks["first"] = checkpoint_wrapper(model.blocks["first"])
    if layout in ("ddp", "zero"):
        return nn.parallel.DistributedDataParallel(model)
    if layout == "hsdp":
        return _shard(model, mesh((2, 2), ("replicate", "shard")))
    if layout == "pipeline":
        grid = mesh((2, 2), ("stage", "data"))
        return _shard(_stage(model, grid["stage"].get_local_rank() == 0), grid["data"])
    if layout == "bare pipeline":
        return _stage(model, dist.get_rank() < dist.get_world_size() // 2)
    if layout == "plain":
        return model
    data, tensor = map(int, layout.split("x"))
    grid = mesh((data, tensor), ("data", "tensor"))
    return _shard(model, grid["data"], grid["tensor"] if tensor > 1 else None)


def start(layout, seed=0, optimizer=torch.optim.AdamW):
    """Two optimizers, the first with two groups."""
    model = build(layout, seed)
    named = list(model.named_parameters())
    matrices = [p for name, p in named if p.dim() == 2]
    norms = [p for name, p in named if "norm" in name]
    biases = [p for name, p in named if p.dim() == 1 and "norm" not in name]
    groups = [{"params": matrices, "lr": 0.01 * (seed + 1)}, {"params": norms, "lr": 0.02 * (seed + 1)}]
    first = ZeroRedundancyOptimizer(groups, optimizer) if layout == "zero" else optimizer(groups)
    return {"model": model, "optimizer": first, "biases": torch.optim.SGD(biases, lr=0.01, momentum=0.9)}


def train(state, steps):
    """Every rank takes the same batch, so that every layout follows the same path."""
    for step in steps:
        inputs = torch.randn(6, 7, generator=torch.Generator().manual_seed(step))
        (state["model"](inputs) - inputs[:, :1]).square().mean().backward()
        for name in ("optimizer", "biases"):
            state[name].step()
            state[name].zero_grad()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gather(state):
    """Every weight, moment and learning rate that this rank has a part of, by name. It uses no ckptd code."""
    state["model"].state_dict()
    values = {}
    for name, parameter in state["model"].named_parameters():
        name = name.removeprefix("module.").replace("_checkpoint_wrapped_module.", "")
        values[name] = whole(parameter)
        for key in ("optimizer", "biases"):
            optimizer = getattr(state[key], "optim", state[key])
            for group in optimizer.param_groups:
                if any(parameter is member for member in group["params"]):
                    values[f"{name} lr"] = group["lr"]
                    values |= {f"{name} {k}": whole(v) for k, v in optimizer.state.get(parameter, {}).items()}
    return dict(sorted(values.items()))
