"""Each story is told twice, with the Trainer's own folders and with ckptd, and must end the same."""

import signal

import peft
import pytest
import torch
import transformers

import ckptd
import ckptd.huggingface as adapter
from support.processes import cli
from support.states import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SCORES = {2: 5.0, 4: 1.0, 6: 3.0, 8: 2.0}
RANKED = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score", "greater_is_better": False}


class Crash(Exception):
    pass


class Watch(transformers.TrainerCallback):
    """Notes each step's rate, and raises each of `errors` once, before its step."""

    def __init__(self, errors):
        self.errors, self.rates = dict(errors), []

    def on_step_begin(self, args, state, control, optimizer, **_):
        if error := self.errors.pop(state.global_step, None):
            raise error() if callable(error) else error
        self.rates.append((state.global_step, float(optimizer.param_groups[0]["lr"])))


def out_of_memory():
    return RuntimeError("CUDA out of memory.")


def base(seed=0):
    torch.manual_seed(seed)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


class Files:
    def __init__(self, folder):
        self.folder = folder

    def trainer(self, *args, **options):
        return transformers.Trainer(*args, **options)

    def train(self, resume=None, *, model=None, errors=(), callbacks=(), scores=SCORES, **options):
        tokens = torch.randint(50, (24, 8), generator=torch.Generator().manual_seed(0))
        data = [{"input_ids": row, "labels": row} for row in tokens]
        settings = {"max_steps": 8, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 4}
        settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "label_names": ["labels"]}
        args = transformers.TrainingArguments(str(self.folder), **settings | options)
        watch, model = Watch(errors), model or base(bool(resume))
        job = self.trainer(model, args, train_dataset=data, eval_dataset=data[:2], callbacks=[watch, *callbacks])
        job.compute_metrics = lambda _: {"score": scores[job.state.global_step]}
        try:
            job.train(str(self.folder / resume) if isinstance(resume, str) else resume)
        except Crash:
            pass
        finally:
            self.end()
        assert not watch.errors
        return watch.rates, dict(model.state_dict()), job.state.best_metric

    def end(self):
        pass


class Run(Files):
    def __init__(self, folder, connect):
        self.folder, self.connect = folder, connect

    def trainer(self, *args, **options):
        self.ckpt = self.connect(overlap=True)
        return adapter.Trainer(*args, checkpointer=self.ckpt, **options)

    def end(self):
        self.ckpt.close()


@pytest.fixture
def both(connect, tmp_path):
    def tell(story, *, same_names=True):
        assert_same(ours := story(Run(tmp_path / "run", connect)), story(Files(tmp_path / "files")))
        names = {alias for found in connect().checkpoints() if not found.abandoned for alias in found.aliases}
        assert not same_names or names == {path.name for path in (tmp_path / "files").glob("checkpoint-*")}
        return ours

    return tell


OPTIONS = [
    {"save_total_limit": 2},
    {"save_only_model": True},
    {"save_strategy": "epoch", "per_device_train_batch_size": 8},
    {"gradient_accumulation_steps": 2, "ignore_data_skip": True},
    {"bf16": True, "lr_scheduler_type": "cosine", "warmup_steps": 3},
    {"optim": "adafactor"},
    {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", **RANKED},
    {"optim": "adamw_torch_8bit"},
    {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, **RANKED},
    {"load_best_model_at_end": True, "save_total_limit": 2, **RANKED},
    {"save_strategy": "best", **RANKED},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(map(str, next(iter(options.items())))))
def test_the_trainers_options(both, options):
    with torch.compiler.set_stance("force_eager"):
        _, (rates, *_) = both(lambda way: (way.train(errors={5: Crash}, **options), way.train(True, **options)))
    assert 0 < rates[0][0] <= 5


def test_early_stopping_remembers_its_patience(both):
    def train(way, *args, **more):
        options = RANKED | {"restore_callback_states_from_checkpoint": True, "max_steps": 12}
        return way.train(*args, callbacks=[transformers.EarlyStoppingCallback(2)], **options | more)

    assert both(lambda way: (train(way, errors={7: Crash}), train(way, True)))[1][0][-1][0] == 7


def test_a_retry_after_a_resume_keeps_the_schedule(both):
    def story(way):
        way.train(errors={5: Crash})
        return way.train(True, errors={5: out_of_memory}, auto_find_batch_size=True)

    assert both(story)[0][:3] == [(4, 0.005), (4, 0.005), (5, 0.00375)]


@pytest.mark.parametrize("resumes", [False, True])
def test_a_retry_after_two_saves(both, resumes):
    def story(way):
        options = RANKED | {"load_best_model_at_end": True}
        if resumes:
            way.train(errors={3: Crash}, **options)
        return way.train(resumes, errors={7: out_of_memory}, auto_find_batch_size=True, **options)

    assert [step for step, _ in both(story)[0]] == [*range(2 * resumes, 7), *range(2 * resumes, 8)]


def test_after_going_back_the_best_is_not_an_abandoned_one(both):
    def story(way):
        options = RANKED | {"load_best_model_at_end": True}
        way.train(**options)
        return way.train("checkpoint-2", scores=dict.fromkeys(SCORES, 9.0), **options)

    assert both(story)[2] == SCORES[2]


def test_a_save_on_sigterm(both, tmp_path):
    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                # What the handler's timer does, without its three seconds.
                signal.getsignal(signal.SIGTERM).__self__._enable_checkpoint()

    def story(way):
        return way.train(callbacks=[Preempt()], enable_jit_checkpoint=True), way.train(True)

    before = signal.getsignal(signal.SIGTERM)
    try:
        assert both(story)[1][0][0][0] in (2, 3)
    finally:
        signal.signal(signal.SIGTERM, before)


def with_adapters(seed, *names, active="default"):
    def config():
        return peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, r=2, init_lora_weights=False)

    model = base()
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config())
    for name in names:
        model.add_adapter(name, config())
    model.set_adapter(active)
    return model


@pytest.mark.parametrize(("names", "active"), [(["second"], "default"), (["second"], "second"), ([], "default")])
def test_every_adapter_is_restored(both, shared_sidecar, embedded, run, tmp_path, names, active):
    def story(way):
        first = way.train(model=with_adapters(0, "second", active=active), errors={5: Crash})
        return first, way.train(True, model=with_adapters(1, *names, active=active))

    final = both(story)[1][1]
    done = cli("export", run, "latest", tmp_path / "out", "--store", embedded(shared_sidecar.store))
    assert done.returncode == 0, done.stderr
    opened = peft.PeftModel.from_pretrained(base(), tmp_path / "out")
    opened.load_adapter(tmp_path / "out" / "second", "second")
    assert_same({key: opened.state_dict()[key] for key in final}, final)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.PromptEncoderConfig])
def test_a_learnt_prompt(both, kind):
    def model():
        return peft.get_peft_model(base(), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))

    both(lambda way: (way.train(model=model(), errors={5: Crash}), way.train(True, model=model())))


def test_weights_alone_are_no_place_to_resume_from(connect, tmp_path):
    with connect() as ckpt:
        ckpt.save(2, {"model": base()})
    with pytest.raises(ckptd.StateMismatch, match="pass it as resume_from_checkpoint"):
        Run(tmp_path, connect).train(True)


def test_no_checkpoint_stands_in_for_another_experiments(connect, tmp_path):
    Run(tmp_path / "ours", connect).train(max_steps=4)
    elsewhere = Run(tmp_path / "new", connect)
    with pytest.raises(ckptd.NotFound, match="resume_from_checkpoint='checkpoint-4'"):
        elsewhere.train("../theirs/checkpoint-4")
    assert elsewhere.train("../ours/checkpoint-4")[0][0][0] == 4
