"""Chunks between two sidecars, over a TCP connection of their own. gRPC would cost several times the CPU.

A gRPC call hands out a ticket: a name and a secret. The caller connects to the bulk port and sends `GREETING`, which
has the name. Then come TLS if the sidecars use it, the secret, and the chunks end to end. The receiver ends with one
byte, which says whether they matched their digests.
"""

import contextlib
import functools
import hmac
import os
import socket
import ssl
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import xxhash

from ckptd_common import memory_file

from ..buffer.chunk_file import BLOCK_BYTES, ChunkFile, Span
from ..errors import Corrupt, PeerError

# The ticket's name, and which of the ticket's chunks this connection carries: the first, and how many.
GREETING = struct.Struct("!32sII")

_SOUND, _DAMAGED = b"\x01", b"\x00"


@dataclass(frozen=True)
class Endpoint:
    """One end of a connection."""

    # The other end, for messages.
    peer: str
    secret: str = field(repr=False)
    # The name that the other end's certificate must have. It is `None` at the end that was called.
    server_name: str | None
    # For any progress, in seconds.
    patience: float


@contextlib.contextmanager
def _as_file(text: str) -> Iterator[str]:
    """OpenSSL takes a key only from a file, and the user's may have changed since start-up."""
    with open(memory_file.create("pem"), "w") as file:
        file.write(text)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


@dataclass(frozen=True)
class Contexts:
    """A sidecar's key and certificate, and the authorities that it trusts, in PEM. Both are empty without TLS."""

    own: str = field(default="", repr=False)
    roots: str = ""

    @functools.cached_property
    def server(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # No session is resumed, and tickets that lie unread would turn the sender's close into a reset.
        context.num_tickets = 0
        with _as_file(self.own) as path:
            context.load_cert_chain(path)
        return context

    @functools.cached_property
    def client(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        with _as_file(self.roots) as path:
            context.load_verify_locations(path)
        return context


def _fill(connection: socket.socket, into: memoryview) -> None:
    done = 0
    while done < len(into):
        if not (count := connection.recv_into(into[done:])):
            raise ConnectionError("it hung up")
        done += count


def _read(connection: socket.socket, size: int) -> bytearray:
    _fill(connection, memoryview(data := bytearray(size)))
    return data


@contextlib.contextmanager
def opened(endpoint: Endpoint, fd: int, tls: Contexts) -> Iterator[socket.socket]:
    """The connection, once the secret has passed. Its failures become `PeerError`."""
    try:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.socket(fileno=os.dup(fd)))
            connection.settimeout(endpoint.patience)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls.own and endpoint.server_name is None:
                connection = stack.enter_context(tls.server.wrap_socket(connection, server_side=True))
            elif tls.own:
                connection = stack.enter_context(
                    tls.client.wrap_socket(connection, server_hostname=endpoint.server_name)
                )
            if endpoint.server_name is not None:
                connection.sendall(endpoint.secret.encode())
            elif not hmac.compare_digest(_read(connection, len(endpoint.secret)), endpoint.secret.encode()):
                raise ConnectionError("it lacks the ticket's secret")
            yield connection
    except OSError as error:
        raise PeerError(f"the bulk connection with {endpoint.peer} failed: {error.strerror or error}.") from None


def send(connection: socket.socket, file: ChunkFile, spans: Sequence[Span]) -> None:
    if isinstance(connection, ssl.SSLSocket):
        for block in file.verified(list(spans)):
            connection.sendall(block)
    else:
        with open(file.fd, "rb", buffering=0, closefd=False) as source:
            for span in spans:
                if connection.sendfile(source, span.offset, span.size) < span.size:
                    raise Corrupt(f"the buffer's file {file.path} is damaged: it is too short.")
    if _read(connection, 1) != _SOUND:
        # If the damage is in the slot, this names it.
        for _ in file.verified(list(spans)):
            pass
        raise ConnectionError("a chunk changed on its way")


def receive(connection: socket.socket, file: ChunkFile, spans: Sequence[Span]) -> None:
    scratch, is_sound = memoryview(bytearray(BLOCK_BYTES)), True
    for span in spans:
        digest = xxhash.xxh3_128()
        for start in range(0, span.size, BLOCK_BYTES):
            _fill(connection, block := scratch[: span.size - start])
            digest.update(block)
            file.write(span.offset + start, block)
        is_sound &= digest.hexdigest() == span.digest
    connection.sendall(_SOUND if is_sound else _DAMAGED)
    if not is_sound:
        raise Corrupt("a chunk from another node does not match its checksum.")
