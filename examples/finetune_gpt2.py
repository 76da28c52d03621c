"""Fine-tune GPT-2 on a text file. Kill it at any moment; the same command goes on from the last save.

    pip install transformers
    python examples/finetune_gpt2.py --store s3://bucket/runs --text corpus.txt

For MinIO or another S3 look-alike, set AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", default="gpt2")
    parser.add_argument("--store", help="a folder or s3://bucket/prefix (default: CKPTD_STORE, then ./checkpoints)")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--keep-best", action="store_true", help="keep only the last two, and evaluate.py's best")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else "".join(topics.values())
    corpus = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
    if len(corpus) <= args.context:
        parser.error(f"the text has only {len(corpus)} tokens; lower --context or give a longer one")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)

    retention = {"keep_last": 2, "keep_best": "val_loss"} if args.keep_best else {}
    settings = {"model": args.model, "batch": args.batch, "context": args.context}
    with ckptd.Checkpointer(args.run, store=args.store, skip_unhealthy=True, **retention) as ckpt:
        state = {"model": model, "optimizer": optimizer, "warmup": warmup, "rng": ckptd.RNG(), "tokens": 0}
        found = ckpt.restore(state)
        ckpt.prepare(state)
        for step in range(found.step + 1 if found else 1, args.steps + 1):
            starts = torch.randint(len(corpus) - args.context, (args.batch, 1))
            batch = corpus[starts + torch.arange(args.context)].to(device)
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            warmup.step()
            state["tokens"] += batch.numel()
            note = ""
            if step % args.save_every == 0 or step == args.steps:
                began = time.perf_counter()
                tags = ["final"] if step == args.steps else []
                ckpt.save(step, state, metrics={"loss": loss}, tags=tags, metadata=settings)
                note = f"  saved in {(time.perf_counter() - began) * 1000:.0f} ms"
            print(f"step {step}  loss {loss.item():.6f}  tokens {state['tokens']}{note}", flush=True)


if __name__ == "__main__":
    main()
