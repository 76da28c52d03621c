"""Subclasses and callbacks that save and load by themselves get what they would with the Trainer's own folders."""

import functools
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

import ckptd
import ckptd.huggingface as adapter
from support import on_cpu
from support.processes import FRAMEWORKS, cli, eventually
from support.states import assert_same
from system.test_releases import released  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS


class Crash(Exception):
    pass


def folder_of(args, state):
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def writes_extra(method):
    def write(self, *args, **kwargs):
        getattr(super(kind, self), method)(*args, **kwargs)
        (folder := folder_of(self.args, self.state)).mkdir(exist_ok=True)
        torch.save(self.state.global_step, folder / f"extra-{self.args.process_index}.pt")

    def load(self, folder, *args):
        super(kind, self)._load_from_checkpoint(folder, *args)
        self.seen.append(torch.load(Path(folder, f"extra-{self.args.process_index}.pt")))

    kind = type("Extra", (transformers.Trainer,), {method: write, "_load_from_checkpoint": load})
    return kind


class SavesOtherWeights(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {name: value / 2 for name, value in self.model.state_dict().items()})


class LoadsByItself(transformers.Trainer):
    def _load_from_checkpoint(self, folder):
        self.model.load_state_dict(
            {k: 2 * v for k, v in safetensors.torch.load_file(f"{folder}/model.safetensors").items()}
        )

    def _load_optimizer_and_scheduler(self, folder):
        if folder:
            self.optimizer.load_state_dict(torch.load(f"{folder}/optimizer.pt"))


class OnSave(transformers.TrainerCallback):
    def __init__(self, write, seen):
        self.write, self.seen = write, seen

    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.write(folder_of(args, state))

    def on_train_begin(self, args, state, control, **_):
        sizes = {path.name: path.stat().st_size for path in folder_of(args, state).glob("*")}
        self.seen += sorted((name, size) for name, size in sizes.items() if name.startswith("extra") or not size)


def halve(folder):
    weights = safetensors.torch.load((file := folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file({name: value / 2 for name, value in weights.items()}, file)


def link(folder):
    folder.with_name("newest").unlink(missing_ok=True)
    folder.with_name("newest").symlink_to(folder.name)


ODD_NAMES = "global_step.txt", "latest", "optimizer.bin", "data.partial"
CASES = {
    **{
        name: (writes_extra(name), None) for name in ("_save_checkpoint", "_save_optimizer_and_scheduler", "save_model")
    },
    "other weights": (SavesOtherWeights, None),
    "loads by itself": (LoadsByItself, None),
    "a small file": (transformers.Trainer, lambda folder: (folder / "extra").write_text("1")),
    "a large file": (transformers.Trainer, lambda folder: shutil.copy(folder / "model.safetensors", folder / "extra")),
    "changes the weights": (transformers.Trainer, halve),
    "a name like the bulk's": (transformers.Trainer, lambda folder: [(folder / n).touch() for n in ODD_NAMES]),
    "keeps a link": (transformers.Trainer, link),
}


def make(
    kind, folder, ckpt=None, *, write=None, crash=None, mixin_below=False, layout="ddp", seed=0, options=None, **more
):
    on_cpu.forget_accelerate()
    torch.manual_seed(seed)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 9000, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, tie_word_embeddings=False))
    tokens = torch.randint(50, (24, 8), generator=torch.Generator().manual_seed(0))
    settings = {"max_steps": 6, "save_steps": 2, "save_total_limit": 2, "learning_rate": 0.01, "use_cpu": True}
    settings |= {"per_device_train_batch_size": 2, "report_to": [], "disable_tqdm": True}
    settings |= {"ddp_backend": "gloo"} if dist.is_initialized() else {}
    if layout == "fsdp2":
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    elif layout == "zero2":
        settings["deepspeed"] = {
            "train_micro_batch_size_per_gpu": "auto",
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
        }
    if ckpt:
        bases = (kind, adapter.Trainer) if mixin_below else (adapter.TrainerMixin, kind)
        kind = type("Ours", bases, {})
        more["checkpointer"] = ckpt

    class Crashes(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == crash:
                raise Crash

    seen = []
    args = transformers.TrainingArguments(str(folder), **settings | (options or {}))
    callbacks = [Crashes(), *([OnSave(write, seen)] if write else [])]
    data = [{"input_ids": row, "labels": row} for row in tokens]
    job = kind(model, args, train_dataset=data, eval_dataset=data[:2], callbacks=callbacks, **more)
    job.seen = seen
    return job


def meet():
    if dist.is_initialized():
        dist.barrier()


def story(folder, connect, name, **more):
    """A crash, and a resume. With ckptd, the node is wiped in between."""
    start = functools.partial(make, CASES[name][0], folder, write=CASES[name][1], **more)
    with pytest.raises(Crash):
        start(ckpt := connect and connect(), crash=5).train()
    if ckpt:
        ckpt.close()
        meet()
        shutil.rmtree(folder, ignore_errors=True)
    meet()
    (job := start(connect and connect(), seed=1)).train(True)
    meet()
    return on_cpu.whole_weights(job.model), job.seen, sorted(os.listdir(folder))


def differences(address, folder, run, cases):
    if dist.is_initialized():
        on_cpu.accelerate_shards()
    found = []
    for number, (name, more) in enumerate(cases):
        connect = functools.partial(ckptd.Checkpointer, f"{run}-{number}", address=address)
        ours, stock = (story(Path(folder, str(number), str(bool(way))), way, name, **more) for way in (connect, None))
        assert stock[1] or not name.startswith(("_", "save", "a "))
        found += [(name, more, ours[1:], stock[1:])] if ours != stock else []
    return found


def test_in_one_process(shared_sidecar, run, tmp_path):
    cases = [*((name, {}) for name in CASES), ("_save_checkpoint", {"mixin_below": True})]
    assert differences(shared_sidecar.address, tmp_path, run, cases) == []


def test_on_two_ranks(shared_sidecar, launch, run, tmp_path):
    cases = [("_save_checkpoint", {}), ("a large file", {}), ("save_model", {"layout": "fsdp2"})]
    cases += [("_save_optimizer_and_scheduler", {"layout": "fsdp2"}), ("a small file", {"layout": "zero2"})]
    assert launch(differences, shared_sidecar.address, tmp_path, run, cases, ranks=2).results() == [[], []]


@pytest.mark.parametrize(("write_files", "has_callback"), [(None, True), (False, True), (True, False)])
def test_who_gets_real_files(connect, shared_sidecar, embedded, run, tmp_path, caplog, write_files, has_callback):
    write = CASES["a small file"][1] if has_callback else None
    make(transformers.Trainer, tmp_path / "out", connect(), write=write, write_files=write_files).train()
    there = set(os.listdir(tmp_path / "out" / "checkpoint-6"))
    assert ({"model.safetensors", "optimizer.pt"} <= there) == (write_files is not False)
    assert caplog.text.count("OnSave.on_save may read them") == (write_files is None)
    assert connect().load()["folder"].keys().isdisjoint({"model.safetensors", "optimizer.pt"})
    if write_files is None:
        done = cli("export", run, 6, tmp_path / "files", "--format", "files", "--store", embedded(shared_sidecar.store))
        assert set(os.listdir(tmp_path / "files")) == there - {"saved-by-ckptd.txt"}, done.stderr


def test_a_folder_that_a_callback_removes_releases_its_checkpoint(connect, tmp_path):
    def remove_second(folder):
        shutil.rmtree(folder.with_name("checkpoint-4"), ignore_errors=True) if folder.name == "checkpoint-6" else None

    options = {"save_total_limit": None}
    make(transformers.Trainer, tmp_path, ckpt := connect(), write=remove_second, options=options).train()
    assert [one.step for one in ckpt.checkpoints()] == [2, 6]


def test_a_second_fold_never_passes_for_trained(connect, tmp_path):
    make(transformers.Trainer, tmp_path / "fold0", ckpt := connect()).train("ckptd:latest")
    for again, resume in ((ckpt, None), (ckpt, True), (connect(), True)):
        with pytest.raises(ckptd.RunExists, match=r"a run of its own|another run"):
            make(transformers.Trainer, tmp_path / "fold1", again).train(resume)
    assert (
        make(transformers.Trainer, tmp_path / "fold1", connect(), options={"max_steps": 8}).train("latest").global_step
        == 8
    )


def crashed(job, resume=None):
    with pytest.raises(Crash):
        job.train(resume)
    if ckpt := getattr(job, "checkpointer", None):
        ckpt.close()


def finished(job, resume=True):
    job.train(resume)
    return on_cpu.whole_weights(job.model)


class LoadsIfThere(transformers.Trainer):
    def _load_from_checkpoint(self, folder):
        assert not os.path.exists(f"{folder}/model.safetensors")

    def _load_optimizer_and_scheduler(self, folder):
        assert not os.path.exists(f"{folder}/optimizer.pt")


def test_a_subclass_that_finds_no_files_still_gets_the_checkpoint(connect, tmp_path):
    crashed(make(transformers.Trainer, tmp_path / "a", connect(), crash=5))
    expected = finished(make(transformers.Trainer, tmp_path / "stock"), None)
    assert finished(make(LoadsIfThere, tmp_path / "a", connect(), seed=1)) == expected


def test_on_save_may_change_the_model_and_its_files_need_no_further_step(connect, shared_sidecar, run, tmp_path):
    def write(folder):
        (folder / "extra").write_text("1")
        if folder.name == "checkpoint-4":
            job.model.lm_head.weight.data.zero_()

    class Kill(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 4:
                eventually(lambda: list(shared_sidecar.run_folder(run).glob("metrics/*000004-0000*")))
                raise Crash

    (job := make(transformers.Trainer, tmp_path, connect(overlap=True), write=write)).add_callback(Kill())
    crashed(job)
    assert connect().load()["model"]["lm_head.weight"].any()


def test_what_is_on_the_disk_is_never_trained_over(connect, shared_sidecar, run, tmp_path):
    expected = finished(make(transformers.Trainer, tmp_path / "whole"), None)
    # Real files that are later than the run's, and a folder whose save was cut short.
    crashed(make(transformers.Trainer, out := tmp_path / "out", connect(), crash=3))
    shutil.rmtree(out)
    crashed(make(transformers.Trainer, out, crash=5))
    (out / "checkpoint-5").mkdir()
    assert finished(make(transformers.Trainer, out, connect(), seed=1, crash=3)) == expected
    make(transformers.Trainer, tmp_path / "a", connect(), options={"max_steps": 8}).train("latest")
    with pytest.raises(ckptd.NotFound, match=f"stands for a checkpoint of run '{run}'"):
        make(transformers.Trainer, tmp_path / "a", shared_sidecar.client(f"{run}-new")).train(
            tmp_path / "a/checkpoint-8"
        )
    assert finished(make(transformers.Trainer, tmp_path / "a", shared_sidecar.client(f"{run}-new"))) == expected

    class Renames(transformers.Trainer):
        def _save_checkpoint(self, *args):
            super()._save_checkpoint(*args)
            folder_of(self.args, self.state).rename(tmp_path / "elsewhere")

    with pytest.raises(ckptd.CkptdError, match=r"has left no trainer_state\.json"):
        make(Renames, tmp_path / "b", shared_sidecar.client(f"{run}-renames")).train()


def on_own_disks(address, folder, run):
    (own := Path(folder, str(dist.get_rank()))).mkdir()

    class EachRank(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            (folder_of(args, state) / f"extra-{args.process_index}").touch()

    connect = functools.partial(ckptd.Checkpointer, run, address=address)
    (job := make(transformers.Trainer, own, connect(), crash=5)).add_callback(EachRank())
    crashed(job, True)
    shutil.rmtree(own)
    finished(job := make(transformers.Trainer, own, connect(), write=str))
    return sorted(name for name, _ in job.seen)


def test_nodes_with_disks_of_their_own(shared_sidecar, launch, run, tmp_path):
    assert (
        launch(on_own_disks, shared_sidecar.address, tmp_path, run, ranks=2).results() == [["extra-0", "extra-1"]] * 2
    )


RANKED = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}


def saved_by_the_release(store, folder):
    crashed(make(transformers.Trainer, folder, ckptd.Checkpointer("run", store=store), crash=5, options=RANKED))


def test_a_run_of_the_last_release_resumes_and_exports(released, embedded, launch, tmp_path):  # noqa: F811
    launch(saved_by_the_release, store := embedded(), tmp_path / "old", env=released, fresh=True).results()
    stock = make(transformers.Trainer, tmp_path / "stock", options=RANKED | {"save_total_limit": None})
    best, ckpt = finished(stock, None), ckptd.Checkpointer("run", store=store)
    assert stock.state.best_global_step < 6
    assert cli("export", "run", 4, tmp_path / "files", "--format", "files", "--store", store).returncode == 0
    with ckpt:
        assert finished(make(transformers.Trainer, tmp_path / "new", ckpt, seed=1, options=RANKED)) == best
        last = safetensors.torch.load_file(tmp_path / "stock/checkpoint-6/model.safetensors")
        assert all(map(torch.equal, last.values(), map(ckpt.load(6)["model"].get, last)))
    make(transformers.Trainer, tmp_path / "back", seed=1, options=RANKED).train(str(tmp_path / "files"))
    assert_same(safetensors.torch.load_file(tmp_path / "back/checkpoint-6/model.safetensors"), last)
