"""Folders of a framework that may have a folder for the project, and lets a script save outside it too."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from .._checkpointer import Checkpointer
from .._models import Checkpoint
from .folders import Folders
from .frameworks import replacing
from .places import AnyPath


class ProjectFolders(Folders):
    """The job's own folder is what `project` returns for paths below that, and otherwise the working one."""

    def __init__(
        self,
        ckpt: Checkpointer,
        bulk: Sequence[str],
        project: Callable[[], AnyPath | None],
        *,
        write_files: bool | None = None,
    ) -> None:
        super().__init__(ckpt, bulk, write_files=write_files)
        self._project = project

    def take_root(self, path: AnyPath) -> str:
        """Take the root that this path lies below. Returns the path from there, or the whole one if there is none."""
        whole, project = Path(os.path.abspath(path)), self._project()
        self.root = project if project is not None and whole.is_relative_to(os.path.abspath(project)) else None
        root = os.path.abspath(self.root or "")
        return os.path.relpath(whole, root) if whole.is_relative_to(root) else str(whole)

    def places_of(self, checkpoint: Checkpoint) -> dict[Path, Sequence[str]]:
        """One that was saved below the other root has not moved."""
        roots = (Path(root or "").resolve() for root in (self._project(), None))
        below = [name for name in checkpoint.paths if name.startswith("./")]
        own = (root for root in roots for name in below if str(root / name) in checkpoint.paths)
        with replacing(self, "root", next(own, self.root)):
            return super().places_of(checkpoint)
