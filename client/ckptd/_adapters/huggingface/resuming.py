"""What `resume_from_checkpoint` stands for, and whether this job can go on from it."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from ckptd import RNG, Checkpoint, StateMismatch
from ckptd.adapter import Folders, IfSaved, LaidOut, NoSuchPlace

PREFIX = "checkpoint-"
# Under this key rank 0 describes the checkpoint.
ABOUT = "trainer"
STATE_FILE = "trainer_state.json"
WEIGHT_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "*/adapter_model.safetensors", "adapter_model.bin"),
)


class TrainerFolders(Folders):
    """`root` is the Trainer's `output_dir`."""

    def earlier_place(self, checkpoint: Checkpoint) -> Path | None:
        return next((Path(self.root or "", name) for name in checkpoint.aliases if name.startswith(PREFIX)), None)

    def _on_rank_0s_disk(self) -> tuple[str, dict[int, str]]:
        """Its `output_dir`, and by step the folders there that have whole real files."""
        steps = {path.name.removeprefix(PREFIX): path for path in Path(self.root or "").glob(f"{PREFIX}*")}
        folders = {int(step): str(path) for step, path in steps.items() if step.isdecimal()}
        whole = {step: at for step, at in folders.items() if self.has_files(at) and Path(at, STATE_FILE).is_file()}
        return os.path.realpath(self.root or ""), whole

    def _newest(self, *, is_ref: bool) -> tuple[Any, str | None]:
        listed, (root, whole) = self.listed(), self.connector.from_rank_0(self._on_rank_0s_disk)
        if not listed:
            return None, whole.get(max(whole, default=0))
        own = next((one for one in listed if root in map(os.path.dirname, one.paths)), listed[0])
        # The job may have been saving to files since. Those that were written beside a checkpoint have a note.
        later = [path for step, path in sorted(whole.items()) if step > own.step and not is_ref and own.paths]
        if later and not self.connector.from_rank_0(lambda: self.is_noted(Path(later[-1]))):
            return None, later[-1]
        return "latest" if is_ref or own is listed[0] else f"{own.id}~0", None

    def choose(self, wanted: Any) -> tuple[Any, str | None]:
        """A ref, if the run has it, and a folder, if one is named or has real files."""
        if wanted is True or wanted in ("latest", "ckptd:latest"):
            return self._newest(is_ref=wanted is not True)
        if not isinstance(wanted, str | os.PathLike):
            return wanted, None
        path = Path(wanted)
        has_files, exists = self.connector.from_rank_0(lambda: (self.has_files(path), path.is_dir()))
        if path.parent == Path() and not has_files:
            return str(path).removeprefix("ckptd:"), None
        if (ref := self.find_folder(path)) is None and not exists:
            raise NoSuchPlace(
                f"{wanted} is neither a folder nor a checkpoint of run {self.connector.run!r}. If you mean one that "
                f"was saved to another output_dir, pass resume_from_checkpoint={path.name!r}."
            )
        return ref, str(wanted)

    def find_folder(self, path: Path) -> str | None:
        """Format 2's adapter stored only the name, and beside it the `output_dir`."""
        found = path.name.startswith(PREFIX) and self.connector.look_up(path.name)
        places = (os.path.realpath(self.root or ""), self.connector.peek(found, "output_dir")) if found else ()
        is_its = self.connector.from_rank_0(
            lambda: os.path.realpath(path.parent) in places and not self.has_files(path)
        )
        return self.find(path, earlier=[path.name] * is_its)


def describe(trainer: Any, folders: Folders, laid_out: LaidOut) -> dict[str, Any]:
    """What was saved under `ABOUT`."""
    state: dict[str, Any] = dict.fromkeys([ABOUT, "deepspeed"], IfSaved())
    laid_out.check(folders.connector.read(state, laid_out.ref, quiet=True))
    if isinstance(about := state[ABOUT], IfSaved):
        raise StateMismatch(
            f"run {folders.connector.run!r} has weights there, but not the Trainer's own state. To go on from a "
            "Trainer's folder, pass it as resume_from_checkpoint in a new run, without importing it."
        )
    if isinstance(about, str):
        about = _lay_out_format_2(trainer, folders, laid_out, about)
        about["deepspeed"] = isinstance(state["deepspeed"], dict)
    return dict(about)


def _lay_out_format_2(trainer: Any, folders: Folders, laid_out: LaidOut, progress: str) -> dict[str, Any]:
    """Its adapter kept the small files' contents as values."""
    args, saved, folder = trainer.args, laid_out.checkpoint, laid_out.folder
    keys = ["scheduler", "scaler", "samples_per_step", *["rng"] * (saved.world_size == args.world_size)]
    laid_out.check(folders.connector.read(state := dict.fromkeys(keys, IfSaved()), laid_out.ref, quiet=True))
    values: dict[str, Any] = {key: value for key, value in state.items() if not isinstance(value, IfSaved)}
    if trainer.is_local_process_zero():
        (folder / STATE_FILE).write_text(progress)
        for key in values.keys() & {"scheduler", "scaler"}:
            torch.save(values[key], folder / f"{key}.pt")
    if "rng" in values:
        before = RNG().state_dict()
        RNG().load_state_dict(values["rng"])
        trainer._save_rng_state(str(folder))
        RNG().load_state_dict(before)
    folders.connector.gather(None)
    samples = json.loads(progress)["train_batch_size"] * args.gradient_accumulation_steps * saved.world_size
    return {"samples": values.get("samples_per_step", samples), "optimizer": "scheduler" in values, "files": None}


def check_fits(trainer: Any, run: str, saved: Checkpoint, about: dict[str, Any]) -> None:
    args = trainer.args
    if about["deepspeed"] != trainer.is_deepspeed_enabled:
        raise StateMismatch(
            f"run {run!r} has {'only' if about['deepspeed'] else 'no'} DeepSpeed partitions of the optimizer there, so "
            f"this job can't resume it. To train on from its weights, `ckptd export {run} {saved.step} FOLDER`, and "
            "start a new run from that folder."
        )
    # The Trainer finds its place by counting steps, so each must take as many samples as before.
    before, now = about["samples"], trainer.get_total_train_batch_size(args)
    if saved.world_size != args.world_size and before != now and not args.ignore_data_skip:
        raise StateMismatch(
            f"step {saved.step} was saved with {before} samples in each step, and with another number of ranks "
            f"this job has {now}, so it would skip or repeat samples. Set the batch size and "
            f"gradient_accumulation_steps to give {before}, or set ignore_data_skip=True to start an epoch afresh."
        )
