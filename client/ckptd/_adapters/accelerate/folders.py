"""What the folder of one of Accelerate's calls means for a run.

It holds only a marker, and whatever hooks write. But many scripts resume from the last folder that they see, so the
folders must tell the truth about the run.
"""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ckptd import Checkpoint
from ckptd.adapter import as_name

log = logging.getLogger("ckptd")

# Of the folders that Accelerate names by itself.
AUTOMATIC = "checkpoint_"
MARKER = "saved-by-ckptd.txt"
# A longer number is a time.
_NUMBER = r"(?<![0-9])([0-9]{1,9})(?![0-9])"
_SCORE = r"[0-9]+\.[0-9]+|f1|top[0-9]"


def number_in(path: Path) -> int | None:
    """The one that its name calls a step, or else the last that is no score."""
    name = re.sub(_SCORE, "", path.name.lower())
    found = re.findall(rf"(?:step|iter|checkpoint|ckpt)[a-z]*[-_=]?{_NUMBER}", name) or re.findall(_NUMBER, name)
    return int(found[-1]) if found else None


def has_stock_files(path: Path) -> bool:
    return any(path.glob("random_states_*.pkl"))


def automatic(project: str | None) -> list[Path]:
    """Oldest first."""
    found = Path(project or "", "checkpoints").glob(f"{AUTOMATIC}*")
    return sorted(found, key=lambda path: number_in(path) or 0)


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
    def tags(self) -> list[str]:
        """Retention and `persist_every` know nothing of folders. Of `best_3` and `best_7`, the later has the tag."""
        if "best" not in self.path.name.lower():
            return []
        return [as_name(str(Path(self.name).with_name(re.sub(r"[-_=]?(?<![a-z])[0-9.]+", "", self.path.name))))]


def mark(path: Path, run: str, checkpoint: Checkpoint) -> None:
    path.mkdir(parents=True, exist_ok=True)
    (path / MARKER).write_text(
        f"{checkpoint.id}\n{run}\n\nThis checkpoint is in that ckptd run. For its files: "
        f"ckptd export {run} {checkpoint.id} FOLDER --format files\n"
    )


def _marked(parents: Iterable[Path], run: str) -> Iterator[tuple[Path, str]]:
    """The run's folders, with the ids of their checkpoints."""
    for marker in {marker for parent in parents for marker in parent.absolute().glob(f"*/{MARKER}")}:
        with contextlib.suppress(OSError, ValueError):
            id, marked_run, *_ = marker.read_text().splitlines()
            if marked_run == run and not marker.parent.name.startswith("."):
                yield marker.parent, id


def put_back(name: str, root: str, run: str, latest: Checkpoint) -> Path | None:
    """Make the latest checkpoint's folder. Outside `root`, that needs the folder above it to be there."""
    path = Path(root, name)
    if os.pardir in Path(name).parts or (os.path.isabs(name) and not path.parent.is_dir()):
        return None
    with contextlib.suppress(OSError):
        if not path.exists():
            mark(path, run, latest)
    return path


def clear_lost(parents: Iterable[Path], project: str | None, run: str, checkpoints: list[Checkpoint]) -> None:
    """Take away the folders of saves that were lost with their node, or abandoned. The latest checkpoint is last."""
    live = {alias for one in checkpoints if not one.abandoned and one.status != "incomplete" for alias in one.aliases}
    abandoned = {one.id for one in checkpoints if one.abandoned}
    for path, id in _marked(parents, run):
        is_lost = not checkpoints or id > checkpoints[-1].id or id in abandoned
        if is_lost and Folder.of(path, project).alias not in live and not has_stock_files(path):
            # Another node may be doing the same.
            with contextlib.suppress(OSError):
                if os.listdir(path) == [MARKER]:
                    shutil.rmtree(path)
                else:
                    aside = path.rename(path.with_name(f".lost-{path.name}-{as_name(id)}"))
                    log.warning("run %r can't go on from %s, so that has become %s", run, path, aside.name)


def remove_oldest(project: str | None, limit: int) -> None:
    """Of those that stand for the run's checkpoints. Accelerate's own files may be all that is durable yet."""
    for path in automatic(project)[: -max(limit, 1)]:
        if (path / MARKER).exists() and not has_stock_files(path):
            shutil.rmtree(path, ignore_errors=True)
