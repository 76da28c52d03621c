"""When `save_pretrained` is recorded, what is refused, and what becomes of earlier files."""

import contextlib
import copy
import functools
import io
import json
import pickle
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import ckptd
from support.processes import FRAMEWORKS, Job, cli
from support.states import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("save_pretrained")]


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
    assert_same(hf.output_of(opened), hf.output_of(model))


@pytest.mark.parametrize(
    ("save", "why"),
    [
        (lambda model, folder: torch.save(model.whole, f"{folder}/whole.pt"), "pickles an object that holds weights"),
        (lambda model, folder: pickle.dumps(model.whole.weight), "pickles an object that holds weights"),
        (lambda model, folder: model(torch.ones(2)), "runs the model"),
        (lambda model, folder, save=safetensors.torch.save_file: save(model.state_dict(), f"{folder}/a"), "trace"),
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
        ({"op": "aten.from_file.default", "args": ["secret.txt"], "kwargs": {}}, "operation aten.from_file"),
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
    assert_same(hf.output_of(type(model).from_pretrained(out)), hf.output_of(model))

    injected = hf.tiny()
    injected.add_adapter(hf.lora())
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    no_config = {"serving_files": zipped({"tokenizer_config.json": "{}"})}
    for weights, archive, kind in [
        (injected.state_dict(), files, "PEFT adapters"),
        (peft.get_peft_model(hf.tiny(), prompt).state_dict(), no_config, "PEFT adapters"),
        ({f"0.model.{name}": value for name, value in model.state_dict().items()}, no_config, "SentenceTransformer"),
    ]:
        with pytest.raises(ckptd.UnsupportedValue, match=f"{kind}.*Restore it"):
            export({"model": weights} | archive)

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
    for format in ("files", "auto"):
        assert cli("export", f"{run}-hook", "latest", tmp_path / format, "--format", format, *store).returncode == 0
        assert_same(hf.output_of(type(model := hf.tiny()).from_pretrained(tmp_path / format)), hf.output_of(model))
