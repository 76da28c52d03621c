"""The docs' samples run as they stand, and what the docs name exists."""

import ast
import functools
import os
import re
import runpy
import shlex
import subprocess
import types
from pathlib import Path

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


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def plain():
    state = training()
    names = {"state": state, "train_step": lambda: train(state) or 0.5, "steps": 3, "step": 1, "batch_tokens": 8}
    return names | state | {"loss": 0.5, "val_loss": 0.5, "dcp": dcp, "ckpt": ckptd.Checkpointer("other")}


def with_a_run():
    names = plain() | {"ckpt": ckptd.Checkpointer("gpt2")}
    names["ckpt"].save(1, names["state"]).wait()
    return names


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


# Their samples have tests of their own.
APART = ("format.md", "tutorial.md")
# What each other page's samples take for granted.
GIVEN = {
    **dict.fromkeys(["README.md", "adapters.md", "client.md", "clusters.md", "history.md", "overlap.md"], plain),
    **dict.fromkeys(["health.md", "inspecting.md"], plain),
    **dict.fromkeys(["following.md", "recipes.md"], with_a_run),
    "distributed.md": with_dcp,
    "deepspeed.md": with_deepspeed,
    "lightning.md": with_lightning,
    "huggingface.md": with_huggingface,
    "accelerate.md": with_accelerate,
    "torchtitan.md": with_torchtitan,
    "megatron.md": with_megatron,
}
PRELOADS = dict.fromkeys(["accelerate.md", "deepspeed.md", "huggingface.md", "lightning.md"], FRAMEWORKS)
PRELOADS |= {"torchtitan.md": TITAN, "megatron.md": MEGATRON}


def run_page(page, folder):
    os.chdir(folder)
    names = GIVEN[Path(page).name]() | {"ckptd": ckptd, "torch": torch}
    for sample in samples(Path(page), "python"):
        exec(sample, names)
    names["ckpt"].close()


@pytest.mark.slow
# They share the bucket's name, and so one embedded sidecar.
@pytest.mark.xdist_group("bucket")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page, "python") and page.name not in APART], ids=lambda page: page.name
)
def test_the_python_samples(page, s3, launch, embedded, tmp_path, cleanup):
    # Here too, as the endpoint decides which folder the sidecar leaves behind.
    os.environ.update(s3.env)
    s3.client.create_bucket(Bucket="bucket")
    cleanup.callback(s3.remove_bucket, "bucket")
    in_bucket = "s3://bucket/runs" in samples(page, "python")[0]
    store = embedded("s3://bucket/runs") if in_bucket else embedded(tmp_path / "checkpoints")
    ranks = 1 if page.name in ("deepspeed.md", "torchtitan.md", "megatron.md") else None
    launch(run_page, page, tmp_path, ranks=ranks, preload=PRELOADS.get(page.name)).results()
    assert cli_json("ls", "--store", store)[0]["latest"]["status"] == "durable"


@pytest.mark.slow
def test_the_samples_of_export_and_import(embedded, tmp_path):
    state = training() | {"ema": training(1)["model"]}
    with ckptd.Checkpointer("gpt2", store=embedded(tmp_path / "checkpoints")) as ckpt:
        ckpt.save(1000, state, tags=["final"])
    dcp.save({"model": state["model"].state_dict()}, checkpoint_id=tmp_path / "dcp-folder", no_dist=True)
    exports, imports = samples(ROOT / "docs" / "convert.md", "sh")
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    output_of("bash", "-ec", exports, cwd=tmp_path, env=env)
    for number, line in enumerate(imports.splitlines()):
        store = embedded(tmp_path / f"store-{number}")
        output_of("bash", "-ec", line, cwd=tmp_path, env=env | {"CKPTD_STORE": store})
        assert cli_json("show", "gpt2", "--store", store)["status"] == "durable"


def test_every_command_in_the_docs_has_its_flags():
    commands, checked = typer.main.get_command(app).commands, 0
    for page in PAGES:
        lines = [line for sample in samples(page, "sh") for line in sample.splitlines()]
        assert subprocess.run(["bash", "-nc", "\n".join(lines)], check=False).returncode == 0
        for line in [*lines, *re.findall(r"`(ckptd [a-z][^`]*)`", page.read_text())]:
            if line.startswith("ckptd "):
                _, name, *words = shlex.split(re.sub(r"[][]", "", line), comments=True)
                flags = {flag for parameter in commands[name].params for flag in parameter.opts}
                assert {word for word in words if word.startswith("--")} <= flags, line
                checked += 1
    assert checked > 30


def test_the_scrape_config(tmp_path):
    (sample,) = samples(ROOT / "docs" / "monitoring.md", "yaml")
    (tmp_path / "config").write_text(yaml.dump(yaml.safe_load(sample)))
    assert "SUCCESS" in output_of(need("promtool"), "check", "config", "--syntax-only", tmp_path / "config")


def test_the_charts_sample_values():
    (sample,) = samples(ROOT / "docs" / "kubernetes.md", "yaml")
    rendered = output_of(need("helm"), "template", ROOT / "deploy" / "helm" / "ckptd", "--values", "-", input=sample)
    assert "my-registry/ckptd:" in rendered


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    tests = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests


def test_the_metrics_page_lists_every_metric():
    page = (ROOT / "docs" / "monitoring.md").read_text()
    for name in re.findall(r"^metric ckptd_(\w+)", (TESTS / "fixtures" / "surface.txt").read_text(), re.MULTILINE):
        assert f"`{name}`" in page


def test_the_architecture_page_names_real_files_classes_and_methods():
    files = [path for folder in ("client", "service") for path in (ROOT / folder).rglob("*.py")]
    page = (ROOT / "docs" / "architecture.md").read_text()
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", page):
        assert name == "proto/" or any(f"/{name}" in str(file) for file in files), name
    classes = [
        node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ClassDef)
    ]
    known = {c.name for c in classes} | {
        f"{c.name}.{getattr(member, 'name', '')}" for c in classes for member in c.body
    }
    named = set(re.findall(r"`(_?[A-Z]\w+(?:\.\w+)?)`", page))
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
