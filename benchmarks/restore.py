"""How long a restore takes with files in the page cache: in a new process, and with all memory warm."""

import logging
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from transformers import GPT2Config, GPT2LMHeadModel

import ckptd

from . import harness, peers, serving

WARM_UP = 2


def _fresh_state(config: GPT2Config) -> dict:
    """As a trainer has it before it resumes: a model in memory, and an optimizer that has never stepped."""
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    model.to_empty(device="cpu").tie_weights()
    for tensor in model.state_dict().values():
        tensor.zero_()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def _load(how: str, where: str, source: str, config: GPT2Config) -> float:
    warnings.simplefilter("ignore")
    logging.getLogger("ckptd").setLevel(logging.WARNING)
    state = _fresh_state(config) if how != "torch" else {}
    if how == "dcp":
        state["optimizer"] = harness.stepped_adamw(state["model"])
    began = time.perf_counter()
    if how == "torch":
        state = torch.load(where)
    elif how == "dcp":
        dcp.load(harness.plain(state), checkpoint_id=where)
    elif (found := ckptd.Checkpointer("run", address=where, transport=how).restore(state).source) != source:
        raise RuntimeError(f"the restore read from {found}, not {source}")
    return time.perf_counter() - began


def _warm(file: Path, address: str, state: dict, repeats: int) -> dict[str, list[float]]:
    """Again and again in this process, so that no method waits for memory that has never been touched."""

    def load_mapped() -> None:
        for key, saved in torch.load(file, mmap=True).items():
            for live, tensor in zip(*map(harness.tensors_of, ({key: state[key]}, {key: saved})), strict=True):
                live.copy_(tensor)

    copy, seconds = peers.warm_copy(state), defaultdict(list)
    with ckptd.Checkpointer("run", address=address) as ckpt:
        methods = {
            "warm copy": lambda: copy(0),
            "torch.load": lambda: torch.load(file),
            "torch.load, mapped and copied": load_mapped,
            "ckptd, from memory": lambda: ckpt.restore(state),
        }
        for _ in range(WARM_UP + repeats):
            for name, method in methods.items():
                # The first call frees the pages that the second then finds warm.
                method()
                seconds[name].append(harness.timed(method))
    return {name: some[WARM_UP:] for name, some in seconds.items()}


def run(folder: Path, repeats: int, tiny: bool) -> None:
    state = harness.training_state(tiny)
    torch.save(harness.plain(state), folder / "torch.pt")
    with warnings.catch_warnings(action="ignore"):
        dcp.save(harness.plain(state), checkpoint_id=folder / "dcp")
    seconds = defaultdict(list)
    with serving.sidecar(folder / "store") as warm, serving.sidecar(folder / "store") as cold:
        with ckptd.Checkpointer("run", address=warm.address) as ckpt:
            ckpt.save(1, state)
        harness.settle()
        loaders = {
            "torch.load": ("torch", str(folder / "torch.pt"), ""),
            "dcp.load": ("dcp", str(folder / "dcp"), ""),
            "ckptd, from memory": ("shm", warm.address, "memory"),
            "ckptd, from memory, stream": ("stream", warm.address, "memory"),
            "ckptd, from the folder": ("shm", cold.address, "store"),
        }
        for _ in range(repeats):
            for name, arguments in loaders.items():
                seconds[name].append(harness.in_new_process(_load, *arguments, state["model"].config))
        warmed = _warm(folder / "torch.pt", warm.address, state, 3 * repeats)
    harness.timings(f"Restore into warm memory: {harness.describe(state)}", warmed, "warm copy")
    harness.timings(f"Restore in a new process: {harness.describe(state)}", seconds, "torch.load")
