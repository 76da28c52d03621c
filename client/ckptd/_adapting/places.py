"""One set of rules for naming, finding and keeping the checkpoints that a framework knows by their paths."""

import contextlib
import hashlib
import os
import socket
import time
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptd_common import names

from .._checkpointer import Checkpointer, session_of
from .._exceptions import NotFound
from .._log import log
from .._models import Checkpoint
from .._saving.handle import Save
from .._settings import flag
from . import links, notes
from .connector import Connector, Found
from .notes import Note
from .watching import Watch

AnyPath = str | os.PathLike[str]
# Begins a ref where a framework wants a path.
_REF_PREFIX = "ckptd:"
# A file's time moves on at least so often.
_TICK = 0.01

# The ids of what each Checkpointer has saved, which tell another fold of this launch from an earlier launch.
_saved_by: "weakref.WeakKeyDictionary[Checkpointer, set[str]]" = weakref.WeakKeyDictionary()


class NoSuchPlace(NotFound, ValueError, FileNotFoundError):
    """Also the errors that scripts written for files expect."""


@dataclass(frozen=True)
class Writing:
    """A save that has begun."""

    path: Path
    # Whether the framework is to write all its files. It is the same on every rank.
    writes_files: bool
    # Whether this rank looks after the path for its node.
    is_keeper: bool
    # Whether any rank has named a reader.
    has_reader: bool
    # How many ranks are keepers.
    keepers: int


def whole_path(path: AnyPath) -> Path:
    # The last part may be a link to another checkpoint, such as last.ckpt, and is still a name of its own.
    given = Path(os.path.abspath(os.path.expanduser(path)))
    return given.parent.resolve() / given.name


def _storable(name: str) -> str:
    with contextlib.suppress(ValueError):
        return names.alias_name(name)
    return f"{name.partition('/')[0]}/{hashlib.sha256(os.fsencode(name)).hexdigest()}"


class Places:
    """A run's checkpoints, each known by a whole path. It is the base of `Files` and `Folders`.

    It owns the step from which the next save goes on, and its `watch` owns what has been seen on the disk.

    Where the file would be, a note stands, so that the framework's own code finds, counts and removes checkpoints.
    `root` is the job's own folder, by default the working one. It may be another at the next launch.
    A checkpoint stays until its path is removed or saved to again, unless the adapter then sets another limit.
    Every rank that the Checkpointer acts for makes each call, in the thread that trains.
    """

    # Whether a load may be only a look at some weights. Then it takes a save of the same family to redo steps.
    _loads_to_look = True

    def __init__(self, ckpt: Checkpointer, *, root: AnyPath | None = None, write_files: bool | None = None) -> None:
        self.ckpt, self.connector, self.root = ckpt, Connector(ckpt), root
        self.write_files = None if write_files is None else flag("write_files", write_files)
        if session_of(ckpt).settings.limit is None:
            self.connector.keep_named()
        self.watch = Watch(ckpt, self.names_of, self._own_note, self._notes_in)
        self._saved_here = _saved_by.setdefault(ckpt, set())
        # The least step for a save, and an earlier checkpoint than the latest that has been loaded.
        self._floor = 0
        self._earlier: Checkpoint | None = None
        self._said: set[str] = set()

    # What is on the disk.

    def note_file(self, path: Path) -> Path:
        return path

    def has_files(self, path: AnyPath) -> bool:
        """Whether the framework's real files are there, on this node."""
        return os.path.exists(path) and notes.read(Path(path)) is None

    def earlier_place(self, checkpoint: Checkpoint) -> Path | None:
        """Where a checkpoint that has only aliases belongs. Format 2's adapters stored no paths."""
        return None

    def _note(self, path: Path) -> Note | None:
        return notes.read(self.note_file(path))

    def _own_note(self, path: Path) -> Note | None:
        return note if (note := self._note(path)) and note.run == self.connector.run else None

    @property
    def _store(self) -> str:
        return session_of(self.ckpt).run.sidecar.hello.store

    def _stands_for(self, path: Path, id: str) -> bool:
        return (note := self._own_note(path)) is not None and note.id == id

    def _mark(self, path: Path, id: str) -> None:
        notes.write(self.note_file(path), Note(id, self.connector.run, self._store))

    def _disk(self, path: Path) -> tuple[object, ...]:
        """It is equal on the ranks that mean the same file by this path."""
        return socket.gethostname(), os.stat("/proc/self/ns/mnt").st_ino, path

    def _keeps(self, path: Path) -> bool:
        return self.connector.gather(own := self._disk(path)).index(own) == self.connector.rank

    # Names.

    def names_of(self, path: AnyPath) -> list[str]:
        """Its whole path, and its path from the job's folder if it lies below that."""
        whole, root = whole_path(path), Path(self.root or "").resolve()
        below = [f"./{whole.relative_to(root)}"] if whole.is_relative_to(root) else []
        return [_storable(name) for name in (str(whole), *below)]

    def places_of(self, checkpoint: Checkpoint) -> dict[Path, Sequence[str]]:
        """Where this job would have saved it, and for each place the names that keep it there."""
        if not checkpoint.paths:
            return {whole_path(path): checkpoint.aliases} if (path := self.earlier_place(checkpoint)) else {}
        below = [path[1:] for path in checkpoint.paths if path.startswith("./")]
        found: dict[Path, Sequence[str]] = {}
        for whole in (path for path in checkpoint.paths if path.startswith("/") and os.pardir not in Path(path).parts):
            end = max((end for end in below if whole.endswith(end)), key=len, default=None)
            is_moved = end and not Path(whole).is_relative_to(Path(self.root or "").resolve())
            # What lies in another folder may be another fold's, so nothing that is done here releases it.
            found |= {whole_path(Path(self.root or "", end[1:])): []} if end and is_moved else {Path(whole): [whole]}
        return found

    # Finding.

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """Whether this very Checkpointer has saved it."""
        return checkpoint.id in self._saved_here

    def listed(self) -> list[Checkpoint]:
        """The checkpoints up to the one that `latest` would resume from, newest first."""
        if (latest := self.connector.look_up("latest")) is None:
            return []
        # Under skip_unhealthy there may be later ones.
        known = self.connector.from_rank_0(self.ckpt.checkpoints)
        earlier = [one for one in known if one.id < latest.id and one.status in ("buffered", "durable")]
        line = [latest, *(one for one in reversed(earlier) if not one.abandoned)]
        if not any(names.AWAITS_FILES in one.paths for one in line):
            return line
        lacking = self.connector.from_rank_0(lambda: {one.id for one in line if self._lacks_files(one)})
        return [one for one in line if one.id not in lacking]

    def _lacks_files(self, checkpoint: Checkpoint) -> bool:
        """Whether its job died before its last files were stored, and this disk lacks them too."""
        here = (note for path in self.places_of(checkpoint) for note in self._notes_in(path.parent).values())
        return names.AWAITS_FILES in checkpoint.paths and all(note.id != checkpoint.id for note in here)

    def find(self, path: AnyPath, *, earlier: Iterable[str] = ()) -> str | None:
        """The ref that a path stands for. `None` leaves the path to the framework: it has real files, or nothing.

        "ckptd:REF" is that ref. `earlier` are the aliases under which format 2's adapter would have saved the path.
        """
        if (text := os.fspath(path)).startswith(_REF_PREFIX):
            return text.removeprefix(_REF_PREFIX)
        look_up, run, local = self.connector.look_up, self.connector.run, whole_path(path)
        (whole, *below), note, has_files = self.connector.from_rank_0(
            lambda: (self.names_of(local), self._note(local), self.has_files(local))
        )
        if note and note.run != run and not has_files and not look_up(whole):
            raise NoSuchPlace(
                f"{path} stands for a checkpoint of run {note.run!r}, and this is run {run!r}. For its files: "
                f"ckptd export {note.run} {note.id} FOLDER --format files"
            )
        # Under start_over, the run may count as new.
        if look_up("latest") is None:
            self._check_store([local.parent] if note else [])
            return None
        if look_up(whole):
            return whole
        for alias in earlier:
            if (found := look_up(alias)) and not found.paths:
                return alias
        if has_files:
            return None
        # The job's folder has moved, unless this very process saved there: then it is another fold's.
        if below and (found := look_up(below[0])) and not self.is_own(found):
            return below[0]
        return self._find_by_note(path, whole, note)

    def _find_by_note(self, path: AnyPath, whole: str, note: Note | None) -> str | None:
        """It may be a copy of another path's note."""
        known, run = self.connector.from_rank_0(self.ckpt.checkpoints), self.connector.run
        found = [one for one in known if whole in one.paths or (note and one.id == note.id)]
        if found and found[-1].abandoned:
            raise NoSuchPlace(
                f"{path} was saved at step {found[-1].step}, and abandoned when run {run!r} went back to an earlier "
                f"checkpoint. Load it as {_REF_PREFIX + found[-1].id!r}."
            )
        if note and not (found and self.connector.look_up(found[-1].id)):
            raise NoSuchPlace(
                f"{path} stands for a checkpoint that run {run!r} no longer has. It was deleted or passed over, or "
                f"lost before its flush. `ckptd ls {run}` lists the others."
            )
        return found[-1].id if found and note else None

    def as_newest(self, ref: str) -> str:
        """For a framework that asks for a folder's newest checkpoint, and not for one by name.

        Only "latest" falls back from damage. So that is the ref if it means the same, and has its own family before it.
        """
        found, latest = self.connector.look_up(ref), self.connector.look_up("latest")
        if not (found and latest and found.id == latest.id):
            return ref
        before = self.connector.look_up(f"{found.id}~1")
        own = names.families(path for path in found.paths if not path.startswith(names.LINK))
        is_kin = not (before and before.paths) or own & names.families(before.paths)
        return "latest" if is_kin else ref

    def put_back(self, parents: Iterable[AnyPath] = (), *, only_adds: bool = False) -> Checkpoint | None:
        """Make the disk agree with the run, as at a launch on a new node. Returns the run's latest.

        Each checkpoint gets its note. Those of saves that were lost or abandoned are taken away, beside the others and
        in `parents`, or a script that resumes from the last path that it sees would choose one. A job that only reads
        `only_adds`, as the notes that it does not know may be of saves that a trainer has just made.
        """
        listed = self.listed()
        found = [(path, (one, kept)) for one in reversed(listed) for path, kept in self.places_of(one).items()]
        # One that was saved to this very path comes before one from another folder.
        places = dict(sorted(found, key=lambda item: bool(item[1][1])))
        checkpoints = {path: one for path, (one, _) in places.items()}
        known = self.connector.from_rank_0(self.ckpt.checkpoints) if listed else []
        folders = {*(Path(parent).resolve() for parent in parents), *(path.parent for path in places)}
        if not listed:
            self._check_store(folders)
        if self._keeps(Path(self.root or "").resolve()):
            # First, as it goes by the notes that this disk has had.
            stale = links.stale(checkpoints, self._own_note, self._notes_in)
            living, abandoned = {one.id for one in listed}, {one.id for one in known if one.abandoned}
            for parent in folders:
                for path, note in self._notes_in(parent, places).items():
                    if not (only_adds or note.id in living or self.has_files(path)):
                        self._take_away(path, is_lost=not listed or note.id > listed[0].id or note.id in abandoned)
            self._mark_missing(checkpoints)
            links.mend(stale)
        self.connector.gather(None)
        self.watch.resume(places)
        return listed[0] if listed else None

    def _mark_missing(self, places: Mapping[Path, Checkpoint]) -> None:
        """Scripts tell the newest by either of its times, so both follow the run's order."""
        newest_first = sorted(places, key=lambda path: places[path].id, reverse=True)
        times, newer = {}, time.time()
        for path in newest_first:
            times[path] = path.stat().st_mtime if path.exists() else newer - 1
            newer = min(newer, times[path])
        changed_at = 0
        for path in reversed(newest_first):
            with contextlib.suppress(OSError):
                if is_missing := not os.path.lexists(path):
                    self._mark(path, places[path].id)
                if is_missing or changed_at:
                    # A note must still count as unread.
                    both = times[path] - 5, times[path]
                    os.utime(path, both)
                    if path.stat().st_ctime_ns <= changed_at:
                        time.sleep(_TICK)
                        os.utime(path, both)
                    changed_at = path.stat().st_ctime_ns

    def _check_store(self, parents: Iterable[Path]) -> None:
        """For a run that has no checkpoints. A wrong store must not pass for a new run."""

        def look() -> list[tuple[Path, str]]:
            noted = ((path, note.store) for parent in parents for path, note in self._notes_in(parent).items())
            return [(at, store) for at, store in noted if store not in ("", self._store) and not self.has_files(at)][:1]

        for path, store in self.connector.from_rank_0(look):
            raise NoSuchPlace(
                f"{path} stands for a checkpoint of run {self.connector.run!r} in {store}, but this job's store is "
                f"{self._store}, which has none. Correct the store. To start from nothing, rename {path.parent}."
            )

    def _notes_in(self, parent: Path, but: Container[Path] = ()) -> dict[Path, Note]:
        try:
            paths = [parent / name for name in os.listdir(parent) if not name.startswith(".")]
        except OSError:
            return {}
        return {path: note for path in paths if path not in but and (note := self._own_note(path))}

    def _take_away(self, path: Path, *, is_lost: bool) -> None:
        path.unlink(missing_ok=True)

    def go_on_from(self, found: Found | None, *, back: bool = False) -> None:
        """After a load: of what was read, or with `None` of real files or of nothing. Later saves go on top of the run.

        With `back`, they go on from `found`, and abandon what came after it. So they do if they redo steps, and
        all that came after it is of the same folder and family as the save.
        """
        latest = self.connector.find()
        checkpoint = found.checkpoint if found else None
        is_earlier = checkpoint and latest.checkpoint and checkpoint.id != latest.checkpoint.id
        goes_on = found if found and (back or found.is_latest or not is_earlier) else latest
        self._earlier = checkpoint if is_earlier and goes_on is latest else None
        self._floor = goes_on.resume()
        self.watch.has_durable |= checkpoint is not None and checkpoint.status == "durable"

    def go_back(self, checkpoint: Checkpoint | None) -> None:
        """As `Connector.go_back`."""
        self.connector.go_back(checkpoint)
        self._floor, self._earlier = checkpoint.step if checkpoint else 0, None

    def _step_for(self, step: int | None, paths: Sequence[str]) -> int:
        """A run's steps never fall, though a framework's do with each fold."""
        earlier = self._earlier
        if step is None or step > self._floor:
            self._earlier = None
        elif earlier and step > earlier.step:
            self._earlier, parents = None, {os.path.dirname(path) for path in earlier.paths}
            later = [one for one in self.listed() if one.id > earlier.id and one.paths and parents]
            is_beside = all(parents.intersection(map(os.path.dirname, one.paths)) for one in later)
            is_kin = all(names.families(one.paths) & names.families(paths) for one in later)
            if is_beside and (is_kin or not self._loads_to_look):
                self.connector.go_back(earlier)
                return step
        return self._floor + 1 if step is None else max(step, self._floor)

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return self.connector.together(lambda value: self.connector.from_rank_0(lambda: value))

    def rejoin(self) -> None:
        """Have all ranks go on together from whatever rank 0 has saved after `act_alone`. Every rank calls it."""
        self.connector.act_alone()
        with self._together():
            own = self._floor, self._earlier, self._saved_here
            self._floor, self._earlier, saved = self.connector.from_rank_0(lambda: own)
            self._saved_here.update(saved)
        self.connector.act_together()

    # Saving.

    def wants_files(self, reader: str) -> bool:
        return bool(reader) if self.write_files is None else self.write_files

    def begin(self, path: AnyPath, *, reader: str = "") -> Writing:
        """Before the framework saves. `reader` names whatever may read its files, such as "the callback Upload"."""
        local = whole_path(path)
        self.watch.look(waits=False, saving=local)
        if not reader and self.watch.shipped:
            reader = f"whatever has read or taken {self.watch.shipped}"
        if not reader and self._is_among_real_files(local):
            reader = "a restart, until the run has a durable checkpoint in place of the files from before,"
        disks, readers = zip(*self.connector.gather((own := self._disk(local), reader)), strict=True)
        reader = next(filter(None, readers), "")
        if self.write_files is None and reader and self.connector.rank == 0 and reader not in self._said:
            self._said.add(reader)
            log.info("real files are written too, which is slower, as %s may read them. See write_files.", reader)
        is_keeper = disks.index(own) == self.connector.rank
        return Writing(local, self.wants_files(reader), is_keeper, bool(reader), len(set(disks)))

    def _is_among_real_files(self, path: Path) -> bool:
        """The framework or the script is about to overwrite or remove those."""
        if self.watch.has_durable or not path.parent.is_dir():
            return False
        kin = (one for one in path.parent.iterdir() if names.family(one.name) == names.family(path.name))
        return any(map(self.has_files, kin))

    def _save(
        self, writing: Writing, step: int | None, state: Mapping[Any, Any], noted: Mapping[Path, bool], **labels: Any
    ) -> Save:
        """Save under the paths of `noted`, which says whether each gets a note. With no `step`, it counts on by one."""
        paths = {path: self.names_of(path) for path in noted}
        all_names = [name for some in paths.values() for name in some]
        self._floor = self._step_for(step, all_names)
        save = self.ckpt.save(self._floor, state, aliases=[*labels.pop("aliases", ()), *all_names], **labels)
        if writing.writes_files and writing.has_reader:
            # Its code comes next, and may change the weights, as when it swaps averaged ones in.
            save.wait("copied")
        self._saved_here.add(id := save.checkpoint.id)
        for path in filter(noted.get, paths) if writing.is_keeper else ():
            self._mark(path, id)
        may_need_files = self.write_files is None and not writing.writes_files
        self.watch.note_save(save, paths, self.note_file(writing.path) if may_need_files else None)
        return save
