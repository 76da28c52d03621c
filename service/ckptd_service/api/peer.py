"""What a sidecar offers to those of other nodes, and the port that it opens for them once a job spans nodes."""

import asyncio
import contextlib
import ipaddress
import logging
import secrets
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

import grpc

from ckptd_proto import PROTOCOL, places, wire

from ..core.models import Job
from ..core.records import Contact
from ..errors import NotFound, PeerError, Unauthorized, Unavailable
from ..node.peers import calls as peers
from ..node.peers import protocol as protocol
from ..node.peers.protocol import Appointment, Query, Question, Stream
from ..node.runs import status
from ..node.services import Services
from ..typed_json import dump, parse
from . import auth, handlers

log = logging.getLogger(__name__)

# Reserved for documentation, so the way there is the default route. Nothing is sent.
_ANYWHERE = ("203.0.113.1", "2001:db8::1")

T = TypeVar("T")


def _answers(services: Services) -> dict[Query[Any] | Stream, Callable[[Any], Any]]:
    """What answers each call of `peers/protocol.py`."""
    node, locator, lending = services.node, services.locator, services.lending

    async def lead(requests: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        appointment = parse(Appointment, await anext(requests, b""))
        attempt = node.attempt(appointment.run, appointment.attempt)
        async with contextlib.aclosing(attempt.answer_leader(appointment, requests)) as reports:
            async for report in reports:
                yield report

    async def job(asked: Question) -> Job:
        attempt = node.attempts.get((asked.run, asked.attempt))
        if attempt is None or attempt.leading is None:
            raise NotFound(f"it no longer leads attempt {asked.attempt}.")
        return status.job_as_known_here(node, attempt)

    def answered(query: Query[T], answer: Callable[[Question], Awaitable[T]]) -> dict[Query[Any] | Stream, Any]:
        """An entry of the table, so that mypy holds the answer to the type that the caller parses."""

        async def call(request: bytes) -> bytes:
            found = await answer(parse(Question, request))
            await node.peers.take_turn()
            return dump(found)

        return {query: call}

    return {
        protocol.LEAD: lead,
        protocol.COPY: services.replicas.keep,
        protocol.LEND: lambda request: lending.lend(parse(Question, request)),
        protocol.SHARE: lambda request: lending.share(parse(Question, request)),
        **answered(protocol.INVENTORY, lambda asked: locator.inventory(asked.run)),
        **answered(protocol.HEADER, lambda asked: locator.header(asked.run, asked.checkpoint)),
        **answered(protocol.PLACES, lambda asked: locator.places(asked.run, asked.checkpoint)),
        **answered(protocol.ROSTER, lending.roster),
        **answered(protocol.RECORDS, lending.records),
        **answered(protocol.CLAIM, lending.claim),
        **answered(protocol.INDEX, lending.index),
        **answered(protocol.VERIFY, lending.verify),
        **answered(protocol.PROBE, lambda asked: services.recovery.probe.look(asked.token)),
        **answered(protocol.JOB, job),
    }


def _routes(*hosts: str) -> Iterator[str]:
    """This host's address on the way to each of `hosts`."""
    for host in hosts:
        with contextlib.suppress(OSError, UnicodeError):
            for family, *_, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
                with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                    probe.connect(address)
                    yield probe.getsockname()[0]


def default_host(toward: str, remote: bool) -> str:
    """The host to advertise: the one that reaches the job's master, which its other nodes can reach too."""
    for host in _routes(toward or "127.0.0.1", *((socket.gethostname(), *_ANYWHERE) if remote else ("127.0.0.1",))):
        address = ipaddress.ip_address(host)
        if not (address.is_link_local or (remote and address.is_loopback)):
            return host
    raise PeerError("this host has no address that other nodes could reach. Set --advertise (CKPTD_ADVERTISE).")


def _bindable(host: str) -> str:
    """Where to listen: on the advertised address, or on all if it is not this host's own, as behind NAT."""
    with contextlib.suppress(OSError):
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
            return host
    return "::" if ":" in host else "0.0.0.0"


class PeerPort:
    def __init__(self, services: Services, on_call: Callable[[str], None]) -> None:
        self._node = services.node
        self._settings = services.node.settings
        self._answers = _answers(services)
        self._on_call = on_call
        self._servers: dict[str, grpc.aio.Server] = {}
        self._keys = set(filter(None, [self._settings.token]))
        self._lock = asyncio.Lock()

    def _admit(self, name: str, metadata: Mapping[str, Any]) -> None:
        if not any(auth.matches(key, metadata.get("authorization")) for key in self._keys):
            raise Unauthorized("this port is for the sidecars of a job, and needs their token.")
        if (theirs := int(metadata.get(wire.PROTOCOL_KEY, 0))) != PROTOCOL:
            raise Unavailable(wire.other_release("the sidecar that was called", "the calling sidecar", theirs))
        if metadata.get(protocol.ADDRESSEE_KEY) != peers.addressee(self._node.peers.node, self._settings.store):
            raise PeerError(
                f"it is another sidecar than the one meant, or serves another store ({self._settings.store})."
            )
        self._on_call(name)

    async def _listen(self, host: str, port: int) -> str:
        def wrap(method: Query[Any] | Stream, call: Callable[[Any], Any]) -> "grpc.RpcMethodHandler[Any, Any]":
            return handlers.method(method.name, method.kind, self._admit, lambda request, _: call(request), bytes)

        methods = {method.name: wrap(method, call) for method, call in self._answers.items()}
        handler = grpc.method_handlers_generic_handler(protocol.SERVICE, methods)
        server = grpc.aio.server(handlers=[handler], options=wire.SERVER_OPTIONS)
        bound = await self._node.pools.cpu.run(lambda: _bindable(host))
        self._node.bulk.listen(bound)
        try:
            port = handlers.listen(server, places.join_host_port(bound, port), self._settings.tls)
        except RuntimeError:
            address = places.join_host_port(host, port)
            raise PeerError(f"--advertise: can't listen on {address} for other nodes. Is it in use?") from None
        await server.start()
        address = places.join_host_port(host, port)
        self._servers[address] = server
        log.info("listening for other nodes' sidecars on %s", address)
        return address

    async def resume(self) -> None:
        """After a restart, listen again on the address that the other nodes know."""
        if self._node.peers.own.address:
            try:
                await self.introduce("", False, self._node.peers.own)
            except PeerError as error:
                log.error("%s", error)

    async def introduce(self, toward: str, remote: bool, previous: Contact | None) -> Contact:
        async with self._lock:
            own = self._node.peers.own
            if previous:
                host, port = places.host_port(previous.address)
                address = previous.address if previous.address in self._servers else await self._listen(host, port)
                key = previous.key
            else:
                advertised, port = self._settings.advertise
                host = advertised or await self._node.pools.cpu.run(lambda: default_host(toward, remote))
                known = (address for address in self._servers if places.host_port(address)[0] == host)
                address = next(known, None) or await self._listen(host, port)
                key = "" if self._settings.token else own.key or secrets.token_hex(32)
            self._keys.update(filter(None, [key]))
            self._node.peers.own = Contact(node=self._node.peers.node, host=own.host, address=address, key=key)
            return self._node.peers.own
