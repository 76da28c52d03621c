"""Keeps each checkpoint for as long as a framework has a pointer to it. A tag does that, so no rule can delete it."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import xxhash

from ckptd_common import names

from .._checkpointer import Checkpointer, session_of
from .._exceptions import CkptdError, NotFound, Timeout
from .._interrupts import deferring
from .._log import log
from .._models import Checkpoint, from_message
from .._saving.tracker import Stage

Wait = Callable[[Stage], Checkpoint]
_PAUSE_SECONDS = 0.2


class Keeper:
    """Rank 0 uses it. It does its work in order, on a thread of its own.

    The tags begin with `name`. `place` is where the framework keeps its pointers, and `list_ids` reads the ids in them.
    """

    @deferring
    def __init__(self, ckpt: Checkpointer, name: str, place: str, list_ids: Callable[[], set[str]]) -> None:
        self._session = session_of(ckpt)
        self._run, self._name, self._place, self._list_ids = self._session.run, name, place, list_ids
        self.store = self._run.sidecar.hello.store
        self._thread = ThreadPoolExecutor(1, "ckptd-keeper")
        # The tagged checkpoints whose pointers are yet to be written, and those whose pointers are.
        self._coming: set[str] = set()
        self._pointed: set[str] | None = None
        # Those that have lost their tags, and wait to be deleted.
        self._released: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self._session.is_open

    def tag_of(self, id: str) -> str:
        """It depends on the place, so that one experiment never releases another's checkpoints."""
        return f"{self._name}-{names.step_of(id)}-{xxhash.xxh32_hexdigest(f'{self._place}/{id}'.encode())}"

    def after_each_flush(self, wait: Callable[[float], None]) -> None:
        """`wait` gets a timeout, and returns once the framework has all pointers and has applied its retention."""

        def look(timeout: float | None) -> None:
            if timeout is not None and (self._coming or self._pointed):
                wait(timeout)
                self.tidy().result()

        self._session.add_look(look)

    def wait_for(self, id: str, stage: Stage) -> Checkpoint:
        """As `Save.wait`, for a checkpoint that an earlier job has left in memory."""
        deadline = time.monotonic() + self._run.settings.timeout
        while (found := from_message(self._run.require(id).checkpoint)).status not in (stage, "durable"):
            if found.status == "failed":
                raise NotFound(f"step {found.step} could not be flushed. `ckptd ls` says why.")
            if time.monotonic() > deadline:
                raise Timeout(f"step {found.step} did not become durable in time. `ckptd ls` says why.")
            time.sleep(_PAUSE_SECONDS)
        return found

    def expect(self, id: str) -> None:
        """Its pointer is yet to come, so it is not released for the lack of one."""
        self._run.added(id).give_notice([self.tag_of(id)])
        self._coming.add(id)

    def secure(self, id: str, wait: Wait, metrics: Mapping[str, float]) -> Future[None]:
        """The result comes once the checkpoint is tagged and durable. Call it before the next save."""
        self.expect(id)

        def work() -> None:
            had = wait("buffered").metrics
            if new := {name: value for name, value in metrics.items() if not (math.isnan(value) or name in had)}:
                self._run.record(id, new)
            self._run.tag(self.tag_of(id), id)
            wait("durable")

        return self._thread.submit(work)

    def tidy(self, written: str | None = None) -> Future[None]:
        """Release what the framework has removed. `written` is the id of a pointer that it has just been given."""
        return self._thread.submit(self._tidy, written)

    def _tidy(self, written: str | None) -> None:
        try:
            there = self._list_ids()
            if self._pointed is None:
                tagged = {one.id for one in self._run.checkpoints() if self.tag_of(one.id) in one.tags}
                # If all earlier pointers are gone, their folder was lost, which is no reason to lose these too.
                self._pointed = tagged - self._coming if there - self._coming else set()
            if written:
                self._pointed.add(written)
                self._coming.discard(written)
            # A framework always keeps its newest, so it is not its doing if there are none.
            for id in sorted(self._pointed - there) if there else ():
                self._release(id)
                self._pointed.discard(id)
            self._delete_released()
        except (CkptdError, OSError) as error:
            log.warning("checkpoints whose pointers have been removed are kept for now: %s", error)

    def _release(self, id: str) -> None:
        with contextlib.suppress(NotFound):
            other_tags = self._run.untag(self.tag_of(id)).tags
            # The user's own rules decide, if there are any.
            if not (other_tags or self._run.settings.policy.retention.ListFields()):
                self._released.add(id)

    def _delete_released(self) -> None:
        for id in sorted(self._released):
            # One that is being read is refused, and is tried again next time.
            with contextlib.suppress(CkptdError):
                with contextlib.suppress(NotFound):
                    self._run.delete(id)
                self._released.discard(id)
