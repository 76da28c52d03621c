"""The Hugging Face Trainer with ckptd. Stop it at any time and start it again.

python examples/with_huggingface.py
torchrun --standalone --nproc-per-node 2 examples/with_huggingface.py --fsdp    # or --zero 3
ckptd export huggingface-example latest model
"""

import argparse
import os

import tokenizers
import torch
import transformers

import ckptd

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--fsdp", action="store_true", help="shard with FSDP2, which needs GPUs")
parser.add_argument("--zero", type=int, choices=(1, 2, 3), help="shard with this stage of DeepSpeed's ZeRO")
given = parser.parse_args()

zero = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": given.zero, "reduce_bucket_size": 1e6}}
sharding = {"deepspeed": zero} if given.zero else {"fsdp": True} if given.fsdp else {}
args = transformers.TrainingArguments(
    "output",
    max_steps=given.steps,
    save_steps=5,
    save_total_limit=2,
    report_to=[],
    use_cpu=not torch.accelerator.is_available(),
    ddp_backend="gloo" if "RANK" in os.environ and not torch.accelerator.is_available() else None,
    **sharding,
)

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(100)}, "0"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()

sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
counting = [(torch.arange(32) + start) % 100 for start in range(200)]

trainer = ckptd.huggingface.Trainer(
    model,
    args,
    processing_class=transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="0", eos_token="0", pad_token="0"
    ),
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
    checkpointer=ckptd.Checkpointer("huggingface-example", overlap=True),
)
print(f"done at step {trainer.train(resume_from_checkpoint=True).global_step}")
