"""An export is what the model's own `save_pretrained` writes, for each library and each kind of model."""

import copy

import pytest
import torch

import ckptd
from support.states import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("save_pretrained")]


def with_vision(hf, name, text, vision, **settings):
    import transformers

    parts = {"text_config": text, "vision_config": vision}
    return hf.tiny(name, **{key: hf.config_of(getattr(transformers, kind)) for key, kind in parts.items()}, **settings)


ARCHITECTURES = {
    **{f"{name}ForCausalLM": {} for name in ("Llama", "Qwen3", "Gemma2", "Phi3", "OPT")},
    **{f"{name}ForCausalLM": {} for name in ("GPTNeoX", "GPTJ", "Bloom", "Falcon", "Mamba")},
    # Their experts are fused in memory, and apart on disk.
    **{f"{name}ForCausalLM": {} for name in ("Mixtral", "Qwen2Moe")},
    **{f"{name}ForMaskedLM": {} for name in ("Bert", "DistilBert", "Albert")},
    **{f"{name}ForConditionalGeneration": {} for name in ("T5", "Bart")},
    # It has keys that are not to be saved.
    "MarianMTModel": {"decoder_vocab_size": 32},
    "GPT2LMHeadModel": {},
    "ViTForImageClassification": {},
    "LlavaForConditionalGeneration": None,
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(hf, export, tmp_path, name):
    if ARCHITECTURES[name] is None:
        model = with_vision(hf, name, "LlamaConfig", "CLIPVisionConfig", image_token_index=31)
    else:
        model = hf.tiny(name, **ARCHITECTURES[name])
    config = model.config.to_dict()
    out, halved = export({"model": model}), export({"model": model}, dtype="bfloat16", shard_size=4000)
    assert model.config.to_dict() == config
    hf.assert_same_folder(out, hf.save_pretrained(tmp_path / "theirs", model))
    assert_same(hf.output_of(type(model).from_pretrained(out)), hf.output_of(model))

    assert len(list(halved.glob("*.safetensors"))) > 1
    theirs = hf.save_pretrained(tmp_path / "halved", model.bfloat16())
    assert_same(*(type(model).from_pretrained(folder).state_dict() for folder in (halved, theirs)))


def peft_settings(name, hf):
    """What each method needs beyond its defaults, for a model this small."""
    attention = {"target_modules": ["q_proj", "v_proj"]}
    prompt = {"num_virtual_tokens": 2}
    return {
        "ADALORA": attention | {"total_step": 10},
        "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
        "BOFT": attention | {"boft_block_size": 4},
        "C3A": attention | {"block_size": 4},
        "CARTRIDGE": prompt,
        "CPT": {"cpt_token_ids": [3, 4], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
        "FOURIERFT": attention | {"n_frequency": 8},
        "IA3": attention | {"feedforward_modules": []},
        "LN_TUNING": {},
        "MULTITASK_PROMPT_TUNING": prompt,
        "OFT": attention | {"oft_block_size": 4},
        "P_TUNING": prompt | {"encoder_hidden_size": 8},
        "PREFIX_TUNING": prompt,
        "PROMPT_TUNING": prompt,
        "ROAD": attention | {"group_size": 4},
        "SHADOW": {},
        "TRAINABLE_TOKENS": {"token_indices": [3, 4]},
        "VBLORA": attention | {"vector_length": 4, "num_vectors": 8},
        "WAVEFT": attention | {"n_frequency": 8},
    }.get(name, attention)


def check_adapter(hf, export, folder, model, base, **inputs):
    """Both as a whole module, and as the Trainer saves it."""
    import peft

    from ckptd._adapters.huggingface import peft_weights

    # On a copy, as CPT changes its weights when it is saved.
    hf.save_pretrained(folder, copy.deepcopy(model))
    ours = export({"model": model})
    as_trainer = export(peft_weights.saved_state(model) | ckptd.huggingface.serving_files(model))
    assert "it is a PEFT adapter" in export.notes
    for out in (ours, as_trainer):
        hf.assert_same_folder(out, folder)
    opened = (peft.PeftModel.from_pretrained(base(), one) for one in (ours, folder))
    assert_same(*(hf.output_of(one, **inputs) for one in opened))


@pytest.mark.filterwarnings("ignore")
def test_every_peft_method(hf, export, tmp_path, subtests):
    import peft

    def base():
        return hf.tiny(use_cache=False)

    for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items():
        with subtests.test(name := kind.value):
            settings = peft_settings(name, hf) | {"task_type": "CAUSAL_LM"}
            settings |= {"r": 2} if "r" in config.__dataclass_fields__ and name not in ("OFT", "ADALORA") else {}
            if name == "XLORA":
                expert = hf.save_pretrained(tmp_path / "expert", peft.get_peft_model(base(), hf.lora()))
                settings = {"task_type": "CAUSAL_LM", "hidden_size": 16, "adapters": dict.fromkeys("01", str(expert))}
            model = hf.as_if_trained(peft.get_peft_model(base(), config(**settings)))
            inputs = {"task_ids": torch.tensor([0])} if name in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
            check_adapter(hf, export, tmp_path / name, model, base, **inputs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["tied", "embeddings", "dora", "several", "lstm", "projected", "topk", "pruned"])
def test_an_adapter_with_more_to_it(hf, export, tmp_path, case):
    import peft

    def base():
        return hf.tiny(tie_word_embeddings=True)

    attention, prompt = ["q_proj", "v_proj"], {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    config = {
        "tied": hf.lora(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True),
        "embeddings": hf.lora(target_modules=["embed_tokens", "lm_head"]),
        "dora": hf.lora(use_dora=True, bias="all"),
        "several": hf.lora(modules_to_save=["lm_head"]),
        "lstm": peft.PromptEncoderConfig(encoder_reparameterization_type="LSTM", encoder_hidden_size=8, **prompt),
        "projected": peft.PrefixTuningConfig(prefix_projection=True, encoder_hidden_size=8, **prompt),
        "topk": peft.VBLoRAConfig(target_modules=attention, vector_length=4, save_only_topk_weights=True),
        "pruned": peft.AdaLoraConfig(target_modules=attention, init_r=2, target_r=1, total_step=10),
    }[case]
    model = peft.get_peft_model(base(), config)
    # What is recorded here must not pass for the truth at the next save.
    export({"model": model})
    if case == "several":
        model.add_adapter("second", hf.lora(r=4))
        model.set_adapter("second")
    if case == "pruned":
        names = [name for name, _ in model.base_model.model.named_parameters() if "lora_E" in name]
        config.rank_pattern = {name: [False, True] for name in names}
    check_adapter(hf, export, tmp_path / "theirs", hf.as_if_trained(model), base)


def test_adapters_that_transformers_has_added(hf, export, tmp_path):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(hf.save_pretrained(tmp_path / "base", hf.tiny()))
    export({"model": model}, "out")
    for name in ("first", "second"):
        model.add_adapter(hf.lora(), name)
    for name in ("first", "second"):
        model.set_adapter(name)
        out = export({"model": model}, "out", overwrite=True)
        hf.assert_same_folder(out, hf.save_pretrained(tmp_path / name, model))
        assert_same(hf.output_of(transformers.AutoModelForCausalLM.from_pretrained(out)), hf.output_of(model))


@pytest.mark.filterwarnings("ignore")
def test_a_sentence_transformer(hf, export, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    words = modules.Transformer(str(hf.save_pretrained(tmp_path / "bert", hf.tiny("BertModel"), hf.tokenizer())))
    model = SentenceTransformer(modules=[words, modules.Pooling(16), modules.Dense(16, 8), modules.Normalize()])
    model.model_card_data.local_files_only = True
    model.train()
    out, halved = export({"model": model}), export({"model": model}, dtype="bfloat16", shard_size=4000)
    assert model.training
    assert not export.notes
    # Its model card would have the scores of three sentences, for which the model would have to run.
    hf.assert_same_folder(out, hf.save_pretrained(tmp_path / "theirs", model), any_contents=["README.md"])
    assert_same(SentenceTransformer(str(out)).encode("b c d"), model.encode("b c d"))
    theirs = hf.save_pretrained(tmp_path / "halved", model.bfloat16())
    assert_same(*(SentenceTransformer(str(folder)).encode("b c d") for folder in (halved, theirs)))


def test_a_diffusers_model(hf, export, tmp_path):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = UNet2DModel(norm_num_groups=2, layers_per_block=1, **blocks).eval()
    out = export({"model": hf.tiny(), "unet": model}, key="unet")
    assert not export.notes
    hf.assert_same_folder(out, hf.save_pretrained(tmp_path / "theirs", model))
    export({"model": model}, out, shard_size=4000, overwrite=True)
    assert (out / "diffusion_pytorch_model.safetensors.index.json").exists()
    image, opened = torch.rand(1, 3, 8, 8), UNet2DModel.from_pretrained(out)
    assert_same(opened.state_dict(), model.state_dict())
    torch.testing.assert_close(opened(image, 1).sample, model(image, 1).sample)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loaded_as", ["bfloat16", "float32"])
@pytest.mark.parametrize("method", ["nf4", "nf4 in floats", "int8", "torchao"])
def test_a_quantized_model(hf, export, connect, tmp_path, method, loaded_as):
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig

    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = {
        "nf4": lambda: transformers.BitsAndBytesConfig(**nf4),
        "nf4 in floats": lambda: transformers.BitsAndBytesConfig(**nf4, bnb_4bit_quant_storage="float32"),
        "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
        "torchao": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2)),
    }[method]()
    load = transformers.AutoModelForCausalLM.from_pretrained
    base = hf.save_pretrained(tmp_path / "base", hf.tiny(hidden_size=64, head_dim=32, intermediate_size=64))
    model = load(base, quantization_config=config, dtype=loaded_as, device_map="cpu")
    out = export({"model": model})
    hf.assert_same_folder(out, hf.save_pretrained(tmp_path / "theirs", model))
    assert_same(hf.output_of(load(out)), hf.output_of(model))
    halved = export({"model": model}, dtype="bfloat16", shard_size=20_000)
    logits, tolerance = hf.output_of(load(halved)), 0 if loaded_as == "bfloat16" else 0.02
    assert logits.dtype == torch.bfloat16
    torch.testing.assert_close(logits.float(), hf.output_of(model).float(), rtol=0, atol=tolerance)
    streamed = dict(connect().tensors("latest", dtype=torch.bfloat16))
    whole = torch.load(export({"model": model}, "whole.pt", format="torch", dtype="bfloat16"), weights_only=False)
    for name, tensor in whole["model"].items() if method != "torchao" else ():
        is_kept = "_proj" in name or not tensor.is_floating_point()
        assert (
            tensor.dtype == streamed[name].dtype == (model.state_dict()[name].dtype if is_kept else torch.bfloat16)
        ), name
