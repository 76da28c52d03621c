"""The Accelerate adapter, with a real Accelerator. Its own folders say what is right."""

import contextlib
import inspect
import itertools
import json
import os
import shutil
import zlib
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from safetensors.torch import load_file, save_file
from torch import nn

import ckptd
import ckptd.accelerate as adapter
from support import on_cpu
from support.processes import FRAMEWORKS, cli, die, error_of, eventually, flip
from system.test_releases import released  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
NOTE = "saved-by-ckptd.txt"


@pytest.fixture(autouse=True)
def _no_state_left_behind(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    yield
    on_cpu.forget_accelerate()


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def plugins(layout):
    if layout.startswith("zero"):
        zero = {"stage": int(layout[4]), "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 20}
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1, "zero_optimization": zero}
        return {"deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=config)}
    if layout.startswith("fsdp"):
        kind = "SHARDED_STATE_DICT" if "sharded" in layout else "FULL_STATE_DICT"
        options = {"state_dict_type": kind} | ({"use_orig_params": True} if layout == "fsdp1" else {})
        return {"fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(int(layout[4]), **options)}
    return {"cpu": True}


class Script:
    """Dropout, a schedule, a place in the data and a registered object all have to come back."""

    def __init__(
        self, layout, folder, ckpt=None, seed=0, width=33, kind=accelerate.Accelerator, stateful=True, **project
    ):
        on_cpu.forget_accelerate()
        write_files = project.pop("write_files", None)
        accelerate.PartialState(cpu=True, **{"backend": "gloo"} if dist.is_initialized() else {})
        self.accelerator = accelerator = kind(
            project_config=ProjectConfiguration(str(folder), **project),
            dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful),
            **plugins(layout),
        )
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(8, width), nn.Dropout(0.2), nn.Linear(width, 1))
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        data = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
        loader = torch.utils.data.DataLoader(data, 2, generator=torch.Generator())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        self.wrapped, self.optimizer, self.loader, self.schedule = accelerator.prepare(
            self.model, optimizer, loader, schedule
        )
        accelerator.register_for_checkpointing(progress := Progress())
        self.progress = progress
        torch.manual_seed(100 * seed + accelerator.process_index)
        self.latest = ckpt and adapter.attach(accelerator, ckpt, write_files=write_files)

    def train(self, until, after_step=lambda step: None):
        for batch in self.loader:
            self.accelerator.backward(self.wrapped(batch).square().mean())
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()
            self.progress.step += 1
            after_step(self.progress.step)
            if self.progress.step == until:
                return self.weights()
        raise AssertionError("the data has run out")

    def saving(self, step):
        if step % 2 == 0:
            self.accelerator.save_state(os.path.join(self.accelerator.project_dir, f"step_{step}"))

    def weights(self):
        return on_cpu.whole_weights(self.wrapped)

    def resume(self, path=None, until=7):
        self.accelerator.load_state(path)
        return self.train(until, self.saving)


def unbroken_then_killed(address, folder, layout):
    on_cpu.accelerate_shards()
    stock = Script(layout, f"{folder}/stock", automatic_checkpoint_naming=True)
    expected = stock.train(7, lambda step: step in (2, 4) and stock.accelerator.save_state())
    assert stock.accelerator.num_processes == 2
    assert on_cpu.is_sharded(stock.wrapped) == layout.startswith(("fsdp", "zero3"))
    assert (stock.accelerator.distributed_type == "DEEPSPEED") == layout.startswith("zero")
    Path(folder, f"report-{stock.accelerator.process_index}").write_text(json.dumps(expected))
    ckpt = ckptd.Checkpointer("run", address=address, overlap=True)
    ours = Script(layout, f"{folder}/old", ckpt, automatic_checkpoint_naming=True, total_limit=1)
    assert ours.latest is None
    ours.train(5, lambda step: step in (2, 4) and ours.accelerator.save_state())
    ckpt.flush()
    ours.accelerator.wait_for_everyone()
    die()


def every_way_on(address, folder, layout):
    on_cpu.accelerate_shards()
    ckpts, naming = (
        [ckptd.Checkpointer(run, address=address) for run in ("run", "moved")],
        {"automatic_checkpoint_naming": True},
    )
    return {
        "resumed": Script(layout, f"{folder}/new", ckpts[0], seed=1, total_limit=1, **naming).resume(),
        "from Accelerate's files": Script(layout, f"{folder}/stock", ckpts[1], seed=1, **naming).resume(),
        "from an export": Script(layout, f"{folder}/back", seed=1).resume(f"{folder}/export"),
    }


@pytest.mark.parametrize("layout", ["ddp", "fsdp2 sharded", "fsdp1", "zero3"])
def test_a_job_comes_from_files_survives_a_kill_and_goes_back(serve, embedded, launch, tmp_path, layout):
    sidecar = serve(store=embedded())
    first = launch(unbroken_then_killed, sidecar.address, tmp_path, layout, ranks=2)
    assert first.wait() != 0
    assert first.process.returncode == -9 or "SIGKILL" in first.output, first.output[-6000:]
    expected = json.loads((tmp_path / "report-0").read_text())
    stock = tmp_path / "stock/checkpoints/checkpoint_1"
    assert os.listdir(tmp_path / "old/checkpoints") == ["checkpoint_1"]
    small = {name for name in os.listdir(stock) if name.startswith(("random", "scheduler", "dl_state", "custom"))}
    assert set(os.listdir(tmp_path / "old/checkpoints/checkpoint_1")) == {*small, NOTE}
    sidecar.restart(wipe=True)
    where = tmp_path / "export", "--format", "files", "--store", sidecar.store
    done = cli("export", "run", "checkpoint_1", *where, preload=PRELOAD)
    assert done.returncode == 0, done.stderr
    assert {path.name for path in (tmp_path / "export").iterdir()} == {path.name for path in stock.iterdir()}

    job = launch(every_way_on, sidecar.address, tmp_path, layout, ranks=2)
    for results in job.results():
        assert results == dict.fromkeys(results, expected)
    assert "of run 'run' from store" in job.output
    for run in ("run", "moved"):
        assert [(c.step, c.aliases[0]) for c in sidecar.client(run).checkpoints()] == [(2, "checkpoint_2")]


def saved_or_found(address, folder, layout, run, saves):
    on_cpu.accelerate_shards()
    script = Script(layout, folder, ckptd.Checkpointer(run, address=address), seed=int(not saves), width=100_000)
    if saves:
        script.train(2, script.saving)
    else:
        script.accelerator.load_state(f"{folder}/step_2", restart_loaders=True)
    found = hash(json.dumps(script.weights())), script.progress.step, script.schedule.get_last_lr()
    script.train(3)
    return found


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_one_copy_is_stored_and_it_resumes_on_another_number_of_ranks(
    shared_sidecar, launch, connect, run, tmp_path, layout
):
    expected, _ = launch(saved_or_found, shared_sidecar.address, tmp_path, layout, run, True, ranks=2).results()
    assert connect().get().nbytes == pytest.approx(12 * 1_000_000, rel=0.02)
    job = launch(saved_or_found, shared_sidecar.address, tmp_path, layout, run, False, ranks=3)
    assert job.results() == [expected] * 3
    assert "so dl_state_dict starts again" in job.output


def with_hooks(script, style):
    accelerator = script.accelerator

    def save(models, weights, folder):
        if style == "filters":
            del weights[0]["2.bias"]
        elif style == "casts":
            weights[0] = {name: tensor.half() for name, tensor in weights[0].items()}
        elif style == "replaces" and accelerator.is_main_process:
            save_file({name: 2 * tensor for name, tensor in weights.pop().items()}, f"{folder}/model.safetensors")
        elif style == "writes" and accelerator.is_main_process:
            # As diffusers' scripts do.
            os.makedirs(f"{folder}/net", exist_ok=True)
            torch.save(weights.pop(), f"{folder}/net/weights.pt")
            Path(folder, "empty").touch()

    def load(models, folder):
        if style == "writes":
            assert Path(folder, "empty").read_bytes() == b""
            models.pop().load_state_dict(torch.load(f"{folder}/net/weights.pt"))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return script


class Uploading(accelerate.Accelerator):
    """It saves to a subfolder, changes the weights there, and adds a file."""

    def save_state(self, folder):
        super().save_state(inner := f"{folder}/state")
        if self.is_main_process:
            file = f"{inner}/model.safetensors"
            weights = {name: tensor / 2 for name, tensor in load_file(file).items()}
            save_file(weights, file)
            Path(inner, "upload").write_bytes(weights["2.bias"].numpy().tobytes() * 300_000)

    def load_state(self, folder):
        super().load_state(inner := f"{folder}/state")
        self.uploaded = zlib.crc32(Path(inner, "upload").read_bytes())


STYLES = {"alone": ["plain", "writes", "casts"], "ddp": ["writes", "replaces", "filters", "subclass"]}


def tellings(address, folder, layout, seed):
    """Each style of script, with Accelerate's files and with ckptd."""
    for style, way in itertools.product(STYLES[layout], ("files", "run")):
        ckpt = ckptd.Checkpointer(style, address=address) if way == "run" else None
        kind = Uploading if style == "subclass" else accelerate.Accelerator
        script = Script(layout, place := Path(folder, way, style), ckpt, seed, kind=kind)
        yield style, way, place / "last" / ("state" if style == "subclass" else ""), with_hooks(script, style), ckpt


def story_begins(address, folder, layout):
    for style, _, last, script, ckpt in tellings(address, folder, layout, 0):
        accelerator = script.accelerator
        for step in (1, 2):
            script.train(step)
            last.mkdir(parents=True, exist_ok=True)
            if accelerator.is_main_process:
                (last / "before").write_text(f"epoch {step}")
            accelerator.save_state(Path(accelerator.project_dir, "last"))
            if accelerator.is_main_process:
                (last / "after").write_text(f"loss {step}" * 300_000)
        script.train(3)
        accelerator.save_state(Path(accelerator.project_dir, "best"))
        if ckpt:
            ckpt.flush()
            assert (last / "optimizer.bin").exists() == (style == "subclass")
            assert (last / "model.safetensors").exists() == (style in ("subclass", "replaces"))
    accelerator.wait_for_everyone()
    die()


def story_goes_on(address, folder, layout):
    told = {"files": {}, "run": {}}
    for style, way, last, script, _ in tellings(address, folder, layout, 1):
        accelerator, read = script.accelerator, [(last / name).read_text()[-7:] for name in ("before", "after")]
        names = sorted(set(os.listdir(last)) - {NOTE, "model.safetensors", "optimizer.bin"})
        accelerator.load_state(Path(accelerator.project_dir, "last"), **{"strict": False} if style == "filters" else {})
        told[way][style] = read, names, getattr(accelerator, "uploaded", None), script.train(4)
    return told


@pytest.mark.parametrize("layout", ["alone", "ddp"])
def test_what_hooks_scripts_and_subclasses_write_comes_back(serve, embedded, launch, tmp_path, layout):
    sidecar, ranks = serve(store=embedded()), None if layout == "alone" else 2
    first = launch(story_begins, sidecar.address, tmp_path, layout, ranks=ranks)
    assert first.wait() == -9 or "SIGKILL" in first.output, first.output[-6000:]
    assert first.output.count("real files are written too") == ("subclass" in STYLES[layout])
    sidecar.restart(wipe=True)
    shutil.rmtree(tmp_path / "run")
    for told in launch(story_goes_on, sidecar.address, tmp_path, layout, ranks=ranks).results():
        assert told["run"] == told["files"]
        assert told["run"]["writes"][0] == ["epoch 2", "2loss 2"]
    if layout == "ddp":
        done = cli("export", "writes", "last", tmp_path / "out", "--format", "files", "--store", sidecar.store)
        assert done.returncode == 0, done.stderr
        ours, theirs = (
            {p.relative_to(top) for p in top.rglob("*")} for top in (tmp_path / "out", tmp_path / "files/writes/last")
        )
        assert ours == theirs


def some_ranks_call(address, folder, run):
    results, is_main = [], dist.get_rank() == 0
    for place, ckpt in ((f"{folder}/files", None), (f"{folder}/run", ckptd.Checkpointer(run, address=address))):
        script = with_hooks(Script("ddp", place, ckpt), "writes")
        save = script.accelerator.save_state
        # Rank 1 trains on, or waits at a barrier.
        script.train(4, script.saving if is_main else lambda step: None)
        script.accelerator.wait_for_everyone()
        # It is already in the next call.
        if is_main:
            save(f"{place}/best_5")
        save(f"{place}/step_6")
        # It comes only once rank 0 is in the call. The ranks' folders differ in the call after.
        script.train(5)
        if is_main:
            Path(place, "calling").touch()
        eventually(Path(place, "calling").exists)
        save(f"{place}/step_7")
        save(f"{place}/rank_{'ab'[dist.get_rank()]}")
        script.accelerator.wait_for_everyone()
        for name in ("step_4", "step_7"):
            torch.manual_seed(dist.get_rank())
            script.accelerator.load_state(f"{place}/{name}")
            results.append((script.progress.step, torch.rand(1).item(), script.weights()))
    # It has ended.
    if is_main:
        assert "every rank must call" in error_of(script.accelerator.load_state)
        save(f"{place}/final")
    script.accelerator.end_training()
    save(f"{place}/after")
    ckpt.close()
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store"), rank=int(not is_main), world_size=2)
    return results


def test_each_call_finds_out_which_ranks_make_it(shared_sidecar, launch, connect, run, tmp_path):
    job = launch(some_ranks_call, shared_sidecar.address, tmp_path, run, ranks=2)
    for results in job.results():
        assert results[2:] == results[:2]
    assert "number of ranks has changed" not in job.output
    assert "neither come to a call" not in job.output
    sizes = {"step_2": 1, "step_4": 1, "best_5": 1, "step_6": 2, "step_7": 2, "rank_a": 1, "final": 1, "after": 1}
    assert {c.aliases[0]: c.world_size for c in connect().checkpoints() if not c.abandoned} == sizes


@pytest.mark.parametrize("durable", [[], ["step_2"]])
def test_the_folders_of_lost_saves_are_taken_away(serve_s3, proxy, tmp_path, durable):
    sidecar, out = serve_s3(), tmp_path / "out"
    first = Script("alone", out, ckpt := sidecar.client())
    if durable:
        first.train(2, first.saving)
        ckpt.flush()
    hold = proxy.hold()
    first.accelerator.save_state(out / "epoch_1")
    with_hooks(first, "writes").accelerator.save_state(out / "step_4")
    eventually(lambda: hold.fired and any(c.step == 4 and c.status == "buffered" for c in ckpt.checkpoints()))
    sidecar.kill(wipe=True)
    with contextlib.suppress(ckptd.CkptdError):
        ckpt.close(timeout=0)
    hold.lift()
    Script("alone", out, sidecar.start().client())
    (lost,) = out.glob(".lost-step_4-*")
    assert (lost / "net/weights.pt").exists()
    assert sorted(os.listdir(out)) == [lost.name, *durable]


@pytest.mark.parametrize("project", ["new", "elsewhere"])
def test_a_script_that_resumes_from_the_last_folder_that_it_sees(connect, tmp_path, project):
    first, out = Script("alone", tmp_path / project, ckpt := connect()), tmp_path / "new"
    expected = first.train(5, lambda step: step % 2 or first.accelerator.save_state(out / f"step_{step}"))
    ckpt.close()
    shutil.rmtree(out)
    out.mkdir()
    script = Script("alone", tmp_path / project, connect(), seed=1)
    assert (script.latest.step, max(out.iterdir(), key=os.path.getctime).name) == (4, "step_4")
    assert script.resume(out / "step_4", until=5) == expected


def test_under_skip_unhealthy_the_last_folder_is_that_of_the_last_healthy_checkpoint(connect, tmp_path):
    expected = Script("alone", tmp_path / "unbroken").train(7)
    first = Script("alone", tmp_path / "out", ckpt := connect(keep_last=1))

    def save_then_diverge(step):
        first.saving(step)
        if step == 3:
            first.model[0].bias.data[0] = torch.nan

    first.train(7, save_then_diverge)
    ckpt.close()
    script = Script("alone", tmp_path / "out", connect(skip_unhealthy=True), seed=1)
    assert (script.latest.step, os.listdir(tmp_path / "out")) == (2, ["step_2"])
    assert script.resume() == expected


def test_folders_come_back_where_they_were_and_leave_other_files_alone(connect, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    script = Script("alone", tmp_path / "project", ckpt := connect())
    for path in (work / "best", tmp_path / "project/last"):
        script.accelerator.save_state(path)
    ckpt.close()
    for path in (work / "best", tmp_path / "project"):
        shutil.rmtree(path)
    Script("alone", tmp_path / "project", connect())
    assert (os.listdir(work), os.listdir(tmp_path / "project")) == (["best"], ["last"])
    (stock := Script("alone", tmp_path / "moved", seed=1)).accelerator.save_state(last := tmp_path / "moved/last")
    expected = stock.weights()
    (script := Script("alone", tmp_path / "moved", connect())).accelerator.load_state(last)
    assert script.weights() == expected


def test_a_checkpoint_cannot_bring_files_that_a_framework_would_unpickle(connect, tmp_path):
    with connect() as ckpt:
        (file := tmp_path / "out/pytorch_model/mp_rank_00_model_states.pt").parent.mkdir(parents=True)
        file.touch()
        folders = ckptd.adapter.Folders(ckpt, [], root=tmp_path)
        folders.save(folders.begin(tmp_path / "out"), 1, {"accelerate": {"is_in_project": True}})
    shutil.rmtree(tmp_path / "out")
    assert "may run code" in error_of(Script("alone", tmp_path, connect()).accelerator.load_state)
    assert not file.exists()


def test_names_as_people_give_them(connect, tmp_path):
    script = Script("alone", tmp_path, ckpt := connect(keep_last=1))
    for name in ("best_epoch_0", "best_epoch_3", "step_100_loss_0.4321", "epoch=7-step=200-seed42", "20261229120000"):
        script.accelerator.save_state(tmp_path / name)
    ckptd.adapter.Connector(ckpt).finish()
    assert [c.step for c in ckpt.checkpoints()] == [3, 100, 200, 201]


def test_folders_behave_as_folders(connect, tmp_path):
    def line():
        ckptd.adapter.Connector(ckpt).finish()
        return [(c.step, c.aliases[0]) for c in ckpt.checkpoints() if not c.abandoned]

    script = Script("alone", tmp_path, ckpt := connect())
    save, load = script.accelerator.save_state, script.accelerator.load_state
    script.train(4, script.saving)
    assert save(tmp_path / "last") == tmp_path / "last"
    save(tmp_path / "last")
    assert line() == [(2, "step_2"), (4, "step_4"), (6, "last")]
    # To look at an earlier one abandons nothing.
    load(tmp_path / "step_2")
    save(tmp_path / "best")
    assert line()[-3:] == [(4, "step_4"), (6, "last"), (7, "_best")]
    shutil.rmtree(tmp_path / "step_2")
    assert line() == [(4, "step_4"), (6, "last"), (7, "_best")]


def test_no_weights_stay_in_a_folder_to_pass_for_newer_ones(connect, tmp_path):
    def bias():
        ckpt.flush()
        return file.exists() and torch.equal(load_file(file)["2.bias"], script.model[2].bias)

    Script("alone", tmp_path).accelerator.save_state(last := tmp_path / "last")
    script, file = Script("alone", tmp_path, ckpt := connect(), seed=1), last / "model.safetensors"
    script.accelerator.save_state(last)
    assert bias()
    script.accelerator.save_state(last)
    assert not file.exists() and not (last / "optimizer.bin").exists()
    # The script wants them there.
    script.accelerator.save_model(script.model, tmp_path / "served")
    script.train(1)
    script.accelerator.save_state((file := tmp_path / "served/model.safetensors").parent)
    assert bias()


def test_written_files_load_without_ckptd_and_run_no_code_with_it(connect, shared_sidecar, tmp_path):
    script = Script("alone", tmp_path, connect(), write_files=True)
    expected = script.train(3, script.saving)
    assert Script("alone", tmp_path, seed=1).resume(tmp_path / "step_2", until=3) == expected
    other = Script("alone", tmp_path, shared_sidecar.client(tmp_path.name), seed=1)
    assert other.resume(tmp_path / "step_2", until=3) == expected
    torch.save({"step": Progress()}, tmp_path / "step_2/custom_checkpoint_0.pkl")
    assert "set allow_pickle" in error_of(lambda: other.accelerator.load_state(tmp_path / "step_2"))


def test_a_registered_objects_file_is_never_unpickled_and_its_tensors_skip_the_disk(connect, tmp_path):
    def start(seed):
        script = Script("alone", tmp_path, connect(), seed)
        script.accelerator.register_for_checkpointing(average := nn.Linear(4, 4))
        return script, average

    script, average = start(0)
    script.train(2, script.saving)
    assert [path.name for path in tmp_path.glob("*/custom*")] == ["custom_checkpoint_0.pkl"]
    script, loaded = start(1)
    script.accelerator.load_state(tmp_path / "step_2")
    assert script.progress.step == 2 and torch.equal(loaded.weight, average.weight)
    torch.save({"step": Progress()}, tmp_path / "step_2/custom_checkpoint_0.pkl")
    assert "set allow_pickle" in error_of(lambda: script.accelerator.load_state(tmp_path / "step_2"))


def test_a_small_file_that_has_been_edited_is_loaded_as_it_is(connect, tmp_path):
    def story(folder, ckpt):
        script = Script("alone", folder, ckpt())
        script.train(3, script.saving)
        torch.save(torch.load(file := folder / "step_2/scheduler.bin") | {"gamma": 0.9}, file)
        torch.save({"step": 1}, folder / "step_2/custom_checkpoint_0.pkl")
        script = Script("alone", folder, ckpt(), seed=1)
        return script.resume(folder / "step_2"), script.schedule.state_dict()["gamma"]

    expected = story(tmp_path / "files", lambda: None)
    assert story(tmp_path / "run", connect) == expected and expected[1] == 0.9


@pytest.mark.parametrize("stateful", [False, True])
def test_a_loader_may_be_stateful_in_only_one_launch(connect, tmp_path, stateful):
    results = []
    for place, ckpt in ((tmp_path / "files", None), (tmp_path / "run", connect())):
        (script := Script("alone", place, ckpt, stateful=not stateful)).train(2, script.saving)
        results.append(Script("alone", place, ckpt, seed=1, stateful=stateful).resume(place / "step_2", until=3))
    assert results[0] == results[1]


def test_automatic_names_go_on_from_the_folder_that_was_loaded(connect, tmp_path):
    options, folders = {"automatic_checkpoint_naming": True, "total_limit": 3}, tmp_path / "checkpoints"
    script = Script("alone", tmp_path, ckpt := connect(), **options)
    script.train(8, script.saving)
    ckptd.adapter.Connector(ckpt).finish()
    Script("alone", tmp_path, ckpt, **options).resume(folders / "checkpoint_1", until=6)
    ckptd.adapter.Connector(ckpt).finish()
    line = [c.aliases[0] for c in ckpt.checkpoints() if not c.abandoned]
    assert line == sorted(os.listdir(folders)) == ["checkpoint_1", "checkpoint_2"]


def test_training_on_from_an_earlier_folder_goes_back(connect, tmp_path):
    script = Script("alone", tmp_path, ckpt := connect())
    script.train(6, script.saving)
    Script("alone", tmp_path, ckpt).resume(tmp_path / "step_2", until=4)
    ckpt.flush()
    assert [(c.step, c.abandoned) for c in ckpt.checkpoints()] == [(2, False), (4, True), (6, True), (4, False)]


def test_nothing_of_a_damaged_checkpoint_is_mixed_into_the_one_before(serve, tmp_path):
    sidecar = serve()
    script = with_hooks(Script("alone", tmp_path / "old", ckpt := sidecar.client(), width=50_000), "writes")
    expected = script.train(5, lambda step: (script.saving(step), ckpt.flush()))
    last = ckpt.get()
    ckpt.close()
    sidecar.restart(wipe=True)
    pack = max(sidecar.run_folder("run").glob(f"data/{last.id}/*.pack"), key=lambda path: path.stat().st_size)
    # First the optimizer's bytes, and then also those of the hook's file.
    for place in (pack.stat().st_size // 4, pack.stat().st_size * 7 // 8):
        flip(pack, place)
        script = with_hooks(Script("alone", tmp_path / str(place), sidecar.client(), 1, 50_000), "writes")
        script.accelerator.load_state()
        assert script.progress.step == 2
        assert script.train(5) == expected
        flip(pack, place)


def test_mistakes_are_named(connect, tmp_path):
    script = Script("alone", tmp_path / "a", ckpt := connect())
    with pytest.raises(FileNotFoundError, match=r"attach\(\) returns None"):
        script.accelerator.load_state()
    script.train(2, script.saving)
    ckpt.flush()
    assert "Call attach() once" in error_of(lambda: adapter.attach(script.accelerator, connect()))
    again = Script("alone", tmp_path / "b", connect()).accelerator
    assert "RunExists" in error_of(lambda: again.save_state(tmp_path / "b/step_4"))
    assert "Load that as 'ckptd:step_2'" in error_of(lambda: again.load_state(tmp_path / "theirs/step_2"))
    shutil.rmtree(tmp_path / "b/step_2")
    again.load_state("ckptd:step_2")
    assert (tmp_path / "b/step_2/scheduler.bin").exists()
    again.register_for_checkpointing(Progress())
    assert "has 1 registered objects" in error_of(again.load_state)
    with pytest.raises(TypeError, match="save_pretrained"):
        adapter.attach(Script("alone", tmp_path).accelerator, connect(), tokenizer="gpt2")


def small_job(folder, ckpt, seed):
    accelerator = accelerate.Accelerator(cpu=True, project_dir=folder)
    torch.manual_seed(seed)
    model, optimizer = accelerator.prepare(net := nn.Linear(4, 4), torch.optim.AdamW(net.parameters()))
    accelerator.register_for_checkpointing(progress := Progress())
    accelerator.register_save_state_pre_hook(lambda _, __, out: Path(out, "hook").write_text(str(progress.step)))
    if ckpt:
        adapter.attach(accelerator, ckpt)

    def train():
        accelerator.backward(model(torch.rand(4)).sum())
        optimizer.step()
        optimizer.zero_grad()
        progress.step += 1
        return progress.step, model.weight.tolist()

    return accelerator, train


def saved_by_the_release(store, folder):
    assert "write_files" not in inspect.signature(adapter.attach).parameters
    with ckptd.Checkpointer("run", store=store) as ckpt:
        accelerator, train = small_job(folder, ckpt, 0)
        for name in ("out/step_1", "out/last", "out/step_3"):
            train()
            accelerator.save_state(f"{folder}/{name}")
        return train()


def test_a_run_of_the_last_release_resumes_and_exports(released, embedded, launch, tmp_path):  # noqa: F811
    job = launch(saved_by_the_release, store := embedded(), tmp_path / "old", env=released, fresh=True)
    (expected,), out = job.results(), tmp_path / "new/out"
    with ckptd.Checkpointer("run", store=store) as ckpt:
        accelerator, train = small_job(out.parent, ckpt, 1)
        assert sorted(os.listdir(out)) == ["last", "step_1", "step_3"]
        assert (out / "step_3/hook").read_text() == "3"
        accelerator.load_state(out / "step_1")
        assert train()[0] == 2
        accelerator.load_state()
        assert list(train()) == expected
        shutil.rmtree(out / "step_1")
        accelerator.save_state(out / "last")
        ckptd.adapter.Connector(ckpt).finish()
        assert [c.step for c in ckpt.checkpoints()] == [3, 4]
    done = cli("export", "run", 3, tmp_path / "files", "--format", "files", "--store", store)
    assert done.returncode == 0, done.stderr
    accelerator, train = small_job(tmp_path, None, 1)
    accelerator.load_state(tmp_path / "files")
    assert (list(train()), (tmp_path / "files/hook").read_text()) == (expected, "3")
