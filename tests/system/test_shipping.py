"""The package, the demo, the examples and the benchmarks, run as a user would run them."""

import contextlib
import os
import re
import runpy
import shutil
import signal
import site
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch

from support import on_cpu
from support.processes import BIN, FRAMEWORKS, MEGATRON, ROOT, TITAN, cli_json, eventually, free_port, need, output_of
from support.s3 import S3Server
from support.states import assert_same, weights

PACKAGES = {"ckptd", "ckptd_common", "ckptd_proto", "ckptd_service"}
USE = """
    import sys, ckptd, torch
    assert ckptd.__file__.startswith(sys.prefix), ckptd.__file__
    with ckptd.Checkpointer("run") as ckpt:
        ckpt.save(3, {"w": torch.arange(4)})
    state = {"w": torch.zeros(4, dtype=torch.int64)}
    with ckptd.Checkpointer("run") as ckpt:
        print(ckpt.restore(state).step, state["w"].tolist())
"""


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_copy_that_pip_has_installed_from_git_saves_and_restores(tmp_path, embedded):
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    output_of(sys.executable, "-m", "pip", "--quiet", "--python", python, "install", "--no-deps", f"git+file://{ROOT}")
    # The dependencies are borrowed from here. A path entry does not bring the editable ckptd with it.
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    embedded(tmp_path / "checkpoints")
    printed, saving, restored = output_of(python, "-c", textwrap.dedent(USE), cwd=tmp_path).splitlines()
    assert printed == "3 [0, 1, 2, 3]"
    assert saving.endswith(f"to the folder {tmp_path / 'checkpoints'}")
    assert "restored step 3 of run 'run'" in restored
    assert re.search(r"^run +1 +3 ", output_of(python.with_name("ckptd"), "ls", cwd=tmp_path), re.MULTILINE)
    assert (packages / "ckptd_service/api/dashboard/index.html").exists()
    assert {path.parent.name for path in packages.glob("*/py.typed")} == {
        "ckptd",
        "ckptd_common",
        "ckptd_proto",
        "ckptd_service",
    }


@pytest.mark.slow
def test_the_demo():
    output = output_of(sys.executable, ROOT / "examples" / "demo.py")
    digests = re.findall(r"(?:resumed from memory|uninterrupted) +(\w{16})", output)
    assert len(digests) == 2
    assert digests[0] == digests[1]
    assert "SIGKILL" in output


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_fine_tuning_gpt2_is_killed_and_resumes_from_s3_bit_for_bit(serve, cleanup, tmp_path):
    need("minio")
    cleanup.callback(shutil.rmtree, tmp_path / "minio")
    s3 = cleanup.enter_context(contextlib.closing(S3Server("minio", tmp_path / "minio")))
    sidecar = serve("--buffer-size", "4Gi", store=f"s3://{s3.bucket()}/runs", env=s3.env)
    env = os.environ | {"CKPTD_ADDRESS": sidecar.address, "OMP_NUM_THREADS": "2"}
    # Threads that spin and small pages would take most of the time.
    env |= {"OMP_WAIT_POLICY": "PASSIVE", "THP_MEM_ALLOC_ENABLE": "1"}

    def command(run, steps, every):
        script = [sys.executable, ROOT / "examples" / "finetune_gpt2.py", "--context=16"]
        return [*script, f"--run={run}", f"--steps={steps}", f"--save-every={every}"]

    def losses(output):
        return re.findall(r"step \d+  loss \S+  tokens \d+", output)

    ckpt = sidecar.client("resumed")
    with subprocess.Popen(command("resumed", 100, 2), env=env, stdout=subprocess.PIPE, text=True) as job:
        try:
            first = losses(job.stdout.readline() + job.stdout.readline())
            eventually(lambda: any(c.status != "incomplete" for c in ckpt.checkpoints()) or job.poll())
        finally:
            job.kill()
    assert job.returncode == -signal.SIGKILL
    eventually(lambda: not sidecar.get("/v1/status")["queue"], 300)
    sidecar.restart(wipe=True)
    # It is step 2, unless the job has got to its next save before the signal.
    step = ckpt.get().step
    output = output_of(*command("resumed", step + 2, 100), env=env)
    assert f"restored step {step} of run 'resumed' from store" in output
    unbroken = losses(output_of(*command("unbroken", step + 2, 100), env=env))
    assert (first, losses(output)) == (unbroken[:2], unbroken[step:])
    assert cli_json("show", "resumed", "final", "--store", sidecar.store, env=s3.env)["nbytes"] > 1.49e9
    # Python's and NumPy's generators start at random, and the example draws from neither.
    keys = ["model", "optimizer", "warmup", "tokens", "rng/torch"]
    assert_same(ckpt.load("final", keys=keys), sidecar.client("unbroken").load("final", keys=keys))


@pytest.mark.slow
def test_the_2d_example_resumes_under_other_layouts(shared_sidecar, run):
    env = os.environ | {"CKPTD_ADDRESS": shared_sidecar.address}

    def losses(name, ranks, *args):
        launcher = (
            [BIN / "torchrun", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
            if ranks
            else [sys.executable]
        )
        output = output_of(*launcher, ROOT / "examples" / "train_2d.py", "--name", name, *args, env=env)
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    resumed = (
        losses(run, 4, "--tensor-parallel=2", "--steps=10")
        + losses(run, 3, "--steps=20")
        + losses(run, 0, "--steps=30")
    )
    assert len(resumed) == 3
    assert resumed == pytest.approx(losses(f"{run}-unbroken", 0, "--steps=30"), abs=2e-3)


def run_example(folder, name, *args):
    os.chdir(folder)
    sys.argv = [name, *map(str, args)]
    if "--fsdp" in args:
        on_cpu.accelerate_shards()
    # The test's launcher has made the group, and ends it.
    with mock.patch.multiple(torch.distributed, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        runpy.run_path(str(ROOT / "examples" / f"with_{name}.py"), run_name="__main__")


def train_score_and_generate(folder):
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=1)).save_pretrained(folder)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    for name, *args in (
        ("finetune_gpt2", f"--model={folder}", "--steps=6", "--save-every=1", "--context=16", "--keep-best"),
        ("evaluate", "--timeout=0", "--batches=1"),
        ("generate", "--timeout=0", "--tokens=3"),
    ):
        sys.argv = [name, *args]
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.slow
def test_the_examples_that_follow_a_run(serve, launch, tmp_path):
    sidecar = serve()
    job = launch(train_score_and_generate, tmp_path / "gpt", env={"CKPTD_ADDRESS": sidecar.address}, preload=FRAMEWORKS)
    job.results()
    scores = {int(step): float(loss) for step, loss in re.findall(r"step (\d+)  val_loss (\S+)", job.output)}
    assert list(scores) == [1, 2, 3, 4, 5, 6]
    assert {c.step for c in sidecar.client("gpt2").checkpoints()} == {min(scores, key=scores.get), 5, 6}
    assert re.findall(r"step (\d+)  .The with statement.", job.output) == ["6"]


EXAMPLES = [
    *((name, [], None, FRAMEWORKS) for name in ("accelerate", "lightning", "huggingface")),
    ("huggingface", ["--fsdp"], 2, FRAMEWORKS),
    ("huggingface", ["--zero", 3], 2, FRAMEWORKS),
    ("deepspeed", [], 1, FRAMEWORKS),
    pytest.param("torchtitan", [], 2, TITAN, marks=pytest.mark.xdist_group("torchtitan")),
    pytest.param("megatron", ["--tensor-parallel", 2], 2, MEGATRON, marks=pytest.mark.xdist_group("megatron")),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags", "ranks", "preload"), EXAMPLES)
def test_the_framework_examples_resume(serve, launch, tmp_path, name, flags, ranks, preload):
    sidecar = serve()
    env = {"CKPTD_ADDRESS": sidecar.address, "HF_DATASETS_CACHE": str(tmp_path)}
    for steps in (5, 10):
        job = launch(run_example, tmp_path, name, "--steps", steps, *flags, ranks=ranks, env=env, preload=preload)
        job.results()
        assert f"done at step {steps}" in job.output
    assert f"restored step 5 of run '{name}-example'" in job.output
    summary = sidecar.get(f"/v1/runs/{name}-example")
    assert (summary["latest"]["health"], summary["last_job"]["resumed_step"]) == ("ok", 5)
    assert "suspect" not in sidecar.log


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_benchmarks_run():
    output = output_of(sys.executable, "-m", "benchmarks", "--tiny", "--repeats", "1", cwd=ROOT)
    assert re.search(r"\| ckptd, overlap \| [\d.]+ \|", output)


@pytest.mark.slow
def test_the_gpu_check_rehearses_on_a_cpu():
    checks = ["growth", "signs", "resume", "fsdp2", "speed"]
    command = "make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--device cpu --size 32MB {' '.join(checks)}"
    output = output_of(*command, cwd=ROOT)
    assert re.findall(r"^\| (\S+) \| ok \|", output, re.MULTILINE) == checks
    assert re.search(r"\| dcp.async_save \| [\d.]+ \|", output)


def test_the_sidecar_never_loads_torch(serve):
    sidecar = serve(fresh=True)
    ckpt = sidecar.client()
    ckpt.save(1, weights(1)).wait()
    assert_same(ckpt.load(), weights(1))
    with open(f"/proc/{sidecar.process.pid}/maps") as maps:
        assert "libtorch" not in maps.read()
