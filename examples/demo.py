"""Train a small transformer, SIGKILL it, resume it from memory, and check that nothing changed.

python examples/demo.py
"""

import hashlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import ckptd

STEPS, SAVE_EVERY, KILL_AFTER = 40, 5, 23
CONTEXT, WIDTH = 64, 256


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True) for _ in range(6)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(text) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def train(folder: Path, run: str) -> None:
    # The language reference that ships with Python, a byte at a time.
    corpus = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    with ckptd.Checkpointer(run, store=folder / "store") as ckpt:
        state = {"model": model, "optimizer": optimizer, "rng": ckptd.RNG()}
        found = ckpt.restore(state)
        ckpt.prepare(state)
        for step in range(found.step + 1 if found else 1, STEPS + 1):
            batch = corpus[torch.randint(len(corpus) - CONTEXT, (4, 1)) + torch.arange(CONTEXT + 1)]
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            timings = {}
            if step % SAVE_EVERY == 0:
                began = time.perf_counter()
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "torch.pt")
                between = time.perf_counter()
                ckpt.save(step, state, metrics={"loss": loss})
                timings = {"torch": between - began, "ckptd": time.perf_counter() - between}
            report(step=step, loss=loss.item(), **timings)

    moments = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    data = b"".join(tensor.detach().numpy().tobytes() for tensor in [*model.parameters(), *moments])
    report(digest=hashlib.sha256(data).hexdigest()[:16], nbytes=len(data), source=found and found.source)


def follow(folder: Path, run: str, kill_after: int | None = None) -> list[dict]:
    """Run a trainer in a process of its own, and show its saves."""
    reports = []
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CKPTD_")}
    command = [sys.executable, __file__, str(folder), run]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment | {"CKPTD_IDLE_EXIT": "10m"}) as trainer:
        for line in trainer.stdout:
            reports.append(last := json.loads(line))
            if "ckptd" in last:
                print(f"   step {last['step']:>2}  loss {last['loss']:.4f}  saved", flush=True)
            if kill_after and last.get("step") == kill_after:
                trainer.kill()
                print(f"   step {kill_after}  SIGKILL", flush=True)
                return reports
    if trainer.returncode:
        sys.exit("The trainer failed.")
    return reports


def stop_sidecar(store: Path) -> None:
    """It would leave by itself after ten minutes."""
    command = [sys.executable, "-m", "ckptd_service", "status", "--address", "", "--store", str(store), "--json"]
    status = subprocess.run(command, capture_output=True, check=False)
    if status.returncode == 0:
        sidecar = json.loads(status.stdout)
        os.kill(sidecar["pid"], signal.SIGTERM)
        deadline = time.monotonic() + 30
        while os.path.exists(sidecar["buffer"]["folder"]) and time.monotonic() < deadline:
            time.sleep(0.05)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ckptd-demo-") as name:
        folder = Path(name)
        try:
            print("1. Train, and kill the trainer part-way.", flush=True)
            killed = follow(folder, "interrupted", KILL_AFTER)
            print("2. Start the same script again.", flush=True)
            resumed = follow(folder, "interrupted")
            print("3. For comparison, train without a break.", flush=True)
            unbroken = follow(folder, "unbroken")
        finally:
            stop_sidecar(folder / "store")

    saves = [report for report in killed + resumed + unbroken if "ckptd" in report]
    ours, theirs = (statistics.median(save[kind] for save in saves) * 1000 for kind in ("ckptd", "torch"))
    same = resumed[-1]["digest"] == unbroken[-1]["digest"]
    print(f"\nSHA-256 of the weights and the optimizer's state after {STEPS} steps")
    print(f"   {'resumed from ' + str(resumed[-1]['source']):<21}{resumed[-1]['digest']}")
    print(f"   {'uninterrupted':<21}{unbroken[-1]['digest']}   {'identical' if same else 'DIFFERENT'}")
    print(f"Stall per save of {unbroken[-1]['nbytes'] / 1e6:.0f} MB, median of {len(saves)}")
    print(f"   {'ckptd':<21}{ours:.1f} ms\n   {'torch.save':<21}{theirs:.1f} ms")
    sys.exit(0 if same else 1)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(Path(sys.argv[1]), sys.argv[2])
    else:
        main()
