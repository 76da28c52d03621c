"""The docs' samples run as they stand, and what the docs name exists."""

import ast
import functools
import os
import re
import runpy
import shlex
import subprocess
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
import typer.main
import yaml

import ckptd
from ckptd_service.cli import app
from ckptd_service.waits import Waits
from support.processes import BIN, FRAMEWORKS, MEGATRON, ROOT, TESTS, TITAN, cli_json, need, output_of
from support.states import train, training

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(place, language):
    """The samples at `place`, which is a page's file name, or `NAME#HEADING` for one of its sections."""
    name, _, heading = place.partition("#")
    (text,) = (page.read_text() for page in PAGES if page.name == name)
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def plain():
    state = training()
    names = {"state": state, "train_step": lambda: train(state) or 0.5, "steps": 3, "step": 1, "batch_tokens": 8}
    return names | state | {"loss": 0.5, "val_loss": 0.5, "dcp": dcp, "ckpt": ckptd.Checkpointer("other")}


def with_dcp():
    names = plain()
    return names | {"state": names["model"].state_dict()}


def with_deepspeed():
    from support.plain_deepspeed import deepspeed

    config = {"train_batch_size": 2, "optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    return {"deepspeed": deepspeed, "model": torch.nn.Linear(2, 2), "config": config, "epoch": 1}


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            # The sample sets no limit on the epochs.
            self.trainer.should_stop = True
            self.log("val_loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    return {"L": lightning, "model": Model(), "data": torch.utils.data.DataLoader(torch.ones(1, 2)), "state": {"n": 1}}


def with_huggingface():
    import transformers

    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 10, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    args = transformers.TrainingArguments("output", max_steps=2, save_steps=1, report_to=[])
    return {"model": model, "args": args, "data": [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]}


def with_accelerate():
    import accelerate

    names = {"model": (model := torch.nn.Linear(2, 2)), "optimizer": torch.optim.SGD(model.parameters())}
    return names | {
        "accelerator": accelerate.Accelerator(),
        "loader": torch.utils.data.DataLoader([1]),
        "tokenizer": None,
    }


def with_torchtitan():
    config = runpy.run_path(str(ROOT / "examples" / "with_torchtitan.py"))["make_config"](Path("assets").absolute())
    config.training.steps = 1

    def train():
        (trainer := config.build()).train()
        trainer.close()

    return {"config": config, "ckpt": types.SimpleNamespace(close=train)}


def with_megatron():
    example = runpy.run_path(str(ROOT / "examples" / "with_megatron.py"))
    return {"step": 1, "sharded_state_dict": functools.partial(example["sharded_state_dict"], *example["build"]())}


class Setting(NamedTuple):
    """What some samples take for granted, and the process that runs them."""

    names: Callable
    preload: tuple | None = None
    ranks: int | None = None


# The samples of a page, or of one of its sections, run in order in one process.
SETTINGS = {
    **dict.fromkeys(["README.md", "adapters.md", "client.md", "clusters.md"], Setting(plain)),
    **dict.fromkeys(["health.md", "history.md", "overlap.md"], Setting(plain)),
    "distributed.md": Setting(with_dcp),
    "trainers.md#Hugging Face Trainer": Setting(with_huggingface, FRAMEWORKS),
    "trainers.md#Accelerate": Setting(with_accelerate, FRAMEWORKS),
    "trainers.md#Lightning": Setting(with_lightning, FRAMEWORKS),
    "trainers.md#DeepSpeed": Setting(with_deepspeed, FRAMEWORKS, ranks=1),
    "trainers.md#TorchTitan": Setting(with_torchtitan, TITAN, ranks=1),
    "trainers.md#Megatron-Core": Setting(with_megatron, MEGATRON, ranks=1),
}


def test_every_python_sample_is_run():
    # The samples of these pages have tests of their own.
    places = [*SETTINGS, "format.md", "ray.md", "tutorial.md"]
    assert all(sample in (ROOT / "examples" / "with_ray.py").read_text() for sample in samples("ray.md", "python"))
    run = [sample for place in places for sample in samples(place, "python")]
    assert sorted(run) == sorted(sample for page in PAGES for sample in samples(page.name, "python"))


def run_samples(place, folder):
    os.chdir(folder)
    names = SETTINGS[place].names() | {"ckptd": ckptd, "torch": torch}
    for sample in samples(place, "python"):
        exec(sample, names)
    names["ckpt"].close()


@pytest.mark.slow
# They share the bucket's name, and so one embedded sidecar.
@pytest.mark.xdist_group("bucket")
@pytest.mark.parametrize("place", SETTINGS)
def test_the_python_samples(place, s3, launch, embedded, tmp_path, cleanup):
    # Here too, as the endpoint decides which folder the sidecar leaves behind.
    os.environ.update(s3.env)
    s3.client.create_bucket(Bucket="bucket")
    cleanup.callback(s3.remove_bucket, "bucket")
    in_bucket = "s3://bucket/runs" in samples(place, "python")[0]
    store = embedded("s3://bucket/runs") if in_bucket else embedded(tmp_path / "checkpoints")
    launch(run_samples, place, tmp_path, ranks=SETTINGS[place].ranks, preload=SETTINGS[place].preload).results()
    assert cli_json("ls", "--store", store)[0]["latest"]["status"] == "durable"


@pytest.mark.slow
def test_the_samples_of_export_and_import(embedded, tmp_path):
    state = training() | {"ema": training(1)["model"]}
    with ckptd.Checkpointer("gpt2", store=embedded(tmp_path / "checkpoints")) as ckpt:
        ckpt.save(1000, state, tags=["final"])
    dcp.save({"model": state["model"].state_dict()}, checkpoint_id=tmp_path / "dcp-folder", no_dist=True)
    (exports,), (imports,) = samples("commands.md#Export", "sh"), samples("commands.md#Import", "sh")
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    output_of("bash", "-ec", exports, cwd=tmp_path, env=env)
    for number, line in enumerate(imports.splitlines()):
        store = embedded(tmp_path / f"store-{number}")
        output_of("bash", "-ec", line, cwd=tmp_path, env=env | {"CKPTD_STORE": store})
        assert cli_json("show", "gpt2", "--store", store)["status"] == "durable"


def test_every_command_in_the_docs_has_its_flags():
    commands, checked = typer.main.get_command(app).commands, 0
    for page in PAGES:
        lines = [line for sample in samples(page.name, "sh") for line in sample.splitlines()]
        assert subprocess.run(["bash", "-nc", "\n".join(lines)], check=False).returncode == 0
        for line in [*lines, *re.findall(r"`(ckptd [a-z][^`]*)`", page.read_text())]:
            if line.startswith("ckptd "):
                _, name, *words = shlex.split(re.sub(r"[][]", "", line), comments=True)
                flags = {flag for parameter in commands[name].params for flag in parameter.opts}
                assert {word for word in words if word.startswith("--")} <= flags, line
                checked += 1
    assert checked > 30


def test_the_scrape_config(tmp_path):
    (sample,) = samples("monitoring.md", "yaml")
    (tmp_path / "config").write_text(yaml.dump(yaml.safe_load(sample)))
    assert "SUCCESS" in output_of(need("promtool"), "check", "config", "--syntax-only", tmp_path / "config")


def test_the_charts_sample_values():
    (sample,) = samples("deploy.md", "yaml")
    rendered = output_of(need("helm"), "template", ROOT / "deploy" / "helm" / "ckptd", "--values", "-", input=sample)
    assert "my-registry/ckptd:" in rendered


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    tests = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests


def test_the_pages_that_other_files_name_exist():
    folders = ("benchmarks", "client", "common", "deploy", "examples", "proto", "service")
    files = [
        path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file() and path.suffix != ".pyc"
    ]
    named = {name for path in files for name in re.findall(rb"docs/(\w+\.md)", path.read_bytes())}
    assert named
    assert {name.decode() for name in named} <= {page.name for page in PAGES}


def test_the_metrics_page_lists_every_metric():
    page = (ROOT / "docs" / "monitoring.md").read_text()
    for name in re.findall(r"^metric ckptd_(\w+)", (TESTS / "fixtures" / "surface.txt").read_text(), re.MULTILINE):
        assert f"`{name}`" in page


def test_the_architecture_page_names_real_files_classes_and_methods():
    files = [path for folder in ("client", "service", "common") for path in (ROOT / folder).rglob("*.py")]
    page = (ROOT / "docs" / "architecture.md").read_text()
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", page):
        assert name == "proto/" or any(f"/{name}" in str(file) for file in files), name
    named = set(re.findall(r"`(_?[A-Z]\w+(?:\.\w+)?)`", page))
    wanted = re.compile(rf"^class ({'|'.join(name.partition('.')[0] for name in named)})\b", re.MULTILINE)
    sources = filter(wanted.search, (file.read_text() for file in files))
    classes = [node for source in sources for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    known = {c.name for c in classes} | {
        f"{c.name}.{getattr(member, 'name', '')}" for c in classes for member in c.body
    }
    assert len(named) > 40
    assert named <= known


def test_the_sidecars_page_lists_every_wait_with_its_default():
    rows = re.findall(r"^\| (`[a-z_`, ]+`) \| ([\d., ]+) \|", (ROOT / "docs" / "sidecar.md").read_text(), re.MULTILINE)
    listed = {
        name: float(n)
        for names, seconds in rows
        for name, n in zip(re.findall(r"\w+", names), seconds.split(","), strict=True)
    }
    assert listed == vars(Waits())
