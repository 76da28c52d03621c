"""The Hugging Face Trainer with ckptd. Stop it at any time and start it again.

python examples/with_huggingface.py
ckptd export huggingface-example latest model
"""

import argparse

import torch
import transformers

import ckptd

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50)
steps = parser.parse_args().steps

sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
counting = [(torch.arange(32) + start) % 100 for start in range(200)]

trainer = ckptd.huggingface.Trainer(
    model,
    transformers.TrainingArguments("output", max_steps=steps, save_steps=5, save_total_limit=2, report_to=[]),
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
    checkpointer=ckptd.Checkpointer("huggingface-example", overlap=True),
)
print(f"done at step {trainer.train(resume_from_checkpoint=True).global_step}")
