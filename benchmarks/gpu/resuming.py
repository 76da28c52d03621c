"""Checks that a resumed job goes on bit for bit."""

import logging
import os

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.utils.data import DataLoader, TensorDataset

import ckptd

from .trial import Skipped, Trial, expect, holds, snapshot

_WIDTH, _BATCH, _SAVED, _STEPS = 256, 16, 3, 6


def _model(seed: int, device: torch.device) -> nn.Module:
    torch.manual_seed(seed)
    layers = [nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Dropout(0.3)) for _ in range(4)]
    return nn.Sequential(*layers).to(device)


def _train(model: nn.Module, device: torch.device, address: str, run: str, **options: bool) -> list[torch.Tensor]:
    """From the run's checkpoint, if there is one. Returns the state at the end."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
    state = {"model": model, "optimizer": optimizer}
    data = torch.rand(_STEPS * _BATCH, _WIDTH, generator=torch.Generator().manual_seed(0))
    with ckptd.Checkpointer(run, address=address, overlap=True, timeout=90) as ckpt:
        found = ckpt.restore(state | {"rng": ckptd.RNG()})
        first = found.step if found else 0
        ckpt.prepare(state)
        # With a generator of its own, as it would otherwise draw from the one that dropout uses on a CPU.
        workers = {"num_workers": 2, "multiprocessing_context": "fork", "pin_memory": device.type == "cuda"}
        loader = DataLoader(TensorDataset(data[first * _BATCH :]), _BATCH, generator=torch.Generator(), **workers)
        for step, (batch,) in enumerate(loader, first + 1):
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(batch.to(device, non_blocking=True)).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step <= _SAVED:
                ckpt.save(step, state | {"rng": ckptd.RNG()}, metrics={"loss": loss})
    return snapshot(state)


def _compare(whole: list[torch.Tensor], resumed: list[torch.Tensor]) -> None:
    expect(holds({"all": resumed}, whole), "the resumed job ends with another state")


def _resume_on(trial: Trial, device: torch.device) -> None:
    with trial.sidecar(64 << 20) as address:
        _compare(*(_train(_model(seed, device), device, address, "run", fused=True) for seed in (1, 2)))


def exact_resume(trial: Trial) -> str:
    _resume_on(trial, trial.device)
    return "exact, with dropout, bf16, fused AdamW and 2 DataLoader workers"


def resume_on_another_gpu(trial: Trial) -> str:
    if trial.device.type != "cuda" or torch.cuda.device_count() < 2:
        raise Skipped("it needs two GPUs")
    _resume_on(trial, device := torch.device("cuda", torch.cuda.device_count() - 1))
    return f"exact on {device}, without set_device"


def _rank(rank: int, ranks: int, trial: Trial, address: str, offload: bool) -> None:
    logging.getLogger("ckptd").setLevel(logging.WARNING)
    on_gpu = trial.device.type == "cuda"
    device = torch.device("cuda", rank) if on_gpu else trial.device
    if on_gpu:
        torch.cuda.set_device(device)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group("nccl" if on_gpu else "gloo", f"file://{trial.folder}/group", world_size=ranks, rank=rank)
    mesh, ends = init_device_mesh(device.type, (ranks,)), []
    for seed in (1, 2):
        model = _model(seed, device)
        for module in (*model, model):
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy())
        ends.append(_train(model, device, address, "run"))
    _compare(*ends)
    dist.destroy_process_group()


def _fsdp2(trial: Trial, *, offload: bool) -> str:
    on_gpu = trial.device.type == "cuda"
    ranks = min(2, torch.cuda.device_count()) if on_gpu else 2
    with trial.sidecar(64 << 20) as address:
        torch.multiprocessing.spawn(_rank, (ranks, trial, address, offload), nprocs=ranks)
    return f"exact on {ranks} {'NCCL' if on_gpu else 'gloo'} rank{'s' * (ranks > 1)}"


def fsdp2(trial: Trial) -> str:
    return _fsdp2(trial, offload=False)


def fsdp2_with_offload(trial: Trial) -> str:
    trial.need_gpu()
    return _fsdp2(trial, offload=True)
