"""The TorchTitan adapter, with its real trainer on CPU ranks."""

import json
import runpy
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptd
from support.processes import ROOT, TITAN, cli, die, error_of
from support.states import raw

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchtitan")]
PRELOAD = TITAN


def build(folder, *, steps=6, seed=0, parallelism=(), ours=None, **checkpoint):
    """`ours` has the settings that only ckptd's manager takes. Without it, the manager is TorchTitan's."""
    import datasets
    from torchtitan.components.checkpointer import CheckpointManager

    datasets.config.HF_DATASETS_CACHE = scratch = Path(tempfile.mkdtemp(dir=Path(folder).parent))
    config = runpy.run_path(str(ROOT / "examples" / "with_torchtitan.py"))["make_config"](scratch)
    del config.model_spec.model.layers[2:]
    config.dump_folder, config.training.steps, config.debug.seed = str(folder), steps, seed
    config.lr_scheduler.total_steps, config.training.mixed_precision_param = 6, "float32"
    for name, value in dict(parallelism).items():
        setattr(config.parallelism, name, value)
    kind = CheckpointManager if ours is None else ckptd.torchtitan.CheckpointManager
    config.checkpoint = kind.Config(**{"enable": True, "interval": 2} | checkpoint | (ours or {}))
    return config.build()


def digest(tensors):
    whole = {name: getattr(tensor, "full_tensor", tensor.detach)() for name, tensor in tensors.items()}
    return {name: hash(raw(tensor)) for name, tensor in whole.items()}


def weights(trainer):
    return digest({name: value for part in trainer.model_parts for name, value in part.state_dict().items()})


def trained(trainer):
    trainer.train()
    trainer.close()
    return weights(trainer)


def unbroken_then_killed(address, folder):
    expected = trained(stock := build(f"{folder}/stock"))
    assert all(p.to_local().numel() < p.numel() for p in stock.model_parts[0].parameters())
    Path(folder, f"report-{dist.get_rank()}").write_text(json.dumps(expected))
    trainer = build(f"{folder}/old", ours={"run": "run", "address": address}, keep_latest_k=2)
    take_step = trainer.train_step

    def step(batches):
        take_step(batches)
        if trainer.step == 5:
            trainer.checkpointer.checkpointer.flush()
            dist.barrier()
            die()

    trainer.train_step = step
    trainer.train()


def every_way_on(address, folder):
    ours, moved = ({"run": run, "address": address} for run in ("run", "moved"))

    class Own(ckptd.torchtitan.CheckpointManager):
        def dcp_save(self, *args, **kwargs):
            raise NotImplementedError

    assert "Own overrides dcp_save" in error_of(lambda: Own(Own.Config(enable=True, run="own")))
    # Its save did not finish.
    Path(folder, "stock/checkpoint/step-6").mkdir(exist_ok=True)
    dist.barrier()
    return {
        "resumed": trained(build(f"{folder}/new", seed=1, ours=ours, keep_latest_k=2, export_dtype="bfloat16")),
        "from TorchTitan's files": trained(build(f"{folder}/stock", seed=1, ours=moved)),
        "from an export": trained(build(f"{folder}/back", seed=1)),
    }


def test_a_job_comes_from_files_survives_a_kill_and_goes_back(serve, embedded, launch, tmp_path):
    sidecar = serve(store=embedded())
    first = launch(unbroken_then_killed, sidecar.address, tmp_path, ranks=2)
    assert first.wait() != 0
    assert "SIGKILL" in first.output, first.output[-6000:]
    expected = json.loads((tmp_path / "report-0").read_text())
    assert not (tmp_path / "old/checkpoint").exists()
    sidecar.restart(wipe=True)
    shutil.rmtree(tmp_path / "stock/checkpoint/step-6")
    done = cli("export", "run", 4, tmp_path / "back/checkpoint/step-4", "--format", "files", "--store", sidecar.store)
    assert done.returncode == 0, done.stderr

    job = launch(every_way_on, sidecar.address, tmp_path, ranks=2)
    for results in job.results():
        assert results == dict.fromkeys(results, expected)
    assert "overlap=True, but" not in job.output
    assert not (tmp_path / "stock/checkpoint/step-6").exists()
    ckpt = sidecar.client()
    assert [c.aliases for c in ckpt.checkpoints()] == [("resumable", "step-4"), ("step-6",)]
    last = ckpt.load()
    assert (set(last), {tensor.dtype for tensor in last["model"].values()}) == (
        {"model", "torchtitan"},
        {torch.bfloat16},
    )


def seed(address, folder, run):
    trainer = build(folder, seed=7, ours={"run": run, "address": address}, create_seed_checkpoint=True)
    trainer.checkpointer.save(curr_step=0, last_step=True)
    trainer.close()
    return weights(trainer)


def everything(trainer):
    state = trainer.optimizers.state_dict()
    return weights(trainer) | digest({key: value for key, value in state.items() if isinstance(value, torch.Tensor)})


def from_the_seed_to_other_layouts(address, folder, run):
    ours, found = {"run": run, "address": address}, {}
    trainer = build(folder, steps=2, ours=ours, last_save_model_only=False)
    trainer.checkpointer.load()
    found["seed"] = weights(trainer)
    trained(trainer)
    found["saved"] = everything(trainer)

    stages = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "GPipe"}
    for name, layout in (("tensor", {"tensor_parallel_degree": 2}), ("stages", stages)):
        found["refusal"] = error_of(build(folder, seed=1, parallelism=layout, ours=ours).checkpointer.load)
        trainer = build(folder, seed=1, parallelism=layout, ours=ours, exclude_from_loading=["dataloader"])
        trainer.checkpointer.load()
        assert trainer.step == 2
        found[name] = everything(trainer)
    trainer.checkpointer.save(4)
    trainer.close()
    trainer = build(folder, seed=2, ours=ours, exclude_from_loading=["dataloader"])
    trainer.checkpointer.load()
    found["from stages"] = everything(trainer)

    tuning = build(folder, seed=3, ours=ours | {"run": f"{run}-tuned"}, initial_load_path=f"ckptd://{run}/step-0")
    tuning.checkpointer.load()
    found["initial"] = weights(tuning)
    found["missing"] = error_of(lambda: build(folder, ours=ours).checkpointer.load(3))
    found["unnamed"] = error_of(lambda: build(folder, ours={"address": address}))
    return found


def test_a_seed_and_other_layouts(shared_sidecar, launch, run, tmp_path):
    (seeded,) = launch(seed, shared_sidecar.address, tmp_path / "out", run, ranks=1).results()
    results = launch(from_the_seed_to_other_layouts, shared_sidecar.address, tmp_path / "out", run, ranks=2).results()
    for found in results:
        assert found["seed"] == found["initial"] == seeded
        assert found["tensor"] == found["from stages"] == found["saved"]
        assert found["stages"].keys() < found["saved"].keys()
        assert 'it must have "dataloader"' in found["refusal"]
        assert "has step 3" in found["missing"]
        assert "needs the name of a run" in found["unnamed"]
    assert results[0]["stages"] | results[1]["stages"] == results[0]["saved"]
