"""A small GPT in Megatron-Core, saving through ckptd. The second launch goes on under another split.

torchrun --standalone --nproc-per-node 2 examples/with_megatron.py --tensor-parallel 2 --steps 10
torchrun --standalone --nproc-per-node 2 examples/with_megatron.py --steps 20

Megatron's distributed optimizer needs Transformer Engine or Apex to load a checkpoint.
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import ckptd
import ckptd.megatron

LENGTH, BATCH = 8, 2


def build(tensor=1, pipeline=1, seed=0, vocabulary=64):
    parallel_state.initialize_model_parallel(tensor, pipeline)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        gated_linear_unit=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    model = Float16Module(config, GPTModel(config, get_gpt_layer_local_spec(), vocabulary, LENGTH, **ends).cuda())
    model = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)
    return model, get_megatron_optimizer(
        OptimizerConfig(lr=0.01, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True), [model]
    )


def train_step(model, optimizer, step):
    generator = torch.Generator().manual_seed(100 * step + parallel_state.get_data_parallel_rank())
    tokens = torch.randint(50, (BATCH, LENGTH), generator=generator).cuda()

    def forward(_, model):
        positions = torch.arange(LENGTH).expand(BATCH, -1).cuda()
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
        return model(tokens, positions, mask, labels=tokens), lambda losses: (losses.mean(), {})

    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    optimizer.step()


def sharded_state_dict(model, optimizer, *, is_loading=False, sharding="fully_reshardable"):
    metadata = {"distrib_optim_sharding_type": sharding}
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": model.module.sharded_state_dict(metadata=metadata)}
    return state | {"optimizer": optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    args = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    model, optimizer = build(args.tensor_parallel)

    with ckptd.Checkpointer("megatron-example", keep_last=2) as ckpt:
        step = 0
        if loaded := ckptd.megatron.load(ckpt, sharded_state_dict(model, optimizer, is_loading=True)):
            model.module.load_state_dict(loaded["model"])
            optimizer.load_state_dict(loaded["optimizer"])
            step = loaded["iteration"]
        while step < args.steps:
            train_step(model, optimizer, step := step + 1)
            if step % 5 == 0:
                ckptd.megatron.save(ckpt, step, sharded_state_dict(model, optimizer) | {"iteration": step})
    dist.destroy_process_group()
    print(f"done at step {step}")


if __name__ == "__main__":
    main()
