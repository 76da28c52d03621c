"""Tells a run what a script does to its checkpoints' paths: removing, renaming and copying them."""

import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckptd_proto import names

from .._checkpointer import Checkpointer
from .._saving.handle import Save
from .._threads import Worker
from .connector import Connector
from .notes import Note

# Those whose last save no optimizer's step has followed yet.
_just_saved: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_step_hooks: list[object] = []


def _on_step(*_: object) -> None:
    while _just_saved:
        if not (watch := _just_saved.pop()).ckpt._closed and watch.ckpt._pid == os.getpid():
            watch.look(waits=False)


class Watch:
    """It looks when training goes on after a save, and whenever the script asks after its saves. Only rank 0 acts.

    `names_of` gives a path's names, and `notes_in` the run's notes in a folder, but for some paths.
    """

    def __init__(
        self,
        ckpt: Checkpointer,
        names_of: Callable[[Path], list[str]],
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
        self._sender: Worker | None = None
        self._sent = threading.Event()
        self._sent.set()

    @property
    def has_trained_on(self) -> bool:
        return self not in _just_saved

    def note_save(self, save: Save, paths: Mapping[Path, Sequence[str]]) -> None:
        """`paths` has the names of each, the whole one first."""
        self.is_first_rank = self._connector.rank == 0
        self._unsettled.append(save)
        for path, own in paths.items():
            # What this save has overwritten may have been saved under aliases alone.
            self._release(set(self.seen.pop(path, ("", ()))[1]).difference(*paths.values()))
            self.seen[path] = save.checkpoint.id, own[:1]
            self._written.add(path)
            self._numbered |= {path} if names.family(path.name) != path.name else set()
        if not _step_hooks:
            _step_hooks.append(register_optimizer_step_pre_hook(_on_step))
        _just_saved.add(self)
        if self.look not in (looks := self.ckpt._writing().looks):
            looks.append(self.look)

    def _release(self, kept: Iterable[str]) -> None:
        for name in kept if self.is_first_rank else ():
            self._connector.release(name)

    def look(self, *, waits: bool = True, saving: Path | None = None) -> None:
        """It is `saving` to a path, if that is why it looks."""
        self.has_durable |= any(save.checkpoint.status == "durable" for save in self._unsettled)
        self._unsettled = [save for save in self._unsettled if save.checkpoint.status in ("incomplete", "buffered")]
        self.on_look(saving)
        # A save must be quick, and need only look if the newest path has gone.
        if self.is_first_rank and not (saving and os.path.lexists(next(reversed(self.seen), ""))):
            self._note_removals()
        if waits:
            self._sent.wait(self._connector.timeout)

    def _note_removals(self) -> None:
        gone = {path for path in self.seen if not os.path.lexists(path)}
        # Another job that starts on this disk, such as an evaluator, takes the newest saves for lost.
        left = max((id for path, (id, _) in self.seen.items() if path not in gone), default="")
        young = {save.checkpoint.id for save in self._unsettled if save.checkpoint.id > left}
        is_all_sent, copied = self._sent.is_set(), self.note_copies()
        # All at once is a disk that was wiped or lost, which is just what the run is for.
        is_wiped = len(gone) == len(self.seen) > 1
        for path in gone:
            # The new path must be in the store first.
            if self.seen[path][0] not in copied and is_all_sent:
                id, kept = self.seen.pop(path)
                self._release(() if is_wiped or id in young else kept)
                if kept and not is_wiped and any(id == other for other, _ in self.seen.values()):
                    # The checkpoint stays for a copy, and the next launch must not put this path back.
                    self.add(id, gone=self._names_of(path))

    def note_copies(self) -> set[str]:
        """A script may rename a path that it has saved to, or copy it to one such as `best`. Returns whose it found."""
        living, copied = {id for id, _ in self.seen.values()}, set()
        found: dict[Path, tuple[Note, list[str]]] = {}
        for parent in {path.parent for path in self.seen}:
            found |= {path: (note, []) for path, note in self._notes_in(parent, self._numbered).items()}
        for path, (note, further) in (found | dict(self.find_further())).items():
            before = self.seen.get(path, ("",))[0]
            # An older note that this process did not see arrive is left from a save that another node redid.
            if note.id in living and note.id != before and (note.id > before or path in self._written):
                own = self._names_of(path)
                self.seen[path] = note.id, [*own[:1], *further[:1]]
                self._written.add(path)
                self.add(note.id, [*own, *further])
                copied.add(note.id)
                # A path stands for the newest checkpoint that has it.
                if before > note.id:
                    self.add(before, gone=own)
                for newer in {id for id, kept in self.seen.values() if id > note.id and set(further) & set(kept)}:
                    self.add(newer, gone=further)
        return copied

    def add(self, id: str, paths: Sequence[str] = (), gone: Sequence[str] = (), files: bytes = b"") -> None:
        """Add to a checkpoint in the background, as that goes straight to the store."""
        run, self._sent, self._sender = self.ckpt._writing().run, threading.Event(), self._sender or Worker("folders")
        sent = self._sent

        def send() -> None:
            try:
                run.add(id, paths, gone, files)
            finally:
                sent.set()

        self._sender.start(send)
