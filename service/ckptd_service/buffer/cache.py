"""The cache: chunks that reads have fetched, in room that no slot needs.

Each batch of chunks has a *window*, a file that a client may read itself. A *private* one is in the sidecar's own
memory, and needs no room in the buffer. Whoever takes a chunk verifies it, and has it fetched again if that fails. So a
window that is damaged or removed costs time, and nothing else.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ckptd_common import memory_file

from . import budget, files, memory
from .chunk_file import ChunkFile, Span, reading

WINDOW = ".window"

Source = Literal["memory", "peer", "store"]


@dataclass(eq=False)
class Window:
    run: str
    # The checkpoint that it was last used for.
    checkpoint: str
    size: int
    # `None` if it is private.
    path: Path | None
    chunks: dict[str, "Cached"] = field(default_factory=dict)
    # Transfers and copies under way, which keep its memory taken.
    pins: int = 0
    # Other nodes may come for it, as this one has read it from the store for them all.
    is_for_others: bool = False
    used_at: float = field(default_factory=time.monotonic)
    # Of a private one, until it is removed.
    fd: int | None = None

    @classmethod
    def of(cls, run: str, checkpoint: str, spans: list[Span], path: Path | None) -> "Window":
        window = cls(run, checkpoint, budget.paged(spans[-1].offset + spans[-1].size), path)
        window.chunks = {span.digest: Cached(window, span) for span in spans}
        if path is None:
            window.fd = memory_file.create("window")
            os.ftruncate(window.fd, window.size)
        return window

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def allocate(self, group: int | None, in_memory: bool) -> None:
        """Take the memory now, so that a full volume is an error here and not a SIGBUS in a download."""
        if self.path:
            files.make_folder(self.path.parent, group)
            with open(files.create(self.path, group), "wb", 0) as file:
                memory.allocate(file.fileno(), self.size, in_memory=in_memory)

    @contextlib.contextmanager
    def opened(self) -> Iterator[ChunkFile]:
        """Raises `Corrupt` if its file has gone."""
        with reading(self.path):
            fd = files.opener(self.path, os.O_RDWR) if self.path else os.dup(-1 if self.fd is None else self.fd)
        self.pins += 1
        try:
            yield ChunkFile(fd, str(self.path or "of a private window"))
        finally:
            self.pins -= 1
            os.close(fd)


@dataclass(eq=False)
class Cached:
    """A chunk's place in a window."""

    window: Window
    span: Span
    # Where it came from, once it is there.
    source: Source | None = None
    # It is on its way from the store, or is about to be. Another node waits only for such a chunk, so no two nodes
    # ever wait for each other.
    is_promised: bool = True


class Cache:
    """Knows the windows of one folder, and what they have. `free` is given each file to remove."""

    def __init__(self, folder: Path, free: Callable[[Path], None]) -> None:
        # From the one that was used longest ago.
        self.windows: dict[Window, None] = {}
        # In the buffer, and in private windows.
        self.size = self.private_size = 0
        self._folder = folder
        self._free = free
        self._chunks: dict[tuple[str, str], Cached] = {}

    @property
    def pinned_size(self) -> int:
        return sum(window.size for window in self.windows if window.pins and window.path)

    def find(self, run: str, digest: str) -> Cached | None:
        return self._chunks.get((run, digest))

    def add(self, run: str, checkpoint: str, spans: list[Span], *, is_private: bool) -> Window:
        """A window for chunks that lie end to end. Unless it is private, it has yet to be allocated."""
        path = None if is_private else self._folder / (secrets.token_hex(8) + WINDOW)
        window = Window.of(run, checkpoint, spans, path)
        self._chunks |= {(run, digest): cached for digest, cached in window.chunks.items()}
        self.windows[window] = None
        self._count(window, 1)
        return window

    def _count(self, window: Window, sign: int) -> None:
        if window.path:
            self.size += sign * window.size
        else:
            self.private_size += sign * window.size

    def note_use(self, window: Window, checkpoint: str) -> None:
        window.checkpoint, window.used_at = checkpoint, time.monotonic()
        if window in self.windows:
            self.windows[window] = self.windows.pop(window)

    def forget(self, chunks: Iterable[Cached]) -> None:
        """For those that have failed to arrive, or are damaged."""
        for chunk in chunks:
            chunk.source, chunk.is_promised, key = None, False, (chunk.window.run, chunk.span.digest)
            if self._chunks.get(key) is chunk:
                del self._chunks[key]

    def remove(self, window: Window) -> None:
        self.forget(window.chunks.values())
        del self.windows[window]
        self._count(window, -1)
        if window.path:
            self._free(window.path)
        window.close()

    def shrink(self, size: int) -> None:
        """Remove windows of the buffer until the rest take no more than `size`, as far as they are not pinned."""
        if self.size > size:
            idle = [window for window in self.windows if window.path and not window.pins]
            for window in sorted(idle, key=lambda window: window.is_for_others):
                if self.size > size:
                    self.remove(window)


def remove_windows(folder: Path) -> None:
    """No sidecar takes over another's cache."""
    for path in folder.glob(f"*{WINDOW}"):
        path.unlink(missing_ok=True)
