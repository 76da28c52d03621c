"""Carries out a framework's deletions in the background, and only among checkpoints that are durable."""

import threading
from collections.abc import Callable, Iterable, Sequence

from .._checkpointer import Checkpointer
from .._exceptions import CkptdError, NotFound, Protected
from .._handle import Save
from .._log import log
from .._models import Checkpoint

_LOOK_EVERY = 0.2
_SAVES_WATCHED = 256

# Is given the durable checkpoints of the line, oldest first, and returns those that the framework is done with.
Rule = Callable[[Sequence[Checkpoint]], Iterable[Checkpoint]]


class Janitor:
    def __init__(self, ckpt: Checkpointer, rule: Rule) -> None:
        self._ckpt = ckpt
        self._rule = rule
        self._saves: list[Save] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._warned = False
        ckpt._epilogues.append(self.finish)

    def after(self, save: Save) -> None:
        """Apply the rule once this save, or a later one, is durable."""
        with self._lock:
            self._saves = [*self._saves[-_SAVES_WATCHED:], save]
        if self._thread is None:
            self._stop.clear()
            self._thread = threading.Thread(target=self._run, name="ckptd-janitor", daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """After a flush: returns when the rule has been applied."""
        if self._thread:
            self._stop.set()
            self._thread.join()
            self._thread = None

    def _take_durable(self) -> bool:
        with self._lock:
            durable = [at for at, save in enumerate(self._saves) if save.checkpoint.status == "durable"]
            self._saves = self._saves[durable[-1] + 1 :] if durable else self._saves
        return bool(durable)

    def _run(self) -> None:
        # A Checkpointer serves one thread at a time.
        with self._ckpt._sibling() as own:
            while not (self._stop.wait(_LOOK_EVERY) or self._ckpt._closed):
                if self._take_durable():
                    self._sweep(own)
            if self._stop.is_set():
                self._sweep(own)

    def _sweep(self, ckpt: Checkpointer) -> None:
        try:
            line = [c for c in ckpt.checkpoints() if c.status == "durable" and not c.abandoned]
            for checkpoint in self._rule(line):
                try:
                    if not checkpoint.tags and checkpoint != line[-1]:
                        ckpt.delete(checkpoint)
                except (Protected, NotFound) as error:
                    log.debug("%s", error)
        except CkptdError as error:
            if not self._warned:
                log.warning("old checkpoints were not deleted, and will be tried again after the next save: %s", error)
            self._warned = True
