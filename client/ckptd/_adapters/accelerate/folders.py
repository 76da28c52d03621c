"""What is particular to Accelerate's folders: their files, their names, and those of format 2's adapter."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ckptd import Checkpoint, Checkpointer, Corrupt, NotFound, Replicated
from ckptd.adapter import Folders, LaidOut, as_name, replacing
from ckptd_common import names

from ..._adapting.folder_files import Layer, is_among
from ..._adapting.frameworks import step_in

# Under this key rank 0 describes the checkpoint.
ABOUT = "accelerate"
# Of the folders that Accelerate names by itself.
AUTOMATIC = "checkpoint_"
# What FSDP and DeepSpeed write. They unpickle it.
SHARDED = "pytorch_model", "pytorch_model_[0-9]", "pytorch_model_fsdp*", "optimizer_[0-9]"
_WEIGHTS = "model.safetensors", "model_[0-9].safetensors", "pytorch_model.bin", "pytorch_model_[0-9].bin"
_OPTIMIZERS = "optimizer.bin", "optimizer_[0-9].bin"


class StateFolders(Folders):
    """The job's own folder is the project's for paths below that, and otherwise the working one."""

    routine = "random_states_*.pkl", "scheduler*.bin", "scaler.pt", "dl_state_dict*.bin", "custom_checkpoint_*.pkl"
    unpickled = SHARDED

    def __init__(self, ckpt: Checkpointer, config: Any, write_files: bool | None) -> None:
        super().__init__(ckpt, [*_WEIGHTS, *_OPTIMIZERS, *SHARDED], write_files=write_files)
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
        whole, project = Path(os.path.abspath(path)), self._config.project_dir
        self.root = project if project is not None and whole.is_relative_to(os.path.abspath(project)) else None
        root = os.path.abspath(self.root or "")
        name = os.path.relpath(whole, root) if whole.is_relative_to(root) else str(whole)
        return list(dict.fromkeys([as_name(name), as_name(Path(name).name or name)]))

    def places_of(self, checkpoint: Checkpoint) -> dict[Path, Sequence[str]]:
        """One that was saved below the other root has not moved."""
        roots = (Path(root or "").resolve() for root in (self._config.project_dir, None))
        below = [name for name in checkpoint.paths if name.startswith("./")]
        own = (root for root in roots for name in below if str(root / name) in checkpoint.paths)
        with replacing(self, "root", next(own, self.root)):
            return super().places_of(checkpoint)

    def _turn_to_saved(self, ref: Any) -> dict[str, Any]:
        """Take the root that a checkpoint was saved below. Returns its description."""
        about = self.connector.peek(ref, ABOUT) or {}
        self.root = self._config.project_dir if about.get("is_in_project") else None
        return about

    def has_files(self, path: str | os.PathLike[str]) -> bool:
        """Weights tell nothing, as a hook or the script may have written them."""
        patterns = (*_OPTIMIZERS, *SHARDED) if self.is_noted(path := Path(path)) else ["random_states_*.pkl"]
        return any(any(path.glob(pattern)) for pattern in patterns)

    def has_new(self, path: Path, files: Sequence[str]) -> bool:
        """Whether any of these was written there after the last save to it."""
        since = self.note_file(path).stat().st_mtime_ns if self.is_noted(path) else -1
        return any((path / name).exists() and (path / name).stat().st_mtime_ns > since for name in files)

    def clear_out(self, paths: Iterable[Path]) -> None:
        """Out of the automatic folders' parent, where Accelerate takes every entry for a checkpoint."""
        for path in list(paths):
            self._set_aside(path, self.automatic.parent)

    def start(self) -> Checkpoint | None:
        """Make the disk agree with the run, and return the latest checkpoint.

        The newest of each family is laid out, as a script may read files there before it loads.
        """
        project, about = self._config.project_dir, self._turn_to_saved("latest")
        latest = self.put_back([Path(), *([project, self.automatic] if project else [])])
        self.clear_out(self.automatic.glob(f".lost-{AUTOMATIC}*"))
        listed = self.listed() if about else []
        newest = {family: one for one in reversed(listed) for family in names.families(one.paths)}
        # The latest comes last, as scripts tell the newest folder by its time.
        for one in sorted({one.id: one for one in (*newest.values(), *listed[:1])}.values(), key=lambda one: one.id):
            is_anothers = self.has_files(folder := self.folder_for(one)) and not self._own_note(folder)
            # Damage is for a load to report, or to fall back from.
            with contextlib.suppress(Corrupt, NotFound):
                if not any(self.connector.gather(is_anothers)):
                    self.lay_out(one.id, folder)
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
        if not laid_out.checkpoint.paths and (kept := (self.connector.peek(ref, ABOUT) or {}).get("hook_files")):
            files = {name: Replicated[Any](None) for name in kept}
            laid_out.check(self.connector.read({"hook_files": files}, ref, quiet=True))
            with contextlib.closing(Layer(laid_out.folder)) as layer:
                for name in files if self._keeps(laid_out.folder) else ():
                    if not is_among(os.path.normpath(name), self.unpickled):
                        layer.partial(name).write_bytes(files[name].value.numpy().data)
                layer.commit(())
            self.connector.gather(None)
        return laid_out
