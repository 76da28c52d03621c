"""A sidecar's life: start-up, signals, the drain and the idle exit."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import grpc

from ckptd_common import text
from ckptd_proto import places, wire
from ckptd_proto.v1 import sidecar_pb2 as pb

from . import host, logs
from .api import auth, handlers
from .api.grpc import Calls, handler
from .api.peer import PeerPort
from .buffer import files
from .buffer.recovery import Recovered, recover
from .config import Settings
from .errors import InUse, Stopping
from .instance_lock import PROBE_FILE, SPILL_PROBE_FILE, InstanceLock
from .node.node import Node
from .node.runtime.tasks import RestartingTask
from .node.services import Services
from .stores import Store, open_store
from .transfer.workers import BYTES_FOR_EACH

log = logging.getLogger(__name__)


class _Server:
    def __init__(self, settings: Settings, store: Store, recovered: Recovered, lock: InstanceLock) -> None:
        self._settings = settings
        self._node = Node(settings, store, recovered)
        self._services = Services(self._node)
        self._lock = lock
        # Only an embedded sidecar takes its settings for the store from a client.
        self._environment = os.environ.get("CKPTD_STARTED_WITH") if settings.idle_exit is not None else None
        self._servers: list[grpc.aio.Server] = []
        # The addresses of its own gRPC listeners on TCP.
        self._ports: list[tuple[str, int]] = []
        self._last_call = time.monotonic()
        self._trainers_until = self._deadline = float("inf")
        self._stopping = False

    def _make_way(self, *, is_leaving: bool) -> "pb.HelloReply.Occupied.ValueType":
        """Stop for a client that has other settings for the store, or whose job's end will kill it. Or say why not."""
        node, services = self._node, self._services
        if self._settings.idle_exit is None or services.has_clients or (is_leaving and node.awaits_ranks):
            return pb.HelloReply.OCCUPIED_BY_CLIENTS
        # Other settings may mend a flush that fails.
        is_flushing = node.has_work and not any(attempt.trouble for attempt in node.attempts.values())
        if services.has_work if is_leaving else is_flushing:
            return pb.HelloReply.OCCUPIED_BY_FLUSHES
        log.info("its last job is ending" if is_leaving else "making way for a client's other settings for the store")
        self._stopping = True
        raise Stopping("the sidecar is stopping")

    def _heed(self, buffer_settings: str) -> list[str]:
        """Stop for a client that asks for another buffer, if nothing needs this one. Or say that it is ignored."""
        if self._settings.idle_exit is None or buffer_settings in ("", os.environ.get("CKPTD_STARTED_FOR")):
            return []
        if self._services.has_clients or self._services.has_work or self._node.awaits_ranks:
            return [f"the embedded sidecar is in use, so it keeps its buffer and ignores {buffer_settings[:500]}."]
        log.info("making way for a client's other settings for the buffer")
        self._stopping = True
        raise Stopping("the sidecar is stopping")

    def _hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        if request.leaving:
            return pb.HelloReply(occupied=self._make_way(is_leaving=True))
        settings = self._settings
        if settings.idle_exit is not None:
            # Whoever removes the folder between two jobs does not know that this sidecar has stayed.
            self._services.job_notes.tick()
            self._services.store_health.forget_folder()
        differs = self._environment is not None and request.environment not in ("", self._environment)
        warnings = [*self._node.warnings, *([] if differs else self._heed(request.buffer_settings))]
        return pb.HelloReply(
            store=settings.store,
            node=self._node.peers.node,
            network=self._node.peers.network,
            buffer_dir=str(settings.buffer_dir),
            probe_file=PROBE_FILE,
            probe=self._lock.probe,
            spill_dir=str(settings.spill_dir or ""),
            spill_probe_file=SPILL_PROBE_FILE,
            warnings=warnings,
            occupied=self._make_way(is_leaving=False) if differs else pb.HelloReply.OCCUPIED_UNSPECIFIED,
        )

    def _admit(self, name: str, metadata: Mapping[str, Any]) -> None:
        auth.check_call(self._settings, name, metadata.get("authorization"))
        auth.check_caller(self._settings, metadata[handlers.PEER], self._ports)
        theirs = metadata.get(wire.ENVIRONMENT_KEY, self._environment)
        if self._environment not in (None, theirs):
            # It has taken the place of the client's own, which has the client say Hello again.
            raise Stopping("the sidecar has other credentials for the store")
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
        self._deadline = now + self._settings.drain_timeout
        self._trainers_until = now + (self._settings.drain_grace if number == signal.SIGTERM else 0)
        with self._node.tasks.guarding("draining"):
            self._node.drain()
        log.info(
            "draining on %s, newest first. Not yet durable: %s", signal.Signals(number).name, self._owed() or "nothing"
        )

    def _owed(self) -> str:
        return ", ".join(f"run {run!r} step {checkpoint.step}" for run, checkpoint in self._node.owed())

    def _is_done(self) -> bool:
        node, now = self._node, time.monotonic()
        if self._stopping or now >= self._deadline:
            return True
        if self._services.has_clients or node.awaits_ranks:
            self._last_call = now
        if self._services.has_work:
            return False
        if node.draining:
            saving = any(slot.claim and slot.owner[0] for slot in node.buffer.slots.values())
            attended = node.has_trainers or self._services.reads.active
            return not saving and (not attended or now >= self._trainers_until)
        return self._settings.idle_exit is not None and now - self._last_call > max(self._settings.idle_exit, 1)

    def _listen(self, server: grpc.aio.Server, address: str) -> str:
        settings = self._settings
        # A socket is private from its first moment.
        umask = os.umask(0o177)
        try:
            port = handlers.listen(server, address, settings.tls)
        except RuntimeError:
            raise ValueError(f"--listen: can't listen on {address}. Is it in use, or another host's?") from None
        finally:
            os.umask(umask)
        if address.startswith("unix:"):
            files.share(Path(address.removeprefix("unix:")), settings.group)
            return address
        name = places.host_port(address)[0]
        self._ports += [(each, port) for each in (("127.0.0.1", "::1") if name == "localhost" else (name,))]
        return (places.TLS_SCHEME if settings.tls else "") + places.join_host_port(name, port)

    def _new_server(self) -> grpc.aio.Server:
        self._servers.append(grpc.aio.server(handlers=[self._handler], options=wire.SERVER_OPTIONS))
        return self._servers[-1]

    async def _keep_its_place(self) -> bool:
        """Put back what has been removed of its folders. Returns false if another sidecar has moved in."""
        with self._node.tasks.guarding("putting its folder back"):
            if self._settings.store_only or self._lock.is_held:
                return True
            try:
                self._lock.take()
            except InUse:
                return False
            self._lock.link_buffer()
            log.warning("its files in %s were removed, and it has made them again", self._settings.buffer_dir)
            self._node.flush_all()
            if missing := self._lock.missing_sockets:
                server = self._new_server()
                for path in missing:
                    self._listen(server, f"unix:{path}")
                await server.start()
        return True

    async def run(self, on_ready: Callable[[], None]) -> int:
        settings, node = self._settings, self._node
        if not (node.store_is_near or settings.store_only):
            # A buffer is meant for two checkpoints. An embedded sidecar's size says nothing about its job.
            size = settings.buffer_size // 2 if settings.idle_exit is None else BYTES_FOR_EACH
            node.engine.workers.expect_soon(size, settings.waits.warm_up)
        peer_port = PeerPort(self._services, self._on_call)
        calls = Calls(self._services, self._hello, peer_port.introduce)
        self._handler = handler(calls, self._admit)
        server = self._new_server()
        # Before anything is awaited, so that no thread writes to the store under the sockets' umask.
        addresses = [self._listen(server, address) for address in settings.listen]
        node.addresses = tuple(addresses)
        await peer_port.resume()
        await node.finish_recovery()
        tasks = node.tasks
        RestartingTask(tasks, "probing the store", None, self._services.store_health.watch).start()
        if settings.http:
            # Imported late, as an embedded sidecar starts faster without them.
            from .api.http import HttpServer
            from .api.rest import create_app

            http = HttpServer(create_app(self._services), *settings.http, settings.tls)
            RestartingTask(tasks, "serving REST", None, lambda: http.serve([http.socket])).start()
            addresses.append(http.url)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        buffer = "no buffer, as it takes no trainers"
        if not settings.store_only:
            await server.start()
            buffer = f"buffer of {text.size(settings.buffer_size)} in {settings.buffer_dir}"
        if settings.spill_dir:
            buffer += f", and {text.size(settings.spill_size)} to spill to in {settings.spill_dir}"
        log.info("serving %s on %s; %s", settings.store, " ".join(addresses), buffer)
        # What is loaded by now stays, and each full collection would hold the loop up to go through it.
        gc.freeze()
        on_ready()

        while not self._is_done():
            await asyncio.sleep(settings.waits.tick)
            if not await self._keep_its_place():
                log.error("exiting, as its files were removed and another sidecar now has %s", settings.buffer_dir)
                return 1
            self._services.tick()
        # Nothing is awaited from here on, so no save can slip in between the decision and the exit.
        self._stopping = True
        with tasks.guarding("freeing the buffer"):
            if not settings.store_only and self._lock.is_held:
                node.release_memory()
        for shard in (cut_off := self._services.through.statuses()):
            log.error("exiting before the store has all of run %r step %d, which is lost.", shard.run, shard.step)
        if owed := self._owed():
            log.error(
                "exiting with checkpoints that are not durable: %s. A sidecar started on %s will flush them.",
                owed,
                settings.buffer_dir,
            )
        if owed or cut_off:
            return 1
        log.info("exiting" if settings.store_only else "everything is durable; exiting")
        return 0


def _allow_more_files() -> None:
    """Raise the limit on open files. The usual 1,024 is less than the sidecar's own limits on connections."""
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback whenever a client hangs up just as its answer is sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def serve(settings: Settings, on_ready: Callable[[], None] = lambda: None) -> NoReturn:
    """Run a sidecar and end the process. Raises `ValueError`, naming the setting, if it can't start."""
    logs.configure(settings.log_format, settings.log_level)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)

    host.keep_freed_memory()
    _allow_more_files()
    store = open_store(settings.store)

    async def main() -> NoReturn:
        with contextlib.ExitStack() as stack:
            lock = InstanceLock(settings)
            if not settings.store_only:
                stack.callback(lock.release)
                lock.take()
            recovered = recover(settings.buffer_dir, settings.store, settings.spill_dir)
            lock.link_buffer()
            code = await _Server(settings, store, recovered, lock).run(on_ready)
        logging.shutdown()
        # An ordinary exit would wait for threads that are stuck on a store that hangs.
        os._exit(code)

    asyncio.run(main())
