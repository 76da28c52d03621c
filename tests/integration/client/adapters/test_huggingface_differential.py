"""Every trainer and callback that runs offline on a CPU ends the same with ckptd as with the Trainer's own files.

Each case saves every second step, is killed one step before its end, and resumes on a wiped node.
The cases are in support/trainer_cases.py. Only the jobs import that, as it takes long.
"""

import hashlib
import importlib
import importlib.util
import json
import os
import re
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptd
from support.processes import die
from support.states import raw

pytestmark = pytest.mark.slow
PRELOAD = ("ckptd.huggingface", "support.trainer_cases")
NOTE = "saved-by-ckptd.txt"
BULK = re.compile(r".*\.safetensors|.*/optimizer\.pt")
ENCODERS = {"sentence-transformer", "cross-encoder", "sparse-encoder", "multi-vector-encoder"}
# In these, something reads the checkpoint's files, so ckptd must write them all. In the others it must write no bulk.
WRITING_FILES = {"mlflow", *ENCODERS}
# A second rank adds the same to most trainers, so one of each kind runs on two.
ON_TWO_RANKS = {"callbacks", "mlflow", "sigterm", "sft-lora", "dpo", "grpo", "gkd", "sdft", "sentence-transformer"}
WALL_CLOCK = re.compile(r".*(_runtime|_per_second|step_time|_time_s)")

LOGGERS = "transformers.integrations.integration_utils"
# What is not run, by module or by class, with the package that it lacks here.
LACKING = {
    f"{LOGGERS}.AzureMLCallback": "azureml",
    f"{LOGGERS}.ClearMLCallback": "clearml",
    f"{LOGGERS}.CodeCarbonCallback": "codecarbon",
    f"{LOGGERS}.CometCallback": "comet_ml",
    f"{LOGGERS}.DagsHubCallback": "dagshub",
    f"{LOGGERS}.DVCLiveCallback": "dvclive",
    f"{LOGGERS}.FlyteCallback": "flytekit",
    f"{LOGGERS}.NeptuneCallback": "neptune",
    f"{LOGGERS}.SwanLabCallback": "swanlab",
    f"{LOGGERS}.TrackioCallback": "trackio",
    f"{LOGGERS}.WandbCallback": "wandb",
    "transformers.utils.notebook": "IPython",
    "trl.trainer.callbacks.WeaveCallback": "weave",
    "trl.experimental.merge_model_callback": "mergekit",
    "trl.experimental.async_grpo.openenv_harness": "openenv",
}
# And with the server that it talks to.
NEEDING_A_SERVER = {
    f"{LOGGERS}.KubeflowCallback": "Kubeflow's controller",
    "trl.trainer.async_grpo_trainer": "vLLM",
    "trl.experimental.async_grpo": "vLLM",
    "trl.experimental.async_distillation.async_distillation_trainer": "vLLM",
    "trl.experimental.server_distillation.server_distillation_trainer": "vLLM",
}


def name_of(kind):
    return f"{kind.__module__}.{kind.__name__}"


def installed():
    """The trainers and callbacks in the packages' source. A module that can't be imported stands for its classes."""
    import transformers

    both, found = (transformers.Trainer, transformers.TrainerCallback), set()
    for package, bases in {"transformers": both, "trl": both, "sentence_transformers": both[:1]}.items():
        root = Path(importlib.import_module(package).__file__).parent
        for file in root.rglob("*.py"):
            if re.search(rb"\nclass \w+\([^)]*(Trainer|Callback)", file.read_bytes()):
                name = ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
                try:
                    kinds = [one for one in vars(importlib.import_module(name)).values() if isinstance(one, type)]
                except ModuleNotFoundError:
                    found.add(name)
                else:
                    found |= {name_of(kind) for kind in kinds if kind.__module__ == name and issubclass(kind, bases)}
    return sorted(found)


def comparable(value):
    """As JSON that is equal if the values are, bit for bit. The wall clock's figures are left out."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} {hashlib.sha256(raw(value)).hexdigest()[:16]}"
    if isinstance(value, dict):
        return {repr(key): comparable(one) for key, one in value.items() if not WALL_CLOCK.fullmatch(str(key))}
    return [comparable(one) for one in value] if isinstance(value, list | tuple) else repr(value)


def make(case, address):
    """The case's trainer and its Checkpointer. Without an address, it is the stock trainer."""
    import transformers

    from ckptd.huggingface import TrainerMixin
    from support.trainer_cases import CASES, SETTINGS

    ckpt = address and ckptd.Checkpointer(case, address=address)

    def build(kind, config, options, **parts):
        if ckpt:
            kind, parts["checkpointer"] = type(kind.__name__, (TrainerMixin, kind), {}), ckpt
        return kind(args=config(output_dir=case, **SETTINGS | options), **parts)

    print(f"case {case}", flush=True)
    transformers.set_seed(0)
    return CASES[case](build), ckpt


def on_step_end(action):
    import transformers

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            action(state.global_step)

    return Watch()


def cases():
    from support.trainer_cases import CASES

    assert CASES.keys() >= ON_TWO_RANKS
    return [case for case in CASES if case in ON_TWO_RANKS or os.environ.get("WORLD_SIZE", "1") == "1"]


def wait_for_all_ranks():
    if dist.is_initialized():
        dist.barrier()


def train_until_killed(node, address):
    """Each case starts inside a step of the one before. So one SIGKILL ends them all, and none tidies up."""
    from support.trainer_cases import write_models

    os.chdir(node)
    if os.environ.get("RANK", "0") == "0":
        write_models()
    wait_for_all_ranks()
    sys.setrecursionlimit(5000)

    def train(case, *later):
        def go_on(step):
            if step == trainer.args.max_steps - 1:
                if ckpt:
                    ckpt.flush()
                if later:
                    train(*later)
                wait_for_all_ranks()
                die()

        try:
            trainer, ckpt = make(case, address)
            trainer.add_callback(on_step_end(go_on))
            trainer.train()
        except Exception:
            # Here, or the traceback would lead through all the cases before.
            traceback.print_exc()
        sys.exit(f"{case} ended before it was killed")

    train(*cases())


def resume(node, address):
    from support.trainer_cases import open_mlflow_artifacts

    os.chdir(node)
    ends, used = {}, set()
    for case in cases():
        trainer, ckpt = make(case, address)
        trainer.add_callback(on_step_end((steps := []).append))
        before = comparable(trainer.model.state_dict())
        trainer.train(resume_from_checkpoint=True)
        if ckpt:
            ckpt.close()
        assert steps == [trainer.args.max_steps - 1, trainer.args.max_steps], case
        assert comparable(trainer.model.state_dict()) != before, f"{case} has learnt nothing"
        parts = {"weights": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        ends[case] = {name: part.state_dict() for name, part in parts.items()} | {"state": vars(trainer.state)}
        if case == "grpo":
            assert trainer.entropy_coef == pytest.approx(0.6)
        handler = trainer.callback_handler
        used |= {name_of(kind) for one in (trainer, handler, *handler.callbacks) for kind in type(one).__mro__}
    if trainer.is_world_process_zero():
        ends["mlflow"]["artifacts"] = artifacts = open_mlflow_artifacts()
        assert sorted(artifacts) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    return {"ends": comparable(ends), "used": sorted(used)}


def contents(file):
    is_of_two_ranks = file.with_name("rng_state_1.pth").exists()
    if is_of_two_ranks and file.parts[-3] in ENCODERS and file.name in ("training_args.bin", "README.md"):
        # In sentence-transformers all ranks write these at once, each its own version.
        return "any"
    if file.name == "trainer_state.json":
        return comparable(json.loads(file.read_text()))
    if file.name == "optimizer.pt":
        # Its bytes also tell which equal strings were one object.
        return comparable(torch.load(file))
    if file.name == "README.md":
        return [line for line in file.read_text().splitlines() if not line.endswith((" seconds", " minutes"))]
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def files_on(node):
    """TensorBoard's are left out, as their names and records hold the time."""
    files = [file for file in node.rglob("*") if file.is_file() and "tfevents" not in file.name]
    return {str(file.relative_to(node)): contents(file) for file in files}


def differences(ours, theirs, where=""):
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = dict.fromkeys([*theirs, *ours])
        return [line for key in keys for line in differences(ours.get(key), theirs.get(key), f"{where} {key}")]
    return [] if ours == theirs else [f"{where}: {ours!s:.100} with ckptd, {theirs!s:.100} with files"]


def differences_in_files(ours, theirs, when, *, wiped=()):
    """`wiped` are the checkpoints from before the node was wiped. Each gets back only what the job loads of it."""
    ours, expected = files_on(ours), {}
    for name, content in files_on(theirs).items():
        case, folder = name.split("/")[:2]
        if folder.startswith("checkpoint-"):
            note = f"{case}/{folder}/{NOTE}"
            expected[note] = ours.get(note, "a note")
            is_bulk, is_laid_out = BULK.fullmatch(name), f"{case}/{folder}/trainer_state.json" in ours
            if is_bulk and case not in WRITING_FILES:
                continue
            if f"{case}/{folder}" in wiped and name not in ours and (is_bulk or not is_laid_out):
                continue
        expected[name] = content
    return differences(ours, expected, when)


@pytest.mark.parametrize("ranks", [None, 2], ids=["one-rank", "two-ranks"])
def test_each_case_ends_as_it_does_with_files(serve, launch, tmp_path, ranks):
    sidecar = serve()
    ours, theirs = tmp_path / "ckptd" / "node", tmp_path / "files" / "node"
    addresses = {theirs: None, ours: sidecar.address}
    for node, address in addresses.items():
        node.mkdir(parents=True)
        job = launch(train_until_killed, node, address, ranks=ranks)
        assert job.wait() == -signal.SIGKILL or "ended with SIGKILL" in job.output, job.output[-8000:]
    found = differences_in_files(ours, theirs, "after the kill:")

    # The stock trainer gets its checkpoints back, as from a shared disk, and nothing else.
    sidecar.restart(wipe=True)
    wiped = {str(folder.relative_to(ours)) for folder in ours.glob("*/checkpoint-*")}
    for path in [*ours.iterdir(), *(path for path in theirs.glob("*/*") if not path.match("checkpoint-*"))]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    stock, adapted = (launch(resume, node, address, ranks=ranks).results() for node, address in addresses.items())
    for rank, (one, other) in enumerate(zip(adapted, stock, strict=True)):
        found += differences(one["ends"], other["ends"], f"rank {rank}:")
    found += differences_in_files(ours, theirs, "after the resume:", wiped=wiped)
    assert not found, "\n".join(found)

    if ranks is None:
        check_that_none_is_forgotten(set(launch(installed).results()[0]) - set(adapted[0]["used"]))


def check_that_none_is_forgotten(not_run):
    """A class counts as run if it, or a subclass of it, was part of a trainer that resumed."""
    named = LACKING.keys() | NEEDING_A_SERVER.keys()
    assert not {name for name in not_run if named.isdisjoint([name, name.rpartition(".")[0]])}, "neither run nor named"
    assert not named - not_run - {name.rpartition(".")[0] for name in not_run}, "named, but run or gone"
    assert not [package for package in LACKING.values() if importlib.util.find_spec(package)]
