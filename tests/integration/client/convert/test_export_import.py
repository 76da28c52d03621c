"""`ckptd export` and `ckptd import`."""

import argparse
import collections
import gzip
import json
import os
import pickle
import re
import tarfile
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptd
from ckptd._convert import foreign
from support.processes import FRAMEWORKS, cli, flip
from support.states import Trap, assert_same, weights


@pytest.fixture
def command(shared_sidecar, embedded):
    store = embedded(shared_sidecar.store)

    def call(*args, fails=None, preload=()):
        done = cli(*args, "--store", store, preload=preload)
        if fails:
            assert done.returncode != 0
            assert re.fullmatch(f"ckptd: .*{fails}.*\n", done.stderr), done.stderr
        else:
            assert done.returncode == 0, done.stderr
        return done.stdout

    return call


@pytest.mark.slow
def test_from_pretrained_opens_a_sharded_export_with_tied_weights(connect, shared_sidecar, run, command, tmp_path):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).eval()
    connect().save(1, {"lm": model, "optimizer": torch.optim.SGD(model.parameters())}).wait()
    out = tmp_path / "model"
    command("export", run, "latest", out)
    command("export", run, "latest", out, "--shard-size", "100kB", fails="already exists.*--force")
    command("export", run, "latest", f"{out}/", "--shard-size", "100kB", "--force")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    small = "config.json", "generation_config.json", "model.safetensors.index.json"
    assert {*index["weight_map"].values(), *small} == set(os.listdir(out))
    assert len(set(index["weight_map"].values())) > 1
    assert "lm_head.weight" not in index["weight_map"]

    opened = AutoModelForCausalLM.from_pretrained(out)
    assert opened.lm_head.weight is opened.transformer.wte.weight
    assert_same(opened.state_dict(), model.state_dict())

    command("import", f"{run}-back", out, "--step", 1, preload=FRAMEWORKS)
    model.save_pretrained(tmp_path / "stock")
    command("import", f"{run}-stock", tmp_path / "stock", "--step", 1, preload=FRAMEWORKS)
    for suffix in ("back", "stock"):
        other = GPT2LMHeadModel(config)
        with shared_sidecar.client(f"{run}-{suffix}") as ckpt:
            ckpt.restore({"model": other})
        assert_same(other.state_dict(), model.state_dict())


def test_auto_writes_whatever_fits(export):
    net, step = torch.nn.Linear(2, 2), {"step": 3, "optimizer": {"state": {}, "param_groups": []}}
    for state, files in [
        ({"model_state_dict": dict(net.state_dict())}, ["model.safetensors"]),
        ({"net": net.state_dict()}, ["model.safetensors"]),
        ({"generator": net, "critic": net}, ["critic/model.safetensors", "generator/model.safetensors"]),
        ({"table": torch.ones(2)}, ["state.pt"]),
        ({"model": {"wide": torch.ones(1, dtype=torch.complex128)}}, ["state.pt"]),
    ]:
        out = export(state | step, format="auto")
        assert sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()) == files
    assert_same(torch.load(out / "state.pt"), state | step)
    out = export({"model_state_dict": net.state_dict()} | step)
    assert_same(safetensors.torch.load_file(out / "model.safetensors")["weight"], net.weight.detach())


def save_a_stage(address, run):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.save(1, {"model": torch.nn.Linear(1, 1 + torch.distributed.get_rank())})


@pytest.mark.slow
def test_auto_keeps_apart_the_ranks_whose_models_differ(shared_sidecar, run, launch, command, tmp_path):
    launch(save_a_stage, shared_sidecar.address, run, ranks=2).results()
    command("export", run, 1, tmp_path / "out", "--format", "auto")
    assert [len(torch.load(path)["model"]["bias"]) for path in sorted((tmp_path / "out").iterdir())] == [1, 2]


def test_one_safetensors_file_keeps_every_bit(connect, run, command, tmp_path):
    dtypes = [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.uint16, torch.float64, torch.complex64]
    tensors = {str(dtype): torch.randint(2, (3, 8), dtype=torch.uint8).view(dtype) for dtype in dtypes}
    tensors |= {
        "larger than the buffer": weights(1, 70)["w"].view(7, -1),
        "scalar": torch.tensor(1),
        "none": torch.ones(0),
    }
    connect().save(1, {"a": {"b": tensors | {"note": "text"}}, "wide": torch.ones(1, dtype=torch.complex128)}).wait()
    out = tmp_path / "out.safetensors"
    assert "lacks note" in command("export", run, 1, out, "--key", "a/b")
    loaded = safetensors.torch.load_file(out)
    assert_same({name: loaded.pop(name) for name in tensors} | loaded, tensors)
    command("export", run, 1, tmp_path / "x", fails="say what to export with --key.* a and wide")
    command("export", run, 1, tmp_path / "x", "--key", "a/c", fails="no key 'a/c'.*a/b")
    command("export", run, 1, tmp_path / "x", "--key", "wide", fails="complex128.*--format torch")
    command("export", run, 1, tmp_path / "x.pt", "--format", "safetensors", fails="a name for torch")
    command("export", run, 1, tmp_path, "--format", "auto", fails="needs a new folder")
    assert not (tmp_path / "x").exists()


def test_plain_torch_load_opens_an_export_with_generators(connect, run, command, tmp_path):
    connect().save(1, {"rng": ckptd.RNG()}).wait()
    expected = np.random.rand()
    command("export", run, 1, tmp_path / "out.pt")
    ckptd.RNG().load_state_dict(torch.load(tmp_path / "out.pt")["rng"])
    assert np.random.rand() == expected


def test_a_damaged_checkpoint_leaves_no_export(connect, shared_sidecar, run, command, tmp_path):
    connect().save(1, {"model": weights(1)}).wait()
    flip(next(Path(shared_sidecar.store, run).glob("data/*/*.pack")))
    (tmp_path / "out").mkdir()
    command("export", run, 1, tmp_path / "out", fails="pack is damaged")
    assert os.listdir(tmp_path / "out") == []


def test_a_torch_file_with_everyday_values(connect, run, command, tmp_path):
    state = {
        "w": {"a": torch.rand(3)},
        "args": argparse.Namespace(lr=1),
        "rng": np.random.get_state(),
        "best": np.float64(1),
    }
    torch.save(state, tmp_path / "any name")
    imported = json.loads(command("import", run, tmp_path / "any name", "--step", 5, "--json"))
    assert (imported["step"], imported["status"]) == (5, "durable")
    assert_same(connect().load(), state)
    command("import", run, tmp_path / "any name", "--step", 6, fails="already has checkpoints")


def test_import_runs_no_code_and_names_bad_files(run, command, tmp_path):
    marker = tmp_path / "ran"
    torch.save({"trap": Trap(marker)}, tmp_path / "trap.pt")
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(Trap(marker)))
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "trap.pt").read_bytes()[:300])
    complaints = {"trap.pt": "--allow-pickle", "dcp": "--allow-pickle", "notes.txt": "not a torch file"}
    for name, complaint in (complaints | {"cut.pt": "is damaged", "absent": "there is no file"}).items():
        command("import", run, tmp_path / name, "--step", 1, fails=complaint)
    assert not marker.exists()
    command("import", run, tmp_path / "trap.pt", "--step", 1, "--allow-pickle")
    assert marker.exists()


@pytest.mark.slow
def test_an_export_has_the_dtype_of_its_weights_and_not_of_its_config(connect, run, command, tmp_path):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path / "bf16")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "bf16").float()
    assert model.config.dtype is torch.bfloat16
    model.transformer.wte.weight.data.normal_()
    connect().save(1, {"model": model}).wait()
    command("export", run, 1, tmp_path / "out")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


@pytest.mark.slow
def test_quantized_weights_go_out_and_in_as_a_torch_file(connect, shared_sidecar, run, command, tmp_path):
    from torchao import quantization

    def build():
        quantization.quantize_(model := torch.nn.Linear(32, 32), quantization.Int8WeightOnlyConfig())
        return model

    connect().save(1, {"model": (saved := build())}).wait()
    command("export", run, 1, tmp_path / "out", fails="model/weight is quantized.*--format torch")
    command("export", run, 1, tmp_path / "out.pt")
    command("import", f"{run}-back", tmp_path / "out.pt", "--step", 1)
    with shared_sidecar.client(f"{run}-back") as ckpt:
        ckpt.restore({"model": (model := build())})
    assert_same(model.state_dict(), saved.state_dict())


def as_numpy_1_wrote_it(state, path):
    torch.save(state, path.with_suffix(".new"))
    with zipfile.ZipFile(path.with_suffix(".new")) as new, zipfile.ZipFile(path, "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))
    assert b"numpy.core.multiarray" in path.read_bytes()


def in_shards(state, folder):
    folder.mkdir()
    for key, value in state.items():
        torch.save({key: value}, folder / f"{key}.bin")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {k: f"{k}.bin" for k in state}}))


def in_a_folder(state, folder):
    folder.mkdir()
    torch.save(state, folder / "pytorch_model.bin")
    torch.save(argparse.Namespace(), folder / "training_args.bin")


WRITERS = {
    "numpy 1": (as_numpy_1_wrote_it, None),
    "before torch 1.6": (lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False), None),
    "shards": (in_shards, None),
    "folder": (in_a_folder, None),
    "protocol 4": (lambda state, path: torch.save(state, path, pickle_protocol=4), "pickle protocol 4"),
    "pickle": (lambda state, path: path.write_bytes(pickle.dumps(state)), "a plain pickle"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("write", "cause"), WRITERS.values(), ids=WRITERS)
def test_the_files_that_people_have(connect, run, command, tmp_path, write, cause):
    state = {
        "w": torch.rand(3),
        "best": np.float64(1),
        "seen": np.arange(3),
        "args": types.SimpleNamespace(a=Path("a")),
    }
    write(state, tmp_path / "in")
    if cause:
        command("import", run, tmp_path / "in", "--step", 1, fails=f"{cause}.*--allow-pickle")
    command("import", run, tmp_path / "in", "--step", 1, *["--allow-pickle"] * bool(cause))
    assert_same(connect().load(), state)


def test_the_old_weight_norm_is_imported_and_restores_into_the_new(connect, run, command, tmp_path):
    with pytest.warns(FutureWarning):
        torch.save(torch.nn.utils.weight_norm(torch.nn.Linear(3, 3)).state_dict(), tmp_path / "old.pt")
    command("import", run, tmp_path / "old.pt", "--step", 1)
    ours, theirs = (torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 3)) for _ in range(2))
    connect().restore({"model": ours})
    theirs.load_state_dict(torch.load(tmp_path / "old.pt"))
    assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_cannot_be_imported_has_its_true_cause_named(tmp_path):
    layer = torch.nn.Linear(2, 2)
    torch.save(layer, tmp_path / "whole")
    torch.save({"seen": collections.defaultdict(list, a=[1])}, tmp_path / "default")
    torch.jit.script(layer).save(tmp_path / "script")
    np.savez(tmp_path / "arrays.npz", a=np.ones(2))
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "safe")
    contents = {
        "empty": b"",
        "lfs": b"version https://git-lfs.github.com/spec/v1\n",
        "page": b"\n<!DOCTYPE html>",
        "packed": gzip.compress(b"x"),
        "cut": (tmp_path / "safe").read_bytes()[:-4],
        "dcp/__0_0.distcp": b"",
        "zero/global_step1/mp_rank_00_model_states.pt": b"",
        "sharded/model.safetensors.index.json": b'{"weight_map": {"a": "model-2.safetensors"}}',
        "runs/checkpoint-1/x": b"",
    }
    for name, data in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with tarfile.open(tmp_path / "tar", "w") as archive:
        archive.add(tmp_path / "whole", "model.pt")
    causes = {
        "whole": "run code .*Linear",
        "default": "run code .*defaultdict",
        "script": "TorchScript",
        "arrays.npz": "NumPy file",
        "empty": "is empty",
        "lfs": "git lfs pull",
        "page": "web page",
        "packed": "compressed",
        "tar": "tar archive",
        "cut": "damaged or incomplete",
        "dcp": "no .metadata",
        "zero": "DeepSpeed",
        "sharded": "lacks a part.*model-2",
        "runs": "It has checkpoint-1",
    }
    for name, cause in causes.items():
        with pytest.raises((ValueError, ckptd.UnsupportedValue), match=cause):
            foreign.read(tmp_path / name, allow_pickle=False)
    with zipfile.ZipFile(tmp_path / "whole") as whole, zipfile.ZipFile(tmp_path / "gone", "w") as gone:
        for name in whole.namelist():
            gone.writestr(name, whole.read(name).replace(b"torch.nn.modules.linear", b"lab_code.layers"))
    with pytest.raises(ValueError, match=r"lab_code.*PYTHONPATH"):
        foreign.read(tmp_path / "gone", allow_pickle=True)
    assert_same(foreign.read(tmp_path / "script", allow_pickle=True), layer.state_dict())
