"""What the folder of one of Accelerate's calls means for a run."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ckptd.adapter import as_name

# Of the folders that Accelerate names by itself.
AUTOMATIC = "checkpoint_"


def number_in(path: Path) -> int | None:
    """The last one in its name. A longer one is a time, and no step."""
    found = re.findall(r"[0-9]+", path.name)
    return int(found[-1]) if found and len(found[-1]) <= 9 else None


def has_stock_files(path: Path) -> bool:
    return any(path.glob("random_states_*.pkl"))


def numbered(parent: Path, like: str) -> Iterator[tuple[int, Path]]:
    """The folders whose names differ from `like` only in their numbers."""
    pattern = re.sub(r"[0-9]+", "0", like)
    for path in parent.iterdir() if parent.is_dir() else ():
        if re.sub(r"[0-9]+", "0", path.name) == pattern and (number := number_in(path)) is not None:
            yield number, path


@dataclass(frozen=True)
class Folder:
    path: Path
    # Its path from the project's folder or else the working one, which is the same on every node and at every launch.
    name: str
    is_in_project: bool

    @classmethod
    def of(cls, path: str | os.PathLike[str], project: str | None) -> "Folder":
        whole = Path(os.path.abspath(path))
        for root, is_project in ((project, True), (os.curdir, False)):
            if root is not None and whole.is_relative_to(os.path.abspath(root)):
                return cls(Path(path), os.path.relpath(whole, root), is_project)
        return cls(Path(path), str(whole), False)

    @property
    def alias(self) -> str:
        return as_name(self.name)

    @property
    def short_alias(self) -> str:
        return as_name(Path(self.name).name or self.name)

    @property
    def is_for_best(self) -> bool:
        return "best" in self.path.name.lower() and number_in(Path(re.sub(r"f1|top[0-9]", "", self.path.name))) is None


def put_back(name: str, root: str) -> None:
    """Make the latest checkpoint's folder, and no later one, exist: many scripts resume from the last that they see."""
    if os.path.isabs(name) or os.pardir in Path(name).parts:
        return
    with contextlib.suppress(OSError):
        (path := Path(root, name)).mkdir(parents=True, exist_ok=True)
        for number, other in numbered(path.parent, path.name):
            if number > (number_in(path) or 0):
                with contextlib.suppress(OSError):
                    other.rmdir()


def remove_oldest(parent: Path, limit: int) -> None:
    """Of those that stand for the run's checkpoints. Accelerate's own files may be all that is durable yet."""
    for _, path in sorted(numbered(parent, AUTOMATIC + "0"))[: -max(limit, 1)]:
        if not has_stock_files(path):
            shutil.rmtree(path, ignore_errors=True)
