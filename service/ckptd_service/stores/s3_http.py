"""Gets bodies through botocore's HTTP layer with few copies. Where it reaches into that, it can do without."""

import contextlib
import io
from typing import Any

from ..errors import ServiceError
from . import wire
from .base import WRITE_BYTES, Body, Listener


class BodyFile(io.RawIOBase):
    """A `Body` as the rewindable file that botocore wants, without a copy."""

    def __init__(self, body: Body, listener: Listener | None) -> None:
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
        self._parts = self._body.sent(self._listener)
        self._position = 0
        return 0

    def read(self, size: int = -1) -> Any:
        # Large pieces, whatever `size` is: the callers loop until the end, and small writes cost CPU.
        try:
            part = next(self._parts, b"")
        except ServiceError as error:
            self.error = error
            raise
        self._position += len(part)
        return part


def drop_needless_expect(request: Any, **_: object) -> None:
    # Asking before a small body costs a round trip and saves nothing. After an empty one, older botocores also
    # misread the next answer on that connection.
    if int(request.headers.get("Content-Length") or 0) < WRITE_BYTES:
        del request.headers["Expect"]


def queue_little(client: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError):
        client._endpoint.http_session._manager.connection_pool_kw["socket_options"] += [wire.LITTLE_UNSENT]


def load_authorities_once(client: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError):
        wire.load_authorities_once(client._endpoint.http_session._manager.connection_pool_kw["ssl_context"])
