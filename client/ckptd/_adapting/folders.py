"""A framework's checkpoint folders are real. Only their bulk, the weights and the optimizer's state, skips the disk."""

import contextlib
import fnmatch
import json
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch

from ckptd_common import names
from ckptd_common.limits import MAX_CHUNK

from .._checkpointer import Checkpointer, session_of
from .._exceptions import CkptdError, Corrupt, NotFound
from .._log import log
from .._models import Checkpoint, Replicated
from .._patching import replacing
from .._rpc.added import AddedFiles
from .._saving.handle import Save
from .._state.tree.sharded import Agreed, IfSaved
from . import folder_files, notes
from .connector import Found
from .folder_files import KEY, LARGE, SIZES_KEY, Layer, Survey, holds_the_job, is_among, is_folder
from .places import AnyPath, NoSuchPlace, Places, Writing, whole_path
from .watching import is_numbered

T = TypeVar("T")


@dataclass
class _SavedFolder:
    """The last save's folder, while what lands there is that checkpoint's."""

    id: str
    path: Path
    left_out: Sequence[str]
    # As it was last seen.
    files: Survey
    # What was there before, if the job's code and data are.
    foreign: Survey
    # Whether the run has been told that it awaits files.
    is_awaiting: bool
    # Whether training has gone on since.
    is_past: bool = False


class FellBack(Exception):
    """A part of the latest checkpoint is damaged, and came from an earlier one. So all of it must."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Unlike a bare id, this ref is refused if it is suspect.
        self.ref = f"{checkpoint.id}~0"


@dataclass
class LaidOut:
    """A checkpoint whose files are in `folder`. Read the rest of it by `ref`, and give each result to `check`."""

    checkpoint: Checkpoint
    folder: Path
    ref: Any
    found: Found | None = None
    # The files that are not as the framework saved them, as somebody has changed them since.
    edited: Container[str] = ()

    def check(self, found: Found) -> Found:
        if found.checkpoint and found.checkpoint.id != self.checkpoint.id:
            raise FellBack(found.checkpoint)
        self.found = found
        return found


class Folders(Places):
    """`Places` for folders. All that lands in one is saved with its checkpoint, and laid out again before a load.

    `bulk` has patterns for the files and subfolders that hold the weights and the optimizer's state.
    """

    # The top-level keys that it adds to a state.
    KEYS = KEY, SIZES_KEY
    # Patterns for the framework's own small files, which are not worth keeping without their checkpoint.
    routine: Sequence[str] = ()
    # Patterns for bulk that the framework would unpickle. No save stores it as files, so none is ever laid out.
    unpickled: Sequence[str] = ()

    def __init__(
        self, ckpt: Checkpointer, bulk: Sequence[str], *, root: AnyPath | None = None, write_files: bool | None = None
    ) -> None:
        super().__init__(ckpt, root=root, write_files=write_files)
        self.bulk, self.watch.on_look = bulk, self._look_inside
        self._last: _SavedFolder | None = None
        # Whether the script writes files after its save calls, as it has done for the last save or load.
        self._writes_late = False
        # Of the save under way: the files that this rank is known to have written, and those that are not its own.
        self._own: set[str] = set()
        self._foreign: Survey = {}
        # What `all_written` has heard: by rank, the files that each is known to have written.
        self._claims: list[dict[str, int]] | None = None
        # On several nodes, a file that rank 0 leaves in the folder for a moment, to show who shares its disk.
        self._sign = ""

    def note_file(self, path: Path) -> Path:
        return path / notes.NAME

    def has_files(self, path: AnyPath) -> bool:
        return any(one.is_file() or any(one.glob("*")) for pattern in self.bulk for one in Path(path).glob(pattern))

    def is_noted(self, path: Path) -> bool:
        return self.note_file(path).exists()

    def _set_aside(self, path: Path, parent: Path) -> Path:
        """Move a folder that no run can go on from into `parent`, under a hidden name. Returns that."""
        aside = parent / (path.name if path.name.startswith(".lost-") else f".lost-{path.name}-{os.urandom(2).hex()}")
        # Another node may be doing the same.
        with contextlib.suppress(FileNotFoundError):
            path.rename(aside)
        return aside

    def _survey(self, folder: Path) -> Survey:
        found = folder_files.survey(folder, Path(self._store))
        # One that is empty only because its bulk was held back must not pass for that.
        return {name: mark for name, mark in found.items() if not (is_folder(name) and is_among(name, self.bulk))}

    def _to_save(self, folder: Path) -> Survey:
        return self._survey(folder)

    def _file(self, folder: Path, name: str) -> Path:
        """Where one of `_to_save` is."""
        return folder / name

    def _notes_in(self, parent: Path, but: Container[Path] = ()) -> dict[Path, notes.Note]:
        # A link to a folder is the script's own, and no copy.
        return {path: note for path, note in super()._notes_in(parent, but).items() if not path.is_symlink()}

    def _take_away(self, path: Path, *, is_lost: bool) -> None:
        # Another node may be doing the same.
        with contextlib.suppress(OSError):
            if all(is_among(name, [notes.NAME, *self.routine]) for name in os.listdir(path)):
                folder_files.remove(path)
            elif is_lost and not holds_the_job(path):
                aside = self._set_aside(path, path.parent)
                log.info("run %r can't go on from %s, so that is now %s", self.connector.run, path, aside.name)

    # Saving.

    def begin(self, path: AnyPath, *, reader: str = "", replaces: Sequence[str] | None = None) -> Writing:
        """It makes no folder. `replaces` is the bulk that this save would overwrite, if that is not all of `bulk`."""
        writing, self._own, self._foreign = super().begin(path, reader=reader), set(), {}
        self._claims = None
        if writing.is_keeper and writing.path.is_dir():
            if holds_the_job(writing.path):
                # The job's code and data are there, and are no part of a checkpoint.
                self._foreign = self._survey(writing.path)
            self._mark(writing.path, notes.UNFINISHED)
            self.remove_stale(writing, self.bulk if replaces is None else replaces)
        return writing

    def remove_stale(self, writing: Writing, patterns: Sequence[str]) -> None:
        """Remove the bulk that the save has held back, as an earlier one's must not pass for it."""
        may_have = patterns and writing.is_keeper and not writing.writes_files and writing.path.is_dir()
        there = os.listdir(writing.path) if may_have else []
        # There is seldom any, and to glob for each pattern would slow the save.
        for pattern in (one for one in patterns if fnmatch.filter(there, one.partition("/")[0])):
            for stale in list(writing.path.glob(pattern)):
                folder_files.remove(stale)

    def all_written(self, writing: Writing, value: Any = None) -> Any:
        """Wait until every rank has written its files, and return rank 0's `value`. It spares `save` that wait."""
        own = {name: file.stat().st_size for name in self._own if (file := writing.path / name).is_file()}
        sign = f".{os.urandom(8).hex()}.partial" if writing.keepers > 1 and self.connector.rank == 0 else ""
        if sign:
            writing.path.mkdir(parents=True, exist_ok=True)
            (writing.path / sign).touch()
        everyone = self.connector.gather((own, value, sign))
        self._claims, self._sign = [claims for claims, _, _ in everyone], everyone[0][2]
        return everyone[0][1]

    @contextlib.contextmanager
    def holding_back(self, writing: Writing) -> Iterator[None]:
        """In this block, `torch.save` and `safetensors.torch.save_file` skip the folder's bulk, unless it is wanted."""

        def unless_bulk(write: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                target = args[1] if args[1:] else kwargs.get("f", kwargs.get("filename"))
                if isinstance(target, str | os.PathLike) and (file := whole_path(target)).is_relative_to(writing.path):
                    name = str(file.relative_to(writing.path))
                    if not writing.writes_files and is_among(name, self.bulk):
                        return None
                    self._own.add(name)
                return write(*args, **kwargs)

            return call

        with (
            replacing(torch, "save", unless_bulk(torch.save)),
            replacing(safetensors.torch, "save_file", unless_bulk(safetensors.torch.save_file)),
        ):
            yield

    def save(
        self,
        writing: Writing,
        step: int | None,
        state: Mapping[Any, Any],
        *,
        leave_out: Sequence[str] | None = None,
        **labels: Any,
    ) -> Save:
        """Save `state` and the folder's files. `leave_out` are those that the state stands for: by default the bulk."""
        if leave_out is None:
            leave_out = self.bulk if writing.writes_files else ()
        # Each rank saves what it is known to have written, and the keepers share the rest. First, all must be done.
        if self._claims is None:
            self.all_written(writing)
        claims, self._claims, rank = self._claims or [], None, self.connector.rank
        is_own_disk = writing.is_keeper and (rank == 0 or not (writing.path / self._sign).exists())
        there = self._to_save(writing.path) if writing.is_keeper else {}
        found = {name: now for name, now in there.items() if not is_among(name, leave_out)}
        claimed = {name: rank for rank, some in reversed(list(enumerate(claims))) for name in some}
        rest = {name: now[0] for name, now in found.items() if name not in claimed and self._foreign.get(name) != now}
        # On one node only rank 0 has any, and the others need not hear of them.
        everyone = self.connector.gather(rest) if writing.keepers > 1 else [rest, *({} for _ in claims[1:])]
        if self._sign and rank == 0:
            (writing.path / self._sign).unlink(missing_ok=True)
        for name, writer in claimed.items():
            everyone[writer] |= {} if is_among(name, leave_out) else {name: claims[writer][name]}
        owners = _share_out(everyone)
        own = ((name, size) for name, size in sorted(everyone[rank].items()) if owners[name] == rank)
        files = {n: folder_files.contents(self._file(writing.path, n), size) for n, size in own if not is_folder(n)}
        added: dict[str, Any] = {KEY: Agreed({name: Agreed(data) for name, data in files.items()})}
        if rank == 0:
            added[SIZES_KEY] = json.dumps({name: everyone[rank][name] for name, rank in sorted(owners.items())})
        awaits, self._writes_late = self._writes_late and rank == 0, False
        labels["aliases"] = [*labels.get("aliases", ()), *[names.AWAITS_FILES] * awaits]
        save = self._save(writing, step, {**state, **added}, {writing.path: True}, **labels)
        saved = _SavedFolder(save.checkpoint.id, writing.path, leave_out, there, self._foreign, awaits)
        self._last = saved if is_own_disk else None
        return save

    def _changes(self, last: _SavedFolder) -> tuple[Survey, list[str]]:
        """The folder as it is now, and the files that have changed."""
        now = self._to_save(last.path)
        return now, [name for name, mark in now.items() if last.files.get(name) != mark]

    def add_changes(self) -> bool:
        """Add to the last save what has landed in its folder since. `False` means that it takes another save."""
        self.connector.gather(None)
        is_much = False
        if last := self._last:
            now, changed = self._changes(last)
            # Through the buffer it is quicker, and durable together with the weights.
            is_much = any(is_among(name, last.left_out) for name in changed)
            is_much |= sum(now[name][0] for name in changed) > MAX_CHUNK
        if can_add := not any(self.connector.gather(is_much)):
            self.watch.look(waits=False)
        return can_add

    def _look_inside(self, saving: Path | None) -> None:
        """What lands in a folder before training goes on is the checkpoint's. Later, it may be meant for the next."""
        if not (last := self._last):
            return
        if (path := self._place_now(last)) and path != saving:
            last.path = path
            self._add_changes(last, saving)
        if last.is_awaiting:
            self.watch.additions.note_whole(last.id)
        last.is_awaiting, last.is_past = False, self.watch.has_trained_on
        # A folder with a number is not saved to again.
        if saving or (self.watch.has_trained_on and (last.foreign or not is_numbered(last.path))):
            self._last = None

    def _place_now(self, last: _SavedFolder) -> Path | None:
        """A script may fill a folder, and then rename it."""
        if self._stands_for(last.path, last.id):
            return last.path
        return next((path for path, (note, _) in self.watch.moved().items() if note.id == last.id), None)

    def _add_changes(self, last: _SavedFolder, saving: Path | None) -> None:
        now, changed = self._changes(last)
        removed, last.files = last.files.keys() - now.keys() if self.watch.is_first_rank else (), now
        files = {name: self._file(last.path, name) for name in changed if not is_among(name, self.unpickled)}
        if saving and self.watch.has_trained_on:
            # The coming save takes those that lie beside it.
            files = {name: file for name, file in files.items() if file.parent != saving.parent}
        if files or removed:
            # What lands once training has gone on, such as scores, is nothing that a resume needs.
            marks = bool(files) and self.watch.is_first_rank and not last.is_past
            self.watch.additions.files(last.id, last.path, files, removed, marks=marks)
            last.is_awaiting |= marks
            self._writes_late |= marks

    # Loading.

    def folder_for(self, checkpoint: Checkpoint) -> Path:
        """Where to lay out a checkpoint that was asked for by a ref. It can't choose a folder that has other uses."""
        root, place = Path(self.root or "").resolve(), next(iter(self.places_of(checkpoint)), None)
        if place and (place.is_relative_to(root) or self._note(place) or not any(place.glob("*"))):
            return place
        return root / (place.name if place else f"ckptd-{checkpoint.step}")

    def load(self, ref: Any, path: AnyPath | None, work: Callable[[LaidOut], T]) -> T:
        """Lay a checkpoint out, have `work` load it, and `go_on_from` it. After a fall back, `work` is called again."""
        try:
            result, back = work(laid_out := self.lay_out(ref, path)), False
        except FellBack as earlier:
            result, back = work(laid_out := self.lay_out(earlier.ref)), True
        self.go_on_from(laid_out.found or self.connector.find(laid_out.ref), back=back)
        return result

    def lay_out(self, ref: Any, path: AnyPath | None = None) -> LaidOut:
        """Put a checkpoint's files in `path`, or else in its own folder, on every node. It may raise `FellBack`."""
        if (found := self.connector.find(ref).checkpoint) is None:
            raise NotFound(f"run {self.connector.run!r} has no checkpoints.")
        if names.AWAITS_FILES in found.paths and (other := self._stand_in(found, ref, path)):
            found, ref = other, f"{other.id}~0"
        laid_out = LaidOut(found, self.folder_for(found) if path is None else whole_path(path), ref)
        listing: dict[str, Any] = {SIZES_KEY: IfSaved()}
        laid_out.check(self.connector.read(listing, ref, quiet=True))
        sizes = json.loads(listing[SIZES_KEY]) if isinstance(listing[SIZES_KEY], str) else {}
        late = self.connector.from_rank_0(lambda: self._added(found))
        self._writes_late |= bool(late) or names.AWAITS_FILES in found.paths
        present = [name for name in {**sizes, **late} if late.get(name, ()) is not None]
        if forged := [name for name in present if is_among(os.path.normpath(name), self.unpickled)]:
            raise Corrupt(f"step {found.step} has the file {forged[0]!r}, which no save stores and may run code.")
        with contextlib.closing(Layer(folder := laid_out.folder)) as layer:
            is_keeper, is_its_own = self._keeps(folder), self._stands_for(folder, found.id)
            there = self._survey(folder) if is_keeper else {}
            staying = self._staying(folder, there, sizes) if is_its_own else set()
            needed = [name for name in present if is_keeper and name not in staying and not is_folder(name)]
            compared = [name for name in staying if sizes.get(name, LARGE) < LARGE and not is_folder(name)]
            wanted = {name: sizes[name] for name in (*needed, *compared) if name not in late}
            places = {n: Replicated[Any](layer.mapped(n, size) if size > LARGE else None) for n, size in wanted.items()}
            others = [f"{KEY}/{name}" for name in sizes if wanted and name not in wanted and not is_folder(name)]
            laid_out.check(self.connector.read({KEY: places} if places else {}, ref, skip=others, quiet=True))
            if late:
                self._fetch_added(laid_out, {layer.partial(name): late[name] or () for name in needed if name in late})
            small = {name: one.value.numpy().data for name, one in places.items() if sizes[name] <= LARGE}
            edited = [name for name in compared if name in small and (folder / name).read_bytes() != small[name]]
            if is_keeper:
                for name in small.keys() - staying:
                    layer.partial(name).write_bytes(small[name])
                # Another save's bulk must not pass for this one's.
                layer.commit(n for n in there if not is_its_own and is_among(n, self.bulk) and n not in present)
                for name in filter(is_folder, present):
                    folder_files.inside(folder, name).mkdir(parents=True, exist_ok=True)
                if not is_its_own or any(self._file(folder, name) == folder / name for name in layer.changed):
                    self._mark(folder, found.id)
        laid_out.edited = set(late).union(*self.connector.gather(edited))
        return laid_out

    def _stand_in(self, found: Checkpoint, ref: Any, path: AnyPath | None) -> Checkpoint | None:
        """What to load in place of a checkpoint whose last files are not stored, unless this disk has them."""
        folder = self.folder_for(found) if path is None else whole_path(path)
        if self.connector.from_rank_0(lambda: self._stands_for(folder, found.id)):
            return None
        listed, problem = self.listed(), f"step {found.step} lacks the files that were written after its save"
        other = next((one for one in listed if ref == "latest" or ref in one.paths), None)
        if not other and ref not in (found.id, found):
            raise NoSuchPlace(f"{problem}, as its job died. Load an earlier one, or this one as 'ckptd:{found.id}'.")
        if self.connector.rank == 0:
            log.warning("%s, as its job died. Step %d is loaded.", problem, (other or found).step)
        return other if other and other.id != found.id else None

    def _fetch_added(self, laid_out: LaidOut, files: Mapping[Path, Sequence[str]]) -> None:
        """All ranks raise together. After damage, `latest` falls back as it does in a restore."""
        added, failure = session_of(self.ckpt).run.added(id := laid_out.checkpoint.id), None
        try:
            for path, parts in files.items():
                added.write(parts, path)
        except CkptdError as error:
            failure = error
        if failure := next(filter(None, self.connector.gather(failure)), None):
            is_damaged = isinstance(failure, Corrupt) and laid_out.ref == "latest"
            if is_damaged and (before := self.connector.look_up(f"{id}~1")):
                log.warning("%s So step %d is loaded.", failure, before.step)
                raise FellBack(before)
            raise failure

    def _staying(self, folder: Path, there: Survey, sizes: Mapping[str, int]) -> set[str]:
        """The script may have changed a file since the save, and a large one is not worth reading to compare it."""
        since = self.note_file(folder).stat().st_mtime_ns
        return {name for name, (size, time) in there.items() if time > since or sizes.get(name) == size > LARGE}

    def _added(self, checkpoint: Checkpoint) -> AddedFiles:
        self.watch.look()
        return session_of(self.ckpt).run.added(checkpoint.id).files() if checkpoint.paths else {}


def _share_out(everyone: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """The rank that saves each file. On a shared disk all keepers see it, and take turns with the large ones."""
    seen_by: dict[str, list[int]] = {}
    for rank, sizes in enumerate(everyone):
        for name in sizes:
            seen_by.setdefault(name, []).append(rank)
    owners, load = {}, [0] * len(everyone)
    for name, ranks in sorted(seen_by.items()):
        size = everyone[ranks[0]][name]
        owners[name] = (
            min((r for r in ranks if everyone[r][name] == size), key=load.__getitem__) if size > LARGE else ranks[0]
        )
        load[owners[name]] += size
    return owners
