"""DeepSpeed's `save_dir`: a subfolder for each tag, and beside those the file `latest`, which names one."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ckptd import Checkpoint, Checkpointer
from ckptd.adapter import Folders, NoSuchPlace, Writing, as_name

from ..._adapting import beside
from ..._adapting.folder_files import Survey, holds_the_job, is_among
from ..._adapting.notes import Note

LATEST = "latest"
_LONGEST_TAG = 4096


def _name_latest(folder: Path, tag: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Another node may be writing it too.
    (partial := folder / f".{os.urandom(4).hex()}.partial").write_text(tag)
    # This time tells it from one that somebody else has written.
    os.utime(partial, (0, 0))
    partial.replace(folder / LATEST)


class TagFolders(Folders):
    """The path of a `latest` file is a further name of the checkpoint that it named, so a new node gets it back.

    The files beside a tag's folder are saved with it.
    """

    def __init__(self, ckpt: Checkpointer, bulk: Sequence[str], *, write_files: bool | None = None) -> None:
        super().__init__(ckpt, bulk, write_files=write_files)
        self.watch.find_further = self._in_siblings
        # The folder of the last load.
        self._asked: Path | None = None
        # The names of the files beside the tags' folders that a checkpoint has had.
        self._beside: set[str] = set()
        # By the paths that were saved to, as a tag may have several parts.
        self._tags: dict[Path, str] = {}

    @staticmethod
    def tag_for(folder: Path, tag: object = None) -> str | None:
        """The tag that DeepSpeed loads if it is given this one."""
        if tag is not None:
            return str(tag)
        return (folder / LATEST).read_text().strip() if (folder / LATEST).is_file() else None

    def _to_save(self, folder: Path) -> Survey:
        own = {name: mark for name, mark in self._survey(folder).items() if not is_among(name, [beside.NAME])}
        if (parent := self._parent_of(folder)) == folder:
            return own
        self._beside.update(found := beside.survey(parent, self._beside, (LATEST, "zero_to_")))
        return own | found

    def _file(self, folder: Path, name: str) -> Path:
        is_beside = is_among(name, [beside.NAME])
        return self._parent_of(folder) / os.path.basename(name) if is_beside else folder / name

    def _parent_of(self, folder: Path) -> Path:
        """A tag may have any number of parts."""
        return [folder, *folder.parents][len(Path(self._tags.get(folder, folder.name)).parts)]

    def put_beside(self, parent: Path, folder: Path, saved_at: float) -> None:
        """Put back the files that were beside a tag's folder, once that has been laid out."""
        if self._keeps(parent):
            self._beside.update(beside.put_out(parent, folder, saved_at))
        self.connector.gather(None)

    def folder_for(self, checkpoint: Checkpoint) -> Path:
        """After a fall back. A job that names its folder in full may start from anywhere."""
        own = (path for path in map(Path, checkpoint.paths) if path.parent == self._asked and path.name != LATEST)
        return next(own, None) or super().folder_for(checkpoint)

    def places_of(self, checkpoint: Checkpoint) -> dict[Path, Sequence[str]]:
        places = super().places_of(checkpoint)
        pointers = {pointer.parent: places.pop(pointer) for pointer in self._pointers(checkpoint)}
        return {
            path: [*kept, *(name for folder in path.parents for name in pointers.get(folder, ()))]
            for path, kept in places.items()
        }

    def _pointers(self, checkpoint: Checkpoint) -> list[Path]:
        is_the_tag = as_name(LATEST) in checkpoint.aliases
        return [path for path in super().places_of(checkpoint) if path.name == LATEST and not is_the_tag]

    def save_tag(self, writing: Writing, folder: Path, tag: str, step: int, state: Any, is_latest: bool) -> None:
        """As `save`."""
        self._tags[writing.path] = tag
        # All ranks must have written their files.
        self.all_written(writing)
        # DeepSpeed writes it on one node, which need not be the first at the next launch.
        if is_latest and writing.is_keeper and self.tag_for(folder) != tag:
            _name_latest(folder, tag)
        pointer = self.names_of(folder / LATEST) if is_latest or self.tag_for(folder) == tag else []
        saved = self.save(writing, step, state, aliases=[as_name(tag), *pointer]).checkpoint
        self.watch.seen[writing.path] = saved.id, [self.names_of(writing.path)[0], *pointer[:1]]

    def _in_siblings(self) -> dict[Path, tuple[Note, list[str]]]:
        """A script may rename or copy a whole folder of tags. Each note found comes with its `latest` file's names."""
        tags = {path: self._tags.get(path, path.name) for path in self.watch.seen}
        folders = {path.parents[max(1, len(Path(tag).parts)) - 1] for path, tag in tags.items()}
        # Each sibling may hold much else, so only the tags that are at stake are tried, and the one that it names.
        known = set(tags.values())
        at_stake = {tag for path, tag in tags.items() if not os.path.lexists(path)} | {*list(tags.values())[-1:]}
        found = {}
        # Beside the job's own folder are those of other launches.
        for parent in {folder.parent for folder in folders if not holds_the_job(folder)}:
            for sibling, named in _folders_in(parent).items():
                for tag in at_stake | ({named} & known):
                    if note := self._own_note(path := sibling / tag):
                        self._tags[path] = tag
                        found[path] = note, self.names_of(sibling / LATEST) if tag == named else []
        return found

    def mend_latest(self, folders: Iterable[Path] | None = None) -> set[Path]:
        """Have `latest` name what the run has, unless someone has changed it since this disk saw that save.

        Returns the folders for which the run knows one.
        """
        listed = self.listed()
        saved: dict[Path, tuple[Checkpoint, str]] = {}
        # Where the job's folder has moved to. What this very process has saved elsewhere is another fold's.
        moved: dict[Path, tuple[Checkpoint, str]] = {}
        for one in reversed(listed):
            for pointer in self._pointers(one):
                tags = [os.path.relpath(path, pointer.parent) for path in self.places_of(one)]
                for tag in (tag for tag in tags if as_name(tag) in one.aliases):
                    saved |= {Path(path).parent: (one, tag) for path in one.paths if Path(path).name == LATEST}
                    moved |= {} if self.is_own(one) else {pointer.parent: (one, tag)}
        newest = moved | saved
        here = {path.parent for one in listed for path in self.places_of(one)} if folders is None else folders
        for folder in here if self._keeps(Path.cwd()) else ():
            named = self.tag_for(folder)
            note = None if named is None else self._own_note(folder / named)
            is_gone = note and all(one.id != note.id for one in listed)
            if folder in newest:
                one, tag = newest[folder]
                has_seen_it = named is not None and self._stands_for(folder / tag, one.id)
                is_lost = note and is_gone and note.id > one.id
                if named != tag and (not has_seen_it or is_lost or not (folder / LATEST).stat().st_mtime):
                    _name_latest(folder, tag)
            elif is_gone and not self.has_files(folder / str(named)):
                (folder / LATEST).unlink(missing_ok=True)
        self.connector.gather(None)
        return set(newest)

    def _forget_other_run(self, folder: Path) -> None:
        """A new run may take over the folder of an earlier one, whose own next launch would write `latest` again."""
        if self._keeps(folder) and (named := self.tag_for(folder)):
            note = self._note(folder / named)
            if note and note.run != self.connector.run and not self.has_files(folder / named):
                (folder / LATEST).unlink(missing_ok=True)
        self.connector.gather(None)

    def find_tag(self, folder: Path, tag: object, *, resumes: bool) -> tuple[str | None, str | None]:
        """The ref for a tag, or with `None` for the folder's latest, and that tag. With no ref, see `find`.

        A call that `resumes` asks for this job's own last checkpoint, and not for particular weights.
        """
        if self.connector.look_up("latest") is None:
            self._check_store([folder])
            if resumes:
                self._forget_other_run(folder)
        self._asked, is_known = folder, folder in self.mend_latest([folder])
        named = self.connector.from_rank_0(lambda: self.tag_for(folder, tag))
        ref = None if named is None else self.find(folder / named)
        if ref is None and not (tag is None and is_known):
            ref, named = self._earlier_tag(folder, tag, named)
        if ref and tag is None:
            # Under skip_unhealthy, a later one may have the same path.
            ref = self.as_newest(next((f"{one.id}~0" for one in self.listed() if ref in one.paths), ref))
        return ref, named

    def _earlier_tag(self, folder: Path, tag: object, named: str | None) -> tuple[str | None, str | None]:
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


def _folders_in(parent: Path) -> dict[Path, str]:
    """Each with what its `latest` file says, if anything. A link to a folder is no copy."""
    found: dict[Path, str] = {}
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        found = {Path(one): "" for one in entries if one.is_dir(follow_symlinks=False) and not one.name.startswith(".")}
    for folder in found:
        # It may be anybody's.
        with contextlib.suppress(OSError, ValueError):
            if (folder / LATEST).stat().st_size <= _LONGEST_TAG:
                found[folder] = TagFolders.tag_for(folder) or ""
    return found
