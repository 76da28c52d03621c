"""Score each checkpoint of finetune_gpt2.py, so that retention keeps the best.

    python examples/finetune_gpt2.py --keep-best &
    python examples/evaluate.py --text held-out.txt

While it runs it misses none, however slow it is: retention waits for it, and catches up as it moves on. If it is
started late, or again, it scores what retention has kept meanwhile.
"""

import argparse
import inspect
import textwrap
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ckptd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", default="gpt2")
    parser.add_argument("--store", help="a folder or s3://bucket/prefix (default: CKPTD_STORE, then ./checkpoints)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: a module of Python's own)")
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--timeout", default="10m", help="end when no checkpoint has come for this long")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else inspect.getsource(textwrap)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    model = batches = None
    with ckptd.Checkpointer(args.run, store=args.store, skip_unhealthy=True) as ckpt:
        for found in ckpt.follow(timeout=args.timeout):
            if "val_loss" in found.metrics:
                # It was scored before this script was last started.
                continue
            if model is None:
                name = found.metadata["model"]
                model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).to(device).eval()
                tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False)["input_ids"]
                batches = tokens.to(device).split(found.metadata["context"], dim=1)[: args.batches]
            ckpt.read({"model": model}, found, cast=True)
            with torch.no_grad():
                loss = torch.stack([model(batch, labels=batch).loss for batch in batches]).nanmean()
            ckpt.record(found, {"val_loss": loss})
            print(f"step {found.step}  val_loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
