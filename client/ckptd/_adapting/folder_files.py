"""The files of a checkpoint's folder, as values in a state and back."""

import contextlib
import filecmp
import fnmatch
import os
import secrets
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from .._exceptions import Corrupt
from .._log import log
from . import notes

# In a state: each file's bytes by its name, and on rank 0 all their sizes as JSON.
KEY, SIZES_KEY = "folder", "folder_sizes"
# A larger file is mapped, so that it takes no memory of the trainer's.
LARGE = 64 << 20
_ASIDE = ".replaced-by-ckptd"

# By name, a file's size and the time of its last change. An empty folder is among them, with a slash after its name.
Survey = dict[str, tuple[int, int]]


def is_among(name: str, patterns: Sequence[str]) -> bool:
    """A pattern that matches a folder covers all that is in it. `*` stops at a slash."""
    parts = name.split("/")
    return any(
        len(own := pattern.split("/")) <= len(parts) and all(map(fnmatch.fnmatchcase, parts, own))
        for pattern in patterns
    )


def holds_the_job(folder: Path) -> bool:
    """Whether the working folder is this one, or lies below it. That may have been removed by the time a job ends."""
    return Path(os.readlink("/proc/self/cwd")).is_relative_to(folder)


def is_folder(name: str) -> bool:
    return name.endswith("/")


def survey(folder: Path, store: Path | None = None) -> Survey:
    """It leaves out what is not this checkpoint's: another one's folder, the run's store, and ckptd's own files."""
    found = {}
    for parent, folders, files in os.walk(folder):
        if (here := Path(parent)) != folder and not (folders or files):
            found[f"{here.relative_to(folder)}/"] = 0, 0
        folders[:] = [n for n in folders if not (n == _ASIDE or here / n == store or (here / n / notes.NAME).exists())]
        for name in (name for name in files if name != notes.NAME and not fnmatch.fnmatchcase(name, ".*.partial")):
            with contextlib.suppress(FileNotFoundError):
                if (path := here / name).is_file():
                    found[str(path.relative_to(folder))] = (stat := path.stat()).st_size, stat.st_mtime_ns
    return found


def contents(file: Path, size: int) -> torch.Tensor:
    if size > LARGE:
        return torch.from_file(str(file), size=size, dtype=torch.uint8)
    data = bytearray(file.read_bytes())
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def inside(folder: Path, name: str) -> Path:
    if os.path.isabs(name) or os.pardir in Path(name).parts or not Path(name).parts:
        raise Corrupt(f"the checkpoint has a file with the path {name!r}, which leads out of its folder.")
    return folder / name


class Layer:
    """Puts files into a folder. Other nodes may be doing the same. What it replaces is moved aside, and never lost."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._token = secrets.token_hex(4)
        self._partials: dict[str, Path] = {}
        self.changed: list[str] = []

    def partial(self, name: str) -> Path:
        """Where to write a file that `commit` is to put in place."""
        (path := inside(self._folder, name)).parent.mkdir(parents=True, exist_ok=True)
        self._partials[name] = path.with_name(f".{self._token}.{len(self._partials)}.partial")
        return self._partials[name]

    def mapped(self, name: str, size: int) -> torch.Tensor:
        """For a read to fill."""
        with open(partial := self.partial(name), "wb") as file:
            # A mapping on a full disk would end the process with a signal.
            os.posix_fallocate(file.fileno(), 0, size)
        return torch.from_file(str(partial), shared=True, size=size, dtype=torch.uint8)

    def _move_aside(self, name: str) -> None:
        (aside := self._folder / _ASIDE / self._token / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (self._folder / name).rename(aside)
            log.info("%s is not the checkpoint's, so it is now %s", self._folder / name, aside)

    def commit(self, stale: Iterable[str]) -> None:
        for name in stale:
            self._move_aside(name)
        for name, partial in self._partials.items():
            with contextlib.suppress(FileNotFoundError):
                if filecmp.cmp(partial, self._folder / name, shallow=False):
                    continue
                self._move_aside(name)
            partial.replace(self._folder / name)
            self.changed.append(name)

    def close(self) -> None:
        for partial in self._partials.values():
            partial.unlink(missing_ok=True)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
