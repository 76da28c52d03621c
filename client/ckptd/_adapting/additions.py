"""Sends what is added to checkpoints after their saves. It goes straight to the store, so a thread does it."""

import collections
import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from ckptd_common.limits import MAX_CHUNK
from ckptd_common.names import AWAITS_FILES

from .._checkpointer import Checkpointer, session_of
from .._exceptions import CkptdError, NotFound, Timeout, Unavailable
from .._log import log
from .._rpc.added import Added
from .._threads import QueueThread, as_failure

_PAUSE = 0.5


class _Copies:
    """Files as they are now, since the script may write over them. The copies lie end to end in a file with no name."""

    def __init__(self, files: Mapping[str, Path], near: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=near if os.access(near, os.W_OK) else None)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._spans: dict[str, range] = {}
        for name, path in files.items():
            start = self._file.tell()
            with contextlib.suppress(FileNotFoundError):
                if not path.is_dir():
                    with open(path, "rb") as source:
                        shutil.copyfileobj(source, self._file, MAX_CHUNK)
                self._spans[name] = range(start, self._file.tell(), MAX_CHUNK)
        self._file.flush()

    def send(self, added: Added) -> None:
        def parts(span: range) -> list[str]:
            return [added.put(os.pread(self._file.fileno(), min(MAX_CHUNK, span.stop - at), at)) for at in span]

        added.add(files={name: parts(span) for name, span in self._spans.items()})


class _Queue:
    """Its work is done in order. During an outage it waits, and is tried again at each `resume`."""

    def __init__(self, name: str) -> None:
        self._pending = collections.deque[tuple[Added, Callable[[Added], None]]]()
        self._thread = QueueThread(name)
        self._failure: Exception | None = None
        # The ids for which something was given up.
        self.failed: set[str] = set()

    def put(self, added: Added, send: Callable[[Added], None]) -> None:
        self._pending.append((added, send))
        self._thread.start(self._send_all)

    def resume(self) -> None:
        if self._pending and self._thread.await_idle(0):
            self._thread.start(self._send_all)

    def wait(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (timeout or 0)
        while self._thread.await_idle(None) and self._pending and time.monotonic() < deadline:
            time.sleep(_PAUSE)
            self.resume()
        if self._failure and timeout is not None:
            failure, self._failure = self._failure, None
            raise failure

    def _send_all(self) -> None:
        while self._pending:
            added, send = self._pending[0]
            what = f"what the script did to the folder of {added.id}"
            try:
                with contextlib.suppress(NotFound):
                    send(added)
                self._failure = None if isinstance(self._failure, Unavailable | Timeout) else self._failure
            except (Unavailable, Timeout) as error:
                self._failure = type(error)(f"{what} is not stored yet: {error}")
                return
            except Exception as error:
                self.failed.add(added.id)
                self._failure = CkptdError(f"{what} was not stored: {as_failure('a thread', error)}")
                log.error("%s", self._failure)
            self._pending.popleft()


class Additions:
    def __init__(self, ckpt: Checkpointer) -> None:
        self._session = session_of(ckpt)
        # A path must not wait behind a large file.
        self._paths, self._files = _Queue("paths"), _Queue("files")

    def paths(self, id: str, paths: Sequence[str] = (), gone: Sequence[str] = (), *, keeps: bool = True) -> None:
        """If `paths` are what `keeps` the checkpoint, retention and `persist_every` spare it from now on."""
        added = self._session.run.added(id)
        if paths and keeps:
            # The next save may be durable before this is.
            added.give_notice(paths)
        self._paths.put(added, lambda added: added.add(paths, gone))

    def tag(self, id: str, name: str, paths: Sequence[str]) -> None:
        """`paths` are some that it has. Retention spares it until they are stored again, which follows the tag."""
        added, run = self._session.run.added(id), self._session.run

        def send(added: Added) -> None:
            run.tag(name, id)
            added.add(paths)

        added.give_notice(paths)
        self._paths.put(added, send)

    def files(self, id: str, folder: Path, changed: Mapping[str, Path], removed: Iterable[str], *, marks: bool) -> None:
        """If it `marks`, the checkpoint awaits its files until `note_whole`."""
        # A job that dies during the upload then leaves no older file to pass for the new one.
        added, gone = self._session.run.added(id), dict.fromkeys([*removed, *changed])
        self._files.put(added, lambda added: added.add([AWAITS_FILES] * marks, files=gone))
        if changed:
            try:
                self._files.put(added, _Copies(changed, folder.parent).send)
            except OSError:
                self._files.failed.add(id)
                raise

    def note_whole(self, id: str) -> None:
        def send(added: Added) -> None:
            if id not in self._files.failed:
                added.add(gone=[AWAITS_FILES])

        self._files.put(self._session.run.added(id), send)

    def resume(self) -> None:
        self._paths.resume()
        self._files.resume()

    def wait(self, timeout: float | None) -> None:
        """Until all is sent, or has failed. With a `timeout`, it tries again for so long, and then raises."""
        self._paths.wait(timeout)
        self._files.wait(timeout)
