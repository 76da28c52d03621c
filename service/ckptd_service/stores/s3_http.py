"""Gets bodies through botocore's HTTP layer with few copies. Where it reaches into that, it can do without."""

import contextlib
import io
import socket
from collections.abc import Sequence
from typing import Any

from botocore.awsrequest import AWSHTTPConnection, AWSHTTPConnectionPool

from .. import sendfile
from ..errors import ServiceError
from . import wire
from .base import Body, FileRanges, Listener


class Reader(io.RawIOBase):
    """A `Body` as the rewindable file that botocore wants, without a copy."""

    def __init__(self, body: Body, listener: Listener | None, file: FileRanges | None = None) -> None:
        """With `file`, it hands itself to the connection in place of the bytes, which `allow_sendfile` must allow."""
        self._file = file
        self._body = body
        self._listener = listener
        self.error: ServiceError | None = None
        self.seek(0)

    def __len__(self) -> int:
        return self._body.size

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset != 0 or whence != io.SEEK_SET:
            raise io.UnsupportedOperation("a body can only be rewound")
        self._parts = wire.pieces(self._body, self._listener)
        self._position = 0
        return 0

    def read(self, size: int = -1) -> Any:
        if self._file:
            is_first, self._position = self._position == 0, self._body.size
            return self if is_first else b""
        # Large pieces, whatever `size` is: the callers loop until the end, and small writes cost CPU.
        try:
            part = next(self._parts, b"")
        except ServiceError as error:
            self.error = error
            raise
        self._position += len(part)
        return part

    def send_file(self, connection: socket.socket) -> None:
        fd, ranges = self._file or (-1, [])
        for number, (offset, size) in enumerate(_cut(ranges, wire.WRITE_BYTES)):
            if not sendfile.send(connection, fd, offset, size):
                try:
                    # Reading it names the damage.
                    list(map(len, self._body.parts()))
                except ServiceError as error:
                    self.error = error
                raise OSError("the file is too short")
            if self._listener and number == 0:
                self._listener("flowing")


def _cut(ranges: Sequence[tuple[int, int]], first: int) -> list[tuple[int, int]]:
    """The same ranges, with the first bytes apart."""
    (offset, size), *rest = ranges
    return [(offset, min(size, first)), (offset + first, max(0, size - first)), *rest]


def drain(body: Any, into: memoryview, listener: Listener | None, *, whole: bool) -> None:
    with contextlib.closing(body):
        wire.drain(getattr(body, "_raw_stream", body), into, listener, whole=whole)


def drop_needless_expect(request: Any, **_: object) -> None:
    # Asking before a small body costs a round trip and saves nothing. After an empty one, older botocores also
    # misread the next answer on that connection.
    if int(request.headers.get("Content-Length") or 0) < wire.WRITE_BYTES:
        del request.headers["Expect"]


def load_authorities_once(client: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError):
        wire.load_authorities_once(client._endpoint.http_session._manager.connection_pool_kw["ssl_context"])


class _Connection(AWSHTTPConnection):
    def send(self, data: Any) -> None:
        if not isinstance(data, Reader):
            super().send(data)
        # The server may have refused the request on seeing its headers.
        elif not getattr(self, "_response_received", False):
            data.send_file(self.sock)


class _Pool(AWSHTTPConnectionPool):
    ConnectionCls = _Connection


def allow_sendfile(client: Any) -> bool:
    """Let a client of plain HTTP send a `Reader`'s file with no copy. Returns whether it can."""
    with contextlib.suppress(AttributeError):
        session, url = client._endpoint.http_session, client.meta.endpoint_url
        if url.startswith("http://") and not session._proxy_config.proxy_url_for(url):
            session._manager.pool_classes_by_scheme["http"] = _Pool
            return True
    return False
