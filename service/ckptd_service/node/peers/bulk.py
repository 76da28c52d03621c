"""The bulk port, and calls to other nodes' ones. `transfer/bulk_socket.py` describes what passes over them."""

import asyncio
import contextlib
import logging
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from ckptd_common.chunks import groups
from ckptd_proto import places

from ...buffer.chunk_file import ChunkFile, Span
from ...config import Settings
from ...core.records import Contact
from ...errors import PeerError
from ...transfer.bulk_socket import GREETING, Endpoint
from ...transfer.engine import MAX_CHUNKS, Engine
from ...transfer.gate import Turn
from ...transfer.kinds import Receive, Send
from ...transfer.together import cancel_all, wait_for_all
from ..runtime.tasks import RestartingTask, Supervisor
from .protocol import Ticket

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0
# Connections that have not yet named a ticket, beyond one for each ticket.
_MOST_STRANGERS = 256
_FIREWALL = "If a firewall is between the nodes, set --bulk-port and let that through."

Direction = type[Send] | type[Receive]


@dataclass
class Expected:
    """The chunks that the holder of a ticket may send or fetch."""

    ticket: Ticket
    direction: Direction
    file: ChunkFile
    spans: Sequence[Span]
    connections: list[asyncio.Task[None]] = field(default_factory=list)
    # The places in `spans` of those that have passed.
    carried: set[int] = field(default_factory=set)

    async def await_all(self) -> None:
        """Call it once the other node has said that it is done."""
        await wait_for_all(self.connections)
        if len(self.carried) < len(self.spans):
            raise PeerError("some chunks never came over the bulk connections.")


class Bulk:
    """Only the event loop may touch it."""

    def __init__(self, settings: Settings, engine: Engine, tasks: Supervisor) -> None:
        self._port = settings.bulk_port
        self._patience = settings.waits.peer_read
        self._name = settings.tls.trust.name if settings.tls else None
        self._engine = engine
        self._tasks = tasks
        self._hosts: set[str] = set()
        self._expected: dict[bytes, Expected] = {}
        self._strangers = 0

    def listen(self, host: str) -> None:
        """On one port, for all of this node's addresses."""
        if self._hosts & {host, "::" if ":" in host else "0.0.0.0"}:
            return
        try:
            family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
            listener = socket.create_server((host, self._port), family=family, backlog=1024)
        except OSError:
            address = places.join_host_port(host, self._port)
            raise PeerError(f"--bulk-port: can't listen on {address} for other nodes. Is it in use?") from None
        listener.setblocking(False)
        self._hosts.add(host)
        self._port = listener.getsockname()[1]
        log.info("shards to and from other nodes take the port %d", self._port)
        RestartingTask(self._tasks, "serving the bulk port", None, lambda: self._accept(listener)).start()

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, address = await asyncio.get_running_loop().sock_accept(listener)
            if self._strangers < _MOST_STRANGERS + len(self._expected):
                self._strangers += 1
                self._tasks.detach("serving the bulk port", None, self._admit(connection, address[0]))
            else:
                connection.close()

    async def _read_greeting(self, connection: socket.socket) -> bytes:
        data = b""
        while part := await asyncio.get_running_loop().sock_recv(connection, GREETING.size - len(data)):
            if len(data := data + part) == GREETING.size:
                break
        return data

    async def _admit(self, connection: socket.socket, peer: str) -> None:
        try:
            name, first, count = GREETING.unpack(
                await asyncio.wait_for(self._read_greeting(connection), self._patience)
            )
            expected = self._expected[name]
        except (OSError, asyncio.TimeoutError, KeyError, struct.error):
            connection.close()
            return
        finally:
            self._strangers -= 1
        group = range(len(expected.spans))[first : first + min(count, MAX_CHUNKS)]
        answer = asyncio.create_task(self._answer(expected, group, connection, peer))
        answer.add_done_callback(lambda _: connection.close())
        expected.connections.append(answer)

    async def _answer(self, expected: Expected, group: range, connection: socket.socket, peer: str) -> None:
        endpoint = Endpoint(peer, expected.ticket.secret, None, self._patience)
        transfer = expected.direction(endpoint, expected.file.path, tuple(expected.spans[group.start : group.stop]))
        with await self._engine.turn(transfer) as turn:
            await self._engine.carry(transfer, expected.file.fd, connection, turn)
        expected.carried.update(group)

    @contextlib.asynccontextmanager
    async def expecting(self, direction: Direction, file: ChunkFile, spans: Sequence[Span]) -> AsyncIterator[Expected]:
        """Make a ticket, which is good until the block ends."""
        ticket = Ticket(self._port, secrets.token_hex(16), secrets.token_hex(16))
        expected = self._expected[ticket.name.encode()] = Expected(ticket, direction, file, spans)
        try:
            yield expected
        finally:
            del self._expected[ticket.name.encode()]
            await cancel_all(expected.connections)

    async def carry(
        self, contact: Contact, ticket: Ticket, direction: Direction, file: ChunkFile, spans: Sequence[Span]
    ) -> None:
        """Send or fetch the chunks of another node's ticket, over several connections."""
        host, connections = places.host_port(contact.address)[0], list[asyncio.Task[None]]()
        endpoint = Endpoint(places.join_host_port(host, ticket.port), ticket.secret, self._name or host, self._patience)

        async def dial(transfer: Send | Receive, group: slice, turn: Turn) -> None:
            try:
                with await asyncio.to_thread(
                    socket.create_connection, (host, ticket.port), _CONNECT_SECONDS
                ) as connection:
                    connection.send(GREETING.pack(ticket.name.encode(), group.start, len(transfer.spans)))
                    await self._engine.carry(transfer, file.fd, connection, turn)
            except OSError as error:
                raise PeerError(f"can't reach the bulk port {endpoint.peer}: {error}. {_FIREWALL}") from None

        try:
            for group in groups([span.size for span in spans], self._engine.bulk_bytes, MAX_CHUNKS):
                transfer = direction(endpoint, file.path, tuple(spans[group]))
                turn = await self._engine.turn(transfer)
                if any(each.done() and each.exception() for each in connections):
                    turn.end()
                    break
                connections.append(turn.last_for(dial(transfer, group, turn)))
        except asyncio.CancelledError:
            await cancel_all(connections)
            raise
        await wait_for_all(connections)
