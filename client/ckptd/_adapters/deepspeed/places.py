"""DeepSpeed's folders: one for each tag, and beside them the file `latest`, which names one."""

import contextlib
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ckptd import Checkpoint, Checkpointer
from ckptd.adapter import Folders, NoSuchPlace, Writing, as_name

from . import beside
from .partitions import BULK

LATEST = "latest"


def tag_for(folder: Path, tag: object = None) -> str | None:
    """The tag that DeepSpeed loads if it is given this one."""
    if tag is not None:
        return str(tag)
    return (folder / LATEST).read_text().strip() if (folder / LATEST).is_file() else None


def _name_latest(folder: Path, tag: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Another node may be writing it too.
    (partial := folder / f".{os.urandom(4).hex()}.partial").write_text(tag)
    # This time tells it from one that somebody else has written.
    os.utime(partial, (0, 0))
    partial.replace(folder / LATEST)


class Tags(Folders):
    """The path of a `latest` file is a further name of the checkpoint that it named, so a new node gets it back."""

    def __init__(self, ckpt: Checkpointer, write_files: bool | None) -> None:
        super().__init__(ckpt, BULK, write_files=write_files)
        # The `load_dir` of the last load.
        self._asked: Path | None = None
        # Of the last save: its `save_dir`, and since when a large file there is a part of it.
        self.parent, self.large_since = Path(), math.inf

    def _changes(self, last: Any) -> Any:
        with contextlib.suppress(FileNotFoundError):
            beside.take_in(self.parent, last.path, self.large_since)
        return super()._changes(last)

    def folder_for(self, checkpoint: Checkpoint) -> Path:
        """After a fall back. A job that names its folder in full may start from anywhere."""
        own = (path for path in map(Path, checkpoint.paths) if path.parent == self._asked and path.name != LATEST)
        return next(own, None) or super().folder_for(checkpoint)

    def places_of(self, checkpoint: Checkpoint) -> dict[Path, Sequence[str]]:
        places = super().places_of(checkpoint)
        pointer = places.pop(found) if (found := self._pointer(checkpoint)) else ()
        return {path: [*kept, *pointer] for path, kept in places.items()}

    def _pointer(self, checkpoint: Checkpoint) -> Path | None:
        is_the_tag = as_name(LATEST) in checkpoint.aliases
        return next((path for path in super().places_of(checkpoint) if path.name == LATEST and not is_the_tag), None)

    def save_tag(self, writing: Writing, folder: Path, tag: str, step: int, state: Any, *, is_latest: bool) -> None:
        self.parent = folder
        if writing.is_keeper and folder.is_dir():
            beside.take_in(folder, writing.path, self.large_since)
        # DeepSpeed writes it on one node, which need not be the first at the next launch.
        if is_latest and writing.is_keeper and tag_for(folder) != tag:
            _name_latest(folder, tag)
        pointer = self.names_of(folder / LATEST) if is_latest or tag_for(folder) == tag else []
        saved = self.save(writing, step, state, aliases=[as_name(tag), *pointer]).checkpoint
        self.watch.seen[writing.path] = saved.id, [self.names_of(writing.path)[0], *pointer[:1]]

    def mend_latest(self, folders: Iterable[Path] | None = None) -> set[Path]:
        """Have `latest` name what the run has, unless someone has changed it since this disk saw that save.

        Returns the folders for which the run knows one.
        """
        listed = self.listed()
        saved: dict[Path, tuple[Checkpoint, str]] = {}
        # Where the job's folder has moved to. What this very process has saved elsewhere is another fold's.
        moved: dict[Path, tuple[Checkpoint, str]] = {}
        for one in reversed(listed):
            if pointer := self._pointer(one):
                tags = [os.path.relpath(path, pointer.parent) for path in self.places_of(one)]
                for tag in (tag for tag in tags if as_name(tag) in one.aliases):
                    saved |= {Path(path).parent: (one, tag) for path in one.paths if Path(path).name == LATEST}
                    moved |= {} if self.is_own(one) else {pointer.parent: (one, tag)}
        newest = moved | saved
        here = {path.parent for one in listed for path in self.places_of(one)} if folders is None else folders
        for folder in here if self._keeps(Path.cwd()) else ():
            named, run = tag_for(folder), self.connector.run
            note = None if named is None else self._note(folder / named)
            is_gone = note and note.run == run and all(one.id != note.id for one in listed)
            if folder in newest:
                one, tag = newest[folder]
                has_seen_it = named is not None and self._note(folder / tag) == (one.id, run)
                is_lost = note and is_gone and note.id > one.id
                if named != tag and (not has_seen_it or is_lost or not (folder / LATEST).stat().st_mtime):
                    _name_latest(folder, tag)
            elif is_gone and not self.has_files(folder / str(named)):
                (folder / LATEST).unlink(missing_ok=True)
        self.connector.gather(None)
        return set(newest)

    def find_tag(self, load_dir: Any, tag: object) -> tuple[str | None, Path | None]:
        """The ref for the arguments of `load_checkpoint`, and the tag's folder. With no ref, they are DeepSpeed's."""
        if os.fspath(load_dir).startswith("ckptd:"):
            ref = self.find(load_dir)
            return ref if ref != "latest" or self.connector.look_up(ref) else None, None
        self._asked = folder = Path(load_dir).resolve()
        is_known = folder in self.mend_latest([folder])
        named = self.connector.from_rank_0(lambda: tag_for(folder, tag))
        ref = None if named is None else self.find(folder / named)
        if ref is None and not (tag is None and is_known):
            ref, named = self._find_by_alias(folder, tag, named)
        if ref and tag is None:
            # Under skip_unhealthy, a later one may have the same path.
            ref = self.as_newest(next((f"{one.id}~0" for one in self.listed() if ref in one.paths), ref))
        return ref, folder / (named or "")

    def _find_by_alias(self, folder: Path, tag: object, named: str | None) -> tuple[str | None, str | None]:
        """Format 2's adapter stored no paths, but an alias with the folder's last part, and the rest in the state."""
        alias, listed, moved = as_name(f"{folder.name}/{'' if tag is None else tag}"), self.listed(), []
        whole, *below = self.connector.from_rank_0(lambda: self.names_of(folder))
        for one in listed:
            if alias in one.aliases and not one.paths and (about := self.connector.peek(one.id, "deepspeed")):
                if os.path.realpath(about["folder"]) == whole:
                    return f"{one.id}~0", about["tag"]
                if below and about["folder"].endswith(below[0].removeprefix(".")):
                    moved.append((f"{one.id}~0", about["tag"]))
        is_first_load = listed and not listed[0].paths and not self._floor
        if not is_first_load or self.connector.from_rank_0(lambda: named and self.has_files(folder / named)):
            return None, None
        if not moved and tag is None:
            raise NoSuchPlace(
                f"an earlier ckptd saved run {self.connector.run!r} to another folder than {folder}. To go on from it "
                'here, load "ckptd:latest". To start afresh, choose another run name.'
            )
        return moved[0] if moved else (None, None)

    def put_beside(self, parent: Path, folder: Path, saved_at: float) -> None:
        if self._keeps(parent):
            beside.put_out(parent, folder, saved_at)
        self.connector.gather(None)
