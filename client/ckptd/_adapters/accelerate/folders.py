"""What is particular to Accelerate's folders: their files, their names, and those of format 2's adapter."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ckptd import Checkpoint, Checkpointer, Replicated
from ckptd.adapter import LaidOut, ProjectFolders, as_name, step_in

# Under this key rank 0 describes the checkpoint.
ABOUT = "accelerate"
# Of the folders that Accelerate names by itself.
AUTOMATIC = "checkpoint_"
# What FSDP and DeepSpeed write. They unpickle it.
SHARDED = "pytorch_model", "pytorch_model_[0-9]", "pytorch_model_fsdp*", "optimizer_[0-9]"
_WEIGHTS = "model.safetensors", "model_[0-9].safetensors", "pytorch_model.bin", "pytorch_model_[0-9].bin"
_OPTIMIZERS = "optimizer.bin", "optimizer_[0-9].bin"


class StateFolders(ProjectFolders):
    routine = "random_states_*.pkl", "scheduler*.bin", "scaler.pt", "dl_state_dict*.bin", "custom_checkpoint_*.pkl"
    unpickled = SHARDED

    def __init__(self, ckpt: Checkpointer, config: Any, write_files: bool | None) -> None:
        super().__init__(ckpt, [*_WEIGHTS, *_OPTIMIZERS, *SHARDED], lambda: config.project_dir, write_files=write_files)
        self._config = config

    @property
    def automatic(self) -> Path:
        """The parent of the folders that Accelerate names."""
        return Path(self._config.project_dir or "", "checkpoints")

    def numbered(self, least: int = 0) -> list[Path]:
        """The automatic folders from that number on, in order."""
        found = sorted((step_in(path) or 0, path) for path in self.automatic.glob(f"{AUTOMATIC}*"))
        return [path for number, path in found if number >= least]

    def turn_to(self, path: Path) -> list[str]:
        """Take the root that this path lies below. Returns its aliases: its path from there, and the last part."""
        name = self.take_root(path)
        return list(dict.fromkeys([as_name(name), as_name(Path(name).name or name)]))

    def _turn_to_saved(self, ref: Any) -> dict[str, Any]:
        """Take the root that a checkpoint was saved below. Returns its description."""
        about = self.connector.peek(ref, ABOUT) or {}
        self.root = self._config.project_dir if about.get("is_in_project") else None
        return about

    def has_files(self, path: str | os.PathLike[str]) -> bool:
        """Weights tell nothing, as a hook or the script may have written them."""
        patterns = (*_OPTIMIZERS, *SHARDED) if self.is_noted(path := Path(path)) else ["random_states_*.pkl"]
        return any(any(path.glob(pattern)) for pattern in patterns)

    def clear_out(self, paths: Iterable[Path]) -> None:
        """Out of the automatic folders' parent, where Accelerate takes every entry for a checkpoint."""
        for path in list(paths):
            self.set_aside(path, self.automatic.parent)

    def start(self) -> Checkpoint | None:
        """Make the disk agree with the run, and lay out what a script may read before it loads. Returns the latest."""
        project, about = self._config.project_dir, self._turn_to_saved("latest")
        latest = self.put_back([Path(), *([project, self.automatic] if project else [])])
        self.clear_out(self.automatic.glob(f".lost-{AUTOMATIC}*"))
        if about:
            self.lay_out_newest()
        return latest

    def earlier_place(self, checkpoint: Checkpoint) -> Path | None:
        if not (about := self.connector.peek(checkpoint.id, ABOUT)):
            return None
        path = Path(self._config.project_dir or "" if about["is_in_project"] else "", name := about["folder"])
        return None if os.pardir in Path(name).parts or (os.path.isabs(name) and not path.parent.is_dir()) else path

    def lay_out(self, ref: Any, path: str | os.PathLike[str] | None = None) -> LaidOut:
        if path is None:
            self._turn_to_saved(ref)
        laid_out = super().lay_out(ref, path)
        # Format 2's adapter kept only what hooks wrote, under a key of its own.
        if not laid_out.checkpoint.paths and (names := (self.connector.peek(ref, ABOUT) or {}).get("hook_files")):
            files = {name: Replicated[Any](None) for name in names}
            laid_out.check(self.connector.read({"hook_files": files}, ref, quiet=True))
            self.add_files(laid_out.folder, {name: one.value.numpy().data for name, one in files.items()})
        return laid_out
