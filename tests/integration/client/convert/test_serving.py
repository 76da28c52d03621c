"""An export that a server can open as it is, and `--dtype`."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

import ckptd
from support.processes import cli
from support.states import assert_same


@pytest.fixture
def export(shared_sidecar, embedded, run):
    store = embedded(shared_sidecar.store)
    return lambda *args: cli("export", run, "latest", *args, "--store", store)


def mixed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3).double(), nn.Linear(3, 3).half())
    model.register_buffer("mask", torch.tensor([0, torch.finfo(torch.float32).min, -torch.inf]))
    model.register_buffer("odd", torch.ones(3, dtype=torch.bool))
    model.register_buffer("tiny", torch.ones(3).to(torch.float8_e4m3fn))
    model.tied = model[0].weight
    return model


@pytest.mark.parametrize(
    ("typed", "dtype"), [("bfloat16", "bfloat16"), ("FP16", "float16"), ("torch.float32", "float32")]
)
def test_weights_are_cast_as_torch_casts_them(connect, export, tmp_path, typed, dtype):
    model, dtype = mixed(), getattr(torch, dtype)
    connect().save(1, {"model": model, "moments": {"w": torch.ones(2, dtype=torch.float64)}}).wait()
    expected = {k: v.to(dtype) if v.is_floating_point() and k != "tiny" else v for k, v in model.state_dict().items()}
    expected["mask"][1] = torch.finfo(dtype).min
    for name in ("out.safetensors", "out.pt"):
        assert export(tmp_path / name, "--dtype", typed).returncode == 0
    whole, single = torch.load(tmp_path / "out.pt"), safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert_same(dict(whole["model"]), expected)
    assert whole["model"]["tied"] is whole["model"]["0.weight"]
    assert whole["moments"]["w"].dtype == torch.float64
    assert_same(single, {key: expected[key] for key in single})
    assert single.keys() == expected.keys() - {"0.weight"}


def test_a_cast_never_makes_a_weight_infinite(connect, export, tmp_path):
    connect().save(1, {"model": {"big": torch.tensor([1.0, 1e6])}}).wait()
    assert "big has values that are too large for float16" in export(tmp_path / "a", "--dtype", "half").stderr
    assert "bfloat16, float16 or float32, not 'int8'" in export(tmp_path / "b", "--dtype", "int8").stderr
    assert (
        "Leave --key, --rank and --dtype out" in export(tmp_path / "c", "--dtype", "bf16", "--format", "files").stderr
    )
    assert not list(tmp_path.glob("[abc]/*"))


def language_model(kind="GPT2", **sizes):
    import transformers

    config = getattr(transformers, f"{kind}Config")(vocab_size=8, bos_token_id=0, eos_token_id=1, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.slow
def test_a_plain_loop_exports_all_that_a_server_needs(connect, export, tmp_path):
    import tokenizers
    import transformers

    model, ckpt = language_model(n_layer=1, n_embd=8, n_head=2), connect()
    ckpt.save(1, {"model": model}).wait()
    assert "has no tokenizer or chat template" in export(tmp_path / "bare").stdout

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("abcdefgh")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    templates = {"default": "{{ messages[0].content }} h", "tools": "g"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates)
    model.generation_config.update(max_new_tokens=2, min_new_tokens=2)
    ckpt.save(2, {"model": model} | ckptd.huggingface.serving_files(model, tokenizer)).wait()
    done = export(tmp_path / "out", "--dtype", "bf16")
    assert (done.returncode, "Note" in done.stdout) == (0, False)

    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    opened = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert opened.chat_template == templates
    assert_same(served.state_dict(), model.bfloat16().state_dict())
    prompt = opened.apply_chat_template([{"role": "user", "content": "b c"}], return_tensors="pt")["input_ids"]
    assert served.generate(prompt)[0].tolist() == model.generate(torch.tensor([[1, 2, 7]]))[0].tolist()

    assert export(tmp_path / "out", "--force").returncode == 0
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.float32

    # Another model's files would be served beside these weights.
    (tmp_path / "out" / "model.safetensors").unlink()
    for name in ("config.json", "tokenizer.json"):
        right = (file := tmp_path / "out" / name).read_text()
        file.write_text("{}")
        assert f"{name} already exists. Pass --force" in export(tmp_path / "out").stderr
        file.write_text(right)
    assert export(tmp_path / "out").returncode == 0
    (tmp_path / "out" / "config.json").write_text('{"n_layer": 12}')
    assert export(tmp_path / "out", "--force").returncode == 0
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").n_layer == 1


@pytest.mark.slow
def test_what_is_left_out_has_a_note(connect, export, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = language_model("Mixtral", num_hidden_layers=1, num_local_experts=2, **sizes)
    model.generation_config.update(do_sample=False, temperature=0.5)
    connect().save(1, {"model": model} | ckptd.huggingface.serving_files(model)).wait()
    notes = " ".join(json.loads(export(tmp_path / "out", "--json").stdout)["notes"])
    for part in ("lacks the generation config", "no tokenizer or chat"):
        assert part in notes
    assert_same(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
