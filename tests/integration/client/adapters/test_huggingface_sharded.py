"""The real Trainer and TRL under FSDP and DeepSpeed, on CPU ranks."""

import json
import re
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl

import ckptd
import ckptd.huggingface as adapter
from support import on_cpu
from support.processes import FRAMEWORKS, cli, die, error_of, eventually, flip
from support.states import raw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
# By step. The best is neither the first nor the last.
SCORES = {2: 5.0, 4: 1.0, 6: 3.0}
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def base(seed=0):
    torch.manual_seed(seed)
    sizes = {"n_layer": 1, "n_embd": 18, "n_head": 2, "vocab_size": 51, "n_positions": 16}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.generation_config.max_new_tokens = 3
    return model


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(51)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", pad_token="w0", chat_template=TEMPLATE
    )


def settings(layout):
    if layout.startswith("zero"):
        zero = {"stage": int(layout[4]), "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 20}
        config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero, "bf16": {"enabled": "auto"}}
        if "zero1" in layout:
            config |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}
            config |= {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5, "warmup_max_lr": 0.01}}}
            return {"deepspeed": config, "warmup_steps": 5}
        return {"deepspeed": config, "bf16": layout == "zero2"}
    kind = "SHARDED_STATE_DICT" if "sharded" in layout else "FULL_STATE_DICT"
    config = {"version": 2 if "fsdp2" in layout else 1, "state_dict_type": kind, "sync_module_states": False}
    return {"fsdp": True, "fsdp_config": config | {"cpu_ram_efficient_loading": False}} if "fsdp" in layout else {}


def make(layout, folder, ckpt=None, *, seed=0, callbacks=(), **more):
    """`layout` is such as "fsdp2 sharded lora" or "zero3 sft"."""
    on_cpu.forget_accelerate()
    tokens = torch.randint(1, 51, (24, 8), generator=torch.Generator().manual_seed(0)).tolist()
    options = {"max_steps": 6, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 2, "bf16": False}
    options |= {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    options |= settings(layout) | more
    kind, config = transformers.Trainer, transformers.TrainingArguments
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    if "sft" in layout or "dpo" in layout:
        kind, config = (trl.SFTTrainer, trl.SFTConfig) if "sft" in layout else (trl.DPOTrainer, trl.DPOConfig)
        texts = [[" ".join(f" w{n}" for n in row[at : at + 2]) for at in (0, 2, 4)] for row in tokens]
        names = ("prompt", "completion") if "sft" in layout else ("prompt", "chosen", "rejected")
        rows = datasets.Dataset.from_list([dict(zip(names, row, strict=False)) for row in texts])
    args = config(str(folder), label_names=["labels"], **options)
    model = base(0 if "lora" in layout else seed)
    if "lora" in layout:
        torch.manual_seed(seed if "dpo" not in layout else 0)
        lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, r=2, modules_to_save=["ln_1"])
        model = peft.get_peft_model(model, lora)
    extra = {"checkpointer": ckpt} if ckpt else {}
    job = (type("Ours", (adapter.TrainerMixin, kind), {}) if ckpt else kind)(
        model=model,
        args=args,
        train_dataset=rows,
        eval_dataset=rows if args.eval_strategy != "no" else None,
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        **extra,
    )
    job.compute_metrics = lambda _: {"score": SCORES[job.state.global_step]}
    return job


def trained(job, *resume):
    job.train(*resume)
    return on_cpu.whole_weights(job.model)


class At(transformers.TrainerCallback):
    def __init__(self, step, call):
        self.step, self.call = step, call

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            self.call(model)


def unbroken_then_killed(address, folder, layout):
    on_cpu.accelerate_shards()
    report = {}
    note = At(4, lambda model: report.update(at_4=on_cpu.whole_weights(model)))
    report["end"] = trained(stock := make(layout, f"{folder}/stock", callbacks=[note]))
    assert stock.is_deepspeed_enabled == layout.startswith("zero")
    assert on_cpu.is_sharded(stock.model) == layout.startswith(("fsdp", "zero3"))
    Path(folder, f"report-{dist.get_rank()}").write_text(json.dumps(report))
    ckpt = ckptd.Checkpointer("run", address=address, overlap=True)

    def kill(_):
        eventually(lambda: any(c.step == 4 and c.status == "durable" for c in ckpt.checkpoints()))
        dist.barrier()
        die()

    make(layout, f"{folder}/old", ckpt, callbacks=[At(5, kill)]).train(True)


def every_way_on(address, folder, layout):
    on_cpu.accelerate_shards()
    ours = [ckptd.Checkpointer(run, address=address) for run in ("run", "moved")]
    return {
        "resumed": trained(make(layout, f"{folder}/new", ours[0], seed=1), True),
        "from the Trainer's files": trained(make(layout, f"{folder}/stock", ours[1], seed=1), True),
        "from an export": trained(make(layout, f"{folder}/back", seed=1), f"{folder}/export"),
    }


def opened(layout, folder):
    if "lora" in layout:
        model = peft.PeftModel.from_pretrained(base(), folder)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert model.generation_config.max_new_tokens == 3
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    saved = {name: p for name, p in model.named_parameters() if "lora" not in layout or ".default." in name}
    return {name: raw(parameter.float()).hex() for name, parameter in saved.items()}


# ZeRO 2 in bfloat16 resumes in the test of damage below, and Accelerate's tests export a whole model's sharded files.
LAYOUTS = ["ddp", "fsdp2 sft", "fsdp2 lora", "fsdp2 sharded lora", "fsdp1"]
LAYOUTS += ["zero1", "zero3 sft", "zero2 lora dpo", "zero3 lora"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_comes_from_files_survives_a_kill_and_goes_back(serve, embedded, launch, tmp_path, layout):
    sidecar = serve(store=embedded())
    first = launch(unbroken_then_killed, sidecar.address, tmp_path, layout, ranks=2)
    assert first.wait() != 0
    assert "SIGKILL" in first.output, first.output[-6000:]
    expected = json.loads((tmp_path / "report-0").read_text())
    assert not [p for p in (tmp_path / "old").rglob("*") if re.search("safetensors|optim|fsdp|global_step", p.name)]
    sidecar.restart(wipe=True)
    shutil.rmtree(tmp_path / "stock" / "checkpoint-6")
    done = cli("export", "run", 4, tmp_path / "export", "--format", "files", "--store", sidecar.store, preload=PRELOAD)
    assert done.returncode == 0, done.stderr
    served = opened(layout, tmp_path / "export")
    assert served and served == {name: expected["at_4"][name] for name in served}

    job = launch(every_way_on, sidecar.address, tmp_path, layout, ranks=2)
    for results in job.results():
        assert results == dict.fromkeys(results, expected["end"])
    assert "restored step 4 of run 'run' from store" in job.output
    assert [(c.step, c.world_size) for c in sidecar.client("moved").checkpoints()] == [(6, 2)]


def best_of(address, folder, layout):
    on_cpu.accelerate_shards()
    ranked = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score", "greater_is_better": False}
    ranked |= {"load_best_model_at_end": True, "save_total_limit": 1}
    at_4 = {}
    note = At(4, lambda model: at_4.update(on_cpu.whole_weights(model)))
    ckpt = ckptd.Checkpointer("run", address=address, overlap=True)
    return trained(make(layout, folder, ckpt, callbacks=[note], **ranked)) == at_4


@pytest.mark.parametrize("layout", ["fsdp2 lora", "zero3"])
def test_the_best_model_is_loaded_at_the_end(serve, launch, tmp_path, layout):
    sidecar = serve()
    assert launch(best_of, sidecar.address, tmp_path, layout, ranks=2).results() == [True, True]
    assert [(c.step, c.tags) for c in sidecar.client().checkpoints()] == [(4, ("best-model",)), (6, ())]


def optimizer_of(job):
    state = job.optimizer.state
    return [
        raw(getattr(v, "full_tensor", v.detach)()).hex()
        for p in job.model.parameters()
        for v in state.get(p, {}).values()
    ]


def saved_or_found(address, folder, layout, run, saves):
    """The weights and the optimizer's state at step 2."""
    on_cpu.accelerate_shards()
    seen = []

    class Look(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            seen.append([on_cpu.whole_weights(job.model), optimizer_of(job)])

        on_train_end = on_train_begin

    ckpt = ckptd.Checkpointer(run, address=address)
    options = {"max_steps": 2} if saves else {"max_steps": 3, "save_strategy": "no", "ignore_data_skip": True}
    (job := make(layout, folder, ckpt, seed=int(not saves), callbacks=[Look()], **options)).train(True)
    assert job.state.global_step == options["max_steps"]
    return seen[saves]


@pytest.mark.parametrize(("saver", "layout"), [("fsdp2", "fsdp2"), ("fsdp2", "ddp"), ("ddp lora", "fsdp2 lora")])
def test_a_job_resumes_on_another_number_of_ranks(shared_sidecar, launch, run, tmp_path, saver, layout):
    expected, _ = launch(saved_or_found, shared_sidecar.address, tmp_path, saver, run, True, ranks=2).results()
    assert (
        launch(saved_or_found, shared_sidecar.address, tmp_path, layout, run, False, ranks=3).results()
        == [expected] * 3
    )


def wide(address, folder, layout):
    on_cpu.accelerate_shards()
    ckpt = ckptd.Checkpointer("run", address=address)
    job = make(layout, folder, ckpt, callbacks=[At(step, lambda _: ckpt.flush()) for step in (4, 6)])
    job.model.resize_token_embeddings(80_000, mean_resizing=False)
    return trained(job, True), sum(getattr(p, "ds_numel", p.numel()) for p in job.model.parameters())


@pytest.mark.parametrize(("layout", "bytes_each"), [("fsdp2", 12), ("zero2", 14), ("zero3", 16)])
def test_each_rank_saves_its_share_and_damage_costs_one_checkpoint(serve, launch, tmp_path, layout, bytes_each):
    sidecar = serve()
    (expected, count), _ = launch(wide, sidecar.address, tmp_path, layout, ranks=2).results()
    _, _, last = sidecar.client().checkpoints()
    indexes = [path.read_text() for path in sidecar.run_folder("run").glob(f"data/{last.id}/[0-9]-*.json")]
    # A shard's tree comes after all of its tensors.
    sizes = [int(re.search(r'"tree": ?\[(\d+)', index)[1]) for index in indexes]
    assert sizes == [pytest.approx(count * bytes_each / 2, rel=0.1)] * 2

    sidecar.restart(wipe=True)
    flip(max(sidecar.run_folder("run").glob(f"data/{last.id}/*.pack"), key=lambda path: path.stat().st_size))
    job = launch(wide, sidecar.address, tmp_path, layout, ranks=2)
    assert [weights for weights, _ in job.results()] == [expected] * 2
    assert "restored step 4 of" in job.output


def refusals(address, folder, run):
    on_cpu.accelerate_shards()
    ckpt, said = ckptd.Checkpointer(run, address=address), {}
    said["fsdp1"] = error_of(lambda: make("fsdp1 lora", folder, ckpt))
    nvme = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": folder}}}
    said["nvme"] = error_of(lambda: make("zero3", folder, ckpt, deepspeed=nvme))
    args = make("fsdp2", folder).args
    prompted = peft.get_peft_model(base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    said["prompt"] = error_of(lambda: adapter.Trainer(prompted, args, checkpointer=ckpt))
    make("zero2", folder, ckpt, max_steps=2).train()
    said["no deepspeed"] = error_of(lambda: make("fsdp2", folder, ckpt).train(True))
    return said


def test_what_cannot_be_saved_is_refused_at_start_up(shared_sidecar, launch, run, tmp_path):
    for said in launch(refusals, shared_sidecar.address, tmp_path, run, ranks=2).results():
        assert '"version": 2' in said["fsdp1"]
        assert "Offload to the CPU" in said["nvme"]
        assert "PromptTuningConfig" in said["prompt"]
        assert "only DeepSpeed partitions" in said["no deepspeed"]
