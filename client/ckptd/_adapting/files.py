"""A framework's checkpoints are single files. A note stands for each, unless the real file is wanted."""

import contextlib
import copy
import dataclasses
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .._checkpointer import Checkpointer, session_of
from .._exceptions import NotFound
from .._models import Checkpoint
from .._patching import replacing
from .._saving.handle import Save
from . import notes
from .connector import Connector
from .places import AnyPath, Places, Writing, whole_path

# Below the working folder, it has the notes for URLs.
_FOR_URLS = ".ckptd-notes"
# In a save's metadata: the paths that were removed lately. A sidecar may forget those before it has acted on them.
_REMOVED, _MOST_REMOVED = "ckptd_removed", 32
# A folder with one of these is a checkpoint: a sharded strategy's, DeepSpeed's, or one that has only a note.
_SIGNS = "meta.pt", "latest", notes.NAME
# For each run, the Checkpointer that `Files` was last made with.
_by_run: dict[str, Checkpointer] = {}


def _is_url(path: AnyPath) -> bool:
    return "://" in os.fspath(path).removeprefix("file://")


class Files(Places):
    """`Places` for files. Some strategies write a folder in place of one.

    A URL always gets the real file, as that is where the framework and everyone else will look.
    """

    # The adapter goes on from a checkpoint only where training does.
    _loads_to_look = False

    def __init__(self, ckpt: Checkpointer, write_files: bool | None) -> None:
        super().__init__(ckpt, write_files=write_files)
        self._removed: list[str] = []
        # The adapter sets it when processes that the framework has started have moved the run on.
        self.is_behind = False
        # Whether training batches follow, and nothing else. Only then may a copy outlast its save.
        self._is_in_batches = False
        self._copying: Save | None = None
        _by_run[self.connector.run] = ckpt

    @property
    def is_distributed(self) -> bool:
        return dist.is_available() and dist.is_initialized()

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A file is saved by one rank. In this block, which every rank enters, the Checkpointer acts for all."""
        return self._together() if self.is_distributed else contextlib.nullcontext()

    def is_another_runs(self, path: AnyPath) -> bool:
        """Whether another run's note stands there."""
        note = self.connector.from_rank_0(lambda: self._note(self.place_of(path)))
        return note is not None and note.run != self.connector.run

    @staticmethod
    def place_of(path: AnyPath) -> Path:
        """Where its note stands. That of a URL is on this disk too."""
        text = os.fspath(path).removeprefix("file://")
        return whole_path(Path(_FOR_URLS, text.replace("://", "/")) if _is_url(text) else text)

    def put_back(self, parents: Iterable[AnyPath] = (), *, only_adds: bool = False) -> Checkpoint | None:
        latest = super().put_back(parents, only_adds=only_adds)
        removed = latest.metadata.get(_REMOVED) if latest else None
        self._removed = [path for path in map(str, self.watch.seen) if isinstance(removed, list) and path in removed]
        # They are released as any path that has gone. A later save may have taken the name again.
        for path in map(Path, self._removed):
            if self._stands_for(path, self.watch.seen[path][0]):
                path.unlink(missing_ok=True)
        self.connector.gather(None)
        return latest

    def remove(self, path: AnyPath) -> None:
        """Take its note away, if one stands for it."""
        if self._note(place := self.place_of(path)):
            place.unlink(missing_ok=True)

    def begin(self, path: AnyPath, *, reader: str = "") -> Writing:
        """If it `writes_files`, the framework does that next."""
        if self.is_behind:
            self.is_behind = False
            self.go_on_from(None)
        url = os.path.dirname(path) if _is_url(path) else ""
        writing = super().begin(self.place_of(path), reader=reader or (url and f"whoever opens {url}"))
        if url:
            return dataclasses.replace(writing, writes_files=True)
        if writing.writes_files:
            # The note is in the way of a folder.
            if writing.is_keeper:
                self.remove(path)
                self.remove(writing.path / notes.NAME)
            self.connector.gather(None)
        elif writing.is_keeper and not writing.path.is_symlink() and any((writing.path / n).exists() for n in _SIGNS):
            shutil.rmtree(writing.path)
        return writing

    def save(
        self,
        writing: Writing,
        step: int | None,
        state: Mapping[Any, Any],
        also: Iterable[AnyPath],
        going: Iterable[AnyPath],
        **labels: Any,
    ) -> Save:
        """`also` are further paths for it, and `going` those that the framework will remove after this save."""
        paths = [writing.path, *map(self.place_of, also)]
        removed = [*self._removed, *sorted(str(self.place_of(path)) for path in going)]
        self._removed = [path for path in removed if Path(path) not in paths][-_MOST_REMOVED:]
        metadata = {_REMOVED: self._removed} if self._removed else None
        # A real file needs no note, unless it is at a URL.
        noted = {path: _FOR_URLS in path.parts or not (writing.writes_files and path == writing.path) for path in paths}
        self._copying = save = self._save(writing, step, state, noted, metadata=metadata, **labels)
        if not self._is_in_batches:
            self._await_copy()
        return save

    @contextlib.contextmanager
    def in_batches(self, is_so: bool) -> Iterator[None]:
        """Around an epoch, and around a validation in it. At either's edge, callbacks swap averaged weights in."""
        self._await_copy()
        with replacing(self, "_is_in_batches", is_so):
            yield
        self._await_copy()

    def _await_copy(self) -> None:
        save, self._copying = self._copying, None
        if save:
            save.wait("copied")

    def finish(self) -> None:
        """At the end of training. While an error is on its way up, that comes first, and the exit hook does this."""
        if sys.exc_info()[0] is None and self._saved_here:
            self.connector.finish()

    def fill_in(
        self, paths: Iterable[AnyPath], reader: str, as_file: Callable[[dict[Any, Any]], object] | None
    ) -> None:
        """A `reader` may open earlier checkpoints, which on a new node are notes. Make them real files, on rank 0.

        `as_file` turns a saved state into what goes to `torch.save`. It is `None` where they would be folders.
        Each note then moves into one, and so passes for no file.
        """
        for place in (Path(path).resolve() for path in paths if self.wants_files(reader)):
            if note := self._note(place):
                before, partial = place.stat(), place.with_name(f".{place.name}.partial")
                if as_file:
                    try:
                        torch.save(as_file(load_noted(place) or {}), partial)
                    except NotFound:
                        # Retention or persist_every has passed it over.
                        continue
                else:
                    notes.write(partial / notes.NAME, note)
                    place.unlink()
                partial.replace(place)
                os.utime(place, ns=(before.st_atime_ns, before.st_mtime_ns))


def load_noted(path: AnyPath) -> dict[Any, Any] | None:
    """As `Connector.load`, for the checkpoint whose note is at `path`. It is `None` for any other file."""
    if (note := notes.read(whole_path(path))) is None:
        return None
    if (ckpt := _by_run.get(note.run)) is None:
        raise NotFound(
            f"{path} is only a note, for a checkpoint of run {note.run!r}. Make ckptd's plug-in for that run first, or "
            f"get the file with `ckptd export {shlex.quote(note.run)} {note.id} model{Path(path).suffix}`."
        )
    if session_of(ckpt).is_open:
        # It may have only just been saved, and still lack another rank's shard.
        session_of(ckpt).catch_up(note.id)
        return Connector(ckpt).load(note.id)
    # A copy has the settings alone, and is open.
    with copy.copy(ckpt) as reopened:
        return Connector(reopened).load(note.id)
