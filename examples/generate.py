"""Generate text with the newest weights of finetune_gpt2.py, in bfloat16, while that goes on training.

    python examples/finetune_gpt2.py &
    python examples/generate.py --prompt "The with statement"

It reads no optimizer state, and holds only a few tensors at a time beside its own model. An inference server that
takes an iterator of names and tensors can be given `ckpt.tensors(...)` in the same way.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ckptd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", default="gpt2")
    parser.add_argument("--store", help="a folder or s3://bucket/prefix (default: CKPTD_STORE, then ./checkpoints)")
    parser.add_argument("--prompt", default="The with statement")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--timeout", default="10m", help="end when no checkpoint has come for this long")
    args = parser.parse_args()

    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    model = tokenizer = None
    with ckptd.Checkpointer(args.run, store=args.store, skip_unhealthy=True) as ckpt:
        for found in ckpt.follow(newest_only=True, timeout=args.timeout):
            if model is None:
                config = AutoConfig.from_pretrained(found.metadata["model"])
                model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
                tokenizer = AutoTokenizer.from_pretrained(found.metadata["model"])
            weights = model.state_dict()
            for name, tensor in ckpt.tensors(found, dtype=torch.bfloat16):
                weights[name].copy_(tensor)
            prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
            tokens = model.generate(**prompt, max_new_tokens=args.tokens, pad_token_id=tokenizer.eos_token_id)
            print(f"step {found.step}  {tokenizer.decode(tokens[0])!r}", flush=True)


if __name__ == "__main__":
    main()
