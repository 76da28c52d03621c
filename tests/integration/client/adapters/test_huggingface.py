"""The Hugging Face adapter, with the real Trainer."""

import os

import peft
import pytest
import torch
import transformers

import ckptd
import ckptd.huggingface as adapter
from support.processes import FRAMEWORKS, cli, die, eventually
from support.states import raw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
# By step. The best is neither the first nor the last.
SCORES = {2: 5.0, 4: 1.0, 6: 3.0, 8: 2.0, 10: 4.0}


def base():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def make(kind, folder, lora=False, callbacks=(), best=False, batch=2, **options):
    model = base()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, r=2))
    tokens = torch.randint(50, (24, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    ranking = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=10,
        save_steps=2,
        save_total_limit=2,
        learning_rate=0.01,
        per_device_train_batch_size=batch,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        label_names=["labels"],
        **(ranking | {"metric_for_best_model": "score", "greater_is_better": False} if best else {}),
    )
    job = kind(model, args, train_dataset=data, eval_dataset=data[:2], callbacks=list(callbacks), **options)
    job.compute_metrics = lambda _: {"score": SCORES[job.state.global_step]}
    return job


def weights(model):
    return {name: raw(parameter).hex() for name, parameter in model.named_parameters()}


class KillAt(transformers.TrainerCallback):
    def __init__(self, step, ckpt):
        self.step, self.ckpt = step, ckpt

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            eventually(lambda: self.ckpt.get().step == self.step - 1)
            die()


def unbroken_then_killed(address, folder, lora):
    (stock := make(transformers.Trainer, f"{folder}/stock", lora)).train()
    torch.save(weights(stock.model), f"{folder}/report-{os.environ.get('RANK', '0')}")
    ckpt = ckptd.Checkpointer("run", address=address)
    make(adapter.Trainer, f"{folder}/old", lora, [KillAt(5, ckpt)], checkpointer=ckpt).train(True)


def resumed(address, folder, lora, saves):
    job = make(adapter.Trainer, folder, lora, checkpointer=ckptd.Checkpointer("run", address=address))
    if not saves:
        job.args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
    job.train(resume_from_checkpoint=True)
    return weights(job.model)


def test_a_killed_lora_job_resumes_on_a_fresh_node(serve, embedded, launch, tmp_path):
    """test_huggingface_sharded.py has the same for a whole model."""
    sidecar, ranks, lora = serve(store=embedded()), 2, True
    first = launch(unbroken_then_killed, sidecar.address, tmp_path, lora, ranks=ranks)
    assert first.wait() != 0
    assert "SIGKILL" in first.output, first.output[-6000:]
    expected = torch.load(tmp_path / "report-0")
    assert not [path for path in (tmp_path / "old").rglob("*") if path.suffix == ".safetensors" or "optim" in path.name]
    for source, saves in (("memory", False), ("store", True)):
        job = launch(resumed, sidecar.address, tmp_path / source, lora, saves, ranks=ranks)
        assert job.results() == [expected] * ranks
        assert f"restored step 4 of run 'run' from {source}" in job.output
        sidecar.restart(wipe=True)
    assert [c.aliases for c in sidecar.client().checkpoints()] == [("checkpoint-8",), ("checkpoint-10",)]

    done = cli("export", "run", "checkpoint-10", tmp_path / "out", "--store", sidecar.store)
    assert done.returncode == 0, done.stderr
    assert weights(peft.PeftModel.from_pretrained(base(), tmp_path / "out")) == expected

    # One process takes over from two, with as many samples in a step.
    job = make(adapter.Trainer, tmp_path, lora, batch=2 * ranks, checkpointer=sidecar.client())
    assert job.train("checkpoint-8").global_step == 10


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 6


@pytest.mark.parametrize("lora", [False, True])
def test_the_best_model_survives_the_limit_a_pace_and_a_restart(connect, tmp_path, lora):
    (stock := make(transformers.Trainer, tmp_path / "stock", lora, best=True)).train()
    options = {"persist_every": 3600, "overlap": True}
    make(adapter.Trainer, tmp_path / "a", lora, [Stop()], best=True, checkpointer=connect(**options)).train(True)
    job = make(adapter.Trainer, tmp_path / "b", lora, best=True, checkpointer=connect(**options))
    job.train(True)
    assert weights(job.model) == weights(stock.model)
    with pytest.raises(ckptd.RunExists, match="already saved"):
        job.train()
    left = connect().checkpoints()
    assert [(c.step, c.tags, c.metrics["eval_score"]) for c in left] == [(4, ("best-model",), 1.0), (10, (), 4.0)]


def test_the_limit_does_not_delete_what_keep_best_keeps(connect, tmp_path):
    ckpt = connect(keep_best=ckptd.Best("eval_score", mode="min", pending=0))
    job = make(adapter.Trainer, tmp_path, best=True, checkpointer=ckpt)
    job.args.load_best_model_at_end, job.args.metric_for_best_model = False, None
    job.train()
    assert [(c.step, c.tags) for c in ckpt.checkpoints()] == [(4, ()), (8, ()), (10, ())]


class Diverge(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 5:
            model.transformer.ln_f.bias.data[0] = torch.nan


def test_the_last_healthy_checkpoint_outlasts_the_limit_and_is_resumed_from(connect, tmp_path):
    (stock := make(transformers.Trainer, tmp_path / "stock")).train()
    make(adapter.Trainer, tmp_path / "a", callbacks=[Diverge()], checkpointer=connect()).train()
    left = [(c.step, c.health) for c in connect().checkpoints()]
    assert left == [(2, "ok"), (4, "ok"), (8, "suspect"), (10, "suspect")]
    (job := make(adapter.Trainer, tmp_path / "a", checkpointer=connect(skip_unhealthy=True))).train(True)
    assert (weights(job.model), connect().get().health) == (weights(stock.model), "ok")


def test_a_job_that_saved_to_files_goes_on(connect, tmp_path):
    (stock := make(transformers.Trainer, tmp_path / "whole")).train()
    make(transformers.Trainer, tmp_path / "half", callbacks=[Stop()]).train()
    job = make(adapter.Trainer, tmp_path / "half", checkpointer=connect(persist_every=3600))
    job.train("True")
    assert weights(job.model) == weights(stock.model)
    assert [(c.step, c.status) for c in connect().checkpoints()] == [(8, "durable"), (10, "durable")]


def test_mistakes_show_at_start_up(shared_sidecar, connect, run, tmp_path, monkeypatch):
    connect().save(1, {}).wait()
    with pytest.raises(ckptd.RunExists, match="Pass resume_from_checkpoint=True"):
        make(adapter.Trainer, tmp_path, checkpointer=shared_sidecar.client(run)).train()
    with pytest.raises(ckptd.NotFound, match="checkpoint-7"):
        make(adapter.Trainer, tmp_path, checkpointer=connect()).train(f"{tmp_path}/checkpoint-7")
    with pytest.raises(TypeError, match="must come first"):
        make(type("Wrong", (transformers.Trainer, adapter.TrainerMixin), {}), tmp_path, checkpointer=connect())
    monkeypatch.delattr(transformers.Trainer, "_load_best_model")
    with pytest.raises(ckptd.CkptdError, match=r"transformers .* lacks Trainer._load_best_model"):
        make(adapter.Trainer, tmp_path, checkpointer=connect())
