"""A tiny job for each trainer and callback of transformers, TRL and sentence-transformers that runs offline on a CPU.

A case is a function that returns a trainer. It gets `build`, which makes a trainer's class with or without ckptd.
All paths are relative, so that the files of both ways can be compared byte for byte.
"""

import contextlib
import functools
import os
import signal
from pathlib import Path

import datasets
import huggingface_hub.constants
import mlflow.pyfunc
import mlflow.store.tracking.file_store
import peft
import sentence_transformers as st
import tokenizers
import torch
import torch.utils.tensorboard
import transformers
import trl
from sentence_transformers.multi_vector_encoder import losses as multi_vector_losses
from sentence_transformers.multi_vector_encoder.scoring import colbert_scores
from transformers import BertForMaskedLM, LlamaForCausalLM, LlamaForSequenceClassification, PreTrainedTokenizerFast
from trl.experimental import (
    bema_for_ref_model,
    cpo,
    distillation,
    gkd,
    gmpo,
    gold,
    iw_opd,
    kto,
    online_dpo,
    orpo,
    sdft,
    sdpo,
)

# The model cards would ask the Hub about these models.
huggingface_hub.constants.HF_HUB_OFFLINE = True
# For each artifact MLflow would start a Python to see which packages it imports, which takes seconds.
mlflow.models.infer_pip_requirements = lambda *args, **kwargs: []

WORDS = ["<pad>", "<eos>", "<unk>", "<mask>", *(f" {letter}" for letter in "abcdefghijkl")]
CAUSAL, SCORER, ENCODER = "../models/causal", "../models/scorer", "../models/encoder"
SETTINGS = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
SETTINGS |= {"learning_rate": 0.01, "use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
SETTINGS |= {"activation_checkpointing": False}
# With two saves before the kill.
LONGER = {"max_steps": 6}
EVALUATED = LONGER | {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
# The highest loss counts as the best, so that the best is an early checkpoint, which a new node does not have.
RANKED = EVALUATED | {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
SAMPLED = {"max_completion_length": 3, "num_generations": 2}


def tokenizer():
    """GOLD takes only one that works on bytes, where a space is written "Ġ"."""
    vocabulary = {word.replace(" ", "Ġ"): number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer, words.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    special = dict(zip(("pad_token", "eos_token", "unk_token", "mask_token"), WORDS, strict=False))
    template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, model_max_length=32, **special)


def write_models():
    """They stand for what a job downloads. TRL reads its reference models from there again."""
    sizes = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}
    llama = functools.partial(transformers.LlamaConfig, **sizes, bos_token_id=None, eos_token_id=1)
    torch.manual_seed(0)
    for folder, model in {
        CAUSAL: LlamaForCausalLM(llama(attention_dropout=0.1)),
        SCORER: LlamaForSequenceClassification(llama(num_labels=1)),
        ENCODER: BertForMaskedLM(transformers.BertConfig(**sizes)),
    }.items():
        model.save_pretrained(folder)
        tokenizer().save_pretrained(folder)


def causal():
    return transformers.AutoModelForCausalLM.from_pretrained(CAUSAL)


def teacher():
    return LlamaForCausalLM(transformers.AutoConfig.from_pretrained(CAUSAL))


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def rows(*columns, **given):
    """Sixteen rows, with three random words in each of `columns`."""
    drawn = torch.randint(4, len(WORDS), (len(columns), 16, 3), generator=torch.Generator().manual_seed(0)).tolist()
    texts = [["".join(WORDS[n] for n in row) for row in column] for column in drawn]
    return datasets.Dataset.from_dict(dict(zip(columns, texts, strict=True)) | given)


def chats():
    roles = ("user", "assistant")
    return rows(messages=[[{"role": role, "content": row[role]} for role in roles] for row in rows(*roles)])


def tokens():
    drawn = torch.randint(len(WORDS), (16, 4), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in drawn]


def reward(completions, **_):
    return [float(number % 2) for number in range(len(completions))]


def _plain(build, options=(), *, kind=transformers.Trainer, config=transformers.TrainingArguments, **parts):
    data = {"train_dataset": tokens(), "eval_dataset": tokens()[:2], "processing_class": tokenizer()}
    return build(kind, config, dict(options), model=causal(), **data | parts)


def _trl(build, module, name, data, options=(), **parts):
    config = getattr(module, f"{name}Config", None) or getattr(trl, f"{name}Config")
    parts = {"model": causal(), "train_dataset": data, "processing_class": tokenizer()} | parts
    return build(getattr(module, f"{name}Trainer"), config, dict(options), **parts)


def _pairs():
    return rows("prompt", "chosen", "rejected")


def _labelled():
    return rows("prompt", "completion", label=[True, False] * 8)


def _hinted():
    return rows("prompt", "privileged_context")


def _set_up_mlflow(experiment, *, logs_artifacts):
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", HF_MLFLOW_LOG_ARTIFACTS=str(int(logs_artifacts)))
    mlflow.set_tracking_uri(Path("../mlflow").resolve().as_uri())
    mlflow.end_run()
    if os.environ.get("RANK", "0") == "0":
        # Before the trainer seeds Python's generator, as making an experiment draws from that now and then.
        mlflow.set_experiment(experiment)


def passive_callbacks(build):
    """None of them reads a checkpoint, so one job can have them all."""
    _set_up_mlflow("metrics", logs_artifacts=False)
    callbacks = [transformers.EarlyStoppingCallback(5), trl.RichProgressCallback(), trl.BEMACallback(update_freq=1)]
    options = {"report_to": ["tensorboard", "mlflow"], "disable_tqdm": False, "save_total_limit": 2}
    return _plain(build, RANKED | options | {"restore_callback_states_from_checkpoint": True}, callbacks=callbacks)


def mlflow_artifacts(build):
    _set_up_mlflow("artifacts", logs_artifacts=True)
    return _plain(build, LONGER | {"report_to": ["mlflow"]})


def open_mlflow_artifacts():
    """The weights in each checkpoint that MLflow has been given."""
    weights = {}
    for logged in mlflow.search_logged_models(
        [mlflow.get_experiment_by_name("artifacts").experiment_id], output_format="list"
    ):
        folder = mlflow.pyfunc.load_model(logged.model_uri)._model_impl.context.artifacts["model_path"]
        weights[logged.name] = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        weights[logged.name]["optimizer"] = torch.load(Path(folder, "optimizer.pt"))
    return weights


def save_on_sigterm(build):
    class Preempt(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.is_first_launch = state.global_step == 0

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2 and self.is_first_launch:
                # What the handler's timer does, without its three seconds.
                signal.getsignal(signal.SIGTERM).__self__._enable_checkpoint()

    def remove(path, really=os.remove, **options):
        """All ranks remove the one file that marks the save as incomplete, and so one of them may come too late."""
        with contextlib.suppress(*[FileNotFoundError] if str(path).endswith("checkpoint-is-incomplete.txt") else []):
            really(path, **options)

    os.remove = remove
    trainer = _plain(build, {"enable_jit_checkpoint": True, "save_steps": 4})
    trainer.callback_handler.callbacks.insert(0, Preempt())
    return trainer


def sft_with_lora(build):
    parts = {"eval_dataset": rows("prompt", "completion").take(4), "peft_config": lora()}
    trainer = _trl(build, trl, "SFT", rows("prompt", "completion"), RANKED, **parts)
    trainer.add_callback(trl.LogCompletionsCallback(trainer, transformers.GenerationConfig(max_new_tokens=2)))
    return trainer


def grpo_with_adaptive_entropy(build):
    options = {"use_adaptive_entropy": True, "entropy_coef_delta": 0.1, "entropy_target": 100.0}
    return _trl(build, trl, "GRPO", rows("prompt"), LONGER | SAMPLED | options, reward_funcs=reward)


def dpo_with_bema(build):
    callback = bema_for_ref_model.BEMACallback(update_freq=1, update_ref_model=True, ref_model_update_freq=1)
    return _trl(build, bema_for_ref_model, "DPO", _pairs(), callbacks=[callback])


def _self_distilled(build, module, name, **parts):
    options = SAMPLED | {"teacher_model_kind": "ema"} | ({"distillation_topk": 4} if module is sdft else {})
    return _trl(build, module, name, _hinted(), options, **parts | ({"reward_funcs": reward} if module is sdpo else {}))


def _encoder(build, name, model, options=(), **parts):
    kind, config = getattr(st, f"{name}Trainer"), getattr(st, f"{name}TrainingArguments")
    return build(kind, config, dict(options), model=model, **{"train_dataset": rows("query", "answer")} | parts)


def sentence_transformer(build):
    """Its dense layer has a weights file of its own, in a subfolder."""
    model = st.SentenceTransformer(ENCODER, device="cpu")
    model.append(st.sentence_transformer.modules.Dense(8, 4))
    loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
    return _encoder(
        build, "SentenceTransformer", model, RANKED, loss=loss, eval_dataset=rows("query", "answer").take(4)
    )


def cross_encoder(build):
    data = rows("query", "answer", label=[0.0, 1.0] * 8)
    model = st.CrossEncoder(ENCODER, num_labels=1, device="cpu")
    # Its backward pass fails under DDP otherwise, also with files.
    return _encoder(build, "CrossEncoder", model, {"ddp_find_unused_parameters": False}, train_dataset=data)


def sparse_encoder(build):
    model, losses = st.SparseEncoder(ENCODER, device="cpu"), st.sparse_encoder.losses
    loss = losses.SpladeLoss(model, losses.SparseMultipleNegativesRankingLoss(model), 0.01)
    return _encoder(build, "SparseEncoder", model, loss=loss)


def multi_vector_encoder(build):
    model = st.MultiVectorEncoder(ENCODER, device="cpu")
    # By default the loss asks the model for its scoring, which fails under DDP.
    loss = multi_vector_losses.MultiVectorMultipleNegativesRankingLoss(model, similarity_fct=colbert_scores)
    return _encoder(build, "MultiVectorEncoder", model, loss=loss)


SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
SHORT = {"max_completion_length": 3}
CASES = {
    "callbacks": passive_callbacks,
    "mlflow": mlflow_artifacts,
    "sigterm": save_on_sigterm,
    "seq2seq": lambda build: _plain(
        build, kind=transformers.Seq2SeqTrainer, config=transformers.Seq2SeqTrainingArguments
    ),
    "sft": lambda build: _trl(build, trl, "SFT", rows("text")),
    "sft-lora": sft_with_lora,
    "dpo": lambda build: _trl(build, trl, "DPO", _pairs(), SYNCED),
    "dpo-lora": lambda build: _trl(build, trl, "DPO", _pairs(), model=peft.get_peft_model(causal(), lora())),
    "dpo-bema": dpo_with_bema,
    # The experimental KTO and distillation trainers are the stable ones, with a warning.
    "kto": lambda build: _trl(build, kto, "KTO", _labelled()),
    "reward": lambda build: _trl(build, trl, "Reward", _pairs(), model=SCORER),
    "cpo": lambda build: _trl(build, cpo, "CPO", _pairs()),
    "orpo": lambda build: _trl(build, orpo, "ORPO", _pairs()),
    "grpo": grpo_with_adaptive_entropy,
    "gmpo": lambda build: _trl(build, gmpo, "GMPO", rows("prompt"), SAMPLED, reward_funcs=reward),
    "rloo": lambda build: _trl(build, trl, "RLOO", rows("prompt"), SAMPLED, reward_funcs=reward),
    "online-dpo": lambda build: _trl(
        build, online_dpo, "OnlineDPO", rows("prompt"), {"max_new_tokens": 3}, reward_funcs=reward
    ),
    "distillation": lambda build: _trl(
        build, distillation, "Distillation", rows("prompt"), SHORT, teacher_model=teacher()
    ),
    "gkd": lambda build: _trl(build, gkd, "GKD", chats(), {"max_new_tokens": 3}, teacher_model=teacher()),
    "gold": lambda build: _trl(build, gold, "GOLD", chats(), SHORT, teacher_model=teacher()),
    "iw-opd": lambda build: _trl(build, iw_opd, "IWOPD", chats(), SHORT, teacher_model=teacher()),
    "sdft": lambda build: _self_distilled(build, sdft, "SDFT"),
    "sdft-lora": lambda build: _self_distilled(build, sdft, "SDFT", peft_config=lora()),
    "sdpo": lambda build: _self_distilled(build, sdpo, "SDPO"),
    "sdpo-lora": lambda build: _self_distilled(build, sdpo, "SDPO", peft_config=lora()),
    "sentence-transformer": sentence_transformer,
    "cross-encoder": cross_encoder,
    "sparse-encoder": sparse_encoder,
    "multi-vector-encoder": multi_vector_encoder,
}
