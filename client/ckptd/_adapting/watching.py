"""Tells a run what a script does to its checkpoints' paths: removing, moving, copying and linking to them."""

import contextlib
import functools
import os
import shlex
import time
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckptd_common import names

from .._checkpointer import Checkpointer, session_of
from .._log import log
from .._models import Checkpoint
from .._saving.handle import Save
from . import notes
from .additions import Additions
from .connector import Connector
from .links import Links
from .notes import Note

# Those whose last save no optimizer's step has followed yet.
_just_saved: "weakref.WeakSet[Watch]" = weakref.WeakSet()
# So many of the newest paths are held open, which shows where one has been moved to.
_HELD = 32
_stepped_at = [time.time()]
_hook_once = functools.cache(register_optimizer_step_pre_hook)


def is_numbered(path: Path) -> bool:
    return names.family(path.name) != path.name


def last_step() -> float:
    """When an optimizer last began a step, or else when the job did."""
    return _stepped_at[0]


def _on_step(*_: object) -> None:
    while _just_saved:
        if session_of((watch := _just_saved.pop()).ckpt).is_open:
            watch.look(waits=False)
    _stepped_at[0] = time.time()


def _close_all(held: Mapping[Path, int], unread: Mapping[Path, "_Unread"]) -> None:
    for handle in (*held.values(), *(note.handle for note in unread.values())):
        os.close(handle)


class _Unread(NamedTuple):
    """The note of a save without real files. It is held open, as a move to another disk reads it and removes it."""

    id: str
    file: Path
    handle: int


class Watch:
    """It looks when training goes on after a save, and whenever the script asks after its saves. Only rank 0 acts.

    `names_of` gives a path's names, `note_at` the run's note there, and `notes_in` those in a folder, but for some.
    """

    def __init__(
        self,
        ckpt: Checkpointer,
        names_of: Callable[[Path], list[str]],
        note_at: Callable[[Path], Note | None],
        notes_in: Callable[[Path, Container[Path]], Mapping[Path, Note]],
    ) -> None:
        self.ckpt, self._connector, self._names_of, self._notes_in = ckpt, Connector(ckpt), names_of, notes_in
        # The paths that this process has seen on its disk, each with its checkpoint's id and the names that keep that.
        self.seen: dict[Path, tuple[str, Sequence[str]]] = {}
        # Whether this job has saved or resumed from a checkpoint that is durable.
        self.has_durable = False
        self.is_first_rank = False
        # It is called first at each look, with the path that is about to be saved to.
        self.on_look: Callable[[Path | None], None] = lambda saving: None
        # Finds notes in other folders than those of the paths, each with further names for its checkpoint.
        self.find_further: Callable[[], Mapping[Path, tuple[Note, list[str]]]] = dict
        # The paths that it has saved to under a number. They are many, and nothing is copied over them.
        self._numbered: set[Path] = set()
        # The paths whose notes it has seen being written, by a save or by a copy.
        self._written: set[Path] = set()
        # The saves that may yet be lost.
        self._unsettled: list[Save] = []
        self._note_at, self.additions = note_at, Additions(ckpt)
        self._links = Links(self.additions)
        self._held: dict[Path, int] = {}
        self._unread: dict[Path, _Unread] = {}
        weakref.finalize(self, _close_all, self._held, self._unread)
        # The path of the last save, if it has no real files, until the next look.
        self._fresh: Path | None = None
        # The first path that was read or taken away while it had only a note.
        self.shipped: Path | None = None
        _hook_once(_on_step)

    @property
    def has_trained_on(self) -> bool:
        return self not in _just_saved

    def resume(self, places: Mapping[Path, tuple[Checkpoint, Sequence[str]]]) -> None:
        """Begin with the run's checkpoints: each at its path, with the names that keep it there."""
        self.seen |= {path: (one.id, kept) for path, (one, kept) in places.items() if os.path.lexists(path)}
        self._links.resume({path: one for path, (one, _) in places.items()})
        if self._connector.rank == 0:
            # Such as a backup that was made between two launches.
            self._note_copies()
            self.additions.wait(None)

    def note_save(self, save: Save, paths: Mapping[Path, Sequence[str]], note: Path | None) -> None:
        """`paths` has the names of each, the whole one first. `note` is given if a reader would need real files."""
        self._fresh = next(iter(paths)) if note else None
        self.is_first_rank = self._connector.rank == 0
        self._unsettled.append(save)
        for path, own in paths.items():
            # What this save has overwritten may have been saved under aliases alone.
            self._release(set(self.seen.pop(path, ("", ()))[1]).difference(*paths.values()))
            self.seen[path] = save.checkpoint.id, own[:1]
            self._written.add(path)
            self._numbered |= {path} if is_numbered(path) else set()
            self._hold(path)
        if note and self._fresh and self.is_first_rank and notes.is_unread(note):
            self._unread[self._fresh] = _Unread(save.checkpoint.id, note, os.open(note, os.O_PATH))
        _just_saved.add(self)
        session_of(self.ckpt).add_look(self.look)

    def _hold(self, path: Path) -> None:
        for old in {path, *list(self._held)[:-_HELD]} & self._held.keys():
            self._let_go(old)
        with contextlib.suppress(OSError):
            self._held[path] = os.open(path, os.O_PATH | os.O_NOFOLLOW)

    def _let_go(self, path: Path) -> None:
        if path in self._held:
            os.close(self._held.pop(path))
        self._stop_asking(path)

    def _stop_asking(self, path: Path) -> None:
        if path in self._unread:
            os.close(self._unread.pop(path).handle)

    def moved(self) -> dict[Path, tuple[Note, list[str]]]:
        """Where the paths are now that have been renamed within their file system."""
        gone = (handle for path, handle in self._held.items() if not os.path.lexists(path))
        now = (Path(os.readlink(f"/proc/self/fd/{handle}")) for handle in gone)
        # A hidden name is for what is on its way out.
        found = ((path, self._note_at(path)) for path in now if not path.name.startswith("."))
        return {path: (note, list[str]()) for path, note in found if note} | dict(self.find_further())

    def _release(self, kept: Iterable[str]) -> None:
        for name in kept if self.is_first_rank else ():
            self._connector.release(name)

    def look(self, timeout: float | None = None, *, waits: bool = True, saving: Path | None = None) -> None:
        """It is `saving` to a path, if that is why it looks. `timeout` is as for `Additions.wait`."""
        self.additions.resume()
        self.has_durable |= any(save.checkpoint.status == "durable" for save in self._unsettled)
        self._unsettled = [save for save in self._unsettled if save.checkpoint.status in ("incomplete", "buffered")]
        self.on_look(saving)
        # A save must be quick, and need only look if the newest path has gone.
        is_quiet = saving and os.path.lexists(next(reversed(self.seen), "")) and not self._read()
        if self.is_first_rank and not is_quiet:
            self._note_removals(waits)
        if self.is_first_rank and not saving:
            self._links.look({path: id for path, (id, _) in self.seen.items()})
        self._fresh = None
        if waits:
            self.additions.wait(timeout)

    def _read(self) -> set[Path]:
        """The paths whose notes something other than ckptd has read."""
        return {
            path
            for path, (id, file, handle) in self._unread.items()
            if not notes.is_unread(file if file.exists() else handle)
            and (not file.exists() or getattr(self._note_at(path), "id", "") == id)
        }

    def _keep_shipped(self, path: Path) -> None:
        """Its copy has only a note, so the run must keep the weights whatever its limit is."""
        id, self.shipped = self.seen[path][0], self.shipped or path
        self.additions.tag(id, tag := f"shipped-{names.step_of(id)}", self._names_of(path))
        log.warning(
            "%s was read or taken away, and had only a note for the weights. The run keeps those: "
            "ckptd export %s %s FOLDER --format files",
            *(path, shlex.quote(self._connector.run), tag),
        )

    def _note_removals(self, waits: bool) -> None:
        gone = {path for path in self.seen if not os.path.lexists(path)}
        # Another job that starts on this disk, such as an evaluator, takes the newest saves for lost.
        left = max((id for path, (id, _) in self.seen.items() if path not in gone), default="")
        young = {save.checkpoint.id for save in self._unsettled if save.checkpoint.id > left}
        read = self._read() | (set() if waits else gone & {self._fresh})
        ids = {path: id for path, (id, _) in self.seen.items()}
        copied = self._note_copies()
        for path in read & ids.keys():
            self._stop_asking(path)
            if ids[path] not in copied and self.seen[path][0] == ids[path]:
                self._keep_shipped(path)
        # All at once is a disk that was wiped or lost, which is just what the run is for.
        is_wiped = len(gone) == len(self.seen) > 1
        for path in gone:
            id, kept = self.seen.pop(path)
            if kept and not is_wiped and any(id == other for other, _ in self.seen.values()):
                # The checkpoint stays for a copy or a new name, and the next launch must not put this path back.
                self.additions.paths(id, gone=self._names_of(path))
            self._release(() if is_wiped or id in young else kept)
            self._let_go(path)

    def _note_copies(self) -> set[str]:
        """A script may rename a path that it has saved to, or copy it to one such as `best`. Returns whose it found."""
        living, copied = {id for id, _ in self.seen.values()}, set()
        found: dict[Path, tuple[Note, list[str]]] = {}
        for parent in {path.parent for path in self.seen}:
            found |= {path: (note, []) for path, note in self._notes_in(parent, self._numbered).items()}
        for path, (note, further) in (found | self.moved()).items():
            before = self.seen.get(path, ("",))[0]
            # An older note that this process did not see arrive is left from a save that another node redid.
            if note.id in living and note.id != before and (note.id > before or path in self._written):
                own = self._names_of(path)
                self.seen[path] = note.id, [*own[:1], *further[:1]]
                self._written.add(path)
                self.additions.paths(note.id, [*own, *further])
                copied.add(note.id)
                # A path stands for the newest checkpoint that has it.
                if before > note.id:
                    self.additions.paths(before, gone=own)
                for newer in {id for id, kept in self.seen.values() if id > note.id and set(further) & set(kept)}:
                    self.additions.paths(newer, gone=further)
        return copied
