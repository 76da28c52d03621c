"""A sidecar's life: start-up, signals, the drain and the idle exit."""

import asyncio
import contextlib
import ctypes
import logging
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import grpc

from ckptd_proto import places, text, wire
from ckptd_proto.v1 import sidecar_pb2 as pb

from .api import auth
from .api.grpc import Calls, handler
from .api.peer import PeerPort
from .buffer import lock
from .buffer.recovery import Recovered, recover
from .config import Settings
from .errors import Stopping, StoreError
from .node.node import Node
from .node.services import Services
from .stores import open_store

log = logging.getLogger(__name__)

_TICK = 0.2
_PROBE_EVERY = 10.0
_PROBE_FILE = "ckptd.probe"


@contextlib.contextmanager
def _premises(settings: Settings) -> Iterator[None]:
    """Take sole use of the buffer and the sockets, and clear them away afterwards."""
    home = places.home(settings.store)
    sockets = [Path(address.removeprefix("unix:")) for address in settings.listen if address.startswith("unix:")]
    with contextlib.ExitStack() as stack:
        if any(path.is_relative_to(home) for path in (settings.buffer_dir, *sockets)):
            places.make_private(home)
            stack.callback(_remove_if_empty, home)
        if settings.idle_exit is not None or settings.buffer_dir.is_relative_to(home):
            stack.callback(_remove_if_empty, settings.buffer_dir)
        # Binding would prove nothing, as gRPC replaces a socket that is in use.
        claims = [("--listen", path, path.with_name(path.name + ".lock")) for path in sockets]
        for flag, path, lock_file in [
            *claims,
            ("--buffer-dir", settings.buffer_dir, settings.buffer_dir / "ckptd.lock"),
        ]:
            try:
                stack.enter_context(
                    lock.exclusive(lock_file, f"{flag}: another sidecar uses {path}. Stop it, or choose another.")
                )
            except OSError as error:
                raise ValueError(f"{flag}: can't use {path}: {error.strerror}. Choose another.") from None
        for path in (*sockets, settings.buffer_dir / _PROBE_FILE):
            if path in sockets and path.exists() and not path.is_socket():
                raise ValueError(f"--listen: {path} exists and is not a socket. Choose another path.")
            stack.callback(path.unlink, missing_ok=True)
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


class _Server:
    def __init__(self, settings: Settings, recovered: Recovered) -> None:
        self._settings = settings
        self._node = Node(settings, open_store(settings.store), recovered)
        self._services = Services(self._node)
        self._runs = self._services.runs
        self._reads = self._services.reads
        self._probe = secrets.token_hex(16)
        self._last_call = time.monotonic()
        self._trainers_until = self._deadline = float("inf")
        self._stopping = False

    def _hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        settings = self._settings
        outdated = request.environment not in ("", os.environ.get("CKPTD_STARTED_WITH"))
        if outdated and settings.idle_exit is not None and not (self._node.has_trainers or self._reads.active):
            log.info("making way for a sidecar with the new client's AWS settings")
            self._stopping = True
            raise Stopping("the sidecar is restarting")
        return pb.HelloReply(
            store=settings.store,
            node=self._node.peers.node,
            network=self._node.peers.network,
            buffer_dir=str(settings.buffer_dir),
            probe_file=_PROBE_FILE,
            probe=self._probe,
            warnings=self._node.warnings,
        )

    def _admit(self, name: str, metadata: Mapping[str, Any]) -> None:
        auth.check(self._settings.token, metadata.get("authorization"))
        self._on_call(name)

    def _on_call(self, name: str) -> None:
        if self._stopping:
            raise Stopping("the sidecar is stopping")
        if name not in ("Status", "Lead", "Job"):
            self._last_call = time.monotonic()

    def _on_signal(self, number: int) -> None:
        now = time.monotonic()
        if self._node.draining:
            if number == signal.SIGINT:
                self._deadline = now
            return
        self._node.drain()
        self._deadline = now + self._settings.drain_timeout
        self._trainers_until = now + (self._settings.drain_grace if number == signal.SIGTERM else 0)
        log.info(
            "draining on %s, newest first. Not yet durable: %s", signal.Signals(number).name, self._owed() or "nothing"
        )

    def _owed(self) -> str:
        return ", ".join(f"run {run!r} step {checkpoint.step}" for run, checkpoint in self._node.owed())

    def _is_done(self) -> bool:
        node, now = self._node, time.monotonic()
        if self._stopping or now >= self._deadline:
            return True
        attended = node.has_trainers or self._reads.active
        if attended:
            self._last_call = now
        if node.has_work:
            return False
        if node.draining:
            saving = any(slot.claim for slot in node.buffer.slots.values())
            return not saving and (not attended or now >= self._trainers_until)
        return (
            self._settings.idle_exit is not None
            and not attended
            and now - self._last_call > max(self._settings.idle_exit, 1)
        )

    async def _probe_store(self) -> None:
        """Learn early of a store that is misconfigured, and later of its recovery."""
        try:
            await self._runs.probe()
        except StoreError as error:
            log.error("%s", error)
        while True:
            await asyncio.sleep(_PROBE_EVERY)
            if self._runs.read_trouble:
                with contextlib.suppress(StoreError):
                    await self._runs.probe()

    def _listen(self, server: grpc.aio.Server, address: str) -> str:
        try:
            port = server.add_insecure_port(address)
        except RuntimeError:
            raise ValueError(f"--listen: can't listen on {address}. Is it in use, or another host's?") from None
        if address.startswith("unix:"):
            os.chmod(address.removeprefix("unix:"), 0o600)
            return address
        return places.join_host_port(places.host_port(address)[0], port)

    async def run(self, on_ready: Callable[[], None]) -> int:
        settings, node = self._settings, self._node
        (settings.buffer_dir / _PROBE_FILE).write_text(self._probe)
        peer_port = PeerPort(self._services, self._on_call)
        await peer_port.resume()
        calls = Calls(self._services, self._hello, peer_port.introduce)
        server = grpc.aio.server(handlers=[handler(calls, self._admit)], options=wire.SERVER_OPTIONS)
        addresses = [self._listen(server, address) for address in settings.listen]
        tasks = [asyncio.create_task(self._probe_store())]
        if settings.http:
            # Imported late, as an embedded sidecar starts faster without them.
            from .api.http import HttpServer
            from .api.rest import create_app

            http = HttpServer(create_app(self._services), *settings.http)
            tasks.append(asyncio.create_task(http.serve([http.socket])))
            addresses.append(http.url)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        await server.start()
        log.info(
            "serving %s on %s; buffer of %s in %s",
            settings.store,
            " ".join(addresses),
            text.size(settings.buffer_size),
            settings.buffer_dir,
        )
        on_ready()

        while not self._is_done():
            await asyncio.sleep(_TICK)
            node.tick()
        # Nothing is awaited from here on, so no save can slip in between the decision and the exit.
        self._stopping = True
        node.release_memory()
        if owed := self._owed():
            log.error(
                "exiting with checkpoints that are not durable: %s. A sidecar started on %s will flush them.",
                owed,
                settings.buffer_dir,
            )
            return 1
        log.info("everything is durable; exiting")
        return 0


def _keep_freed_memory() -> None:
    """glibc would hand each large message's pages back and fault them in again, at a third of a transfer's CPU."""
    mmap_threshold, trim_threshold, arenas = -3, -1, -8
    with contextlib.suppress(AttributeError):
        for option, value in ((mmap_threshold, 6 << 20), (trim_threshold, 32 << 20), (arenas, 2)):
            ctypes.CDLL(None).mallopt(option, value)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback whenever a client hangs up just as its answer is sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def serve(settings: Settings, on_ready: Callable[[], None] = lambda: None) -> NoReturn:
    """Run a sidecar and end the process. Raises `ValueError`, naming the setting, if it can't start."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", stream=sys.stderr)
    logging.getLogger("ckptd_service").setLevel(logging.INFO)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)

    _keep_freed_memory()

    async def main() -> NoReturn:
        with _premises(settings):
            server = _Server(settings, recover(settings.buffer_dir, settings.store))
            code = await server.run(on_ready)
        logging.shutdown()
        # An ordinary exit would wait for threads that are stuck on a store that hangs.
        os._exit(code)

    asyncio.run(main())
