"""The bulk port, and calls to other nodes' ones. `transfer/lines.py` describes what passes over them."""

import asyncio
import contextlib
import logging
import secrets
import socket
import struct
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field

from ckptd_proto import places

from ...buffer.chunk_file import ChunkFile, Span
from ...config import Settings
from ...core.records import Contact
from ...errors import NoBulk, PeerError
from ...transfer.engine import MAX_CHUNKS, Engine
from ...transfer.gate import Turn
from ...transfer.jobs import Receive, Send
from ...transfer.lines import GREETING, Line
from ...transfer.together import cancel_all, wait_for_all
from .peer_protocol import Ticket
from .tasks import Supervisor, Worker

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0
# Connections that have not yet named a ticket.
_MOST_STRANGERS = 256
# For how long a node whose bulk port has failed gets gRPC instead. It doubles each time.
_FIRST_DETOUR, _LONGEST_DETOUR = 10.0, 600.0
_FIREWALL = "If a firewall is between the nodes, set --bulk-port and let that through."

Direction = type[Send] | type[Receive]


@dataclass
class Expected:
    """The chunks that the holder of a ticket may send or fetch."""

    ticket: Ticket
    direction: Direction
    file: ChunkFile
    spans: Sequence[Span]
    lines: list[asyncio.Task[None]] = field(default_factory=list)
    # The places in `spans` of those that have passed.
    carried: set[int] = field(default_factory=set)

    async def await_all(self) -> None:
        """Call it once the other node has said that it is done."""
        await wait_for_all(self.lines)
        if len(self.carried) < len(self.spans):
            raise PeerError("some chunks never came over the bulk connections.")


def _groups(spans: Sequence[Span], size: int) -> Iterator[range]:
    first = filled = 0
    for at, span in enumerate(spans):
        if at > first and (filled + span.size > size or at - first == MAX_CHUNKS):
            yield range(first, at)
            first, filled = at, 0
        filled += span.size
    if spans:
        yield range(first, len(spans))


async def _connect(host: str, port: int) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), OSError("it has no address")
    for family, *_, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.socket(family))
            connection.setblocking(False)
            try:
                await asyncio.wait_for(loop.sock_connect(connection, address), _CONNECT_SECONDS)
            except (OSError, asyncio.TimeoutError) as error:
                failure = OSError(str(error) or "timed out")
                continue
            stack.pop_all()
            return connection
    raise failure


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
        # By a node's address: until when it gets gRPC, and for how long that was.
        self._detours: dict[str, tuple[float, float]] = {}

    def listen(self, host: str) -> None:
        """On one port, for all of this node's addresses. Without it the other nodes use gRPC."""
        if host in self._hosts:
            return
        try:
            family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
            listener = socket.create_server((host, self._port), family=family, backlog=1024)
        except OSError as error:
            address = places.join_host_port(host, self._port)
            log.warning("--bulk-port: can't listen on %s, so shards take the slower gRPC: %s", address, error.strerror)
            return
        listener.setblocking(False)
        self._hosts.add(host)
        self._port = listener.getsockname()[1]
        log.info("shards to and from other nodes take the port %d", self._port)
        Worker(self._tasks, "serving the bulk port", None, lambda: self._accept(listener)).start()

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, address = await asyncio.get_running_loop().sock_accept(listener)
            if self._strangers < _MOST_STRANGERS:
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
        expected.lines.append(answer)

    async def _answer(self, expected: Expected, group: range, connection: socket.socket, peer: str) -> None:
        line = Line(peer, expected.ticket.secret, None, self._patience)
        job = expected.direction(line, expected.file.path, tuple(expected.spans[group.start : group.stop]))
        with await self._engine.line_turn(job) as turn:
            await self._engine.carry(job, expected.file.fd, connection, turn)
        expected.carried.update(group)

    @contextlib.asynccontextmanager
    async def expecting(self, direction: Direction, file: ChunkFile, spans: Sequence[Span]) -> AsyncIterator[Expected]:
        """Make a ticket, which is good until the block ends."""
        ticket = Ticket(self._port if self._hosts else 0, secrets.token_hex(16), secrets.token_hex(16))
        expected = self._expected[ticket.name.encode()] = Expected(ticket, direction, file, spans)
        try:
            yield expected
        finally:
            del self._expected[ticket.name.encode()]
            await cancel_all(expected.lines)

    async def carry(
        self, contact: Contact, ticket: Ticket, direction: Direction, file: ChunkFile, spans: Sequence[Span]
    ) -> None:
        """Send or fetch the chunks of another node's ticket, over several connections. Raises `NoBulk` or `Corrupt`."""
        host, lines = places.host_port(contact.address)[0], list[asyncio.Task[None]]()
        line = Line(places.join_host_port(host, ticket.port), ticket.secret, self._name or host, self._patience)
        if not ticket.port:
            raise NoBulk("it could not open its bulk port, and its own log says why.")

        async def dial(job: Send | Receive, group: range, turn: Turn) -> None:
            try:
                with await _connect(host, ticket.port) as connection:
                    connection.send(GREETING.pack(ticket.name.encode(), group.start, len(group)))
                    await self._engine.carry(job, file.fd, connection, turn)
            except OSError as error:
                raise NoBulk(f"can't reach {line.peer}: {error}. {_FIREWALL}") from None
            except PeerError as error:
                raise NoBulk(str(error)) from None

        try:
            for group in _groups(spans, self._engine.line_bytes):
                job = direction(line, file.path, tuple(spans[group.start : group.stop]))
                turn = await self._engine.line_turn(job)
                if any(each.done() and each.exception() for each in lines):
                    turn.end()
                    break
                lines.append(turn.last_for(dial(job, group, turn)))
        except asyncio.CancelledError:
            await cancel_all(lines)
            raise
        await wait_for_all(lines)
        self._detours.pop(contact.address, None)

    def is_worth_trying(self, contact: Contact) -> bool:
        return time.monotonic() >= self._detours.get(contact.address, (0.0, 0.0))[0]

    def note_detour(self, contact: Contact, error: NoBulk) -> None:
        """gRPC has worked where the bulk port failed, so it is not just that the node was away."""
        if not self.is_worth_trying(contact):
            return
        seconds = min(_LONGEST_DETOUR, 2 * self._detours.get(contact.address, (0.0, _FIRST_DETOUR / 2))[1])
        self._detours[contact.address] = time.monotonic() + seconds, seconds
        log.warning("shards to and from %s take gRPC, which costs several times the CPU: %s", contact.host, error)
