"""`ckptd export` and `ckptd import`."""

import argparse
import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptd
from support.processes import cli, flip
from support.states import Trap, assert_same, weights


@pytest.fixture
def command(shared_sidecar, embedded):
    store = embedded(shared_sidecar.store)

    def call(*args, fails=None):
        done = cli(*args, "--store", store)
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
    assert {*index["weight_map"].values(), "config.json", "model.safetensors.index.json"} == set(os.listdir(out))
    assert len(set(index["weight_map"].values())) > 1
    assert "lm_head.weight" not in index["weight_map"]

    opened = AutoModelForCausalLM.from_pretrained(out)
    assert opened.lm_head.weight is opened.transformer.wte.weight
    assert_same(opened.state_dict(), model.state_dict())

    command("import", f"{run}-back", out, "--step", 1)
    model.save_pretrained(tmp_path / "stock")
    command("import", f"{run}-stock", tmp_path / "stock", "--step", 1)
    for suffix in ("back", "stock"):
        other = GPT2LMHeadModel(config)
        with shared_sidecar.client(f"{run}-{suffix}") as ckpt:
            ckpt.restore({"model": other})
        assert_same(other.state_dict(), model.state_dict())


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
