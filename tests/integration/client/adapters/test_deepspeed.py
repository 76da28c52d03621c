"""The DeepSpeed adapter, with the real engine on CPU ranks."""

import functools
import os
import runpy
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptd
from support.processes import FRAMEWORKS, cli, die, error_of, eventually, flip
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
        assert engine.load_checkpoint(f"{folder}/{stage}") == (None, None)
        for step, tag in ((1, None), (2, "warm/up"), (3, "step_3"), (4, None)):
            train(engine, step)
            engine.save_checkpoint(f"{folder}/{stage}", tag, client_state={"seen": [step], "path": Path("data")})
        at_save = weights(engine)
        train(engine, 7)
        results[stage] = at_save, weights(engine)
        eventually(lambda ckpt=ckpt: ckpt.get().step == 4)
    if dist.get_rank() == 0:
        torch.save(results, report)
    dist.barrier()
    die()


def resume(address, parent):
    results = []
    for stage in STAGES:
        folder = f"{parent}/{stage}"
        engine, ckpt = attached(stage, address, seed=1)
        assert "the tag 'nope'" in error_of(functools.partial(engine.load_checkpoint, folder, "nope"))
        assert engine.load_checkpoint(folder, "warm/up")[1]["seen"] == [2]
        path, client_state = engine.load_checkpoint(folder)
        assert (Path(path).parent, client_state["path"]) == (Path(folder, "global_step4"), Path("data"))
        source = ckpt.restore({}).source
        train(engine, 7)
        results.append([source, weights(engine)])
    return results


def alone(address, folder):
    engine, _ = attached(0, address, seed=1)
    engine.load_checkpoint(f"{folder}/0")
    whole = weights(engine)

    engine, ckpt = attached(1, address, run="folders")
    for step, name in ((1, "best"), (3, "last")):
        train(engine, step)
        engine.save_checkpoint(f"{folder}/{name}", "same")
    for name, tag, step in (("best", None, 1), ("last", None, 3), ("best", "same", 1)):
        engine.load_checkpoint(f"{folder}/{name}", tag)
        assert engine.global_steps == step
    ckpt.close()
    engine, ckpt = attached(1, address, run="folders")
    engine.load_checkpoint(f"{folder}/last", load_module_only=True)
    train(engine, 1)
    engine.save_checkpoint(folder)
    assert [(c.step, c.abandoned) for c in ckpt.checkpoints()] == [(1, False), (3, False), (4, False)]
    return whole, error_of(lambda: attached(2, address)[0].load_checkpoint(f"{folder}/2"))


def test_a_killed_job_resumes_from_memory_and_from_the_store(serve, launch, tmp_path):
    sidecar, folder = serve(), tmp_path / "local"
    first = launch(train_and_die, sidecar.address, folder, tmp_path / "report", ranks=2)
    assert first.wait() != 0
    assert (tmp_path / "report").exists(), first.output[-6000:]
    expected = torch.load(tmp_path / "report")
    assert not list(folder.rglob("*.pt"))
    eventually(lambda: not sidecar.get("/v1/status")["queue"])
    listed = sidecar.client("zero-2").checkpoints()
    assert [(c.step, c.aliases) for c in listed if c.step != 1] == [
        (2, ("warm|up",)),
        (3, ("step_3",)),
        (4, ("global_step4",)),
    ]

    for source in ("memory", "store"):
        shutil.rmtree(folder)
        (folder / "1").mkdir(parents=True)
        (folder / "1" / "latest").write_text("global_step999")
        for results in launch(resume, sidecar.address, folder, ranks=2).results():
            assert results == [[source, expected[stage][1]] for stage in STAGES]
        sidecar.restart(wipe=True)

    ((whole, refusal),) = launch(alone, sidecar.address, folder, ranks=1).results()
    assert whole == expected[0][0]
    assert refusal.startswith("StateMismatch: step 4 was partitioned by ZeRO among 2 ranks")
    assert "ckptd export zero-2 4 FOLDER --format files" in refusal


def loaded(engine, *args, **options):
    """The step that the load leaves the engine at, or `None` if it finds nothing."""
    return engine.load_checkpoint(*args, **options)[0] and engine.global_steps


def other_folders(address, folder):
    os.chdir(folder)
    engine, ckpt = attached(1, address, keep_last=2)
    for step, tag in enumerate(["best_step1", *(f"epoch{n}" for n in range(6))], 1):
        train(engine, step)
        engine.save_checkpoint("actor", tag)
    eventually(lambda: [c.step for c in ckpt.checkpoints()] == [1, 6, 7])
    ckpt.close()

    ckpt = ckptd.Checkpointer("folds", address=address)
    for fold in (0, 1):
        ckptd.deepspeed.attach(engine := start(1, seed=fold), ckpt)
        assert loaded(engine, f"fold{fold}/ckpt") is None
        train(engine, 3 - fold)
        engine.save_checkpoint(f"fold{fold}/ckpt")
    train(engine, 4)
    engine.save_checkpoint("fold1/ckpt", save_latest=False)
    ckpt.close()
    train(stock := start(1, seed=5), 5)
    stock.save_checkpoint("sft")

    # Another node, where the job's folder is another too.
    Path("moved").mkdir()
    for name in ("fold0", "fold1"):
        shutil.rmtree(name)
    os.chdir("moved")
    ckptd.deepspeed.attach(engine := start(1), ckpt := ckptd.Checkpointer("folds", address=address))
    assert Path("fold1/ckpt/latest").read_text() == "global_step2"
    errors = [error_of(lambda: engine.save_checkpoint("fold2"))]
    steps = [loaded(engine, name) for name in ("fold0/ckpt", "fold1/ckpt", "critic", "ckptd:latest", "../sft")]
    assert weights(engine) == weights(stock)
    Path("fold1/ckpt/latest").write_text("global_step4")
    steps.append(loaded(engine, "fold1/ckpt"))

    universal, other = start(1, checkpoint={"load_universal": True}), start(3)
    for each in (universal, other):
        ckptd.deepspeed.attach(each, ckpt)
    universal.load_checkpoint("fold1/ckpt")
    assert weights(universal) == weights(engine)
    return steps, [*errors, error_of(lambda: other.load_checkpoint("fold0/ckpt"))]


def test_no_checkpoint_stands_in_for_another(serve, launch, tmp_path):
    ((steps, (unloaded, stage)),) = launch(other_folders, serve().address, tmp_path, ranks=1).results()
    assert steps == [3, 2, None, 4, 5, 4]
    assert unloaded.startswith("RunExists") and "Call load_checkpoint()" in unloaded
    assert stage.startswith("StateMismatch: step 3 was saved under ZeRO stage 1")


def with_a_subclass(address, folder):
    from deepspeed import DeepSpeedEngine

    class Own(DeepSpeedEngine):
        def save_checkpoint(self, save_dir, tag):
            (bias := self.module[0].bias.data).add_(1)
            super().save_checkpoint(f"{save_dir}/{self.below}", tag)
            bias.sub_(1)
            Path(save_dir, self.below, tag, f"rank-{self.global_rank}").write_text(f"{tag} {self.global_rank}")
            Path(save_dir, self.below, "beside").write_text(tag)

        def _save_checkpoint(self, save_dir, tag, **options):
            super()._save_checkpoint(save_dir, tag, **options)
            if self.global_rank == 0:
                self.checkpoint_engine.save({"n": self.global_steps}, f"{save_dir}/{tag}/inner.pt")

        def load_checkpoint(self, load_dir, tag=None):
            before = None if self.below else Path(load_dir, "beside").read_text()
            path, _ = super().load_checkpoint(f"{load_dir}/{self.below}", tag)
            return before, Path(path).with_name(f"rank-{self.global_rank}").read_text(), self.inner

        def _load_checkpoint(self, load_dir, tag, **options):
            self.inner = torch.load(f"{load_dir}/{tag}/inner.pt")["n"]
            return super()._load_checkpoint(load_dir, tag, **options)

    def make(seed, ckpt, below, **options):
        (engine := start(0, seed)).__class__ = Own
        engine.below = below
        if ckpt:
            ckptd.deepspeed.attach(engine, ckpt, **options)
        return engine

    for below, write_files in (("", False), ("sub", None)):
        outcomes = []
        for run in (None, f"own-{write_files}"):
            out, ckpt = Path(folder, f"{run}-{below}"), run and ckptd.Checkpointer(run, address=address)
            engine = make(0, ckpt, below, write_files=write_files)
            for step in (1, 2):
                train(engine, step)
                engine.save_checkpoint(out, f"t{step}")
            dist.barrier()
            assert any(out.rglob("*_states.pt")) == (not run or write_files is None)
            if ckpt:
                ckpt.close()
                dist.barrier()
                shutil.rmtree(out, ignore_errors=True)
                dist.barrier()
            engine = make(1, run and ckptd.Checkpointer(run, address=address), below)
            outcomes.append([engine.load_checkpoint(out), weights(engine)])
        assert outcomes[0] == outcomes[1]
    return outcomes[1][0]


def test_what_a_subclass_saves_comes_back_on_a_new_node(serve, launch, tmp_path):
    job = launch(with_a_subclass, serve().address, tmp_path, ranks=2)
    assert job.results() == [[None, "t2 0", 2], [None, "t2 1", 2]]
    assert job.output.count("as Own.save_checkpoint may read them") == 1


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
    for step in (5, 7):
        train(engine, step)
        engine.save_checkpoint(f"{folder}/more")
    load("more")
    load("more", "global_step5")
    train(engine, 6)
    engine.save_checkpoint(f"{folder}/more")
    load("more")
    Path(own := f"{folder}/node-{dist.get_rank()}/base", "tag").mkdir(parents=True)
    if dist.get_rank() == 0:
        Path(own, "tag", "mp_rank_00_model_states.pt").touch()
    return seen, error_of(lambda: engine.load_checkpoint(own, "tag", load_module_only=True))


def test_only_redoing_a_folders_steps_goes_back(serve, launch, tmp_path):
    for seen, split in launch(going_back, serve().address, tmp_path, ranks=2).results():
        assert seen == [[1, []], [4, []], [1, []], [7, []], [5, []], [6, [7]]]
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
        Path(f"{folder}/{stage}/global_step3").mkdir(exist_ok=True)
        for name in ("global_step3/epoch.txt", "beside.txt"):
            Path(f"{folder}/{stage}", name).write_text("7")
        engine.save_checkpoint(f"{folder}/{stage}")
        if dist.get_rank() == 0:
            Path(f"{folder}/{stage}/late.txt").write_text("8" * (5 << 20))
        if stage == 2:
            engine.save_16bit_model(f"{folder}/plain")
        ckpt.close()
    return results


def run_script(*command):
    """A new Python would spend most of its time importing DeepSpeed."""
    sys.argv = list(map(str, command))
    runpy.run_path(sys.argv[0], run_name="__main__")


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
        assert (out / "global_step3" / "epoch.txt").read_text() == (out / "beside.txt").read_text() == "7"
        assert (out / "late.txt").read_text() == "8" * (5 << 20)
        launch(run_script, out / "zero_to_fp32.py", out, out / "fp32").results()
        merged = torch.load(out / "fp32" / "pytorch_model.bin")
        assert {name: raw(tensor).hex() for name, tensor in merged.items()} == wanted
        shutil.rmtree(out)


def a_folder_for_each_step(address, folder):
    """As scripts do that number their own folders, and remove the old ones."""
    engine, ckpt = attached(1, address)
    for step in (1, 2, 3, 4):
        train(engine, step)
        Path(f"{folder}/step_{step}").mkdir(parents=True)
        Path(f"{folder}/step_{step}/early").write_text(str(step))
        engine.save_checkpoint(f"{folder}/step_{step}", "pytorch_model")
        for name in ("late", "pytorch_model/inside"):
            Path(f"{folder}/step_{step}", name).write_text(str(step))
        Path(f"{folder}/step_{step}/large").write_text(str(step) * (5 << 20))
        engine.save_checkpoint(f"{folder}/spare")
        Path(f"{folder}/newest").unlink(missing_ok=True)
        Path(f"{folder}/newest").symlink_to(f"step_{step}")
        shutil.rmtree(f"{folder}/step_{step - 2}", ignore_errors=True)
    ckpt.close()
    shutil.rmtree(folder)
    engine, ckpt = attached(1, address, seed=1)
    listed = sorted(os.listdir(folder))
    gone = error_of(lambda: engine.load_checkpoint(f"{folder}/step_2", "pytorch_model"))
    steps = [loaded(engine, f"{folder}/{name}") for name in ("step_2", "newest", "step_3")]
    assert Path(folder, "step_3/large").read_text() == "3" * (5 << 20)
    return (
        listed,
        gone,
        steps,
        [Path(folder, "step_3", name).read_text() for name in ("early", "late", "pytorch_model/inside")],
    )


def test_a_removed_folder_is_gone_and_the_others_come_back(serve, launch, tmp_path):
    ((listed, gone, steps, epoch),) = launch(
        a_folder_for_each_step, serve().address, tmp_path / "out", ranks=1
    ).results()
    assert (listed, steps, epoch) == (["newest", "spare", "step_3", "step_4"], [None, 4, 3], ["3"] * 3)
    assert "lacks it" in gone


def beside_the_tags(address, folder):
    """Returns what comes back on a new node, for a folder of its own and for the job's."""
    os.chdir(folder)
    found = []
    for number, to in enumerate(("out", ".")):
        os.makedirs(to, exist_ok=True)
        for name, size in (("old and small", 1), ("old and large", 2 << 20)):
            Path(to, name).write_bytes(bytes(size))
            os.utime(Path(to, name), (1, 1))
        engine, ckpt = attached(number, address)
        for step, name in ((1, "first"), (2, "second")):
            train(engine, step)
            Path(to, name).write_bytes(bytes(2 << 20))
            engine.save_checkpoint(to)
        Path(to, "late").write_text("")
        # Longer than the lag that is allowed for in a file's time.
        time.sleep(0.05)
        train(engine, 3)
        ckpt.close()
        for path in Path().iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        assert loaded(attached(number, address)[0], to) == 2
        found.append(sorted(path.name for path in Path(to).iterdir() if path.is_file()))
    return found


def test_files_of_any_size_come_back_beside_the_tags(serve, launch, tmp_path):
    (tmp_path / "job").mkdir()
    assert launch(beside_the_tags, serve().address, tmp_path / "job", ranks=1).results() == [
        [["first", "late", "latest", "old and small", "second"], ["first", "late", "latest", "second"]]
    ]


def moving_whole_folders(address, folder):
    os.chdir(folder)
    engine, ckpt = attached(1, address)
    for step in (1, 2, 3, 4, 5):
        train(engine, step)
        engine.save_checkpoint("out/tmp")
        os.rename("out/tmp", f"out/step_{step}")
        # The second copy is of an earlier checkpoint than the first.
        if step in (3, 4):
            shutil.copytree(f"out/step_{6 - step}", "out/best", dirs_exist_ok=True)
        shutil.rmtree(f"out/step_{step - 2}", ignore_errors=True)
    train(engine, 6)
    ckpt.close()
    steps = []
    for _ in ("this node", "a new one"):
        engine, ckpt = attached(1, address, seed=1)
        steps.append([loaded(engine, f"out/{name}") for name in ("step_1", "best", "step_4", "step_5")])
        steps[-1].append(loaded(engine, "out/best", "global_step3"))
        ckpt.close()
        shutil.rmtree("out")
    return steps


def test_a_renamed_or_copied_save_dir_is_followed(serve, launch, tmp_path):
    assert launch(moving_whole_folders, serve().address, tmp_path, ranks=1).results() == [[[None, 2, 4, 5, 3]] * 2]


def as_format_2_saved(engine, ckpt, folder):
    """What the adapter of that release gave to the Checkpointer."""
    from ckptd._adapters.deepspeed.partitions import Partitions

    tag, name = f"global_step{engine.global_steps}", Path(folder).name
    about = {"tag": tag, "offset": 0, "folder": os.path.abspath(folder), "several_folders": False}
    ckpt.save(engine.global_steps, Partitions(engine, ckpt).capture(about), aliases=[tag, f"{name}|", f"{name}|{tag}"])


def after_an_upgrade(address, folder):
    os.chdir(folder)
    train(engine := start(1), 1)
    engine.save_checkpoint("fold1/ckpt")
    with ckptd.Checkpointer("zero-1", address=address) as ckpt:
        for step, fold in ((2, 0), (3, 1), (4, 1)):
            train(engine, step)
            as_format_2_saved(engine, ckpt, f"fold{fold}/ckpt")
    other, ckpt = attached(1, address, seed=1)
    refusal = error_of(lambda: other.load_checkpoint("elsewhere"))
    steps = [loaded(other, *place) for place in (["fold0/ckpt"], ["fold1/ckpt", "global_step3"], ["fold1/ckpt"])]
    assert weights(other) == weights(engine)
    for step in (5, 6):
        train(other, step)
        other.save_checkpoint("fold1/ckpt")
    steps += [loaded(other, f"fold{fold}/ckpt") for fold in (0, 1, 2)]
    ckpt.close()
    return steps, refusal


def after_damage(address, folder):
    os.chdir(f"{folder}/fold0")
    return loaded(attached(1, address)[0], f"{folder}/fold1/ckpt")


def test_a_run_of_the_last_release_goes_on_and_damage_is_passed_over(serve, launch, tmp_path):
    sidecar = serve()
    ((steps, refusal),) = launch(after_an_upgrade, sidecar.address, tmp_path, ranks=1).results()
    assert steps == [2, 3, 4, 2, 6, None]
    assert '"ckptd:latest"' in refusal
    assert [c.step for c in sidecar.client("zero-1").checkpoints()] == [2, 3, 4, 5, 6]
    flip(max(Path(sidecar.store, "zero-1").glob("data/*/*.pack"), key=os.path.getmtime))
    sidecar.restart(wipe=True)
    assert launch(after_damage, sidecar.address, tmp_path, ranks=1).results() == [5]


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
