"""What incremental flushes and compression save, on real GPT-2 weights, and what they do to the stall."""

import contextlib
from collections import defaultdict
from pathlib import Path

import peft
import torch

import ckptd

from . import harness, serving


def _lora(address: str, tiny: bool) -> None:
    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(harness.pretrained_gpt2(tiny), config)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    rows = []
    with ckptd.Checkpointer("lora", address=address, keep_last=2) as ckpt:
        for step in range(1, 6):
            tokens = torch.randint(1000, (1, 32))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            saved = ckpt.save(step, {"model": model, "optimizer": optimizer}).wait()
            added = saved.stored_bytes
            rows.append([step, f"{saved.nbytes / 1e6:.0f}", f"{added / 1e6:.1f}", f"{added / saved.nbytes:.2%}"])
    harness.table("LoRA of rank 8 on a frozen base, with AdamW", ["save", "state, MB", "added, MB", "share"], rows)


def _compression(address: str, tiny: bool) -> None:
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        state, seconds = {"model": harness.pretrained_gpt2(tiny).to(dtype)}, {}
        for compress in (False, True):
            with ckptd.Checkpointer(f"{dtype}-{compress}", address=address, compress=compress) as ckpt:
                ckpt.prepare(state)
                seconds[compress] = harness.timed(lambda ckpt=ckpt, state=state: ckpt.save(1, state).wait())
                saved = ckpt.get()
        ratio = saved.stored_bytes / saved.nbytes
        rows.append(
            [dtype, f"{saved.nbytes / 1e6:.0f}", f"{ratio:.3f}", f"{seconds[False]:.1f}", f"{seconds[True]:.1f}"]
        )
    harness.table("Compression", ["", "state, MB", "stored share", "to durable, s", "compressed, s"], rows)


def _stall(address: str, repeats: int, tiny: bool) -> None:
    changing, frozen = {"model": harness.pretrained_gpt2(tiny)}, {"model": harness.pretrained_gpt2(tiny)}
    cases = {"all changed": (changing, False), "nothing changed": (frozen, False), "compressed": (changing, True)}
    stalls = defaultdict(list)
    with contextlib.ExitStack() as stack:
        clients = {}
        for name, (state, compress) in cases.items():
            clients[name] = stack.enter_context(
                ckptd.Checkpointer(name, address=address, compress=compress, keep_last=1)
            )
            clients[name].prepare(state)
        for step in range(2 + repeats):
            for name, (state, _) in cases.items():
                with torch.no_grad():
                    for parameter in state["model"].parameters():
                        parameter.mul_(1.001 if state is changing else 1)
                took = harness.timed(lambda name=name, step=step, state=state: clients[name].save(step, state))
                clients[name].flush()
                harness.settle()
                stalls[name] += [took] if step >= 2 else []
    harness.timings("Stall, by what the flush does", stalls, "all changed")


def run(folder: Path, repeats: int, tiny: bool) -> None:
    with serving.sidecar(folder / "store") as sidecar:
        _lora(sidecar.address, tiny)
        _compression(sidecar.address, tiny)
        _stall(sidecar.address, repeats, tiny)
