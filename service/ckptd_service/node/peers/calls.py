"""Calls to other nodes' sidecars."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import grpc

from ckptd_proto import PROTOCOL, wire

from ...config import Settings
from ...core.records import Contact, digest
from ...errors import BufferFull, Corrupt, NotFound, PeerError, ServiceError
from ...typed_json import dump, parse
from .protocol import ADDRESSEE_KEY, SERVICE, Query, Question, Stream

# What reading from or writing to a stream raises once it has broken.
BROKEN_CALL = grpc.RpcError, grpc.aio.BaseError, grpc.aio.InternalError, asyncio.InvalidStateError
_CHANNELS_KEPT = 64
_SERVED_PER_ROUND = 8

T = TypeVar("T")


def _boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return ""


def addressee(node: str, store: str) -> str:
    """It has the protocol, so that even a sidecar that checks none refuses the call."""
    return digest(os.fsencode(f"{PROTOCOL}\n{node}\n{store}"))


class Peers:
    def __init__(self, settings: Settings) -> None:
        self.host = settings.node_name
        # The same after a restart in the same place, and different on two hosts of one name.
        self.node = f"{self.host}:{settings.buffer_dir}:{_boot_id()}"
        self.network = ""
        with contextlib.suppress(OSError):
            self.network = f"{_boot_id()}:{os.readlink('/proc/self/ns/net')}"
        # How others reach this node. It has no address until a job spans nodes.
        self.own = Contact(node=self.node, host=self.host, address="")
        self._turns = asyncio.Semaphore(_SERVED_PER_ROUND)
        self._settings = settings
        # gRPC closes a channel that nothing refers to. So these are those in use, and those that were used last.
        self.channels = weakref.WeakValueDictionary[str, grpc.aio.Channel]()
        self._recent: dict[str, grpc.aio.Channel] = {}

    async def take_turn(self) -> None:
        """Serve few nodes in one round of the event loop, so that a thousand do not hold this node's ranks up."""
        async with self._turns:
            await asyncio.sleep(0)

    def _channel(self, address: str) -> grpc.aio.Channel:
        channel, tls = self.channels.get(address), self._settings.tls
        # A channel that is waiting to reconnect fails every call, even if the peer is back by now.
        if channel is None or channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            channel = self.channels[address] = wire.async_channel(address, tls.trust if tls else None)
        self._recent.pop(address, None)
        self._recent[address] = channel
        if len(self._recent) > _CHANNELS_KEPT:
            del self._recent[next(iter(self._recent))]
        return channel

    @contextlib.contextmanager
    def call(
        self, contact: Contact, method: Query[Any] | Stream, *request: bytes, timeout: float | None = None
    ) -> Iterator[Any]:
        """Start a call. It is cancelled at the end, and its errors translated."""
        metadata = (
            *wire.credentials(contact.key or self._settings.token),
            (ADDRESSEE_KEY, addressee(contact.node, self._settings.store)),
            (wire.PROTOCOL_KEY, str(PROTOCOL)),
        )
        channel = self._channel(contact.address)
        call = getattr(channel, method.kind)(f"/{SERVICE}/{method.name}")(*request, metadata=metadata, timeout=timeout)
        try:
            yield call
        except grpc.aio.AioRpcError as error:
            raise _translate(contact, error) from None
        except asyncio.InvalidStateError:
            raise PeerError(f"the sidecar on {contact.host} ({contact.address}) hung up.") from None
        finally:
            call.cancel()

    async def ask(self, contact: Contact, query: Query[T], question: Question, timeout: float) -> T:
        await self.take_turn()
        with self.call(contact, query, dump(question), timeout=timeout) as call:
            answer = await call
        await self.take_turn()
        return parse(cast(type[T], query.answer), answer)


def _translate(contact: Contact, error: grpc.aio.AioRpcError) -> ServiceError:
    who = f"the sidecar on {contact.host} ({contact.address})"
    metadata = dict(tuple(error.trailing_metadata() or ()))
    if (kind := metadata.get(wire.ERROR_KEY)) is None:
        remedy = "Check that it runs, the network, its --advertise setting, and that both have TLS or neither."
        if "certificate" in (obstacle := wire.obstacle(contact.address, error.details() or "") or ""):
            remedy = obstacle
        return PeerError(f"{who} does not answer. {remedy}")
    if (protocol := int(metadata.get(wire.PROTOCOL_KEY, 0))) != PROTOCOL:
        return PeerError(wire.other_release("this node's sidecar", who, protocol))
    if kind == "ERROR_KIND_UNAUTHORIZED":
        return PeerError(f"{who} refuses this one's token. Give all of a job's sidecars the same CKPTD_TOKEN.")
    known = {"ERROR_KIND_NOT_FOUND": NotFound, "ERROR_KIND_CORRUPT": Corrupt, "ERROR_KIND_BUFFER_FULL": BufferFull}
    return known.get(str(kind), PeerError)(f"{who} says: {error.details()}")
