"""The DeepSpeed adapter, with the real engine on CPU ranks."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptd
from support.processes import FRAMEWORKS, cli, die, error_of, eventually
from support.states import raw

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deepspeed")]
STAGES = (0, 1, 2, 3)
PRELOAD = FRAMEWORKS


def start(stage, seed=0, **more):
    import deepspeed

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 1))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5, "warmup_max_lr": 0.01}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config | more)[0]


def attached(stage, address, seed=0, run="zero", **options):
    engine, ckpt = start(stage, seed), ckptd.Checkpointer(f"{run}-{stage}", address=address, **options)
    ckptd.deepspeed.attach(engine, ckpt)
    return engine, ckpt


def train(engine, until):
    while engine.global_steps < until:
        generator = torch.Generator().manual_seed(100 * engine.global_steps + dist.get_rank())
        inputs = torch.randn(4, 8, generator=generator).to(torch.bfloat16 if engine.bfloat16_enabled() else None)
        engine.backward(engine(inputs).square().mean())
        engine.step()


def weights(engine):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: raw(parameter).hex() for name, parameter in engine.module.named_parameters()}


def train_and_die(address, folder, report):
    results = {}
    for stage in STAGES:
        engine, ckpt = attached(stage, address, persist_every=3600)
        assert engine.load_checkpoint(folder) == (None, None)
        for step, tag in ((1, None), (2, "warm/up"), (3, "step_3"), (4, None)):
            train(engine, step)
            engine.save_checkpoint(folder, tag, client_state={"seen": [step], "path": Path("data")})
        at_save = weights(engine)
        train(engine, 7)
        results[stage] = at_save, weights(engine)
        eventually(lambda ckpt=ckpt: ckpt.get().step == 4)
    if dist.get_rank() == 0:
        torch.save(results, report)
    dist.barrier()
    die()


def resume(address, folder):
    results = []
    for stage in STAGES:
        engine, ckpt = attached(stage, address, seed=1)
        assert "no tag 'nope'" in error_of(lambda engine=engine: engine.load_checkpoint(folder, "nope"))
        assert engine.load_checkpoint(folder, "warm/up")[1]["seen"] == [2]
        path, client_state = engine.load_checkpoint(folder)
        assert (Path(path).parent, client_state["path"]) == (Path(folder, "global_step4"), Path("data"))
        source = ckpt.restore({}).source
        train(engine, 7)
        results.append([source, weights(engine)])
    return results


def alone(address, folder):
    engine, _ = attached(0, address, seed=1)
    engine.load_checkpoint(folder)
    whole = weights(engine)

    engine, ckpt = attached(1, address, run="folders")
    for step, name in ((1, "best"), (3, "last")):
        train(engine, step)
        engine.save_checkpoint(f"{folder}/{name}", "same")
    for name, tag, step in (("best", None, 1), ("last", None, 3), ("best", "same", 1), ("elsewhere", None, 3)):
        engine.load_checkpoint(f"{folder}/{name}", tag)
        assert engine.global_steps == step
    ckpt.close()
    engine, ckpt = attached(1, address, run="folders")
    engine.load_checkpoint(f"{folder}/last", load_module_only=True)
    train(engine, 1)
    engine.save_checkpoint(folder)
    assert [(c.step, c.abandoned) for c in ckpt.checkpoints()] == [(1, False), (3, False), (4, False)]
    return whole, error_of(lambda: attached(2, address)[0].load_checkpoint(folder))


def test_a_killed_job_resumes_from_memory_and_from_the_store(serve, launch, tmp_path):
    sidecar, folder = serve(), tmp_path / "local"
    first = launch(train_and_die, sidecar.address, folder, tmp_path / "report", ranks=2)
    assert first.wait() != 0
    assert (tmp_path / "report").exists(), first.output[-6000:]
    expected = torch.load(tmp_path / "report")
    assert not folder.exists()
    eventually(lambda: not sidecar.get("/v1/status")["queue"])
    listed = sidecar.client("zero-2").checkpoints()
    assert [(c.step, c.tags) for c in listed] == [(1, ()), (2, ("warm|up",)), (4, ())]

    folder.mkdir()
    (folder / "latest").write_text("global_step999")
    for source in ("memory", "store"):
        for results in launch(resume, sidecar.address, folder, ranks=2).results():
            assert results == [[source, expected[stage][1]] for stage in STAGES]
        sidecar.restart(wipe=True)

    ((whole, refusal),) = launch(alone, sidecar.address, folder, ranks=1).results()
    assert whole == expected[0][0]
    assert refusal.startswith("StateMismatch: step 4 was partitioned by ZeRO among 2 ranks")
    assert "ckptd export zero-2 4 FOLDER --format files" in refusal


def other_folders(address, folder):
    engine, ckpt = attached(1, address, keep_last=1)
    for step, name in ((1, "best_f1"), (2, "last"), (3, "last")):
        train(engine, step)
        engine.save_checkpoint(f"{folder}/{name}")
    ckpt.close()
    train(stock := start(1, seed=5), 2)
    for name in ("base", "base/last"):
        stock.save_checkpoint(f"{folder}/{name}")

    engine, ckpt = attached(1, address)
    errors = [error_of(lambda: engine.save_checkpoint(folder))]
    errors.append(error_of(lambda: engine.load_checkpoint(f"{folder}/best_model")))
    for name in ("base", "base/last"):
        engine.load_checkpoint(f"{folder}/last")
        engine.load_checkpoint(f"{folder}/{name}", load_module_only=True)
        assert weights(engine) == weights(stock)
    steps = []
    for name in ("best_f1", "base"):
        engine.load_checkpoint(f"{folder}/{name}")
        steps.append(engine.global_steps)

    universal, other = start(1, checkpoint={"load_universal": True}), start(3)
    for each in (universal, other):
        ckptd.deepspeed.attach(each, ckpt)
    universal.load_checkpoint(f"{folder}/last")
    assert weights(universal) == weights(engine)
    return steps, [*errors, error_of(lambda: other.load_checkpoint(f"{folder}/last"))]


def test_no_checkpoint_stands_in_for_another_unannounced(serve, launch, tmp_path):
    job = launch(other_folders, serve().address, tmp_path, ranks=1)
    ((steps, (unloaded, no_best, stage)),) = job.results()
    assert steps == [1, 3]
    assert job.output.count("is loaded from step 3, which was saved to") == 1
    assert unloaded.startswith("RunExists") and "Call load_checkpoint()" in unloaded
    assert no_best.startswith("NotFound") and "best_model" in no_best
    assert stage.startswith("StateMismatch: step 3 was saved under ZeRO stage 1")


def going_back(address, folder):
    engine, ckpt = attached(1, address)
    seen = []

    def load(name, tag=None, **options):
        engine.load_checkpoint(f"{folder}/{name}", tag, **options)
        seen.append([engine.global_steps, [c.step for c in ckpt.checkpoints() if c.abandoned]])

    for step, name in ((1, "top"), (2, "last"), (4, "last")):
        train(engine, step)
        engine.save_checkpoint(f"{folder}/{name}")
    load("top")
    engine.save_checkpoint(f"{folder}/final")
    load("last")
    load("final")
    train(engine, 2)
    engine.save_checkpoint(f"{folder}/final")
    load("top", "global_step1")
    train(engine, 2)
    engine.save_checkpoint(f"{folder}/last")
    load("last")
    Path(own := f"{folder}/node-{dist.get_rank()}/base").mkdir(parents=True)
    if dist.get_rank() == 0:
        Path(own, "latest").write_text("tag")
    return seen, error_of(lambda: engine.load_checkpoint(own, load_module_only=True))


def test_only_naming_a_step_goes_back(serve, launch, tmp_path):
    for seen, split in launch(going_back, serve().address, tmp_path, ranks=2).results():
        assert seen == [[1, []], [4, []], [1, []], [1, []], [2, [2, 4, 4, 4]]]
        assert "rank 1 has none" in split


def migrate(address, folder):
    results = {}
    for stage in (2, 3):
        stock = start(stage)
        train(stock, 2)
        stock.save_checkpoint(f"{folder}/{stage}")
        engine, ckpt = attached(stage, address, seed=1, run="moved")
        assert "lacks it" in error_of(
            lambda engine=engine, stage=stage: engine.load_checkpoint(f"{folder}/{stage}", "x")
        )
        engine.load_checkpoint(f"{folder}/{stage}")
        for each in (stock, engine):
            train(each, 3)
        results[stage] = weights(engine)
        assert results[stage] == weights(stock)
        engine.save_checkpoint(f"{folder}/{stage}")
        if stage == 2:
            engine.save_16bit_model(f"{folder}/plain")
        ckpt.close()
    return results


def test_stock_files_lead_in_and_an_export_leads_out(serve, embedded, launch, tmp_path):
    sidecar = serve(store=embedded())
    expected, _ = launch(migrate, sidecar.address, tmp_path, ranks=2).results()
    assert (tmp_path / "plain" / "pytorch_model.bin").exists()
    assert "--format files" in cli("export", "moved-2", 3, tmp_path / "x", "--store", sidecar.store).stderr
    for stage, wanted in expected.items():
        out = tmp_path / f"export-{stage}"
        done = cli(
            "export",
            f"moved-{stage}",
            "global_step3",
            out,
            "--format",
            "files",
            "--store",
            sidecar.store,
            preload=PRELOAD,
        )
        assert done.returncode == 0, done.stderr
        subprocess.run([sys.executable, out / "zero_to_fp32.py", out, out / "fp32"], check=True)
        merged = torch.load(out / "fp32" / "pytorch_model.bin")
        assert {name: raw(tensor).hex() for name, tensor in merged.items()} == wanted
        shutil.rmtree(out)


def a_folder_for_each_step(address, folder):
    """As Accelerate's `save_state` calls the engine, and as scripts do that number their own folders."""
    errors = []
    for run, tag, name in (("accelerate", "pytorch_model", "step_{}"), ("own", None, "epoch-1{}")):
        engine, ckpt = attached(1, address, run=run, keep_last=2)
        for step in (2, 4, 6):
            train(engine, step)
            engine.save_checkpoint(f"{folder}/{name.format(step)}", tag)
        ckpt.close()
        engine, ckpt = attached(1, address, run=run, seed=1)
        before = weights(engine)
        errors.append(error_of(functools.partial(engine.load_checkpoint, f"{folder}/{name.format(2)}", tag)))
        assert weights(engine) == before
        engine.load_checkpoint(f"{folder}/{name.format(4)}", tag)
        assert engine.global_steps == 4
    return errors


def test_a_deleted_folder_is_not_found(serve, launch, tmp_path):
    (errors,) = launch(a_folder_for_each_step, serve().address, tmp_path, ranks=1).results()
    assert [error.partition(":")[0] for error in errors] == ["NotFound"] * 2


def diverging(address, folder):
    engine, ckpt = attached(3, address, keep_last=1)
    for step in (1, 2, 3, 4):
        train(engine, step)
        if step == 2:
            sound = weights(engine)
        elif step == 3 and dist.get_rank() == 1:
            engine.optimizer.fp32_partitioned_groups_flat[0].data[0] = torch.nan
        engine.save_checkpoint(folder)
    ckpt.close()
    engine, ckpt = attached(3, address, seed=1, skip_unhealthy=True)
    engine.load_checkpoint(folder)
    assert weights(engine) == sound
    return [(c.step, c.health) for c in ckpt.checkpoints()]


def test_the_last_healthy_checkpoint_is_kept_and_resumed_from(serve, launch, tmp_path):
    job = launch(diverging, serve().address, tmp_path, ranks=2)
    assert job.results() == [[[2, "ok"], [4, "suspect"]]] * 2
    assert "step 3 is suspect" in job.output
    assert "fp32_flat_groups/0 has NaN on rank 1" in job.output


OPTIONS = [
    {},
    {"load_optimizer_states": False},
    {"load_lr_scheduler_states": False},
    {"load_module_only": True},
    {"load_module_strict": False},
]


def with_files_and_without(address, folder):
    settings = [
        (1, {"gradient_accumulation_steps": 2}),
        (2, {"bf16": {"enabled": True}}),
        (3, {"gradient_clipping": 0.1}),
    ]
    for stage, more in settings:
        outcomes = []
        for ckpt in (None, ckptd.Checkpointer(f"same-{stage}", address=address, allow_pickle=True)):

            def make(seed, stage=stage, more=more, ckpt=ckpt):
                engine = start(stage, seed, **more)
                if ckpt:
                    ckptd.deepspeed.attach(engine, ckpt)
                return engine

            train(engine := make(0), 2)
            engine.save_checkpoint(f"{folder}/{stage}-{bool(ckpt)}", client_state={"head": nn.Linear(1, 1)})
            outcomes.append([])
            for options in OPTIONS:
                _, client_state = (engine := make(1)).load_checkpoint(f"{folder}/{stage}-{bool(ckpt)}", **options)
                train(engine, 4)
                outcomes[-1].append([weights(engine), engine.get_lr(), raw(client_state["head"].weight)])
        assert outcomes[0] == outcomes[1], stage
    return len(outcomes[0])


def test_every_way_to_load_trains_on_as_from_files(serve, launch, tmp_path):
    assert launch(with_files_and_without, serve().address, tmp_path, ranks=2).results() == [len(OPTIONS)] * 2
