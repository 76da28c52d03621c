"""Calls to other nodes' sidecars. Their messages are JSON, or raw bytes for shards."""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import grpc
import pydantic

from ckptd_proto import wire

from ..config import Settings
from ..core.messages import Report
from ..core.records import AttemptRecord, CheckpointId, Chunk, Contact, RunName, digest
from ..errors import Corrupt, NotFound, PeerError, ServiceError

SERVICE = "ckptd.peer.v1.Peer"
# Names the node and the store that the caller expects, so that a reused address can't pass for it.
ADDRESSEE_KEY = "ckptd-addressee"
_CHANNELS_KEPT = 64

T = TypeVar("T")


@dataclass(frozen=True)
class Appointment:
    """The first message from a leader."""

    run: RunName
    attempt: AttemptRecord
    term: str
    leader: Contact
    follower: Contact


@dataclass(frozen=True)
class Question:
    run: RunName
    checkpoint: CheckpointId | Literal[""] = ""
    attempt: str = ""
    rank: int = 0
    positions: tuple[int, ...] = ()


@dataclass(frozen=True)
class ShardIndex:
    tree: tuple[int, int]
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class Place:
    """Where a shard is, other than in a committed index."""

    holders: tuple[Contact, ...] = ()
    # The digest of an index that no commit names yet.
    index: str | None = None


@dataclass(frozen=True)
class Outline:
    world_size: int
    # The body of the layout record, or nothing.
    layout: bytes


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def dump(value: object) -> bytes:
    kind: Any = type(value)
    return _adapter(kind).dump_json(value)


def parse(kind: type[T], data: bytes) -> T:
    value: T = _adapter(kind).validate_json(data)  # type: ignore[arg-type]
    return value


class PieceLists:
    """Sends a rank's list of pieces only when it changes. Each end of a link keeps one, and they stay alike."""

    def __init__(self) -> None:
        self._by_rank: dict[int, Mapping[str, bytes]] = {}

    def _remember(self, report: Report) -> None:
        new: dict[int, dict[str, bytes]] = {}
        for shard in report.shards:
            new.setdefault(shard.rank, {})[shard.pieces] = report.piece_lists[shard.pieces]
        self._by_rank |= new

    def _known(self) -> dict[str, bytes]:
        return {name: data for lists in self._by_rank.values() for name, data in lists.items()}

    def strip(self, report: Report) -> Report:
        known = self._known()
        self._remember(report)
        return replace(report, piece_lists={n: data for n, data in report.piece_lists.items() if n not in known})

    def fill(self, report: Report) -> Report:
        report = replace(report, piece_lists={**self._known(), **report.piece_lists})
        self._remember(report)
        return report


def _boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return ""


def addressee(node: str, store: str) -> str:
    return digest(os.fsencode(f"{node}\n{store}"))


class Peers:
    def __init__(self, settings: Settings) -> None:
        self.host = socket.gethostname()
        # The same after a restart in the same place, and different on two hosts of one name.
        self.node = f"{self.host}:{settings.buffer_dir}:{_boot_id()}"
        self.network = ""
        with contextlib.suppress(OSError):
            self.network = f"{_boot_id()}:{os.readlink('/proc/self/ns/net')}"
        # How others reach this node. It has no address until a job spans nodes.
        self.own = Contact(node=self.node, host=self.host, address="")
        self._settings = settings
        self._channels: dict[str, tuple[grpc.aio.Channel, int]] = {}

    @contextlib.contextmanager
    def _channel(self, address: str) -> Iterator[grpc.aio.Channel]:
        trust = self._settings.tls.trust if self._settings.tls else None
        channel, users = self._channels.pop(address, (None, 0))
        # A channel that is waiting to reconnect fails every call, even if the peer is back by now.
        if channel is None or channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            channel = wire.async_channel(address, trust)
        self._channels[address] = channel, users + 1
        try:
            yield channel
        finally:
            self._channels[address] = self._channels[address][0], self._channels[address][1] - 1
            for idle in [a for a, (_, users) in self._channels.items() if not users][:-_CHANNELS_KEPT]:
                # gRPC closes a channel that nothing refers to.
                del self._channels[idle]

    @contextlib.contextmanager
    def call(
        self, contact: Contact, method: str, kind: str, *request: Any, timeout: float | None = None
    ) -> Iterator[Any]:
        """Start a call of a `kind` such as "unary_stream". It is cancelled at the end, and its errors translated."""
        metadata = (
            *wire.credentials(contact.key or self._settings.token),
            (ADDRESSEE_KEY, addressee(contact.node, self._settings.store)),
        )
        with self._channel(contact.address) as channel:
            call = getattr(channel, kind)(f"/{SERVICE}/{method}")(*request, metadata=metadata, timeout=timeout)
            try:
                yield call
            except grpc.aio.AioRpcError as error:
                raise _translate(contact, error) from None
            except asyncio.InvalidStateError:
                raise PeerError(f"the sidecar on {contact.host} ({contact.address}) hung up.") from None
            finally:
                call.cancel()

    async def ask(self, contact: Contact, method: str, question: Question, timeout: float) -> bytes:
        with self.call(contact, method, "unary_unary", dump(question), timeout=timeout) as call:
            reply: bytes = await call
            return reply

    async def stream(self, contact: Contact, method: str, question: Question, timeout: float) -> AsyncIterator[bytes]:
        with self.call(contact, method, "unary_stream", dump(question), timeout=timeout) as call:
            async for data in call:
                yield data


def _translate(contact: Contact, error: grpc.aio.AioRpcError) -> ServiceError:
    who = f"the sidecar on {contact.host} ({contact.address})"
    kind = next((value for key, value in tuple(error.trailing_metadata() or ()) if key == wire.ERROR_KEY), None)
    if kind is None:
        remedy = "Check that it runs, the network, its --advertise setting, and that both have TLS or neither."
        if "certificate" in (obstacle := wire.obstacle(contact.address, error.details() or "") or ""):
            remedy = obstacle
        return PeerError(f"{who} does not answer. {remedy}")
    if kind == "ERROR_KIND_UNAUTHORIZED":
        return PeerError(f"{who} refuses this one's token. Give all of a job's sidecars the same CKPTD_TOKEN.")
    known = {"ERROR_KIND_NOT_FOUND": NotFound, "ERROR_KIND_CORRUPT": Corrupt}
    return known.get(str(kind), PeerError)(f"{who} says: {error.details()}")
