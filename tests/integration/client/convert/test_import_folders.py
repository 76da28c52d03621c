"""What `ckptd import` takes from a folder, against `from_pretrained` and `dcp.load`."""

import collections
import itertools
import json
import pathlib
import pickle
import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import ckptd
from ckptd._convert import foreign
from support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}


@pytest.fixture
def imported(shared_sidecar, run):
    """Imports a path and restores it into a state. Returns the notes."""
    numbers = itertools.count()

    def call(path, state):
        notes, name = [], f"{run}-{next(numbers)}"
        with shared_sidecar.client(name) as ckpt:
            ckpt.save(1, foreign.as_state(foreign.read(path, allow_pickle=False, notes=notes), None)).wait()
            ckpt.restore(state)
        return " ".join(notes)

    return call


def blank(model):
    """The model with other values in its parameters, and the state dict that it had."""
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.data.fill_(1)
    return model, expected


def check(imported, folder, opened):
    model, expected = blank(opened)
    notes = imported(folder, {"model": model})
    assert_same(dict(model.state_dict()), expected)
    return notes


def refused(path, cause):
    with pytest.raises(ValueError, match=cause):
        foreign.read(path, allow_pickle=False)


@pytest.mark.slow
def test_of_several_files_those_of_from_pretrained_are_taken(imported, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    def fresh():
        return LlamaForCausalLM(LlamaConfig(**TINY))

    def notes():
        return check(imported, tmp_path, LlamaForCausalLM.from_pretrained(tmp_path))

    fresh().config.save_pretrained(tmp_path)
    save_file({"weight": torch.ones(2)}, tmp_path / "value_head.safetensors")
    refused(tmp_path, "lacks its weights.*value_head")
    torch.save(fresh().state_dict(), tmp_path / "pytorch_model.bin")
    assert notes() == "it leaves out value_head.safetensors."

    fresh().save_pretrained(tmp_path / "sharded", max_shard_size="10kB")
    shutil.copytree(tmp_path / "sharded", tmp_path, dirs_exist_ok=True)
    assert notes() == "it leaves out pytorch_model.bin, value_head.safetensors, sharded/."
    first, second, *_ = sorted(tmp_path.glob("model-*"))
    refused(first, "one of several shards")
    shutil.copy(first, second)
    refused(tmp_path, "lists .* which its shards lack")
    first.unlink()
    refused(tmp_path, "lacks a part")

    save_file(fresh().state_dict(), tmp_path / "model.safetensors")
    assert "model.safetensors.index.json" in notes()
    save_file(fresh().state_dict(), tmp_path / "named.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "named.safetensors"}))
    assert " model.safetensors," in notes()
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "../x.safetensors"}))
    refused(tmp_path, "lies outside")

    for shards in ("10kB", "1GB"):
        fresh().save_pretrained(folder := tmp_path / shards, variant="fp16", max_shard_size=shards)
        opened = LlamaForCausalLM.from_pretrained(folder, variant="fp16")
        assert check(imported, folder, opened) == f"{shards} has only the variant fp16, so that is taken."
    fresh().save_pretrained(folder, variant="ema")
    refused(folder, "several variants")
    (folder / "shard-00001-model-00001-of-00001.safetensors").touch()
    refused(folder, "one rank's pieces")


@pytest.mark.slow
def test_weights_get_the_names_that_the_model_has_in_memory(imported, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(**TINY, num_key_value_heads=2, num_local_experts=11)
    MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    assert any("block_sparse_moe" in key for key in weights)
    assert "has in memory" in check(imported, tmp_path, MixtralForCausalLM.from_pretrained(tmp_path))

    del weights["lm_head.weight"]
    save_file(weights | {"v_head.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    notes = []
    assert "lm_head.weight" not in foreign.read(tmp_path, allow_pickle=False, notes=notes)
    assert "leaves out v_head.weight" in notes[1]
    assert "lack lm_head.weight" in notes[2]
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": {"quant_method": "fp8"}}))
    refused(tmp_path, "quantized, and have other names")

    # As GPT-2 was published: without the prefix of the class that its config names.
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(folder := tmp_path / "gpt2")
    assert check(imported, folder, GPT2LMHeadModel.from_pretrained(folder)) == ""
    save_file(model.transformer.state_dict(), folder / "model.safetensors")
    check(imported, folder, GPT2LMHeadModel.from_pretrained(folder))


@pytest.mark.slow
def test_adapters_and_quantized_models(imported, tmp_path):
    import peft
    import torchao.quantization
    import transformers

    load = transformers.LlamaForCausalLM.from_pretrained
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).save_pretrained(base := tmp_path / "base")
    tokens, lora = torch.arange(5)[None], peft.LoraConfig(r=2, init_lora_weights=False)
    model, other = (peft.get_peft_model(load(base), lora) for _ in range(2))
    model.add_adapter("second", lora)
    model.save_pretrained(folder := tmp_path / "adapter")
    notes = imported(folder, state := {"model": None})
    assert f"without the weights of {base}" in notes
    assert "leaves out second/" in notes
    peft.set_peft_model_state_dict(other, state["model"])
    assert torch.equal(other(tokens).logits, model(tokens).logits)
    shutil.copytree(base, folder, dirs_exist_ok=True)
    refused(folder, "both a model and an adapter")

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).save_pretrained(second := tmp_path / "second")
    state["model"] = None
    kinds = {
        "torchao": transformers.TorchAoConfig(torchao.quantization.Int8WeightOnlyConfig(version=2)),
        "nf4": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    }
    for name, kind in kinds.items():
        (model := load(base, quantization_config=kind)).save_pretrained(tmp_path / name, max_shard_size="10kB")
        assert imported(tmp_path / name, state) == ""
        assert_same(dict(sorted(state["model"].items())), dict(sorted(model.state_dict().items())))
        state["model"] = None
    # bitsandbytes' layers can't load even their own state dicts.
    model, other = load(tmp_path / "torchao"), load(second, quantization_config=kinds["torchao"])
    imported(tmp_path / "torchao", {"model": other})
    assert torch.equal(other(tokens).logits, model(tokens).logits)


@pytest.mark.slow
def test_a_sentence_transformer_has_all_of_its_modules(imported, tmp_path):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformers.BertModel(transformers.BertConfig(**TINY)).save_pretrained(bert := tmp_path / "bert")
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(bert)
    router = modules.Router.for_query_document([modules.Dense(8, 4)], [modules.LayerNorm(8), modules.Dense(8, 4)])
    parts = [modules.Transformer(str(bert)), modules.Pooling(32), modules.Dense(32, 8), router, modules.Normalize()]
    SentenceTransformer(modules=parts).save(str(folder := tmp_path / "whole"), create_model_card=False)
    assert check(imported, folder, SentenceTransformer(str(folder), local_files_only=True)) == ""
    (folder / "2_Dense" / "model.safetensors").unlink()
    refused(folder, "lacks the weights of a Dense")


@pytest.mark.slow
def test_a_pipeline_has_each_model_under_its_name(imported, tmp_path):
    import diffusers

    def fresh():
        blocks = {"block_out_channels": [4], "layers_per_block": 1, "norm_num_groups": 2}
        unet = diffusers.UNet2DModel(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], **blocks)
        return diffusers.LDMPipeline(diffusers.VQModel(**blocks), unet, diffusers.DDIMScheduler())

    fresh().save_pretrained(tmp_path, variant="fp16", max_shard_size="5KB")
    for variant, said in (("fp16", "only the variant fp16"), (None, "leaves out unet/")):
        opened = diffusers.LDMPipeline.from_pretrained(tmp_path, variant=variant)
        models = {name: blank(getattr(opened, name)) for name in ("unet", "vqvae")}
        assert said in imported(tmp_path, {name: model for name, (model, _) in models.items()})
        for model, expected in models.values():
            assert_same(dict(model.state_dict()), expected)
        fresh().save_pretrained(tmp_path)
    # Unlike transformers, diffusers prefers an index to a single file.
    fresh().unet.save_pretrained(tmp_path / "sharded", max_shard_size="5KB")
    shutil.copytree(tmp_path / "sharded", tmp_path / "unet", dirs_exist_ok=True)
    check(imported, tmp_path / "unet", diffusers.UNet2DModel.from_pretrained(tmp_path / "unet"))
    for path in (tmp_path / "vqvae").glob("diffusion*"):
        path.unlink()
    refused(tmp_path, "vqvae has a model's config, but lacks its weights")
    shutil.rmtree(tmp_path / "vqvae")
    refused(tmp_path, "lacks vqvae")


class Tally:
    def __init__(self, n):
        self.state = {
            "by class": collections.defaultdict(int, {0: n, 1: 2 * n}),
            "by pair": {(0, 1): torch.full([2], n), 0.5: n, None: n},
            "by name": collections.OrderedDict({"0": n, "1": n}),
            "in a list": [{7: torch.tensor(n)}],
            "empty": {},
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def with_odd_keys(n):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4, 4])
    others = [torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0), torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])]
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "chain": torch.optim.lr_scheduler.ChainedScheduler(others),
        "scaler": torch.amp.GradScaler(enabled=False),
        "tally": Tally(n),
        "tensors": {3: torch.tensor(n)},
        "values": {4: n},
    }


def rates(state):
    found = []
    for _ in range(5):
        for name in ("optimizer", "schedule", "chain"):
            state[name].step()
        found.append(state["optimizer"].param_groups[0]["lr"])
    return found


@pytest.mark.parametrize("through", ["import", "ckptd.dcp"])
def test_keys_that_dcp_made_strings_of_come_back(imported, connect, tmp_path, through):
    saved, stock, ours = with_odd_keys(5), with_odd_keys(0), with_odd_keys(0)
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(stock, checkpoint_id=tmp_path)
    if through == "import":
        assert "keys of tally/by class, tally/by pair" in imported(tmp_path, ours)
    else:
        with connect() as ckpt:
            dcp.save(saved, storage_writer=ckptd.dcp.StorageWriter(ckpt, 1))
            ckpt.restore(ours)
    assert_same(ours["tally"].state, saved["tally"].state)
    for name in ("schedule", "chain"):
        assert_same(ours[name].state_dict(), saved[name].state_dict())
    assert_same([ours["tensors"], ours["values"]], [stock["tensors"], saved["values"]])
    assert rates(ours) == rates(stock) == rates(saved)
    assert ours["optimizer"].param_groups[0]["lr"] < 0.001


def test_keys_that_the_live_state_lacks_are_known_or_refused(imported, tmp_path):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    (adam := torch.optim.Adam(model.parameters())).step()
    dcp.save({"adam": adam, "counts": {1: 5, 2: 6}}, checkpoint_id=tmp_path)
    imported(tmp_path, state := {"adam": None, "counts": {1: 0}})
    assert_same(state, {"adam": adam.state_dict(), "counts": {1: 5, 2: 6}})
    with pytest.raises(ckptd.StateMismatch, match="whether '1' was one"):
        imported(tmp_path, {"counts": {}})
    (tmp_path / ".metadata").rename(tmp_path / "__0.metadata")
    refused(tmp_path, "use_collectives=False")


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_paths_from_windows(tmp_path, allow_pickle):
    def from_windows(data):
        assert b"pathlib\nPureWindowsPath" in data or b"pathlib._local\nPureWindowsPath" in data
        return data.replace(b"PureWindowsPath", b"WindowsPath")

    state = {"out": pathlib.PureWindowsPath("C:/runs"), "w": torch.ones(2)}
    torch.save(state, tmp_path / "pure")
    with zipfile.ZipFile(tmp_path / "pure") as pure, zipfile.ZipFile(tmp_path / "zip", "w") as out:
        for name in pure.namelist():
            out.writestr(name, from_windows(pure.read(name)) if name.endswith(".pkl") else pure.read(name))
    torch.save(state, tmp_path / "old", _use_new_zipfile_serialization=False)
    (tmp_path / "old").write_bytes(from_windows((tmp_path / "old").read_bytes()))
    (tmp_path / "pickle").write_bytes(from_windows(pickle.dumps(state, 2)))
    dcp.save({"w": state["w"]}, checkpoint_id=tmp_path / "dcp")
    metadata = pickle.loads((tmp_path / "dcp" / ".metadata").read_bytes())
    metadata.storage_meta.checkpoint_id = state["out"]
    (tmp_path / "dcp" / ".metadata").write_bytes(from_windows(pickle.dumps(metadata, 2, fix_imports=False)))

    for name in ["zip", "old", *["pickle"] * allow_pickle]:
        assert_same(foreign.read(tmp_path / name, allow_pickle=allow_pickle), state)
    assert_same(foreign.read(tmp_path / "dcp", allow_pickle=allow_pickle)["w"], state["w"])
