"""The sidecar's side of one worker process."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast, get_args

from ckptd_common import memory_file, python
from ckptd_common.hiding import scrub

from ..stores import Listener, News
from ..typed_json import dump, parse
from . import messages
from .kinds import Transfer

# NumPy would start a thread for each core.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
_START_SECONDS = 60.0


class WorkerDied(Exception):
    """The transfer may have been done in part."""


class _Running(NamedTuple):
    result: Any
    future: asyncio.Future[Any]
    listener: Listener


class WorkerProcess:
    """Only the event loop may touch it. `on_change` is called when it has become ready, and when it has ended."""

    def __init__(self, setup: messages.Setup, on_change: Callable[["WorkerProcess"], None]) -> None:
        self.is_ready = False
        # How it ended, once it has.
        self.ending: str | None = None
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._pending: dict[int, _Running] = {}
        self._unsent: deque[tuple[bytes, Sequence[int]]] = deque()
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_failure:
            self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            on_failure.enter_context(self._socket)
            stack.enter_context(theirs)
            self._output = on_failure.enter_context(open(memory_file.create("output"), "w+b"))
            given = stack.enter_context(open(memory_file.create("setup"), "w+b"))
            given.write(dump(setup))
            given.seek(0)
            self._process = subprocess.Popen(
                python.command(f"{__package__}.worker", str(theirs.fileno())),
                stdin=given,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=os.environ | python.same_path() | _ONE_THREAD,
                # A terminal's Ctrl-C is for the sidecar.
                start_new_session=True,
            )
            on_failure.pop_all()
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._hear)
        self._stop_if_stuck = self._loop.call_later(_START_SECONDS, self.stop)

    @property
    def load(self) -> int:
        return len(self._pending)

    def submit(self, transfer: Transfer[Any], fds: Sequence[int], listener: Listener) -> asyncio.Future[Any]:
        """`fds` must stay open until the future is done."""
        number, future = next(self._numbers), self._loop.create_future()
        self._pending[number] = _Running(transfer.result, future, listener)
        self._unsent.append((messages.packet(number, type(transfer).__name__, dump(transfer)), fds))
        if len(self._unsent) == 1:
            self._send()
        return future

    def _send(self) -> None:
        try:
            while self._unsent:
                socket.send_fds(self._socket, [self._unsent[0][0]], self._unsent[0][1])
                self._unsent.popleft()
            self._loop.remove_writer(self._socket)
        except BlockingIOError:
            self._loop.add_writer(self._socket, self._send)
        except OSError:
            self.stop()

    def _hear(self) -> None:
        try:
            data = self._socket.recv(messages.MAX_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.stop()
            return
        number, event, body = messages.unpack(data)
        if event == "ready":
            self.is_ready = True
            self._stop_if_stuck.cancel()
            self._on_change(self)
        elif event in get_args(News):
            self._pending[number].listener(cast(News, event))
        elif not (pending := self._pending.pop(number)).future.cancelled():
            # Whatever goes wrong here, the transfer's caller must hear of it.
            try:
                if event != "done":
                    raise parse(messages.Failed, body).as_error()
                pending.future.set_result(parse(pending.result, body))
            except Exception as error:
                pending.future.set_exception(error)

    def stop(self) -> None:
        """Kill it if it still lives. Its transfers fail once it has gone, so that none writes to a slot afterwards."""
        if self._socket.fileno() < 0:
            return
        self.is_ready = False
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._process.kill()
        self._socket.close()
        self._loop.run_in_executor(None, self._process.wait).add_done_callback(self._end)

    def _end(self, _: object) -> None:
        with self._output as output:
            said = os.pread(output.fileno(), 1 << 16, 0).decode(errors="replace").strip().rpartition("\n")[2]
        self.ending = scrub(said) or f"status {self._process.returncode}"
        self._on_change(self)
        for pending in self._pending.values():
            if not pending.future.cancelled():
                pending.future.set_exception(WorkerDied(self.ending))
        self._pending.clear()
