"""What `resume_from_checkpoint` stands for, and whether this job can go on from it."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import get_last_checkpoint

from ckptd import RNG, Checkpoint, StateMismatch
from ckptd.adapter import Folders, IfSaved, LaidOut, NoSuchPlace

PREFIX = "checkpoint-"
# Under this key rank 0 describes the checkpoint.
ABOUT = "trainer"
WEIGHT_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "*/adapter_model.safetensors", "adapter_model.bin"),
)
# Under FSDP and DeepSpeed these have the weights too.
OPTIMIZER_FILES = "optimizer.pt", "optimizer.bin", "optimizer_0", "pytorch_model_fsdp*", "global_step*", "latest"


class TrainerFolders(Folders):
    def earlier_place(self, checkpoint: Checkpoint) -> Path | None:
        return next((Path(self.root or "", name) for name in checkpoint.aliases if name.startswith(PREFIX)), None)

    def _last_with_files(self) -> str | None:
        last = get_last_checkpoint(self.root) if os.path.isdir(self.root or "") else None
        return self.connector.from_rank_0(lambda: last if last and self.has_files(last) else None)

    def is_from_here(self, checkpoint: Checkpoint) -> bool:
        """Whether it was saved to this `output_dir`."""
        return os.path.realpath(self.root or "") in map(os.path.dirname, checkpoint.paths)

    def choose(self, wanted: Any) -> tuple[Any, str | None]:
        """A ref, if the run has it, and a folder, if one is named or has real files."""
        if wanted in (True, "latest"):
            listed = self.listed()
            if wanted is True and (own := next(filter(self.is_from_here, listed), None)):
                return self.as_newest(f"{own.id}~0"), None
            # A job that has been saving to files goes on from those.
            files = None if listed and not (wanted is True and listed[0].paths) else self._last_with_files()
            return "latest" if listed and not files else None, files
        if not isinstance(wanted, str | os.PathLike):
            return wanted, None
        path = Path(wanted)
        if path.parent == Path() and not self.has_files(path):
            return str(path).removeprefix("ckptd:"), None
        if (ref := self.find_folder(path)) is None and not path.is_dir():
            raise NoSuchPlace(
                f"{wanted} is neither a folder nor a checkpoint of run {self.connector.run!r}. If you mean one that "
                f"was saved to another output_dir, pass resume_from_checkpoint={path.name!r}."
            )
        return ref, str(wanted)

    def find_folder(self, path: Path) -> str | None:
        """Format 2's adapter stored only the name, and beside it the `output_dir`."""
        found = path.name.startswith(PREFIX) and not self.has_files(path) and self.connector.look_up(path.name)
        places = found and (os.path.realpath(self.root or ""), self.connector.peek(found, "output_dir"))
        return self.find(path, earlier=[path.name] if places and os.path.realpath(path.parent) in places else [])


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
        return _lay_out_format_2(trainer, folders, laid_out, about) | {
            "deepspeed": isinstance(state["deepspeed"], dict)
        }
    return dict(about)


def _lay_out_format_2(trainer: Any, folders: Folders, laid_out: LaidOut, progress: str) -> dict[str, Any]:
    """Its adapter kept the small files' contents as values."""
    args, saved, folder = trainer.args, laid_out.checkpoint, laid_out.folder
    keys = ["scheduler", "scaler", "samples_per_step", *["rng"] * (saved.world_size == args.world_size)]
    laid_out.check(folders.connector.read(state := dict.fromkeys(keys, IfSaved()), laid_out.ref, quiet=True))
    values: dict[str, Any] = {key: value for key, value in state.items() if not isinstance(value, IfSaved)}
    if trainer.is_local_process_zero():
        (folder / "trainer_state.json").write_text(progress)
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
