"""TorchTitan's debug model, saving through ckptd. Kill it and start it again: it goes on where it was.

torchrun --standalone --nproc-per-node 2 examples/with_torchtitan.py --steps 20

In a job of your own, only the line that sets `config.checkpoint` is new.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import tokenizers
from torchtitan.models.llama3.config_registry import llama3_debugmodel

import ckptd.torchtitan


def make_config(scratch: Path):
    """With a made-up text and tokenizer, so that nothing is downloaded."""
    words, draw = [f"w{number}" for number in range(200)], random.Random(0)
    (scratch / "data").mkdir(parents=True)
    texts = [json.dumps({"text": " ".join(draw.choices(words, k=40))}) for _ in range(500)]
    (scratch / "data" / "train.json").write_text("\n".join(texts))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(scratch / "tokenizer.json"))
    (scratch / "tokenizer_config.json").write_text(json.dumps({"bos_token": "w0", "eos_token": "w1"}))

    config = llama3_debugmodel()
    config.hf_assets_path, config.dataloader.dataset_path = str(scratch), str(scratch / "data")
    config.training.seq_len, config.training.local_batch_size = 16, 2
    config.training.disable_cuda_graphs, config.parallelism.spmd_backend = True, "partial_dtensor"
    return config


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    with tempfile.TemporaryDirectory() as scratch:
        config = make_config(Path(scratch))
        config.training.steps = parser.parse_args().steps
        config.checkpoint = ckptd.torchtitan.CheckpointManager.Config(
            enable=True, run="torchtitan-example", interval=5, keep_latest_k=2, last_save_model_only=False
        )
        trainer = config.build()
        try:
            trainer.train()
        finally:
            trainer.close()
    print(f"done at step {trainer.step}")


if __name__ == "__main__":
    main()
