"""What lies beneath a Checkpointer and its Connectors, from first use until it is closed."""

import dataclasses
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _exit, _interrupts
from ._exceptions import CkptdError
from ._interrupts import deferring
from ._loading.run_client import RunClient
from ._log import log
from ._rpc.connection import check_not_forked
from ._settings import Settings, patience
from ._timing import Timing
from ._writer import RunWriter

# An adapter's call that looks at its folders. With a timeout, it raises unless their changes reach the store.
Look = Callable[[float | None], None]


class Session:
    """Opens a Checkpointer's parts at first use, and closes them in order. Only the user's thread may touch it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._writer: RunWriter | None = None
        self._timing: Timing | None = None
        self._looks: list[Look] = []
        self._closed = False
        self._closing = threading.RLock()
        self._pid = os.getpid()

    @property
    def is_open(self) -> bool:
        """False once it is closed, and in a forked child, which must leave its parent's client alone."""
        return not self._closed and self._pid == os.getpid()

    def change_settings(self, **changes: Any) -> None:
        self.settings = dataclasses.replace(self.settings, **changes)
        if self._writer:
            self._writer.settings = self.settings

    def _open(self) -> RunWriter:
        check_not_forked()
        if self._closed:
            raise CkptdError("this Checkpointer is closed. Make a new one.")
        if self._writer is None:
            self._pid, self._writer = os.getpid(), RunWriter(self.settings)
        return self._writer

    @property
    def run(self) -> RunClient:
        return self._open().run

    def writer(self) -> RunWriter:
        """Return the writer, and have the script's end close this session if nothing else does."""
        writer = self._open()
        _exit.remember(self.end)
        return writer

    def reader(self) -> RunWriter:
        """Return the writer, once the sidecar knows of this process's saves and of what became of their folders."""
        (writer := self._open()).attempts.hand_over()
        self._look()
        return writer

    def catch_up(self, ref: str) -> None:
        """Wait until the sidecar has all ranks' shards of this process's saves that `ref` could name."""
        self._open().attempts.catch_up(ref)

    def add_look(self, look: Look) -> None:
        """Have `look` run before each read, flush and close."""
        if look not in self._looks:
            self._looks.append(look)

    def _look(self, timeout: float | None = None) -> None:
        for look in self._looks:
            look(timeout)

    def timing(self) -> Timing:
        if self._timing is None or self._closed:
            self._timing = Timing(_interrupts.run(self.writer))
        return self._timing

    @deferring
    def flush(self, timeout: float, *, with_retention: bool = False) -> None:
        if self._writer:
            deadline = time.monotonic() + timeout
            self._look()
            self._writer.attempts.flush(timeout)
            self._look(deadline - time.monotonic())
            if with_retention:
                self._writer.attempts.await_retention(deadline)

    def end(self, error: BaseException | None, timeout: float | None = None) -> None:
        """Close. `error` is what has ended the `with` block or the script, if anything has."""
        if self.is_open:
            # The exit hook waits for a daemon thread that is closing, as one of Ray's may be.
            with self._closing:
                if self.is_open:
                    self._end(error, patience(timeout, self.settings.timeout))

    def _end(self, error: BaseException | None, timeout: float) -> None:
        try:
            if self._writer and (error is None or (isinstance(error, SystemExit) and error.code in (None, 0))):
                self._finish(self._writer, timeout)
            elif self._writer and error is not None:
                self._salvage(self._writer, error)
        finally:
            self._closed = True
            _exit.forget(self.end)
            # Outside any deferral, which would have its own signal handlers in place of these.
            if self._timing:
                self._timing.close()
            if self._writer:
                _interrupts.run(self._writer.close)

    @deferring
    def _finish(self, writer: RunWriter, timeout: float) -> None:
        """Flush, wait for retention, and report the job's end."""
        error = writer.job.error_on_its_way()
        # At once, as the launcher may kill this rank while it flushes.
        writer.job.end(error, only_if_crashed=True)
        try:
            self._look()
            writer.attempts.leave(timeout)
            self.flush(timeout, with_retention=True)
        except BaseException as failure:
            error = failure
            raise
        finally:
            writer.job.end(error)

    @deferring
    def _salvage(self, writer: RunWriter, error: BaseException) -> None:
        """Keep what can be kept. It raises nothing of its own, as the program's error comes first."""
        writer.job.end(error)
        try:
            self._look()
            writer.attempts.leave(self.settings.timeout)
            if isinstance(error, Exception):
                writer.attempts.salvage()
        except CkptdError as failure:
            log.error("%s", failure)
