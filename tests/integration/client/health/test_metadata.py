"""The user's metadata, and what ckptd records by itself."""

import argparse
import dataclasses
import enum
import json
import math
import os
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch

from support.processes import cli, need, output_of
from support.states import weights


class Schedule(enum.Enum):
    COSINE = "cosine"


@dataclasses.dataclass
class Config:
    betas: tuple = (0.9, 0.95)
    schedule: Schedule = Schedule.COSINE
    clip: float = math.inf


def test_metadata_comes_back_as_json_has_it_and_never_enters_a_state(serve):
    sidecar = serve()
    args = argparse.Namespace(lr=np.float32(0.5), out=Path("a/b"), dtype=torch.bfloat16, seed=2**70, file="\udcff")
    given = {"args": args, "config": Config(), "labels": {0: "cat", None: "é \x1b[2J"}, "empty": {}, "one": 1.0}
    with sidecar.client() as ckpt:
        save = ckpt.save(1, weights(1), metadata=given)
        args.lr = "changed since"
        assert save.wait().metadata["args"]["lr"] == 0.5
        ckpt.save(2, weights(2), metadata=save.checkpoint.metadata | {"one": 1})
    ckpt = sidecar.restart(wipe=True).client()
    found = ckpt.restore(state := weights(0), 1, rest=True)
    assert list(state) == list(weights(0))
    assert {key: value for key, value in found.metadata.items() if key != "ckptd"} == {
        "args": {"lr": 0.5, "out": "a/b", "dtype": "torch.bfloat16", "seed": 2**70, "file": "\\udcff"},
        "config": {"betas": [0.9, 0.95], "schedule": "cosine", "clip": "Infinity"},
        "labels": {"0": "cat", "null": "é \x1b[2J"},
        "empty": {},
        "one": 1.0,
    }
    assert [repr(c.metadata["one"]) for c in ckpt.checkpoints()] == ["1.0", "1"]
    assert sidecar.get("/v1/runs/run/checkpoints/1")["metadata"] == found.metadata
    shown = cli("show", "run", 1, "--store", sidecar.store).stdout
    assert "config/betas = [0.9, 0.95]" in shown
    assert "\x1b" not in shown


@pytest.mark.slow
def test_training_arguments_keep_their_token_to_themselves(connect, tmp_path):
    from transformers import TrainingArguments

    arguments = TrainingArguments(tmp_path, learning_rate=0.25, hub_token="made-up", report_to=[])
    stored = connect().save(1, {}, metadata=arguments).wait().metadata
    assert (stored["learning_rate"], "made-up" in json.dumps(stored)) == (0.25, False)


def doubled(times):
    value = []
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("metadata", "complaint"),
    [
        ("notes", "must be a dict"),
        ({"a": {"b": [torch.ones(2)]}}, "metadata/a/b/0 is a Tensor.*put it in the state"),
        ({"ckptd": 1}, "records by itself"),
        ({1: 0, "1": 0}, "two keys that are both '1'"),
        ({"text": "é" * 40_000}, "more than 64.0 KiB"),
        ({"bomb": doubled(30)}, "more than 64.0 KiB"),
        ({"deep": doubled(40)}, "nested more than 32 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_metadata_is_refused_and_the_next_save_works(connect, metadata, complaint):
    ckpt = connect()
    with pytest.raises((ValueError, TypeError), match=complaint):
        ckpt.save(1, {}, metadata=metadata)
    assert len(ckpt.save(1, {}, metadata={"text": "x" * 65_000}).wait().metadata["text"]) == 65_000


def test_the_error_for_a_metric_that_is_no_number_points_to_metadata(connect):
    with pytest.raises(ValueError, match=r"'note' must be one number.*save\(metadata=\.\.\.\)"):
        connect().save(1, {}, metrics={"note": "warm-up"})


SCRIPT = """
import json, ckptd
from ckptd._saving import provenance

# However busy the machine is.
provenance.find_out().is_known.wait()
print(json.dumps(ckptd.Checkpointer("run").save(1, {}).wait().metadata))
"""


@pytest.mark.slow
def test_what_is_recorded_by_itself(serve, tmp_path):
    def git(*args):
        command = [need("git"), "-c", "user.name=test", "-c", "user.email=test@example.com", *args]
        return output_of(*command, cwd=tmp_path).strip()

    (script := tmp_path / "train.py").write_text("")
    git("init")
    git("add", "train.py")
    git("commit", "--no-gpg-sign", "--message", "Begin")
    script.write_text(SCRIPT)
    env = os.environ | {"CKPTD_ADDRESS": serve().address, "SLURM_JOB_ID": "4711", "HF_TOKEN": "hunter2"}
    said = subprocess.check_output([sys.executable, script, "--password=hunter2"], env=env, cwd="/", text=True)
    recorded = json.loads(said)["ckptd"]
    assert recorded.pop("versions").items() >= {"torch": torch.__version__, "ckptd": version("ckptd")}.items()
    assert recorded == {
        "host": socket.gethostname(),
        "script": "train.py",
        "git": {"commit": git("rev-parse", "HEAD"), "dirty": True},
        "job_id": "4711",
    }
