"""Tiny models of the Hugging Face libraries, and a comparison of the folders that they are saved in."""

import dataclasses
import json
import warnings

import peft
import safetensors
import tokenizers
import torch
import transformers

from .states import assert_same

_SIZES = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "dim", "embedding_size", "word_embed_proj_dim"], 16),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 32),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "n_heads", "num_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_local_experts", "num_experts", "rotary_dim"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "image_size"], 8),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "vocab_size"], 32),
    "patch_size": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
TOKENS = torch.tensor([[3, 4, 5, 6]])


def config_of(kind, **settings):
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{key: value for key, value in _SIZES.items() if key in known} | settings)


def tiny(architecture="LlamaForCausalLM", seed=0, **settings):
    kind = getattr(transformers, architecture)
    torch.manual_seed(seed)
    return kind(config_of(kind.config_class, **settings)).eval()


def tokenizer(**settings):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("abcdefgh")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a", **settings)


def as_if_trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 10
    return model.eval()


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | settings)


def output_of(model, **inputs):
    torch.manual_seed(0)
    if getattr(model, "main_input_name", "") == "pixel_values":
        inputs["pixel_values"] = torch.rand(1, 3, 8, 8)
    else:
        inputs |= {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
    inputs |= {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(**inputs)[0]


def contents(folder):
    """By path: the tensors and metadata of a weights' file, and the contents of any other."""
    found = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                value = {key: file.get_tensor(key) for key in sorted(file.offset_keys())}
                value["metadata"] = dict(sorted((file.metadata() or {}).items()))
        elif path.suffix in (".bin", ".pt"):
            value = dict(sorted(torch.load(path).items()))
        elif path.name == "adapter_config.json":
            # PEFT writes sets in the order of their hashes.
            value = {k: sorted(v, key=str) if type(v) is list else v for k, v in json.loads(path.read_text()).items()}
        else:
            value = path.read_bytes() if path.is_file() else None
        found[str(path.relative_to(folder))] = value
    return found


def save_pretrained(folder, *owners):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for owner in owners:
            owner.save_pretrained(str(folder))
    return folder


def assert_same_folder(ours, theirs, *, any_contents=()):
    ours, theirs = contents(ours), contents(theirs)
    assert list(ours) == list(theirs)
    for name in ours.keys() - set(any_contents):
        assert_same({name: ours[name]}, {name: theirs[name]})
