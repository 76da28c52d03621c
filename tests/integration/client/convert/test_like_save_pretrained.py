"""An export is what the model's own `save_pretrained` writes. For speed, most call the command's function directly."""

import contextlib
import copy
import functools
import io
import itertools
import json
import pickle
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import ckptd
from ckptd._convert.export import export as export_function
from support.processes import FRAMEWORKS, Job, cli
from support.states import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("save_pretrained")]


@pytest.fixture(scope="module")
def hf():
    from support import pretrained

    return pretrained


@pytest.fixture
def export(connect, tmp_path):
    """Saves a state and exports it. Returns the folder, and leaves the notes in `export.notes`."""
    ckpt, steps = connect(), itertools.count(1)

    def save_and_export(state, out=None, **options):
        saved = ckpt.save(step := next(steps), state).wait()
        out = tmp_path / (out or f"export-{step}")
        usual = {"format": "safetensors", "key": None, "rank": None, "shard_size": 5 << 30, "overwrite": False}
        done = export_function(ckpt, saved.id, out, on_progress=lambda *_: None, **usual | options)
        save_and_export.notes = " ".join(done.notes)
        return out

    return save_and_export


def output_of(model, **inputs):
    from support.pretrained import TOKENS

    torch.manual_seed(0)
    if getattr(model, "main_input_name", "") == "pixel_values":
        inputs["pixel_values"] = torch.rand(1, 3, 8, 8)
    else:
        inputs |= {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
    inputs |= {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(**inputs)[0]


def with_vision(hf, name, text, vision, **settings):
    import transformers

    parts = {"text_config": text, "vision_config": vision}
    return hf.tiny(name, **{key: hf.config_of(getattr(transformers, kind)) for key, kind in parts.items()}, **settings)


ARCHITECTURES = {
    **{f"{name}ForCausalLM": {} for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Phi3", "OPT")},
    **{f"{name}ForCausalLM": {} for name in ("GPTNeoX", "GPTJ", "Bloom", "Falcon", "Mamba")},
    # Their experts are fused in memory, and apart on disk.
    **{f"{name}ForCausalLM": {} for name in ("Mixtral", "Qwen2Moe", "Qwen3Moe", "Olmoe")},
    **{f"{name}ForMaskedLM": {} for name in ("Bert", "Roberta", "DistilBert", "Albert")},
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
    assert_same(output_of(type(model).from_pretrained(out)), output_of(model))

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
    assert_same(*(output_of(one, **inputs) for one in opened))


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
        assert_same(output_of(transformers.AutoModelForCausalLM.from_pretrained(out)), output_of(model))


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
    assert_same(output_of(load(out)), output_of(model))
    halved = export({"model": model}, dtype="bfloat16", shard_size=20_000)
    logits, tolerance = output_of(load(halved)), 0 if loaded_as == "bfloat16" else 0.02
    assert logits.dtype == torch.bfloat16
    torch.testing.assert_close(logits.float(), output_of(model).float(), rtol=0, atol=tolerance)
    streamed = dict(connect().tensors("latest", dtype=torch.bfloat16))
    whole = torch.load(export({"model": model}, "whole.pt", format="torch", dtype="bfloat16"), weights_only=False)
    for name, tensor in whole["model"].items() if method != "torchao" else ():
        is_kept = "_proj" in name or not tensor.is_floating_point()
        assert (
            tensor.dtype == streamed[name].dtype == (model.state_dict()[name].dtype if is_kept else torch.bfloat16)
        ), name


def test_each_save_has_the_files_as_they_are_then(hf, export, connect, tmp_path):
    model, tokenizer = hf.tiny(tie_word_embeddings=True), hf.tokenizer()
    files = ckptd.huggingface.serving_files(model, tokenizer)
    changes = [
        lambda: None,
        lambda: setattr(model.generation_config, "num_beams", 3),
        lambda: model.config.rope_parameters.update(rope_theta=5.0),
        lambda: tokenizer.add_tokens(["new"]),
        lambda: tokenizer.add_special_tokens({"eos_token": "b"}),
        lambda: setattr(tokenizer, "chat_template", {"default": "a", "tools": "b"}),
        lambda: tokenizer.chat_template.pop("tools"),
        lambda: tokenizer("a b", truncation=True, max_length=1),
        lambda: model.resize_token_embeddings(40, mean_resizing=False),
        lambda: setattr(model.lm_head, "weight", torch.nn.Parameter(model.lm_head.weight + 1)),
        model.half,
    ]
    for number, change in enumerate(changes):
        change()
        ours = [export({"model": weights} | files) for weights in (model, model.state_dict())]
        assert not export.notes
        theirs = hf.save_pretrained(tmp_path / f"theirs-{number}", model, tokenizer)
        # Until the next change, nothing is recorded again.
        archives = files["serving_files"].state_dict()
        assert all(archives[key] is again for key, again in files["serving_files"].state_dict().items())
        for out in ours:
            hf.assert_same_folder(out, theirs)
    assert connect().restore({"model": model} | files).step == 2 * len(changes)

    with pytest.raises(ckptd.UnsupportedValue, match=r"not those of the model.*they lack model.embed_tokens.weight"):
        export({"model": {f"module.{name}": value for name, value in model.state_dict().items()}} | files)


def test_force_leaves_nothing_of_another_model(hf, export, tmp_path):
    import peft

    serving_files = ckptd.huggingface.serving_files
    templated, plain = hf.tokenizer(chat_template="a"), hf.tokenizer()
    exports = [
        (hf.tiny(), templated),
        (peft.get_peft_model(hf.tiny(), hf.lora()), plain),
        (hf.tiny("GPT2LMHeadModel"), templated),
        (hf.tiny("BertModel"), None),
    ]
    (out := tmp_path / "out").mkdir()
    for number, (model, tokenizer) in enumerate(exports):
        state = {"model": model} | serving_files(model, tokenizer)
        if number:
            with pytest.raises(ValueError, match=r"already exists\. Pass --force"):
                export(state, out)
        (out / "notes.txt").touch()
        (out / "pytorch_model.bin").touch()
        export(state, out, overwrite=True)
        assert "had to go" in export.notes
        (out / "notes.txt").unlink()
        hf.assert_same_folder(out, hf.save_pretrained(tmp_path / str(number), *filter(None, (model, tokenizer))))

    # A tokenizer that was copied in stays with its model, and with no other.
    plain.save_pretrained(out)
    export(state, out, overwrite=True, dtype="float16")
    assert (out / "tokenizer.json").exists()
    export({"model": torch.nn.Linear(2, 2)}, out, overwrite=True)
    assert [path.name for path in out.iterdir()] == ["model.safetensors"]


REMOTE = """
import json, os, torch, transformers
from safetensors.torch import save_file

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def save_pretrained(self, folder, **options):
        super().save_pretrained(folder, **options)
        head, scale = self.lm_head.weight, self.model.norm.weight
        with torch.inference_mode():
            save_file({"flat": head.T.reshape(-1), "bits": head[1].view(torch.int32)}, f"{folder}/head.safetensors")
        torch.save({"head": head.data, "doubled": scale.detach().clone().mul_(2)}, f"{folder}/head.pt")
        with open(f"{folder}/scale.json", "w") as file:
            json.dump([scale.sum().item(), scale.tolist()], file)
"""


def test_a_model_with_code_of_its_own(hf, export, tmp_path, monkeypatch):
    import transformers

    (tmp_path / "own_code.py").write_text(REMOTE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    import own_code

    own_code.OwnConfig.register_for_auto_class()
    own_code.OwnModel.register_for_auto_class("AutoModelForCausalLM")
    model = own_code.OwnModel(hf.config_of(own_code.OwnConfig))
    for step in range(2):
        out = export({"model": hf.as_if_trained(model)})
        hf.assert_same_folder(out, hf.save_pretrained(tmp_path / str(step), model))
    opened = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert_same(output_of(opened), output_of(model))


@pytest.mark.parametrize(
    ("save", "why"),
    [
        (lambda model, folder: torch.save(model.whole, f"{folder}/whole.pt"), "pickles an object that holds weights"),
        (lambda model, folder: pickle.dumps(model.whole.weight), "pickles an object that holds weights"),
        (lambda model, folder: model(torch.ones(2)), "runs the model"),
        (lambda model, folder, save=safetensors.torch.save_file: save(model.state_dict(), f"{folder}/a"), "follow"),
        (lambda model, folder: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_what_cannot_be_followed_is_saved_but_gives_no_folder(export, tmp_path, caplog, save, why):
    model = type("Odd", (torch.nn.Module,), {"save_pretrained": save})()
    model.whole = torch.nn.Linear(2, 2)
    with pytest.raises(ckptd.UnsupportedValue, match=f"{why}.*NAME.safetensors"):
        export({"model": model}, "out")
    assert not (tmp_path / "out").exists()
    weights = safetensors.torch.load_file(export({"model": model}, "out.safetensors"))
    assert_same(weights["whole.weight"], model.whole.weight.data)
    assert caplog.text.count(why) == 1


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return torch.frombuffer(bytearray(data.getvalue()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ({"op": "aten.from_file.default", "args": ["/etc/hostname"], "kwargs": {}}, "operation aten.from_file"),
        ({"op": "aten.clone.default", "args": [{"step": 1}], "kwargs": {}}, "malformed"),
        ({"op": "aten.cat.default", "args": [[{"step": 0}, {"step": 0}]], "kwargs": {}}, "another shape"),
        ({"constant": True, "dtype": "float32", "shape": [2]}, "malformed"),
        ({"op": "aten.clone.default", "args": [{"step": 0}], "kwargs": {}}, None),
    ],
)
def test_a_recipe_is_only_data(export, tmp_path, step, error):
    about = {"dtype": "float32", "shape": [2]}
    file = {"format": "safetensors", "metadata": {}, "tensors": {"w": {"step": 1} | about}}
    recipe = {"names": {"w": "w"}, "steps": [{"saved": ["w"]} | about, step], "files": {"../w.safetensors": file}}
    archive = zipped({".ckptd/recipe.json": json.dumps(recipe), "../small": ""})
    with pytest.raises(ckptd.CkptdError, match=error) if error else contextlib.nullcontext():
        export({"model": {"w": torch.ones(2)}, "serving_files": {"model": archive}}, "in/out")
    written = {str(path.relative_to(tmp_path / "in")) for path in (tmp_path / "in").rglob("*") if path.is_file()}
    assert written == (set() if error else {"out/_/w.safetensors", "out/_/small"})


@pytest.mark.filterwarnings("ignore")
def test_what_was_saved_with_no_recording(hf, export, tmp_path):
    """The states are laid out as in ckptd 0.2, whose archive had the configs and the tokenizer."""
    import peft

    model = hf.tiny("MixtralForCausalLM")
    theirs = hf.save_pretrained(tmp_path / "theirs", model, hf.tokenizer())
    files = {"serving_files": zipped({path.name: path.read_bytes() for path in theirs.glob("*.json")})}
    out = export({"model": model.state_dict()} | files)
    assert hf.contents(out).keys() == hf.contents(theirs).keys()
    assert_same(output_of(type(model).from_pretrained(out)), output_of(model))

    injected = hf.tiny()
    injected.add_adapter(hf.lora())
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for weights, kind in [
        (injected.state_dict(), "PEFT adapters"),
        (peft.get_peft_model(hf.tiny(), prompt).state_dict(), "PEFT adapters"),
        ({f"0.model.{name}": value for name, value in model.state_dict().items()}, "SentenceTransformer"),
    ]:
        with pytest.raises(ckptd.UnsupportedValue, match=f"{kind}.*Restore it"):
            export({"model": weights} | files)

    tied = hf.lora(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    model = peft.get_peft_model(hf.tiny(tie_word_embeddings=True), tied)
    config = (hf.save_pretrained(tmp_path / "adapter", model) / "adapter_config.json").read_text()
    out = export({"model": peft.get_peft_model_state_dict(model), "adapter_config": config})
    (tmp_path / "adapter" / "README.md").unlink()
    hf.assert_same_folder(out, tmp_path / "adapter")


def _save_sharded(address, run, theirs):
    from torch.distributed import fsdp
    from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

    from support import pretrained

    def fsdp2(model):
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        return model

    def fsdp1(model):
        policy = functools.partial(size_based_auto_wrap_policy, min_num_params=1000)
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))

    def ddp(model):
        model.model.layers[0] = torch.compile(model.model.layers[0])
        return torch.nn.parallel.DistributedDataParallel(model)

    with ckptd.Checkpointer(run, address=address) as ckpt:
        for step, wrap in enumerate([ddp, fsdp2, fsdp1]):
            model = pretrained.tiny("MixtralForCausalLM", tie_word_embeddings=True)
            pretrained.save_pretrained(theirs, copy.deepcopy(model))
            ckpt.save(step, {"model": wrap(model)}).wait()


def test_a_model_on_two_ranks(hf, shared_sidecar, embedded, run, tmp_path):
    Job(_save_sharded, shared_sidecar.address, run, tmp_path / "theirs", ranks=2, preload=FRAMEWORKS).results()
    for step in range(3):
        done = cli("export", run, step, tmp_path / str(step), "--store", embedded(shared_sidecar.store))
        assert done.returncode == 0, done.stderr
        hf.assert_same_folder(tmp_path / str(step), tmp_path / "theirs")


def _train_and_hook(address, run, folder):
    import accelerate
    import transformers

    from support import pretrained

    class Beams(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **more):
            model.generation_config.num_beams = 1 + state.global_step

    model, tokenizer = pretrained.tiny(), pretrained.tokenizer()
    model.add_adapter(pretrained.lora())
    args = transformers.TrainingArguments(f"{folder}/run", max_steps=2, save_steps=1, report_to=[])
    rows = [{"input_ids": [3, 4], "labels": [3, 4]}] * 8
    with ckptd.Checkpointer(run, address=address) as ckpt:
        more = {"train_dataset": rows, "processing_class": tokenizer, "callbacks": [Beams()], "checkpointer": ckpt}
        ckptd.huggingface.Trainer(model, args, **more).train()
    pretrained.save_pretrained(f"{folder}/theirs", model, tokenizer)

    accelerator = accelerate.Accelerator()
    model = accelerator.prepare(pretrained.tiny())
    accelerator.register_save_state_pre_hook(
        lambda _, weights, out: model.save_pretrained(out, state_dict=weights.pop())
    )
    with ckptd.Checkpointer(f"{run}-hook", address=address) as ckpt:
        ckptd.accelerate.attach(accelerator, ckpt)
        accelerator.save_state(f"{folder}/hook/checkpoint_1")


def test_what_the_trainer_and_a_hook_of_accelerate_saved(hf, shared_sidecar, embedded, run, tmp_path):
    Job(_train_and_hook, shared_sidecar.address, run, tmp_path, preload=FRAMEWORKS).results()
    store = "--store", embedded(shared_sidecar.store)
    assert cli("export", run, "latest", tmp_path / "out", *store).returncode == 0
    hf.assert_same_folder(tmp_path / "out", tmp_path / "theirs")
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["num_beams"] == 3

    assert "Use --format files" in cli("export", f"{run}-hook", "latest", tmp_path / "hook", *store).stderr
    assert cli("export", f"{run}-hook", "latest", tmp_path / "files", "--format", "files", *store).returncode == 0
    assert_same(output_of(type(model := hf.tiny()).from_pretrained(tmp_path / "files")), output_of(model))
