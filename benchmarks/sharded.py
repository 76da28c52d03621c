"""A restore under another layout beside `dcp.load`, and the memory of an export."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import ckptd

from . import harness, serving


def _start(tiny: bool, tensor_parallel: int) -> dict:
    # Ranks that hold replicas must hold equal ones.
    torch.manual_seed(0)
    model = harness.gpt2(tiny)
    shape = dist.get_world_size() // tensor_parallel, tensor_parallel
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    for block in model.transformer.h:
        if tensor_parallel > 1:
            # Megatron's split. GPT-2's Conv1D layers keep their inputs in dimension 0.
            for layer, dim in (
                (block.attn.c_attn, 1),
                (block.attn.c_proj, 0),
                (block.mlp.c_fc, 1),
                (block.mlp.c_proj, 0),
            ):
                split = distribute_tensor(layer.weight.detach(), mesh["tensor"], [Shard(dim)], src_data_rank=None)
                layer.weight = torch.nn.Parameter(split)
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.to_local().normal_()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def _as_dcp(state: dict) -> dict:
    return dict(zip(state, get_state_dict(*state.values()), strict=True))


def _rank(rank: int, ranks: int, task: str, folder: Path, address: str, repeats: int, tiny: bool) -> None:
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group-{task}-{ranks}", rank=rank, world_size=ranks)
    state = _start(tiny, 2 if task == "save" else 1)

    def with_dcp() -> None:
        dcp.load(wanted := _as_dcp(state), checkpoint_id=folder / "dcp")
        set_state_dict(*state.values(), model_state_dict=wanted["model"], optim_state_dict=wanted["optimizer"])

    def with_ckptd() -> None:
        with ckptd.Checkpointer("run", address=address) as ckpt:
            if ckpt.restore(state).source != "store":
                raise RuntimeError("the restore did not read from the folder")

    if task == "save":
        dcp.save(_as_dcp(state), checkpoint_id=folder / "dcp")
        with ckptd.Checkpointer("run", address=address) as ckpt:
            ckpt.save(1, state)
    else:
        prepared = _as_dcp(state)
        loaders = {
            "dcp.load": lambda: dcp.load(prepared, checkpoint_id=folder / "dcp"),
            "dcp.load, with get_state_dict and set_state_dict": with_dcp,
            "ckptd, from the folder": with_ckptd,
        }
        seconds = defaultdict(list)
        for turn in range(1 + repeats):
            for name, load in loaders.items():
                dist.barrier()
                took = harness.timed(lambda load=load: (load(), dist.barrier()))
                seconds[name] += [took] if turn else []
        if rank == 0:
            (folder / "seconds.json").write_text(json.dumps(seconds))
    dist.destroy_process_group()


def _export(folder: Path, keys: list[str], largest: int) -> None:
    command = [sys.executable, "-m", "ckptd_service"]
    with serving.sidecar(folder / "store", at_home=True) as sidecar:
        rows = []
        for key in keys:
            arguments = ["export", "run", "latest", folder / key, "--key", key, "--store", folder / "store", "--json"]
            with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE) as process:
                peak = 0
                # Polled, as the figure that wait4 reports starts from this process's own.
                with contextlib.suppress(StopIteration, OSError):
                    while process.poll() is None:
                        peak = harness.peak_memory(process.pid)
                        time.sleep(0.01)
                written = json.load(process.stdout)["nbytes"]
            peaks = [written, peak, harness.peak_memory(sidecar.pid), largest]
            rows.append([key, *(f"{size / 1e6:.0f}" for size in peaks)])
    headings = ["key", "written, MB", "the command's peak, MB", "its sidecar's peak, MB", "largest tensor, MB"]
    harness.table("Memory of a safetensors export of the 2x2 checkpoint", headings, rows)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    with serving.sidecar(folder / "store") as sidecar:
        harness.on_ranks(4, _rank, 4, "save", folder, sidecar.address, repeats, tiny)
    with serving.sidecar(folder / "store") as sidecar:
        for ranks in (3,) if tiny else (4, 3):
            harness.on_ranks(ranks, _rank, ranks, "restore", folder, sidecar.address, repeats, tiny)
            seconds = json.loads((folder / "seconds.json").read_text())
            harness.timings(f"Restore of a 2x2 checkpoint on {ranks} FSDP2 ranks", seconds, "dcp.load")
    with torch.device("meta"):
        largest = max(parameter.nbytes for parameter in harness.gpt2(tiny).parameters())
    _export(folder, ["model"] if tiny else ["model", "optimizer"], largest)
